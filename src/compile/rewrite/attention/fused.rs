//! Builds the fused op, and its gradients, in place of composed attention.

use super::causal::Triangles;
use super::composed::Composed;
use super::dropout::WeightDropout;
use super::matcher::{Matrices, split_axes, transposing};
use super::score_ops::{Mask, ScoreOps};
use crate::base::{DType, Shape, Value, shape};
use crate::compile::cost::AttentionSizes;
use crate::compile::rewrite::rewriter::Rewriter;
use crate::graph::{
    AttentionOp, AttentionOperands, AttentionPart, BackwardOperands, Binary, Compare, DropoutOperands, Node, NodeId,
    Op, Reduce, Unary, View,
};

/// Swaps the heads and the positions.
const SWAP_HEADS: &[usize] = &[0, 2, 1, 3];

pub(super) struct FusedAttention {
    composed: Composed,
    /// It is built with the first result.
    forward: Option<Forward>,
}

#[derive(Clone, Copy)]
struct Forward {
    op: AttentionOp,
    operands: AttentionOperands<NodeId>,
    output: NodeId,
    statistics: NodeId,
    /// `[batch, queries, heads, 1]`: the rows in which a mask has replaced every score by one finite number.
    is_uniform: Option<NodeId>,
}

impl FusedAttention {
    pub fn new(composed: Composed) -> Self {
        Self { composed, forward: None }
    }

    /// What stands for one of [`Composed::replaced`].
    pub fn replacement(&mut self, rewriter: &mut Rewriter<'_>, id: NodeId) -> NodeId {
        let old = rewriter.old;
        let composed = &self.composed;
        let part = composed.results.iter().position(|result| result.is_some_and(|result| result.node == id));
        let bias_scale = composed.bias_gradients.iter().find_map(|&(sum, scale)| (sum == id).then_some(scale));
        if part.is_none() && bias_scale.is_none() {
            let unscaled = old.operands(id).into_iter().find(|&x| !matches!(old[x].op, Op::Literal(_)));
            return rewriter.new_id(unscaled.expect("it scales a gradient"));
        }
        let sizes = composed.sizes;
        let forward = *self.forward.get_or_insert_with(|| {
            Builder { rewriter: &mut *rewriter, at: &old[composed.scores], sizes }.forward(composed)
        });
        let mut builder = Builder { rewriter, at: &old[id], sizes };
        let Some(part) = part else {
            let given = composed.output_gradient.expect("a bias has a gradient only if the weights have one");
            return builder.bias_gradient(
                forward,
                given,
                old.operand(id),
                bias_scale.unwrap_or(1.0),
                &old[composed.scores],
            );
        };
        let result = match composed.output_gradient.filter(|_| part > 0) {
            Some(given) => builder.gradients(forward, given, &composed.ops)[part - 1],
            None => forward.output,
        };
        let mut result = rewriter.permute(&old[id], SWAP_HEADS, result);
        if composed.results[part].is_some_and(|result| result.is_transposed) {
            result = rewriter.permute(&old[id], &transposing(4), result);
        }
        rewriter.reshape(&old[id], &old[id].shape, result)
    }
}

struct Builder<'r, 'a> {
    rewriter: &'r mut Rewriter<'a>,
    /// A matmul of the composed form.
    at: &'a Node,
    sizes: AttentionSizes,
}

impl Builder<'_, '_> {
    fn forward(&mut self, composed: &Composed) -> Forward {
        let AttentionSizes { queries, keys, .. } = self.sizes;
        let q = self.heads(self.at, composed.q.matrices, queries);
        let mut q = self.with_tensor_scale(q, &composed.ops);
        let [k, v] = [composed.k.matrices, composed.v].map(|x| self.heads(self.at, x, keys));
        let (mask, is_uniform) = self.mask(composed);
        // Equal scores come from a query of zeros, which also adds nothing to the keys' gradient.
        if let Some(is_uniform) = is_uniform {
            q = self.filled(q, is_uniform, 0.0);
        }
        let op = AttentionOp {
            part: AttentionPart::Output,
            precision: self.at.op.precision().expect("a matmul has one"),
            scale: Value::Float(composed.ops.scale),
            causal: false,
            masked: mask.is_some(),
            spanned: false,
            stream: composed.dropout.and_then(|dropout| self.rewriter.old[dropout.uniform].op.stream()),
        };
        let dropout = composed.dropout.map(|WeightDropout { uniform, threshold }| {
            let [seed, counter] =
                [0, 1].map(|operand| self.rewriter.new_id(self.rewriter.old.operands(uniform)[operand]));
            let threshold = Op::Literal(Value::Int(threshold));
            DropoutOperands {
                threshold: self.rewriter.declare(self.at, threshold, DType::I64, &[], &[]),
                seed,
                counter,
            }
        });
        let operands = AttentionOperands { q, k, v, backward: None, mask, spans: None, dropout };
        let [mut output, statistics] = [AttentionPart::Output, AttentionPart::Statistics]
            .map(|part| self.rewriter.apply(self.at, AttentionOp { part, ..op }, &operands.list()));
        let may_see_no_key = mask.is_some_and(|mask| !Triangles::of(&self.rewriter.dag, mask).shows_earlier_keys());
        if composed.gives_nan && is_uniform.is_none() && may_see_no_key {
            let shape = self.of_scores(1);
            let reciprocal =
                self.rewriter.view(self.at, View::Slice { axis: 3, start: 1, step: 1 }, &shape, statistics);
            let zero = self.literal_like(reciprocal, 0.0);
            let sees_no_key = self.rewriter.apply(self.at, Op::Compare(Compare::Eq), &[reciprocal, zero]);
            let sees_no_key = self.rewriter.permute(self.at, SWAP_HEADS, sees_no_key);
            output = self.filled(output, sees_no_key, f64::NAN);
        }
        Forward { op, operands, output, statistics, is_uniform }
    }

