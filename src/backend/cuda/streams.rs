//! The streams of one engine, and its pool of events.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::driver::{Context, call};
use super::handles::{Event, Function, Stream};
use super::program::load_kernels;
use crate::backend::{self, Handover, Mark, Move, Span, Track};
use crate::base::Result;
use crate::codegen::Helper;

type Pool = Arc<Mutex<Vec<Event>>>;

pub(super) struct Streams {
    pub context: &'static Context,
    /// Every launch, in order.
    pub queue: Arc<Stream>,
    pub feeds: Arc<Stream>,
    /// Copies that the host waits for, which must not wait for the queue in turn.
    pub direct: Stream,
    /// These three are filled as they are needed.
    others: Mutex<HashMap<Track, Arc<Stream>>>,
    helpers: Mutex<HashMap<Helper, Arc<Function>>>,
    events: Pool,
}

/// An event that goes back to its pool. A stream that waits for it is not disturbed by its next use.
struct Pooled {
    event: Option<Event>,
    pool: Pool,
}

impl Pooled {
    fn event(&self) -> &Event {
        self.event.as_ref().expect("only dropping takes it")
    }
}

impl backend::Event for Pooled {
    /// The driver's own wait either keeps a core busy, or wakes half a millisecond late. This one is late by about 1%.
    fn wait(&self) -> Result<()> {
        const EAGER: Duration = Duration::from_micros(100);
        const LONGEST_NAP: Duration = Duration::from_millis(1);
        let start = Instant::now();
        while !self.event().has_fired()? {
            match start.elapsed() {
                waited if waited < EAGER => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 256).min(LONGEST_NAP)),
            }
        }
        Ok(())
    }

    fn has_passed(&self) -> Result<bool> {
        self.event().has_fired()
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.pool.lock().extend(self.event.take());
    }
}

impl Streams {
    pub fn new(context: &'static Context) -> Result<Self> {
        let queue = Stream::new(context)?.into();
        let feeds = Stream::new(context)?.into();
        let direct = Stream::new(context)?;
        let (others, helpers, events) = Default::default();
        Ok(Self { context, queue, feeds, direct, others, helpers, events })
    }

    fn stream(&self, track: Track) -> Result<Arc<Stream>> {
        Ok(match (track, self.others.lock().entry(track)) {
            (Track::Compute, _) => self.queue.clone(),
            (Track::Feeds, _) => self.feeds.clone(),
            (_, Entry::Occupied(entry)) => entry.get().clone(),
            (_, Entry::Vacant(entry)) => entry.insert(Stream::new(self.context)?.into()).clone(),
        })
    }

    pub fn helper(&self, helper: Helper) -> Result<Arc<Function>> {
        Ok(match self.helpers.lock().entry(helper) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(load_kernels(&[helper.generate()], self)?.remove(0)).clone(),
        })
    }

    pub fn mark(&self, stream: &Stream) -> Result<Mark> {
        let idle = self.events.lock().pop();
        let event = idle.map_or_else(|| Event::new(self.context), Ok)?;
        event.record(stream)?;
        Ok(Arc::new(Pooled { event: Some(event), pool: self.events.clone() }))
    }

    pub fn follow(&self, stream: &Stream, marks: &[Mark]) -> Result<()> {
        self.context.bind()?;
        marks.iter().try_for_each(|mark| match (&**mark as &dyn Any).downcast_ref::<Pooled>() {
            Some(pooled) => stream.follow(pooled.event()),
            None => mark.wait(),
        })
    }

    /// # Safety
    /// As for [`Backend::enqueue`](backend::Backend::enqueue).
    pub unsafe fn enqueue(&self, track: Track, after: &[Mark], moves: &[Move]) -> Result<Mark> {
        let stream = self.stream(track)?;
        self.follow(&stream, after)?;
        // SAFETY: passed on from the caller.
        let queued = moves.iter().try_for_each(|each| unsafe { self.start(each, &stream) });
        queued.and_then(|()| self.mark(&stream)).inspect_err(|_| _ = stream.wait())
    }

    /// # Safety
    /// The move's memory stays allocated while the stream may run it, and only it touches what it writes.
    pub unsafe fn start(&self, work: &Move, stream: &Stream) -> Result<()> {
        let at = |span: &Span| span.address() as u64;
        // SAFETY: with unified addressing the driver knows each address's place, and the kernel gets its arguments.
        unsafe {
            match work {
                Move::Copy { to, .. } | Move::Clear(to) | Move::Gather { to, .. } if to.len() == 0 => Ok(()),
                Move::Copy { from, to } => call!(cuMemcpyAsync(at(to), at(from), to.len(), stream.raw())),
                Move::Clear(to) => call!(cuMemsetD8Async(at(to), 0, to.len(), stream.raw())),
                Move::Gather { table, indices, to } => {
                    let count = indices.len() / size_of::<i64>();
                    let args = [0, at(table), at(indices), at(to), count as u64, (to.len() / count) as u64];
                    self.helper(Helper::Gather)?.launch(&args, stream)
                }
            }
        }
    }

    /// # Safety
    /// The stream has just been given the launch that the handovers belong to, and their memory outlives it.
    pub unsafe fn hand_over(&self, handovers: &[Handover], latch: &Span, stream: &Stream) -> Result<()> {
        handovers.iter().filter(|handover| handover.to.len() > 0).try_for_each(|Handover { from, to, taken }| {
            let args =
                [latch.address(), from.address(), to.address(), to.len(), taken.as_ref().map_or(0, Span::address)];
            // SAFETY: these are the kernel's arguments.
            unsafe { self.helper(Helper::HandOver)?.launch(&args.map(|arg| arg as u64), stream) }
        })
    }
}
