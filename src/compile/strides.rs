//! Finds how an operand lies in the buffer beneath its views, so that a kernel can take it in place.

use std::ops::Range;

use super::{Atom, Index, Matrix};
use crate::base::{Shape, shape};
use crate::graph::{Dag, NodeId, Op, View};

/// The longest chain of views that is looked through. Each reshape can multiply the size of an index.
const MAX_VIEWS: usize = 8;

/// Some elements of the buffer of `node`, and how they are laid out.
#[derive(Clone)]
pub(super) struct Strided<L> {
    pub node: NodeId,
    pub elements: Range<usize>,
    pub layout: L,
}

pub(super) fn unreshaped(dag: &Dag, id: NodeId) -> NodeId {
    if dag[id].op == Op::View(View::Reshape) { dag.operand(id) } else { id }
}

/// The row-major position of one counter for each of `sizes`.
fn counted(sizes: &[usize]) -> Index {
    Index::position(&sizes.iter().enumerate().map(|(axis, &size)| Index::axis(axis, size)).collect::<Vec<_>>(), sizes)
}

fn strided<L>(node: NodeId, index: &Index, rank: usize, layout: impl Fn(&[usize]) -> Option<L>) -> Option<Strided<L>> {
    let mut strides = Shape::from_elem(0, rank);
    for (atom, factor) in index.terms() {
        let Atom::Axis { axis, .. } = atom else { return None };
        strides[*axis] = usize::try_from(*factor).ok()?;
    }
    Some(Strided { node, elements: index.least() as usize..index.greatest() as usize + 1, layout: layout(&strides)? })
}

/// Looks through as many views as leave strides that have a `layout`.
fn beneath<L>(dag: &Dag, mut node: NodeId, sizes: &[usize], layout: impl Fn(&[usize]) -> Option<L>) -> Strided<L> {
    let mut index = counted(sizes);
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
pub(super) fn matrix(dag: &Dag, operand: NodeId) -> Strided<Matrix> {
    let (batch, sides) = dag[operand].shape.split_at(dag[operand].shape.len() - 2);
    let rows = sides[0];
    let columns = sides[1];
    beneath(dag, operand, &[shape::count(batch), rows, columns], |strides| {
        let batch_stride = strides[0];
        let down = strides[1];
        let across = strides[2];
        let lies = |column_major, (lines, apart): (usize, usize), (len, step): (usize, usize)| {
            let pitch = if lines == 1 { len } else { apart };
            ((step == 1 || len == 1) && pitch >= len).then_some(Matrix { column_major, pitch, batch_stride })
        };
        lies(false, (rows, down), (columns, across)).or_else(|| lies(true, (columns, across), (rows, down)))
    })
}

fn of_rows(size: usize) -> impl Fn(&[usize]) -> Option<[usize; 3]> {
    move |strides| (strides[3] == 1 || size == 1).then(|| [strides[0], strides[1], strides[2]])
}

/// An operand of four axes, of which the last has to be contiguous.
pub(super) fn rows(dag: &Dag, operand: NodeId) -> Strided<[usize; 3]> {
    beneath(dag, operand, &dag[operand].shape, of_rows(dag[operand].shape[3]))
}

/// An operand of four axes with any strides.
pub(super) fn any(dag: &Dag, operand: NodeId) -> Strided<[usize; 4]> {
    beneath(dag, operand, &dag[operand].shape, |strides| strides.try_into().ok())
}

/// Where the rows of `chain[0]` lie in a concat, if the rest are the views that lead to its part from `start`.
pub(super) fn rows_in(
    dag: &Dag,
    chain: &[NodeId],
    concat: NodeId,
    axis: usize,
    start: usize,
) -> Option<Strided<[usize; 3]>> {
    let sizes = &dag[chain[0]].shape;
    let piece = chain[chain.len() - 1];
    let index = chain.windows(2).try_fold(counted(sizes), |index, pair| match &dag[pair[1]].op {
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
    let mut coordinates = index.coordinates(&dag[piece].shape);
    coordinates[axis] = coordinates[axis].clone().shifted(start as i64);
    strided(concat, &Index::position(&coordinates, &dag[concat].shape), 4, of_rows(sizes[3]))
}
