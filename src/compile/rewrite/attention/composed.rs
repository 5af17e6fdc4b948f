//! Finds attention that is composed of matmuls and a softmax, together with its backward pass.
//!
//! All that depends on the scores has to end in one of four matmuls, or in the sum that gives a bias its gradient. Nothing else then needs the scores once those are replaced.

use std::collections::{BTreeSet, HashSet};
use std::iter::successors;

use super::dropout::WeightDropout;
use super::matcher::{Matcher, Matrices, split_axes};
use super::softmax::Softmax;
use crate::compile::Machine;
use crate::compile::cost::AttentionSizes;
use crate::graph::{Binary, Dag, NodeId, Op, Reduce, View, max_fused_head_size};

/// The most nodes between the scores and the matmuls that they end in.
const MAX_NODES: usize = 96;
/// A score that is replaced by this or less has no weight, unless all of its row are.
pub(super) const HIDING_SCORE: f64 = -1e8;

/// Why attention stays as it is, in the words of a dump.
type Refusal = &'static str;
const OTHER_USE: Refusal = "not fused: scores have another use";
const DROPOUT: Refusal = "not fused: the dropout is not attention's";
const OTHER_OP: Refusal = "not fused: an op is no scale, bias or mask";
const OTHER_GRADIENT: Refusal = "not fused: the gradient is not attention's";
const OTHER_TYPES: Refusal = "not fused: types or precisions differ";
const WIDE_HEADS: Refusal = "not fused: heads are too wide";
const SLOWER: Refusal = "not fused: matmuls are faster";

/// A mask, which lets a score through where it equals `keeps_if`.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mask {
    pub node: NodeId,
    pub keeps_if: bool,
}

/// The ops between a matmul and the softmax, or between the softmax's gradient and a matmul.
#[derive(Default)]
pub(super) struct ScoreOps {
    pub scale: f64,
    /// Each with its own scale.
    pub biases: Vec<(NodeId, f64)>,
    pub masks: Vec<Mask>,
    /// What all masks put in place of a score.
    pub fill: Option<f64>,
}

/// The queries or the keys, and the node that undoes a scale of theirs in their gradient, if that scale has moved into the op.
#[derive(Clone, Copy)]
pub(super) struct ScoreFactor {
    pub matrices: Matrices,
    pub rescale: Option<NodeId>,
}

pub(super) struct Composed {
    pub scores: NodeId,
    pub sizes: AttentionSizes,
    pub q: ScoreFactor,
    pub k: ScoreFactor,
    pub v: Matrices,
    pub ops: ScoreOps,
    /// Whether a query that sees no key gives NaN, and not zeros.
    pub gives_nan: bool,
    pub output_gradient: Option<Matrices>,
    /// The matmuls that give the output, and the gradients of the queries, the keys and the values.
    pub results: [Option<Matrices>; 4],
    pub dropout: Option<WeightDropout>,
    /// Sums of the logits' gradient over a batch, each with its scale.
    pub bias_gradients: Vec<(NodeId, f64)>,
}

/// What depends on a matmul, up to the next ones.
struct ScoreUsers<'d> {
    matcher: Matcher<'d>,
    nodes: BTreeSet<NodeId>,
    matmuls: Vec<NodeId>,
    /// The sums over whole matrices that it also ends in.
    sums: Vec<NodeId>,
    /// Whether it has no other way out.
    is_closed: bool,
}

impl Composed {
    /// It is `None` unless `scores` is a batched matmul that leads to a softmax.
    pub fn find(dag: &Dag, roots: &HashSet<NodeId>, scores: NodeId, machine: Machine) -> Option<Result<Self, Refusal>> {
        (dag[scores].op.is_matmul() && dag[scores].shape.len() > 2).then_some(())?;
        let region = ScoreUsers::after(dag, roots, scores);
        let softmax = region.nodes.iter().find_map(|&id| Softmax::find(region.matcher, id))?;
        Some(region.composed(scores, softmax).and_then(|mut composed| {
            composed.check_fit(dag, machine)?;
            composed.absorb_scales(region.matcher, roots);
            Ok(composed)
        }))
    }

