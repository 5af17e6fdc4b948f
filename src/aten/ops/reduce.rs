//! Reductions, scans and sorts.

use super::Lower::{Many, One};
use super::OpTable;
use crate::aten::call::{Call, at_least_1d};
use crate::graph::{Moments, Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("sum", One(|c| in_result_type(c).map(|(x, axes)| x.sum_keepdim(axes)))),
    ("mean", One(|c| in_result_type(c).map(|(x, axes)| x.mean_keepdim(axes)))),
    ("prod", One(|c| in_result_type(c).map(|(x, axes)| x.prod_keepdim(axes)))),
    ("logsumexp", One(|c| in_result_type(c).map(|(x, axes)| x.logsumexp_keepdim(axes)))),
    ("amax", One(|c| c.reduced().map(|(x, axes)| x.amax_keepdim(axes)))),
    ("amin", One(|c| c.reduced().map(|(x, axes)| x.amin_keepdim(axes)))),
    ("any", One(|c| logical(c).map(|(x, axes)| x.any_keepdim(axes)))),
    ("all", One(|c| logical(c).map(|(x, axes)| x.all_keepdim(axes)))),
    ("_is_all_true", One(|c| Ok(c.x()?.all_all()))),
    ("_is_any_true", One(|c| Ok(c.x()?.any_all()))),
    ("linalg_vector_norm", One(|c| in_result_type(c).and_then(|(x, axes)| Ok(x.norm_keepdim(c.float("ord")?, axes))))),
    ("var std var_mean std_mean", Many(variance)),
    ("max min argmax argmin", Many(extreme)),
    ("cumsum", One(|c| c.along().map(|(x, axis)| x.cast(c.dtype()).cumsum(axis)))),
    ("cumprod", One(|c| c.along().map(|(x, axis)| x.cast(c.dtype()).cumprod(axis)))),
    ("logcumsumexp", One(|c| c.along().map(|(x, axis)| x.logcumsumexp(axis)))),
    ("cummax", Many(|c| c.along().map(|(x, axis)| <[_; 2]>::from(x.cummax(axis)).into()))),
    ("cummin", Many(|c| c.along().map(|(x, axis)| <[_; 2]>::from(x.cummin(axis)).into()))),
    ("sort", Many(|c| first_in_order(c, c.flag("descending")?))),
    ("topk", Many(|c| first_in_order(c, c.flag("largest")?))),
];

/// A reduction's operand and axes. The operand is converted to the type of the result first, as `dtype=` asks.
fn in_result_type<'g>(c: &Call<'g>) -> Recorded<(Tensor<'g>, Vec<usize>)> {
    c.reduced().map(|(x, axes)| (x.cast(c.dtype()), axes))
}

/// Here an empty list of axes means none.
fn logical<'g>(c: &Call<'g>) -> Recorded<(Tensor<'g>, Vec<usize>)> {
    let (x, axes) = c.reduced()?;
    Ok((x, if c.has("dim") && c.ints("dim")?.is_empty() { Vec::new() } else { axes }))
}

fn variance<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let (x, axes) = c.reduced()?;
    let count: f64 = axes.iter().map(|&axis| x.size(axis) as f64).product();
    let moments = Moments::of(x.cast(c.dtype().wide()), &axes[..]);
    let variance = moments.variance * (count / (count - c.literal("correction").unwrap_or(1.0)).max(0.0));
    Ok(vec![if c.op.starts_with("std") { variance.sqrt() } else { variance }, moments.mean()])
}

fn extreme<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let (x, axis) = if c.has("dim") { c.along()? } else { (at_least_1d(c.x()?).flatten(0), 0) };
    let [values, positions] = match c.op.ends_with("max") {
        true => [x.amax(axis), x.argmax(axis)],
        false => [x.amin(axis), x.argmin(axis)],
    };
    Ok(if c.op.starts_with("arg") { vec![positions] } else { vec![values, positions] })
}

/// As many elements of the axis as the result has, in order, and their positions.
fn first_in_order<'g>(c: &Call<'g>, is_descending: bool) -> Recorded<Vec<Tensor<'g>>> {
    let (x, axis) = c.along()?;
    let count = c.shape().get(axis).copied().unwrap_or(1);
    let positions = if is_descending { x.topk(count, axis).1 } else { x.argsort(axis).narrow(axis, 0, count) };
    Ok(vec![x.gather_unchecked(axis, positions)?, positions])
}
