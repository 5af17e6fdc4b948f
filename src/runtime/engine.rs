//! `Engine`: a device with its variables, its generator and its arena.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::allocator::Allocator;
use super::arena::Arena;
use super::capture::Builds;
use super::queue::Queue;
use super::variables::{Stored, Variables};
use super::{Device, MemoryUse};
use crate::backend::fork::Process;
use crate::backend::{Backend, Span, latch};
use crate::base::{DType, Element, Error, Result, Site, bytes_of, values_of, zeroed_bytes};
use crate::graph::{DRAWS, SEED};

/// A device, with the variables and the random generator that its steps share.
///
/// Clones are handles to the same engine. Its launches, reads and writes take effect in one order,
/// from whatever thread. If a launch has failed and no call has returned the error yet, then `sync`,
/// `read`, `write`, `seed`, `save` and `load` return it, and do nothing else.
#[derive(Clone)]
pub struct Engine(pub(super) Arc<Shared>);

pub(super) struct Shared {
    device: Device,
    process: Process,
    lost: Arc<OnceLock<Error>>,
    pub allocator: Allocator,
    pub arena: Arc<Arena>,
    pub latch: Span,
    /// Taken before `queue` by whoever needs both.
    pub builds: Mutex<Builds>,
    queue: Mutex<Queue>,
}

impl Engine {
    /// An engine with no variables, and a seed of 0.
    pub fn new(device: Device) -> Result<Self> {
        let allocator = Allocator::new(device.open()?);
        let latch = allocator.device_with(&[0; latch::BYTES])?;
        let lost = Arc::default();
        let queue = Mutex::new(Queue::new(
            allocator.backend.clone(),
            latch.clone(),
            Variables::new(&allocator)?,
            Arc::clone(&lost),
        ));
        let (arena, builds) = (Arena::new(allocator.clone()), Mutex::default());
        Ok(Self(Arc::new(Shared { device, process: Process::current(), lost, allocator, arena, latch, builds, queue })))
    }

    /// The device that this engine runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Restarts the generator. The seed also decides the first values of variables that later
    /// captures bring in.
    pub fn seed(&self, seed: u64) -> Result<()> {
        let mut queue = self.settled()?;
        self.store(&mut queue, SEED, &seed.to_ne_bytes())?;
        self.store(&mut queue, DRAWS, &0_u64.to_ne_bytes())
    }

    /// A variable's elements in row-major order, after every launch so far.
    #[track_caller]
    pub fn read<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let mut queue = self.settled()?;
        let stored = queue.variables.get(name)?.clone();
        stored.port.expect_dtype("variable", T::DTYPE, &Site::caller())?;
        Ok(values_of(&self.fetch(&mut queue, &stored)?))
    }

    /// Replaces a variable's elements, after every launch so far. Steps need no rebuild.
    #[track_caller]
    pub fn write<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        let mut queue = self.settled()?;
        queue.variables.get(name)?.port.expect("variable", T::DTYPE, &[values.len()], &Site::caller())?;
        self.store(&mut queue, name, bytes_of(values))
    }

    /// A variable of any type, or a rounded copy, after every launch so far.
    pub(crate) fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let mut queue = self.settled()?;
        let stored = queue.variables.copies.get(name).map_or_else(|| queue.variables.get(name), Ok)?.clone();
        self.fetch(&mut queue, &stored)
    }

    /// Waits for every launch so far.
    pub fn sync(&self) -> Result<()> {
        self.settled().map(drop)
    }

    /// The memory that the engine holds now.
    pub fn memory(&self) -> MemoryUse {
        // A launch that has finished may be the last owner of a step that was dropped.
        _ = self.queue().and_then(|mut queue| queue.retire_finished());
        self.0.allocator.used()
    }

    /// Limits [`MemoryUse::device`] to `bytes`, or lifts the limit. A capture that would pass it gives
    /// [`Error::OutOfMemory`].
    pub fn set_memory_budget(&self, bytes: Option<usize>) {
        self.0.allocator.set_budget(bytes.unwrap_or(usize::MAX));
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.allocator.backend
    }

    /// Checked before any lock is taken, since a fork copies locks that other threads hold.
    pub(super) fn ensure_alive(&self) -> Result<()> {
        if self.0.process.is_current() {
            self.0.lost.get().cloned().map_or(Ok(()), Err)
        } else {
            Err(Error::DeviceLost { reason: "the process has forked since the engine was made".to_owned() })
        }
    }

    pub(super) fn queue(&self) -> Result<MutexGuard<'_, Queue>> {
        self.ensure_alive()?;
        let queue = self.0.queue.lock();
        self.ensure_alive().map(|()| queue)
    }

    /// The queue, empty and with no failure pending.
    pub(super) fn settled(&self) -> Result<MutexGuard<'_, Queue>> {
        // Most of the wait is spent without the lock, so that other threads can read their results.
        let last = self.queue()?.launched();
        let mut queue = self.queue_after(last)?;
        queue.settle().map(|()| queue)
    }

    /// The queue, once the launch with this number is retired. Other threads may use it meanwhile.
    pub(super) fn queue_after(&self, launch: u64) -> Result<MutexGuard<'_, Queue>> {
        let mut queue = self.queue()?;
        if let Some((ring, frame)) = queue.find(launch) {
            let finished = MutexGuard::unlocked(&mut queue, move || ring.frames[frame].executable.wait());
            queue.or_lose(finished)?;
            queue.retire_through(launch)?;
        }
        Ok(queue)
    }

    pub(super) fn fetch(&self, queue: &mut Queue, stored: &Stored) -> Result<Vec<u8>> {
        queue.retire_through(u64::MAX)?;
        let mut bytes = zeroed_bytes(stored.port.bytes())?;
        // SAFETY: the queue is empty, and stays so while it is borrowed.
        let copied = unsafe { self.backend().read(&stored.memory, &mut bytes) };
        queue.or_lose(copied).map(|()| bytes)
    }

    pub(super) fn fetch_integer(&self, queue: &mut Queue, name: &str) -> Result<i64> {
        let stored = queue.variables.get(name)?.clone();
        stored.port.expect("variable", DType::I64, &[1], &Site::caller())?;
        Ok(values_of(&self.fetch(queue, &stored)?)[0])
    }

    /// `bytes` must have the variable's size.
    pub(super) fn store(&self, queue: &mut Queue, name: &str, bytes: &[u8]) -> Result<()> {
        queue.retire_through(u64::MAX)?;
        queue.suspect = None;
        queue.variables.copies.outdate(name);
        let memory = queue.variables.get(name)?.memory.part(0, bytes.len());
        // SAFETY: the queue is empty, and stays so while it is borrowed.
        let copied = unsafe { self.backend().write(&memory, bytes) };
        queue.or_lose(copied)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({})", self.0.device)
    }
}
