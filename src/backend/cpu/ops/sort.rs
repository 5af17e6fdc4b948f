//! Sorts. A key's bits are changed so that they compare as an unsigned number, and its position follows them.

use bytemuck::Pod;

use crate::backend::cpu::scratch::ScratchTasks;
use crate::backend::cpu::team::Team;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{SortArgs, SortPass};

/// The fewest keys that are worth a task.
const MIN_TASK_KEYS: usize = 1 << 10;
/// A top-k looks at no fewer items at once.
const MIN_CANDIDATES: usize = 64;
/// Up to this many items, counting those that are less than each is faster than sorting, since it has no branches.
const MAX_COUNTED: usize = 20;

fn task_lanes(pass: &SortPass) -> usize {
    MIN_TASK_KEYS.div_ceil(pass.lanes.len)
}

/// Each task needs room for the items of one lane.
pub(super) fn tasks(pass: &SortPass) -> ScratchTasks {
    let bytes = pass.lanes.len * pass.item_bytes();
    ScratchTasks { count: pass.lanes.points().div_ceil(task_lanes(pass)), bytes, is_parallel: true }
}

/// NaN is the largest, and adding a zero makes both zeros equal.
#[inline]
fn float_order(x: f64) -> u64 {
    let bits = if x.is_nan() { u64::MAX >> 1 } else { (x + 0.0).to_bits() };
    if bits >> 63 == 1 { !bits } else { bits | 1 << 63 }
}

#[inline]
fn narrow_float_order(x: f32) -> u64 {
    let bits = if x.is_nan() { u32::MAX >> 1 } else { (x + 0.0).to_bits() };
    u64::from(if bits >> 31 == 1 { !bits } else { bits | 1 << 31 })
}

/// The last pass sorts the keys afresh, so the others have nothing to do.
///
/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run(team: &Team, pass: &SortPass, args: SortArgs<usize>, reserved: &mut [u8]) {
    if !pass.is_last() {
        return;
    }
    // SAFETY: passed on from the caller, and `sort_lanes` asks only for the elements of the keys.
    unsafe {
        if pass.item_bytes() == size_of::<u64>() {
            sort_lanes(
                team,
                pass,
                args.sorted,
                reserved,
                #[inline(always)]
                |element, step| key(pass, args.keys, element) << 32 | step,
                |item| item & u64::from(u32::MAX),
            );
        } else {
            sort_lanes(
                team,
                pass,
                args.sorted,
                reserved,
                #[inline(always)]
                |element, step| [key(pass, args.keys, element), step],
                |[_, step]| step,
            );
        }
    }
}

/// # Safety
/// `keys` has this element, in the pass's type.
#[inline(always)]
unsafe fn key(pass: &SortPass, keys: usize, element: usize) -> u64 {
    // SAFETY: passed on from the caller.
    let ascending = unsafe {
        match pass.dtype {
            DType::F32 => narrow_float_order(*(keys as *const f32).add(element)),
            DType::F64 => float_order(*(keys as *const f64).add(element)),
            DType::I64 => *(keys as *const u64).add(element) ^ 1 << 63,
            DType::BF16 | DType::F16 | DType::I32 | DType::U8 | DType::Bool => unreachable!("it is widened"),
        }
    };
    if pass.descending { !ascending } else { ascending }
}

/// # Safety
/// `result` has `pass.kept` positions for each lane, which nothing else touches.
unsafe fn sort_lanes<Item: Pod + Ord>(
    team: &Team,
    pass: &SortPass,
    result: usize,
    reserved: &mut [u8],
    item: impl Fn(usize, u64) -> Item + Sync,
    position: impl Fn(Item) -> u64 + Sync,
) {
    let lanes = pass.lanes;
    let kept = Lanes { len: pass.kept, ..lanes };
    let task_lanes = task_lanes(pass);
    tasks(pass).run(team, reserved, |task, scratch| {
        for point in task * task_lanes..lanes.points().min((task + 1) * task_lanes) {
            let room = &mut bytemuck::cast_slice_mut::<_, Item>(scratch)[..lanes.len];
            let first = lanes.position(point, 0);
            let items = least(room, kept.len, |step| item(first + step * lanes.inner, step as u64));
            let is_short = items.len() <= MAX_COUNTED;
            if !is_short {
                items.sort_unstable();
            }
            let first = kept.position(point, 0);
            for (step, &own) in items.iter().enumerate() {
                // No two items are equal, since each holds its position.
                let step = if is_short { items.iter().filter(|&&other| other < own).count() } else { step };
                // SAFETY: the element lies in the result, and only this task has its lane.
                unsafe { (result as *mut u64).add(first + step * lanes.inner).write(position(own)) };
            }
        }
    });
}

/// The `count` least of a lane's items, in any order. `room` has the lane's length.
///
/// A long lane passes through a short list of candidates. Whenever that is full it is cut to `count`, and later items
/// have to be less than the first that was cut.
fn least<Item: Pod + Ord>(room: &mut [Item], count: usize, item: impl Fn(usize) -> Item) -> &mut [Item] {
    let len = room.len();
    let candidates = &mut room[..len.min((2 * count).max(MIN_CANDIDATES))];
    candidates.iter_mut().enumerate().for_each(|(step, own)| *own = item(step));
    let mut filled = candidates.len();
    let mut step = filled;
    while filled > count {
        let bound = *candidates[..filled].select_nth_unstable(count).1;
        filled = count;
        while step < len && filled < candidates.len() {
            let next = item(step);
            if next < bound {
                candidates[filled] = next;
                filled += 1;
            }
            step += 1;
        }
    }
    &mut candidates[..count]
}
