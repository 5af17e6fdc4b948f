//! A caching allocator for device or pinned memory. It counts every byte, and pools the allocations that come and go
//! while an engine runs.
//!
//! Pooled allocations, called slots, are cut from chunks that never move. A slot is freed when its last [`Span`] is
//! dropped, and all queued work on it holds one. Idle chunks are kept, since allocating from the driver is slow, and
//! freeing waits for the whole device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use slotmap::SlotMap;

use crate::backend::{Backend, Memory, Place, Span};
use crate::base::{Error, Result};

/// Small slots share chunks of this size. A large slot gets its own chunk, rounded up to a multiple of it.
const CHUNK_BYTES: usize = 1 << 20;
const ALIGNMENT: usize = 256;
/// When no chunk fits and the arena has to grow, idle chunks beyond this many bytes are released first.
const MAX_IDLE_BYTES: usize = 256 << 20;

slotmap::new_key_type! {
    struct ChunkKey;
}

struct Chunk {
    memory: Span,
    /// The free ranges, in order of address. Adjacent ones are merged.
    free: Vec<Range<usize>>,
}

impl Chunk {
    fn is_idle(&self) -> bool {
        self.free.first().is_some_and(|gap| gap.len() == self.memory.len())
    }

    /// The index of a free range that fits `size`. A large chunk serves only slots of about its own size, so that a
    /// small slot cannot keep it from being released.
    fn find_gap(&self, size: usize) -> Option<usize> {
        let is_right_size = match self.memory.len() {
            CHUNK_BYTES => true,
            len => size > CHUNK_BYTES && len <= size + size / 4 + CHUNK_BYTES,
        };
        self.free.iter().position(|gap| is_right_size && gap.len() >= size)
    }

