//! The CUDA back end: NVRTC for generated kernels, cuBLASLt for matmuls, cuDNN for convolutions, and explicitly built
//! graphs.
//!
//! - `driver`, `handles`, `streams`: the driver API, its handles, and an engine's streams
//! - `search_path`, `libraries`: find and load NVIDIA's libraries, which `nvrtc`, `blas`, `dnn`, `nccl` and `cupti` wrap
//! - `program`, `custom`, `cache`: a plan's compiled code, users' ops, and the kernel cache on disk
//! - `executable`, `graph`, `conditional`, `memsets`: building and launching a plan's CUDA graph
//! - `chain`: one CUDA graph for several replays
//! - `external_stream`: running on a caller's stream, or recording into a caller's graph
//! - `timer`, `nodes`: matching CUPTI's records to launches
//!
//! All libraries are loaded at run time, so the crate builds and runs without them.

mod blas;
mod build;
mod cache;
mod chain;
mod conditional;
mod copy_table;
mod cupti;
mod custom;
mod dnn;
mod driver;
mod executable;
mod external_stream;
mod graph;
mod handles;
mod libraries;
mod memsets;
mod nccl;
mod nodes;
mod nvrtc;
mod program;
mod search_path;
mod streams;
mod timer;

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys;

pub(crate) use self::cupti::scale_trace_buffers;
use self::driver::{CudaContext, call};
pub(crate) use self::driver::{describe, device_count, overtake_stuck_calls};
pub(crate) use self::external_stream::ExternalStream;
#[cfg(feature = "aten")]
pub use self::external_stream::add_to_capture;
use self::graph::CudaGraph;
#[cfg(test)]
pub(crate) use self::graph::DURING_CAPTURE;
use self::handles::{NO_LATCH, kernel_params};
pub(crate) use self::nccl::{Communicator, unique_id};
pub(crate) use self::nvrtc::cross_compile;
use self::program::CudaProgram;
#[cfg(test)]
pub(crate) use self::program::WITHOUT_CUBLAS_ALGORITHMS;
#[cfg(feature = "aten")]
pub use self::search_path::prefer_libraries_in;
use self::streams::CudaStreams;
use super::{Backend, CopyOp, EventRef, Memory, Place, Program, Span, StreamId, Transport};
use crate::base::{Error, RandomFill, Result};
use crate::codegen::{DrawArgs, Helper};
use crate::compile::{Machine, Plan};

pub(crate) struct Cuda(Arc<CudaStreams>);

impl Cuda {
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self(Arc::new(CudaStreams::new(CudaContext::get(ordinal)?)?)))
    }
}

impl Backend for Cuda {
    fn machine(&self) -> Machine {
        Machine::Gpu(self.0.context.gpu)
    }

    fn capacity(&self) -> Result<[usize; 2]> {
        self.0.context.bind().and_then(|()| self.0.context.capacity())
    }

    fn allocate(&self, place: Place, bytes: usize) -> Result<Memory> {
        let context = self.0.context;
        let _exclusive = context.exclusive()?;
        let mut device = 0;
        let mut host = std::ptr::null_mut();
        // SAFETY: each call only writes the pointer that it is given.
        let status = unsafe {
            let _entered = driver::enter();
            match place {
                Place::Device => sys::cuMemAlloc_v2(&mut device, bytes),
                // With unified addressing, kernels reach this memory at its host address.
                Place::Pinned => sys::cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP),
            }
        };
        if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let available = if place == Place::Device { context.capacity()?[0] } else { 0 };
            return Err(Error::out_of_memory(bytes, available));
        }
        driver::check(status, "allocating memory")?;
        let address = if place == Place::Device { device as usize } else { host as usize };
        Ok(Memory::new(place, address, bytes, move || {
            // SAFETY: `Memory` calls this once, and whoever queued work on the memory has waited for that work.
            context.release(|| unsafe {
                match place {
                    Place::Device => sys::cuMemFree_v2(address as u64),
                    Place::Pinned => sys::cuMemFreeHost(address as *mut _),
                }
            });
        }))
    }

    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()> {
        if to.place() == Place::Pinned {
            // SAFETY: it is host memory, and the caller promises that it is idle.
            unsafe { to.store(0, bytes) };
            return Ok(());
        }
        self.0.context.bind()?;
        // SAFETY: `to` has room for `bytes`, which outlive the wait below.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                to.address() as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.0.blocking_copies.raw()
            ))?
        };
        self.0.blocking_copies.wait()
    }

    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        if from.place() == Place::Pinned {
            // SAFETY: as in `write`.
            bytes.copy_from_slice(unsafe { from.bytes() });
            return Ok(());
        }
        self.0.context.bind()?;
        // SAFETY: `from` holds as many bytes as `bytes`, which outlive the wait below.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                from.address() as u64,
                bytes.len(),
                self.0.blocking_copies.raw()
            ))?
        };
        self.0.blocking_copies.wait()
    }

    unsafe fn draw(&self, to: &Span, fill: &RandomFill) -> Result<()> {
        let kernel = self.0.helper(Helper::Draw)?;
        let args = DrawArgs::new(to.address() as u64, to.len(), fill);
        self.0.context.bind()?;
        let stream = &self.0.blocking_copies;
        // It is a graph of one node. With driver 580, direct launches just before a step's graphs were instantiated made
        // the benchmarks' GRU 9% slower at every replay.
        let mut graph = CudaGraph::new(self.0.context)?;
        // SAFETY: these are the kernel's arguments. It and `to` outlive the wait below, as the instance does.
        unsafe {
            graph.add_kernel(&kernel, &kernel_params(NO_LATCH, args), &[])?;
            let instance = graph.instantiate(stream)?;
            call!(cuGraphLaunch(instance.raw(), stream.raw()))?;
            stream.wait()
        }
    }

    unsafe fn upload_feed(&self, from: &Span, to: &Span) -> Result<()> {
        self.0.context.bind()?;
        // SAFETY: the caller keeps both spans allocated until the copy has finished.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(to.address() as u64, from.address() as *const _, from.len(), self.0.feeds.raw()))
        }
    }

    fn wait_for_feeds(&self) -> Result<()> {
        self.0.feeds.wait()
    }

    unsafe fn enqueue(&self, stream_id: StreamId, after: &[EventRef], ops: &[CopyOp]) -> Result<EventRef> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.enqueue(stream_id, after, ops) }
    }

    unsafe fn use_stream(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.use_for_launches(stream.cast()) }
    }

    fn batch_calls(&self) -> Result<Option<Box<dyn std::any::Any>>> {
        Ok(Some(Box::new(driver::CallBatch::begin(self.0.context)?)))
    }

    fn is_pinned(&self, address: usize) -> bool {
        let mut kind = 0_u32;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
        // SAFETY: it writes one integer. For memory that the driver does not know, it fails.
        let known = unsafe { call!(cuPointerGetAttribute((&raw mut kind).cast(), attribute, address as u64)) };
        known.is_ok() && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
    }

    fn prepare_output_copies(&self) -> Result<()> {
        self.0.helper(Helper::CopyOutput).map(drop)
    }

    fn compile(&self, plan: Arc<Plan>, transport: Option<&Transport>) -> Result<Arc<dyn Program>> {
        let communicator = if let Some(Transport::Nccl(communicator)) = transport { Some(communicator) } else { None };
        Ok(Arc::new(CudaProgram::new(plan, self.0.clone(), communicator)?))
    }
}
