//! Streams on the host: a thread for each.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::worker::Worker;
use crate::backend::{Event, Mark, Span, Track};
use crate::base::Result;

/// The bytes that a task copies.
const TASK_BYTES: usize = 32 << 10;

pub(in crate::backend) struct Streams {
    /// It takes feeds too. The team has a thread on every core, so another that copied would hold up all of them.
    pub(super) queue: Arc<Worker>,
    others: Mutex<HashMap<Track, Arc<Worker>>>,
    /// The ticket of the last feed.
    fed: AtomicU64,
}

struct Ticket(Arc<Worker>, u64);

impl Event for Ticket {
    fn wait(&self) -> Result<()> {
        self.0.wait(self.1)
    }

    fn has_passed(&self) -> Result<bool> {
        self.0.has_finished(self.1)
    }
}

impl Streams {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { queue: Arc::new(Worker::start()?), others: Mutex::default(), fed: AtomicU64::new(0) })
    }

    /// Has the track's thread wait for `after`, and then do `work`.
    pub fn run(
        &self,
        track: Track,
        after: &[Mark],
        work: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Result<Mark> {
        let worker = match (track, self.others.lock().entry(track)) {
            (Track::Compute | Track::Feeds, _) => self.queue.clone(),
            (_, Entry::Occupied(entry)) => entry.get().clone(),
            (_, Entry::Vacant(entry)) => entry.insert(Arc::new(Worker::start()?)).clone(),
        };
        let after = after.to_vec();
        let ticket =
            worker.submit(Arc::new(move || after.iter().try_for_each(|mark| mark.wait()).and_then(|()| work())))?;
        if track == Track::Feeds {
            self.fed.fetch_max(ticket, Ordering::AcqRel);
        }
        Ok(Arc::new(Ticket(worker, ticket)))
    }

    /// # Safety
    /// As for [`Backend::upload`](crate::backend::Backend::upload).
    pub(super) unsafe fn feed(&self, from: &Span, to: &Span) -> Result<()> {
        let team = self.queue.team.clone();
        let len = to.len();
        let [from, to] = [from, to].map(Span::address);
        let copy = move |task: usize| {
            let start = task * TASK_BYTES;
            let from = (from + start) as *const u8;
            let to = (to + start) as *mut u8;
            // SAFETY: the caller keeps both spans until the job has finished, and no other task has these bytes.
            unsafe { from.copy_to_nonoverlapping(to, TASK_BYTES.min(len - start)) }
        };
        let all = move || {
            team.for_each(len.div_ceil(TASK_BYTES), copy);
            Ok(())
        };
        self.run(Track::Feeds, &[], all).map(drop)
    }

    pub(super) fn finish_feeds(&self) -> Result<()> {
        self.queue.wait(self.fed.load(Ordering::Acquire))
    }
}
