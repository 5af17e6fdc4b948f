//! Raw memory, streams and launches: one interface, for the CPU, CUDA and plug-ins.
//!
//! - this file: the interface. A [`Backend`] compiles a plan into a [`Program`], which is bound to memory as an
//!   [`Executable`]
//! - `cpu`, `cuda`, `plugin`: its implementations
//! - `memory`, `streams`, `latch`, `timing`: the types that they share
//! - `fork`, `signals`, `nvtx`, `serial_executor`: utilities for the process and its threads
//!
//! A back end keeps memory alive while work that uses it is queued. It does not know *when* the
//! host may touch that memory; the runtime does, and promises so through the `unsafe` calls here.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod fork;
pub(crate) mod latch;
mod memory;
pub(crate) mod nvtx;
pub(crate) mod plugin;
mod serial_executor;
#[cfg_attr(not(target_os = "linux"), path = "no_signals.rs")]
pub(crate) mod signals;
mod streams;
mod timing;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

pub(crate) use memory::{Bindings, ChainBindings, Memory, Span};
pub(crate) use serial_executor::SerialExecutor;
pub(crate) use streams::{CopyOp, Event, EventRef, OutputCopy, StreamId};
pub(crate) use timing::{Timer, Times};

use crate::base::{DType, RandomFill, Result};
use crate::compile::{Machine, Plan};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Device,
    /// Host memory that never moves, and that the device can address.
    Pinned,
}

/// How a rank communicates with the others.
#[derive(Clone)]
pub(crate) enum Transport {
    Cpu(Arc<cpu::Mailbox>),
    Nccl(Arc<cuda::Communicator>),
}

/// When a rank aborts its collectives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Abort {
    AtOnce,
    /// Once every rank is about to, or at the timeout. Until then, some may still need the last bytes of this rank's vote.
    Together,
}

impl Transport {
    /// Why a collective cannot end, if that is known before the timeout.
    pub fn failure(&self) -> Option<crate::base::Error> {
        match self {
            Self::Cpu(mailbox) => mailbox.failure().cloned(),
            Self::Nccl(communicator) => communicator.failure(),
        }
    }

    /// Makes every collective of this rank, now and later, return without its result. It does not wait.
    ///
    /// What a rank on the CPU has sent has also arrived, so it always aborts at once.
    pub fn abort(&self, when: Abort) {
        match self {
            Self::Cpu(mailbox) => mailbox.abort(),
            Self::Nccl(communicator) => communicator.abort(when),
        }
    }
}

/// A device with one compute stream for launches, and other streams for copies.
pub(crate) trait Backend: Any + Send + Sync {
    fn machine(&self) -> Machine;

    /// The free and the total bytes of the device.
    fn capacity(&self) -> Result<[usize; 2]>;

    /// Allocates `bytes`, which must not be zero. The memory is aligned to 256 bytes, and may hold anything.
    fn allocate(&self, place: Place, bytes: usize) -> Result<Memory>;

    /// A synchronous copy to device or pinned memory. It does not wait for queued launches.
    ///
    /// # Safety
    /// No unfinished launch may touch `to`, which has the length of `bytes`.
    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()>;

    /// A synchronous copy from device or pinned memory. It does not wait for queued launches.
    ///
    /// # Safety
    /// No unfinished launch may write `from`, which has the length of `bytes`.
    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()>;

    /// Fills device or pinned memory with random values, and waits for that. It does not wait for queued launches.
    ///
    /// # Safety
    /// No unfinished launch may touch `to`, and the back end must be one that can [`compile`](Self::compile).
    unsafe fn draw(&self, to: &Span, fill: &RandomFill) -> Result<()>;

    /// Starts a copy from pinned to device memory on [`StreamId::Feeds`]. It records no event, since a launch waits for
    /// that whole stream.
    ///
    /// # Safety
    /// The spans have one length, and no unfinished launch may touch `to`. Until the upload has
    /// finished, both must stay allocated and `from` must not be written.
    unsafe fn upload_feed(&self, from: &Span, to: &Span) -> Result<()>;

    /// Blocks until everything queued on [`StreamId::Feeds`] so far has finished.
    fn wait_for_feeds(&self) -> Result<()>;

    /// Makes the stream wait for the events in `after`, queues `ops` on it, and records an event behind them.
    ///
    /// A GPU cannot wait for an event of another kind of device, so the host waits for those. After an error, none of
    /// the ops is still running.
    ///
    /// # Safety
    /// Until the event is complete, the ops' memory stays allocated, and nothing else touches what they write.
    unsafe fn enqueue(&self, stream_id: StreamId, after: &[EventRef], ops: &[CopyOp]) -> Result<EventRef>;

