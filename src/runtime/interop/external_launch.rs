//! Launches that live in callers' own CUDA graphs, and so run without the queue's knowledge.

use std::sync::{Arc, Weak};

use crate::backend::{Backend, Span, latch};
use crate::base::{Error, Result};
use crate::compile::Plan;
use crate::runtime::variables::Copies;

pub(in crate::runtime) struct Guest {
    plan: Arc<Plan>,
    latch: Span,
    presence: Weak<()>,
}

impl Guest {
    /// A guest, and what its graph has to own.
    pub fn new(plan: Arc<Plan>, latch: Span) -> (Self, Arc<()>) {
        let presence = Arc::new(());
        (Self { plan, latch, presence: Arc::downgrade(&presence) }, presence)
    }

    /// Whether its graph can still be launched.
    pub fn is_present(&self) -> bool {
        self.presence.strong_count() > 0
    }

    /// Notes that it may have updated parameters.
    pub fn outdate(&self, copies: &mut Copies) {
        let trace = &self.plan.trace;
        trace.updates.iter().for_each(|&(number, _)| copies.outdate(&trace.variables[number].port.name));
    }

    /// The check that has failed since the last call, if one has.
    ///
    /// # Safety
    /// Its graph is not running.
    pub unsafe fn take_failure(&self, backend: &dyn Backend) -> Result<Option<Error>> {
        let mut status = [0; latch::BYTES];
        // SAFETY: passed on from the caller.
        unsafe {
            backend.read(&self.latch, &mut status)?;
            let Some(failed_check) = latch::decode(&status) else { return Ok(None) };
            backend.write(&self.latch, &[0; latch::BYTES])?;
            Ok(Some(self.plan.trace.checks[failed_check.check].error(0, failed_check.position, failed_check.witness)))
        }
    }
}
