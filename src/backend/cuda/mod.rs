//! The CUDA back end: NVRTC for generated kernels, cuBLASLt for products, cuDNN for convolutions, and explicit graphs.
//!
//! All libraries are loaded at run time, so the crate builds and runs without them.

mod blas;
mod cache;
mod conditional;
mod cupti;
mod dnn;
mod driver;
mod executable;
mod graph;
mod handles;
mod libraries;
mod nodes;
mod nvrtc;
mod program;
mod timer;

use std::sync::Arc;

use cudarc::driver::sys;

pub(crate) use self::cupti::scale_trace_buffers;
use self::driver::{Context, call};
pub(crate) use self::driver::{describe, device_count};
#[cfg(test)]
pub(crate) use self::graph::DURING_CAPTURE;
use self::handles::Stream;
pub(crate) use self::nvrtc::cross_compile;
use self::program::CudaProgram;
use super::{Backend, Memory, Place, Program, Span};
use crate::base::{Error, Result};
use crate::compile::{Plan, Target};

/// The streams of one engine.
struct Streams {
    context: &'static Context,
    /// Every launch, in order.
    queue: Stream,
    uploads: Stream,
    /// Copies that the host waits for, which must not wait for the queue in turn.
    transfers: Stream,
}

pub(crate) struct Cuda(Arc<Streams>);

impl Cuda {
    pub fn new(ordinal: usize) -> Result<Self> {
        let context = Context::get(ordinal)?;
        let (queue, uploads, transfers) = (Stream::new(context)?, Stream::new(context)?, Stream::new(context)?);
        Ok(Self(Arc::new(Streams { context, queue, uploads, transfers })))
    }
}

impl Backend for Cuda {
    fn target(&self) -> Target {
        Target::Sm(self.0.context.capability)
    }

    fn allocate(&self, place: Place, bytes: usize) -> Result<Memory> {
        let context = self.0.context;
        let _exclusive = context.exclusive()?;
        let (mut device, mut host) = (0, std::ptr::null_mut());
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
            let available = if place == Place::Device { context.free_bytes()? } else { 0 };
            return Err(Error::OutOfMemory { needed: bytes, available });
        }
        driver::check(status, "allocating memory")?;
        let address = if place == Place::Device { device as usize } else { host as usize };
        Ok(Memory::new(address, bytes, move || {
            // SAFETY: `Memory` calls this once, and whatever queued work on it has waited for that.
            context.release(|| unsafe {
                match place {
                    Place::Device => sys::cuMemFree_v2(address as u64),
                    Place::Pinned => sys::cuMemFreeHost(address as *mut _),
                }
            });
        }))
    }

    unsafe fn write(&self, to: &Span, bytes: &[u8]) -> Result<()> {
        self.0.context.bind()?;
        // SAFETY: `to` has room for `bytes`, which outlive the wait below.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                to.address() as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.0.transfers.raw()
            ))?
        };
        self.0.transfers.wait()
    }

    unsafe fn read(&self, from: &Span, bytes: &mut [u8]) -> Result<()> {
        self.0.context.bind()?;
        // SAFETY: `from` holds as many bytes as `bytes`, which outlive the wait below.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                from.address() as u64,
                bytes.len(),
                self.0.transfers.raw()
            ))?
        };
        self.0.transfers.wait()
    }

    unsafe fn upload(&self, from: &Span, to: &Span) -> Result<()> {
        self.0.context.bind()?;
        // SAFETY: the caller keeps both spans allocated until the copy has finished.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                to.address() as u64,
                from.address() as *const _,
                from.len(),
                self.0.uploads.raw()
            ))
        }
    }

    fn finish_uploads(&self) -> Result<()> {
        self.0.uploads.wait()
    }

    fn compile(&self, plan: Arc<Plan>) -> Result<Arc<dyn Program>> {
        Ok(Arc::new(CudaProgram::new(plan, self.0.clone())?))
    }
}