    /// Records an event behind the work that is on the stream now.
    fn record_event(&self, stream_id: StreamId) -> Result<EventRef> {
        // SAFETY: nothing is copied.
        unsafe { self.enqueue(stream_id, &[], &[]) }
    }

    /// Makes later work on the stream wait for `events`.
    fn wait_events(&self, stream_id: StreamId, events: &[EventRef]) -> Result<()> {
        // SAFETY: nothing is copied.
        unsafe { self.enqueue(stream_id, events, &[]) }.map(drop)
    }

    /// On a GPU, makes a caller's `CUstream` the compute stream, behind all work on the present one.
    ///
    /// # Safety
    /// The stream lives until another takes its place.
    unsafe fn use_stream(&self, _stream: *mut c_void) -> Result<()> {
        Ok(())
    }

    /// Does once what each call of a driver would have to do for this thread, until the result is dropped. Until then, the
    /// thread must use no other device.
    fn batch_calls(&self) -> Result<Option<Box<dyn std::any::Any>>> {
        Ok(None)
    }

    /// Whether the device can read the caller's host memory at `address` by itself.
    fn is_pinned(&self, _address: usize) -> bool {
        false
    }

    /// Loads the kernel for [`OutputCopy`] ahead of time, so that no launch has to.
    fn prepare_output_copies(&self) -> Result<()> {
        Ok(())
    }

    /// A plan with collectives needs a `transport` of the variant that this back end uses.
    fn compile(&self, plan: Arc<Plan>, transport: Option<&Transport>) -> Result<Arc<dyn Program>>;
}

/// A plan's code, which all frames of a step share.
pub(crate) trait Program: Any + Send + Sync {
    /// Binds the code to memory. With an `order`, the launches run one by one in that order, and not as a graph.
    fn bind(self: Arc<Self>, bindings: Bindings, order: Option<&[usize]>) -> Result<Box<dyn Executable>>;

    /// Queues the cast of a parameter into its rounded copy. The cast runs even if the latch is set.
    ///
    /// # Safety
    /// As for [`Executable::launch`]. A launch of this program must follow, and the cast counts as part of that launch.
    unsafe fn recast(&self, from: &Span, to: &Span, dtype: DType) -> Result<()>;
}

/// A plan bound to the memory of one frame, or of each frame of a chain. Dropping it waits for its last launch.
pub(crate) trait Executable: Send + Sync {
    /// Binds the same code to a chain of frames. One launch of the result runs the plan on each of them in turn. The
    /// plan must have no collectives, and the frames no copy table.
    fn bind_chain(&self, chain: ChainBindings) -> Result<Box<dyn Executable>>;

    /// Has the next launch start with the copy of the input with this number from device memory, if it can.
    ///
    /// # Safety
    /// The last launch has finished, and `from` keeps its bytes until the next one has read them.
    unsafe fn copies_input(&self, _input: usize, _from: &Span, _to: &Span) -> bool {
        false
    }

    /// Queues one run of the plan. With `after_feeds`, it first waits for all feeds started so far. The launch counts
    /// as finished only once its `output_copies` are.
    ///
    /// # Safety
    /// Calls on one back end must not overlap. Until the launch has finished, the host must not touch the bound memory
    /// or the memory of the output copies, and must keep the latter allocated.
    unsafe fn launch(&self, after_feeds: bool, output_copies: &[OutputCopy]) -> Result<()>;

    /// Whether the last launch has finished.
    fn is_finished(&self) -> Result<bool>;

    /// Waits for the last launch.
    fn wait(&self) -> Result<()>;

    /// Stops the last launch, unless it has begun to commit or runs on a GPU. If that succeeds, it changes nothing.
    fn cancel(&self) -> bool {
        false
    }

    /// Starts to time the replays of the program, in every frame. No replay may be in flight. `buffer_multiple` scales
    /// CUPTI's device buffers.
    #[track_caller]
    fn start_timer(&self, buffer_multiple: usize) -> Result<Box<dyn Timer>>;

    /// The driver's description of the CUDA graph, in DOT.
    #[track_caller]
    fn driver_dot(&self) -> Result<String>;

    /// The host address ranges that the graph's memcpy nodes read, as the driver reports them.
    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>>;
}
