//! A tensor's memory, with the unfinished work that touches it. All later work waits for that, whatever its stream.

use parking_lot::Mutex;

use crate::backend::{EventRef, Span, StreamId};
use crate::base::Result;

#[derive(Default)]
struct Uses {
    write: Option<EventRef>,
    /// Since that write, the last read on each track. Only its own engine's tracks read a buffer.
    reads: Vec<(StreamId, EventRef)>,
}

impl Uses {
    fn add_read(&mut self, track: StreamId, mark: EventRef) {
        self.reads.retain(|&(own, _)| own != track);
        self.reads.push((track, mark));
    }

    /// What a read, or a write, has to wait for.
    fn before(&self, writes: bool) -> impl Iterator<Item = EventRef> {
        self.write.iter().chain(self.reads.iter().filter(move |_| writes).map(|(_, mark)| mark)).cloned()
    }
}

pub(in crate::runtime) struct Buffer {
    pub span: Span,
    uses: Mutex<Uses>,
}

impl Buffer {
    pub fn new(span: Span) -> Self {
        Self { span, uses: Mutex::default() }
    }

    /// What a read, or a write, has to wait for.
    pub fn before(&self, writes: bool) -> Vec<EventRef> {
        self.uses.lock().before(writes).collect()
    }

    /// Waits until the host may read, or write. Nobody else may be queuing such work on the buffer.
    pub fn wait(&self, writes: bool) -> Result<()> {
        self.before(writes).iter().try_for_each(|mark| mark.wait())?;
        let mut uses = self.uses.lock();
        uses.write = None;
        uses.reads.retain(|_| !writes);
        Ok(())
    }

    /// Calls `queue` with all that work on `track` has to wait for if it reads and writes these buffers. It returns the
    /// mark of that work's end, which later work waits for in turn.
    pub fn order(
        track: StreamId,
        reads: &[&Self],
        writes: &[&Self],
        queue: impl FnOnce(Vec<EventRef>) -> Result<EventRef>,
    ) -> Result<EventRef> {
        let mut all: Vec<_> =
            writes.iter().map(|&own| (own, true)).chain(reads.iter().map(|&own| (own, false))).collect();
        // Every thread locks in one order.
        all.sort_by_key(|&(own, _)| std::ptr::from_ref(own));
        all.dedup_by_key(|&mut (own, _)| std::ptr::from_ref(own));
        let locked: Vec<_> = all.into_iter().map(|(own, writes)| (own.uses.lock(), writes)).collect();
        let mark = queue(locked.iter().flat_map(|(uses, writes)| uses.before(*writes)).collect())?;
        for (mut uses, writes) in locked {
            match writes {
                true => *uses = Uses { write: Some(mark.clone()), reads: Vec::new() },
                false => uses.add_read(track, mark.clone()),
            }
        }
        Ok(mark)
    }
}
