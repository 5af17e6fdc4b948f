//! The memory of one place. It counts every byte, and pools those that come and go while an engine runs.
//!
//! Slots are cut from chunks that never move. A slot goes back when its last [`Span`] does, and whatever is queued on it
//! holds one. An idle chunk is kept, since asking a driver is slow, and giving back waits for the whole device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use slotmap::SlotMap;

use crate::backend::{Backend, Memory, Place, Span};
use crate::base::{Error, Result};

/// Small slots share chunks of this size, and a large one has a multiple of it to itself.
const CHUNK_BYTES: usize = 1 << 20;
const ALIGNMENT: usize = 256;
/// The most idle bytes that are kept when the arena has to grow in spite of them.
const IDLE_BYTES: usize = 256 << 20;

slotmap::new_key_type! {
    struct ChunkKey;
}

struct Chunk {
    memory: Span,
    /// In order of address, and never touching.
    free: Vec<Range<usize>>,
}

impl Chunk {
    fn is_idle(&self) -> bool {
        self.free.first().is_some_and(|gap| gap.len() == self.memory.len())
    }

    /// A chunk serves only slots of about its own size, so that a small one cannot hold on to a large one.
    fn gap_for(&self, size: usize) -> Option<usize> {
        let suits = match self.memory.len() {
            CHUNK_BYTES => true,
            len => size > CHUNK_BYTES && len <= size + size / 4 + CHUNK_BYTES,
        };
        self.free.iter().position(|gap| suits && gap.len() >= size)
    }

    fn give_back(&mut self, bytes: Range<usize>) {
        self.free.insert(self.free.partition_point(|gap| gap.start < bytes.start), bytes);
        self.free.dedup_by(|next, gap| {
            let touches = gap.end == next.start;
            if touches {
                gap.end = next.end;
            }
            touches
        });
    }
}

/// A number of bytes, and the most that it has been.
#[derive(Default)]
pub(in crate::runtime) struct Meter {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Meter {
    pub fn read(&self) -> [usize; 2] {
        [&self.now, &self.peak].map(|bytes| bytes.load(Ordering::Relaxed))
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.read()[0], Ordering::Relaxed);
    }

    /// Counts `span` until the result is dropped, and then calls `freed`. `words` name the two events.
    fn count(
        self: &Arc<Self>,
        span: Span,
        [begin, end]: [&'static str; 2],
        freed: impl FnOnce() + Send + Sync + 'static,
    ) -> Memory {
        let meter = self.clone();
        let place = span.place();
        let address = span.address();
        let bytes = span.len();
        let total = self.now.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.peak.fetch_max(total, Ordering::Relaxed);
        tracing::trace!(target: "refrain::memory", ?place, address, bytes, total, "{begin}");
        Memory::from_span(span, move || {
            let total = meter.now.fetch_sub(bytes, Ordering::Relaxed) - bytes;
            tracing::trace!(target: "refrain::memory", ?place, address, bytes, total, "{end}");
            freed();
        })
    }
}

pub(in crate::runtime) struct Arena {
    backend: Arc<dyn Backend>,
    place: Place,
    /// In use.
    pub allocated: Arc<Meter>,
    /// Held from the system.
    pub reserved: Arc<Meter>,
    /// The most allocated bytes.
    budget: AtomicUsize,
    /// Held from the check of the budget until the bytes are counted.
    turn: Mutex<()>,
    chunks: Mutex<SlotMap<ChunkKey, Chunk>>,
}

impl Arena {
    pub fn new(backend: Arc<dyn Backend>, place: Place) -> Arc<Self> {
        let (allocated, reserved, turn, chunks) = Default::default();
        Arc::new(Self { backend, place, allocated, reserved, budget: usize::MAX.into(), turn, chunks })
    }

    pub fn set_budget(&self, bytes: usize) {
        self.budget.store(bytes, Ordering::Relaxed);
    }

    /// Fails if this many more bytes would pass the budget.
    pub fn afford(&self, needed: usize) -> Result<()> {
        let available = self.budget.load(Ordering::Relaxed).saturating_sub(self.allocated.read()[0]);
        if needed <= available { Ok(()) } else { Err(Error::OutOfMemory { needed, available }) }
    }

