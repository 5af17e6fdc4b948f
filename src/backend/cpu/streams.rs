//! Streams on the CPU: each is a worker thread with a queue of jobs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::worker::Worker;
use crate::backend::{Event, EventRef, Span, StreamId};
use crate::base::Result;

/// A feed is copied in parallel, in tasks of this size.
const TASK_BYTES: usize = 32 << 10;

pub(in crate::backend) struct CpuStreams {
    /// Runs the launches, and the feeds too. The team has a thread on every core, so a separate thread for feeds would
    /// preempt one of them, and so stall them all.
    pub(super) compute: Arc<Worker>,
    other_streams: Mutex<HashMap<StreamId, Arc<Worker>>>,
    /// The ticket of the last feed.
    last_feed: AtomicU64,
}

/// A worker, and the ticket of one of its jobs.
struct CpuEvent(Arc<Worker>, u64);

impl Event for CpuEvent {
    fn wait(&self) -> Result<()> {
        self.0.wait(self.1)
    }

    fn is_complete(&self) -> Result<bool> {
        self.0.has_finished(self.1)
    }
}

impl CpuStreams {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { compute: Arc::new(Worker::start()?), other_streams: Mutex::default(), last_feed: AtomicU64::new(0) })
    }

    /// Queues `work` on the stream's thread, which first waits for `after`.
    pub fn run(
        &self,
        stream_id: StreamId,
        after: &[EventRef],
        work: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<EventRef> {
        let worker = match (stream_id, self.other_streams.lock().entry(stream_id)) {
            (StreamId::Compute | StreamId::Feeds, _) => self.compute.clone(),
            (_, Entry::Occupied(entry)) => entry.get().clone(),
            (_, Entry::Vacant(entry)) => entry.insert(Arc::new(Worker::start()?)).clone(),
        };
        let after = after.to_vec();
        let ticket =
            worker.submit(Arc::new(move || after.iter().try_for_each(|event| event.wait()).and_then(|()| work())))?;
        if stream_id == StreamId::Feeds {
            self.last_feed.fetch_max(ticket, Ordering::AcqRel);
        }
        Ok(Arc::new(CpuEvent(worker, ticket)))
    }

    /// # Safety
    /// As for [`Backend::upload_feed`](crate::backend::Backend::upload_feed).
    pub(super) unsafe fn upload_feed(&self, from: &Span, to: &Span) -> Result<()> {
        let team = self.compute.team.clone();
        let len = to.len();
        let [from, to] = [from, to].map(Span::address);
        let copy = move |task: usize| {
            let start = task * TASK_BYTES;
            let from = (from + start) as *const u8;
            let to = (to + start) as *mut u8;
            // SAFETY: the caller keeps both spans until the job has finished, and no other task has these bytes.
            unsafe { from.copy_to_nonoverlapping(to, TASK_BYTES.min(len - start)) }
        };
        let copy_all = move || {
            team.for_each(len.div_ceil(TASK_BYTES), copy);
            Ok(())
        };
        self.run(StreamId::Feeds, &[], copy_all).map(drop)
    }

    pub(super) fn wait_for_feeds(&self) -> Result<()> {
        self.compute.wait(self.last_feed.load(Ordering::Acquire))
    }
}
