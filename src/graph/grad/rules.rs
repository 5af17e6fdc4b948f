//! The backward rule (VJP) of each op, written in ordinary ops. A coarse op's rule is in its own file.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10};

use super::sum::Contribution;
use crate::base::SharedSort;
use crate::graph::{Backprop, Binary, Op, Recorded, Reduce, Tensor, Unary, View};

/// The vector-Jacobian product of one forward node with the gradient of its result.
pub(super) struct Vjp<'a, 'g> {
    op: &'a Op,
    result: Tensor<'g>,
    gradient: Tensor<'g>,
    operands: &'a [Tensor<'g>],
    /// For a concat, where each operand starts. Filled on first use.
    starts: Vec<usize>,
    /// For an [`Op::WithGrad`], the gradient that its custom rule gave each operand.
    pub custom: Vec<Option<Tensor<'g>>>,
}

impl<'a, 'g> Vjp<'a, 'g> {
    pub fn new(op: &'a Op, result: Tensor<'g>, gradient: Tensor<'g>, operands: &'a [Tensor<'g>]) -> Self {
        Self { op, result, gradient, operands, starts: Vec::new(), custom: Vec::new() }
    }

    /// The gradient that flows to the float operand at `position`, or `None` if it is zero.
    pub fn for_operand(&mut self, position: usize) -> Recorded<Option<Contribution<'g>>> {
        let g = self.gradient;
        let y = self.result;
        let operands = self.operands;
        let x = operands[position];
        let dense = match self.op {
            Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) | Op::Literal(_) | Op::Iota => None,
            Op::Uniform { .. } | Op::Detach | Op::Compare(_) => None,
            Op::Gate => {
                let sides = if position == 1 { [g, g.zeros_like()] } else { [g.zeros_like(), g] };
                Some(g.graph().apply(Op::Gate, &[operands[0], sides[0], sides[1]])?)
            }
            Op::Materialize => Some(g),
            Op::WithGrad => self.custom[position],
            Op::Cast => Some(g.cast(x.dtype())),
            Op::Unary(op) => unary(*op, x, y, g),
            Op::Binary(op) => binary(*op, position == 0, [operands[0], operands[1]], y, g),
            Op::Select if position == 1 => Some(operands[0].if_else(g, 0)),
            Op::Select => Some(operands[0].if_else(0, g)),
            Op::View(view) => return self::view(view, x, g).map(Some),
            Op::Concat { axis } => {
                if self.starts.is_empty() {
                    let sizes = operands.iter().map(|part| part.size(*axis));
                    self.starts = sizes.scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
                }
                Some(g.strided(*axis, self.starts[position], x.size(*axis), 1)?)
            }
            Op::Reduce { kind: Reduce::Sum, .. } => Some(g.expand_to(&x.dims()?)?),
            Op::Reduce { kind: Reduce::Max | Reduce::Min, axes } => {
                let is_extreme = x.eq(y).cast(x.dtype().wide());
                Some((is_extreme * (g / is_extreme.sum_keepdim(axes.clone().collect::<Vec<_>>()))).cast(x.dtype()))
            }
            Op::Gather { axis } => Some(g.scatter_add_zeros(*axis, operands[1], x.size(*axis))?),
            Op::SliceScatter { .. } if position == 0 => {
                Some(g.graph().apply(self.op.clone(), &[g, operands[1].zeros_like(), operands[2]])?)
            }
            Op::SliceScatter { axis } if operands[2].ndim() == 1 => {
                let starts = operands[2].reshape_to(&[&[x.size(0)], &vec![1; x.ndim() - 1][..]].concat())?;
                Some(g.gather_unchecked(*axis, (starts + x.positions(*axis)?).expand_to(&x.dims()?)?)?)
            }
            Op::SliceScatter { axis } => {
                Some(g.gather_unchecked(*axis, operands[2] + g.graph().arange(x.size(*axis)))?)
            }
            Op::Coarse(op) => op.gradient(Backprop { operands, result: y, gradient: g }, position)?,
        };
        Ok(dense.map(Contribution::Dense))
    }
}

