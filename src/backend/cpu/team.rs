//! The threads that share the work of a launch.
//!
//! A step is hundreds of launches, many of them shorter than it takes to wake a thread. So helpers spin for a while
//! before they park, which those of a general pool do not. Each thread starts on its own stretch of the tasks, so
//! that it meets the rows that it wrote in the launch before, and then takes what the others have left.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_utils::{Backoff, CachePadded};
use parking_lot::Mutex;

/// How long a helper looks for work before it parks.
const PATIENCE: Duration = Duration::from_micros(500);

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// The helpers end when this is dropped.
pub(super) struct Team {
    board: Arc<Board>,
    helpers: Vec<Thread>,
    /// Held by the thread whose tasks are on the board.
    lead: Mutex<()>,
}

#[derive(Default)]
struct Board {
    /// The tasks that nobody has claimed, for each thread: the first in the low half, and the end in the high one.
    stretches: Vec<CachePadded<AtomicU64>>,
    /// Points at a [`Task`] while any is unfinished.
    task: AtomicPtr<()>,
    unfinished: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_closed: AtomicBool,
}

impl Team {
    /// A team of `size`, counting the thread that brings the work.
    pub fn start(size: usize) -> std::io::Result<Self> {
        let board = Arc::new(Board { stretches: (0..size).map(|_| Default::default()).collect(), ..Board::default() });
        let mut team = Self { board, helpers: Vec::new(), lead: Mutex::new(()) };
        for seat in 1..size {
            let board = team.board.clone();
            let builder = std::thread::Builder::new();
            let helper = builder.name(format!("refrain-cpu-{seat}")).spawn(move || board.help(seat))?;
            team.helpers.push(helper.thread().clone());
        }
        Ok(team)
    }

    pub fn size(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `task` with each number below `count`. If the team is busy, as it is inside a task, the caller does all.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.share(count, &task);
    }

    fn share(&self, count: usize, task: Task<'_>) {
        let board = &*self.board;
        let seats = self.size().min(count);
        let is_shared = seats > 1 && u32::try_from(count).is_ok();
        let Some(_lead) = is_shared.then(|| self.lead.try_lock()).flatten() else { return (0..count).for_each(task) };
        board.task.store((&raw const task).cast_mut().cast(), Ordering::Relaxed);
        board.unfinished.store(count, Ordering::Relaxed);
        for (seat, stretch) in board.stretches[..seats].iter().enumerate() {
            let [first, end] = [seat, seat + 1].map(|seat| (count * seat / seats) as u64);
            stretch.store(end << 32 | first, Ordering::Release);
        }
        self.helpers[..seats - 1].iter().for_each(Thread::unpark);
        board.work(0);
        let backoff = Backoff::new();
        while board.unfinished.load(Ordering::Acquire) > 0 {
            backoff.snooze();
        }
        if let Some(payload) = board.panic.lock().take() {
            resume_unwind(payload);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.board.is_closed.store(true, Ordering::Release);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

fn has_tasks(stretch: u64) -> bool {
    (stretch as u32) < (stretch >> 32) as u32
}

impl Board {
    fn help(&self, seat: usize) {
        let backoff = Backoff::new();
        let mut idle_since = Instant::now();
        while !self.is_closed.load(Ordering::Acquire) {
            if has_tasks(self.stretches[seat].load(Ordering::Relaxed)) {
                self.work(seat);
            } else if idle_since.elapsed() < PATIENCE {
                backoff.snooze();
                continue;
            } else {
                std::thread::park();
            }
            backoff.reset();
            idle_since = Instant::now();
        }
    }

    /// Does its own tasks from the front, and then those of the others from the back.
    fn work(&self, seat: usize) {
        let mut done = 0;
        for owner in (seat..self.stretches.len()).chain(0..seat) {
            let claim = |left| has_tasks(left).then(|| if owner == seat { left + 1 } else { left - (1 << 32) });
            while let Ok(left) = self.stretches[owner].try_update(Ordering::Acquire, Ordering::Relaxed, claim) {
                let number = if owner == seat { left as u32 } else { (left >> 32) as u32 - 1 };
                // SAFETY: the pointer was stored before the stretch, and `share` keeps the task alive until this
                // claim is counted as finished.
                let task = unsafe { *self.task.load(Ordering::Relaxed).cast::<Task<'_>>() };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(number as usize))) {
                    *self.panic.lock() = Some(payload);
                }
                done += 1;
            }
        }
        self.unfinished.fetch_sub(done, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_runs_once_whoever_else_uses_the_team() {
        for size in [1, 2, 5] {
            let team = Team::start(size).unwrap();
            let count_calls = || {
                for count in (0..2000).map(|round| round % 23) {
                    let calls: Vec<_> = (0..2 * count).map(|_| AtomicUsize::new(0)).collect();
                    team.for_each(count, |i| {
                        team.for_each(2, |j| _ = calls[2 * i + j].fetch_add(1, Ordering::Relaxed))
                    });
                    assert!(calls.into_iter().all(|calls| calls.into_inner() == 1));
                }
            };
            std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(count_calls)));
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_leaves_the_team_whole() {
        let team = Team::start(2).unwrap();
        let both = std::sync::Barrier::new(2);
        let meet = |number, failing| {
            both.wait();
            assert_ne!(number, failing, "on purpose");
        };
        assert!(catch_unwind(AssertUnwindSafe(|| team.for_each(2, |number| meet(number, 1)))).is_err());
        team.for_each(2, |number| meet(number, 2));
    }
}