    /// Those of the queries, the keys and the values. They are made together, since the last two share a launch.
    fn gradients(&mut self, forward: Forward, given: Matrices, ops: &ScoreOps) -> [NodeId; 3] {
        let operands = self.backward_operands(self.at, forward, given);
        let [dq, dk, dv] = [AttentionPart::QueryGradient, AttentionPart::KeyGradient, AttentionPart::ValueGradient]
            .map(|part| self.rewriter.apply(self.at, AttentionOp { part, ..forward.op }, &operands));
        let dq = self.with_tensor_scale(dq, ops);
        [forward.is_uniform.map_or(dq, |is_uniform| self.filled(dq, is_uniform, 0.0)), dk, dv]
    }

    fn with_tensor_scale(&mut self, x: NodeId, ops: &ScoreOps) -> NodeId {
        let Some((op, scale)) = ops.tensor_scale else { return x };
        let at = self.at;
        let scale = self.rewriter.reshape(at, &[1; 4], self.rewriter.new_id(scale));
        let operands = [x, scale].map(|x| self.rewriter.cast(at, at.dtype.wide(), x));
        let scaled = self.broadcasting(Op::Binary(op), &operands);
        self.rewriter.cast(at, at.dtype, scaled)
    }

    /// What stands for `at`, which sums the old graph's `terms`. They are the gradient of the logits, times `scale`.
    fn bias_gradient(&mut self, forward: Forward, given: Matrices, terms: NodeId, scale: f64, scores: &Node) -> NodeId {
        let sum = self.at;
        // The operands have the type of the scores, and belong to the backward pass.
        let at = Node { dtype: scores.dtype, ..sum.clone() };
        let operands = self.backward_operands(&at, forward, given);
        let op = AttentionOp { part: AttentionPart::MaskGradient { items: 1 }, ..forward.op };
        let each = self.rewriter.apply(sum, op, &operands);
        let each = self.rewriter.reshape(sum, &self.rewriter.old[terms].shape, each);
        let total = self.rewriter.apply(sum, sum.op.clone(), &[each]);
        let scale = self.literal_like(total, scale);
        let total = self.rewriter.apply(sum, Op::Binary(Binary::Mul), &[total, scale]);
        self.rewriter.cast(sum, sum.dtype, total)
    }

    fn backward_operands(&mut self, at: &Node, forward: Forward, given: Matrices) -> Vec<NodeId> {
        let output_gradient = self.heads(at, given, self.sizes.queries);
        let factors = [output_gradient, forward.output].map(|x| self.rewriter.cast(at, at.dtype.wide(), x));
        let products = self.rewriter.apply(at, Op::Binary(Binary::Mul), &factors);
        let products = self.rewriter.permute(at, SWAP_HEADS, products);
        let delta = self.rewriter.apply(at, Op::Reduce { kind: Reduce::Sum, axes: 3..4 }, &[products]);
        let delta = self.rewriter.reshape(at, &self.of_scores(1)[..3], delta);
        let backward = Some(BackwardOperands { output_gradient, statistics: forward.statistics, delta });
        AttentionOperands { backward, ..forward.operands }.list()
    }

    /// Matrices of the old graph as `[batch, positions, heads, size]`.
    fn heads(&mut self, at: &Node, matrices: Matrices, positions: usize) -> NodeId {
        let AttentionSizes { batch, heads, .. } = self.sizes;
        let x = self.rewriter.cast(at, at.dtype, self.rewriter.new_id(matrices.node));
        let size = self.rewriter.dag[x].count() / (batch * heads * positions);
        let (shape, order) = if matrices.is_transposed {
            ([batch, heads, size, positions], &[0, 3, 1, 2][..])
        } else {
            ([batch, heads, positions, size], SWAP_HEADS)
        };
        let x = self.rewriter.reshape(at, &shape, x);
        self.rewriter.permute(at, order, x)
    }

