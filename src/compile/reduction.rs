//! Reshapes reductions so that each fits a kernel template. This changes the order of a sum, in a
//! way that depends only on the shape and the target.

use super::Target;
use super::simplify::Rewriter;
use crate::base::shape::Lanes;
use crate::graph::{Node, NodeId, Op, Reduce, View};

/// A column reduction of up to this many rows is written out as elementwise ops, which fuse into
/// whatever uses them.
const UNROLLED_ROWS: usize = 8;

/// The length of the parts in which a lane is reduced first, if it is too long to do at once.
fn part_length(lanes: Lanes, target: Target) -> Option<usize> {
    let (len, points) = (lanes.len, lanes.points());
    match (target, lanes.inner) {
        // A tile holds whole lanes, and should stay in the cache.
        (Target::Cpu, 1) => (len > 1 << 16).then_some(1 << 13),
        (Target::Cpu, _) => (len > 64).then_some(32),
        // One block reduces a lane, so few long lanes would leave most of the GPU idle.
        (Target::Sm(_), 1) => (len > 1 << 13 && points < 256).then_some(1 << 12),
        (Target::Sm(_), _) => (len > 256 && points < 1 << 15).then(|| len.div_ceil(UNROLLED_ROWS).clamp(64, 256)),
    }
}

impl Rewriter {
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
            let (parts, rest) = (len / part, len % part);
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
