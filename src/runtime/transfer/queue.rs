//! Queues copies, and sees them through: a thread for each track waits for them in order, and holds their memory.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::backend::fork::Process;
use crate::backend::{Errands, Mark, Move, Track};
use crate::base::{Error, Result};
use crate::runtime::memory::Buffer;
use crate::runtime::replay::lose;
use crate::runtime::{Engine, Transfer};

struct Finisher {
    errands: Errands,
    /// Held while a copy is queued and handed to `errands`, so that both see one order.
    turn: Mutex<()>,
}

pub(in crate::runtime) struct Courier {
    /// Work on the streams of callers and of other engines has no track.
    finishers: Mutex<HashMap<Option<Track>, Arc<Finisher>>>,
    callbacks: Arc<Errands>,
    lost: Arc<OnceLock<Error>>,
    process: Process,
}

/// Some moves, with all that they have to wait for.
pub(in crate::runtime) struct Shipment<'a> {
    pub track: Track,
    /// The engines whose launches so far come first.
    pub after: &'a [&'a Engine],
    pub from: Option<&'a Buffer>,
    pub to: &'a Buffer,
    /// They write only `to`, and read only `from` and memory that nothing else knows.
    pub moves: Vec<Move>,
}

impl<'a> Shipment<'a> {
    /// A copy of all of one buffer to another of its size.
    pub fn whole(track: Track, after: &'a [&'a Engine], from: &'a Buffer, to: &'a Buffer) -> Self {
        assert_eq!(from.span.len(), to.span.len(), "a copy's ends have one size");
        Self {
            track,
            after,
            from: Some(from),
            to,
            moves: vec![Move::Copy { from: from.span.clone(), to: to.span.clone() }],
        }
    }
}

impl Courier {
    pub fn new(lost: Arc<OnceLock<Error>>) -> Self {
        let callbacks = Errands::new("refrain-callbacks").into();
        Self { finishers: Mutex::default(), callbacks, lost, process: Process::current() }
    }

    fn finisher(&self, track: Option<Track>) -> Arc<Finisher> {
        let new = || Finisher { errands: Errands::new("refrain-copies"), turn: Mutex::new(()) }.into();
        self.finishers.lock().entry(track).or_insert_with(new).clone()
    }

    /// Holds `kept` until a stream that is not this engine's has reached `mark`.
    pub fn hold(&self, mark: Mark, kept: impl Send + 'static) {
        self.finisher(None).errands.send(move || drop((mark.wait(), kept)));
    }

    /// Waits for the copies so far on the tracks that `is_wanted` accepts.
    pub fn finish(&self, is_wanted: impl Fn(Option<Track>) -> bool) {
        let mut finishers = self.finishers.lock().clone();
        finishers.retain(|&track, _| is_wanted(track));
        finishers.values().for_each(|finisher| finisher.errands.finish());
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
        Shipment { track, after, from, to, moves }: Shipment<'_>,
        then: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Transfer<T>> {
        self.ensure_alive()?;
        let courier = &self.0.courier;
        let finisher = courier.finisher(Some(track));
        let lost = courier.lost.clone();
        let (transfer, promise) = Transfer::new(courier.callbacks.clone());
        Buffer::order(track, from.as_slice(), &[to], |mut marks| {
            for engine in after {
                marks.push(engine.backend().mark(Track::Compute, &[])?);
            }
            let _turn = finisher.turn.lock();
            // SAFETY: the errand keeps the memory until the mark has passed, and `order` keeps all other work off it.
            let mark = unsafe { self.backend().enqueue(track, &marks, &moves)? };
            let end = mark.clone();
            finisher.errands.send(move || {
                let arrived = end.wait().map_err(|error| lose(&lost, error));
                drop(moves);
                promise.keep(arrived.and_then(|()| then()));
            });
            Ok(mark)
        })?;
        Ok(transfer)
    }
}
