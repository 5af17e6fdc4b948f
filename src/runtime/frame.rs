//! A step's ring of frames.
//!
//! A stable address alone is not enough, since a copy node reads it when it runs and not when it is
//! queued. So every launch in flight has a frame of its own, and each frame has its own executable.

use std::sync::Arc;

use super::arena::Slot;
use crate::backend::latch::{self, Tripped};
use crate::backend::{Backend, Executable, Span};
use crate::base::Result;
use crate::compile::{Delivery, Plan};

pub(super) struct Frame {
    /// Declared first, so that it is dropped first: that waits for its launch.
    pub executable: Box<dyn Executable>,
    pub host: Slot,
    pub device: Span,
}

/// All that a launch of a step needs. The step and its launches in flight own it together.
pub(super) struct Ring {
    /// Tells the steps of an engine apart.
    pub step: u64,
    pub plan: Arc<Plan>,
    pub frames: Vec<Frame>,
}

/// The frames that a plan gets: enough to hide the host's work, but only two if they are large.
pub(super) fn depth(plan: &Plan) -> usize {
    if plan.frame.host_bytes.max(plan.frame.device_bytes) <= 64 << 20 { 4 } else { 2 }
}

impl Ring {
    /// The check that failed in the frame's launch, if one did.
    ///
    /// # Safety
    /// The launch has finished, and the frame has not been handed out again.
    pub unsafe fn status(&self, frame: usize) -> Option<Tripped> {
        // SAFETY: by the caller's promise, nothing writes the frame.
        latch::decode(unsafe { self.frames[frame].host.span().bytes() })
    }

    /// The bytes of each output of the frame's launch.
    ///
    /// # Safety
    /// As for [`status`](Self::status).
    pub unsafe fn results(&self, frame: usize, backend: &dyn Backend) -> Result<Vec<Vec<u8>>> {
        let Frame { host, device, .. } = &self.frames[frame];
        let outputs = self.plan.trace.outputs.iter().zip(&self.plan.frame.outputs);
        // SAFETY: by the caller's promise, nothing writes the frame.
        let results = outputs.map(|((port, _), delivery)| unsafe {
            match *delivery {
                Delivery::InLaunch { host: offset } => Ok(host.span().bytes()[offset..][..port.bytes()].to_vec()),
                Delivery::Copied { device: offset } => {
                    let mut bytes = crate::base::zeroed_bytes(port.bytes())?;
                    backend.read(&device.part(offset, port.bytes()), &mut bytes).map(|()| bytes)
                }
            }
        });
        results.collect()
    }
}
