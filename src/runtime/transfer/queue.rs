//! Starts asynchronous copies. For each stream, a thread waits for its copies in order, keeps their memory alive until
//! then, and completes their `Transfer`s.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::backend::fork::Process;
use crate::backend::{CopyOp, EventRef, SerialExecutor, StreamId};
use crate::base::{Error, Result};
use crate::runtime::memory::TrackedBuffer;
use crate::runtime::replay::mark_device_lost;
use crate::runtime::{Engine, Transfer};

struct CompletionThread {
    executor: SerialExecutor,
    /// Held while a copy is queued on the stream and on `executor`, so that both get the copies in the same order.
    order_lock: Mutex<()>,
}

pub(in crate::runtime) struct TransferQueue {
    /// The key `None` is for work on the streams of callers and of other engines.
    completion_threads: Mutex<HashMap<Option<StreamId>, Arc<CompletionThread>>>,
    callbacks: Arc<SerialExecutor>,
    lost: Arc<OnceLock<Error>>,
    process: Process,
}

/// The copies of one transfer, and what they have to wait for.
pub(in crate::runtime) struct TransferRequest<'a> {
    pub stream_id: StreamId,
    /// The copies wait for every launch that these engines have queued so far.
    pub after: &'a [&'a Engine],
    pub from: Option<&'a TrackedBuffer>,
    pub to: &'a TrackedBuffer,
    /// The ops write only `to`. They read only `from`, and memory that nothing else refers to.
    pub ops: Vec<CopyOp>,
}

impl<'a> TransferRequest<'a> {
    /// A copy of all of one buffer to another of its size.
    pub fn whole(stream_id: StreamId, after: &'a [&'a Engine], from: &'a TrackedBuffer, to: &'a TrackedBuffer) -> Self {
        assert_eq!(from.span.len(), to.span.len(), "a copy's ends have one size");
        Self {
            stream_id,
            after,
            from: Some(from),
            to,
            ops: vec![CopyOp::Memcpy { from: from.span.clone(), to: to.span.clone() }],
        }
    }
}

impl TransferQueue {
    pub fn new(lost: Arc<OnceLock<Error>>) -> Self {
        let callbacks = SerialExecutor::new("refrain-callbacks").into();
        Self { completion_threads: Mutex::default(), callbacks, lost, process: Process::current() }
    }

    fn completion_thread(&self, stream_id: Option<StreamId>) -> Arc<CompletionThread> {
        let new =
            || CompletionThread { executor: SerialExecutor::new("refrain-copies"), order_lock: Mutex::new(()) }.into();
        self.completion_threads.lock().entry(stream_id).or_insert_with(new).clone()
    }

    /// Keeps `resources` alive until `event` is complete. It is for events of streams that are not this engine's.
    pub fn keep_alive_until(&self, event: EventRef, resources: impl Send + 'static) {
        self.completion_thread(None).executor.submit(move || drop((event.wait(), resources)));
    }

    /// Waits for the copies so far on the streams that `is_wanted` accepts.
    pub fn wait_for(&self, is_wanted: impl Fn(Option<StreamId>) -> bool) {
        let mut completion_threads = self.completion_threads.lock().clone();
        completion_threads.retain(|&stream_id, _| is_wanted(stream_id));
        completion_threads.values().for_each(|completion| completion.executor.wait_until_idle());
    }
}

impl Drop for TransferQueue {
    /// Waits for all copies, or our threads could still be in the driver when the process exits.
    fn drop(&mut self) {
        if self.process.is_current() {
            self.wait_for(|_| true);
        }
    }
}

impl Engine {
    pub(in crate::runtime) fn start_transfer(&self, request: TransferRequest<'_>) -> Result<Transfer> {
        self.start_transfer_then(request, || Ok(()))
    }

    /// Queues the copies. Once they are done, a background thread calls `then` for the transfer's value.
    pub(in crate::runtime) fn start_transfer_then<T: Send + 'static>(
        &self,
        TransferRequest { stream_id, after, from, to, ops }: TransferRequest<'_>,
        then: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Transfer<T>> {
        self.ensure_alive()?;
        let transfers = &self.0.transfers;
        let completion = transfers.completion_thread(Some(stream_id));
        let lost = transfers.lost.clone();
        let (transfer, promise) = Transfer::new(transfers.callbacks.clone());
        TrackedBuffer::enqueue_ordered(stream_id, from.as_slice(), &[to], |mut events| {
            for engine in after {
                events.push(engine.backend().record_event(StreamId::Compute)?);
            }
            let _order_lock = completion.order_lock.lock();
            // SAFETY: the job below keeps the memory alive until the event is complete, and `enqueue_ordered` makes all
            // other work on the buffers wait.
            let event = unsafe { self.backend().enqueue(stream_id, &events, &ops)? };
            let done = event.clone();
            completion.executor.submit(move || {
                let copied = done.wait().map_err(|error| mark_device_lost(&lost, error));
                drop(ops);
                promise.fulfill(copied.and_then(|()| then()));
            });
            Ok(event)
        })?;
        Ok(transfer)
    }
}
