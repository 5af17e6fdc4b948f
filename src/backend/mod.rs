//! Raw memory, streams and launches: one interface, for the CPU, CUDA and plug-ins.
//!
//! A back end keeps memory alive while work that uses it is queued. It does not know *when* the
//! host may touch that memory; the runtime does, and promises so through the `unsafe` calls here.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod errands;
pub(crate) mod fork;
pub(crate) mod latch;
mod memory;
pub(crate) mod nvtx;
pub(crate) mod plugin;
#[cfg_attr(not(target_os = "linux"), path = "no_signals.rs")]
pub(crate) mod signals;
mod streams;
mod timing;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use errands::Errands;
pub(crate) use memory::{Bindings, Memory, Span};
pub(crate) use streams::{Event, Handover, Mark, Move, Track};
pub(crate) use timing::{Timer, Times};

use crate::base::{DType, Result};
use crate::compile::{Plan, Target};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    /// Host memory that never moves, and that the device can address.
    Pinned,
}

/// A rank's way to the others.
#[derive(Clone)]
pub(crate) enum Link {
    Threads(Arc<cpu::Mailbox>),
    Nccl(Arc<cuda::Communicator>),
}

impl Link {
    /// Makes every collective of this rank, now and later, return without its result. It does not wait.
    ///
    /// What finished collectives have yet to send gets `grace` to leave first. Among threads there is no such thing.
    pub fn abort(&self, grace: Duration) {
        match self {
            Self::Threads(mailbox) => mailbox.abort(),
            Self::Nccl(communicator) => communicator.abort(grace),
        }
    }
}

/// A device with one queue of launches, and streams for copies.
pub(crate) trait Backend: Any + Send + Sync {
    fn target(&self) -> Target;

    /// The free and the total bytes of the device.
    fn capacity(&self) -> Result<[usize; 2]>;

    /// At least one byte, aligned to 256, with any contents.
    fn allocate(&self, place: Place, bytes: usize) -> Result<Memory>;

    /// Copies to memory in either place, beside the queue, and waits for the copy.
    ///
    /// # Safety
    /// No unfinished launch may touch `to`, which has the length of `bytes`.
    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()>;

    /// Copies from memory in either place, beside the queue, and waits for the copy.
    ///
    /// # Safety
    /// No unfinished launch may write `from`, which has the length of `bytes`.
    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()>;

    /// Starts a copy from pinned to device memory on [`Track::Feeds`], which needs no mark of its own.
    ///
    /// # Safety
    /// The spans have one length, and no unfinished launch may touch `to`. Until the upload has
    /// finished, both must stay allocated and `from` must not be written.
    unsafe fn upload(&self, from: &Span, to: &Span) -> Result<()>;

    fn finish_uploads(&self) -> Result<()>;

    /// Queues `moves` behind the track's earlier work and behind `after`, and marks their end. A GPU cannot wait for
    /// another kind of device, so for such a mark the host does. After an error, none of the moves is unfinished.
    ///
    /// # Safety
    /// Until the mark has passed, the moves' memory stays allocated, and only they touch what they write.
    unsafe fn enqueue(&self, track: Track, after: &[Mark], moves: &[Move]) -> Result<Mark>;

    /// Makes the track wait for `after`, and marks that point.
    fn mark(&self, track: Track, after: &[Mark]) -> Result<Mark> {
        // SAFETY: nothing moves.
        unsafe { self.enqueue(track, after, &[]) }
    }

    /// Loads what a [`Handover`] needs, so that no launch has to.
    fn prepare_handovers(&self) -> Result<()> {
        Ok(())
    }

    /// A plan with collectives comes with a `link` of the back end's own kind.
    fn compile(&self, plan: Arc<Plan>, link: Option<&Link>) -> Result<Arc<dyn Program>>;
}

/// A plan's code, which all frames of a step share.
pub(crate) trait Program: Any + Send + Sync {
    /// Ties the code to memory. With an `order`, the launches run one by one in it.
    fn bind(self: Arc<Self>, bindings: Bindings, order: Option<&[usize]>) -> Result<Box<dyn Executable>>;

    /// Queues the rounding of a parameter into one of the plan's copies, whatever the latch holds.
    ///
    /// # Safety
    /// As for [`Executable::launch`]. A launch of this program has to follow, and stands for both.
    unsafe fn recast(&self, from: &Span, to: &Span, dtype: DType) -> Result<()>;
}

/// A plan that is tied to the memory of one frame. Dropping it waits for its last launch.
pub(crate) trait Executable: Send + Sync {
    /// Queues one run of the plan. With `after_uploads`, it waits for all uploads started so far. The launch
    /// has finished only once its `handovers` have.
    ///
    /// # Safety
    /// Calls on one back end must not overlap. Until the launch has finished, the host must leave
    /// the bound memory and that of the handovers alone, and keep the latter allocated.
    unsafe fn launch(&self, after_uploads: bool, handovers: &[Handover]) -> Result<()>;

    /// Whether the last launch has finished.
    fn is_finished(&self) -> Result<bool>;

    /// Waits for the last launch.
    fn wait(&self) -> Result<()>;

    /// Starts to time the replays of the program, in every frame. None of them may be unfinished.
    #[track_caller]
    fn start_timer(&self, buffer_multiple: usize) -> Result<Box<dyn Timer>>;

    /// The driver's description of the CUDA graph, in DOT.
    #[track_caller]
    fn driver_dot(&self) -> Result<String>;

    /// The host bytes that the copy nodes read, as the device has recorded them.
    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>>;
}
