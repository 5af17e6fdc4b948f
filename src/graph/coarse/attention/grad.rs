//! The gradients of attention.
//!
//! They are fused ops too. All higher derivatives come from attention written in ordinary ops, and so store the scores.

use super::{
    AttentionOp, AttentionOperands, AttentionPart, BackwardOperands, DropoutOperands, repeat_kv_heads, scores,
};
use crate::base::DType;
use crate::base::random::{DIGITS, Packing};
use crate::graph::{Backprop, Op, Recorded, Tensor, Term};

/// The gradient of the operand at `position`.
pub(super) fn rule<'g>(op: AttentionOp, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
    let Backprop { operands, result, gradient } = node;
    let graph = result.graph();
    let wide = result.dtype().wide();
    let named = |operands: &[Tensor<'g>]| op.operands(operands).expect("the node was admitted");
    if op.part != AttentionPart::Output {
        // Differentiating with respect to a copy of the operand keeps its other uses out of this gradient.
        let original = operands[position];
        let mut operands = operands.to_vec();
        operands[position] = original.fresh()?;
        let composed = graph.with_precision(op.precision, || composed(op, named(&operands)))?;
        let copy = operands[position].id()?;
        return Ok((composed * gradient.cast(wide)).sum_all().backward(&[copy].into())?.remove(&copy));
    }
    let record = |part, operands: AttentionOperands<_>| graph.apply(AttentionOp { part, ..op }, &operands.list());
    let delta = (gradient.cast(wide) * result.cast(wide)).transpose(1, 2).sum(-1);
    // The forward launch gives the statistics, so they are recorded as a part of the forward pass.
    let forward = result.inspect(Clone::clone)?;
    let statistics =
        graph.with_provenance(forward.origin, forward.round, || record(AttentionPart::Statistics, named(operands)))?;
    let backward = Some(BackwardOperands { output_gradient: gradient, statistics, delta });
    let operands = AttentionOperands { backward, ..named(operands) };
    let parts = [AttentionPart::QueryGradient, AttentionPart::KeyGradient, AttentionPart::ValueGradient];
    record(parts.get(position).copied().unwrap_or(AttentionPart::MaskGradient { items: 1 }), operands).map(Some)
}

fn heads_first(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(x.dtype().wide()).transpose(1, 2)
}

fn scores_of<'g>(op: AttentionOp, operands: AttentionOperands<Tensor<'g>>) -> Recorded<Tensor<'g>> {
    scores(heads_first(operands.q), heads_first(operands.k), Term::Literal(op.scale), op.causal, operands.mask)
}

/// Any part but the output, in ordinary ops and a wide type.
fn composed<'g>(op: AttentionOp, operands: AttentionOperands<Tensor<'g>>) -> Recorded<Tensor<'g>> {
    let AttentionOperands { q, k, backward, .. } = operands;
    let Some(backward) = backward else {
        let scores = scores_of(op, operands)?;
        let peak = scores.detached_max(&[3])?;
        let (_, total) = scores.softmax_terms(3)?;
        let statistics = [peak, total.reciprocal()].map(|part| peak.eq(f64::NEG_INFINITY).if_else(0, part));
        return Ok(scores.graph().concat(&statistics, 3));
    };
    let (weights, score_gradient) = weights_and_score_gradient(op, operands)?;
    let heads = q.size(2);
    let kv_heads = k.size(2);
    let sum_groups = |x: Tensor<'g>| x.unflatten(1, (kv_heads, heads / kv_heads)).sum(2);
    let scale = op.scale.float();
    let result = match op.part {
        AttentionPart::MaskGradient { items } => {
            return Ok(score_gradient.unflatten(0, (q.size(0) / items, items)).sum(1));
        }
        AttentionPart::QueryGradient => score_gradient.matmul(repeat_kv_heads(heads_first(k), heads)?) * scale,
        AttentionPart::KeyGradient => sum_groups(score_gradient.t().matmul(heads_first(q))) * scale,
        _ => sum_groups(weights.t().matmul(heads_first(backward.output_gradient))),
    };
    Ok(result.transpose(1, 2))
}

/// The attention weights after dropout, and the gradient of the scores.
fn weights_and_score_gradient<'g>(
    op: AttentionOp,
    operands: AttentionOperands<Tensor<'g>>,
) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
    let AttentionOperands { q, v, backward, dropout, .. } = operands;
    let BackwardOperands { output_gradient, statistics, delta } = backward.expect("a gradient has these operands");
    let weights = (scores_of(op, operands)? - statistics.narrow(3, 0, 1)).exp() * statistics.narrow(3, 1, 1);
    let weight_gradient = heads_first(output_gradient).matmul(repeat_kv_heads(heads_first(v), q.size(2))?.t());
    let factors = op.stream.zip(dropout).map(|(stream, dropout)| dropout_factors(stream, dropout, weights));
    let factors = factors.transpose()?;
    let dropped = |x: Tensor<'g>| factors.map_or(x, |factors| x * factors);
    Ok((dropped(weights), weights * (dropped(weight_gradient) - delta.unsqueeze(3))))
}

/// What dropout multiplies each of `weights` by.
fn dropout_factors<'g>(stream: u32, dropout: DropoutOperands<Tensor<'g>>, weights: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let DropoutOperands { threshold, seed, counter } = dropout;
    let uniform = Op::Uniform { stream, packing: Packing::Scores };
    let digits = weights.graph().push(uniform, DType::F32, &weights.dims()?, &[seed, counter])? * DIGITS;
    let scale = DIGITS as f64 / (-threshold + DIGITS).cast(weights.dtype());
    Ok(digits.ge(threshold.cast(DType::F32)).if_else(scale, 0))
}
