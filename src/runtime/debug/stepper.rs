//! Runs the launches of one replay one at a time, so that each result can be inspected.

use parking_lot::MutexGuard;

use crate::backend::{Span, latch};
use crate::base::{Result, zeroed_bytes};
use crate::compile::Region;
use crate::runtime::Engine;
use crate::runtime::replay::{Frame, LaunchQueue, Ring};

/// Holds the lock of the empty queue, so nothing else runs. Dropping it restores the variables and clears the latch.
pub(crate) struct Stepper<'a> {
    engine: &'a Engine,
    queue: MutexGuard<'a, LaunchQueue>,
    ring: &'a Ring,
    frame: &'a Frame,
    /// What each variable held at the start.
    initial_values: Vec<Vec<u8>>,
}

impl<'a> Stepper<'a> {
    pub(in crate::runtime) fn new(
        engine: &'a Engine,
        queue: MutexGuard<'a, LaunchQueue>,
        ring: &'a Ring,
        frame: &'a Frame,
    ) -> Result<Self> {
        let mut stepper = Self { engine, queue, ring, frame, initial_values: Vec::new() };
        // SAFETY: we hold the queue, and the empty launch that follows is waited for.
        let refreshed = unsafe { stepper.queue.variables.rounded_copies.recast_stale(ring) };
        stepper.queue.or_device_lost(refreshed)?;
        stepper.run(&[])?;
        stepper.initial_values =
            frame.bindings.variables.iter().map(|span| stepper.read_span(span)).collect::<Result<_>>()?;
        Ok(stepper)
    }

    pub fn initial_value(&self, variable: usize) -> &[u8] {
        &self.initial_values[variable]
    }

    /// Runs one launch of the plan, and waits for it.
    pub fn launch(&mut self, number: usize) -> Result<()> {
        self.run(&[number])
    }

    fn run(&mut self, launches: &[usize]) -> Result<()> {
        let executable = self.ring.program.clone().bind(self.frame.bindings.clone(), Some(launches))?;
        // SAFETY: we hold the queue, and touch nothing until the launch has finished.
        let finished = unsafe { executable.launch(false, &[]) }.and_then(|()| executable.wait());
        self.queue.or_device_lost(finished)
    }

    pub fn read(&mut self, region: &Region) -> Result<Vec<u8>> {
        self.read_span(&self.frame.bindings.span(region))
    }

    /// Fills the workspace with NaNs, so that a replay which reads too early cannot find the right bytes there.
    pub fn spoil_workspace(&mut self) -> Result<()> {
        let workspace = self.frame.bindings.workspace.slice(0, self.ring.plan.workspace_bytes);
        let nan_bytes = vec![0xff; 1 << 20];
        (0..workspace.len()).step_by(nan_bytes.len()).try_for_each(|start| {
            let len = nan_bytes.len().min(workspace.len() - start);
            // SAFETY: no launch is running, and both sides have this length.
            let written = unsafe { self.engine.backend().write(&workspace.slice(start, len), &nan_bytes[..len]) };
            self.queue.or_device_lost(written)
        })
    }

    /// Whether a check has failed.
    pub fn has_failed(&mut self) -> Result<bool> {
        Ok(latch::decode(&self.read_span(&self.frame.bindings.latch)?).is_some())
    }

    fn read_span(&mut self, span: &Span) -> Result<Vec<u8>> {
        let mut bytes = zeroed_bytes(span.len())?;
        // SAFETY: no launch is running.
        let copied = unsafe { self.engine.backend().read(span, &mut bytes) };
        self.queue.or_device_lost(copied).map(|()| bytes)
    }
}

impl Drop for Stepper<'_> {
    fn drop(&mut self) {
        let bindings = &self.frame.bindings;
        let cleared = vec![0; latch::BYTES];
        for (span, bytes) in bindings.variables.iter().zip(&self.initial_values).chain([(&bindings.latch, &cleared)]) {
            // SAFETY: no launch is running, and the bytes were read from this span.
            let written = unsafe { self.engine.backend().write(span, bytes) };
            // A failure marks the device as lost, which the next call reports.
            _ = self.queue.or_device_lost(written);
        }
    }
}
