//! The gradients of attention.
//!
//! Those for the queries, keys and values are fused ops too. The rest, which are that for a mask and all
//! higher ones, come from the op's composition, and so store the scores.

use crate::base::DType;
use crate::base::random::DIGITS;
use crate::graph::ops::attention::{for_each_head, scores};
use crate::graph::{Attended, Attention, AttentionPart, Mistake, Op, Recorded, Tensor, Term, View};

/// The share of `gradient` that flows from `result` to the operand at `position`.
pub(super) fn rule<'g>(
    op: Attention,
    operands: &[Tensor<'g>],
    position: usize,
    result: Tensor<'g>,
    gradient: Tensor<'g>,
) -> Recorded<Option<Tensor<'g>>> {
    let graph = result.graph();
    let wide = result.dtype().wide();
    let named = |operands: &[Tensor<'g>]| op.operands(operands).expect("the node was admitted");
    if op.part != AttentionPart::Values {
        // A copy of the operand tells this use of it from all others.
        let (mut operands, own) = (operands.to_vec(), operands[position]);
        operands[position] = own.derive(Op::View(View::Reshape), &own.dims()?, &[own])?;
        let composed = graph.with_precision(op.precision, || composed(op, named(&operands)))?;
        let copy = operands[position].id()?;
        return Ok((composed * gradient.cast(wide)).sum_all().backward(&[copy].into())?.remove(&copy));
    }
    let part = |part, operands| Attention { part, ..op }.record(operands).ok_or(Mistake::Earlier);
    let products = (gradient.cast(wide) * result.cast(wide)).transpose(1, 2).sum(-1);
    // The forward launch gives the statistics, so they belong to its pass.
    let forward = result.inspect(|node| node.origin.clone())?;
    let statistics = graph.with_origin(forward, || part(AttentionPart::Statistics, named(operands)))?;
    let backward = Some([gradient, statistics, products]);
    let all = Attended { backward, ..named(operands) };
    match [AttentionPart::QueryGradient, AttentionPart::KeyGradient, AttentionPart::ValueGradient].get(position) {
        Some(&wanted) => part(wanted, all).map(Some),
        None => Ok(Some(graph.with_precision(op.precision, || weights_and_score_gradient(op, all))?.1)),
    }
}

fn heads_first(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(x.dtype().wide()).transpose(1, 2)
}

fn scores_of<'g>(op: Attention, all: Attended<Tensor<'g>>) -> Recorded<Tensor<'g>> {
    scores(heads_first(all.q), heads_first(all.k), Term::Literal(op.scale), op.causal, all.mask)
}

/// Any part but the values, in ordinary ops and a wide type.
fn composed<'g>(op: Attention, all: Attended<Tensor<'g>>) -> Recorded<Tensor<'g>> {
    let Some([gradient, ..]) = all.backward else {
        let scores = scores_of(op, all)?;
        let peak = scores.peak(&[3])?;
        let (_, total) = scores.exponential_sum(3)?;
        let parts = [peak, total.reciprocal()].map(|part| peak.eq(f64::NEG_INFINITY).if_else(0, part));
        return Ok(scores.graph().concat(&parts, 3));
    };
    let (weights, of_scores) = weights_and_score_gradient(op, all)?;
    let heads = all.q.size(2);
    let shared = all.k.size(2);
    let by_group = |x: Tensor<'g>| x.unflatten(1, (shared, heads / shared)).sum(2);
    let result = match op.part {
        AttentionPart::QueryGradient => of_scores.matmul(for_each_head(heads_first(all.k), heads)?) * op.scale.float(),
        AttentionPart::KeyGradient => by_group(of_scores.t().matmul(heads_first(all.q))) * op.scale.float(),
        _ => by_group(weights.t().matmul(heads_first(gradient))),
    };
    Ok(result.transpose(1, 2))
}

/// The weights after dropout, and the gradient of the scores.
fn weights_and_score_gradient<'g>(op: Attention, all: Attended<Tensor<'g>>) -> Recorded<(Tensor<'g>, Tensor<'g>)> {
    let [gradient, statistics, products] = all.backward.expect("a gradient has these operands");
    let weights = (scores_of(op, all)? - statistics.narrow(3, 0, 1)).exp() * statistics.narrow(3, 1, 1);
    let of_weights = heads_first(gradient).matmul(for_each_head(heads_first(all.v), all.q.size(2))?.t());
    let kept =
        op.stream.zip(all.dropout).map(|(stream, numbers)| dropout_factors(stream, numbers, weights)).transpose()?;
    let dropped = |x: Tensor<'g>| kept.map_or(x, |kept| x * kept);
    Ok((dropped(weights), weights * (dropped(of_weights) - products.unsqueeze(3))))
}

/// What dropout multiplies each weight by. The digits of [`score_digit`](crate::base::random::score_digit)
/// are the first four of a uniform `f64`.
fn dropout_factors<'g>(stream: u32, [least, seed, draws]: [Tensor<'g>; 3], like: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let graph = like.graph();
    let dims = like.dims()?;
    let down = dims[2].div_ceil(16);
    let across = dims[3].div_ceil(16);
    let blocks = [dims[0], dims[1], down, 1, 8, across, 1, 8];
    let fractions = graph.push(Op::Uniform { stream }, DType::F64, &blocks, &[seed, draws])?;
    let digits = (fractions * graph.constant(&[1, 2, 3, 4].map(|place| (DIGITS as f64).powi(place)), [2, 1, 1, 2, 1]))
        .floor()
        % DIGITS;
    let digits =
        digits.reshape_to(&[dims[0], dims[1], 16 * down, 16 * across])?.narrow(2, 0, dims[2]).narrow(3, 0, dims[3]);
    let scale = DIGITS as f64 / (-least + DIGITS).cast(like.dtype());
    Ok(digits.ge(least).if_else(scale, 0))
}
