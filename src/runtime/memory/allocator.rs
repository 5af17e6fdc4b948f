//! An engine's device and pinned memory, and the public statistics about them.

use std::sync::Arc;

use super::arena::Arena;
use crate::backend::{Backend, Place, Span};
use crate::base::Result;
use crate::runtime::Engine;

/// The memory that an engine holds, in bytes. On the CPU, both places are ordinary memory.
///
/// *Reserved* bytes are held from the system: those in use, and those that wait in a pool. A peak is the most that a
/// figure has been since [`Engine::reset_peaks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// In use on the device: variables, the workspace, constants, frames and tensors.
    pub device: usize,
    /// The peak of `device`.
    pub peak_device: usize,
    /// Reserved on the device.
    pub reserved_device: usize,
    /// The peak of `reserved_device`.
    pub peak_reserved_device: usize,
    /// In use in pinned memory: frames, buffers, tables and the staging of copies.
    pub pinned: usize,
    /// The peak of `pinned`.
    pub peak_pinned: usize,
    /// Reserved in pinned memory.
    pub reserved_pinned: usize,
    /// The peak of `reserved_pinned`.
    pub peak_reserved_pinned: usize,
}

pub(in crate::runtime) struct Allocator {
    pub backend: Arc<dyn Backend>,
    pub device: Arc<Arena>,
    pub pinned: Arc<Arena>,
}

impl Allocator {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        let [device, pinned] = [Place::Device, Place::Pinned].map(|place| Arena::new(backend.clone(), place));
        Self { backend, device, pinned }
    }

    /// Uninitialised memory that goes back to the system when it is dropped.
    pub fn alloc_unpooled(&self, place: Place, bytes: usize) -> Result<Span> {
        let arena = if place == Place::Device { &self.device } else { &self.pinned };
        Ok(Span::whole(arena.alloc_unpooled(bytes)?).slice(0, bytes))
    }

    /// Unpooled device memory that is initialised with `bytes`.
    pub fn alloc_device_copy_of(&self, bytes: &[u8]) -> Result<Span> {
        let span = self.alloc_unpooled(Place::Device, bytes.len())?;
        // SAFETY: the memory is new, so no launch uses it.
        unsafe { self.backend.write(&span, bytes) }.map(|()| span)
    }
}

impl Engine {
    /// The memory that the engine holds now.
    pub fn memory(&self) -> MemoryUse {
        self.free_finished_launches();
        let Allocator { device, pinned, .. } = &self.0.allocator;
        let [reserved_device, peak_reserved_device] = device.reserved.read();
        let [reserved_pinned, peak_reserved_pinned] = pinned.reserved.read();
        let [device, peak_device] = device.allocated.read();
        let [pinned, peak_pinned] = pinned.allocated.read();
        MemoryUse {
            device,
            peak_device,
            reserved_device,
            peak_reserved_device,
            pinned,
            peak_pinned,
            reserved_pinned,
            peak_reserved_pinned,
        }
    }

    /// Sets each peak of [`memory`](Self::memory) to the present figure.
    pub fn reset_peaks(&self) {
        self.free_finished_launches();
        for arena in [&self.0.allocator.device, &self.0.allocator.pinned] {
            arena.allocated.reset_peak();
            arena.reserved.reset_peak();
        }
    }

    /// Gives the pools' idle memory back to the system. On a GPU that may wait for all work on the device.
    pub fn release_memory(&self) -> Result<()> {
        self.queue()?.retire_finished()?;
        self.0.allocator.device.trim(0);
        self.0.allocator.pinned.trim(0);
        Ok(())
    }

    /// Limits [`MemoryUse::device`] to `bytes`, or lifts the limit. A step that would pass it recomputes some values
    /// in place of keeping them, which changes no result. If that is not enough, or if a tensor would pass it, the
    /// error is [`Error::OutOfMemory`](crate::Error::OutOfMemory).
    pub fn set_memory_budget(&self, bytes: Option<usize>) {
        self.0.allocator.device.set_budget(bytes.unwrap_or(usize::MAX));
    }

    /// The limit that [`set_memory_budget`](Self::set_memory_budget) or the [`Config`](crate::Config) has set.
    pub fn memory_budget(&self) -> Option<usize> {
        Some(self.0.allocator.device.budget()).filter(|&bytes| bytes < usize::MAX)
    }

    /// The bytes that the device can still give, to any process.
    pub fn available_memory(&self) -> Result<usize> {
        Ok(self.ensure_alive().and_then(|()| self.backend().capacity())?[0])
    }

    /// All the bytes of the device.
    pub fn total_memory(&self) -> Result<usize> {
        Ok(self.ensure_alive().and_then(|()| self.backend().capacity())?[1])
    }

    /// Retires the finished launches, which may be the last owners of a dropped step's or tensor's memory.
    fn free_finished_launches(&self) {
        _ = self.queue().and_then(|mut queue| queue.retire_finished());
    }
}
