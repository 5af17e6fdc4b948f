//! Gathers and one-hot vectors. A negative index counts from the end.

use super::InputUse::{Data, DecidesShape, NoGradient};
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
    op("GatherND", &[Data, NoGradient], &["batch_dims"], |c| {
        let (table, rows) = as_rows(c.input(0)?, c.input(1)?, c.int("batch_dims")?.unwrap_or(0))?;
        let shape = [&rows.dims()?, &table.dims()?[1..]].concat();
        one(table.gather_unchecked(0, rows.flatten(0))?.reshape_to(&shape)?)
    }),
    op("OneHot", &[NoGradient, DecidesShape, NoGradient], &["axis"], one_hot),
    op("ReverseSequence", &[Data, NoGradient], &["batch_axis", "time_axis"], reverse_sequence),
];

/// Makes negative indices count from the end. An index that is out of range stays as it is, so that the error shows it.
pub(super) fn wrap_negative(indices: Tensor<'_>, size: usize) -> Recorded<Tensor<'_>> {
    let indices = indices.as_indices()?;
    let size = size as i64;
    Ok((indices.lt(0) & indices.ge(-size)).if_else(indices + size, indices))
}

/// For `GatherND` and `ScatterND`: `x` with its batch axes and its indexed axes merged into one, and the row of it that
/// each tuple along the last axis of `indices` names.
pub(super) fn as_rows<'g>(x: Tensor<'g>, indices: Tensor<'g>, batch_dims: i64) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
    let dims = x.dims()?;
    let index_dims = indices.dims()?;
    let batch_dims = usize::try_from(batch_dims);
    let fitting = index_dims.split_last().zip(batch_dims.ok()).filter(|&((&depth, outer), batch_dims)| {
        batch_dims <= outer.len() && batch_dims + depth <= dims.len() && outer[..batch_dims] == dims[..batch_dims]
    });
    let Some(((&depth, outer), batch_dims)) = fitting else {
        return Err(Mistake::shape(format!("indices that fit {dims:?} and its batch axes"), &index_dims));
    };
    let batches = [&outer[..batch_dims], &vec![1; outer.len() - batch_dims]].concat();
    let mut rows = x.graph().arange(shape::count(&batches)).reshape_to(&batches)?.expand_to(outer)?;
    for (index, &size) in dims[batch_dims..batch_dims + depth].iter().enumerate() {
        rows = rows * size as i64 + wrap_negative(indices.select(-1, index), size)?.checked_index(size, None)?;
    }
    let (indexed, slice_dims) = dims.split_at(batch_dims + depth);
    Ok((x.reshape_to(&[&[shape::count(indexed)], slice_dims].concat())?, rows))
}

/// An index out of range sets no element, as ONNX specifies.
fn one_hot<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let depth = c.known_scalar(1)?.int();
    let depth = usize::try_from(depth).map_err(|_| Mistake::argument(format!("the depth {depth} is negative")))?;
    let indices = wrap_negative(c.input(0)?.cast(DType::I64), depth)?;
    let axis = c.axis(indices.unsqueeze(0), -1)?;
    let classes = c.graph.arange(depth).reshape_to(&[&[depth], &vec![1; indices.ndim() - axis][..]].concat())?;
    let values = c.shaped_input(2, &[2])?;
    one(indices.unsqueeze(axis).eq(classes).if_else(values.select(0, 1), values.select(0, 0)))
}

fn reverse_sequence<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let batch = x.axis(c.int("batch_axis")?.unwrap_or(1))?;
    let time = x.axis(c.int("time_axis")?.unwrap_or(0))?;
    if batch + time != 1 {
        return Err(Mistake::argument("one of batch_axis and time_axis has to be 0, and the other 1"));
    }
    let lengths = c.shaped_input(1, &[x.size(batch)])?.checked_index(x.size(time) + 1, None)?;
    let lengths = lengths.reshape_to(&[&[x.size(batch)], &vec![1; x.ndim() - 1 - batch][..]].concat())?;
    let steps = x.positions(time)?;
    one(x.gather_unchecked(time, steps.lt(lengths).if_else(lengths - 1 - steps, steps).expand_to(&x.dims()?)?)?)
}
