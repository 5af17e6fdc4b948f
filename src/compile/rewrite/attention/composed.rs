//! Finds attention that is composed of matmuls and a softmax, together with its backward pass.
//!
//! All that depends on the scores has to end in one of four matmuls, or in the sum that gives a bias its gradient. Nothing else then needs the scores once those are replaced.

use std::collections::{BTreeSet, HashSet};
use std::iter::successors;

use super::dropout::WeightDropout;
use super::matcher::{Matcher, Matrices};
use super::score_ops::ScoreOps;
use super::softmax::Softmax;
use crate::base::DType;
use crate::compile::Machine;
use crate::compile::cost::AttentionSizes;
use crate::graph::{Dag, NodeId, Op, Reduce, Unary, View, max_fused_head_size};

/// The most nodes between the scores and the matmuls that they end in.
const MAX_NODES: usize = 96;

/// Why attention stays as it is, in the words of a dump.
type Refusal = &'static str;
const NO_SOFTMAX: Refusal = "not fused: the weights are no softmax of the rows";
const OTHER_USE: Refusal = "not fused: scores have another use";
const DROPOUT: Refusal = "not fused: the dropout is not attention's";
const OTHER_OP: Refusal = "not fused: an op is no scale, bias or mask";
const OTHER_GRADIENT: Refusal = "not fused: the gradient is not attention's";
const OTHER_TYPES: Refusal = "not fused: types or precisions differ";
const WIDE_HEADS: Refusal = "not fused: heads are too wide";
const SLOWER: Refusal = "not fused: matmuls are faster";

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
    roots: &'d HashSet<NodeId>,
    nodes: BTreeSet<NodeId>,
    matmuls: Vec<NodeId>,
    /// The sums over whole matrices that it also ends in.
    sums: Vec<NodeId>,
    /// Whether it has no other way out.
    is_closed: bool,
}

