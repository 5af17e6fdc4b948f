//! Launches that were recorded into callers' own CUDA graphs. The launch queue cannot see when they run.

use std::sync::{Arc, Weak};

use crate::backend::{Backend, Span, latch};
use crate::base::{Error, Result};
use crate::compile::Plan;
use crate::runtime::variables::RoundedCopies;

pub(in crate::runtime) struct ExternalLaunch {
    plan: Arc<Plan>,
    /// Its own latch, apart from the engine's.
    latch: Span,
    graph_token: Weak<()>,
}

impl ExternalLaunch {
    /// Also returns a token for the caller's graph to own. The launch is alive as long as the token is.
    pub fn new(plan: Arc<Plan>, latch: Span) -> (Self, Arc<()>) {
        let graph_token = Arc::new(());
        (Self { plan, latch, graph_token: Arc::downgrade(&graph_token) }, graph_token)
    }

    /// Whether the caller's graph can still be launched.
    pub fn is_alive(&self) -> bool {
        self.graph_token.strong_count() > 0
    }

    /// Marks the rounded copies of the parameters that it updates as stale, since it may have run.
    pub fn mark_copies_stale(&self, rounded_copies: &mut RoundedCopies) {
        let trace = &self.plan.trace;
        trace.updates.iter().for_each(|&(number, _)| rounded_copies.mark_stale(&trace.variables[number].port.name));
    }

    /// The error of a check that has failed since the last call, if one has. It clears the latch.
    ///
    /// # Safety
    /// The caller's graph is not running.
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
