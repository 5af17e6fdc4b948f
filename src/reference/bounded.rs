//! Reference values with a bound on how far a correct back end may be from each.
//!
//! Basic operations on exact operands have one right result. Functions such as `exp` may be off by a few
//! units in the last place, and sums may be taken in any order. The bounds follow those errors through
//! later ops, so cancellation and a comparison that is too close to call raise no false alarm.

use std::f64::consts::PI;

use super::evaluate;
use crate::base::{DType, Value};
use crate::graph::naive::{ErrorModel, Evaluated, Spacing, TF32_ERROR, tabulate};
use crate::graph::{Binary, Node, Op, Reduce, Unary, scalar};

/// CUDA's worst function is off by 4 units in the last place, and `sigmoid` is several ops.
const FUNCTION_ULPS: f64 = 8.0;
/// The steepest slope of a GELU, and the error of the hardware's `tanh`, which a GEMM's epilogue may use.
const GELU_SLOPE: f64 = 1.13;
const FAST_TANH_ERROR: f64 = 1.0 / 2048.0;

pub(crate) struct Bounded {
    pub values: Vec<Value>,
    /// Empty if all values are exact. For an integer or a boolean, a bound is 0 or infinite.
    bounds: Vec<f64>,
}

fn ulp(dtype: DType, value: Value) -> f64 {
    let Spacing { epsilon, tiny } = Spacing::of(dtype);
    if value.float().is_finite() { epsilon * value.float().abs() + tiny } else { 0.0 }
}

/// How far apart two values are. NaN is at no distance from itself, and infinitely far from the rest.
fn distance(a: Value, b: Value) -> f64 {
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => a.abs_diff(b) as f64,
        _ if a.float() == b.float() || (a.float().is_nan() && b.float().is_nan()) => 0.0,
        _ => unknown_if_nan((a.float() - b.float()).abs()),
    }
}

fn unknown_if_nan(bound: f64) -> f64 {
    if bound.is_nan() { f64::INFINITY } else { bound }
}

impl Bounded {
    pub fn exact(values: Vec<Value>) -> Self {
        Self { values, bounds: Vec::new() }
    }

    /// The same values, of which nothing is known.
    pub fn undecided(&self) -> Self {
        Self { values: self.values.clone(), bounds: vec![f64::INFINITY; self.values.len()] }
    }

    pub fn bound(&self, position: usize) -> f64 {
        self.bounds.get(position).copied().unwrap_or(0.0)
    }

    /// Whether a correct back end may give `found` at this position.
    pub fn allows(&self, position: usize, found: Value) -> bool {
        distance(self.values[position], found) <= self.bound(position)
    }

    /// The result of `node`, which is no gate. `tf32` says whether a matmul may use TF32.
    pub fn evaluate(node: &Node, operands: &[(&Node, &Self)], tf32: bool) -> Self {
        let values = evaluate(node, &arguments(operands));
        let is_exact = |(_, x): &(&Node, &Self)| x.bounds.iter().all(|&bound| bound == 0.0);
        let all_exact = operands.iter().all(is_exact);
        // `op` in `f64`, over a number for each element of the first `count` operands.
        let over = |op: Op, count: usize, each: &dyn Fn(&Self, usize) -> f64| -> Vec<f64> {
            let numbers = |x: &Self| (0..x.values.len()).map(|i| Value::Float(each(x, i))).collect();
            let numbers: Vec<Vec<_>> = operands[..count].iter().map(|(_, x)| numbers(x)).collect();
            let arguments =
                operands.iter().enumerate().map(|(i, (node, x))| (*node, &numbers.get(i).unwrap_or(&x.values)[..]));
            let result = evaluate(&Node { op, dtype: DType::F64, ..node.clone() }, &arguments.collect::<Vec<_>>());
            result.into_iter().map(|bound| unknown_if_nan(bound.float())).collect()
        };
        let Spacing { epsilon, tiny } = Spacing::of(node.dtype.wide());
        let stored = Spacing::of(node.dtype);
        // In some order, terms whose sizes add up to more than the type holds overflow on the way.
        let rounding = |share: f64, size: f64| {
            if Value::Float(size).cast(node.dtype.wide()).float().is_finite() { share * size } else { f64::INFINITY }
        };
        let summed = |terms: usize| {
            let sizes = over(node.op.clone(), 1, &|x, i| x.values[i].float().abs());
            let given = over(node.op.clone(), 1, &Self::bound);
            sizes
                .into_iter()
                .zip(given)
                .map(|(size, given)| given + rounding(terms as f64 * epsilon / 2.0, size))
                .collect()
        };
        let multiplied = |op: Op, depth: usize| -> Vec<f64> {
            let share = depth as f64 * epsilon + stored.epsilon + if tf32 { TF32_ERROR } else { 0.0 };
            let sizes = over(op, operands.len(), &|x, i| x.values[i].float().abs());
            sizes.into_iter().map(|size| rounding(share, size) + depth as f64 * tiny + stored.tiny).collect()
        };
        let unbounded = || vec![f64::INFINITY; values.len()];
        let bounds = match &node.op {
            Op::Gather { .. } if !is_exact(&operands[1]) => unbounded(),
            Op::SliceScatter { .. } if !is_exact(&operands[2]) => unbounded(),
            Op::Reduce { kind: Reduce::Sum, .. } => summed(operands[0].1.values.len() / values.len().max(1)),
            Op::Coarse(op) => match op.error_model(&arguments(operands), node, tf32) {
                ErrorModel::Sum { terms } if operands[1..].iter().all(is_exact) => summed(terms),
                ErrorModel::Sum { .. } => unbounded(),
                _ if !all_exact => unbounded(),
                ErrorModel::Exact => Vec::new(),
                ErrorModel::Dot { depth } => multiplied(node.op.clone(), depth),
                ErrorModel::GeluOfDot { sum, depth } => {
                    let sums = over(sum.into(), operands.len(), &|x, i| x.values[i].float());
                    let bounds = multiplied(sum.into(), depth).into_iter().zip(sums);
                    bounds.map(|(bound, sum)| GELU_SLOPE * bound + FAST_TANH_ERROR * sum.abs()).collect()
                }
                ErrorModel::Bounds(bounds) => {
                    let bounds = bounds.into_iter().zip(&values);
                    bounds.map(|(bound, &value)| unknown_if_nan(bound) + ulp(node.dtype, value)).collect()
                }
                ErrorModel::Unknown => {
                    let sizes = values.iter().map(|value| value.float().abs()).filter(|size| size.is_finite());
                    vec![sizes.fold(0.0, f64::max) * stored.epsilon.sqrt(); values.len()]
                }
            },
            op if op.is_elementwise() && !(all_exact && function_ulps(op) == 0.0) => {
                tabulate(values.len(), values.len(), |i| elementwise(node, operands, i, values[i]))
            }
            _ if all_exact => Vec::new(),
            Op::Reduce { axes, .. } => over(Op::Reduce { kind: Reduce::Max, axes: axes.clone() }, 1, &Self::bound),
            Op::Gather { .. } => over(node.op.clone(), 1, &Self::bound),
            Op::SliceScatter { .. } => over(node.op.clone(), 2, &Self::bound),
            _ => over(node.op.clone(), operands.len(), &Self::bound),
        };
        Self { values, bounds }
    }
}

