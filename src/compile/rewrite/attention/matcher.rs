//! Takes ops on batches of matrices apart, whatever casts and reshapes stand between them.

use std::iter::successors;

use smallvec::SmallVec;

use crate::base::{Shape, shape};
use crate::compile::Index;
use crate::graph::{Binary, Dag, NodeId, Op, Reduce, View};

/// The most casts and views that are looked through at once.
const MAX_BETWEEN: usize = 12;

/// A batch of matrices, as the last two axes of a node or as their transposes.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Matrices {
    pub node: NodeId,
    pub is_transposed: bool,
}

impl Matrices {
    pub fn of(node: NodeId) -> Self {
        Self { node, is_transposed: false }
    }

    pub fn t(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Matcher<'d>(pub &'d Dag);

impl Matcher<'_> {
    /// The operand of a cast or a view that leaves each element where it is in its matrix, or that repeats a column.
    fn unwrapped(self, x: NodeId) -> Option<NodeId> {
        let dag = self.0;
        let source = matches!(dag[x].op, Op::Cast | Op::View(_)).then(|| dag.operand(x))?;
        let [to, from] = [x, source].map(|id| &dag[id]);
        let is_wrapper = match to.op {
            Op::Cast => to.dtype.is_float() && to.dtype.wide() == from.dtype.wide(),
            Op::View(View::Reshape) => self.sides(x).is_some() && self.sides(x) == self.sides(source),
            Op::View(View::Broadcast) => to.shape.split_last()?.1 == from.shape.split_last()?.1,
            _ => false,
        };
        is_wrapper.then_some(source)
    }

    /// What `x` is beneath such casts and views.
    pub fn core(self, x: NodeId) -> NodeId {
        (0..MAX_BETWEEN).try_fold(x, |x, _| self.unwrapped(x).ok_or(x)).unwrap_or_else(|core| core)
    }

    /// The rows and columns of each matrix.
    pub fn sides(self, x: NodeId) -> Option<[usize; 2]> {
        self.0[x].shape.last_chunk().copied()
    }

    /// An operand of a matmul, beneath its transposes and the reshapes of its batch.
    pub fn matrices(self, x: NodeId) -> Matrices {
        let mut found = Matrices::of(x);
        for _ in 0..MAX_BETWEEN {
            match &self.0[found.node].op {
                Op::View(View::Reshape) if self.unwrapped(found.node).is_some() => {}
                Op::View(View::Permute(order)) if **order == *transposing(order.len()) => found = found.t(),
                _ => break,
            }
            found.node = self.0.operand(found.node);
        }
        found
    }

    /// The same, and beneath casts.
    pub fn core_matrices(self, x: NodeId) -> Matrices {
        let found = self.matrices(self.core(x));
        Matrices { node: self.core(found.node), ..found }
    }

    /// Whether both have the same elements in the same places, through whichever views.
    pub fn are_equal(self, a: Matrices, b: Matrices) -> bool {
        let source = |x: Matrices| {
            let (batch, &[rows, columns]) = self.0[x.node].shape.split_last_chunk().expect("they are matrices");
            let sizes = [shape::count(batch), rows, columns];
            let counters = if x.is_transposed { [0, 2, 1] } else { [0, 1, 2] };
            let coordinates = [0, 1, 2].map(|axis| Index::axis(counters[axis], sizes[axis]));
            Index::position(&coordinates, &sizes).beneath_views(self.0, x.node)
        };
        source(a) == source(b)
    }

    /// The tensor of one element that `x` repeats.
    pub fn single_element(self, x: NodeId) -> Option<NodeId> {
        let dag = self.0;
        let source = |&x: &NodeId| self.unwrapped(x).or(matches!(dag[x].op, Op::View(_)).then(|| dag.operand(x)));
        successors(Some(x), source).take(MAX_BETWEEN).filter(|&x| dag[x].count() == 1).last()
    }

    /// The cores of the operands of `x`, if it is `op`.
    pub fn operands<const N: usize>(self, x: NodeId, op: Op) -> Option<[NodeId; N]> {
        let x = Some(self.core(x)).filter(|&x| self.0[x].op == op)?;
        <[_; N]>::try_from(&self.0.operands(x)[..]).ok().map(|operands| operands.map(|operand| self.core(operand)))
    }

    pub fn binary(self, x: NodeId, op: Binary) -> Option<[NodeId; 2]> {
        self.operands(x, Op::Binary(op))
    }

    /// The `y` for which `x` is `known * y`.
    pub fn cofactor(self, x: NodeId, known: NodeId) -> Option<NodeId> {
        let [a, b] = self.binary(x, Binary::Mul)?;
        (a == known).then_some(b).or((b == known).then_some(a))
    }

    /// What `x` reduces along its last axis.
    pub fn reduced(self, x: NodeId, kind: Reduce) -> Option<NodeId> {
        let rank = self.0[self.core(x)].shape.len();
        self.operands(x, Op::Reduce { kind, axes: rank.checked_sub(1)?..rank }).map(|[rows]| rows)
    }

    pub fn number(self, x: NodeId) -> Option<f64> {
        if let Op::Literal(value) = self.0[x].op { Some(value.float()) } else { None }
    }

    /// `(y, factor)`, if `x` multiplies or divides `y` by a literal.
    pub fn scaled(self, x: NodeId) -> Option<(NodeId, f64)> {
        if let Some([y, divisor]) = self.binary(x, Binary::Div) {
            return Some((y, 1.0 / self.number(divisor)?));
        }
        let [a, b] = self.binary(x, Binary::Mul)?;
        [(a, b), (b, a)].into_iter().find_map(|(y, factor)| Some((y, self.number(factor)?)))
    }
}

/// The order of axes that swaps the last two.
pub(super) fn transposing(rank: usize) -> SmallVec<[usize; 4]> {
    (0..rank - 2).chain([rank - 1, rank - 2]).collect()
}

/// A shape that broadcasts to `whole`, as one that broadcasts to `finer`, if that only splits axes of `whole`.
pub(super) fn split_axes(shape: &[usize], whole: &[usize], finer: &[usize]) -> Option<Shape> {
    let mut split = Shape::new();
    for (&own, &size) in shape.iter().zip(whole) {
        let mut covered = 1;
        while covered < size {
            let part = *finer.get(split.len())?;
            covered *= part;
            split.push(if own == 1 { 1 } else { part });
        }
        (covered == size).then_some(())?;
    }
    split.resize(finer.len(), 1);
    Some(split)
}
