//! The arena: pinned chunks that never move. It grows by adding a chunk, and a chunk is freed with
//! its last slot. A copy node only ever reads a slot that its own graph keeps.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use slotmap::SlotMap;

use super::allocator::Allocator;
use crate::backend::{Place, Span};
use crate::base::Result;

/// Pinning memory is slow, so small slots share chunks of this size.
const CHUNK_BYTES: usize = 1 << 20;
const ALIGNMENT: usize = 256;

slotmap::new_key_type! {
    struct ChunkKey;
}

struct Chunk {
    memory: Span,
    /// In order of address, and never touching.
    free: Vec<Range<usize>>,
}

pub(super) struct Arena {
    allocator: Allocator,
    chunks: Mutex<SlotMap<ChunkKey, Chunk>>,
}

/// Some bytes of the arena, which go back to it when this is dropped.
pub(super) struct Slot {
    arena: Arc<Arena>,
    chunk: ChunkKey,
    bytes: Range<usize>,
    span: Span,
}

impl Arena {
    pub fn new(allocator: Allocator) -> Arc<Self> {
        Arc::new(Self { allocator, chunks: Mutex::default() })
    }

    /// A slot of zeros.
    pub fn allocate(self: &Arc<Self>, len: usize) -> Result<Slot> {
        let size = len.max(1).next_multiple_of(ALIGNMENT);
        let mut chunks = self.chunks.lock();
        let fitting =
            chunks.iter().find_map(|(key, chunk)| Some((key, chunk.free.iter().position(|gap| gap.len() >= size)?)));
        let (key, gap) = match fitting {
            Some(found) => found,
            None => {
                let memory = Span::whole(self.allocator.allocate(Place::Pinned, size.max(CHUNK_BYTES))?);
                let all = 0..memory.len();
                (chunks.insert(Chunk { free: vec![all], memory }), 0)
            }
        };
        let chunk = &mut chunks[key];
        let start = chunk.free[gap].start;
        chunk.free[gap].start += size;
        chunk.free.retain(|gap| !gap.is_empty());
        let span = chunk.memory.part(start, len);
        drop(chunks);
        // SAFETY: these pinned bytes were free until now.
        unsafe { std::ptr::write_bytes(span.address() as *mut u8, 0, len) };
        Ok(Slot { arena: self.clone(), chunk: key, bytes: start..start + size, span })
    }

    /// The addresses of each chunk.
    #[cfg(test)]
    pub fn addresses(&self) -> Vec<Range<usize>> {
        self.chunks
            .lock()
            .values()
            .map(|chunk| chunk.memory.address()..chunk.memory.address() + chunk.memory.len())
            .collect()
    }
}

impl Slot {
    pub fn span(&self) -> &Span {
        &self.span
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut chunks = self.arena.chunks.lock();
        let Chunk { memory, free } = &mut chunks[self.chunk];
        free.insert(free.partition_point(|gap| gap.start < self.bytes.start), self.bytes.clone());
        free.dedup_by(|next, gap| {
            let touches = gap.end == next.start;
            if touches {
                gap.end = next.end;
            }
            touches
        });
        if free[0].len() == memory.len() {
            chunks.remove(self.chunk);
        }
    }
}
