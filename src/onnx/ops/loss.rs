//! Losses over `[batch, classes, ..]`.

use super::InputUse::{Data, NoGradient};
use super::{NodeContext, Operator, one, op};
use crate::graph::{Mistake, Recorded, Tensor};

const ATTRIBUTES: &[&str] = &["ignore_index", "reduction"];
const CHOICES: &[(&str, &[&str])] = &[("reduction", &["mean", "sum", "none"])];

pub(super) const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", &[Data, NoGradient, NoGradient], ATTRIBUTES, |c| {
        one(c.input(0)?.widened(|x| nll_loss(c, x))?)
    })
    .with_choices(CHOICES)
    .loss_part(),
    op("SoftmaxCrossEntropyLoss", &[Data, NoGradient, NoGradient], ATTRIBUTES, |c| {
        let x = c.float_input(0)?;
        let log_probs = x.cast(x.dtype().wide()).log_softmax(1);
        Ok(vec![nll_loss(c, log_probs)?.cast(x.dtype()), log_probs.cast(x.dtype())])
    })
    .with_choices(CHOICES)
    .loss_part(),
];

/// The negative log-likelihood of the node's labels, with its class weights and its reduction.
fn nll_loss<'g>(c: &NodeContext<'_, 'g>, log_probs: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let dims = log_probs.dims()?;
    let labels = c.input(1)?;
    let ignored = c.int("ignore_index")?;
    if dims.len() < 2 || *labels.dims()? != [&dims[..1], &dims[2..]].concat() {
        return Err(Mistake::shape(
            format!("a label for each position of {dims:?}, apart from axis 1"),
            &labels.dims()?,
        ));
    }
    let labels = labels.checked_index(dims[1], ignored)?;
    let weights = match c.optional_input(2)? {
        Some(weights) => {
            weights.cast(log_probs.dtype()).reshape_to(&dims[1..2])?.gather_unchecked(0, labels.flatten(0))?
        }
        None => c.graph.ones(log_probs.dtype(), [labels.numel()]),
    };
    let zero_ignored = |x: Tensor<'g>| ignored.map_or(x, |ignored| labels.eq(ignored).if_else(0, x));
    let weights = weights.reshape_to(&labels.dims()?)?;
    let losses = zero_ignored(-log_probs.gather_unchecked(1, labels.unsqueeze(1))?.squeeze(1) * weights);
    Ok(match c.choice("reduction")? {
        "none" => losses,
        "sum" => losses.sum_all(),
        _ => losses.sum_all() / zero_ignored(weights).sum_all(),
    })
}
