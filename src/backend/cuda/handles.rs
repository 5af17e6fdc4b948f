//! RAII wrappers of the driver's handles.

use std::ffi::{CStr, CString};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::driver::{CudaContext, call, check, enter, is_cupti_attached};
use crate::base::{Error, Result};
use crate::codegen::{KernelSource, TensorMap};
use crate::compile::ArgList;

/// A handle that is destroyed when dropped. The driver lets any thread use one.
pub(super) struct DriverHandle<T> {
    raw: *mut T,
    destroy: unsafe fn(*mut T) -> sys::CUresult,
    context: &'static CudaContext,
}

// SAFETY: driver handles are not tied to a thread. Graphs, which are not thread-safe, are changed
// only through `&mut`, and an executable graph is launched under the engine's lock.
unsafe impl<T> Send for DriverHandle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for DriverHandle<T> {}

impl<T> DriverHandle<T> {
    /// # Safety
    /// On success, `create` must write a handle that `destroy` frees.
    pub unsafe fn create(
        context: &'static CudaContext,
        create: impl FnOnce(*mut *mut T) -> Result<()>,
        destroy: unsafe fn(*mut T) -> sys::CUresult,
    ) -> Result<Self> {
        let mut raw = null_mut();
        context.bind().and_then(|()| create(&mut raw))?;
        Ok(Self { raw, destroy, context })
    }

    /// Wraps a handle that someone else owns, and never destroys it.
    ///
    /// # Safety
    /// The handle belongs to `context`, and outlives the result.
    pub unsafe fn borrowed(context: &'static CudaContext, raw: *mut T) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self { raw, destroy: |_| sys::CUresult::CUDA_SUCCESS, context })
    }

    /// Gives the handle up without destroying it. The driver refuses any later call on it.
    pub fn forget(&mut self) {
        self.raw = null_mut();
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

impl<T> Drop for DriverHandle<T> {
    fn drop(&mut self) {
        if self.raw.is_null() {
            return;
        }
        // SAFETY: `create` paired the handle with this function, and this is its only owner.
        self.context.release(|| unsafe { (self.destroy)(self.raw) });
    }
}

pub(super) type CudaStream = DriverHandle<sys::CUstream_st>;
pub(super) type CudaEvent = DriverHandle<sys::CUevent_st>;
pub(super) type Module = DriverHandle<sys::CUmod_st>;

impl CudaStream {
    /// A non-blocking stream: it does not wait for the default stream, so other CUDA code cannot stall it.
    pub fn new(context: &'static CudaContext) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { Self::create(context, |raw| call!(cuStreamCreate(raw, flags)), sys::cuStreamDestroy_v2) }
    }

    pub fn wait(&self) -> Result<()> {
        self.context.bind()?;
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw)) }
    }

    /// Makes later work on this stream wait for what `event` has recorded.
    pub fn wait_event(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }
}

impl CudaEvent {
    pub fn new(context: &'static CudaContext) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the two calls are a pair.
        unsafe { Self::create(context, |raw| call!(cuEventCreate(raw, flags)), sys::cuEventDestroy_v2) }
    }

    pub fn record(&self, stream: &CudaStream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.raw, stream.raw)) }
    }

    pub fn is_complete(&self) -> Result<bool> {
        self.context.bind()?;
        let _entered = enter();
        // SAFETY: the event is alive.
        match unsafe { sys::cuEventQuery(self.raw) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "cuEventQuery").map(|()| true),
        }
    }

    pub fn wait(&self) -> Result<()> {
        self.context.bind()?;
        // With CUPTI attached, a blocking wait would hold the driver lock and stall all other threads, so poll first.
        while is_cupti_attached() && !self.is_complete()? {
            std::thread::yield_now();
        }
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw)) }
    }
}

/// A loaded kernel, with its launch shape.
pub(super) struct CudaFunction {
    _module: Module,
    raw: usize,
    pub blocks: u32,
    pub threads: u32,
    /// The bytes of dynamic shared memory.
    pub shared: u32,
    pub is_cooperative: bool,
    tensor_maps: Vec<TensorMap>,
}