    /// The nodes that the fused op stands in for.
    pub fn replaced(&self) -> impl Iterator<Item = NodeId> {
        self.matmuls()
            .chain(self.q.rescale)
            .chain(self.k.rescale)
            .chain(self.bias_gradients.iter().map(|&(sum, _)| sum))
    }

    fn matmuls(&self) -> impl Iterator<Item = NodeId> {
        self.results.iter().flatten().map(|result| result.node)
    }

    fn check_fit(&self, dag: &Dag, machine: Machine) -> Result<(), Refusal> {
        let scores = &dag[self.scores];
        let sizes = self.sizes;
        if self.matmuls().any(|id| dag[id].dtype != scores.dtype || dag[id].op != scores.op) {
            return Err(OTHER_TYPES);
        }
        if sizes.key_size.max(sizes.value_size) > max_fused_head_size(scores.dtype) {
            return Err(WIDE_HEADS);
        }
        let tf32 = machine.uses_tf32(scores.op.precision(), scores.dtype);
        machine.fuses_attention(sizes, scores.dtype, tf32).then_some(()).ok_or(SLOWER)
    }

    /// Moves a scale of the queries or the keys into the op, if their gradient has it too.
    fn absorb_scales(&mut self, matcher: Matcher<'_>, roots: &HashSet<NodeId>) {
        let dag = matcher.0;
        for (operand, gradient) in [(&mut self.q, self.results[1]), (&mut self.k, self.results[2])] {
            let Some((unscaled, factor)) = matcher.scaled(operand.matrices.node) else { continue };
            let rescale = gradient.and_then(|gradient| {
                let only_user = |&x: &NodeId| dag.only_user(x).filter(|_| !roots.contains(&x));
                let moves = |x: NodeId| {
                    dag[x].dtype.is_float()
                        && matches!(dag[x].op, Op::Cast | Op::View(View::Reshape | View::Permute(_)))
                };
                let user = successors(only_user(&gradient.node), only_user).find(|&x| !moves(x))?;
                (matcher.scaled(user)?.1 == factor).then_some(user)
            });
            let is_whole = dag[unscaled].count() == dag[operand.matrices.node].count();
            let scale = self.ops.scale * factor;
            if is_whole && scale.is_normal() && scale > 0.0 && rescale.is_some() == gradient.is_some() {
                *operand = ScoreFactor { matrices: Matrices { node: unscaled, ..operand.matrices }, rescale };
                self.ops.scale = scale;
            }
        }
    }
}

impl<'d> ScoreUsers<'d> {
    fn after(dag: &'d Dag, roots: &HashSet<NodeId>, scores: NodeId) -> Self {
        let mut region = Self {
            matcher: Matcher(dag),
            nodes: BTreeSet::new(),
            matmuls: Vec::new(),
            sums: Vec::new(),
            is_closed: true,
        };
        let mut pending = BTreeSet::from([scores]);
        while let Some(id) = pending.pop_first() {
            if id != scores && dag[id].op.is_matmul() {
                region.matmuls.push(id);
            } else if matches!(&dag[id].op, Op::Reduce { kind: Reduce::Sum, axes } if axes.end + 2 <= dag[id].shape.len())
            {
                region.sums.push(id);
            } else if region.nodes.len() < MAX_NODES {
                region.nodes.insert(id);
                region.is_closed &= !roots.contains(&id);
                pending.extend(dag.users(id));
            } else {
                region.is_closed = false;
            }
        }
        region
    }