    /// Memory with any contents that is not pooled, and so goes back to the system when it is dropped.
    pub fn block(&self, bytes: usize) -> Result<Memory> {
        let _turn = self.turn.lock();
        self.afford(bytes)?;
        Ok(self.allocated.count(self.reserve(bytes.max(1))?, ["allocate", "free"], || ()))
    }

    /// Pooled memory with any contents.
    pub fn slot(self: &Arc<Self>, len: usize) -> Result<Span> {
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let _turn = self.turn.lock();
        self.afford(size)?;
        let mut chunks = self.chunks.lock();
        let fitting = chunks.iter().find_map(|(key, chunk)| Some((key, chunk.gap_for(size)?)));
        let (key, gap) = match fitting {
            Some(found) => found,
            None => {
                drop(chunks);
                let memory = self.reserve(size.next_multiple_of(CHUNK_BYTES))?;
                let all = 0..memory.len();
                chunks = self.chunks.lock();
                (chunks.insert(Chunk { free: vec![all], memory }), 0)
            }
        };
        let chunk = &mut chunks[key];
        let start = chunk.free[gap].start;
        chunk.free[gap].start += size;
        chunk.free.retain(|gap| !gap.is_empty());
        let span = chunk.memory.slice(start, size);
        let arena = self.clone();
        drop(chunks);
        let freed = move || arena.chunks.lock()[key].give_back(start..start + size);
        Ok(Span::whole(self.allocated.count(span, ["allocate", "free"], freed)).slice(0, len))
    }

    /// A slot of zeros, if this is the pinned arena.
    pub fn zeros(self: &Arc<Self>, len: usize) -> Result<Span> {
        assert_eq!(self.place, Place::Pinned, "the host fills only its own memory");
        let span = self.slot(len)?;
        // SAFETY: these pinned bytes were free until now.
        unsafe { std::ptr::write_bytes(span.address() as *mut u8, 0, len) };
        Ok(span)
    }

    /// A slot that holds `bytes`, if this is the pinned arena.
    pub fn staged(self: &Arc<Self>, bytes: &[u8]) -> Result<Span> {
        assert_eq!(self.place, Place::Pinned, "the host fills only its own memory");
        let span = self.slot(bytes.len())?;
        // SAFETY: these pinned bytes were free until now.
        unsafe { span.store(0, bytes) };
        Ok(span)
    }

    fn reserve(&self, bytes: usize) -> Result<Span> {
        let room = self.budget.load(Ordering::Relaxed).saturating_sub(self.allocated.read()[0].saturating_add(bytes));
        self.trim(IDLE_BYTES.min(room));
        let memory = self.backend.allocate(self.place, bytes).or_else(|error| match error {
            Error::OutOfMemory { .. } if self.trim(0) => self.backend.allocate(self.place, bytes),
            other => Err(other),
        })?;
        Ok(Span::whole(self.reserved.count(Span::whole(memory), ["reserve", "release"], || ())))
    }

    /// Gives back idle chunks until at most `kept` of their bytes are left, and says whether there were any.
    pub fn trim(&self, mut kept: usize) -> bool {
        let mut chunks = self.chunks.lock();
        let mut is_kept = |chunk: &Chunk| kept.checked_sub(chunk.memory.len()).map(|rest| kept = rest).is_some();
        let spare = chunks.iter().filter(|(_, chunk)| chunk.is_idle() && !is_kept(chunk)).map(|(key, _)| key);
        let spare: Vec<_> = spare.collect::<Vec<_>>().into_iter().filter_map(|key| chunks.remove(key)).collect();
        // Freeing may wait for the device, and slots have to be able to come back meanwhile.
        drop(chunks);
        !spare.is_empty()
    }

    /// The addresses of each chunk.
    #[cfg(test)]
    pub fn addresses(&self) -> Vec<Range<usize>> {
        let chunks = self.chunks.lock();
        chunks.values().map(|chunk| chunk.memory.address()..chunk.memory.address() + chunk.memory.len()).collect()
    }
}
