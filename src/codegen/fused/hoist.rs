//! Large maps that use a value for each channel of an image in NHWC, as a norm does.
//!
//! Those values change along a vector, so a thread would load several bytes of them for each byte of the image, and redo their
//! arithmetic. The map therefore becomes a column kernel with no reduction: each thread takes a few elements of the same channels,
//! and what depends only on those moves out of its loop.

use super::transposition::Transposition;
use crate::base::shape::Lanes;
use crate::compile::{Atom, Effect, Expr, FusedKernel, GpuSpec, Index, LoopLevel, POINT, own_position};

/// The most elements of one channel that a thread takes.
const MAX_LEN: usize = 8;
/// Fewer loads than this, such as a bias, cost less than the longer loop does.
const MIN_LOADS: usize = 2;
/// With fewer neighbouring elements, a warp's accesses would be scattered.
const MIN_INNER: usize = 256;

pub(super) fn hoisted(kernel: &FusedKernel, gpu: GpuSpec) -> Option<FusedKernel> {
    let count = kernel.lanes.elements();
    let longest = (count / (4 * gpu.latency_bound_elements())).min(MAX_LEN);
    let only_stores = kernel.effects.iter().all(|effect| matches!(effect, Effect::Store { .. }));
    if kernel.lanes.len > 1 || longest < 2 || !only_stores || Transposition::of(kernel, 1).is_some() {
        return None;
    }
    // A value may also depend on the sample, as in a group norm. A thread then has to stay within one.
    let mut spans = vec![count];
    let all = Index::axis(POINT, count);
    for (atom, _) in kernel.accesses().flat_map(|(_, index)| index.terms()) {
        if let Atom::Digit { of, divisor, .. } = atom
            && **of == all
            && count.is_multiple_of(*divisor as usize)
            && !spans.contains(&(*divisor as usize))
        {
            spans.push(*divisor as usize);
        }
    }
    let lanes = spans.into_iter().flat_map(|span| {
        let lens = (2..=longest).filter(move |&len| span.is_multiple_of(8 * len) && span / len >= MIN_INNER);
        lens.map(move |len| Lanes { outer: count / span, len, inner: span / len })
    });
    let candidates =
        lanes.map(|lanes| with_lanes(kernel, lanes)).map(|column| (hoisted_loads(kernel, &column), column));
    let (loads, best) = candidates.max_by_key(|(loads, column)| (*loads, column.lanes.len))?;
    (loads >= MIN_LOADS).then_some(best)
}

/// The loads that change along a vector of `map`, and that `column` makes outside its loop.
fn hoisted_loads(map: &FusedKernel, column: &FusedKernel) -> usize {
    let changes =
        |index: &Index| index.terms().iter().any(|(atom, _)| matches!(atom, Atom::Digit { divisor: ..8, .. }));
    let values = map.values.iter().zip(&column.values).filter(|(_, moved)| moved.level == LoopLevel::Point);
    values.filter(|(value, _)| matches!(&value.expr, Expr::Load { index, .. } if changes(index))).count()
}

/// The same map in other loops.
pub(super) fn with_lanes(map: &FusedKernel, lanes: Lanes) -> FusedKernel {
    let (position, level) = own_position(lanes, lanes.elements());
    let moved = |index: &Index| index.substituted(std::slice::from_ref(&position));
    let mut kernel = FusedKernel { lanes, values: Vec::new(), ..map.clone() };
    for value in &map.values {
        let mut expr = value.expr.clone();
        if let Expr::Load { index, .. } | Expr::Position(index) = &mut expr {
            *index = moved(index);
        }
        kernel.push(expr, value.dtype);
    }
    for effect in &mut kernel.effects {
        if let Effect::Store { index, level: own, .. } = effect {
            (*index, *own) = (moved(index), level);
        }
    }
    kernel
}
