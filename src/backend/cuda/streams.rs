//! The streams of one engine, and its pool of events.

use std::any::Any;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use parking_lot::Mutex;

use super::driver::{CudaContext, call};
use super::handles::{CudaEvent, CudaFunction, CudaStream, NO_LATCH, kernel_params};
use super::program::load_kernels;
use crate::backend::{self, CopyOp, EventRef, OutputCopy, Span, StreamId};
use crate::base::{Error, Result, Site};
use crate::codegen::{CopyOutputArgs, GatherRowsArgs, Helper};

type EventPool = Arc<Mutex<Vec<CudaEvent>>>;

pub(super) struct CudaStreams {
    pub context: &'static CudaContext,
    /// The stream of all launches.
    compute: Mutex<Arc<CudaStream>>,
    pub feeds: Arc<CudaStream>,
    /// Copies that the host blocks on. They have their own stream, so that they do not wait for queued launches.
    pub blocking_copies: CudaStream,
    /// The remaining streams, the helper kernels and the events are created on first use.
    other_streams: Mutex<HashMap<StreamId, Arc<CudaStream>>>,
    helpers: Mutex<HashMap<Helper, Arc<CudaFunction>>>,
    event_pool: EventPool,
}

/// An event that returns to its pool when dropped. Recording it again does not affect a stream that already waits for
/// it.
struct PooledEvent {
    event: Option<CudaEvent>,
    pool: EventPool,
}

impl PooledEvent {
    fn event(&self) -> &CudaEvent {
        self.event.as_ref().expect("only dropping takes it")
    }
}

impl backend::Event for PooledEvent {
    /// Polls the event. `cuEventSynchronize` either spins on a core or wakes half a millisecond late. Sleeping in
    /// proportion to the time waited so far is late by about 1%.
    fn wait(&self) -> Result<()> {
        const SPIN_TIME: Duration = Duration::from_micros(100);
        const MAX_SLEEP: Duration = Duration::from_millis(1);
        let start = Instant::now();
        while !self.event().is_complete()? {
            match start.elapsed() {
                waited if waited < SPIN_TIME => std::thread::yield_now(),
                waited => std::thread::sleep((waited / 256).min(MAX_SLEEP)),
            }
        }
        Ok(())
    }

    fn is_complete(&self) -> Result<bool> {
        self.event().is_complete()
    }
}

impl Drop for PooledEvent {
    fn drop(&mut self) {
        self.pool.lock().extend(self.event.take());
    }
}

impl CudaStreams {
    pub fn new(context: &'static CudaContext) -> Result<Self> {
        let compute = Mutex::new(CudaStream::new(context)?.into());
        let feeds = CudaStream::new(context)?.into();
        let blocking_copies = CudaStream::new(context)?;
        Ok(Self {
            context,
            compute,
            feeds,
            blocking_copies,
            other_streams: Mutex::default(),
            helpers: Mutex::default(),
            event_pool: EventPool::default(),
        })
    }

    pub fn compute(&self) -> Arc<CudaStream> {
        self.compute.lock().clone()
    }

