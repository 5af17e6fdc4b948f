//! The thread pool that runs a launch in parallel, like an OpenMP team.
//!
//! A step has hundreds of launches, many of them shorter than it takes to wake a thread. So helper threads spin for a
//! while before they park, unlike those of a general-purpose pool. Each thread starts on its own contiguous range of
//! the tasks, so that it finds the rows that it wrote in the previous launch in its cache. It then steals from the
//! other threads' ranges.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_utils::{Backoff, CachePadded};
use parking_lot::Mutex;

use super::scratch::ThreadBuffers;
use crate::base::{Error, Result};

/// How long a helper thread spins before it parks.
const SPIN_TIME: Duration = Duration::from_micros(500);

/// With more tasks than threads, a thread that finishes early can steal work from a late one.
pub(super) const TASKS_PER_THREAD: usize = 8;

/// One of `parts` even parts of `0..count`.
pub(super) fn share(count: usize, parts: usize, part: usize) -> Range<usize> {
    let start = |part: usize| count / parts * part + count % parts * part / parts;
    start(part)..start(part + 1)
}

type TaskFn<'a> = &'a (dyn Fn(usize) + Sync);

/// The helper threads exit when the team is dropped.
pub(super) struct Team {
    state: Arc<TeamState>,
    helpers: Vec<Thread>,
    /// Held by the thread whose tasks the team is running.
    leader_lock: Mutex<()>,
}

#[derive(Default)]
struct TeamState {
    /// Each thread's range of unclaimed tasks, with the start in the low 32 bits and the end in the high 32 bits.
    task_ranges: Vec<CachePadded<AtomicU64>>,
    /// Points at a [`TaskFn`] while any is unfinished.
    task: AtomicPtr<()>,
    unfinished: CachePadded<AtomicUsize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    is_closed: AtomicBool,
}

impl Team {
    /// A team of `size` threads, counting the one that calls [`for_each`](Self::for_each).
    pub fn start(size: usize) -> Result<Self> {
        let state = Arc::new(TeamState {
            task_ranges: (0..size).map(|_| Default::default()).collect(),
            ..TeamState::default()
        });
        let mut team = Self { state, helpers: Vec::new(), leader_lock: Mutex::new(()) };
        for thread_index in 1..size {
            let state = team.state.clone();
            let buffers = ThreadBuffers::new()?;
            let work = move || {
                buffers.install();
                state.helper_loop(thread_index);
            };
            let builder = std::thread::Builder::new().name(format!("refrain-cpu-{thread_index}"));
            let helper = builder.spawn(work).map_err(Error::no_thread)?;
            team.helpers.push(helper.thread().clone());
        }
        Ok(team)
    }

    pub fn size(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `task` with each number below `count`, in parallel. If the team is busy, as in a nested call, the calling
    /// thread runs them all.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_parallel(count, &task);
    }

    /// How many tasks to cut `work` into, if none is to have less than `least`.
    pub fn task_count(&self, work: usize, least: usize) -> usize {
        (work / least).clamp(1, TASKS_PER_THREAD * self.size())
    }

    /// Like [`for_each`](Self::for_each) for many small items, of which each of up to `tasks` tasks takes a [`share`].
    pub fn for_each_share(&self, count: usize, tasks: usize, item: impl Fn(usize) + Sync) {
        let tasks = tasks.min(count);
        self.for_each(tasks, |task| {
            for number in share(count, tasks, task) {
                item(number);
            }
        });
    }

    fn run_parallel(&self, count: usize, task: TaskFn<'_>) {
        let state = &*self.state;
        let thread_count = self.size().min(count);
        let is_parallel = thread_count > 1 && u32::try_from(count).is_ok();
        let Some(_leader) = is_parallel.then(|| self.leader_lock.try_lock()).flatten() else {
            return (0..count).for_each(task);
        };
        state.task.store((&raw const task).cast_mut().cast(), Ordering::Relaxed);
        state.unfinished.store(count, Ordering::Relaxed);
        for (thread_index, range) in state.task_ranges[..thread_count].iter().enumerate() {
            let [first, end] =
                [thread_index, thread_index + 1].map(|thread_index| (count * thread_index / thread_count) as u64);
            range.store(end << 32 | first, Ordering::Release);
        }
        self.helpers[..thread_count - 1].iter().for_each(Thread::unpark);
        state.run_tasks(0);
        let backoff = Backoff::new();
        while state.unfinished.load(Ordering::Acquire) > 0 {
            backoff.snooze();
        }
        if let Some(payload) = state.panic.lock().take() {
            resume_unwind(payload);
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Ordering::Release);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

fn has_tasks(range: u64) -> bool {
    (range as u32) < (range >> 32) as u32
}

impl TeamState {
    fn helper_loop(&self, thread_index: usize) {
        let backoff = Backoff::new();
        let mut idle_since = Instant::now();
        while !self.is_closed.load(Ordering::Acquire) {
            if has_tasks(self.task_ranges[thread_index].load(Ordering::Relaxed)) {
                self.run_tasks(thread_index);
            } else if idle_since.elapsed() < SPIN_TIME {
                backoff.snooze();
                continue;
            } else {
                std::thread::park();
            }
            backoff.reset();
            idle_since = Instant::now();
        }
    }

    /// Runs this thread's tasks from the front of its range, and then steals from the back of the others' ranges.
    fn run_tasks(&self, thread_index: usize) {
        let mut done = 0;
        for owner in (thread_index..self.task_ranges.len()).chain(0..thread_index) {
            let claim = |remaining| {
                has_tasks(remaining).then(|| if owner == thread_index { remaining + 1 } else { remaining - (1 << 32) })
            };
            while let Ok(remaining) = self.task_ranges[owner].try_update(Ordering::Acquire, Ordering::Relaxed, claim) {
                let number = if owner == thread_index { remaining as u32 } else { (remaining >> 32) as u32 - 1 };
                // SAFETY: the pointer was stored before the range was, and `run_parallel` keeps the closure alive until
                // this task is counted as finished.
                let task = unsafe { *self.task.load(Ordering::Relaxed).cast::<TaskFn<'_>>() };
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
        let barrier = std::sync::Barrier::new(2);
        let meet = |number, failing| {
            barrier.wait();
            assert_ne!(number, failing, "on purpose");
        };
        assert!(catch_unwind(AssertUnwindSafe(|| team.for_each(2, |number| meet(number, 1)))).is_err());
        team.for_each(2, |number| meet(number, 2));
    }
}