impl Composed {
    /// It is `None` unless `scores` is a batched matmul that leads to a softmax, or to something like one. `is_taken` says which nodes
    /// earlier attention replaces.
    pub fn find(
        dag: &Dag,
        roots: &HashSet<NodeId>,
        is_taken: impl Fn(NodeId) -> bool,
        scores: NodeId,
        machine: Machine,
    ) -> Option<Result<Self, Refusal>> {
        (dag[scores].op.is_matmul() && dag[scores].shape.len() > 2).then_some(())?;
        let region = ScoreUsers::after(dag, roots, scores);
        let Some(softmax) = region.nodes.iter().find_map(|&id| Softmax::find(region.matcher, id)) else {
            return region.sums_exponentials().then_some(Err(NO_SOFTMAX));
        };
        Some(region.composed(scores, softmax).and_then(|mut composed| {
            composed.check_fit(dag, machine)?;
            composed.absorb_scales(&region, is_taken);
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
    fn absorb_scales(&mut self, region: &ScoreUsers<'_>, is_taken: impl Fn(NodeId) -> bool) {
        let matcher = region.matcher;
        let dag = matcher.0;
        for (operand, gradient) in [(&mut self.q, self.results[1]), (&mut self.k, self.results[2])] {
            let is_free = operand.rescale.is_none() && !is_taken(matcher.core(operand.matrices.node));
            let Some((unscaled, factor)) = matcher.scaled(operand.matrices.node).filter(|_| is_free) else {
                continue;
            };
            let rescale = gradient
                .and_then(|gradient| region.next_scale(gradient.node))
                .filter(|&(_, own)| own == factor)
                .map(|(node, _)| node);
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
    fn after(dag: &'d Dag, roots: &'d HashSet<NodeId>, scores: NodeId) -> Self {
        let mut region = Self {
            matcher: Matcher(dag),
            roots,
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
        let (source, mut ops) =
            ScoreOps::beneath(matcher, &self.nodes, softmax.logits, |x| x == scores).ok_or(OTHER_OP)?;
        let is_whole = |x: NodeId| dag[x].count() == dag[scores].count() && matcher.sides(x) == matcher.sides(scores);
        // Scaled queries could leave the range of `f16` where the scores do not.
        let may_overflow = ops.tensor_scale.is_some() && dag[scores].dtype == DType::F16;
        if source != scores || !is_whole(softmax.logits) || !ops.are_one_mask(dag) || may_overflow {
            return Err(OTHER_OP);
        }
        // Each use of the weights or of their gradient adds one, and they have to agree.
        let mut weight_ops = Vec::new();
        let other_use = if self.drops_out() { DROPOUT } else { OTHER_USE };
        if !self.is_closed {
            return Err(OTHER_USE);
        }

        let [q, k] = self.factors(Matrices::of(scores));
        let k = k.t();
        let mut results = [None; 4];
        let mut rescales = [None; 2];
        let mut values = Vec::new();
        let mut output_gradients = Vec::new();
        let mut gradients_of_weights = Vec::new();
        let mut gives_nan = false;
        for &matmul in &self.matmuls {
            let [left, right] = self.factors(Matrices::of(matmul));
            let is_transposed = !self.nodes.contains(&left.node);
            let (inner, outer) = if is_transposed { (right.t(), left.t()) } else { (left, right) };
            if self.nodes.contains(&outer.node) || !is_whole(inner.node) {
                return Err(OTHER_USE);
            }
            let (weights, dropout) = WeightDropout::beneath(matcher, inner.node, &dag[scores]);
            let (weights, is_cleared) = ops.before_clearing(matcher, weights);
            let part = if let Some(nan) = softmax.gives_nan(weights) {
                weight_ops.push((dropout, is_cleared));
                gives_nan |= nan && !is_cleared;
                if inner.is_transposed { &mut output_gradients } else { &mut values }.push(outer);
                if inner.is_transposed { 3 } else { 0 }
            } else {
                let (given, backward) = self.gradient_of_weights(inner.node, softmax).ok_or(other_use)?;
                gradients_of_weights.push(given);
                let (given, is_cleared) = ops.before_clearing(matcher, given);
                let (given, dropout) = WeightDropout::beneath(matcher, given, &dag[scores]);
                weight_ops.push((dropout, is_cleared));
                let product = matcher.core_matrices(given);
                let other = if inner.is_transposed { q } else { k };
                let fits = dag[product.node].op == dag[scores].op
                    && is_whole(given)
                    && backward.give_scores_gradient(&ops)
                    && matcher.are_equal(outer, other);
                let [output_gradient, v] = fits.then(|| self.factors(product)).ok_or(OTHER_GRADIENT)?;
                output_gradients.push(output_gradient);
                values.push(v.t());
                // The gradient of `baddbmm` scales after its matmuls.
                if backward.scale != ops.scale {
                    let later = self.next_scale(matmul).filter(|&(_, factor)| factor * backward.scale == ops.scale);
                    rescales[usize::from(inner.is_transposed)] = Some(later.ok_or(OTHER_GRADIENT)?.0);
                }
                if inner.is_transposed { 2 } else { 1 }
            };
            if results[part].replace(Matrices { node: matmul, is_transposed }).is_some() {
                return Err(OTHER_USE);
            }
        }

        let bias_gradients = self.sums.iter().map(|&sum| {
            let (given, backward) = self.gradient_of_weights(dag.operand(sum), softmax)?;
            let fits = gradients_of_weights.contains(&given) && is_whole(dag.operand(sum));
            (fits && backward.give_bias_gradient(&ops)).then_some((sum, backward.scale))
        });
        let bias_gradients = bias_gradients.collect::<Option<Vec<_>>>().ok_or(OTHER_USE)?;
        weight_ops.dedup();
        let &[(dropout, is_cleared)] = &weight_ops[..] else { return Err(other_use) };
        if is_cleared {
            ops.fill = Some(f64::NEG_INFINITY);
        }
        for found in [&mut values, &mut output_gradients] {
            found.dedup_by(|a, b| matcher.are_equal(*a, *b));
        }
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
        let [q, k] = [(q, rescales[0]), (k, rescales[1])].map(|(matrices, rescale)| ScoreFactor { matrices, rescale });
        Ok(Composed { scores, sizes, q, k, v, ops, gives_nan, output_gradient, results, dropout, bias_gradients })
    }

    /// If `x` is the gradient of the logits but for scales and masks, that of the weights, and those ops.
    fn gradient_of_weights(&self, x: NodeId, softmax: Softmax<'_>) -> Option<(NodeId, ScoreOps)> {
        let (source, ops) =
            ScoreOps::beneath(self.matcher, &self.nodes, x, |x| softmax.gradient_of_weights(x).is_some())?;
        Some((softmax.gradient_of_weights(source)?, ops))
    }

    /// The two whose product is this matmul, or its transpose.
    fn factors(&self, product: Matrices) -> [Matrices; 2] {
        let operands = self.matcher.0.operands(product.node);
        let [left, right] = [0, 1].map(|side| self.matcher.matrices(operands[side]));
        if product.is_transposed { [right.t(), left.t()] } else { [left, right] }
    }

    /// If `x` is only used to be scaled by a literal, after any casts and views: that node, and the factor.
    fn next_scale(&self, x: NodeId) -> Option<(NodeId, f64)> {
        let dag = self.matcher.0;
        let only_user = |&x: &NodeId| dag.only_user(x).filter(|_| !self.roots.contains(&x));
        let moves = |x: NodeId| {
            dag[x].dtype.is_float() && matches!(dag[x].op, Op::Cast | Op::View(View::Reshape | View::Permute(_)))
        };
        let user = successors(only_user(&x), only_user).find(|&x| !moves(x))?;
        Some((user, self.matcher.scaled(user)?.1))
    }

    /// Whether the region has the makings of a softmax on its way to another matmul.
    fn sums_exponentials(&self) -> bool {
        let dag = self.matcher.0;
        let is_sum = |&x: &NodeId| matches!(dag[x].op, Op::Reduce { kind: Reduce::Sum, .. });
        let mut terms = self.nodes.iter().copied().filter(is_sum).map(|sum| self.matcher.core(dag.operand(sum)));
        !self.matmuls.is_empty() && terms.any(|x| dag[x].op == Op::Unary(Unary::Exp))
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
}
