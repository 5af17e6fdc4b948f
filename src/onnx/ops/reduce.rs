//! Reductions, running sums and products, and the largest elements. Each keeps the type of its input.

use super::InputUse::{self, Data, DecidesShape};
use super::elementwise::truncated_div;
use super::operator::RecordFn;
use super::shape::within_max_rank;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, Value, shape};
use crate::graph::{Mistake, Recorded, Tensor};

const INPUTS: &[InputUse] = &[Data, DecidesShape];
const REDUCE_ATTRIBUTES: &[&str] = &["axes", "keepdims", "noop_with_empty_axes"];
const ARG_ATTRIBUTES: &[&str] = &["axis", "keepdims", "select_last_index"];

pub(super) const OPERATORS: &[Operator] = &[
    reduction("ReduceSum", |c| reduce(c, |x, axes| Ok(x.sum_keepdim(axes)))),
    reduction("ReduceSumSquare", |c| reduce(c, |x, axes| Ok(to_wide(x).square().sum_keepdim(axes)))),
    reduction("ReduceL1", |c| reduce(c, |x, axes| Ok(x.abs().sum_keepdim(axes)))),
    reduction("ReduceL2", |c| reduce(c, |x, axes| Ok(to_float(x).norm_keepdim(2.0, axes)))),
    reduction("ReduceLogSum", |c| reduce(c, |x, axes| Ok(to_float(x).sum_keepdim(axes).log()))),
    reduction("ReduceLogSumExp", |c| reduce(c, |x, axes| Ok(to_float(x).logsumexp_keepdim(axes)))),
    reduction("ReduceMean", |c| {
        reduce(c, |x, axes| match x.dtype().is_float() {
            true => Ok(x.mean_keepdim(axes)),
            false => Ok(truncated_div(
                x.sum_keepdim(axes),
                x.graph().full(DType::I64, [], reduced_count(x, axes).max(1) as i64),
            )),
        })
    }),
    reduction("ReduceMax", |c| reduce(c, |x, axes| min_or_max(x, axes, false))),
    reduction("ReduceMin", |c| reduce(c, |x, axes| min_or_max(x, axes, true))),
    reduction("ReduceProd", |c| reduce(c, |x, axes| Ok(x.prod_keepdim(axes)))),
    op("ArgMax", &[Data], ARG_ATTRIBUTES, |c| arg_extreme(c, |x, axis| x.argmax_keepdim(axis))),
    op("ArgMin", &[Data], ARG_ATTRIBUTES, |c| arg_extreme(c, |x, axis| x.argmin_keepdim(axis))),
    op("CumSum", INPUTS, &["exclusive", "reverse"], |c| accumulate(c, 0, |x, axis| x.cumsum(axis))),
    op("CumProd", INPUTS, &["exclusive", "reverse"], |c| accumulate(c, 1, |x, axis| x.cumprod(axis))),
    op("TopK", INPUTS, &["axis", "k", "largest", "sorted"], top_k),
];

const fn reduction(name: &'static str, record: RecordFn) -> Operator {
    op(name, INPUTS, REDUCE_ATTRIBUTES, record).loss_part()
}

fn to_wide(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(if x.dtype().is_float() { x.dtype().wide() } else { DType::I64 })
}

pub(super) fn to_float(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(if x.dtype().is_float() { x.dtype().wide() } else { DType::F64 })
}

fn reduced_count(x: Tensor<'_>, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| x.size(axis)).product()
}

/// Handles `axes`, `keepdims` and `noop_with_empty_axes` around `body`, which must keep the axes that it reduces.
fn reduce<'g>(c: &NodeContext<'_, 'g>, body: fn(Tensor<'g>, &[usize]) -> Recorded<Tensor<'g>>) -> Outputs<'g> {
    let x = c.input(0)?;
    let given = c.input_or_ints("axes", 1)?.unwrap_or_default();
    let named = within_max_rank(&given)?.iter().map(|&axis| x.axis(axis)).collect::<Recorded<Vec<_>>>()?;
    let takes_all = named.is_empty() && !c.flag("noop_with_empty_axes", false)?;
    let (axes, kept): (Vec<_>, Vec<_>) = (0..x.ndim()).partition(|axis| takes_all || named.contains(axis));
    let result = body(x, &axes)?.cast(x.dtype());
    if c.flag("keepdims", true)? {
        return one(result);
    }
    one(result.reshape_to(&kept.into_iter().map(|axis| x.size(axis)).collect::<Vec<_>>())?)
}

/// The maximum or the minimum value of a type, which is infinite for floats.
pub(super) fn extreme_value(dtype: DType, is_max: bool) -> Value {
    let (min, max) = match dtype {
        DType::Bool => (0, 1),
        DType::U8 => (0, u8::MAX.into()),
        DType::I32 => (i32::MIN.into(), i32::MAX.into()),
        DType::I64 => (i64::MIN, i64::MAX),
        DType::F32 | DType::F64 | DType::BF16 | DType::F16 => {
            return Value::Float(if is_max { f64::INFINITY } else { f64::NEG_INFINITY });
        }
    };
    Value::Int(if is_max { max } else { min })
}

fn min_or_max<'g>(x: Tensor<'g>, axes: &[usize], is_min: bool) -> Recorded<Tensor<'g>> {
    if reduced_count(x, axes) > 0 {
        return Ok(if is_min { x.amin_keepdim(axes) } else { x.amax_keepdim(axes) });
    }
    let shape: shape::Shape = (0..x.ndim()).map(|axis| if axes.contains(&axis) { 1 } else { x.size(axis) }).collect();
    x.graph().literal(extreme_value(x.dtype(), is_min), x.dtype(), &shape)
}

/// Handles `exclusive` and `reverse` around `running`, which starts from `identity`.
fn accumulate<'g>(c: &NodeContext<'_, 'g>, identity: i64, running: fn(Tensor<'g>, usize) -> Tensor<'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = x.axis(c.known_scalar(1)?.int())?;
    let flipped = Vec::from_iter(c.flag("reverse", false)?.then_some(axis));
    let shift = usize::from(c.flag("exclusive", false)?).min(x.size(axis));
    let terms = x.flip(&flipped).narrow(axis, 0, x.size(axis) - shift).pad(axis, shift, 0, identity);
    one(running(terms, axis).flip(&flipped).cast(x.dtype()))
}

/// The results are sorted even where `sorted` leaves their order open.
fn top_k<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(x, -1)?;
    let size = x.size(axis);
    let k = c.int("k")?.map_or_else(|| c.known_scalar(1).map(Value::int), Ok)?;
    let Some(k) = usize::try_from(k).ok().filter(|&k| k <= size) else {
        return Err(Mistake::argument(format!("k is {k}, but axis {axis} has size {size}")));
    };
    let positions = if c.flag("largest", true)? { x.topk(k, axis).1 } else { x.argsort(axis).narrow(axis, 0, k) };
    Ok(vec![x.gather_unchecked(axis, positions)?, positions])
}

fn arg_extreme<'g>(c: &NodeContext<'_, 'g>, find_first: fn(Tensor<'g>, usize) -> Tensor<'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(c.input(0)?, 0)?;
    let found = match c.flag("select_last_index", false)? {
        true => -find_first(x.flip(axis), axis) + (x.size(axis) as i64 - 1),
        false => find_first(x, axis),
    };
    one(if c.flag("keepdims", true)? { found } else { found.squeeze(axis) })
}
