//! An engine's communicator, and the watchdog thread that aborts it when a launch fails or another rank does not
//! answer.
//!
//! An aborted collective returns garbage. So the host first sets an abort flag, which the launch reads after its last
//! collective and before its commit. If the flag is clear, all of the launch's collectives have completed. If it is
//! set, the launch commits nothing.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::fork::Process;
use crate::backend::{Abort, EventRef, Span, Transport, cuda, latch};
use crate::base::{Error, Result};
use crate::compile::{AbortReason, Plan, STATUS_BYTES};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A launch with collectives that has not been seen to finish.
struct PendingLaunch {
    number: u64,
    end_event: EventRef,
    /// The launch's copy of the latch.
    status: Span,
}

struct WatchList {
    timeout: Duration,
    launches: VecDeque<PendingLaunch>,
    /// When the oldest pending launch became the oldest. The timeout counts from here.
    waiting_since: Instant,
    is_closing: bool,
}

struct GroupState {
    transport: Transport,
    abort_flag: Span,
    abort_cause: OnceLock<Error>,
    watch_list: Mutex<WatchList>,
}

pub(in crate::runtime) struct ProcessGroup {
    state: Arc<GroupState>,
    watchdog: Option<JoinHandle<()>>,
    process: Process,
}

impl GroupState {
    fn abort(&self, when: Abort) {
        // SAFETY: the byte is pinned, and the host touches it only atomically.
        unsafe { AtomicU8::from_ptr(self.abort_flag.address() as *mut u8) }.store(1, Ordering::SeqCst);
        self.transport.abort(when);
    }

    fn abort_with(&self, cause: Error, when: Abort) {
        _ = self.abort_cause.set(cause);
        self.abort(when);
    }

    /// One round of the watchdog. It returns whether to go on.
    fn poll(&self) -> bool {
        let mut watch_list = self.watch_list.lock();
        // On a lost device, a launch counts as finished.
        while let Some(launch) =
            watch_list.launches.pop_front_if(|launch| launch.end_event.is_complete().unwrap_or(true))
        {
            watch_list.waiting_since = Instant::now();
            // SAFETY: the launch has ended, and `retire` takes it from the list before its frame is used again.
            if latch::decode(unsafe { launch.status.bytes() }).is_some() {
                // Later launches would wait for ranks that have stopped, and the host may be waiting for those
                // launches. The host records the cause when it retires the failed one.
                self.abort(Abort::Together);
            }
        }
        if !watch_list.launches.is_empty()
            && let Some(failure) = self.transport.failure()
        {
            self.abort_with(failure, Abort::AtOnce);
        }
        if !watch_list.launches.is_empty() && watch_list.waiting_since.elapsed() > watch_list.timeout {
            self.abort_with(Error::timed_out(watch_list.timeout), Abort::AtOnce);
        }
        !(watch_list.is_closing && watch_list.launches.is_empty())
    }
}

impl ProcessGroup {
    /// `abort_flag` is one pinned byte of zero.
    pub fn new(transport: Transport, abort_flag: Span, timeout: Duration) -> Result<Self> {
        let watch_list =
            WatchList { timeout, launches: VecDeque::new(), waiting_since: Instant::now(), is_closing: false };
        let state =
            Arc::new(GroupState { transport, abort_flag, abort_cause: OnceLock::new(), watch_list: watch_list.into() });
        let shared_state = state.clone();
        let watch = move || {
            cuda::overtake_stuck_calls();
            while shared_state.poll() {
                std::thread::park_timeout(POLL_INTERVAL);
            }
        };
        let watchdog = std::thread::Builder::new().name("refrain-ranks".to_owned()).spawn(watch);
        let watchdog = watchdog.map_err(Error::no_thread)?;
        Ok(Self { state, watchdog: Some(watchdog), process: Process::current() })
    }

    pub fn transport(&self) -> &Transport {
        &self.state.transport
    }

    pub fn abort_flag(&self) -> &Span {
        &self.state.abort_flag
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.state.watch_list.lock().timeout = timeout;
        if let Transport::Nccl(communicator) = &self.state.transport {
            communicator.set_timeout(timeout);
        }
    }

    /// Aborts the communicator because a build has waited for another rank in vain.
    pub fn time_out(&self, cause: &Error) {
        self.state.abort_with(cause.clone(), Abort::AtOnce);
    }

    pub fn ensure_not_aborted(&self) -> Result<()> {
        self.state
            .abort_cause
            .get()
            .map_or(Ok(()), |cause| Err(Error::CommunicatorEnded { cause: cause.clone().into() }))
    }

    /// Aborts the communicator because a launch has failed, and returns that launch's error.
    pub fn fail(&self, plan: &Plan, launch: u64, failed_check: &latch::FailedCheck) -> Error {
        let error = match (plan.trace.checks.get(failed_check.check), AbortReason::ALL.get(failed_check.position)) {
            (Some(check), _) => check.error(launch, failed_check.position, failed_check.witness),
            (None, Some(AbortReason::OutOfStep)) => Error::RankMismatch {
                reason: format!("launch {launch} changed nothing, since another rank replayed another step"),
            },
            (None, Some(AbortReason::HostAborted)) => {
                self.state.abort_cause.get().cloned().unwrap_or(Error::RankFailed { launch })
            }
            (None, _) => Error::RankFailed { launch },
        };
        self.state.abort_with(error.clone(), Abort::Together);
        error
    }

    /// Puts a launch that has just been queued under the timeout.
    pub fn watch(&self, number: u64, end_event: EventRef, frame: &Span) {
        let mut watch_list = self.state.watch_list.lock();
        if watch_list.launches.is_empty() {
            watch_list.waiting_since = Instant::now();
        }
        watch_list.launches.push_back(PendingLaunch { number, end_event, status: frame.slice(0, STATUS_BYTES) });
    }

    /// Notes that the host has seen a launch end.
    pub fn retire(&self, number: u64) {
        let mut watch_list = self.state.watch_list.lock();
        if watch_list.launches.pop_front_if(|launch| launch.number <= number).is_some() {
            watch_list.waiting_since = Instant::now();
        }
    }
}

impl Drop for ProcessGroup {
    /// Waits for the pending launches, since nothing could abort them once the watchdog is gone.
    fn drop(&mut self) {
        match self.watchdog.take() {
            Some(watchdog) if self.process.is_current() => {
                self.state.watch_list.lock().is_closing = true;
                watchdog.thread().unpark();
                _ = watchdog.join();
            }
            forked => std::mem::forget(forked),
        }
    }
}
