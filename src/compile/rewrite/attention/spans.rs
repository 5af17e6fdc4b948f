//! The `attention-spans` pass: lets attention skip the tiles that its mask hides, whatever that mask holds in each launch.
//!
//! Reductions find the first and the last key that each query sees, and the same for each key's queries. Layers with one mask share
//! them. Padding, a window, packed documents, a half-filled cache and a causal mask in a buffer all hide nothing inside these spans, so
//! the kernels need not even read them.
//!
//! | Rule | Does |
//! |---|---|
//! | `mask-as-spans` | Replaces a mask whose ops show that each row is one span (`unbroken.rs`). The mask is then never stored |
//! | `spans-of-mask` | Keeps any other mask, and notes at each launch which rows need it |
//! | `no spans: ..` | Changes nothing, and says why |

use super::score_ops::HIDING_SCORE;
use super::unbroken::is_unbroken;
use crate::base::{DType, Value};
use crate::compile::Machine;
use crate::compile::cost::spans_pay;
use crate::compile::ops::strides::{self, Strided};
use crate::compile::rewrite::RuleLog;
use crate::compile::rewrite::rewriter::Rewriter;
use crate::graph::{
    AttentionOp, AttentionOperands, AttentionPart, Binary, Coarse, Compare, Node, NodeId, Op, Reduce, Trace, Unary,
    View,
};

const HEADS: usize = 1;
const QUERIES: usize = 2;
const KEYS: usize = 3;
/// Positions are counted in `f32`, which both back ends reduce fastest.
const MAX_LEN: usize = 1 << f32::MANTISSA_DIGITS;

pub(in crate::compile) fn attention_spans(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    dag.ids().find_map(|id| masked_attention(&dag[id]))?;
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let op = masked_attention(&dag[id])?;
        let operands = Vec::from_iter(dag.operands(id).into_iter().map(|x| rewriter.new_id(x)));
        with_spans(rewriter, &dag[id], op, op.operands(&operands).expect("the node was admitted"))
    }))
}

/// The gradient of a mask has a number for each score, so it has nothing to skip.
fn masked_attention(node: &Node) -> Option<AttentionOp> {
    let Op::Coarse(Coarse::Attention(op)) = node.op else { return None };
    (op.masked && !op.spanned && !matches!(op.part, AttentionPart::MaskGradient { .. })).then_some(op)
}

fn with_spans(
    rewriter: &mut Rewriter<'_>,
    at: &Node,
    op: AttentionOp,
    operands: AttentionOperands<NodeId>,
) -> Option<NodeId> {
    let mask = operands.mask?;
    let sizes = rewriter.dag[mask].dims::<4>().expect("a mask has four axes");
    let source = strides::axes::<4>(&rewriter.dag, mask);
    let strides = source.layout;
    let (rows, along) = if op.part.is_of_keys() { (KEYS, QUERIES) } else { (QUERIES, KEYS) };
    (spans_pay(sizes[along]) && sizes[along] < MAX_LEN).then_some(())?;
    if sizes[HEADS] > 1 && strides[HEADS] != 0 {
        rewriter.log.fired("no spans: the mask differs between heads", at);
        return None;
    }
    let masked = !is_unbroken(&rewriter.dag, mask, along);
    rewriter.log.fired(if masked { "spans-of-mask" } else { "mask-as-spans" }, at);

    let distinct = without_repeats(rewriter, at, mask, &source);
    // A mask that is not stored is as cheap to compute transposed, and reductions of rows need no partial results.
    let (distinct, axis) =
        if masked { (distinct, along) } else { (rewriter.permute(at, &[0, HEADS, rows, along], distinct), KEYS) };
    let mut finder = SpanFinder { rewriter, at, along: axis, len: sizes[along], causal: op.causal };
    let columns = finder.spans(distinct, masked);
    let count = columns.len();
    let spans = rewriter.apply(at, Op::Concat { axis: 2 }, &columns);
    let spans = rewriter.view(at, View::Broadcast, &[sizes[0], sizes[rows], count], spans);
    let operands = AttentionOperands { mask: masked.then_some(mask), spans: Some(spans), ..operands };
    Some(rewriter.like(at, AttentionOp { masked, spanned: true, ..op }.into(), &operands.list()))
}

