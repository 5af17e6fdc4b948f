//! The thread that runs an engine's launches in order, or the copies of one of its streams.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use parking_lot::{Condvar, Mutex};

use super::scratch::ThreadBuffers;
use super::team::Team;
use crate::backend::fork::Process;
use crate::base::{Error, Result, panic_text, zeroed_bytes};

/// A job that fails or panics stops the worker.
pub(super) type Job = Arc<dyn Fn() -> Result<()> + Send + Sync>;

static THREADS: OnceLock<NonZeroUsize> = OnceLock::new();

/// Sets the size of the thread pool. It must be called before the first worker starts.
pub(crate) fn set_threads(count: NonZeroUsize) {
    _ = THREADS.set(count);
}

/// How many threads may compute on the host at once.
pub(crate) fn thread_count() -> usize {
    THREADS.get().copied().or_else(|| std::thread::available_parallelism().ok()).map_or(1, usize::from)
}

#[derive(Default)]
struct Progress {
    queued: u64,
    finished: u64,
    /// The earliest ticket that a sleeping thread waits for. Waking that thread any sooner would take a core from the
    /// team.
    first_awaited: Option<u64>,
    /// Why the last finished job failed.
    failure: Option<String>,
}

impl Progress {
    fn has_finished(&self, ticket: u64) -> Result<bool> {
        match &self.failure {
            Some(reason) if ticket >= self.finished => Err(Error::DeviceLost { reason: reason.clone() }),
            _ => Ok(self.finished >= ticket),
        }
    }
}

/// Scratch memory, which a job locks while it runs.
pub(super) struct Reserved {
    len: usize,
    pub bytes: Mutex<Vec<u8>>,
}

/// The thread ends when this is dropped and the queue has run empty.
pub(super) struct Worker {
    pub team: Arc<Team>,
    jobs: mpsc::Sender<Job>,
    progress: Arc<(Mutex<Progress>, Condvar)>,
    process: Process,
    /// The largest reserved scratch memory that a program still uses. Jobs run in turn, so all programs can share it.
    reserved: Mutex<Weak<Reserved>>,
}

impl Worker {
    pub fn start() -> Result<Self> {
        let team = shared_team()?;
        let (jobs, queue) = mpsc::channel::<Job>();
        let progress = Arc::new((Mutex::new(Progress::default()), Condvar::new()));
        let shared = progress.clone();
        let buffers = ThreadBuffers::new()?;
        let work = move || {
            buffers.install();
            for job in queue {
                let outcome = catch_unwind(AssertUnwindSafe(move || job()));
                let mut progress = shared.0.lock();
                progress.finished += 1;
                progress.failure = match outcome {
                    Ok(result) => result.err().map(Error::into_reason),
                    Err(payload) => Some(format!("the CPU worker panicked: {}", panic_text(&*payload))),
                };
                if progress.failure.is_some()
                    || progress.first_awaited.is_some_and(|ticket| ticket <= progress.finished)
                {
                    progress.first_awaited = None;
                    shared.1.notify_all();
                }
                if progress.failure.is_some() {
                    return;
                }
            }
        };
        std::thread::Builder::new().name("refrain-queue".to_owned()).spawn(work).map_err(Error::no_thread)?;
        Ok(Self { team, jobs, progress, process: Process::current(), reserved: Mutex::default() })
    }

    /// At least `bytes` of scratch memory for this worker's jobs.
    pub fn reserve(&self, bytes: usize) -> Result<Arc<Reserved>> {
        let mut largest = self.reserved.lock();
        if let Some(reserved) = largest.upgrade().filter(|reserved| reserved.len >= bytes) {
            return Ok(reserved);
        }
        let reserved = Arc::new(Reserved { len: bytes, bytes: zeroed_bytes(bytes)?.into() });
        *largest = Arc::downgrade(&reserved);
        Ok(reserved)
    }

    /// Queues a job, and returns its ticket: the job's sequence number, from 1.
    pub fn submit(&self, job: Job) -> Result<u64> {
        let mut progress = self.progress.0.lock();
        progress.has_finished(u64::MAX)?;
        self.jobs.send(job).map_err(|_| Error::DeviceLost { reason: "the CPU worker has ended".to_owned() })?;
        progress.queued += 1;
        Ok(progress.queued)
    }

    pub fn has_finished(&self, ticket: u64) -> Result<bool> {
        self.progress.0.lock().has_finished(ticket)
    }

    pub fn wait(&self, ticket: u64) -> Result<()> {
        // A forked child has no worker, so nothing there is running.
        if !self.process.is_current() {
            return Ok(());
        }
        let mut progress = self.progress.0.lock();
        while !progress.has_finished(ticket)? {
            progress.first_awaited = Some(progress.first_awaited.map_or(ticket, |first| first.min(ticket)));
            self.progress.1.wait(&mut progress);
        }
        Ok(())
    }
}

/// One team for all engines, so that they do not spin against each other.
fn shared_team() -> Result<Arc<Team>> {
    static TEAM: Mutex<Option<(Process, Weak<Team>)>> = Mutex::new(None);
    let mut cached = TEAM.lock();
    if let Some(team) = cached.as_ref().filter(|(process, _)| process.is_current()).and_then(|(_, team)| team.upgrade())
    {
        return Ok(team);
    }
    let team = Arc::new(Team::start(thread_count())?);
    *cached = Some((Process::current(), Arc::downgrade(&team)));
    Ok(team)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_loses_the_device_instead_of_hanging() {
        let worker = Worker::start().unwrap();
        let ticket = worker.submit(Arc::new(|| panic!("on purpose"))).unwrap();
        assert!(matches!(worker.wait(ticket), Err(Error::DeviceLost { reason }) if reason.contains("on purpose")));
        assert!(matches!(worker.submit(Arc::new(|| Ok(()))), Err(Error::DeviceLost { .. })));
    }
}
