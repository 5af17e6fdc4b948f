//! A thread that runs closures in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{OnceLock, mpsc};
use std::thread::ThreadId;

use super::fork::Process;

type Errand = Box<dyn FnOnce() + Send>;

struct Runner {
    errands: mpsc::Sender<Errand>,
    thread: ThreadId,
    process: Process,
}

/// The thread starts with the first errand, and ends once this is dropped and all have run.
pub(crate) struct Errands {
    name: &'static str,
    runner: OnceLock<Option<Runner>>,
}

impl Errands {
    pub const fn new(name: &'static str) -> Self {
        Self { name, runner: OnceLock::new() }
    }

    /// Runs `errand` after the earlier ones, even if one of them panics. If no thread can start, it runs here.
    pub fn send(&self, errand: impl FnOnce() + Send + 'static) {
        let start = || {
            let (errands, queue) = mpsc::channel::<Errand>();
            let work = move || queue.into_iter().for_each(|errand| _ = catch_unwind(AssertUnwindSafe(errand)));
            let thread = std::thread::Builder::new().name(self.name.to_owned()).spawn(work).ok()?.thread().id();
            Some(Runner { errands, thread, process: Process::current() })
        };
        match self.runner.get_or_init(start) {
            Some(runner) => _ = runner.errands.send(Box::new(errand)),
            None => errand(),
        }
    }

    /// Waits for the errands so far, unless it is called by one of them, or in a forked child, which has no such thread.
    pub fn finish(&self) {
        let is_elsewhere =
            |runner: &Runner| runner.process.is_current() && runner.thread != std::thread::current().id();
        if self.runner.get().and_then(Option::as_ref).is_some_and(is_elsewhere) {
            let (sender, reached) = mpsc::channel();
            self.send(move || _ = sender.send(()));
            _ = reached.recv();
        }
    }
}
