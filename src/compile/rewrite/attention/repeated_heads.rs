//! Keys and values whose heads a model repeats for grouped-query attention. The fused op reads them as they were.

use crate::base::shape::Lanes;
use crate::compile::ir::{MAX_VIEWS, own_position};
use crate::compile::rewrite::rewriter::Rewriter;
use crate::compile::{Index, STEP};
use crate::graph::{AttentionOp, AttentionOperands, Coarse, Dag, Node, NodeId, Op, Reduce, View};

const HEADS: usize = 2;

/// For any part but the gradients of the keys and the values, which have a head for each repeat.
pub(super) fn repeated_heads(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let Op::Coarse(Coarse::Attention(op)) = node.op else { return None };
    (!op.part.is_of_keys()).then_some(())?;
    let operands = op.operands(operands).expect("the node was admitted");
    let heads = rewriter.dag[operands.k].shape[HEADS];
    let repeats = (2..=heads).rev().find(|&repeats| are_repeated(&rewriter.dag, operands, repeats))?;
    Some(without_repeats(rewriter, node, op, operands, repeats))
}

/// Those two gradients, where they are summed over the repeats.
pub(super) fn sum_of_repeats(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let (Op::Reduce { kind: Reduce::Sum, axes }, &[terms]) = (&node.op, operands) else { return None };
    let moves = |&x: &NodeId| {
        matches!(dag[x].op, Op::Cast | Op::View(View::Reshape | View::Permute(_))).then(|| dag.operand(x))
    };
    let mut path = Vec::from_iter(std::iter::successors(Some(terms), moves).take(MAX_VIEWS));
    let each = path.pop()?;
    let gradient = dag[each].clone();
    let Op::Coarse(Coarse::Attention(op)) = gradient.op else { return None };
    let lanes @ Lanes { len: repeats, .. } = Lanes::across(&dag[terms].shape, axes.clone());
    let operands = op.operands(&dag.operands(each)).expect("the node was admitted");
    let are_floats = path.iter().all(|&x| dag[x].dtype.is_float());
    (op.part.is_of_keys() && are_floats && repeats > 1 && are_repeated(dag, operands, repeats)).then_some(())?;

    // The sum's steps have to be the repeats of one head.
    let [batch, keys, heads, size] = gradient.dims().expect("the node was admitted");
    let position = path.iter().fold(own_position(lanes, lanes.elements()).0, |index, &x| through(dag, x, index));
    let first = position.plus(&Index::axis(STEP, repeats), -(size as i64));
    (!first.depends_on(STEP) && first.div_rem(size).0.div_rem(repeats).1 == Index::default()).then_some(())?;

    let sums = without_repeats(rewriter, &gradient, op, operands, repeats);
    let sums = rewriter.reshape(node, &[batch, keys, heads / repeats, 1, size], sums);
    let sums = rewriter.view(node, View::Broadcast, &[batch, keys, heads / repeats, repeats, size], sums);
    let sums = rewriter.reshape(node, &gradient.shape, sums);
    let views = Vec::from_iter(path.into_iter().rev().filter(|&x| rewriter.dag[x].op != Op::Cast));
    let sums = views
        .into_iter()
        .fold(sums, |x, view| rewriter.add(Node { dtype: gradient.dtype, ..rewriter.dag[view].clone() }, &[x]));
    let sums = axes.clone().fold(sums, |x, axis| {
        let mut shape = rewriter.dag[x].shape.clone();
        shape[axis] = 1;
        rewriter.view(node, View::Slice { axis, start: 0, step: 1 }, &shape, x)
    });
    Some(rewriter.cast(node, node.dtype, sums))
}

fn without_repeats(
    rewriter: &mut Rewriter<'_>,
    at: &Node,
    op: AttentionOp,
    operands: AttentionOperands<NodeId>,
    repeats: usize,
) -> NodeId {
    let [k, v] = [operands.k, operands.v].map(|x| {
        let mut shape = rewriter.dag[x].shape.clone();
        shape[HEADS] /= repeats;
        rewriter.view(at, View::Slice { axis: HEADS, start: 0, step: repeats as i64 }, &shape, x)
    });
    rewriter.apply(at, op, &AttentionOperands { k, v, ..operands }.list())
}

/// Whether views make each `repeats` neighbouring heads of the keys the same elements, and so those of the values.
fn are_repeated(dag: &Dag, operands: AttentionOperands<NodeId>, repeats: usize) -> bool {
    const REPEAT: usize = 3;
    let is_repeated = |x: NodeId| {
        let [batch, keys, heads, size] = dag[x].dims().expect("the node was admitted");
        if !heads.is_multiple_of(repeats) {
            return false;
        }
        let sizes = [batch, keys, heads / repeats, repeats, size];
        let position = Index::row_major(&sizes);
        !position.beneath_views(dag, x).1.depends_on(REPEAT)
    };
    is_repeated(operands.k) && is_repeated(operands.v)
}

/// A position in `x` as one in its operand, if `x` is a view.
fn through(dag: &Dag, x: NodeId, position: Index) -> Index {
    let Op::View(view) = &dag[x].op else { return position };
    position.through(view, &dag[x].shape, &dag[dag.operand(x)].shape)
}
