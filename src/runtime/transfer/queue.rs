//! Queues copies, and sees them through: a thread for each track waits for them in order, and holds their memory.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::backend::fork::Process;
use crate::backend::{CopyOp, EventRef, SerialExecutor, StreamId};
use crate::base::{Error, Result};
use crate::runtime::memory::Buffer;
use crate::runtime::replay::lose;
use crate::runtime::{Engine, Transfer};

struct Finisher {
    errands: SerialExecutor,
    /// Held while a copy is queued and handed to `errands`, so that both see one order.
    turn: Mutex<()>,
}

pub(in crate::runtime) struct Courier {
    /// Work on the streams of callers and of other engines has no track.
    finishers: Mutex<HashMap<Option<StreamId>, Arc<Finisher>>>,
    callbacks: Arc<SerialExecutor>,
    lost: Arc<OnceLock<Error>>,
    process: Process,
}

/// Some moves, with all that they have to wait for.
pub(in crate::runtime) struct Shipment<'a> {
    pub track: StreamId,
    /// The engines whose launches so far come first.
    pub after: &'a [&'a Engine],
    pub from: Option<&'a Buffer>,
    pub to: &'a Buffer,
    /// They write only `to`, and read only `from` and memory that nothing else knows.
    pub ops: Vec<CopyOp>,
}

impl<'a> Shipment<'a> {
    /// A copy of all of one buffer to another of its size.
    pub fn whole(track: StreamId, after: &'a [&'a Engine], from: &'a Buffer, to: &'a Buffer) -> Self {
        assert_eq!(from.span.len(), to.span.len(), "a copy's ends have one size");
        Self {
            track,
            after,
            from: Some(from),
            to,
            ops: vec![CopyOp::Memcpy { from: from.span.clone(), to: to.span.clone() }],
        }
    }
}

impl Courier {
    pub fn new(lost: Arc<OnceLock<Error>>) -> Self {
        let callbacks = SerialExecutor::new("refrain-callbacks").into();
        Self { finishers: Mutex::default(), callbacks, lost, process: Process::current() }
    }

    fn finisher(&self, track: Option<StreamId>) -> Arc<Finisher> {
        let new = || Finisher { errands: SerialExecutor::new("refrain-copies"), turn: Mutex::new(()) }.into();
        self.finishers.lock().entry(track).or_insert_with(new).clone()
    }

    /// Holds `kept` until a stream that is not this engine's has reached `mark`.
    pub fn hold(&self, mark: EventRef, kept: impl Send + 'static) {
        self.finisher(None).errands.submit(move || drop((mark.wait(), kept)));
    }

    /// Waits for the copies so far on the tracks that `is_wanted` accepts.
    pub fn finish(&self, is_wanted: impl Fn(Option<StreamId>) -> bool) {
        let mut finishers = self.finishers.lock().clone();
        finishers.retain(|&track, _| is_wanted(track));
        finishers.values().for_each(|finisher| finisher.errands.wait_until_idle());
    }
}

impl Drop for Courier {
    /// Otherwise our threads could still be in the driver when the process ends.
    fn drop(&mut self) {
        if self.process.is_current() {
            self.finish(|_| true);
        }
    }
}

impl Engine {
    pub(in crate::runtime) fn ship(&self, shipment: Shipment<'_>) -> Result<Transfer> {
        self.ship_then(shipment, || Ok(()))
    }

    /// Queues a shipment. Once it has arrived, another thread calls `then` for the transfer's value.
    pub(in crate::runtime) fn ship_then<T: Send + 'static>(
        &self,
        Shipment { track, after, from, to, ops }: Shipment<'_>,
        then: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Transfer<T>> {
        self.ensure_alive()?;
        let courier = &self.0.courier;
        let finisher = courier.finisher(Some(track));
        let lost = courier.lost.clone();
        let (transfer, promise) = Transfer::new(courier.callbacks.clone());
        Buffer::order(track, from.as_slice(), &[to], |mut events| {
            for engine in after {
                events.push(engine.backend().record_event(StreamId::Compute)?);
            }
            let _turn = finisher.turn.lock();
            // SAFETY: the errand keeps the memory until the mark has passed, and `order` keeps all other work off it.
            let mark = unsafe { self.backend().enqueue(track, &events, &ops)? };
            let end = mark.clone();
            finisher.errands.submit(move || {
                let arrived = end.wait().map_err(|error| lose(&lost, error));
                drop(ops);
                promise.keep(arrived.and_then(|()| then()));
            });
            Ok(mark)
        })?;
        Ok(transfer)
    }
}
