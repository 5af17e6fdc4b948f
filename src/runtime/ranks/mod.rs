//! Data parallelism: several engines that run the same steps.
//!
//! - this file: `Ranks`, which holds the rank and the world size, and joins the others
//! - `launcher`: the environment variables of torchrun, mpirun and srun
//! - `rendezvous`: rank 0 handing NCCL's id to the others
//! - `capture_sync`: checking that all ranks captured the same graph, and broadcasting the initial values
//! - `process_group`: the communicator, and the watchdog that aborts it

mod capture_sync;
mod launcher;
mod process_group;
mod rendezvous;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub(super) use self::capture_sync::CaptureSync;
pub(super) use self::process_group::ProcessGroup;
use super::memory::Allocator;
use super::{Device, Engine, config};
use crate::backend::cpu::Mailbox;
use crate::backend::{Place, Transport, cuda};
use crate::base::{Error, Result};
use crate::compile::Target;
use crate::graph::Sharding;

const MAX_RANKS: usize = 1 << 20;
const MAX_THREADS: usize = 256;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// One engine's place among those that train together; see [`Engine::with_ranks`].
///
/// ```no_run
/// # use refrain::{Engine, Ranks};
/// let ranks = Ranks::from_env()?.timeout(std::time::Duration::from_secs(60));
/// let engine = Engine::with_ranks(ranks.device()?, ranks)?;
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone)]
pub struct Ranks {
    rank: usize,
    count: usize,
    /// The rank among those on the same machine.
    local_rank: usize,
    timeout: Duration,
    pub(super) sharding: Sharding,
    /// The same for all ranks of one job, and as far as the launcher tells, for no other.
    job: u64,
    rendezvous: Rendezvous,
}

/// How the ranks find each other.
#[derive(Clone)]
enum Rendezvous {
    /// They run on the CPU. The mailbox is here until an engine takes it.
    Cpu(Arc<Mutex<Option<Mailbox>>>),
    /// An `ncclUniqueId`.
    Id([u8; 128]),
    /// Where rank 0 hands out an id. With none, NCCL makes the id from `NCCL_COMM_ID`.
    Address(Option<String>),
}

fn env_var(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().into_owned())
}

impl Ranks {
    /// The place that torchrun, mpirun or srun has given this process, or else that of the only rank.
    ///
    /// The ranks meet at `NCCL_COMM_ID`, or else at `MASTER_ADDR` and the port after `MASTER_PORT`.
    pub fn from_env() -> Result<Self> {
        launcher::read(&env_var)
    }

    /// `count` ranks on the CPU, from 1 to 256, each for a thread of this process.
    #[track_caller]
    pub fn threads(count: usize) -> Result<Vec<Self>> {
        if !(1..=MAX_THREADS).contains(&count) {
            return Err(Error::argument("Ranks::threads", format!("it takes 1 to {MAX_THREADS}, not {count}")));
        }
        let mailboxes = Mailbox::for_ranks(count).zip(0..);
        Ok(mailboxes
            .map(|(mailbox, rank)| Self::new(rank, count, Rendezvous::Cpu(Mutex::new(Some(mailbox)).into())))
            .collect())
    }

    /// One of `count` processes on the CPU, which PyTorch connects.
    #[cfg(feature = "aten")]
    #[doc(hidden)]
    pub fn with_all_gather(all_gather: crate::backend::cpu::AllGather, rank: usize, count: usize) -> Self {
        Self::new(rank, count, Rendezvous::Cpu(Mutex::new(Some(Mailbox::for_process(rank, count, all_gather))).into()))
    }

    /// A new id for [`with_id`](Self::with_id). One process makes it, and hands it to all.
    pub fn new_id() -> Result<[u8; 128]> {
        cuda::unique_id()
    }

    /// One of `count` ranks on GPUs that meet under `id`.
    #[track_caller]
    pub fn with_id(id: [u8; 128], rank: usize, count: usize) -> Result<Self> {
        if rank >= count || count > MAX_RANKS {
            return Err(Error::argument(
                "Ranks::with_id",
                format!("there is no rank {rank} among {count}, or over {MAX_RANKS}"),
            ));
        }
        Ok(Self::new(rank, count, Rendezvous::Id(id)))
    }

