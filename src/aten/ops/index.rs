//! Gathers, scatters and embeddings. An index out of range fails the launch.

use super::Lower::{Many, One};
use super::OpTable;
use crate::aten::call::{Call, at_least_1d};
use crate::base::DType;
use crate::graph::{Fold, Merge, Mistake, Recorded, Reduction, Tensor, Term};

const ADD: Merge = Merge::Reduce(Reduction::Sum, true);

pub(super) const OPS: OpTable = &[
    ("gather", One(|c| c.along().and_then(|(x, axis)| Ok(x.gather(axis, index(c)?))))),
    ("index_select", One(|c| c.along().and_then(|(x, axis)| Ok(x.index_select(axis, index(c)?))))),
    ("index _unsafe_index", One(|c| c.x()?.index_axes(&c.optionals("indices")))),
    ("index_put _index_put_impl _unsafe_index_put", One(index_put)),
    ("scatter scatter_add scatter_reduce", One(scatter)),
    ("index_add index_copy index_reduce", One(scatter_slices)),
    ("searchsorted", One(searchsorted)),
    ("bucketize", One(|c| Ok(c.tensor("boundaries")?.searchsorted(c.term("self")?, c.flag("right")?)))),
    ("masked_scatter", One(masked_scatter)),
    ("histc", One(histogram)),
    ("embedding", One(|c| Ok(c.tensor("weight")?.index_select(0, c.tensor("indices")?)))),
    ("embedding_dense_backward", One(|c| embedding_backward(c, c.tensor("grad_output")?))),
    ("_embedding_bag _embedding_bag_forward_only", Many(embedding_bag)),
    ("_embedding_bag_backward _embedding_bag_dense_backward", One(embedding_bag_backward)),
    ("_embedding_bag_per_sample_weights_backward", One(bag_weights_backward)),
];

fn index<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    c.tensor("index").map(at_least_1d)
}

fn index_put<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let values = Term::Tensor(c.tensor("values")?.cast(c.dtype()));
    c.x()?.put_axes(&c.optionals("indices"), values, if c.flag("accumulate")? { ADD } else { Merge::Last })
}

fn merge(c: &Call<'_>) -> Recorded<Merge> {
    let includes_self = !c.has("include_self") || c.flag("include_self")?;
    Ok(match c.text("reduce") {
        None if c.op.ends_with("_add") => ADD,
        None => Merge::Last,
        Some("sum" | "add") => Merge::Reduce(Reduction::Sum, includes_self),
        Some("mean") => Merge::Reduce(Reduction::Mean, includes_self),
        Some("amax" | "max") => Merge::Reduce(Reduction::Max, includes_self),
        Some("amin" | "min") => Merge::Reduce(Reduction::Min, includes_self),
        Some("prod" | "multiply") => Merge::Product(includes_self),
        Some(other) => return Err(Mistake::argument(format!("there is no reduction {other:?}"))),
    })
}

fn scatter<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let (x, axis) = c.along()?;
    let indices = index(c)?;
    if indices.numel() == 0 {
        return Ok(x);
    }
    let values = match c.optional("src") {
        Some(values) => at_least_1d(values),
        None => c.tensor("value")?.expand_to(&indices.dims()?)?,
    };
    x.scatter_elements(axis, indices, values.cast(x.dtype()), merge(c)?)
}

fn scatter_slices<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let (x, axis) = c.along()?;
    let values = at_least_1d(c.tensor("source")?);
    let is_scaled = c.has("alpha") && c.literal("alpha") != Some(1.0);
    let values = if is_scaled { values * c.wide("alpha")? } else { values };
    let indices = index(c)?;
    match merge(c)? {
        // In this form, a row of a cache is written in place.
        Merge::Last if indices.numel() == 1 && x.size(axis) > 1 => {
            Ok(x.slice_scatter(values.cast(x.dtype()), axis, indices))
        }
        merge => x.scatter_slices(axis, indices, values.cast(x.dtype()), merge),
    }
}

fn searchsorted<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let sequence = c.tensor("sorted_sequence")?;
    let sorted = c.optional("sorter").map_or(sequence, |order| sequence.gather(-1, order));
    Ok(sorted.searchsorted(c.term("self")?, c.flag("right")? || c.text("side") == Some("right")))
}

fn masked_scatter<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let mask = c.tensor("mask")?.expand_to(c.shape())?.flatten(0);
    let source = c.tensor("source")?.flatten(0);
    c.graph.require(mask.sum_all().le(source.numel() as i64), "the mask selects more elements than the source has");
    Ok(mask.if_else(source.gather_unchecked(0, mask.cumsum(0) - 1)?, c.x()?.expand_to(c.shape())?.flatten(0)))
}

