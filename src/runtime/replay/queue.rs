//! An engine's one queue: the launches in flight, and the failures that nobody has been told of.
//!
//! A failed check sets the latch, and while it is set no launch commits. When the host retires the
//! failed launch, it retires everything behind it as discarded, and queues nothing more. The error is
//! kept until some call has returned it; only then is the latch cleared.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use super::ring::{Frame, Ring, Targets};
use crate::backend::{Backend, Span, StreamId, latch, signals};
use crate::base::{Error, Result};
use crate::runtime::debug::Suspect;
use crate::runtime::interop::Guest;
use crate::runtime::memory::Buffer;
use crate::runtime::ranks::Group;
use crate::runtime::variables::Variables;

/// The bytes of each output of a launch, or why there are none. It is set when the launch is retired.
pub(in crate::runtime) type Outcome = OnceLock<Result<Vec<Vec<u8>>>>;

/// The users' tensors that a launch keeps alive.
#[derive(Default)]
pub(in crate::runtime) struct Tensors {
    pub _sources: Vec<Span>,
    pub targets: Targets,
}

struct InFlight {
    number: u64,
    /// Dropped before the tensors. If it is the last owner, that waits for the launch.
    ring: Arc<Ring>,
    frame: usize,
    outcome: Arc<Outcome>,
    tensors: Tensors,
}

/// After an error in a stream, nobody knows what took effect. It returns what every later call will.
pub(in crate::runtime) fn lose(lost: &OnceLock<Error>, error: Error) -> Error {
    lost.get_or_init(|| Error::DeviceLost { reason: error.into_reason() }).clone()
}

struct Failure {
    error: Error,
    launch: u64,
}

impl Failure {
    /// The error of a launch that was lost to this failure.
    fn loss_of(&self, launch: u64) -> Error {
        Error::Discarded { launch, failed: self.launch, cause: Box::new(self.error.clone()) }
    }
}

pub(in crate::runtime) struct Queue {
    backend: Arc<dyn Backend>,
    latch: Span,
    in_flight: VecDeque<InFlight>,
    /// The number of the last launch. They count from 1.
    launched: u64,
    failure: Option<Failure>,
    /// For each live step, a loss that it has yet to report.
    losses: HashMap<u64, Option<Error>>,
    /// Shared with the engine, so that it can be read without the queue.
    lost: Arc<OnceLock<Error>>,
    pub variables: Variables,
    pub guests: Vec<Guest>,
    /// The last launch that failed `require_finite`, until a variable changes.
    pub suspect: Option<Arc<Suspect>>,
    group: Option<Arc<Group>>,
}

impl Queue {
    pub fn new(
        backend: Arc<dyn Backend>,
        latch: Span,
        variables: Variables,
        lost: Arc<OnceLock<Error>>,
        group: Option<Arc<Group>>,
    ) -> Self {
        Self {
            backend,
            latch,
            in_flight: VecDeque::new(),
            launched: 0,
            failure: None,
            losses: HashMap::new(),
            lost,
            suspect: None,
            variables,
            guests: Vec::new(),
            group,
        }
    }

    pub fn add_step(&mut self, step: u64) {
        self.losses.insert(step, None);
    }

    pub fn remove_step(&mut self, step: u64) {
        self.losses.remove(&step);
        self.variables.copies.forget(step);
    }

    /// The number of the last launch.
    pub fn launched(&self) -> u64 {
        self.launched
    }

