//! Finds how an operand is laid out in the buffer beneath its views, so that a kernel can take it in place.

use std::ops::Range;

use super::MatrixLayout;
use crate::base::{Shape, shape};
use crate::compile::ir::MAX_VIEWS;
use crate::compile::{Atom, Index};
use crate::graph::{Dag, NodeId, Op, View};

/// Some elements of the buffer of `node`, and how they are laid out.
#[derive(Clone)]
pub(in crate::compile) struct Strided<L> {
    pub node: NodeId,
    pub elements: Range<usize>,
    pub layout: L,
}

/// The node whose buffer holds `id` in the same order.
pub(in crate::compile) fn unreshaped(dag: &Dag, id: NodeId) -> NodeId {
    if dag[id].op == Op::View(View::Reshape) { dag.operand(id) } else { id }
}

/// `index` as strides, if it is a plain sum of counters and `layout` accepts those.
fn strided<L>(node: NodeId, index: &Index, rank: usize, layout: impl Fn(&[usize]) -> Option<L>) -> Option<Strided<L>> {
    let mut strides = Shape::from_elem(0, rank);
    for (atom, factor) in index.terms() {
        let Atom::Axis { axis, .. } = atom else { return None };
        strides[*axis] = usize::try_from(*factor).ok()?;
    }
    Some(Strided {
        node,
        elements: index.lower_bound() as usize..index.upper_bound() as usize + 1,
        layout: layout(&strides)?,
    })
}

/// The deepest node beneath the views of `node` in which its elements have strides that `layout` accepts.
fn beneath_views<L>(
    dag: &Dag,
    mut node: NodeId,
    sizes: &[usize],
    layout: impl Fn(&[usize]) -> Option<L>,
) -> Strided<L> {
    let mut index = Index::row_major(sizes);
    let mut best = strided(node, &index, sizes.len(), &layout).expect("a row-major tensor has every layout");
    for _ in 0..MAX_VIEWS {
        let Op::View(view) = &dag[node].op else { break };
        let source = dag.operand(node);
        index = index.through(view, &dag[node].shape, &dag[source].shape);
        node = source;
        best = strided(node, &index, sizes.len(), &layout).unwrap_or(best);
    }
    best
}

/// An operand of a GEMM.
pub(in crate::compile) fn matrix(dag: &Dag, operand: NodeId) -> Strided<MatrixLayout> {
    let (batch, sides) = dag[operand].shape.split_at(dag[operand].shape.len() - 2);
    let rows = sides[0];
    let columns = sides[1];
    beneath_views(dag, operand, &[shape::count(batch), rows, columns], |strides| {
        let batch_stride = strides[0];
        let row_stride = strides[1];
        let column_stride = strides[2];
        let layout = |column_major, (lines, line_stride): (usize, usize), (len, step): (usize, usize)| {
            let leading_dim = if lines == 1 { len } else { line_stride };
            ((step == 1 || len == 1) && leading_dim >= len).then_some(MatrixLayout {
                column_major,
                leading_dim,
                batch_stride,
            })
        };
        layout(false, (rows, row_stride), (columns, column_stride))
            .or_else(|| layout(true, (columns, column_stride), (rows, row_stride)))
    })
}

fn contiguous_last_axis(size: usize) -> impl Fn(&[usize]) -> Option<[usize; 3]> {
    move |strides| (strides[3] == 1 || size == 1).then(|| [strides[0], strides[1], strides[2]])
}

/// An operand of attention: four axes, of which the last has to be contiguous.
pub(super) fn heads(dag: &Dag, operand: NodeId) -> Strided<[usize; 3]> {
    beneath_views(dag, operand, &dag[operand].shape, contiguous_last_axis(dag[operand].shape[3]))
}

/// An operand of `N` axes with any strides.
pub(in crate::compile) fn axes<const N: usize>(dag: &Dag, operand: NodeId) -> Strided<[usize; N]> {
    beneath_views(dag, operand, &dag[operand].shape, |strides| strides.try_into().ok())
}

/// Where the heads of `path[0]` lie in a concat. The rest of `path` are the views that lead to its operand at `start`.
pub(super) fn heads_in_concat(
    dag: &Dag,
    path: &[NodeId],
    concat: NodeId,
    axis: usize,
    start: usize,
) -> Option<Strided<[usize; 3]>> {
    let sizes = &dag[path[0]].shape;
    let slice = path[path.len() - 1];
    let index = path.windows(2).try_fold(Index::row_major(sizes), |index, pair| match &dag[pair[1]].op {
        Op::View(View::Reshape) => Some(index),
        Op::View(View::Permute(order)) => {
            let coordinates = index.coordinates(&dag[pair[0]].shape);
            Some(Index::position(
                &order.iter().map(|&axis| coordinates[axis].clone()).collect::<Vec<_>>(),
                &dag[pair[1]].shape,
            ))
        }
        _ => None,
    })?;
    let mut coordinates = index.coordinates(&dag[slice].shape);
    coordinates[axis] = coordinates[axis].clone().shifted(start as i64);
    strided(concat, &Index::position(&coordinates, &dag[concat].shape), 4, contiguous_last_axis(sizes[3]))
}
