//! `Engine`: a device with its variables, its random generator and its memory.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, MutexGuard};

use super::checkpoint::LastSave;
use super::memory::Allocator;
use super::ranks::{CaptureSync, ProcessGroup};
use super::replay::{BuildState, LaunchQueue};
use super::transfer::TransferQueue;
use super::variables::{StoredVariable, Variables};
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
pub struct Engine(pub(super) Arc<EngineState>);

pub(super) struct EngineState {
    device: Device,
    process: Process,
    /// The error that every call returns once the device is lost.
    lost: Arc<OnceLock<Error>>,
    pub ranks: Ranks,
    /// Only an engine with other ranks has one.
    pub group: Option<Arc<ProcessGroup>>,
    pub last_save: Mutex<LastSave>,
    /// Lock order: `last_save`, then `capture_sync`, then `builds`, then `queue`.
    pub capture_sync: Mutex<CaptureSync>,
    pub transfers: TransferQueue,
    pub allocator: Allocator,
    pub latch: Span,
    pub builds: Mutex<BuildState>,
    queue: Mutex<LaunchQueue>,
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
    #[track_caller]
    pub fn with_ranks(device: Device, ranks: Ranks) -> Result<Self> {
        let budget = config::settings()?.memory_budget;
        let allocator = Allocator::new(device.open()?);
        let latch = allocator.alloc_device_copy_of(&[0; latch::BYTES])?;
        let group = match ranks.connect(&device, &allocator)? {
            Some(transport) => {
                let abort_flag = allocator.pinned.alloc_zeroed(1)?;
                Some(Arc::new(ProcessGroup::new(transport, abort_flag, ranks.collective_timeout())?))
            }
            None => None,
        };
        let lost = Arc::default();
        let capture_sync = Mutex::default();
        let queue = Mutex::new(LaunchQueue::new(
            allocator.backend.clone(),
            latch.clone(),
            Variables::new(&allocator)?,
            Arc::clone(&lost),
            group.clone(),
        ));
        let transfers = TransferQueue::new(Arc::clone(&lost));
        let builds = Mutex::default();
        let process = Process::current();
        allocator.device.set_budget(budget.unwrap_or(usize::MAX));
        Ok(Self(Arc::new(EngineState {
            device,
            process,
            lost,
            ranks,
            group,
            last_save: Mutex::default(),
            capture_sync,
            transfers,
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

    /// Restarts the generator. The seed also decides the initial values of variables that later
    /// captures bring in.
    pub fn seed(&self, seed: u64) -> Result<()> {
        let mut queue = self.drained_queue()?;
        self.write_named(&mut queue, SEED, &seed.to_ne_bytes())?;
        self.write_named(&mut queue, DRAWS, &0_u64.to_ne_bytes())
    }

    /// A variable's elements in row-major order, after every launch so far.
    #[track_caller]
    pub fn read<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let mut queue = self.drained_queue()?;
        let stored = queue.variables.get(name)?.clone();
        stored.port.expect_read_as("variable", T::DTYPE, how_to_convert::<T>, &Site::caller())?;
        values_of(&self.read_stored(&mut queue, &stored)?)
    }

    /// Replaces a variable's elements, after every launch so far. Steps need no rebuild. Of a sharded one, a rank keeps its part.
    #[track_caller]
    pub fn write<T: Element>(&self, name: &str, values: &[T]) -> Result<()> {
        let mut queue = self.drained_queue()?;
        let stored = queue.variables.find(name)?.clone();
        stored.whole().expect("variable", T::DTYPE, &[values.len()], &Site::caller())?;
        self.write_stored(&mut queue, &stored, bytes_of(&values[stored.elements()]))
    }

    /// Like [`read`](Self::read), for some slices along the first axis. A large table needs no second copy that way.
    #[track_caller]
    pub fn read_rows<T: Element>(&self, name: &str, rows: Range<usize>) -> Result<Vec<T>> {
        let mut queue = self.drained_queue()?;
        let slice = slice_rows(queue.variables.get(name)?, rows)?;
        slice.port.expect_read_as("variable", T::DTYPE, how_to_convert::<T>, &Site::caller())?;
        values_of(&self.read_stored(&mut queue, &slice)?)
    }

    /// Like [`write`](Self::write), for some slices along the first axis.
    #[track_caller]
    pub fn write_rows<T: Element>(&self, name: &str, rows: Range<usize>, values: &[T]) -> Result<()> {
        let mut queue = self.drained_queue()?;
        let slice = slice_rows(queue.variables.get(name)?, rows)?;
        slice.port.expect("variable", T::DTYPE, &[values.len()], &Site::caller())?;
        self.write_stored(&mut queue, &slice, bytes_of(values))
    }

    /// A variable of any type, or a rounded copy, after every launch so far.
    pub(crate) fn read_bytes(&self, name: &str) -> Result<Vec<u8>> {
        let mut queue = self.drained_queue()?;
        let stored = queue.variables.rounded_copies.get(name).map_or_else(|| queue.variables.get(name), Ok)?.clone();
        self.read_stored(&mut queue, &stored)
    }

    /// Waits for every launch so far, and for the copies that take their place among the launches.
    pub fn sync(&self) -> Result<()> {
        self.ensure_alive()?;
        self.0.transfers.wait_for(|stream_id| stream_id == Some(StreamId::Compute));
        self.drained_queue().map(drop)
    }

    /// Like [`sync`](Self::sync), and waits for every other copy to or from the engine too. Callbacks may still be running.
    pub fn sync_all(&self) -> Result<()> {
        self.ensure_alive()?;
        self.0.transfers.wait_for(|_| true);
        self.backend().wait_for_feeds()?;
        self.drained_queue().map(drop)
    }

    pub(super) fn backend(&self) -> &dyn Backend {
        &*self.0.allocator.backend
    }

    /// Fails if the process has forked or the device is lost. Call it before taking any lock, since a forked child
    /// inherits locks that other threads held.
    pub(super) fn ensure_alive(&self) -> Result<()> {
        self.0.process.ensure_current()?;
        self.0.lost.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn queue(&self) -> Result<MutexGuard<'_, LaunchQueue>> {
        self.ensure_alive()?;
        let queue = self.0.queue.lock();
        self.ensure_alive().map(|()| queue)
    }

    /// Locks the queue with no launch in flight. If a launch has failed and no call has returned its error yet, this
    /// does.
    pub(super) fn drained_queue(&self) -> Result<MutexGuard<'_, LaunchQueue>> {
        // Most of the wait is spent without the lock, so that other threads can read their results.
        let last = self.queue()?.launched();
        let mut queue = self.queue_after(last)?;
        queue.drain().map(|()| queue)
    }

    /// Locks the queue once the launch with this number is retired. The lock is released during the wait.
    pub(super) fn queue_after(&self, launch: u64) -> Result<MutexGuard<'_, LaunchQueue>> {
        let mut queue = self.queue()?;
        if let Some((ring, frame)) = queue.find(launch) {
            let finished = MutexGuard::unlocked(&mut queue, move || ring.frames[frame].wait());
            queue.or_device_lost(finished)?;
            queue.retire_through(launch)?;
        }
        Ok(queue)
    }

    /// Waits for every launch in flight, and copies a variable to the host.
    pub(super) fn read_stored(&self, queue: &mut LaunchQueue, stored: &StoredVariable) -> Result<Vec<u8>> {
        queue.retire_through(u64::MAX)?;
        let mut bytes = zeroed_bytes(stored.port.bytes())?;
        // SAFETY: the queue is empty, and stays so while it is borrowed.
        let copied = unsafe { self.backend().read(&stored.memory, &mut bytes) };
        queue.or_device_lost(copied).map(|()| bytes)
    }

    pub(super) fn read_integer(&self, queue: &mut LaunchQueue, name: &str) -> Result<i64> {
        let stored = queue.variables.get(name)?.clone();
        stored.port.expect("variable", DType::I64, &[1], &Site::caller())?;
        Ok(values_of(&self.read_stored(queue, &stored)?)?[0])
    }

    /// Waits for every launch in flight, and overwrites a variable. `bytes` must have the variable's size.
    pub(super) fn write_named(&self, queue: &mut LaunchQueue, name: &str, bytes: &[u8]) -> Result<()> {
        let stored = queue.variables.get(name)?.clone();
        self.write_stored(queue, &stored, bytes)
    }

    pub(super) fn write_stored(&self, queue: &mut LaunchQueue, stored: &StoredVariable, bytes: &[u8]) -> Result<()> {
        queue.retire_through(u64::MAX)?;
        queue.non_finite_launch = None;
        queue.variables.rounded_copies.mark_stale(&stored.port.name);
        let memory = stored.memory.slice(0, bytes.len());
        // SAFETY: the queue is empty, and stays so while it is borrowed.
        let copied = unsafe { self.backend().write(&memory, bytes) };
        queue.or_device_lost(copied)
    }
}

/// A view of some rows of a variable, as a variable of its own.
#[track_caller]
fn slice_rows(
    StoredVariable { port, role, memory, .. }: &StoredVariable,
    rows: Range<usize>,
) -> Result<StoredVariable> {
    let Some(&size) = port.shape.first().filter(|&&size| rows.start <= rows.end && rows.end <= size) else {
        return Err(Error::argument(
            format!("variable {:?}", port.name),
            format!("shape {:?} has no rows {rows:?}", port.shape),
        ));
    };
    let slice = Port { shape: [&[rows.len()], &port.shape[1..]].concat().into(), ..port.clone() };
    Ok(StoredVariable {
        memory: memory.slice(port.bytes() / size.max(1) * rows.start, slice.bytes()),
        port: slice,
        role: *role,
        share: None,
    })
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Engine({})", self.0.device)
    }
}

fn how_to_convert<T: Element>() -> String {
    format!("`HostTensor::new(&values, shape)?.to_vec::<{}>()`", T::DTYPE)
}