    pub fn or_lose<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| lose(&self.lost, error))
    }

    /// Queues a frame's launch, and returns its number.
    ///
    /// # Safety
    /// The caller has filled the frame, and will not touch it until that launch is retired.
    pub unsafe fn launch(
        &mut self,
        ring: &Arc<Ring>,
        frame: usize,
        after_feeds: bool,
        tensors: Tensors,
        outcome: Arc<Outcome>,
    ) -> Result<u64> {
        signals::note_launch(&ring.label, self.launched + 1);
        self.guests.iter().for_each(|guest| guest.outdate(&mut self.variables.copies));
        let copies = &mut self.variables.copies;
        let Frame { executable, bindings } = &ring.frames[frame];
        let output_copies = ring.output_copies(bindings, &tensors.targets);
        // SAFETY: `&mut self` keeps other launches out, the caller keeps off the frame, and
        // variables are touched only when the queue is empty. The targets stay with the launch.
        let mut launch =
            || unsafe { copies.refresh(ring).and_then(|()| executable.launch(after_feeds, &output_copies)) };
        let queued = if output_copies.is_empty() {
            launch()
        } else {
            let targets: Vec<_> = tensors.targets.values().map(|target| &**target).collect();
            let between = |events: Vec<_>| {
                self.backend.wait_events(StreamId::Compute, &events)?;
                launch().and_then(|()| self.backend.record_event(StreamId::Compute))
            };
            Buffer::order(StreamId::Compute, &[], &targets, between).map(drop)
        };
        self.or_lose(queued)?;
        self.variables.copies.note_updates(ring);
        self.launched += 1;
        if let Some(group) = self.group.clone().filter(|_| ring.has_collectives) {
            let end = self.or_lose(self.backend.record_event(StreamId::Compute))?;
            group.watch(self.launched, end, &bindings.host);
        }
        self.suspect.take_if(|_| ring.plan.trace.commits());
        self.in_flight.push_back(InFlight { number: self.launched, ring: ring.clone(), frame, outcome, tensors });
        Ok(self.launched)
    }

    /// The ring and frame of a launch that is not retired yet.
    pub fn find(&self, number: u64) -> Option<(Arc<Ring>, usize)> {
        let launch = self.in_flight.get(number.checked_sub(self.in_flight.front()?.number)? as usize)?;
        Some((launch.ring.clone(), launch.frame))
    }

    /// Retires the launches up to `number`, waiting for them if need be.
    pub fn retire_through(&mut self, number: u64) -> Result<()> {
        while let Some(next) = self.in_flight.front().filter(|next| next.number <= number || self.failure.is_some()) {
            let finished = next.ring.frames[next.frame].executable.wait();
            self.or_lose(finished)?;
            self.retire_first();
        }
        Ok(())
    }

    /// Retires the launches that have finished. It waits only if one of them has failed.
    pub fn retire_finished(&mut self) -> Result<()> {
        while let Some(next) = self.in_flight.front().filter(|_| self.failure.is_none()) {
            let finished = next.ring.frames[next.frame].executable.is_finished();
            if !self.or_lose(finished)? {
                break;
            }
            self.retire_first();
        }
        self.retire_through(0)
    }

    /// Retires the oldest launch, which has finished.
    fn retire_first(&mut self) {
        let Some(InFlight { number, ring, frame, outcome, tensors }) = self.in_flight.pop_front() else { return };
        self.group.iter().for_each(|group| group.retire(number));
        // SAFETY: the launch has finished, and its frame is not handed out while we hold the queue.
        let result = match (&self.failure, unsafe { ring.status(frame) }) {
            (Some(failure), _) => {
                let loss = failure.loss_of(number);
                self.note(ring.step, loss.clone());
                Err(loss)
            }
            (None, Some(failed_check)) => {
                let error = match &self.group {
                    Some(group) => group.fail(&ring.plan, number, &failed_check),
                    None => ring.plan.trace.checks[failed_check.check].error(
                        number,
                        failed_check.position,
                        failed_check.witness,
                    ),
                };
                if matches!(error, Error::NotFinite { .. }) && failed_check.check < ring.plan.trace.checks.len() {
                    // SAFETY: as above.
                    let fed = unsafe { ring.fed(frame, &*self.backend) };
                    self.suspect = fed.ok().map(|fed| {
                        Arc::new(Suspect { launch: number, plan: ring.plan.clone(), check: failed_check.check, fed })
                    });
                }
                let failure = Failure { error: error.clone(), launch: number };
                self.note(ring.step, failure.loss_of(number));
                self.failure = Some(failure);
                Err(error)
            }
            (None, None) if Arc::strong_count(&outcome) == 1 => return,
            // SAFETY: as above.
            (None, None) => unsafe { ring.results(frame, &tensors.targets, &*self.backend) },
        };
        _ = outcome.set(result);
    }

    fn note(&mut self, step: u64, loss: Error) {
        if let Some(known) = self.losses.get_mut(&step) {
            known.get_or_insert(loss);
        }
    }

    /// Empties the queue, and returns a failure that has not been returned yet.
    pub fn settle(&mut self) -> Result<()> {
        self.retire_through(u64::MAX)?;
        self.report_failure()?;
        for number in (0..self.guests.len()).rev() {
            let guest = &self.guests[number];
            let is_present = self.guests[number].is_present();
            guest.outdate(&mut self.variables.copies);
            // SAFETY: whoever recorded it has promised not to use the engine while it runs.
            let failure = unsafe { guest.take_failure(&*self.backend) };
            if !is_present {
                self.guests.swap_remove(number);
            }
            self.or_lose(failure)?.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// What `step` has to report before it may launch again.
    pub fn report_to(&mut self, step: u64) -> Result<()> {
        let failure = self.report_failure();
        let loss = self.losses.get_mut(&step).and_then(Option::take);
        failure.and(loss.map_or(Ok(()), Err))
    }

    /// Notes that the `Run` of a launch by `step` is returning `error`.
    pub fn reported_by_run(&mut self, step: u64, launch: u64, error: &Error) {
        if self.failure.as_ref().is_some_and(|failure| failure.launch == launch) {
            _ = self.report_failure();
        }
        let cause = if let Error::Discarded { failed, .. } = error { *failed } else { launch };
        if let Some(known) = self.losses.get_mut(&step) {
            known.take_if(|loss| matches!(loss, Error::Discarded { failed, .. } if *failed == cause));
        }
    }

    fn report_failure(&mut self) -> Result<()> {
        let Some(Failure { error, .. }) = self.failure.take() else { return Ok(()) };
        // SAFETY: retiring a failed launch empties the queue, and nothing was queued since.
        let cleared = unsafe { self.backend.write(&self.latch, &[0; latch::BYTES]) };
        self.or_lose(cleared).and(Err(error))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(failure) = &self.failure {
            tracing::error!(error = %failure.error, "an engine was dropped before it could return this error");
        }
    }
}