impl CudaFunction {
    /// # Safety
    /// `cubin` is a complete cubin that NVRTC compiled from `source`.
    pub unsafe fn load(context: &'static CudaContext, cubin: &[u8], source: &KernelSource) -> Result<Self> {
        let blocks = i32::try_from(source.blocks).map_err(|_| Error::Backend {
            call: format!("launching {}", source.name),
            reason: format!("it needs {} blocks, and a grid holds fewer than 2^31", source.blocks),
        })? as u32;
        let name = CString::new(&*source.name).expect("generated names are plain");
        let threads = source.threads as u32;
        // SAFETY: passed on from the caller.
        unsafe {
            Self::named(context, cubin, &name, source.shared_bytes as u32).map(|function| Self {
                blocks,
                threads,
                is_cooperative: source.is_cooperative,
                tensor_maps: source.tensor_maps.clone(),
                ..function
            })
        }
    }

    /// Loads a kernel by name, with a launch shape of one block of one thread.
    ///
    /// # Safety
    /// `cubin` is a complete cubin.
    pub unsafe fn named(context: &'static CudaContext, cubin: &[u8], name: &CStr, shared: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the driver copies the image, and the function lives as long as its module.
        unsafe {
            let load = |raw| context.exclusive().and_then(|_guard| call!(cuModuleLoadData(raw, cubin.as_ptr().cast())));
            let module = Module::create(context, load, sys::cuModuleUnload)?;
            call!(cuModuleGetFunction(&mut raw, module.raw, name.as_ptr()))?;
            if shared > 0 {
                let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                call!(cuFuncSetAttribute(raw, limit, shared as i32))?;
            }
            let (raw, tensor_maps) = (raw as usize, Vec::new());
            Ok(Self { _module: module, raw, blocks: 1, threads: 1, shared, is_cooperative: false, tensor_maps })
        }
    }

    /// # Safety
    /// `args` is the kernel's first parameter, a struct of 64-bit words. The memory that it points at stays valid while
    /// the kernel may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.launch_blocks(self.blocks, args, stream) }
    }

    /// # Safety
    /// As for [`launch`](Self::launch), for a kernel that works with any number of blocks.
    pub unsafe fn launch_blocks(&self, blocks: u32, args: &[u64], stream: &CudaStream) -> Result<()> {
        let &Self { threads, shared, .. } = self;
        let maps = self.tensor_maps(args)?;
        let mut pointers = [args.as_ptr().cast_mut().cast(), maps.as_ptr().cast_mut().cast()];
        let function = self.raw();
        let args = pointers.as_mut_ptr();
        // SAFETY: the driver copies the argument during the call.
        unsafe {
            if self.is_cooperative {
                return call!(cuLaunchCooperativeKernel(
                    function, blocks, 1, 1, threads, 1, 1, shared, stream.raw, args
                ));
            }
            call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, shared, stream.raw, args, null_mut()))
        }
    }

    /// The kernel's second parameter, for a launch with this first one.
    pub fn tensor_maps(&self, params: &[u64]) -> Result<Vec<sys::CUtensorMap>> {
        let encode = |map: &TensorMap| {
            let mut encoded = sys::CUtensorMap { opaque: [0; 16] };
            let [matrices, matrix_bytes] = map.stack.unwrap_or_default();
            // SAFETY: each list has an entry for each axis, or but the first for the strides. No device memory is touched.
            unsafe {
                call!(cuTensorMapEncodeTiled(
                    &mut encoded,
                    sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                    if map.stack.is_some() { 3 } else { 2 },
                    params[1 + map.arg] as *mut _,
                    [map.sizes[0], map.sizes[1], matrices].map(|size| size as u64).as_ptr(),
                    [map.row_bytes as u64, matrix_bytes as u64].as_ptr(),
                    [64, map.box_rows as u32, 1].as_ptr(),
                    [1; 3].as_ptr(),
                    sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                    sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
                ))
            }
            .map(|()| encoded)
        };
        self.tensor_maps.iter().map(encode).collect()
    }

    pub fn raw(&self) -> sys::CUfunction {
        self.raw as sys::CUfunction
    }
}

/// What stands for the latch's address in the parameters of a kernel that does not use the latch.
pub(super) const NO_LATCH: u64 = 0;

/// The parameters of a generated kernel: the latch's address, and then its own arguments.
pub(super) fn kernel_params(latch: u64, args: impl ArgList<u64>) -> Vec<u64> {
    [vec![latch], args.into_list()].concat()
}
