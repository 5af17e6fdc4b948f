//! Losses over `[batch, classes, ..]`.

use super::Slot::{Data, Setting};
use super::{Call, Operator, one, op};
use crate::graph::{Mistake, Recorded, Tensor};

const SETTINGS: &[&str] = &["ignore_index", "reduction"];

pub(super) const OPERATORS: &[Operator] = &[
    op("NegativeLogLikelihoodLoss", &[Data, Setting, Setting], SETTINGS, |c| {
        one(c.input(0)?.widened(|x| surprise(c, x))?)
    }),
    op("SoftmaxCrossEntropyLoss", &[Data, Setting, Setting], SETTINGS, |c| {
        let x = c.floats(0)?;
        let logs = x.cast(x.dtype().wide()).log_softmax(1);
        Ok(vec![surprise(c, logs)?.cast(x.dtype()), logs.cast(x.dtype())])
    }),
];

/// The loss for these logarithms of probabilities.
fn surprise<'g>(c: &Call<'_, 'g>, logs: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let dims = logs.dims()?;
    let labels = c.input(1)?;
    let ignored = c.int("ignore_index")?;
    if dims.len() < 2 || *labels.dims()? != [&dims[..1], &dims[2..]].concat() {
        return Err(Mistake::shape(
            format!("a label for each position of {dims:?}, apart from axis 1"),
            &labels.dims()?,
        ));
    }
    let labels = labels.checked_index(dims[1], ignored)?;
    let weights = match c.optional(2)? {
        Some(weights) => weights.cast(logs.dtype()).reshape_to(&dims[1..2])?.pick(0, labels.flatten(0))?,
        None => c.graph.ones(logs.dtype(), [labels.numel()]),
    };
    let counted = |x: Tensor<'g>| ignored.map_or(x, |ignored| labels.eq(ignored).if_else(0, x));
    let weights = weights.reshape_to(&labels.dims()?)?;
    let losses = counted(-logs.pick(1, labels.unsqueeze(1))?.squeeze(1) * weights);
    Ok(match c.word("reduction")? {
        "none" => losses,
        "sum" => losses.sum_all(),
        _ => losses.sum_all() / counted(weights).sum_all(),
    })
}
