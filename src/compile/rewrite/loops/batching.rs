//! An op of a body for all trips at once, which are a new first axis.

use crate::base::Shape;
use crate::compile::rewrite::rewriter::Rewriter;
use crate::graph::{Node, NodeId, Op, View};

/// A value of the body, outside the loop.
#[derive(Clone, Copy)]
pub(super) enum Batched {
    /// It is the same in all trips, and has no axis for them.
    Same(NodeId),
    Each(NodeId),
}

impl Batched {
    pub fn each(self, rewriter: &mut Rewriter<'_>, at: &Node, trips: usize) -> NodeId {
        match self {
            Self::Each(x) => x,
            Self::Same(x) => {
                let shape = rewriter.dag[x].shape.clone();
                let single = rewriter.reshape(at, &with_first(1, &shape), x);
                rewriter.view(at, View::Broadcast, &with_first(trips, &shape), single)
            }
        }
    }
}

pub(super) fn with_first(size: usize, shape: &[usize]) -> Shape {
    [size].iter().chain(shape).copied().collect()
}

pub(super) fn can_batch(node: &Node) -> bool {
    let op = &node.op;
    op.is_elementwise()
        || op.is_matmul()
        || matches!(op, Op::View(_) | Op::Reduce { .. } | Op::Concat { .. } | Op::Literal(_) | Op::Iota)
}

pub(super) fn batched(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[Batched], trips: usize) -> Batched {
    let same = operands.iter().map(|&x| if let Batched::Same(x) = x { Some(x) } else { None });
    if let Some(same) = same.collect::<Option<Vec<_>>>() {
        return Batched::Same(rewriter.add(node.clone(), &same));
    }
    let shape = with_first(trips, &node.shape);
    if let (true, &[Batched::Each(left), Batched::Same(right)], 2) = (node.op.is_matmul(), operands, node.shape.len()) {
        let rows = rewriter.reshape(node, &[trips * node.shape[0], rewriter.dag[right].shape[0]], left);
        let product = rewriter.apply(node, node.op.clone(), &[rows, right]);
        return Batched::Each(rewriter.reshape(node, &shape, product));
    }
    let op = match node.op {
        Op::View(View::Permute(ref order)) => {
            Op::View(View::Permute([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect()))
        }
        Op::View(View::Slice { axis, start, step }) => Op::View(View::Slice { axis: axis + 1, start, step }),
        Op::Reduce { kind, ref axes } => Op::Reduce { kind, axes: axes.start + 1..axes.end + 1 },
        Op::Concat { axis } => Op::Concat { axis: axis + 1 },
        ref op => op.clone(),
    };
    let operands = Vec::from_iter(operands.iter().map(|x| x.each(rewriter, node, trips)));
    Batched::Each(rewriter.declare(node, op, node.dtype, &shape, &operands))
}

/// The sum over the trips of a matmul of two matrices, as one matmul.
pub(super) fn summed_matmul(rewriter: &mut Rewriter<'_>, node: &Node, [left, right]: [NodeId; 2]) -> NodeId {
    let [trips, rows, depth] = rewriter.dag[left].dims().expect("it is a matrix for each trip");
    let left = rewriter.permute(node, &[0, 2, 1], left);
    let left = rewriter.reshape(node, &[trips * depth, rows], left);
    let left = rewriter.permute(node, &[1, 0], left);
    let right = rewriter.reshape(node, &[trips * depth, node.shape[1]], right);
    rewriter.apply(node, node.op.clone(), &[left, right])
}
