//! An engine's way to memory, which counts what it hands out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::backend::{Backend, Memory, Meter, Place, Span};
use crate::base::{Error, Result};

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
    /// The most device bytes. Builds take turns, so checking and then allocating is no race.
    budget: Arc<AtomicUsize>,
}

impl Allocator {
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, device: Arc::default(), pinned: Arc::default(), budget: Arc::new(usize::MAX.into()) }
    }

    pub fn set_budget(&self, bytes: usize) {
        self.budget.store(bytes, Ordering::Relaxed);
    }

    /// Fails if this many more device bytes would pass the budget.
    pub fn afford(&self, needed: usize) -> Result<()> {
        let available = self.budget.load(Ordering::Relaxed).saturating_sub(self.device.live());
        if needed <= available { Ok(()) } else { Err(Error::OutOfMemory { needed, available }) }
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