/// Without a range, it is that of the elements.
fn histogram<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.x()?.flatten(0).cast(if c.dtype().is_float() { c.dtype().wide() } else { DType::F64 });
    let [mut low, mut high] = [c.tensor("min")?, c.tensor("max")?].map(|bound| bound.cast(x.dtype()));
    if c.float("min")? == c.float("max")? && x.numel() > 0 {
        let margin = x.amin_all().eq(x.amax_all()).cast(x.dtype());
        low = x.amin_all() - margin;
        high = x.amax_all() + margin;
    }
    let bins = c.size("bins")?;
    let bin = ((x - low) * bins as f64 / (high - low)).cast(DType::I64).minimum(bins as i64 - 1);
    (x.ge(low) & x.le(high)).cast(DType::I64).scatter_add_zeros(0, bin, bins)
}

/// `gradient` has a row for each index.
fn embedding_backward<'g>(c: &Call<'g>, gradient: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let indices = c.tensor("indices")?.cast(DType::I64).flatten(0);
    let &[rows, width] = c.shape() else { return Err(Mistake::shape("a table", c.shape())) };
    let mut gradient = gradient.reshape_to(&[indices.numel(), width])?;
    if c.flag("scale_grad_by_freq")? {
        let counts = indices.ones_like().scatter_add_zeros(0, indices, rows)?;
        gradient /= counts.gather_unchecked(0, indices)?.unsqueeze(1);
    }
    // A scatter drops what has an index out of range.
    let padding = c.int("padding_idx")?;
    gradient.scatter_add_zeros(0, if padding < 0 { indices } else { indices.eq(padding).if_else(-1, indices) }, rows)
}

/// The bag of each index, or -1 for padding.
fn bags<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let indices = c.tensor("indices")?;
    let bags = c.tensor("offsets")?.cast(DType::I64).searchsorted(c.graph.arange(indices.numel()), true) - 1;
    Ok(indices.eq(c.int("padding_idx")?).if_else(-1, bags))
}

/// The results are the bags, each index's bag, each bag's size, and the index of each maximum.
fn embedding_bag<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let count = c.shape()[0];
    let indices = c.tensor("indices")?.cast(DType::I64);
    let bags = bags(c)?;
    let rows = c.tensor("weight")?.index_select(0, indices).cast(c.dtype().wide());
    let rows = c.optional("per_sample_weights").map_or(rows, |weights| rows * weights.unsqueeze(1));
    let sizes = bags.ones_like().scatter_add_zeros(0, bags, count)?.unsqueeze(1);
    let mut chosen = c.graph.zeros(DType::I64, []);
    let pooled = match c.int("mode")? {
        0 => rows.scatter_add_zeros(0, bags, count)?,
        1 => rows.scatter_add_zeros(0, bags, count)? / sizes.clamp_min(1),
        _ => {
            let maxima = rows.scatter_fold(Fold::Max, 0, bags, count)?;
            let is_maximum = rows.eq(maxima.gather_unchecked(0, bags)?);
            let first = is_maximum.if_else(-rows.positions(0)?, i64::MIN).scatter_fold(Fold::Max, 0, bags, count)?;
            let found = indices.gather_unchecked(0, -first.flatten(0))?.reshape_to(c.shape())?;
            chosen = sizes.gt(0).if_else(found, -1);
            sizes.gt(0).if_else(maxima, 0)
        }
    };
    // PyTorch sizes these by device and mode. The backward ops here do without them.
    let fitted = |x: Tensor<'g>, number| match c.result(number) {
        Some(result) if result.shape.iter().product::<usize>() == x.numel() => x,
        _ => c.graph.zeros(DType::I64, []),
    };
    Ok(vec![pooled, fitted(bags, 1), fitted(sizes, 2), chosen])
}

fn embedding_bag_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let mut gradient = c.wide("grad")?;
    if c.int("mode")? == 2 {
        return gradient.scatter_add_zeros(0, c.tensor("maximum_indices")?.cast(DType::I64), c.shape()[0]);
    }
    let bags = if c.has("offsets") { bags(c)? } else { c.tensor("offset2bag")?.cast(DType::I64) };
    if c.int("mode")? == 1 {
        gradient = gradient / bags.ones_like().scatter_add_zeros(0, bags, gradient.size(0))?.clamp_min(1).unsqueeze(1);
    }
    let rows = is_in_bag(bags, gradient).if_else(gradient.gather_unchecked(0, bags)?, 0);
    embedding_backward(c, c.optional("per_sample_weights").map_or(rows, |weights| rows * weights.unsqueeze(1)))
}

fn is_in_bag<'g>(bags: Tensor<'g>, gradient: Tensor<'g>) -> Tensor<'g> {
    (bags.ge(0) & bags.lt(gradient.size(0) as i64)).unsqueeze(1)
}

fn bag_weights_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let bags = bags(c)?;
    let gradient = c.wide("grad")?;
    let rows = c.wide("weight")?.gather_unchecked(0, c.tensor("indices")?.cast(DType::I64))?;
    Ok(is_in_bag(bags, gradient).if_else(gradient.gather_unchecked(0, bags)? * rows, 0).sum(1))
}