    fn composed(&self, scores: NodeId, softmax: Softmax<'_>) -> Result<Composed, Refusal> {
        let matcher = self.matcher;
        let dag = matcher.0;
        let (source, ops) = self.score_ops(softmax.logits, |x| x == scores).ok_or(OTHER_OP)?;
        let is_whole = |x: NodeId| dag[x].count() == dag[scores].count() && matcher.sides(x) == matcher.sides(scores);
        let hides =
            ops.fill.is_none_or(|fill| fill == f64::NEG_INFINITY || (fill <= HIDING_SCORE && ops.biases.is_empty()));
        let has_one_shape = ops
            .finest_shape(dag)
            .is_none_or(|finest| ops.addends().all(|x| split_axes(&dag[x].shape, &dag[x].shape, finest).is_some()));
        if source != scores || !is_whole(softmax.logits) || !hides || !has_one_shape {
            return Err(OTHER_OP);
        }
        // Each use of the weights or of their gradient adds one, and they have to agree.
        let mut dropouts = Vec::new();
        let other_use = if self.drops_out() { DROPOUT } else { OTHER_USE };
        if !self.is_closed {
            return Err(OTHER_USE);
        }

        let [q, k] = self.factors(scores);
        let k = k.t();
        let mut results = [None; 4];
        let mut values = Vec::new();
        let mut output_gradients = Vec::new();
        let mut gradients_of_weights = Vec::new();
        let mut gives_nan = false;
        for &matmul in &self.matmuls {
            let [left, right] = self.factors(matmul);
            let is_transposed = !self.nodes.contains(&left.node);
            let (inner, outer) = if is_transposed { (right.t(), left.t()) } else { (left, right) };
            if self.nodes.contains(&outer.node) || !is_whole(inner.node) {
                return Err(OTHER_USE);
            }
            let (weights, dropout) = WeightDropout::beneath(matcher, inner.node, &dag[scores]);
            let part = if let Some(nan) = softmax.gives_nan(weights) {
                dropouts.push(dropout);
                gives_nan |= nan;
                if inner.is_transposed { &mut output_gradients } else { &mut values }.push(outer);
                if inner.is_transposed { 3 } else { 0 }
            } else {
                let (given, backward) = self.gradient_of_weights(inner.node, softmax).ok_or(other_use)?;
                gradients_of_weights.push(given);
                let (given, dropout) = WeightDropout::beneath(matcher, given, &dag[scores]);
                dropouts.push(dropout);
                let fits = dag[given].op == dag[scores].op
                    && is_whole(given)
                    && backward.is_gradient_of(&ops)
                    && outer == if inner.is_transposed { q } else { k };
                let [output_gradient, v] = fits.then(|| self.factors(given)).ok_or(OTHER_GRADIENT)?;
                output_gradients.push(output_gradient);
                values.push(v.t());
                if inner.is_transposed { 2 } else { 1 }
            };
            if results[part].replace(Matrices { node: matmul, is_transposed }).is_some() {
                return Err(OTHER_USE);
            }
        }

        let bias_gradients = self.sums.iter().map(|&sum| {
            let (given, backward) = self.gradient_of_weights(dag.operand(sum), softmax)?;
            // A score that is hidden has no gradient anyway.
            let hides = backward.masks.iter().all(|mask| ops.masks.contains(mask))
                && backward.fill.is_none_or(|fill| fill == 0.0);
            let fits =
                gradients_of_weights.contains(&given) && is_whole(dag.operand(sum)) && backward.biases.is_empty();
            (fits && hides && !ops.biases.is_empty()).then_some((sum, backward.scale))
        });
        let bias_gradients = bias_gradients.collect::<Option<Vec<_>>>().ok_or(OTHER_USE)?;
        dropouts.dedup();
        let &[dropout] = &dropouts[..] else { return Err(other_use) };
        values.dedup();
        output_gradients.dedup();
        let (&[v], [] | [_]) = (&values[..], &output_gradients[..]) else { return Err(OTHER_GRADIENT) };
        let output_gradient = output_gradients.pop();
        // The op needs all its operands at once, and none may come from the scores.
        let precedes = |x: NodeId, results: &[Option<Matrices>]| {
            !self.nodes.contains(&x) && results.iter().flatten().all(|result| x < result.node)
        };
        if !precedes(v.node, &results) || output_gradient.is_some_and(|given| !precedes(given.node, &results[1..])) {
            return Err(OTHER_GRADIENT);
        }

        let [queries, keys] = matcher.sides(scores).expect("a matmul gives matrices");
        let batch = dag[scores].count() / (queries * keys);
        // The heads are told apart where that lets the kernels take a mask, or the operands, through strides.
        let shape = ops.addends().chain([softmax.logits, scores]).map(|x| &dag[x].shape).find(|shape| shape.len() > 3);
        let heads = shape.map_or(1, |shape| shape[shape.len() - 3]);
        let [key_size, value_size] = [k, v].map(|x| dag[x.node].count() / (batch * keys));
        let sizes = AttentionSizes { batch: batch / heads, heads, queries, keys, key_size, value_size };
        let [q, k] = [q, k].map(|matrices| ScoreFactor { matrices, rescale: None });
        Ok(Composed { scores, sizes, q, k, v, ops, gives_nan, output_gradient, results, dropout, bias_gradients })
    }

