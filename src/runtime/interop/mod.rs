//! Working with other CUDA code. These are the only `unsafe` calls in the public API.
//!
//! - this file: custom kernels, and running on the caller's streams or in the caller's CUDA graphs
//! - `external_launch`: what the engine remembers of a launch in a caller's graph
//!
//! A stream is a `CUstream` of the primary context of the engine's GPU. With cudarc that is `stream.cu_stream().cast()`.

mod external_launch;

use std::ffi::c_void;
use std::sync::Arc;

pub(super) use self::external_launch::ExternalLaunch;
use crate::backend::cuda::ExternalStream;
use crate::backend::{Bindings, CopyOp, Place, StreamId, latch};
use crate::base::{Error, Result};
use crate::graph::{CustomOp, Kernel, OnGpu, is_reserved};
use crate::runtime::memory::{BufferAccess, TrackedBuffer};
use crate::runtime::{DeviceTensor, Run, Step};

impl CustomOp {
    /// Has `kernel` compute the op on a GPU.
    ///
    /// # Safety
    /// The kernel takes the arguments that [`Kernel::new`] describes, and ends. It only reads its inputs, writes every
    /// element of its outputs with a value of their type, and touches no other memory. All of that holds for any bytes in
    /// the inputs, since it may also run in a launch that has failed a check, or in a `when` block that is not taken.
    pub unsafe fn kernel(self, kernel: Kernel) -> Self {
        self.with(|op| op.gpu = Some(OnGpu::Kernel(kernel)))
    }

    /// Has whatever `work` queues compute the op on a GPU. It is given a `CUstream`, and the address of each input and then
    /// of each output. What it queues is captured into the step's graph, so it is called a few times during the build,
    /// and not at each replay. With [`Execution::Stream`](crate::Execution::Stream) it is called at each replay.
    ///
    /// # Safety
    /// What `work` queues keeps to the rules of [`kernel`](Self::kernel), but may use memory and code that `work` owns.
    /// It only queues work on that stream: it does not wait, allocate, or call Refrain.
    pub unsafe fn stream_work(
        self,
        work: impl Fn(*mut c_void, &[u64]) -> Result<(), Box<dyn std::error::Error>> + Send + Sync + 'static,
    ) -> Self {
        self.with(|op| op.gpu = Some(OnGpu::StreamWork(Arc::new(work))))
    }
}

impl DeviceTensor {
    /// Lends the tensor to a `CUstream` of yours. `work` is given its address. What it queues on `stream` follows every
    /// earlier use of the tensor, and every later use follows that.
    ///
    /// # Safety
    /// `stream` is a live stream. Only what `work` queues on it uses the address, stays within the tensor, and stores values
    /// of its type.
    #[track_caller]
    pub unsafe fn on_stream<R>(&mut self, stream: *mut c_void, work: impl FnOnce(u64) -> R) -> Result<R> {
        let engine = self.engine();
        let buffer = &self.buffer;
        engine.ensure_alive()?;
        // SAFETY: passed on from the caller.
        let stream = unsafe { ExternalStream::new(engine.backend(), stream, "on_stream", false)? };
        stream.wait_events(&buffer.dependencies(BufferAccess::Write))?;
        // Even if `work` panics, later uses of the tensor must wait for what it has queued.
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(buffer.span.address() as u64)));
        // Another thread's replay may have written the tensor meanwhile.
        let event = TrackedBuffer::enqueue_ordered(StreamId::Compute, &[], &[buffer], |events| {
            stream.wait_events(&events).and_then(|()| stream.record_event())
        });
        let kept_alive = event.map(|event| engine.0.transfers.keep_alive_until(event, buffer.span.clone()));
        let result = result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        kept_alive.map(|()| result)
    }
}