    fn free_range(&mut self, bytes: Range<usize>) {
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

/// A number of bytes, and its peak.
#[derive(Default)]
pub(in crate::runtime) struct ByteCounter {
    current: AtomicUsize,
    peak: AtomicUsize,
}

impl ByteCounter {
    pub fn read(&self) -> [usize; 2] {
        [&self.current, &self.peak].map(|bytes| bytes.load(Ordering::Relaxed))
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.read()[0], Ordering::Relaxed);
    }

    /// Counts `span` until the result is dropped, and then calls `on_free`. Both moments are traced, with the given
    /// messages.
    fn count(
        self: &Arc<Self>,
        span: Span,
        [alloc_message, free_message]: [&'static str; 2],
        on_free: impl FnOnce() + Send + Sync + 'static,
    ) -> Memory {
        let counter = self.clone();
        let place = span.place();
        let address = span.address();
        let bytes = span.len();
        let total = self.current.fetch_add(bytes, Ordering::Relaxed) + bytes;
        self.peak.fetch_max(total, Ordering::Relaxed);
        tracing::trace!(target: "refrain::memory", ?place, address, bytes, total, "{alloc_message}");
        Memory::from_span(span, move || {
            let total = counter.current.fetch_sub(bytes, Ordering::Relaxed) - bytes;
            tracing::trace!(target: "refrain::memory", ?place, address, bytes, total, "{free_message}");
            on_free();
        })
    }
}

pub(in crate::runtime) struct Arena {
    backend: Arc<dyn Backend>,
    place: Place,
    /// The bytes in use.
    pub allocated: Arc<ByteCounter>,
    /// The bytes obtained from the system, whether in use or pooled.
    pub reserved: Arc<ByteCounter>,
    /// The limit on `allocated`.
    budget: AtomicUsize,
    /// Held from the check of the budget until the bytes are counted.
    budget_lock: Mutex<()>,
    chunks: Mutex<SlotMap<ChunkKey, Chunk>>,
}

impl Arena {
    pub fn new(backend: Arc<dyn Backend>, place: Place) -> Arc<Self> {
        Arc::new(Self {
            backend,
            place,
            allocated: Arc::default(),
            reserved: Arc::default(),
            budget: usize::MAX.into(),
            budget_lock: Mutex::default(),
            chunks: Mutex::default(),
        })
    }

    pub fn set_budget(&self, bytes: usize) {
        self.budget.store(bytes, Ordering::Relaxed);
    }

    pub fn budget(&self) -> usize {
        self.budget.load(Ordering::Relaxed)
    }

    pub fn unspent_budget(&self) -> usize {
        self.budget().saturating_sub(self.allocated.read()[0])
    }

    /// Fails if `needed` more bytes would exceed the budget.
    pub fn check_budget(&self, needed: usize) -> Result<()> {
        let available = self.unspent_budget();
        if needed <= available { Ok(()) } else { Err(Error::out_of_memory(needed, available)) }
    }

    /// Uninitialised memory that goes back to the system when it is dropped.
    pub fn alloc_unpooled(&self, bytes: usize) -> Result<Memory> {
        let _budget_lock = self.budget_lock.lock();
        self.check_budget(bytes)?;
        Ok(self.allocated.count(self.reserve(bytes.max(1))?, ["allocate", "free"], || ()))
    }

    /// An uninitialised slot.
    pub fn alloc_pooled(self: &Arc<Self>, len: usize) -> Result<Span> {
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let _budget_lock = self.budget_lock.lock();
        self.check_budget(size)?;
        let mut chunks = self.chunks.lock();
        let fitting = chunks.iter().find_map(|(key, chunk)| Some((key, chunk.find_gap(size)?)));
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
        let on_free = move || arena.chunks.lock()[key].free_range(start..start + size);
        Ok(Span::whole(self.allocated.count(span, ["allocate", "free"], on_free)).slice(0, len))
    }

    /// A slot of zeros. Only for the pinned arena.
    pub fn alloc_zeroed(self: &Arc<Self>, len: usize) -> Result<Span> {
        assert_eq!(self.place, Place::Pinned, "the host fills only its own memory");
        let span = self.alloc_pooled(len)?;
        // SAFETY: these pinned bytes were free until now.
        unsafe { std::ptr::write_bytes(span.address() as *mut u8, 0, len) };
        Ok(span)
    }

    /// A slot that is initialised with `bytes`. Only for the pinned arena.
    pub fn alloc_copy_of(self: &Arc<Self>, bytes: &[u8]) -> Result<Span> {
        assert_eq!(self.place, Place::Pinned, "the host fills only its own memory");
        let span = self.alloc_pooled(bytes.len())?;
        // SAFETY: these pinned bytes were free until now.
        unsafe { span.store(0, bytes) };
        Ok(span)
    }

    /// Allocates from the back end. If that is out of memory, it releases all idle chunks and tries once more.
    fn reserve(&self, bytes: usize) -> Result<Span> {
        let room = self.unspent_budget().saturating_sub(bytes);
        self.trim(MAX_IDLE_BYTES.min(room));
        let memory = self.backend.allocate(self.place, bytes).or_else(|error| match error {
            Error::OutOfMemory { .. } if self.trim(0) => self.backend.allocate(self.place, bytes),
            other => Err(other),
        })?;
        Ok(Span::whole(self.reserved.count(Span::whole(memory), ["reserve", "release"], || ())))
    }

    /// Releases idle chunks until at most `max_kept` idle bytes are left. It returns whether it released any.
    pub fn trim(&self, mut max_kept: usize) -> bool {
        let mut chunks = self.chunks.lock();
        let mut evicted_keys = Vec::new();
        for (key, chunk) in chunks.iter().filter(|(_, chunk)| chunk.is_idle()) {
            match max_kept.checked_sub(chunk.memory.len()) {
                Some(remaining) => max_kept = remaining,
                None => evicted_keys.push(key),
            }
        }
        let evicted: Vec<_> = evicted_keys.into_iter().filter_map(|key| chunks.remove(key)).collect();
        // Unlock before the chunks are freed. That may wait for the device, and other threads must be able to free slots.
        drop(chunks);
        !evicted.is_empty()
    }

    /// The addresses of each chunk.
    #[cfg(test)]
    pub fn addresses(&self) -> Vec<Range<usize>> {
        let chunks = self.chunks.lock();
        chunks.values().map(|chunk| chunk.memory.address()..chunk.memory.address() + chunk.memory.len()).collect()
    }
}
