//! Copies of inputs, which wait in the worker's queue.
//!
//! The team has a thread on every core. A caller that copied would hold up one of them, and so all.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::worker::Worker;
use crate::backend::Span;
use crate::backend::fork::Process;
use crate::base::Result;

/// The bytes that a task copies.
const TASK_BYTES: usize = 32 << 10;

pub(super) struct Uploads {
    worker: Arc<Worker>,
    /// That of the last one.
    ticket: AtomicU64,
    process: Process,
}

impl Uploads {
    pub fn new(worker: Arc<Worker>) -> Self {
        Self { worker, ticket: AtomicU64::new(0), process: Process::current() }
    }

    /// # Safety
    /// As for [`Backend::upload`](crate::backend::Backend::upload).
    pub unsafe fn start(&self, from: &Span, to: &Span) -> Result<()> {
        let (team, len, [from, to]) = (self.worker.team.clone(), to.len(), [from, to].map(Span::address));
        let copy = move |task: usize| {
            let start = task * TASK_BYTES;
            let (from, to) = ((from + start) as *const u8, (to + start) as *mut u8);
            // SAFETY: the caller keeps both spans until the job has finished, and no other task has these bytes.
            unsafe { from.copy_to_nonoverlapping(to, TASK_BYTES.min(len - start)) }
        };
        let ticket = self.worker.submit(Arc::new(move || team.for_each(len.div_ceil(TASK_BYTES), copy)))?;
        self.ticket.fetch_max(ticket, Ordering::AcqRel);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        // A forked child has no worker, so nothing there is copying.
        if self.process.is_current() { self.worker.wait(self.ticket.load(Ordering::Acquire)) } else { Ok(()) }
    }
}
