//! Runs the launches of one replay one at a time, so that each result can be looked at.

use parking_lot::MutexGuard;

use crate::backend::{Span, latch};
use crate::base::{Result, zeroed_bytes};
use crate::compile::Region;
use crate::runtime::Engine;
use crate::runtime::replay::{Frame, Queue, Ring};

/// It holds the empty queue, so nothing else runs. Dropping it undoes all that its launches did.
pub(crate) struct Stepper<'a> {
    engine: &'a Engine,
    queue: MutexGuard<'a, Queue>,
    ring: &'a Ring,
    frame: &'a Frame,
    /// What each variable held at the start.
    variables: Vec<Vec<u8>>,
}

impl<'a> Stepper<'a> {
    pub(in crate::runtime) fn new(
        engine: &'a Engine,
        queue: MutexGuard<'a, Queue>,
        ring: &'a Ring,
        frame: &'a Frame,
    ) -> Result<Self> {
        let mut stepper = Self { engine, queue, ring, frame, variables: Vec::new() };
        // SAFETY: we hold the queue, and the empty launch that follows is waited for.
        let refreshed = unsafe { stepper.queue.variables.copies.refresh(ring) };
        stepper.queue.or_lose(refreshed)?;
        stepper.run(&[])?;
        stepper.variables = frame.bindings.variables.iter().map(|span| stepper.fetch(span)).collect::<Result<_>>()?;
        Ok(stepper)
    }

    pub fn first_value(&self, variable: usize) -> &[u8] {
        &self.variables[variable]
    }

    /// Runs one launch of the plan, and waits for it.
    pub fn launch(&mut self, number: usize) -> Result<()> {
        self.run(&[number])
    }

    fn run(&mut self, launches: &[usize]) -> Result<()> {
        let executable = self.ring.program.clone().bind(self.frame.bindings.clone(), Some(launches))?;
        // SAFETY: we hold the queue, and touch nothing until the launch has finished.
        let finished = unsafe { executable.launch(false, &[]) }.and_then(|()| executable.wait());
        self.queue.or_lose(finished)
    }

    pub fn read(&mut self, region: &Region) -> Result<Vec<u8>> {
        self.fetch(&self.frame.bindings.span(region))
    }

    /// Fills the workspace with NaNs, so that a replay which reads too early cannot find the right bytes there.
    pub fn spoil_workspace(&mut self) -> Result<()> {
        let workspace = self.frame.bindings.workspace.slice(0, self.ring.plan.workspace_bytes);
        let ones = vec![0xff; 1 << 20];
        (0..workspace.len()).step_by(ones.len()).try_for_each(|start| {
            let len = ones.len().min(workspace.len() - start);
            // SAFETY: no launch is running, and both sides have this length.
            let written = unsafe { self.engine.backend().write(&workspace.slice(start, len), &ones[..len]) };
            self.queue.or_lose(written)
        })
    }

    /// Whether a check has failed.
    pub fn has_failed(&mut self) -> Result<bool> {
        Ok(latch::decode(&self.fetch(&self.frame.bindings.latch)?).is_some())
    }

    fn fetch(&mut self, span: &Span) -> Result<Vec<u8>> {
        let mut bytes = zeroed_bytes(span.len())?;
        // SAFETY: no launch is running.
        let copied = unsafe { self.engine.backend().read(span, &mut bytes) };
        self.queue.or_lose(copied).map(|()| bytes)
    }
}

impl Drop for Stepper<'_> {
    fn drop(&mut self) {
        let bindings = &self.frame.bindings;
        let cleared = vec![0; latch::BYTES];
        for (span, bytes) in bindings.variables.iter().zip(&self.variables).chain([(&bindings.latch, &cleared)]) {
            // SAFETY: no launch is running, and the bytes were read from this span.
            let written = unsafe { self.engine.backend().write(span, bytes) };
            // A failure loses the device, which the next call reports.
            _ = self.queue.or_lose(written);
        }
    }
}
