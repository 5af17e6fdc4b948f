//! Reductions and running sums. Each keeps the type of its input.

use super::Slot::{self, Data, Known};
use super::elementwise::quotient;
use super::shape::few;
use super::{Call, Operator, Outputs, one, op};
use crate::base::{DType, Value, shape};
use crate::graph::{Recorded, Tensor};

const SLOTS: &[Slot] = &[Data, Known];
const REDUCING: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];
const SEARCHING: &[&str] = &["axis", "keepdims", "select_last_index"];

pub(super) const OPERATORS: &[Operator] = &[
    op("ReduceSum", SLOTS, REDUCING, |c| reduce(c, |x, axes| Ok(x.sum_keepdim(axes)))),
    op("ReduceSumSquare", SLOTS, REDUCING, |c| reduce(c, |x, axes| Ok(wide(x).square().sum_keepdim(axes)))),
    op("ReduceL1", SLOTS, REDUCING, |c| reduce(c, |x, axes| Ok(x.abs().sum_keepdim(axes)))),
    op("ReduceL2", SLOTS, REDUCING, |c| {
        reduce(c, |x, axes| {
            // Zeros have a gradient of 0, as in PyTorch, and not the root's infinite one.
            let squares = floating(x).square().sum_keepdim(axes);
            Ok(squares.eq(0).if_else(0, squares.eq(0).if_else(1, squares).sqrt()))
        })
    }),
    op("ReduceLogSumExp", SLOTS, REDUCING, |c| reduce(c, |x, axes| Ok(floating(x).logsumexp_keepdim(axes)))),
    op("ReduceMean", SLOTS, REDUCING, |c| {
        reduce(c, |x, axes| match x.dtype().is_float() {
            true => Ok(x.mean_keepdim(axes)),
            false => Ok(quotient(x.sum_keepdim(axes), x.graph().full(DType::I64, [], extent(x, axes).max(1) as i64))),
        })
    }),
    op("ReduceMax", SLOTS, REDUCING, |c| reduce(c, |x, axes| extreme(x, axes, false))),
    op("ReduceMin", SLOTS, REDUCING, |c| reduce(c, |x, axes| extreme(x, axes, true))),
    op("ReduceProd", SLOTS, REDUCING, |c| {
        reduce(c, |x, axes| axes.iter().try_fold(wide(x), |x, &axis| product(x, axis)))
    }),
    op("ArgMax", &[Data], SEARCHING, |c| search(c, |x, axis| x.argmax_keepdim(axis))),
    op("ArgMin", &[Data], SEARCHING, |c| search(c, |x, axis| x.argmin_keepdim(axis))),
    op("CumSum", SLOTS, &["exclusive", "reverse"], |c| {
        let x = c.input(0)?;
        let axis = c.input(0)?.axis(c.single(1)?.int())?;
        let flipped = Vec::from_iter(c.flag("reverse", false)?.then_some(axis));
        let shift = usize::from(c.flag("exclusive", false)?).min(x.size(axis));
        let terms = x.flip(&flipped).narrow(axis, 0, x.size(axis) - shift).pad(axis, shift, 0, 0);
        one(terms.cumsum(axis).flip(&flipped).cast(x.dtype()))
    }),
];

fn wide(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(if x.dtype().is_float() { x.dtype().wide() } else { DType::I64 })
}

fn floating(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(if x.dtype().is_float() { x.dtype().wide() } else { DType::F64 })
}

fn extent(x: Tensor<'_>, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| x.size(axis)).product()
}

/// `body` keeps the axes that it reduces.
fn reduce<'g>(c: &Call<'_, 'g>, body: fn(Tensor<'g>, &[usize]) -> Recorded<Tensor<'g>>) -> Outputs<'g> {
    let x = c.input(0)?;
    let given = c.list("axes", 1)?.unwrap_or_default();
    let named = few(&given)?.iter().map(|&axis| x.axis(axis)).collect::<Recorded<Vec<_>>>()?;
    let takes_all = named.is_empty() && !c.flag("noop_with_empty_axes", false)?;
    let (axes, kept): (Vec<_>, Vec<_>) = (0..x.ndim()).partition(|axis| takes_all || named.contains(axis));
    let result = body(x, &axes)?.cast(x.dtype());
    if c.flag("keepdims", true)? {
        return one(result);
    }
    one(result.reshape_to(&kept.into_iter().map(|axis| x.size(axis)).collect::<Vec<_>>())?)
}

/// The greatest value of a type, or its least.
pub(super) fn limit(dtype: DType, is_greatest: bool) -> Value {
    let (least, greatest) = match dtype {
        DType::Bool => (0, 1),
        DType::U8 => (0, u8::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::I64 => (i64::MIN, i64::MAX),
        _ => return Value::Float(if is_greatest { f64::INFINITY } else { f64::NEG_INFINITY }),
    };
    Value::Int(if is_greatest { greatest } else { least })
}

fn extreme<'g>(x: Tensor<'g>, axes: &[usize], is_least: bool) -> Recorded<Tensor<'g>> {
    if extent(x, axes) > 0 {
        return Ok(if is_least { x.amin_keepdim(axes) } else { x.amax_keepdim(axes) });
    }
    let shape: shape::Shape = (0..x.ndim()).map(|axis| if axes.contains(&axis) { 1 } else { x.size(axis) }).collect();
    x.graph().literal(limit(x.dtype(), is_least), x.dtype(), &shape)
}

/// Multiplies halves, which is exact for integers and has the right gradient at zeros.
fn product(mut x: Tensor<'_>, axis: usize) -> Recorded<Tensor<'_>> {
    while x.dims()?[axis] != 1 {
        let half = x.size(axis).div_ceil(2).max(1);
        let even = x.pad(axis, 0, 2 * half - x.size(axis), 1);
        x = even.narrow(axis, 0, half) * even.narrow(axis, half, half);
    }
    Ok(x)
}

fn search<'g>(c: &Call<'_, 'g>, first: fn(Tensor<'g>, usize) -> Tensor<'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(c.input(0)?, 0)?;
    let found = match c.flag("select_last_index", false)? {
        true => -first(x.flip(axis), axis) + (x.size(axis) as i64 - 1),
        false => first(x, axis),
    };
    one(if c.flag("keepdims", true)? { found } else { found.squeeze(axis) })
}
