//! Sorts.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::backend::cpu::scratch::ScratchTasks;
use crate::backend::cpu::team::Team;
use crate::compile::{SortArgs, SortPass};
use crate::graph::scalar::nan_last;

/// The fewest keys that are worth a task.
const MIN_TASK_KEYS: usize = 1 << 10;

/// A key, at the start of the first word, and its position.
type SortEntry = [u64; 2];

/// The blocks that one task sorts. A block is the lanes that have one outer index.
fn task_blocks(pass: &SortPass) -> usize {
    MIN_TASK_KEYS.div_ceil(pass.lanes.len * pass.lanes.inner)
}

/// Each task needs room for the entries of one run.
pub(super) fn tasks(pass: &SortPass) -> ScratchTasks {
    let bytes = pass.to.min(pass.lanes.len) * size_of::<SortEntry>();
    ScratchTasks { count: pass.lanes.outer.div_ceil(task_blocks(pass)), bytes, is_parallel: true }
}

/// Sorts each run afresh, so it needs nothing from the pass before.
///
/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(team: &Team, pass: &SortPass, args: SortArgs<usize>, reserved: &mut [u8]) {
    let lanes = pass.lanes;
    let runs = pass.runs_of(pass.to);
    let kept = pass.kept.min(pass.to);
    let block_keys = lanes.len * lanes.inner;
    let block_positions = runs.len * runs.inner;
    let key = |entry: &SortEntry| bytemuck::cast_slice::<u64, T>(entry)[0];
    let compare = |a: &SortEntry, b: &SortEntry| {
        if pass.descending { nan_last(key(b), key(a)) } else { nan_last(key(a), key(b)) }.then(a[1].cmp(&b[1]))
    };
    let sort_block = |block: usize, entries: &mut [SortEntry]| {
        // SAFETY: the keys have `lanes.outer` such blocks.
        let keys = unsafe { from_raw_parts((args.keys as *const T).add(block * block_keys), block_keys) };
        // SAFETY: so has the result, which does not overlap them, and one task has the block.
        let result =
            unsafe { from_raw_parts_mut((args.order as *mut i64).add(block * block_positions), block_positions) };
        for inner in 0..lanes.inner {
            for first in (0..lanes.len).step_by(pass.to) {
                let steps = first..lanes.len.min(first + pass.to);
                let mut order = &mut entries[..steps.len()];
                for (entry, step) in order.iter_mut().zip(steps) {
                    *entry = [0, step as u64];
                    bytemuck::cast_slice_mut(entry)[0] = keys[step * lanes.inner + inner];
                }
                if kept < order.len() {
                    order = order.select_nth_unstable_by(kept, compare).0;
                }
                order.sort_unstable_by(compare);
                for (slot, &[_, step]) in (first / pass.to * kept..).zip(&*order) {
                    result[slot * runs.inner + inner] = step as i64;
                }
            }
        }
    };
    let task_blocks = task_blocks(pass);
    tasks(pass).run(team, reserved, |task, scratch| {
        let blocks = task * task_blocks..lanes.outer.min((task + 1) * task_blocks);
        blocks.for_each(|block| sort_block(block, bytemuck::cast_slice_mut(scratch)));
    });
}
