//! An engine's way to memory, which counts what it hands out.

use std::sync::Arc;

use crate::backend::{Backend, Memory, Meter, Place, Span};
use crate::base::Result;

/// The memory that an engine holds, in bytes. On the CPU, both kinds are ordinary memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Variables, the workspace, constants and frames.
    pub device: usize,
    /// The most that `device` has been.
    pub peak_device: usize,
    /// The arena.
    pub pinned: usize,
}

#[derive(Clone)]
pub(super) struct Allocator {
    pub backend: Arc<dyn Backend>,
    device: Arc<Meter>,
    pinned: Arc<Meter>,
}

impl Allocator {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, device: Arc::default(), pinned: Arc::default() }
    }

    pub fn allocate(&self, place: Place, bytes: usize) -> Result<Memory> {
        let meter = if place == Place::Device { &self.device } else { &self.pinned };
        Ok(self.backend.allocate(place, bytes.max(1))?.metered(meter))
    }

    pub fn device(&self, bytes: usize) -> Result<Span> {
        Ok(Span::whole(self.allocate(Place::Device, bytes)?).part(0, bytes))
    }

    /// New device memory that holds `bytes`.
    pub fn device_with(&self, bytes: &[u8]) -> Result<Span> {
        let span = self.device(bytes.len())?;
        // SAFETY: the memory is new, so no launch knows it.
        unsafe { self.backend.write(&span, bytes) }.map(|()| span)
    }

    pub fn used(&self) -> MemoryUse {
        MemoryUse { device: self.device.live(), peak_device: self.device.peak(), pinned: self.pinned.live() }
    }
}