    /// The op's mask, and [`Forward::is_uniform`]. Biases and masks are combined before they are broadcast.
    fn mask(&mut self, composed: &Composed) -> (Option<NodeId>, Option<NodeId>) {
        let at = self.at;
        let ops = &composed.ops;
        let Some(finest) = ops.finest_shape(self.rewriter.old) else { return (None, None) };
        let mut visible = None;
        for &Mask { node, keeps_if } in &ops.masks {
            let mask = self.unbroadcast(node, finest);
            let mask = if keeps_if { mask } else { self.rewriter.apply(at, Op::Unary(Unary::Not), &[mask]) };
            visible =
                Some(visible.map_or(mask, |visible| self.broadcasting(Op::Binary(Binary::And), &[visible, mask])));
        }
        let mut total = None;
        for &(node, scale) in &ops.biases {
            let bias = self.unbroadcast(node, finest);
            let bias = self.rewriter.cast(at, at.dtype.wide(), bias);
            let scale = self.literal_like(bias, scale);
            let bias = self.rewriter.apply(at, Op::Binary(Binary::Mul), &[bias, scale]);
            total = Some(total.map_or(bias, |total| self.broadcasting(Op::Binary(Binary::Add), &[total, bias])));
        }
        let expanded = |builder: &mut Self, x, columns| {
            let mut shape = Shape::from(finest);
            *shape.last_mut().expect("scores are matrices") = columns;
            let x = builder.rewriter.view(at, View::Broadcast, &shape, x);
            builder.rewriter.reshape(at, &builder.of_scores(columns), x)
        };
        let keys = self.sizes.keys;
        let mask = match (visible, total) {
            (Some(visible), Some(total)) => {
                let hidden = self.literal_like(total, f64::NEG_INFINITY);
                self.broadcasting(Op::Select, &[visible, total, hidden])
            }
            _ => visible.or(total).expect("there is an addend"),
        };
        let whole = expanded(self, mask, keys);
        if ops.fill.is_none_or(f64::is_infinite) || Triangles::of(&self.rewriter.dag, whole).shows_earlier_keys() {
            return (Some(whole), None);
        }
        let rank = finest.len();
        let counts = self.rewriter.cast(at, DType::I64, mask);
        let counts = self.rewriter.apply(at, Op::Reduce { kind: Reduce::Sum, axes: rank - 1..rank }, &[counts]);
        let zero = self.literal_like(counts, 0.0);
        let is_uniform = self.rewriter.apply(at, Op::Compare(Compare::Eq), &[counts, zero]);
        let mask = self.broadcasting(Op::Binary(Binary::Or), &[mask, is_uniform]);
        let is_uniform = expanded(self, is_uniform, 1);
        (Some(expanded(self, mask, keys)), Some(self.rewriter.permute(at, SWAP_HEADS, is_uniform)))
    }

    /// The shape of the scores, with this many columns.
    fn of_scores(&self, columns: usize) -> [usize; 4] {
        [self.sizes.batch, self.sizes.heads, self.sizes.queries, columns]
    }

    /// A node of the old graph, before any broadcast, also one beneath a cast. It broadcasts to `finest`.
    fn unbroadcast(&mut self, x: NodeId, finest: &[usize]) -> NodeId {
        let old = self.rewriter.old;
        let uncast = if old[x].op == Op::Cast { old.operand(x) } else { x };
        let source = if old[uncast].op == Op::View(View::Broadcast) { old.operand(uncast) } else { x };
        let shape = split_axes(&old[source].shape, &old[x].shape, finest).expect("the pattern has one shape");
        let source = self.rewriter.cast(self.at, old[x].dtype, self.rewriter.new_id(source));
        self.rewriter.reshape(self.at, &shape, source)
    }

    /// An elementwise op on operands of one rank.
    fn broadcasting(&mut self, op: Op, operands: &[NodeId]) -> NodeId {
        let common =
            operands.iter().try_fold(Shape::new(), |common, &x| shape::broadcast(&common, &self.rewriter.dag[x].shape));
        let common = common.expect("all broadcast to one shape");
        let operands =
            Vec::from_iter(operands.iter().map(|&x| self.rewriter.view(self.at, View::Broadcast, &common, x)));
        self.rewriter.apply(self.at, op, &operands)
    }

    fn literal_like(&mut self, x: NodeId, value: f64) -> NodeId {
        self.rewriter.literal_like(self.at, x, Value::Float(value))
    }

    fn filled(&mut self, x: NodeId, rows: NodeId, value: f64) -> NodeId {
        let value = self.literal_like(x, value);
        self.broadcasting(Op::Select, &[rows, value, x])
    }
}
