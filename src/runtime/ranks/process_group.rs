//! An engine's communicator, and the thread that ends it when a launch fails or another rank does not answer.
//!
//! An aborted collective returns with any bytes. So the host first sets a byte that the launch reads after its last collective
//! and before its commit. A launch that finds it clear has had all its answers, and one that finds it set commits nothing.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::fork::Process;
use crate::backend::{EventRef, Span, Transport, latch};
use crate::base::{Error, Result};
use crate::compile::{Dissent, Plan, STATUS_BYTES};

const TICK: Duration = Duration::from_millis(5);
/// How long a failed launch's verdict gets to reach the other ranks. Without it they would wait for their timeout.
const GRACE: Duration = Duration::from_secs(1);

/// A launch with collectives that has not been seen to end.
struct Pending {
    number: u64,
    end: EventRef,
    status: Span,
}

struct Waits {
    timeout: Duration,
    launches: VecDeque<Pending>,
    /// When the first of those became the first.
    since: Instant,
    is_closing: bool,
}

struct Watched {
    link: Transport,
    abort_flag: Span,
    cause: OnceLock<Error>,
    waits: Mutex<Waits>,
}

pub(in crate::runtime) struct Group {
    watched: Arc<Watched>,
    watcher: Option<JoinHandle<()>>,
    process: Process,
}

impl Watched {
    fn abandon(&self, grace: Duration) {
        // SAFETY: the byte is pinned, and the host touches it only atomically.
        unsafe { AtomicU8::from_ptr(self.abort_flag.address() as *mut u8) }.store(1, Ordering::SeqCst);
        self.link.abort(grace);
    }

    fn end(&self, cause: Error, grace: Duration) {
        _ = self.cause.set(cause);
        self.abandon(grace);
    }

    /// Returns whether there is more to watch.
    fn look(&self) -> bool {
        let mut waits = self.waits.lock();
        // The device being lost is no reason to wait on.
        while let Some(launch) = waits.launches.pop_front_if(|launch| launch.end.is_complete().unwrap_or(true)) {
            waits.since = Instant::now();
            // SAFETY: the launch has ended, and `retire` takes it from the list before its frame is used again.
            if latch::decode(unsafe { launch.status.bytes() }).is_some() {
                // Launches behind it would wait for ranks that have stopped, and the host may be waiting for those. It
                // gives the cause when it retires this one.
                self.abandon(GRACE);
            }
        }
        if !waits.launches.is_empty() && waits.since.elapsed() > waits.timeout {
            self.end(Error::CollectiveTimeout { timeout: waits.timeout }, Duration::ZERO);
        }
        !(waits.is_closing && waits.launches.is_empty())
    }
}

impl Group {
    /// `abort_flag` is one pinned byte of zero.
    pub fn new(link: Transport, abort_flag: Span, timeout: Duration) -> Result<Self> {
        let waits = Waits { timeout, launches: VecDeque::new(), since: Instant::now(), is_closing: false };
        let watched = Arc::new(Watched { link, abort_flag, cause: OnceLock::new(), waits: waits.into() });
        let own = watched.clone();
        let watch = move || {
            while own.look() {
                std::thread::park_timeout(TICK);
            }
        };
        let watcher = std::thread::Builder::new().name("refrain-ranks".to_owned()).spawn(watch);
        let watcher = watcher.map_err(Error::no_thread)?;
        Ok(Self { watched, watcher: Some(watcher), process: Process::current() })
    }

    pub fn link(&self) -> &Transport {
        &self.watched.link
    }

    pub fn abort_flag(&self) -> &Span {
        &self.watched.abort_flag
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.watched.waits.lock().timeout = timeout;
    }

    pub fn ensure_open(&self) -> Result<()> {
        self.watched.cause.get().map_or(Ok(()), |cause| Err(Error::CommunicatorEnded { cause: cause.clone().into() }))
    }

    /// Ends the communicator over a launch that has failed, and returns that launch's error.
    pub fn fail(&self, plan: &Plan, launch: u64, failed_check: &latch::FailedCheck) -> Error {
        let error = match (plan.trace.checks.get(failed_check.check), Dissent::ALL.get(failed_check.position)) {
            (Some(check), _) => check.error(launch, failed_check.position, failed_check.witness),
            (None, Some(Dissent::OutOfStep)) => Error::RankMismatch {
                reason: format!("launch {launch} changed nothing, since another rank replayed another step"),
            },
            (None, Some(Dissent::Abandoned)) => {
                self.watched.cause.get().cloned().unwrap_or(Error::RankFailed { launch })
            }
            (None, _) => Error::RankFailed { launch },
        };
        self.watched.end(error.clone(), GRACE);
        error
    }

    /// Puts a launch that has just been queued under the timeout.
    pub fn watch(&self, number: u64, end: EventRef, frame: &Span) {
        let mut waits = self.watched.waits.lock();
        if waits.launches.is_empty() {
            waits.since = Instant::now();
        }
        waits.launches.push_back(Pending { number, end, status: frame.slice(0, STATUS_BYTES) });
    }

    /// Notes that the host has seen a launch end.
    pub fn retire(&self, number: u64) {
        let mut waits = self.watched.waits.lock();
        if waits.launches.pop_front_if(|launch| launch.number <= number).is_some() {
            waits.since = Instant::now();
        }
    }
}

impl Drop for Group {
    /// Waits for the launches, since nothing could end them afterwards.
    fn drop(&mut self) {
        match self.watcher.take() {
            Some(watcher) if self.process.is_current() => {
                self.watched.waits.lock().is_closing = true;
                watcher.thread().unpark();
                _ = watcher.join();
            }
            forked => std::mem::forget(forked),
        }
    }
}
