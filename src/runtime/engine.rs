//! `Engine`: a device with its variables, its generator and its arena.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::memory::Allocator;
use super::ranks::{Agreements, Group};
use super::replay::{Builds, Queue};
use super::transfer::Courier;
use super::variables::{Stored, Variables};
use super::{Device, Ranks, config};
use crate::backend::fork::Process;
use crate::backend::{Backend, Span, StreamId, latch};
use crate::base::{DType, Element, Error, Result, Site, bytes_of, values_of, zeroed_bytes};
use crate::graph::{DRAWS, Port, SEED};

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
    pub ranks: Ranks,
    /// Only an engine with other ranks has one.
    pub group: Option<Arc<Group>>,
    /// Taken before `builds`.
    pub agreements: Mutex<Agreements>,
    pub courier: Courier,
    pub allocator: Allocator,
    pub latch: Span,
    /// Taken before `queue` by whoever needs both.
    pub builds: Mutex<Builds>,
    queue: Mutex<Queue>,
}

impl Engine {
    /// An engine with no variables, and a seed of 0.
    pub fn new(device: Device) -> Result<Self> {
        Self::with_ranks(device, Ranks::alone())
    }

    /// An engine in the [place](Ranks::from_env) that a launcher has given this process, on that rank's
    /// [device](Ranks::device). With no launcher it is alone on [`Device::best`].
    ///
    /// A program that starts this way is made data-parallel by [`Grads::all_reduce`](crate::Grads::all_reduce) alone.
    /// [`with_ranks`](Self::with_ranks) has the rules for ranks.
    #[track_caller]
    pub fn from_env() -> Result<Self> {
        let ranks = Ranks::from_env()?;
        Self::with_ranks(ranks.device()?, ranks)
    }

    /// Like [`new`](Self::new), as one of several ranks that run the same steps. Processes wait here for each other.
    ///
    /// All ranks have to capture the graphs that have collectives in one order, and replay them in one order. The first
    /// such capture that declares a `param` or a `state` gives it rank 0's values. Each rank draws its own random numbers.
    /// Any failed launch ends the communicator.
    ///
    /// For processes it sets `NCCL_RUNTIME_CONNECT` and `NCCL_COMM_ID` if they are needed and unset, so call it before
    /// other threads run C code that reads the environment.
    #[track_caller]
    pub fn with_ranks(device: Device, ranks: Ranks) -> Result<Self> {
        let budget = config::settings()?.memory_budget;
        let allocator = Allocator::new(device.open()?);
        let latch = allocator.device_with(&[0; latch::BYTES])?;
        let group = ranks
            .link(&device)?
            .map(|link| Group::new(link, allocator.pinned.zeros(1)?, ranks.patience()).map(Arc::new));
        let group = group.transpose()?;
        let lost = Arc::default();
        let agreements = Mutex::default();
        let queue = Mutex::new(Queue::new(
            allocator.backend.clone(),
            latch.clone(),
            Variables::new(&allocator)?,
            Arc::clone(&lost),
            group.clone(),
        ));
        let courier = Courier::new(Arc::clone(&lost));
        let builds = Mutex::default();
        let process = Process::current();
        allocator.device.set_budget(budget.unwrap_or(usize::MAX));
        Ok(Self(Arc::new(Shared {
            device,
            process,
            lost,
            ranks,
            group,
            agreements,
            courier,
            allocator,
            latch,
            builds,
            queue,
        })))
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
        values_of(&self.fetch(&mut queue, &stored)?)
    }

    /// Replaces a variable's elements, after every launch so far. Steps need no rebuild.
    #[track_caller]
    pub fn write<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        let mut queue = self.settled()?;
        queue.variables.get(name)?.port.expect("variable", T::DTYPE, &[values.len()], &Site::caller())?;
        self.store(&mut queue, name, bytes_of(values))
    }

    /// Like [`read`](Self::read), for some slices along the first axis. A large table needs no second copy that way.
    #[track_caller]
    pub fn read_rows<T: Element>(&self, name: &str, rows: Range<usize>) -> Result<Vec<T>> {
        let mut queue = self.settled()?;
        let part = rows_of(queue.variables.get(name)?, rows)?;
        part.port.expect_dtype("variable", T::DTYPE, &Site::caller())?;
        values_of(&self.fetch(&mut queue, &part)?)
    }

    /// Like [`write`](Self::write), for some slices along the first axis.
    #[track_caller]
    pub fn write_rows<T: Element>(&self, name: &str, rows: Range<usize>, values: &[T]) -> Result<()> {
        let mut queue = self.settled()?;
        let part = rows_of(queue.variables.get(name)?, rows)?;
        part.port.expect("variable", T::DTYPE, &[values.len()], &Site::caller())?;
        self.store_in(&mut queue, &part, bytes_of(values))
    }

    /// A variable of any type, or a rounded copy, after every launch so far.
    pub(crate) fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let mut queue = self.settled()?;
        let stored = queue.variables.copies.get(name).map_or_else(|| queue.variables.get(name), Ok)?.clone();
        self.fetch(&mut queue, &stored)
    }

    /// Waits for every launch so far, and for the copies that take their place among the launches.
    pub fn sync(&self) -> Result<()> {
        self.ensure_alive()?;
        self.0.courier.finish(|track| track == Some(StreamId::Compute));
        self.settled().map(drop)
    }

    /// Like [`sync`](Self::sync), and waits for every other copy to or from the engine too. Callbacks may still be running.
    pub fn sync_all(&self) -> Result<()> {
        self.ensure_alive()?;
        self.0.courier.finish(|_| true);
        self.backend().wait_for_feeds()?;
        self.settled().map(drop)
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.allocator.backend
    }

    /// Checked before any lock is taken, since a fork copies locks that other threads hold.
    pub(super) fn ensure_alive(&self) -> Result<()> {
        self.0.process.ensure_current()?;
        self.0.lost.get().cloned().map_or(Ok(()), Err)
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
        Ok(values_of(&self.fetch(queue, &stored)?)?[0])
    }

    /// `bytes` must have the variable's size.
    pub(super) fn store(&self, queue: &mut Queue, name: &str, bytes: &[u8]) -> Result<()> {
        let stored = queue.variables.get(name)?.clone();
        self.store_in(queue, &stored, bytes)
    }

    fn store_in(&self, queue: &mut Queue, stored: &Stored, bytes: &[u8]) -> Result<()> {
        queue.retire_through(u64::MAX)?;
        queue.suspect = None;
        queue.variables.copies.outdate(&stored.port.name);
        let memory = stored.memory.slice(0, bytes.len());
        // SAFETY: the queue is empty, and stays so while it is borrowed.
        let copied = unsafe { self.backend().write(&memory, bytes) };
        queue.or_lose(copied)
    }
}

/// Some rows of a variable, as if they were all of it.
#[track_caller]
fn rows_of(Stored { port, role, memory }: &Stored, rows: Range<usize>) -> Result<Stored> {
    let Some(&size) = port.shape.first().filter(|&&size| rows.start <= rows.end && rows.end <= size) else {
        return Err(Error::argument(
            format!("variable {:?}", port.name),
            format!("shape {:?} has no rows {rows:?}", port.shape),
        ));
    };
    let part = Port { shape: [&[rows.len()], &port.shape[1..]].concat().into(), ..port.clone() };
    Ok(Stored { memory: memory.slice(port.bytes() / size.max(1) * rows.start, part.bytes()), port: part, role: *role })
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({})", self.0.device)
    }
}
