//! A custom op on a GPU: the user's kernel, or work that their closure queues on a stream.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use super::driver::{self, CudaContext, call};
use super::handles::{CudaFunction, CudaStream};
use super::nvrtc::Nvrtc;
use crate::base::{Result, panic_text};
use crate::graph::{Custom, Kernel, OnGpu};

pub(super) struct CudaCustomOp {
    op: Custom,
    function: Option<CudaFunction>,
}

/// The cubin of an op's kernel, if it has one.
pub(super) fn compile(op: &Custom, major: u32, capability: u32) -> Result<Option<(&Kernel, Vec<u8>)>> {
    let Some(OnGpu::Kernel(kernel)) = &op.gpu else { return Ok(None) };
    let cubin = Nvrtc::get(major, capability)?.build_custom(&kernel.source, capability);
    Ok(Some((kernel, cubin.map_err(|error| op.failure(error))?)))
}

impl CudaCustomOp {
    pub fn new(op: &Custom, context: &'static CudaContext) -> Result<Self> {
        if op.gpu.is_none() {
            return Err(op.failure("it has only a CPU version; give it a `kernel` or `stream_work`"));
        }
        let function = compile(op, context.driver.major, context.gpu.capability)?.map(|(kernel, cubin)| {
            let entry = CString::new(&*kernel.entry).map_err(|error| op.failure(error))?;
            // SAFETY: the cubin comes from NVRTC, or from a cache entry whose digest matched.
            unsafe { CudaFunction::named(context, &cubin, &entry, kernel.shared_bytes) }.map_err(|error| {
                op.failure(format!("{error}; it needs an `extern \"C\" __global__` function {entry:?}"))
            })
        });
        Ok(Self { op: op.clone(), function: function.transpose()? })
    }

    /// # Safety
    /// `args` are those of a launch of the op, and stay allocated while it may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        let launched = match (&self.op.gpu, &self.function) {
            (Some(OnGpu::Kernel(kernel)), Some(function)) => {
                let all = args.iter().chain(bytemuck::cast_slice::<i64, u64>(&kernel.numbers));
                let mut pointers: Vec<_> = all.map(|arg| std::ptr::from_ref(arg).cast_mut().cast()).collect();
                let [x, y, z] = kernel.grid;
                let [i, j, k] = kernel.block;
                let shared = kernel.shared_bytes;
                let function = function.raw();
                let args = pointers.as_mut_ptr();
                // SAFETY: whoever gave the op its kernel has vouched for these arguments and this shape.
                unsafe { call!(cuLaunchKernel(function, x, y, z, i, j, k, shared, stream.raw(), args, null_mut())) }
                    .map_err(|error| error.to_string())
            }
            (Some(OnGpu::StreamWork(work)), _) => {
                // A panic must not leave the stream capturing.
                let _entered = driver::enter();
                match catch_unwind(AssertUnwindSafe(|| work(stream.raw().cast(), args))) {
                    Ok(result) => result.map_err(|error| error.to_string()),
                    Err(payload) => Err(format!("it panicked: {}", panic_text(&*payload))),
                }
            }
            _ => unreachable!("`new` has loaded the kernel"),
        };
        launched.map_err(|reason| self.op.failure(reason))
    }
}
