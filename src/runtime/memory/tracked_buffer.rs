//! A tensor's memory, with the events of the unfinished work on it. Later work waits for them, whatever its stream.

use parking_lot::Mutex;

use crate::backend::{EventRef, Span, StreamId};
use crate::base::{Result, SharedSort};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::runtime) enum BufferAccess {
    Read,
    Write,
}

#[derive(Default)]
struct PendingUses {
    write: Option<EventRef>,
    /// The last read on each stream since that write. Only the streams of its own engine read a buffer.
    reads: Vec<(StreamId, EventRef)>,
}

impl PendingUses {
    fn add_read(&mut self, stream_id: StreamId, event: EventRef) {
        self.reads.retain(|&(reader, _)| reader != stream_id);
        self.reads.push((stream_id, event));
    }

    fn dependencies(&self, access: BufferAccess) -> impl Iterator<Item = EventRef> {
        let reads = self.reads.iter().filter(move |_| access == BufferAccess::Write);
        self.write.iter().chain(reads.map(|(_, event)| event)).cloned()
    }
}

pub(in crate::runtime) struct TrackedBuffer {
    pub span: Span,
    uses: Mutex<PendingUses>,
}

impl TrackedBuffer {
    pub fn new(span: Span) -> Self {
        Self { span, uses: Mutex::default() }
    }

    /// The events that an access has to wait for: the last write, and for a write also the reads since then.
    pub fn dependencies(&self, access: BufferAccess) -> Vec<EventRef> {
        self.uses.lock().dependencies(access).collect()
    }

    /// Blocks until the host may access the buffer. No other thread may be queuing work that conflicts with that access.
    pub fn wait(&self, access: BufferAccess) -> Result<()> {
        self.dependencies(access).iter().try_for_each(|event| event.wait())?;
        let mut uses = self.uses.lock();
        uses.write = None;
        if access == BufferAccess::Write {
            uses.reads.clear();
        }
        Ok(())
    }

    /// Orders work on a stream against all other work on the buffers that it `reads` and `writes`.
    ///
    /// `enqueue` gets the events that the work has to wait for, queues the work, and returns an event behind it. Later
    /// work on the buffers waits for that event in turn.
    pub fn enqueue_ordered(
        stream_id: StreamId,
        reads: &[&Self],
        writes: &[&Self],
        enqueue: impl FnOnce(Vec<EventRef>) -> Result<EventRef>,
    ) -> Result<EventRef> {
        let writes = writes.iter().map(|&buffer| (buffer, BufferAccess::Write));
        let reads = reads.iter().map(|&buffer| (buffer, BufferAccess::Read));
        let mut accesses: Vec<_> = writes.chain(reads).collect();
        // Locking in order of address avoids deadlocks. The sort is stable, so a buffer in both lists stays a write.
        accesses.order_by_key(|&(buffer, _)| std::ptr::from_ref(buffer));
        accesses.dedup_by_key(|&mut (buffer, _)| std::ptr::from_ref(buffer));
        let locked: Vec<_> = accesses.into_iter().map(|(buffer, access)| (buffer.uses.lock(), access)).collect();
        let event = enqueue(locked.iter().flat_map(|(uses, access)| uses.dependencies(*access)).collect())?;
        for (mut uses, access) in locked {
            match access {
                BufferAccess::Write => *uses = PendingUses { write: Some(event.clone()), reads: Vec::new() },
                BufferAccess::Read => uses.add_read(stream_id, event.clone()),
            }
        }
        Ok(event)
    }
}