/// The mask with a size of 1 on each axis that it is broadcast along.
fn without_repeats(rewriter: &mut Rewriter<'_>, at: &Node, mask: NodeId, source: &Strided<[usize; 4]>) -> NodeId {
    let repeated = (0..4).filter(|&axis| source.layout[axis] == 0);
    let sliced = repeated.fold(mask, |x, axis| {
        let mut shape = rewriter.dag[x].shape.clone();
        shape[axis] = 1;
        rewriter.view(at, View::Slice { axis, start: 0, step: 1 }, &shape, x)
    });
    // What lies beneath a broadcast would be stored, even if only one of its copies is used.
    let Node { shape, .. } = rewriter.dag[sliced].clone();
    let is_in_order = source.layout.iter().filter(|&&stride| stride > 0).is_sorted_by(|a, b| a > b);
    let is_whole = is_in_order && rewriter.dag[source.node].count() == rewriter.dag[sliced].count();
    if is_whole { rewriter.reshape(at, &shape, source.node) } else { sliced }
}

struct SpanFinder<'r, 'a> {
    rewriter: &'r mut Rewriter<'a>,
    at: &'r Node,
    /// The axis of the mask that spans lie along, and its length before any broadcast was undone.
    along: usize,
    len: usize,
    causal: bool,
}

impl SpanFinder<'_, '_> {
    /// The columns of [`AttentionOperands::spans`], each of `[batch, rows, 1]`, or of size 1 where `mask` has that.
    fn spans(&mut self, mask: NodeId, masked: bool) -> Vec<NodeId> {
        let shape = self.rewriter.dag[mask].shape.clone();
        let (is_visible, is_plain) =
            if self.rewriter.dag[mask].dtype == DType::Bool { (mask, mask) } else { self.of_bias(mask) };
        // One element stands for the whole row if the mask is broadcast along it.
        let width = (self.len / shape[self.along]) as f64;
        let line = Vec::from_iter((0..4).map(|axis| if axis == self.along { shape[axis] } else { 1 }));
        let positions = self.rewriter.declare(self.at, Op::Iota, DType::I64, &line, &[]);
        let positions = self.rewriter.cast(self.at, DType::F32, positions);
        let starts = self.rewriter.view(self.at, View::Broadcast, &shape, positions);
        let [zero, widths, len] = [0.0, width, self.len as f64].map(|number| self.number(starts, number));
        let ends = self.apply(Op::Binary(Binary::Add), &[starts, widths]);

        let first = self.reduced(Reduce::Min, [is_visible, starts, len]);
        let end = self.reduced(Reduce::Max, [is_visible, ends, zero]);
        let mut columns = vec![first, end];
        if masked {
            let plain = self.reduced(Reduce::Sum, [is_plain, widths, zero]);
            let covered = self.apply(Op::Binary(Binary::Sub), &[end, first]);
            columns.push(self.apply(Op::Compare(Compare::Lt), &[plain, covered]));
        }
        let rows = shape[QUERIES + KEYS - self.along];
        let as_column = |x| {
            let x = self.rewriter.cast(self.at, DType::I32, x);
            self.rewriter.reshape(self.at, &[shape[0], rows, 1], x)
        };
        columns.into_iter().map(as_column).collect()
    }

    /// Where an additive mask leaves a score any weight, and where it also leaves the score as it is.
    fn of_bias(&mut self, bias: NodeId) -> (NodeId, NodeId) {
        // A huge finite bias hides a key only beside one that is shown, and the causal mask may hide that one.
        let (relative, bound) = if self.causal {
            (bias, f64::NEG_INFINITY)
        } else {
            let highest = self.apply(Op::Reduce { kind: Reduce::Max, axes: KEYS..KEYS + 1 }, &[bias]);
            let highest = self.rewriter.view(self.at, View::Broadcast, &self.rewriter.dag[bias].shape.clone(), highest);
            (self.apply(Op::Binary(Binary::Sub), &[bias, highest]), HIDING_SCORE)
        };
        let [bound, zero] = [bound, 0.0].map(|number| self.number(bias, number));
        let is_hidden = self.apply(Op::Compare(Compare::Le), &[relative, bound]);
        let is_visible = self.apply(Op::Unary(Unary::Not), &[is_hidden]);
        let is_zero = self.apply(Op::Compare(Compare::Eq), &[bias, zero]);
        (is_visible, self.apply(Op::Binary(Binary::And), &[is_visible, is_zero]))
    }

    /// Reduces a select along the spans.
    fn reduced(&mut self, kind: Reduce, select: [NodeId; 3]) -> NodeId {
        let terms = self.apply(Op::Select, &select);
        self.apply(Op::Reduce { kind, axes: self.along..self.along + 1 }, &[terms])
    }

    fn number(&mut self, like: NodeId, number: f64) -> NodeId {
        self.rewriter.literal_like(self.at, like, Value::Float(number))
    }

    fn apply(&mut self, op: Op, operands: &[NodeId]) -> NodeId {
        self.rewriter.apply(self.at, op, operands)
    }
}
