//! The rule `halves-as-select` of the `lower` pass: a tensor that is put together from the halves of another needs no buffer.
//!
//! Rotary embeddings swap the halves of each head, and negate one. As a concat, or as the gradients of two slices, that would
//! go through memory. As a select between views it fuses with its users.

use super::rewriter::Rewriter;
use crate::base::{DType, Value};
use crate::graph::{Compare, Dag, Node, NodeId, Op, Unary, View};

/// The most ops between a half and its slice.
const MAX_BETWEEN: usize = 4;

pub(super) fn halves_as_select(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    rewriter.machine.gpu()?;
    let dag = &rewriter.dag;
    let (&len, outer) = node.shape.split_last()?;
    let half = len / 2;
    let halves = match (&node.op, operands) {
        (&Op::Concat { axis }, &[low, high]) if axis == outer.len() => [low, high],
        (&Op::SliceScatter { axis }, &[old, values, start]) if axis == outer.len() => {
            match (&dag[old].op, &dag[start].op) {
                (Op::Literal(_), Op::Literal(Value::Int(0))) => [values, old],
                (Op::Literal(_), &Op::Literal(Value::Int(start))) if start == half as i64 => [old, values],
                _ => return None,
            }
        }
        _ => return None,
    };
    let [low, high] = halves.map(|x| path_to_slice(dag, x, len));
    let paths = [low?, high?];
    let [low, high] = [0, 1].map(|side| at_full_length(rewriter, &paths[side], side * half, len));

    let row = [&vec![1; outer.len()][..], &[len]].concat();
    let [positions, bound] =
        [Op::Iota, Op::Literal(Value::Int(half as i64))].map(|op| rewriter.declare(node, op, DType::I64, &row, &[]));
    let is_low = rewriter.apply(node, Op::Compare(Compare::Lt), &[positions, bound]);
    let is_low = rewriter.view(node, View::Broadcast, &node.shape, is_low);
    Some(rewriter.apply(node, Op::Select, &[is_low, low, high]))
}

/// `x` and its sources down to a literal, or to the slice that takes a half of a last axis of `len`.
fn path_to_slice(dag: &Dag, x: NodeId, len: usize) -> Option<Vec<NodeId>> {
    let last_axis = dag[x].shape.len() - 1;
    let keeps_last_axis = |&x: &NodeId| match &dag[x].op {
        Op::View(View::Permute(order)) => order[last_axis] == last_axis,
        op => matches!(op, Op::Cast | Op::Unary(Unary::Neg)),
    };
    let source = |x: &NodeId| keeps_last_axis(x).then(|| dag.operand(*x));
    let path = Vec::from_iter(std::iter::successors(Some(x), source).take(MAX_BETWEEN + 1));
    let end = path[path.len() - 1];
    let fits = match dag[end].op {
        Op::Literal(_) => [1, 2].iter().any(|parts| parts * dag[end].shape[last_axis] == len),
        Op::View(View::Slice { axis, start, step: 1 }) => {
            axis == last_axis
                && [dag[dag.operand(end)].shape[axis], 2 * dag[end].shape[axis]] == [len; 2]
                && [0, len / 2].contains(&start)
        }
        _ => false,
    };
    fits.then_some(path)
}

/// A tensor whose last axis has `len`, with the elements of `path[0]` from `start` on.
fn at_full_length(rewriter: &mut Rewriter<'_>, path: &[NodeId], start: usize, len: usize) -> NodeId {
    let lengthened = |mut node: Node| {
        *node.shape.last_mut().expect("it has the axis") = len;
        node
    };
    let (&end, between) = path.split_last().expect("it has an end");
    let slice = rewriter.dag[end].clone();
    let source = match slice.op {
        Op::View(View::Slice { start: own, .. }) if own == start => rewriter.dag.operand(end),
        Op::View(View::Slice { axis, .. }) => {
            let pairs = [&slice.shape[..axis], &[2, len / 2]].concat();
            let split = rewriter.reshape(&slice, &pairs, rewriter.dag.operand(end));
            let swapped = rewriter.view(&slice, View::Slice { axis, start: 1, step: -1 }, &pairs, split);
            rewriter.reshape(&slice, &lengthened(slice.clone()).shape, swapped)
        }
        _ => rewriter.add(lengthened(slice), &[]),
    };
    between.iter().rev().fold(source, |x, &op| rewriter.add(lengthened(rewriter.dag[op].clone()), &[x]))
}
