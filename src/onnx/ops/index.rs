//! Gathers and scatters. A negative index counts from the end.

use super::InputUse::{Data, NoGradient};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, Value, shape};
use crate::graph::{Mistake, Recorded, Tensor};
use crate::onnx::file::GradientStop;

pub(super) const OPERATORS: &[Operator] = &[
    op("Gather", &[Data, NoGradient], &["axis"], |c| {
        let x = c.input(0)?;
        let axis = c.axis(c.input(0)?, 0)?;
        let picked = match (c.literal(1), x.size(axis) as i64) {
            (Some(Value::Int(position)), size) if (-size..size).contains(&position) => x.select(axis, position),
            _ => x.index_select(axis, wrap_negative(c.input(1)?, x.size(axis))?),
        };
        one(match c.node.gradient_stop {
            Some(GradientStop::Row(row)) if (axis, x.ndim()) == (0, 2) => {
                c.input(1)?.eq(row).unsqueeze(-1).if_else(picked.detach(), picked)
            }
            _ => picked,
        })
    }),
    op("GatherElements", &[Data, NoGradient], &["axis"], |c| {
        let x = c.input(0)?;
        let axis = c.axis(c.input(0)?, 0)?;
        one(x.gather(axis, wrap_negative(c.input(1)?, x.size(axis))?))
    }),
    op("GatherND", &[Data, NoGradient], &["batch_dims"], gather_nd),
    op("ScatterElements", &[Data, NoGradient, Data], &["axis", "reduction"], scatter)
        .with_choices(&[("reduction", &["none", "add", "mul", "max", "min", "mean"])]),
];

/// Makes negative indices count from the end. An index that is out of range stays as it is, so that the error shows it.
fn wrap_negative(indices: Tensor<'_>, size: usize) -> Recorded<Tensor<'_>> {
    let indices = indices.as_indices()?;
    let size = size as i64;
    Ok((indices.lt(0) & indices.ge(-size)).if_else(indices + size, indices))
}

fn gather_nd<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let indices = c.input(1)?;
    let dims = x.dims()?;
    let index_dims = indices.dims()?;
    let batch_dims = usize::try_from(c.int("batch_dims")?.unwrap_or(0));
    let fitting = index_dims.split_last().zip(batch_dims.ok()).filter(|&((&depth, outer), batch_dims)| {
        batch_dims <= outer.len() && batch_dims + depth <= dims.len() && outer[..batch_dims] == dims[..batch_dims]
    });
    let Some(((&depth, outer), batch_dims)) = fitting else {
        return Err(Mistake::shape(format!("indices that fit {dims:?} and its batch axes"), &index_dims));
    };
    // Flattens each tuple of indices into one row number.
    let batches = [&outer[..batch_dims], &vec![1; outer.len() - batch_dims]].concat();
    let mut rows = c.graph.arange(shape::count(&batches)).reshape_to(&batches)?.expand_to(outer)?;
    for (index, &size) in dims[batch_dims..batch_dims + depth].iter().enumerate() {
        rows = rows * size as i64 + wrap_negative(indices.select(-1, index), size)?.checked_index(size, None)?;
    }
    let (indexed, slice_dims) = dims.split_at(batch_dims + depth);
    let table = x.reshape_to(&[shape::count(indexed), shape::count(slice_dims)])?;
    one(table.gather_unchecked(0, rows.flatten(0))?.reshape_to(&[outer, slice_dims].concat())?)
}

fn scatter<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(c.input(0)?, 0)?;
    let indices = wrap_negative(c.input(1)?, x.size(axis))?;
    let updates = c.input_like(2, x)?.cast(x.dtype());
    if updates.dims()? != indices.dims()? || indices.ndim() != x.ndim() {
        return Err(Mistake::shape(
            format!("updates and indices of one shape, with {} axes", x.ndim()),
            &updates.dims()?,
        ));
    }
    let combine: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> = match c.choice("reduction")? {
        _ if indices.numel() == 0 => return one(x),
        "add" => return one(x.scatter_add(axis, indices, updates)),
        "mean" => {
            let counts = x.ones_like().scatter_add(axis, indices, updates.ones_like());
            let sums = x.scatter_add(axis, indices, updates);
            return one(if x.dtype().is_float() { sums / counts } else { sums.floor_divide(counts) });
        }
        "mul" => |a, b| a * b,
        "max" => Tensor::maximum,
        "min" => Tensor::minimum,
        _ => |_, later| later,
    };
    // Sorting by target puts the updates of one element side by side. A segmented scan then leaves their combination in
    // the last of them.
    let count = indices.size(axis);
    let order = indices.checked_index(x.size(axis), None)?.argsort(axis);
    let targets = indices.gather_unchecked(axis, order)?;
    let mut values = updates.gather_unchecked(axis, order)?;
    let scans = c.choice("reduction")? != "none";
    for distance in
        std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(|&distance| scans && distance < count)
    {
        let earlier = |all: Tensor<'g>, fill: i64| all.narrow(axis, 0, count - distance).pad(axis, distance, 0, fill);
        values = earlier(targets, -1).eq(targets).if_else(combine(earlier(values, 0), values), values);
    }
    let is_last = targets.ne(targets.narrow(axis, 1, count - 1).pad(axis, 0, 1, -1));
    let positions = is_last.if_else(targets.positions(axis)? + 1, 0);
    // For each element of `x`, 1 plus the position of its last update, or 0 if it has none.
    let sources = c.graph.zeros(DType::I64, x.shape()).scatter_add(axis, targets, positions);
    for other in (0..x.ndim()).filter(|&other| other != axis) {
        values = values.pad(other, 0, sources.dims()?[other] - values.size(other), 0);
    }
    one(sources.gt(0).if_else(combine(x, values.gather_unchecked(axis, (sources - 1).clamp_min(0))?), x))
}
