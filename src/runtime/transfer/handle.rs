//! `Transfer`: the handle of a copy that is under way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::{Condvar, Mutex};

use crate::backend::SerialExecutor;
use crate::backend::fork::Process;
use crate::base::{Error, Result};

type DoneCallback<T> = Box<dyn FnOnce(Result<T>) + Send>;

enum TransferState<T> {
    Running(Option<Waker>),
    HasCallback(DoneCallback<T>),
    /// Empty once the outcome has been taken.
    Done(Option<Result<T>>),
}

/// The state that a [`Transfer`] shares with the thread that completes it.
pub(super) struct Promise<T> {
    state: Mutex<TransferState<T>>,
    changed: Condvar,
    /// Callbacks run on their own thread, so that a callback which waits for another copy does not block that copy's
    /// completion.
    callbacks: Arc<SerialExecutor>,
}

/// A copy that is under way. [Wait](Self::wait) for it, `.await` it, or give it a [callback](Self::on_done).
///
/// It may also be dropped: the copy goes on, and keeps both of its ends alive. Later uses of either end wait for it by
/// themselves. The copies of one stream finish in the order in which they were started, even empty ones. One fails only
/// if its device does, and then the engine is lost.
pub struct Transfer<T = ()> {
    promise: Arc<Promise<T>>,
    process: Process,
}

impl<T: Send + 'static> Promise<T> {
    pub fn fulfill(&self, outcome: Result<T>) {
        let mut state = self.state.lock();
        match std::mem::replace(&mut *state, TransferState::Done(None)) {
            TransferState::HasCallback(callback) => {
                drop(state);
                self.callbacks.submit(move || callback(outcome));
            }
            TransferState::Running(waker) => {
                *state = TransferState::Done(Some(outcome));
                drop(state);
                self.changed.notify_all();
                waker.into_iter().for_each(Waker::wake);
            }
            TransferState::Done(_) => unreachable!("a copy ends once"),
        }
    }
}

impl<T: Send + 'static> Transfer<T> {
    pub(super) fn new(callbacks: Arc<SerialExecutor>) -> (Self, Arc<Promise<T>>) {
        let promise =
            Arc::new(Promise { state: TransferState::Running(None).into(), changed: Condvar::new(), callbacks });
        (Self { promise: promise.clone(), process: Process::current() }, promise)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        !self.process.is_current() || matches!(*self.promise.state.lock(), TransferState::Done(_))
    }

    /// Waits for the copy.
    pub fn wait(self) -> Result<T> {
        self.process.ensure_current()?;
        let mut state = self.promise.state.lock();
        self.promise.changed.wait_while(&mut state, |state| !matches!(state, TransferState::Done(_)));
        state.take()
    }

    /// Calls `callback` exactly once, with the outcome, on a thread of the engine's. Callbacks take turns on it.
    pub fn on_done(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        if let Err(error) = self.process.ensure_current() {
            return callback(Err(error));
        }
        let mut state = self.promise.state.lock();
        if matches!(*state, TransferState::Done(_)) {
            let outcome = state.take();
            drop(state);
            self.promise.callbacks.submit(move || callback(outcome));
        } else {
            *state = TransferState::HasCallback(Box::new(callback));
        }
    }
}

impl<T> TransferState<T> {
    fn take(&mut self) -> Result<T> {
        let outcome = if let Self::Done(outcome) = self { outcome.take() } else { None };
        outcome.unwrap_or_else(|| Err(Error::argument("a transfer", "it has been awaited already")))
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        self.process.ensure_current()?;
        match &mut *self.promise.state.lock() {
            TransferState::Running(waker) => {
                *waker = Some(context.waker().clone());
                Poll::Pending
            }
            state => Poll::Ready(state.take()),
        }
    }
}

impl<T: Send + 'static> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transfer({})", if self.is_done() { "done" } else { "running" })
    }
}