    /// Sets how long this rank waits for the others before it gives [`Error::CollectiveTimeout`]. That has to be longer
    /// than a launch takes. The default is `REFRAIN_COLLECTIVE_TIMEOUT` seconds under a launcher, or else 600.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets what the ranks divide among them. The default is nothing.
    ///
    /// All ranks then have to capture and replay every graph that uses a sharded variable, seed and load alike, and save with
    /// [`Engine::save_in_parts`].
    #[must_use]
    pub fn sharding(self, sharding: Sharding) -> Self {
        Self { sharding, ..self }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The device for this rank: the CPU for a thread, and [`Device::best`] for the only rank. The ranks of a machine take
    /// its selected GPUs in turn, unless `REFRAIN_DEVICE` gives a number.
    pub fn device(&self) -> Result<Device> {
        let settings = config::settings()?;
        match self.rendezvous {
            Rendezvous::Cpu(_) => Ok(Device::cpu()),
            _ if self.count == 1
                || settings.device().is_some_and(|(_, name)| !name.trim().eq_ignore_ascii_case("cuda")) =>
            {
                Device::best()
            }
            _ => {
                let gpus = settings.selected("cuda", Device::cuda_count()?);
                Device::cuda(gpus.get(self.local_rank % gpus.len().max(1)).copied().unwrap_or(0))
            }
        }
    }

    /// Whether a launcher has started other ranks, which the engine has not been told of.
    pub(super) fn ignores_launcher(&self) -> bool {
        self.count == 1 && matches!(self.rendezvous, Rendezvous::Address(_)) && launcher::has_started_several(&env_var)
    }

    pub(super) fn collective_timeout(&self) -> Duration {
        self.timeout
    }

    pub(super) fn alone() -> Self {
        Self::new(0, 1, Rendezvous::Address(None))
    }

    fn new(rank: usize, count: usize, rendezvous: Rendezvous) -> Self {
        Self { rank, count, local_rank: rank, timeout: DEFAULT_TIMEOUT, sharding: Sharding::None, job: 0, rendezvous }
    }

    /// Connects to the other ranks, if there are any.
    #[track_caller]
    pub(super) fn connect(&self, device: &Device, allocator: &Allocator) -> Result<Option<Transport>> {
        const WHAT: &str = "with_ranks";
        let (id, ordinal) = match (&self.rendezvous, device.cuda_ordinal()) {
            _ if self.count == 1 => return Ok(None),
            (Rendezvous::Cpu(mailbox), _) if device.target() == Target::Cpu => {
                let Some(mailbox) = mailbox.lock().take() else {
                    return Err(Error::argument(WHAT, format!("rank {} has an engine already", self.rank)));
                };
                return Ok(Some(Transport::Cpu(mailbox.into())));
            }
            (Rendezvous::Cpu(_), _) => return Err(Error::argument(WHAT, "ranks that are threads run on the CPU")),
            (_, None) => {
                return Err(Error::argument(WHAT, format!("ranks that are processes need GPUs, not {device}")));
            }
            (Rendezvous::Id(id), Some(ordinal)) => (*id, ordinal),
            (Rendezvous::Address(None), Some(ordinal)) => (cuda::unique_id()?, ordinal),
            (Rendezvous::Address(Some(address)), Some(ordinal)) => (self.share_id(address)?, ordinal),
        };
        let joined = cuda::Communicator::join(ordinal, id, [self.rank, self.count], self.timeout)?;
        let communicator = Arc::new(joined.ok_or(Error::timed_out(self.timeout))?);
        let memory = allocator.alloc_unpooled(Place::Device, cuda::Communicator::bytes_to_connect(self.count))?;
        // SAFETY: the memory is on the device, and has that size.
        unsafe { communicator.connect(&memory)? };
        Ok(Some(Transport::Nccl(communicator)))
    }

    /// A new id from rank 0, which listens at `address`.
    fn share_id(&self, address: &str) -> Result<[u8; 128]> {
        if self.rank > 0 {
            return rendezvous::fetch(address, self.job, [self.rank, self.count], self.timeout);
        }
        let id = cuda::unique_id()?;
        rendezvous::hand_out(address, self.job, &id, self.count, self.timeout).map(|()| id)
    }
}

impl Engine {
    /// This engine's place. Without [`with_ranks`](Self::with_ranks), it is the only rank.
    pub fn ranks(&self) -> &Ranks {
        &self.0.ranks
    }

    pub(crate) fn is_sharding(&self) -> bool {
        self.0.ranks.sharding != Sharding::None
    }

    /// Replaces the [timeout](Ranks::timeout), such as by a shorter one once the steps are built.
    pub fn set_collective_timeout(&self, timeout: Duration) {
        self.0.group.iter().for_each(|group| group.set_timeout(timeout));
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.rank, self.count)
    }
}