/// Computes a formula of several steps in `f32` if its operands are 16-bit floats, and rounds only the result.
fn rounded_once<'g, const N: usize>(
    operands: [Tensor<'g>; N],
    formula: impl FnOnce([Tensor<'g>; N]) -> Tensor<'g>,
) -> Tensor<'g> {
    let dtype = operands[0].dtype();
    formula(operands.map(|operand| operand.cast(dtype.wide()))).cast(dtype)
}

fn unary<'g>(op: Unary, x: Tensor<'g>, y: Tensor<'g>, g: Tensor<'g>) -> Option<Tensor<'g>> {
    let of_operand = |formula: fn([Tensor<'g>; 2]) -> Tensor<'g>| rounded_once([g, x], formula);
    let of_result = |formula: fn([Tensor<'g>; 2]) -> Tensor<'g>| rounded_once([g, y], formula);
    Some(match op {
        Unary::Not | Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => return None,
        Unary::Neg => -g,
        Unary::Abs => g * x.sign(),
        Unary::Exp => g * y,
        Unary::Expm1 => of_operand(|[g, x]| g * x.exp()),
        Unary::Log => g / x,
        Unary::Log1p => of_operand(|[g, x]| g / (x + 1)),
        Unary::Log2 => of_operand(|[g, x]| g / (x * LN_2)),
        Unary::Log10 => of_operand(|[g, x]| g / (x * LN_10)),
        Unary::Sqrt => g / (2.0 * y),
        Unary::Rsqrt => of_result(|[g, y]| -0.5 * g * y.pow(3)),
        Unary::Sin => of_operand(|[g, x]| g * x.cos()),
        Unary::Cos => of_operand(|[g, x]| -g * x.sin()),
        Unary::Tan => of_result(|[g, y]| g * (1.0 + y.square())),
        Unary::Asin => of_operand(|[g, x]| g * ((1.0 - x) * (1.0 + x)).rsqrt()),
        Unary::Acos => of_operand(|[g, x]| -g * ((1.0 - x) * (1.0 + x)).rsqrt()),
        Unary::Atan => of_operand(|[g, x]| g / (1.0 + x.square())),
        Unary::Sinh => of_operand(|[g, x]| g * x.cosh()),
        Unary::Cosh => of_operand(|[g, x]| g * x.sinh()),
        Unary::Tanh => of_result(|[g, y]| g * (1.0 - y.square())),
        Unary::Erf => of_operand(|[g, x]| g * (FRAC_2_SQRT_PI * (-x.square()).exp())),
        Unary::Erfc => of_operand(|[g, x]| g * (-FRAC_2_SQRT_PI * (-x.square()).exp())),
        Unary::Erfinv => of_result(|[g, y]| g * (y.square().exp() / FRAC_2_SQRT_PI)),
        Unary::Lgamma => of_operand(|[g, x]| g * x.digamma()),
        Unary::Asinh => of_operand(|[g, x]| g * (x.square() + 1).rsqrt()),
        Unary::Acosh => of_operand(|[g, x]| g * ((x - 1) * (x + 1)).rsqrt()),
        Unary::Atanh => of_operand(|[g, x]| g / ((1.0 - x) * (1.0 + x))),
        Unary::Sigmoid => of_result(|[g, y]| g * (y * (1.0 - y))),
        Unary::FastExp | Unary::FastSigmoid | Unary::FastErfPlusOne => unreachable!("no recording has it"),
    })
}

fn binary<'g>(op: Binary, left: bool, [a, b]: [Tensor<'g>; 2], y: Tensor<'g>, g: Tensor<'g>) -> Option<Tensor<'g>> {
    let own = if left { a } else { b };
    let other = if left { b } else { a };
    Some(match op {
        Binary::And | Binary::Or => return None,
        Binary::Add => g,
        Binary::Sub | Binary::Rem if left => g,
        Binary::Sub => -g,
        Binary::Rem => rounded_once([g, a, b], |[g, a, b]| -g * a.floor_divide(b)),
        Binary::Mul => g * other,
        Binary::Div if left => g / b,
        Binary::Div if y.dtype() == y.dtype().wide() => -g * (y / b),
        Binary::Div => rounded_once([g, a, b], |[g, a, b]| -g * (a / b / b)),
        // The masks give the limits where the formulas would give 0 times infinity.
        Binary::Pow if left => rounded_once([g, a, b], |[g, a, b]| {
            g * (b * (b.eq(0) & !a.reciprocal().isfinite()).if_else(1, a).pow(b - 1))
        }),
        Binary::Pow => rounded_once([g, a, b], |[g, a, b]| g * (a.pow(b) * (a.eq(0) & b.ge(0)).if_else(1, a).log())),
        Binary::Atan2 if left => rounded_once([g, b, a], over_squared_norm),
        Binary::Atan2 => -rounded_once([g, a, b], over_squared_norm),
        Binary::Max => own.lt(other).if_else(0, own.eq(other).if_else(0.5 * g, g)),
        Binary::Min => own.gt(other).if_else(0, own.eq(other).if_else(0.5 * g, g)),
    })
}

/// `g * a / (a^2 + b^2)`, which is taken as 0 at the origin and at infinity. The point is scaled first, so that its
/// squares neither overflow nor vanish.
fn over_squared_norm([g, a, b]: [Tensor<'_>; 3]) -> Tensor<'_> {
    let size = a.abs().maximum(b.abs()).detach();
    let is_singular = size.eq(0) | size.isinf();
    let scale = is_singular.if_else(1, size);
    let a = is_singular.if_else(0, a) / scale;
    let b = is_singular.if_else(1, b) / scale;
    g * (a / (a.square() + b.square())) / scale
}

fn view<'g>(view: &View, x: Tensor<'g>, g: Tensor<'g>) -> Recorded<Contribution<'g>> {
    let dims = x.dims()?;
    let viewed = g.dims()?;
    Ok(Contribution::Dense(match *view {
        View::Reshape => g.reshape_to(&dims)?,
        View::Permute(ref order) => {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.order_by_key(|&axis| order[axis]);
            g.permute(inverse)
        }
        View::Broadcast => {
            g.sum_keepdim((0..dims.len()).filter(|&axis| dims[axis] != viewed[axis]).collect::<Vec<_>>())
        }
        View::Slice { axis, start, step } => {
            let len = viewed[axis];
            let stride = step.unsigned_abs() as usize;
            let start = if step < 0 { start - (len - 1) * stride } else { start };
            let mut gradient = if step < 0 { g.flip(axis) } else { g };
            if stride > 1 {
                let mut shape = viewed;
                shape[axis] *= stride;
                let spaced = gradient.unsqueeze(axis + 1).pad(axis + 1, 0, stride - 1, 0).reshape_to(&shape)?;
                gradient = spaced.strided(axis, 0, (len - 1) * stride + 1, 1)?;
            }
            return Ok(Contribution::Slice { axis, start, gradient });
        }
    }))
}