    /// # Safety
    /// As for [`Backend::use_stream`](backend::Backend::use_stream).
    pub unsafe fn use_for_launches(&self, raw: sys::CUstream) -> Result<()> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        self.context.bind()?;
        // SAFETY: the caller vouches for the stream, and the call writes one value.
        unsafe { call!(cuStreamIsCapturing(raw, &mut status))? };
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::CaptureInProgress { what: "a launch".to_owned(), at: Site::caller() });
        }
        let mut compute = self.compute.lock();
        if compute.raw() != raw {
            // SAFETY: as above. A borrowed handle destroys nothing when it is dropped.
            let stream = ManuallyDrop::into_inner(unsafe { CudaStream::borrowed(self.context, raw) });
            self.wait_events(&stream, &[self.record_event(&compute)?])?;
            *compute = Arc::new(stream);
        }
        Ok(())
    }

    fn stream(&self, stream_id: StreamId) -> Result<Arc<CudaStream>> {
        Ok(match (stream_id, self.other_streams.lock().entry(stream_id)) {
            (StreamId::Compute, _) => self.compute(),
            (StreamId::Feeds, _) => self.feeds.clone(),
            (_, Entry::Occupied(entry)) => entry.get().clone(),
            (_, Entry::Vacant(entry)) => entry.insert(CudaStream::new(self.context)?.into()).clone(),
        })
    }

    pub fn helper(&self, helper: Helper) -> Result<Arc<CudaFunction>> {
        Ok(match self.helpers.lock().entry(helper) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(load_kernels(&[helper.generate()], self)?.remove(0)).clone(),
        })
    }

    pub fn record_event(&self, stream: &CudaStream) -> Result<EventRef> {
        let idle = self.event_pool.lock().pop();
        let event = idle.map_or_else(|| CudaEvent::new(self.context), Ok)?;
        event.record(stream)?;
        Ok(Arc::new(PooledEvent { event: Some(event), pool: self.event_pool.clone() }))
    }

    /// Makes `stream` wait for `events`. The host waits for any that is not a CUDA event.
    pub fn wait_events(&self, stream: &CudaStream, events: &[EventRef]) -> Result<()> {
        self.context.bind()?;
        events.iter().try_for_each(|event| match (&**event as &dyn Any).downcast_ref::<PooledEvent>() {
            Some(pooled) => stream.wait_event(pooled.event()),
            None => event.wait(),
        })
    }

    /// # Safety
    /// As for [`Backend::enqueue`](backend::Backend::enqueue).
    pub unsafe fn enqueue(&self, stream_id: StreamId, after: &[EventRef], ops: &[CopyOp]) -> Result<EventRef> {
        let stream = self.stream(stream_id)?;
        self.wait_events(&stream, after)?;
        // SAFETY: passed on from the caller.
        let queued = ops.iter().try_for_each(|op| unsafe { self.enqueue_op(op, &stream) });
        queued.and_then(|()| self.record_event(&stream)).inspect_err(|_| _ = stream.wait())
    }

    /// # Safety
    /// The op's memory stays allocated while the stream may run it, and nothing else touches what it writes.
    pub unsafe fn enqueue_op(&self, op: &CopyOp, stream: &CudaStream) -> Result<()> {
        let address = |span: &Span| span.address() as u64;
        // SAFETY: with unified addressing the driver knows where each address lives. `args` are the gather kernel's.
        unsafe {
            match op {
                CopyOp::Memcpy { to, .. } | CopyOp::Zero(to) | CopyOp::Gather { to, .. } if to.len() == 0 => Ok(()),
                CopyOp::Memcpy { from, to } => call!(cuMemcpyAsync(address(to), address(from), to.len(), stream.raw())),
                CopyOp::Zero(to) => call!(cuMemsetD8Async(address(to), 0, to.len(), stream.raw())),
                CopyOp::Gather { table, indices, to } => {
                    let count = (indices.len() / size_of::<i64>()) as u64;
                    let row_bytes = to.len() as u64 / count;
                    let args = GatherRowsArgs {
                        table: address(table),
                        indices: address(indices),
                        result: address(to),
                        count,
                        row_bytes,
                    };
                    self.helper(Helper::GatherRows)?.launch(&kernel_params(NO_LATCH, args), stream)
                }
            }
        }
    }

    /// # Safety
    /// The launch that produces the outputs has just been queued on `stream`, and the copies' memory outlives that
    /// launch.
    pub unsafe fn copy_outputs(&self, output_copies: &[OutputCopy], latch: &Span, stream: &CudaStream) -> Result<()> {
        output_copies.iter().filter(|output_copy| output_copy.to.len() > 0).try_for_each(
            |copy @ OutputCopy { to, .. }| {
                let args = CopyOutputArgs::from(copy);
                let kernel = self.helper(Helper::CopyOutput)?;
                let blocks = to.len().div_ceil(16 * kernel.threads as usize).min(kernel.blocks as usize);
                // SAFETY: these are the kernel's arguments, and each of its threads loops over what is left.
                unsafe { kernel.launch_blocks(blocks as u32, &kernel_params(latch.address() as u64, args), stream) }
            },
        )
    }
}
