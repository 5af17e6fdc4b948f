//! Scatters. A negative index counts from the end, and of several updates that overwrite one element, the last wins.

use super::InputUse::{Data, NoGradient};
use super::index::{as_rows, wrap_negative};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::Value;
use crate::graph::{Merge, Mistake, Recorded, Reduction};

const REDUCTIONS: &[(&str, &[&str])] = &[("reduction", &["none", "add", "mul", "max", "min", "mean"])];

pub(super) const OPERATORS: &[Operator] = &[
    op("Scatter", &[Data, NoGradient, Data], &["axis"], scatter_elements).with_choices(REDUCTIONS),
    op("ScatterElements", &[Data, NoGradient, Data], &["axis", "reduction"], scatter_elements).with_choices(REDUCTIONS),
    op("ScatterND", &[Data, NoGradient, Data], &["reduction"], scatter_nd).with_choices(REDUCTIONS),
];

fn scatter_elements<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let axis = c.axis(x, 0)?;
    let indices = wrap_negative(c.input(1)?, x.size(axis))?;
    let updates = c.input_like(2, x)?.cast(x.dtype());
    if updates.dims()? != indices.dims()? || indices.ndim() != x.ndim() {
        return Err(Mistake::shape(
            format!("updates and indices of one shape, with {} axes", x.ndim()),
            &updates.dims()?,
        ));
    }
    one(x.scatter_elements(axis, indices, updates, merge(c)?)?)
}

fn scatter_nd<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let (table, rows) = as_rows(x, c.input(1)?, 0)?;
    let row_dims = &table.dims()?[1..];
    _ = c.shaped_input(2, &[&rows.dims()?, row_dims].concat())?;
    let updates = c.input_like(2, x)?.cast(x.dtype()).reshape_to(&[&[rows.numel()], row_dims].concat())?;
    let result = match (merge(c)?, first_of_consecutive_rows(c, table.size(0))) {
        (Merge::Last, Some(first)) => table.slice_scatter(updates, 0, first),
        (merge, _) => table.scatter_slices(0, rows.flatten(0), updates, merge)?,
    };
    one(result.reshape_to(&x.dims()?)?)
}

/// The first index, if the indices are known to be a range of the first axis. PyTorch assigns to a slice that way.
fn first_of_consecutive_rows(c: &NodeContext<'_, '_>, size: usize) -> Option<i64> {
    let indices = c.value(1)?.known.as_ref().filter(|indices| indices.shape().last() == Some(&1))?;
    let first = indices.values().next()?.int();
    let fits = (0..=size as i64 - indices.len() as i64).contains(&first);
    (fits && indices.values().map(Value::int).eq(first..first + indices.len() as i64)).then_some(first)
}

fn merge(c: &NodeContext<'_, '_>) -> Recorded<Merge> {
    Ok(match c.choice("reduction")? {
        "add" => Merge::Reduce(Reduction::Sum, true),
        "mean" => Merge::Reduce(Reduction::Mean, true),
        "max" => Merge::Reduce(Reduction::Max, true),
        "min" => Merge::Reduce(Reduction::Min, true),
        "mul" => Merge::Product(true),
        _ => Merge::Last,
    })
}
