//! Operators that take positions from a tensor. A negative one counts from the end.

use super::Slot::{Data, Setting};
use super::{Call, Operator, Outputs, one, op};
use crate::base::{DType, Value, shape};
use crate::graph::{Mistake, Recorded, Tensor};
use crate::onnx::file::Stop;

pub(super) const OPERATORS: &[Operator] = &[
    op("Gather", &[Data, Setting], &["axis"], |c| {
        let x = c.input(0)?;
        let axis = c.axis(c.input(0)?, 0)?;
        let picked = match (c.literal(1), x.size(axis) as i64) {
            (Some(Value::Int(position)), size) if (-size..size).contains(&position) => x.select(axis, position),
            _ => x.index_select(axis, from_start(c.input(1)?, x.size(axis))?),
        };
        one(match c.node.stop {
            Some(Stop::Row(row)) if (axis, x.ndim()) == (0, 2) => {
                c.input(1)?.eq(row).unsqueeze(-1).if_else(picked.detach(), picked)
            }
            _ => picked,
        })
    }),
    op("GatherElements", &[Data, Setting], &["axis"], |c| {
        let x = c.input(0)?;
        let axis = c.axis(c.input(0)?, 0)?;
        one(x.gather(axis, from_start(c.input(1)?, x.size(axis))?))
    }),
    op("GatherND", &[Data, Setting], &["batch_dims"], gather_nd),
    op("ScatterElements", &[Data, Setting, Data], &["axis", "reduction"], scatter),
];

/// An index that is out of range stays as it is, for the error to show.
fn from_start(indices: Tensor<'_>, size: usize) -> Recorded<Tensor<'_>> {
    let indices = indices.as_indices()?;
    let size = size as i64;
    Ok((indices.lt(0) & indices.ge(-size)).if_else(indices + size, indices))
}

fn gather_nd<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let indices = c.input(1)?;
    let dims = x.dims()?;
    let given = indices.dims()?;
    let shared = usize::try_from(c.int("batch_dims")?.unwrap_or(0));
    let fitting = given.split_last().zip(shared.ok()).filter(|&((&depth, outer), shared)| {
        shared <= outer.len() && shared + depth <= dims.len() && outer[..shared] == dims[..shared]
    });
    let Some(((&depth, outer), shared)) = fitting else {
        return Err(Mistake::shape(format!("indices that fit {dims:?} and its batch axes"), &given));
    };
    // Each tuple of indices becomes the number of one row.
    let batches = [&outer[..shared], &vec![1; outer.len() - shared]].concat();
    let mut rows = c.graph.arange(shape::count(&batches)).reshape_to(&batches)?.expand_to(outer)?;
    for (place, &size) in dims[shared..shared + depth].iter().enumerate() {
        rows = rows * size as i64 + from_start(indices.select(-1, place), size)?.checked_index(size, None)?;
    }
    let (indexed, rest) = dims.split_at(shared + depth);
    let table = x.reshape_to(&[shape::count(indexed), shape::count(rest)])?;
    one(table.pick(0, rows.flatten(0))?.reshape_to(&[outer, rest].concat())?)
}

fn scatter<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(c.input(0)?, 0)?;
    let indices = from_start(c.input(1)?, x.size(axis))?;
    let updates = c.like(2, x)?.cast(x.dtype());
    if updates.dims()? != indices.dims()? || indices.ndim() != x.ndim() {
        return Err(Mistake::shape(
            format!("updates and indices of one shape, with {} axes", x.ndim()),
            &updates.dims()?,
        ));
    }
    let combine: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g> = match c.word("reduction")? {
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
    // Sorted by target, the updates of one element lie side by side. A scan leaves their combination in the last of them.
    let count = indices.size(axis);
    let order = indices.checked_index(x.size(axis), None)?.argsort(axis);
    let targets = indices.pick(axis, order)?;
    let mut values = updates.pick(axis, order)?;
    let scans = c.word("reduction")? != "none";
    for distance in
        std::iter::successors(Some(1), |distance| Some(2 * distance)).take_while(|&far| scans && far < count)
    {
        let earlier = |all: Tensor<'g>, fill: i64| all.narrow(axis, 0, count - distance).pad(axis, distance, 0, fill);
        values = earlier(targets, -1).eq(targets).if_else(combine(earlier(values, 0), values), values);
    }
    let is_last = targets.ne(targets.narrow(axis, 1, count - 1).pad(axis, 0, 1, -1));
    let places = is_last.if_else(targets.positions(axis)? + 1, 0);
    let sources = c.graph.zeros(DType::I64, x.shape()).scatter_add(axis, targets, places);
    for other in (0..x.ndim()).filter(|&other| other != axis) {
        values = values.pad(other, 0, sources.dims()?[other] - values.size(other), 0);
    }
    one(sources.gt(0).if_else(combine(x, values.pick(axis, (sources - 1).clamp_min(0))?), x))
}
