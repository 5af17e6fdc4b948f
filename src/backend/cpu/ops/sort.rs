//! Sorts.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::backend::cpu::team::Team;
use crate::compile::{SortArgs, SortPass};
use crate::graph::scalar::nan_last;

/// The fewest keys that are worth a task.
const MIN_TASK_KEYS: usize = 1 << 10;

/// Sorts each run afresh, so it needs nothing from the pass before.
///
/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(team: &Team, pass: &SortPass, args: SortArgs<usize>) {
    let lanes = pass.lanes;
    let runs = pass.runs_of(pass.to);
    let kept = pass.kept.min(pass.to);
    // A block is the lanes that have one outer index.
    let block_keys = lanes.len * lanes.inner;
    let block_positions = runs.len * runs.inner;
    let compare = |&(a, i): &(T, usize), &(b, j): &(T, usize)| {
        if pass.descending { nan_last(b, a) } else { nan_last(a, b) }.then(i.cmp(&j))
    };
    let sort_block = |block: usize, order: &mut Vec<_>| {
        // SAFETY: the keys have `lanes.outer` such blocks.
        let keys = unsafe { from_raw_parts((args.keys as *const T).add(block * block_keys), block_keys) };
        // SAFETY: so has the result, which does not overlap them, and one task has the block.
        let result =
            unsafe { from_raw_parts_mut((args.order as *mut i64).add(block * block_positions), block_positions) };
        for inner in 0..lanes.inner {
            for first in (0..lanes.len).step_by(pass.to) {
                let steps = first..lanes.len.min(first + pass.to);
                order.clear();
                order.extend(steps.map(|step| (keys[step * lanes.inner + inner], step)));
                if kept < order.len() {
                    order.select_nth_unstable_by(kept, compare);
                    order.truncate(kept);
                }
                order.sort_unstable_by(compare);
                for (slot, &(_, step)) in (first / pass.to * kept..).zip(&*order) {
                    result[slot * runs.inner + inner] = step as i64;
                }
            }
        }
    };
    let task_blocks = MIN_TASK_KEYS.div_ceil(block_keys);
    team.for_each(lanes.outer.div_ceil(task_blocks), |task| {
        let mut order = Vec::new();
        (task * task_blocks..lanes.outer.min((task + 1) * task_blocks)).for_each(|block| sort_block(block, &mut order));
    });
}
