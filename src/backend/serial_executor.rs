//! A background thread that runs closures one at a time, in the order in which they were submitted.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{OnceLock, mpsc};
use std::thread::ThreadId;

use super::fork::Process;

type QueuedJob = Box<dyn FnOnce() + Send>;

struct ExecutorThread {
    jobs: mpsc::Sender<QueuedJob>,
    thread: ThreadId,
    process: Process,
}

/// The thread starts with the first job, and ends once the executor is dropped and all jobs have run.
pub(crate) struct SerialExecutor {
    name: &'static str,
    running: OnceLock<Option<ExecutorThread>>,
}

impl SerialExecutor {
    pub const fn new(name: &'static str) -> Self {
        Self { name, running: OnceLock::new() }
    }

    /// Runs `job` after the earlier ones, even if one of them panics. If no thread can start, it runs here.
    pub fn submit(&self, job: impl FnOnce() + Send + 'static) {
        let start = || {
            let (jobs, queue) = mpsc::channel::<QueuedJob>();
            let work = move || queue.into_iter().for_each(|job| _ = catch_unwind(AssertUnwindSafe(job)));
            let thread = std::thread::Builder::new().name(self.name.to_owned()).spawn(work).ok()?.thread().id();
            Some(ExecutorThread { jobs, thread, process: Process::current() })
        };
        match self.running.get_or_init(start) {
            Some(running) => _ = running.jobs.send(Box::new(job)),
            None => job(),
        }
    }

    /// Waits for the jobs submitted so far. It returns at once where waiting would hang: inside one of the jobs, or in
    /// a forked child, which has no such thread.
    pub fn wait_until_idle(&self) {
        let can_wait_for =
            |running: &ExecutorThread| running.process.is_current() && running.thread != std::thread::current().id();
        if self.running.get().and_then(Option::as_ref).is_some_and(can_wait_for) {
            let (sender, reached) = mpsc::channel();
            self.submit(move || _ = sender.send(()));
            _ = reached.recv();
        }
    }
}
