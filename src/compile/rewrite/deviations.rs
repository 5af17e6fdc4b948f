//! The rule `one-pass-deviations` of the `lower` pass: a variance down the columns reads its operand once.
//!
//! A variance sums the deviations from the mean, so it waits for a first pass over memory that gives the mean. But each chunk of
//! `n` rows can take its deviations `d` from a shift of its own, and account afterwards for `s = shift - mean`:
//!
//! ```text
//! sum(x - mean)   = sum(d) + n s
//! sum((x - mean)²) = sum(d²) + s (2 sum(d) + n s)
//! ```
//!
//! The shift is the chunk's mean. For a 16-bit operand it is the chunk's first row, which saves reading the chunk twice. At
//! worst that multiplies the error of `f32` by `n`, and chunks are short enough to leave it below the operand's own rounding.

use super::lower::{MAX_GPU_CHUNK, chunk_len, combine, rows};
use super::rewriter::Rewriter;
use crate::base::Value;
use crate::base::shape::Lanes;
use crate::compile::cost::FUSED_SPLITS;
use crate::compile::ops::strides::unreshaped;
use crate::graph::{Binary, Compare, Node, NodeId, Op, Reduce, View};

pub(super) fn one_pass_deviations(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Reduce { kind: Reduce::Sum, axes }, &[terms]) = (&node.op, operands) else { return None };
    rewriter.machine.gpu()?;
    let dag = &rewriter.dag;
    let (deviations, is_squared) = match (&dag[terms].op, &dag.operands(terms)[..]) {
        (Op::Binary(Binary::Mul), &[a, b]) if a == b => (a, true),
        _ => (terms, false),
    };
    let (Op::Binary(Binary::Sub), &[x, means]) = (&dag[deviations].op, &dag.operands(deviations)[..]) else {
        return None;
    };
    let mean = (dag[means].op == Op::View(View::Broadcast)).then(|| dag.operand(means))?;
    let lanes @ Lanes { outer, len, inner } = Lanes::across(&dag[x].shape, axes.clone());
    let source = unreshaped(dag, x);
    let is_narrow = dag[source].op == Op::Cast && dag[dag.operand(source)].dtype.size() == 2;
    let chunk = chunk_len(lanes, rewriter.machine).or((is_narrow && len <= MAX_GPU_CHUNK).then_some(len))?;
    let is_constant = dag[mean].shape[axes.clone()].iter().all(|&size| size == 1);
    if inner == 1 || len <= FUSED_SPLITS || !node.dtype.is_float() || !is_constant {
        return None;
    }

    let mean = rewriter.view(node, View::Broadcast, &node.shape, mean);
    let mean = rewriter.reshape(node, &[outer, 1, inner], mean);
    let flat = rewriter.reshape(node, &[outer, len, inner], x);
    let whole = len / chunk * chunk;
    let mut sums = Vec::new();
    for (start, chunks, len) in
        [(0, len / chunk, chunk), (whole, 1, len - whole)].into_iter().filter(|&(.., len)| len > 0)
    {
        let section = rows(rewriter, node, flat, start, chunks * len);
        let section = rewriter.reshape(node, &[outer * chunks, len, inner], section);
        let each = ChunkSums::new(rewriter, node, section, is_narrow, is_squared);
        let each = each.map(|x| rewriter.reshape(node, &[outer, chunks, inner], x));
        if chunks <= FUSED_SPLITS {
            // Taken one by one, a few chunks have the size of the result, and so fuse with its users.
            for number in 0..chunks {
                sums.push(each.map(|x| rows(rewriter, node, x, number, 1)).about(rewriter, node, mean));
            }
        } else {
            let mean = rewriter.view(node, View::Broadcast, &[outer, chunks, inner], mean);
            let terms = each.about(rewriter, node, mean);
            sums.push(rewriter.apply(node, SUM, &[terms]));
        }
    }
    combine(rewriter, node, Reduce::Sum, sums)
}

const SUM: Op = Op::Reduce { kind: Reduce::Sum, axes: 1..2 };

