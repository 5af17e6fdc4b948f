//! Reshapes reductions so that each fits a kernel template. This changes the order of a sum, in a
//! way that depends only on the shape and the target.

use super::simplify::Rewriter;
use super::{Product, Target};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::graph::{Node, NodeId, Op, Reduce, View};

/// A column reduction of up to this many rows is written out as elementwise ops, which fuse into
/// whatever uses them.
const UNROLLED_ROWS: usize = 8;

/// The length of the parts in which a lane is reduced first, if it is too long to do at once.
fn part_length(lanes: Lanes, target: Target) -> Option<usize> {
    let len = lanes.len;
    let points = lanes.points();
    match (target, lanes.inner) {
        // A tile holds whole lanes, and should stay in the cache.
        (Target::Cpu, 1) => (len > 1 << 16).then_some(1 << 13),
        (Target::Cpu, _) => (len > 64).then_some(32),
        // One block reduces a lane, so few long lanes would leave most of the GPU idle.
        (Target::Sm(_), 1) => (len > 1 << 13 && points < 256).then_some(1 << 12),
        (Target::Sm(_), _) => (len > 256 && points < 1 << 15).then(|| len.div_ceil(UNROLLED_ROWS).clamp(64, 256)),
    }
}

/// In how many parts a product's `k` is taken. A deep product with a small result would leave most of a GPU idle, so
/// it becomes a batch of shallow ones, whose sum fuses into its users. Parts in 16 bits would each be rounded.
pub(super) fn parts_of_depth(product: &Product, target: Target) -> usize {
    let Product { dtype, batch, m, n, k, .. } = *product;
    let fits = |&parts: &usize| k.is_multiple_of(4 * parts) && m.saturating_mul(n) <= (1 << 21) / parts;
    let pays = target != Target::Cpu && dtype == DType::F32 && batch == 1 && (2048..=16384).contains(&k);
    (2..=UNROLLED_ROWS).rev().find(fits).filter(|_| pays).unwrap_or(1)
}

impl Rewriter {
    /// A product of two matrices, as the sum of a batch of `parts`.
    pub(super) fn in_parts(&mut self, node: &Node, [left, right]: [NodeId; 2], parts: usize) -> NodeId {
        let origin = &node.origin;
        let [m, n] = [node.shape[0], node.shape[1]];
        let k = self.dag[left].shape[1] / parts;
        let left = self.view(origin, View::Reshape, &[m, parts, k], left);
        let left = self.view(origin, View::Permute([1, 0, 2][..].into()), &[parts, m, k], left);
        let right = self.view(origin, View::Reshape, &[parts, k, n], right);
        let each = self.make(origin, node.op.clone(), node.dtype, &[parts, m, n], &[left, right]);
        let sum = self.make(origin, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, node.dtype, &[1, m, n], &[each]);
        self.like(node, Op::View(View::Reshape), &[sum])
    }

    pub(super) fn staged(
        &mut self,
        node: &Node,
        kind: Reduce,
        lanes: Lanes,
        operand: NodeId,
        target: Target,
    ) -> Option<NodeId> {
        let Lanes { outer, len, inner } = lanes;
        let part = match part_length(lanes, target) {
            Some(longest) => (longest / 2..=longest).rev().find(|part| len.is_multiple_of(*part)).unwrap_or(longest),
            None if inner > 1 && len <= UNROLLED_ROWS => 1,
            None => return None,
        };
        let origin = &node.origin;
        let flat = self.view(origin, View::Reshape, &[outer, len, inner], operand);
        let rows = |this: &mut Self, start, count| {
            this.view(origin, View::Slice { axis: 1, start, step: 1 }, &[outer, count, inner], flat)
        };
        let reduce = |this: &mut Self, outer, x| {
            this.make(origin, Op::Reduce { kind, axes: 1..2 }, node.dtype, &[outer, 1, inner], &[x])
        };

        let partials: Vec<_> = if part == 1 {
            (0..len).map(|row| rows(self, row, 1)).collect()
        } else {
            let parts = len / part;
            let rest = len % part;
            let even = rows(self, 0, parts * part);
            let grouped = self.view(origin, View::Reshape, &[outer * parts, part, inner], even);
            let first = reduce(self, outer * parts, grouped);
            let mut stages = vec![self.view(origin, View::Reshape, &[outer, parts, inner], first)];
            stages.extend((rest > 0).then(|| rows(self, parts * part, rest)));
            stages.into_iter().map(|x| reduce(self, outer, x)).collect()
        };
        let combine = |a, b| self.make(origin, Op::Binary(kind.combine()), node.dtype, &[outer, 1, inner], &[a, b]);
        let total = partials.into_iter().reduce(combine)?;
        Some(self.like(node, Op::View(View::Reshape), &[total]))
    }
}
