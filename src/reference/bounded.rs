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

/// CUDA's worst function is off by 6 units in the last place, and `sigmoid` is several ops.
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

    /// The same values with infinite bounds, so that any result is allowed.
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

    /// Evaluates `node`, which must not be a gate. `tf32` says whether a matmul may use TF32.
    pub fn evaluate(node: &Node, operands: &[(&Node, &Self)], tf32: bool) -> Self {
        let values = evaluate(node, &arguments(operands));
        let is_exact = |(_, x): &(&Node, &Self)| x.bounds.iter().all(|&bound| bound == 0.0);
        let all_exact = operands.iter().all(is_exact);
        // Evaluates `op` in `f64`, with each element of the first `count` operands replaced by what `each` gives for
        // it.
        let apply_f64 = |op: Op, count: usize, each: &dyn Fn(&Self, usize) -> f64| -> Vec<f64> {
            let numbers = |x: &Self| (0..x.values.len()).map(|i| Value::Float(each(x, i))).collect();
            let numbers: Vec<Vec<_>> = operands[..count].iter().map(|(_, x)| numbers(x)).collect();
            let arguments =
                operands.iter().enumerate().map(|(i, (node, x))| (*node, &numbers.get(i).unwrap_or(&x.values)[..]));
            let result = evaluate(&Node { op, dtype: DType::F64, ..node.clone() }, &arguments.collect::<Vec<_>>());
            result.into_iter().map(|bound| unknown_if_nan(bound.float())).collect()
        };
        let Spacing { epsilon, tiny } = Spacing::of(node.dtype.wide());
        let stored = Spacing::of(node.dtype);
        // If the magnitudes of the terms add up to more than the type holds, some order of summation overflows.
        let rounding = |relative_error: f64, magnitude: f64| {
            if Value::Float(magnitude).cast(node.dtype.wide()).float().is_finite() {
                relative_error * magnitude
            } else {
                f64::INFINITY
            }
        };
        let sum_bounds = |terms: usize| {
            let magnitudes = apply_f64(node.op.clone(), 1, &|x, i| x.values[i].float().abs());
            let inherited = apply_f64(node.op.clone(), 1, &Self::bound);
            magnitudes
                .into_iter()
                .zip(inherited)
                .map(|(magnitude, inherited)| inherited + rounding(terms as f64 * epsilon / 2.0, magnitude))
                .collect()
        };
        let dot_bounds = |op: Op, depth: usize| -> Vec<f64> {
            let relative_error = depth as f64 * epsilon + stored.epsilon + if tf32 { TF32_ERROR } else { 0.0 };
            let magnitudes = apply_f64(op, operands.len(), &|x, i| x.values[i].float().abs());
            magnitudes
                .into_iter()
                .map(|magnitude| rounding(relative_error, magnitude) + depth as f64 * tiny + stored.tiny)
                .collect()
        };
        let unbounded = || vec![f64::INFINITY; values.len()];
        let bounds = match &node.op {
            Op::Gather { .. } if !is_exact(&operands[1]) => unbounded(),
            Op::SliceScatter { .. } if !is_exact(&operands[2]) => unbounded(),
            Op::Reduce { kind: Reduce::Sum, .. } => sum_bounds(operands[0].1.values.len() / values.len().max(1)),
            Op::Coarse(op) => match op.error_model(&arguments(operands), node, tf32) {
                ErrorModel::Sum { terms } if operands[1..].iter().all(is_exact) => sum_bounds(terms),
                ErrorModel::Sum { .. } => unbounded(),
                _ if !all_exact => unbounded(),
                ErrorModel::Exact => Vec::new(),
                ErrorModel::Dot { depth } => dot_bounds(node.op.clone(), depth),
                ErrorModel::GeluOfDot { sum, depth } => {
                    let sums = apply_f64(sum.into(), operands.len(), &|x, i| x.values[i].float());
                    let bounds = dot_bounds(sum.into(), depth).into_iter().zip(sums);
                    bounds.map(|(bound, sum)| GELU_SLOPE * bound + FAST_TANH_ERROR * sum.abs()).collect()
                }
                ErrorModel::Bounds(bounds) => {
                    let bounds = bounds.into_iter().zip(&values);
                    bounds.map(|(bound, &value)| unknown_if_nan(bound) + ulp(node.dtype, value)).collect()
                }
                ErrorModel::Unknown => {
                    let magnitudes =
                        values.iter().map(|value| value.float().abs()).filter(|magnitude| magnitude.is_finite());
                    vec![magnitudes.fold(0.0, f64::max) * stored.epsilon.sqrt(); values.len()]
                }
            },
            op if op.is_elementwise() && !(all_exact && function_ulps(op) == 0.0) => {
                tabulate(values.len(), values.len(), |i| elementwise_bound(node, operands, i, values[i]))
            }
            _ if all_exact => Vec::new(),
            Op::Reduce { axes, .. } => apply_f64(Op::Reduce { kind: Reduce::Max, axes: axes.clone() }, 1, &Self::bound),
            Op::Gather { .. } => apply_f64(node.op.clone(), 1, &Self::bound),
            Op::SliceScatter { .. } => apply_f64(node.op.clone(), 2, &Self::bound),
            _ => apply_f64(node.op.clone(), operands.len(), &Self::bound),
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
fn is_near_integer(x: f64, bound: f64) -> bool {
    (x - x.round()).abs() <= bound + 4.0 * f64::EPSILON * x.abs()
}

/// The error bound of one element, by interval arithmetic: the op is evaluated at the ends of its operands' ranges.
fn elementwise_bound(node: &Node, operands: &[(&Node, &Bounded)], position: usize, value: Value) -> f64 {
    let at = |operand: usize| {
        operands.get(operand).map_or((Value::Int(0), 0.0), |(_, x)| (x.values[position], x.bound(position)))
    };
    let (a, a_bound) = at(0);
    let (b, b_bound) = at(1);
    let ulps = function_ulps(&node.op);
    let ends = |x: Value, bound: f64| [x.float() - bound, x.float() + bound].map(Value::Float);
    let deviation = match node.op {
        Op::Select if a_bound == 0.0 => return at(if a.is_true() { 1 } else { 2 }).1,
        Op::Select => distance(b, at(2).0) + b_bound + at(2).1,
        // Left of 0 it has poles, and between them it is the difference of two terms of about this size.
        Op::Unary(Unary::Lgamma) if a.float() - a_bound < 0.0 => match a_bound {
            0.0 => ulps * f64::EPSILON * (1.0 + scalar::unary_float(Unary::Lgamma, 1.0 - a.float()).abs()),
            _ => f64::INFINITY,
        },
        _ if a_bound + b_bound == 0.0 && ulps == 0.0 => return 0.0,
        _ if a_bound + b_bound == 0.0 => 0.0,
        _ if (a_bound + b_bound).is_infinite() => f64::INFINITY,
        Op::Compare(_) if std::ptr::eq(operands[0].1, operands[1].1) => 0.0,
        Op::Compare(_) => f64::from(distance(a, b) <= a_bound + b_bound),
        // These are not monotonic, or may have a pole between the ends.
        Op::Unary(Unary::Sin | Unary::Cos) => a_bound,
        Op::Binary(Binary::Div | Binary::Rem) if b_bound >= b.float().abs() => f64::INFINITY,
        Op::Binary(Binary::Rem)
            if is_near_integer(
                a.float() / b.float(),
                (a_bound + (a.float() / b.float()).abs() * b_bound) / (b.float().abs() - b_bound),
            ) =>
        {
            f64::INFINITY
        }
        Op::Unary(Unary::Tan) if is_near_integer(a.float() / PI + 0.5, a_bound / PI) => f64::INFINITY,
        Op::Binary(Binary::Pow) if a_bound >= a.float().abs() => f64::INFINITY,
        _ => {
            let corners = ends(a, a_bound).into_iter().flat_map(|a| ends(b, b_bound).map(|b| (a, b)));
            let results = corners.map(|(a, b)| match node.op {
                Op::Unary(op) => scalar::unary(op, a),
                Op::Binary(op) => scalar::binary(op, a, b),
                _ => a,
            });
            let deviation = results.map(|result| distance(result.cast(node.dtype), value)).fold(0.0, f64::max);
            // The ends of a range around zero are both true.
            if node.dtype == DType::Bool && a_bound >= a.float().abs() { 1.0 } else { deviation }
        }
    };
    if node.dtype.is_float() {
        let approximation =
            if let Op::Unary(op) = node.op { op.approximation_error(a.float(), value.float()) } else { None };
        deviation + approximation.unwrap_or(0.0) + ulps * ulp(node.dtype.wide(), value) + ulp(node.dtype, value)
    } else if deviation == 0.0 {
        0.0
    } else {
        f64::INFINITY
    }
}