    /// If `x` is the gradient of the logits but for scales and masks, that of the weights, and those ops.
    fn gradient_of_weights(&self, x: NodeId, softmax: Softmax<'_>) -> Option<(NodeId, ScoreOps)> {
        let (source, ops) = self.score_ops(x, |x| softmax.gradient_of_weights(x).is_some())?;
        Some((softmax.gradient_of_weights(source)?, ops))
    }

    fn factors(&self, matmul: NodeId) -> [Matrices; 2] {
        let operands = self.matcher.0.operands(matmul);
        [0, 1].map(|side| self.matcher.matrices(operands[side]))
    }

    /// Whether random numbers of the scores' size enter the region.
    fn drops_out(&self) -> bool {
        const MAX_OPS: usize = 8;
        let dag = self.matcher.0;
        let mut pending = Vec::from_iter(self.nodes.iter().skip(1).copied());
        (0..MAX_OPS).any(|_| {
            pending = pending.iter().flat_map(|&x| dag.operands(x)).filter(|x| !self.nodes.contains(x)).collect();
            let is_random = pending.iter().any(|&x| matches!(dag[x].op, Op::Uniform { .. }));
            pending.retain(|&x| dag[x].op.is_elementwise() || dag[x].op == Op::View(View::Reshape));
            pending.truncate(MAX_NODES);
            is_random
        })
    }

    /// Takes scales, biases and masks off `x`, until `is_source` or another op. It gives that node and those ops.
    fn score_ops(&self, x: NodeId, is_source: impl Fn(NodeId) -> bool) -> Option<(NodeId, ScoreOps)> {
        let matcher = self.matcher;
        let dag = matcher.0;
        let mut ops = ScoreOps { scale: 1.0, ..ScoreOps::default() };
        let mut x = matcher.core(x);
        while !is_source(x) {
            let operands = dag.operands(x);
            let inside = Vec::from_iter(operands.iter().map(|operand| self.nodes.contains(operand)));
            let inner = match (&dag[x].op, &inside[..]) {
                (Op::Binary(Binary::Add), &[is_first, is_second]) if is_first != is_second => {
                    ops.biases.push((operands[usize::from(is_first)], ops.scale));
                    operands[usize::from(is_second)]
                }
                (Op::Select, &[false, keeps_if, drops_if]) if keeps_if != drops_if => {
                    let fill = matcher.number(operands[1 + usize::from(keeps_if)])? * ops.scale;
                    ops.fill.replace(fill).is_none_or(|other| other == fill).then_some(())?;
                    ops.masks.push(Mask { node: operands[0], keeps_if });
                    operands[1 + usize::from(drops_if)]
                }
                _ => {
                    let Some((inner, factor)) = matcher.scaled(x) else { break };
                    ops.scale *= factor;
                    (ops.scale.is_normal() && ops.scale > 0.0).then_some(inner)?
                }
            };
            x = matcher.core(inner);
        }
        Some((x, ops))
    }
}

impl ScoreOps {
    /// The shape of the scores where a bias or a mask sees the most axes. Swin splits the batch into windows for its mask.
    pub fn finest_shape<'d>(&self, dag: &'d Dag) -> Option<&'d [usize]> {
        self.addends().map(|x| &dag[x].shape[..]).max_by_key(|shape| shape.len())
    }

    /// The biases and the masks.
    pub fn addends(&self) -> impl Iterator<Item = NodeId> {
        self.biases.iter().map(|&(bias, _)| bias).chain(self.masks.iter().map(|mask| mask.node))
    }

    fn is_gradient_of(&self, forward: &Self) -> bool {
        self.scale == forward.scale
            && self.masks.iter().rev().eq(&forward.masks)
            && self.biases.is_empty()
            && self.fill.is_none_or(|fill| fill == 0.0)
    }
}