/// What one pass gives for each chunk of `len` rows.
#[derive(Clone, Copy)]
struct ChunkSums {
    len: usize,
    shift: NodeId,
    deviations: NodeId,
    squares: Option<NodeId>,
}

fn binary(rewriter: &mut Rewriter<'_>, at: &Node, op: Binary, operands: [NodeId; 2]) -> NodeId {
    rewriter.apply(at, Op::Binary(op), &operands)
}

fn literal(rewriter: &mut Rewriter<'_>, at: &Node, number: f64, like: NodeId) -> NodeId {
    let shape = rewriter.dag[like].shape.clone();
    rewriter.declare(at, Op::Literal(Value::Float(number).cast(at.dtype)), at.dtype, &shape, &[])
}

impl ChunkSums {
    /// `x` is `[chunks, rows, columns]`.
    fn new(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, is_narrow: bool, is_squared: bool) -> Self {
        let sizes = rewriter.dag[x].shape.clone();
        // The rules would take these sums apart again.
        let reduction = Node { op: SUM, shape: [sizes[0], 1, sizes[2]][..].into(), ..at.clone() };
        let sum = |rewriter: &mut Rewriter<'_>, terms| match sizes[1] {
            1 => terms,
            _ => rewriter.add_as_is(reduction.clone(), &[terms]),
        };
        let shift = if is_narrow {
            rows(rewriter, at, x, 0, 1)
        } else {
            let total = sum(rewriter, x);
            let count = literal(rewriter, at, sizes[1] as f64, total);
            binary(rewriter, at, Binary::Div, [total, count])
        };
        // A shift that is not finite would turn an infinite sum into NaN.
        let zero = literal(rewriter, at, 0.0, shift);
        let nothing = binary(rewriter, at, Binary::Sub, [shift, shift]);
        let is_finite = rewriter.apply(at, Op::Compare(Compare::Eq), &[nothing, zero]);
        let shift = rewriter.apply(at, Op::Select, &[is_finite, shift, zero]);
        let shifts = rewriter.view(at, View::Broadcast, &sizes, shift);
        let deviations = binary(rewriter, at, Binary::Sub, [x, shifts]);
        let squares = is_squared.then(|| binary(rewriter, at, Binary::Mul, [deviations, deviations]));
        Self { len: sizes[1], shift, deviations: sum(rewriter, deviations), squares: squares.map(|x| sum(rewriter, x)) }
    }

    fn map(self, mut f: impl FnMut(NodeId) -> NodeId) -> Self {
        Self { len: self.len, shift: f(self.shift), deviations: f(self.deviations), squares: self.squares.map(f) }
    }

    /// The sums of the squared deviations from `mean` if it has squares, and else those of the deviations.
    fn about(self, rewriter: &mut Rewriter<'_>, at: &Node, mean: NodeId) -> NodeId {
        let [count, infinity] = [self.len as f64, f64::INFINITY].map(|number| literal(rewriter, at, number, mean));
        let offset = binary(rewriter, at, Binary::Sub, [self.shift, mean]);
        let offsets = binary(rewriter, at, Binary::Mul, [offset, count]);
        let deviations = binary(rewriter, at, Binary::Add, [self.deviations, offsets]);
        let Some(squares) = self.squares else { return deviations };
        let both = binary(rewriter, at, Binary::Add, [deviations, self.deviations]);
        let correction = binary(rewriter, at, Binary::Mul, [offset, both]);
        let total = binary(rewriter, at, Binary::Add, [squares, correction]);
        // An infinite sum stays so, unless the mean is not finite either. The correction could be the opposite infinity.
        let nothing = binary(rewriter, at, Binary::Sub, [mean, mean]);
        let infinite = binary(rewriter, at, Binary::Add, [squares, nothing]);
        let overflows = rewriter.apply(at, Op::Compare(Compare::Eq), &[squares, infinity]);
        rewriter.apply(at, Op::Select, &[overflows, infinite, total])
    }
}