fn arguments<'a>(operands: &[(&'a Node, &'a Bounded)]) -> Vec<Evaluated<'a>> {
    operands.iter().map(|(node, x)| (*node, &x.values[..])).collect()
}

fn function_ulps(op: &Op) -> f64 {
    use Unary::*;
    match op {
        Op::Unary(Not | Neg | Abs | Sign | Floor | Ceil | Round | Trunc | Sqrt) => 0.0,
        Op::Unary(_) | Op::Binary(Binary::Pow | Binary::Atan2) => FUNCTION_ULPS,
        _ => 0.0,
    }
}

/// Whether a whole number lies within `bound` of `x`.
fn wraps(x: f64, bound: f64) -> bool {
    (x - x.round()).abs() <= bound + 4.0 * f64::EPSILON * x.abs()
}

/// The bound of one element, from what the op gives at the ends of its operands' ranges.
fn elementwise(node: &Node, operands: &[(&Node, &Bounded)], position: usize, value: Value) -> f64 {
    let at = |operand: usize| {
        operands.get(operand).map_or((Value::Int(0), 0.0), |(_, x)| (x.values[position], x.bound(position)))
    };
    let (a, a_bound) = at(0);
    let (b, b_bound) = at(1);
    let own = function_ulps(&node.op);
    let ends = |x: Value, bound: f64| [x.float() - bound, x.float() + bound].map(Value::Float);
    let spread = match node.op {
        Op::Select if a_bound == 0.0 => return at(if a.is_true() { 1 } else { 2 }).1,
        Op::Select => distance(b, at(2).0) + b_bound + at(2).1,
        _ if a_bound + b_bound == 0.0 && own == 0.0 => return 0.0,
        _ if a_bound + b_bound == 0.0 => 0.0,
        _ if (a_bound + b_bound).is_infinite() => f64::INFINITY,
        Op::Compare(_) if std::ptr::eq(operands[0].1, operands[1].1) => 0.0,
        Op::Compare(_) => f64::from(distance(a, b) <= a_bound + b_bound),
        // Between the ends, these may turn or have a pole.
        Op::Unary(Unary::Sin | Unary::Cos) => a_bound,
        Op::Binary(Binary::Div | Binary::Rem) if b_bound >= b.float().abs() => f64::INFINITY,
        Op::Binary(Binary::Rem)
            if wraps(
                a.float() / b.float(),
                (a_bound + (a.float() / b.float()).abs() * b_bound) / (b.float().abs() - b_bound),
            ) =>
        {
            f64::INFINITY
        }
        Op::Unary(Unary::Tan) if wraps(a.float() / PI + 0.5, a_bound / PI) => f64::INFINITY,
        Op::Binary(Binary::Pow) if a_bound >= a.float().abs() => f64::INFINITY,
        _ => {
            let corners = ends(a, a_bound).into_iter().flat_map(|a| ends(b, b_bound).map(|b| (a, b)));
            let results = corners.map(|(a, b)| match node.op {
                Op::Unary(op) => scalar::unary(op, a),
                Op::Binary(op) => scalar::binary(op, a, b),
                _ => a,
            });
            let spread = results.map(|result| distance(result.cast(node.dtype), value)).fold(0.0, f64::max);
            // The ends of a range around zero are both true.
            if node.dtype == DType::Bool && a_bound >= a.float().abs() { 1.0 } else { spread }
        }
    };
    match node.dtype {
        dtype if dtype.is_float() => spread + own * ulp(dtype.wide(), value) + ulp(dtype, value),
        _ if spread == 0.0 => 0.0,
        _ => f64::INFINITY,
    }
}
