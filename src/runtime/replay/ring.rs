//! A step's ring of frames.
//!
//! A stable address alone is not enough, since a copy node reads it when it runs and not when it is
//! queued. So every launch in flight has a frame of its own, and each frame has its own executable.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::backend::latch::{self, FailedCheck};
use crate::backend::{Backend, Bindings, Executable, OutputCopy, Program};
use crate::base::{Result, zeroed_bytes};
use crate::compile::{Delivery, Plan};
use crate::graph::{Port, taken_flag};
use crate::runtime::memory::Buffer;

/// The tensor that each of some outputs goes to, by the output's number.
pub(in crate::runtime) type Targets = BTreeMap<usize, Arc<Buffer>>;

pub(in crate::runtime) struct Frame {
    /// Declared first, so that it is dropped first: that waits for its launch.
    pub executable: Box<dyn Executable>,
    pub bindings: Bindings,
}

/// All that a launch of a step needs. The step and its launches in flight own it together.
pub(in crate::runtime) struct Ring {
    /// Tells the steps of an engine apart.
    pub step: u64,
    pub plan: Arc<Plan>,
    pub output_numbers: Arc<HashMap<String, usize>>,
    pub frames: Vec<Frame>,
    pub program: Arc<dyn Program>,
    pub has_collectives: bool,
    /// What a signal report calls the step.
    pub label: Arc<str>,
}

/// The frames that a plan gets: enough to hide the host's work, but only two if they are large.
pub(super) fn depth(plan: &Plan) -> usize {
    if plan.frame.host_bytes.max(plan.frame.device_bytes) <= 64 << 20 { 4 } else { 2 }
}

impl Ring {
    /// What takes a launch's outputs to their tensors.
    pub fn output_copies(&self, bindings: &Bindings, targets: &Targets) -> Vec<OutputCopy> {
        let outputs = &self.plan.trace.outputs;
        let layout = &self.plan.frame;
        let output = |number: usize| bindings.io_span(layout.outputs[number], outputs[number].0.bytes());
        let each = targets.iter().map(|(&number, target)| {
            let flag = self.output_numbers.get(&taken_flag(&outputs[number].0.name));
            OutputCopy { from: output(number), to: target.span.clone(), taken: flag.copied().map(output) }
        });
        each.collect()
    }

    /// The check that failed in the frame's launch, if one did.
    ///
    /// # Safety
    /// The launch has finished, and the frame has not been handed out again.
    pub unsafe fn status(&self, frame: usize) -> Option<FailedCheck> {
        // SAFETY: by the caller's promise, nothing writes the frame.
        latch::decode(unsafe { self.frames[frame].bindings.host.bytes() })
    }

    /// The bytes of each output of the frame's launch, and none for those that went to `targets`.
    ///
    /// # Safety
    /// As for [`status`](Self::status).
    pub unsafe fn results(&self, frame: usize, targets: &Targets, backend: &dyn Backend) -> Result<Vec<Vec<u8>>> {
        let outputs = self.plan.trace.outputs.iter().map(|(port, _)| port).zip(&self.plan.frame.outputs);
        let each = outputs.enumerate().map(|(number, (port, &delivery))| match targets.contains_key(&number) {
            true => Ok(Vec::new()),
            // SAFETY: passed on from the caller.
            false => unsafe { self.frames[frame].copy(port, delivery, backend) },
        });
        each.collect()
    }

    /// What the frame's launch was given.
    ///
    /// # Safety
    /// As for [`status`](Self::status).
    pub unsafe fn fed(&self, frame: usize, backend: &dyn Backend) -> Result<Fed> {
        let trace = &self.plan.trace;
        let layout = &self.plan.frame;
        // SAFETY: passed on from the caller.
        let copy = |(port, delivery)| unsafe { self.frames[frame].copy(port, delivery, backend) };
        let scalars = trace.scalars.iter().zip(layout.scalars.iter().map(|&host| Delivery::InLaunch { host }));
        let inputs = trace.inputs.iter().zip(layout.inputs.iter().copied());
        Ok(Fed { scalars: scalars.map(copy).collect::<Result<_>>()?, inputs: inputs.map(copy).collect::<Result<_>>()? })
    }
}

/// The bytes of each scalar and input of one launch.
pub(in crate::runtime) struct Fed {
    pub scalars: Vec<Vec<u8>>,
    pub inputs: Vec<Vec<u8>>,
}

impl Frame {
    /// # Safety
    /// Nothing writes the frame.
    unsafe fn copy(&self, port: &Port, delivery: Delivery, backend: &dyn Backend) -> Result<Vec<u8>> {
        let mut bytes = zeroed_bytes(port.bytes())?;
        // SAFETY: passed on from the caller.
        unsafe { backend.read(&self.bindings.io_span(delivery, port.bytes()), &mut bytes)? };
        Ok(bytes)
    }
}
