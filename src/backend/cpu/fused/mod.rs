//! Fused kernels, which an interpreter runs on tiles that fit the first cache.

mod access;
mod lanes;
mod registers;
mod routine;
mod simd;
mod sweep;
mod tile;
mod tiling;
mod translate;
mod walk;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

pub(super) use self::routine::Routine;
use super::team::Team;
use crate::compile::Kernel;

/// The least work that is worth a task, in instructions times elements: a few microseconds.
const TASK_WORK: usize = 1 << 16;
/// More tasks than threads let those that are early take over from those that are late.
const TASKS_A_THREAD: usize = 8;

/// An address with the bytes that may be touched there, or a number.
#[derive(Clone, Copy)]
pub(super) struct Argument {
    pub value: u64,
    pub bytes: usize,
}

/// The latch's key and witness.
pub(super) type Latch<'a> = Mutex<&'a mut [u64; 2]>;

/// The kernels of one launch, cut into tasks.
#[derive(Default)]
pub(super) struct Tasks {
    tasks: Vec<Task>,
    is_shared: bool,
}

/// Each tile writes positions of its own, so tasks never write the same bytes.
struct Task {
    routine: Arc<Routine>,
    /// The place of the kernel's first argument among those of the launch.
    first: usize,
    tiles: Range<usize>,
}

impl Tasks {
    /// `known` holds the routines so far, which equal kernels share.
    pub fn new<'a>(members: &'a [Arc<Kernel>], known: &mut HashMap<&'a Kernel, Arc<Routine>>, threads: usize) -> Self {
        let routine =
            |kernel: &'a Arc<Kernel>| known.entry(kernel).or_insert_with(|| Routine::new(kernel).into()).clone();
        let routines: Vec<_> = members.iter().map(routine).collect();
        let total: usize = routines.iter().map(|routine| routine.work()).sum();
        let each = TASK_WORK.max(total / (threads * TASKS_A_THREAD));
        let mut tasks = Vec::new();
        let mut first = 0;
        for (routine, kernel) in routines.iter().zip(members) {
            let tiles = routine.tiling.count();
            let parts = routine.work().div_ceil(each);
            let parts = if parts > threads { parts - parts % threads } else { parts }.clamp(1, tiles);
            let tiles = |part| tiles * part / parts..tiles * (part + 1) / parts;
            for part in 0..parts {
                let seat = if parts < threads { tasks.len() % threads } else { part * threads / parts };
                tasks.push((seat, Task { routine: routine.clone(), first, tiles: tiles(part) }));
            }
            first += kernel.params.len();
        }
        // A thread gets the same share of each large kernel as of a product, whose rows it may still have in its cache.
        tasks.sort_by_key(|&(seat, _)| seat);
        Self { tasks: tasks.into_iter().map(|(_, task)| task).collect(), is_shared: total > TASK_WORK }
    }

    /// # Safety
    /// `args` are the launch's, and nothing else writes their bytes, or reads those that it writes, during the call.
    pub unsafe fn run(&self, team: &Team, args: &[Argument], latch: &Latch<'_>) {
        let run = |number: usize| {
            let Task { routine, first, tiles } = &self.tasks[number];
            // SAFETY: passed on from the caller, and no other task has these tiles.
            unsafe { tile::run(routine, tiles.clone(), &args[*first..], latch) }
        };
        if self.is_shared { team.for_each(self.tasks.len(), run) } else { (0..self.tasks.len()).for_each(run) }
    }
}
