//! The losses that PyTorch's decompositions would turn into gathers and scatters, or round more often.

use super::Lower::{Many, One};
use super::{OpTable, along_axis};
use crate::aten::call::Call;
use crate::graph::{Recorded, Tensor};

/// ATen's values of `reduction`.
const NONE: i64 = 0;
const MEAN: i64 = 1;

pub(super) const OPS: OpTable = &[
    ("nll_loss_forward nll_loss2d_forward", Many(nll)),
    ("nll_loss_backward nll_loss2d_backward", One(nll_backward)),
    ("mse_loss", One(|c| reduced(c, (c.wide("self")? - c.wide("target")?).square()))),
    ("binary_cross_entropy_with_logits", One(with_logits)),
];

fn reduced<'g>(c: &Call<'g>, losses: Tensor<'g>) -> Recorded<Tensor<'g>> {
    Ok(match c.int("reduction")? {
        NONE => losses,
        MEAN => losses.mean_all(),
        _ => losses.sum_all(),
    })
}

/// The labels of a negative log-likelihood. Each tensor keeps the axis of the classes.
struct Labels<'g> {
    axis: usize,
    /// Where the class is the label. A masked sum, unlike a gather, stays in the kernel that computes the softmax.
    is_label: Tensor<'g>,
    is_counted: Tensor<'g>,
    /// Each label's weight, if classes have one.
    weights: Option<Tensor<'g>>,
}

fn labels<'g>(c: &Call<'g>) -> Recorded<Labels<'g>> {
    let x = c.x()?;
    let axis = usize::from(x.ndim() > 1);
    let ignored = c.int("ignore_index")?;
    let mut shape = x.shape();
    let classes = std::mem::replace(&mut shape[axis], 1);
    let labels = c.tensor("target")?.checked_index(classes, Some(ignored))?.reshape_to(&shape)?;
    let is_counted = labels.ne(ignored);
    let is_label = is_counted.if_else(labels, -1).eq(x.positions(axis)?);
    let weights = c.optional("weight").map(|weights| along_axis(weights.cast(c.dtype().wide()), axis, x.ndim()));
    Ok(Labels { axis, is_label, is_counted, weights: weights.map(|all| is_label.if_else(all, 0).sum_keepdim(axis)) })
}

fn nll<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let Labels { axis, is_label, is_counted, weights } = labels(c)?;
    let losses = -is_label.if_else(c.wide("self")?, 0).sum_keepdim(axis);
    let losses = weights.map_or(losses, |weights| losses * weights);
    let total = weights.unwrap_or(is_counted).sum_all().cast(losses.dtype());
    Ok(match c.int("reduction")? {
        NONE if c.x()?.ndim() > 1 => vec![losses, total.zeros_like()],
        MEAN => vec![losses.sum_all() / total, total],
        _ => vec![losses.sum_all(), total],
    })
}

fn nll_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let Labels { is_label, is_counted, weights, .. } = labels(c)?;
    let gradient = match c.int("reduction")? {
        NONE => c.wide("grad_output")?.reshape_to(&is_counted.dims()?)?,
        MEAN => c.wide("grad_output")? / c.wide("total_weight")?,
        _ => c.wide("grad_output")?,
    };
    Ok(is_label.if_else(-weights.map_or(gradient, |weights| gradient * weights), 0))
}

fn with_logits<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.wide("self")?;
    let target = c.wide("target")?;
    let positive = if c.has("pos_weight") { target * c.wide("pos_weight")? } else { target };
    let losses = (1.0 - target) * x.softplus() + positive * (-x).softplus();
    reduced(c, if c.has("weight") { losses * c.wide("weight")? } else { losses })
}