impl Step {
    /// [`replay`](Self::replay), as if on a `CUstream` of yours: the launch follows the work that is on `stream` now, and
    /// later work on it follows the launch. A stream that is being captured gives [`Error::CaptureInProgress`].
    ///
    /// # Safety
    /// `stream` is a live stream.
    #[track_caller]
    pub unsafe fn replay_on(&mut self, stream: *mut c_void) -> Result<Run> {
        let engine = self.engine.clone();
        engine.ensure_alive()?;
        // SAFETY: passed on from the caller.
        let stream = unsafe { ExternalStream::new(engine.backend(), stream, "replay_on", false)? };
        engine.backend().wait_events(StreamId::Compute, &[stream.record_event()?])?;
        let run = self.replay()?;
        stream.wait_events(&[engine.backend().record_event(StreamId::Compute)?]).map(|()| run)
    }

    /// Adds one launch of the step to the capture that `stream`, a `CUstream` of yours, is in. The step stays as it was.
    ///
    /// Each launch of your graph uses the scalars as they are now. It reads the tensors that were given to
    /// [`feed_device`](Self::feed_device) and writes those that were given to [`output_to`](Self::output_to), which every
    /// input and output needs. Your graph keeps all of that alive, with the step's code and variables, so the step and
    /// the engine may be dropped.
    ///
    /// After a failed check, this part of your graph changes nothing until [`Engine::sync`](crate::Engine::sync), or a
    /// call like it, has returned the error. That names launch 0.
    ///
    /// # Safety
    /// `stream` is a live stream. No launch of your graph overlaps another, or any work of the engine or on those tensors:
    /// call [`sync_all`](crate::Engine::sync_all) before one, and wait for it before you use the engine again.
    #[track_caller]
    pub unsafe fn record_into(&mut self, stream: *mut c_void) -> Result<()> {
        const WHAT: &str = "record_into";
        let engine = &self.engine;
        let plan = &self.ring.plan;
        let allocator = &self.engine.0.allocator;
        engine.ensure_alive()?;
        // SAFETY: passed on from the caller.
        let stream = unsafe { ExternalStream::new(engine.backend(), stream, WHAT, true)? };
        if self.ring.has_collectives {
            return Err(Error::argument(WHAT, "the step has collectives, which would run with no timeout there"));
        }
        if let Some((port, _)) = plan.trace.inputs.iter().zip(&self.device_feeds).find(|(_, source)| source.is_none()) {
            return Err(Error::argument(
                WHAT,
                format!("input {:?} is not on the device; use `feed_device`", port.name),
            ));
        }
        let mut outputs = plan.trace.outputs.iter().enumerate().filter(|(_, (port, _))| !is_reserved(&port.name));
        if let Some((_, (port, _))) = outputs.find(|(number, _)| !self.targets.contains_key(number)) {
            return Err(Error::argument(
                WHAT,
                format!("output {:?} has no place on the device; use `output_to`", port.name),
            ));
        }
        let scalars = self.scalars()?;

        let bindings = Bindings {
            host: allocator.pinned.alloc_zeroed(plan.frame.host_bytes)?,
            frame: allocator.alloc_unpooled(Place::Device, plan.frame.device_bytes)?,
            // A separate latch: the queue must not find the engine's latch set by a launch that it did not start.
            latch: allocator.alloc_device_copy_of(&[0; latch::BYTES])?,
            ..self.ring.frames[0].bindings.clone()
        };
        // SAFETY: the slot is new.
        unsafe { bindings.host.store(plan.frame.upload.start, scalars) };
        let feeds = self.device_feeds.iter().flatten().zip(&plan.frame.inputs);
        let feeds =
            feeds.map(|(from, &input)| CopyOp::Memcpy { from: from.clone(), to: bindings.io_span(input, from.len()) });
        let feeds = feeds.collect();
        let output_copies = self.ring.output_copies(&bindings, &self.targets);
        let (external, graph_token) = ExternalLaunch::new(plan.clone(), bindings.latch.clone());
        engine.queue()?.external_launches.push(external);
        // SAFETY: the program is this engine's, and the caller promises that nothing else uses its memory meanwhile.
        unsafe { stream.capture_launch(self.ring.program.clone(), bindings, feeds, output_copies, graph_token) }
    }
}
