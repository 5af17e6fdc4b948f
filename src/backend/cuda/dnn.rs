//! Convolutions through cuDNN.
//!
//! Only its implicit-GEMM algorithms are used, in a fixed order of preference. They use no atomics, so results are
//! bitwise reproducible, and no Winograd or FFT transforms, so strict precision means what it does elsewhere.

use std::ffi::{CStr, OsString, c_char, c_int, c_void};
use std::ptr::null_mut;

use parking_lot::Mutex;

use super::blas::CublasLt;
use super::driver::{CudaContext, enter};
use super::handles::CudaStream;
use super::libraries::{LibrarySpec, Rejection, TURING, Version, functions, newest_usable_major};
use crate::base::{DType, Error, Result};
use crate::compile::{ArgList, ConvArgs, ConvKernel};
use crate::graph::{ConvLayout, ConvPart};

/// Any of the library's handles and descriptors, or a tensor's address.
type DnnHandle = *mut c_void;
type DnnDestroy = unsafe extern "C" fn(DnnHandle) -> c_int;

const LIBRARY: LibrarySpec =
    LibrarySpec { stem: "libcudnn", companion: None, pip: "nvidia-cudnn-cu", conda: "libcudnn" };
const MIN_VERSION: usize = 90_000;
/// 9.11.0.
const FIRST_WITHOUT_VOLTA: usize = 91_100;

functions!(Functions {
    cudnnGetVersion() -> usize;
    cudnnGetCudartVersion() -> usize;
    cudnnGetErrorString(c_int) -> *const c_char;
    cudnnCreate(*mut DnnHandle) -> c_int;
    cudnnSetStream(DnnHandle, DnnHandle) -> c_int;
    cudnnCreateTensorDescriptor(*mut DnnHandle) -> c_int;
    cudnnSetTensor4dDescriptor(DnnHandle, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnDestroyTensorDescriptor(DnnHandle) -> c_int;
    cudnnCreateFilterDescriptor(*mut DnnHandle) -> c_int;
    cudnnSetFilter4dDescriptor(DnnHandle, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnDestroyFilterDescriptor(DnnHandle) -> c_int;
    cudnnCreateConvolutionDescriptor(*mut DnnHandle) -> c_int;
    cudnnSetConvolution2dDescriptor(DnnHandle, c_int, c_int, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnSetConvolutionGroupCount(DnnHandle, c_int) -> c_int;
    cudnnSetConvolutionMathType(DnnHandle, c_int) -> c_int;
    cudnnDestroyConvolutionDescriptor(DnnHandle) -> c_int;
    cudnnGetConvolutionForwardWorkspaceSize(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, *mut usize
    ) -> c_int;
    cudnnGetConvolutionBackwardDataWorkspaceSize(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, *mut usize
    ) -> c_int;
    cudnnGetConvolutionBackwardFilterWorkspaceSize(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, *mut usize
    ) -> c_int;
    cudnnConvolutionForward(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, DnnHandle, usize, DnnHandle,
        DnnHandle, DnnHandle
    ) -> c_int;
    cudnnConvolutionBackwardData(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, DnnHandle, usize, DnnHandle,
        DnnHandle, DnnHandle
    ) -> c_int;
    cudnnConvolutionBackwardFilter(
        DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, DnnHandle, c_int, DnnHandle, usize, DnnHandle,
        DnnHandle, DnnHandle
    ) -> c_int;
});

/// The library, with a handle for one context. Like the context, it lives as long as the process.
pub(super) struct Cudnn {
    functions: Functions,
    /// The handle stores the stream of the next call, so only one thread may use it at a time. Lock it before
    /// [`enter`].
    handle: Mutex<usize>,
}

impl Cudnn {
    pub fn get(context: &'static CudaContext) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<(usize, &Cudnn)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some((_, dnn)) = loaded.iter().find(|(known, _)| *known == context.raw() as usize) {
            return Ok(dnn);
        }
        // cuDNN opens cuBLASLt by its bare name, which finds pip's copy only if that is loaded already.
        CublasLt::get(context)?;
        let functions =
            Functions::open(&LIBRARY, context.driver.major, context.gpu.capability, |name| std::env::var_os(name))?;
        let _exclusive = context.exclusive()?;
        let _entered = enter();
        let mut handle = null_mut();
        // SAFETY: it writes one handle, which is never destroyed.
        functions.check(unsafe { (functions.cudnnCreate)(&mut handle) }, "creating a handle")?;
        let dnn = Box::leak(Box::new(Self { functions, handle: Mutex::new(handle as usize) }));
        Ok(loaded.push_mut((context.raw() as usize, dnn)).1)
    }
}

impl Functions {
    fn open(
        spec: &LibrarySpec,
        major: u32,
        capability: u32,
        env_var: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let major = newest_usable_major(major, capability);
        spec.open(major, env_var, |library| {
            let functions = Self::load(library)?;
            // SAFETY: it takes nothing.
            let version = unsafe { (functions.cudnnGetVersion)() };
            // SAFETY: it takes nothing.
            let cuda = unsafe { (functions.cudnnGetCudartVersion)() } as u32;
            if version < MIN_VERSION {
                return Err(format!("it is version {version}, and cuDNN 9 is needed").into());
            }
            if capability < TURING && version >= FIRST_WITHOUT_VOLTA {
                let version = Version { major: version as u32 / 10_000, minor: version as u32 / 100 % 100 };
                let remedy = "cuDNN 9.11 has dropped Volta, so install an earlier one with \
                              `pip install 'nvidia-cudnn-cu12<9.11'` or `conda install -c conda-forge 'libcudnn<9.11'`";
                return Err(Rejection::LacksGpu { version, capability, remedy: remedy.to_owned() });
            }
            Ok((functions, Version { major: cuda / 1000, minor: cuda % 1000 / 10 }))
        })
    }

    fn check(&self, status: c_int, call: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let reason = unsafe { CStr::from_ptr((self.cudnnGetErrorString)(status)) }.to_string_lossy().into_owned();
        Err(Error::Backend { call: format!("cuDNN: {call}"), reason })
    }
}

struct DnnDescriptor {
    raw: usize,
    destroy: DnnDestroy,
}

impl DnnDescriptor {
    /// # Safety
    /// `create` and `destroy` are a pair.
    unsafe fn new(
        create: unsafe extern "C" fn(*mut DnnHandle) -> c_int,
        destroy: DnnDestroy,
        set: impl FnOnce(DnnHandle) -> bool,
    ) -> Option<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        (unsafe { create(&mut raw) } == 0).then(|| Self { raw: raw as usize, destroy }).filter(|_| set(raw))
    }
}

impl Drop for DnnDescriptor {
    fn drop(&mut self) {
        // SAFETY: `new` paired the descriptor with this function, and the library is never unloaded.
        unsafe { (self.destroy)(self.raw as DnnHandle) };
    }
}

pub(super) struct DnnConv {
    dnn: &'static Cudnn,
    part: ConvPart,
    is_double: bool,
    /// The descriptors of the two operands, the convolution and the result, in the order that every call takes them.
    descriptors: [DnnDescriptor; 4],
    algorithm: c_int,
    scratch: usize,
}

impl DnnConv {
    /// `None` if cuDNN cannot do it within `scratch` bytes.
    pub fn plan(dnn: &'static Cudnn, conv: &ConvKernel, scratch: usize) -> Option<Self> {
        const FLOAT: c_int = 0;
        const DOUBLE: c_int = 1;
        const HALF: c_int = 2;
        const BFLOAT16: c_int = 9;
        /// It allows TF32.
        const DEFAULT_MATH: c_int = 0;
        const TENSOR_OP_MATH: c_int = 1;
        const FMA_MATH: c_int = 3;
        const NCHW: c_int = 0;
        const NHWC: c_int = 1;
        const CORRELATION: c_int = 1;
        let f = &dnn.functions;
        let op = conv.op;
        let format = if op.layout == ConvLayout::ChannelsFirst { NCHW } else { NHWC };
        let (data, compute, math) = match conv.dtype {
            DType::F64 => (DOUBLE, DOUBLE, DEFAULT_MATH),
            DType::F16 => (HALF, FLOAT, TENSOR_OP_MATH),
            DType::BF16 => (BFLOAT16, FLOAT, TENSOR_OP_MATH),
            DType::F32 => (FLOAT, FLOAT, if conv.tf32 { DEFAULT_MATH } else { FMA_MATH }),
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("a convolution takes floats"),
        };
        let as_c_ints = |sizes: [usize; 4]| {
            c_int::try_from(sizes.iter().product::<usize>()).ok().map(|_| sizes.map(|size| size as c_int))
        };
        let input = as_c_ints(conv.input)?;
        let weight = as_c_ints(conv.weight)?;
        let output = as_c_ints(conv.output)?;
        let [padding, stride, dilation] =
            [op.padding, op.stride, op.dilation].map(|pair| pair.map(|value| value as c_int));
        // SAFETY: the descriptor is made, set and destroyed by the functions for tensors.
        let tensor = |[n, c, h, w]: [c_int; 4]| unsafe {
            let set = |raw| (f.cudnnSetTensor4dDescriptor)(raw, format, data, n, c, h, w) == 0;
            DnnDescriptor::new(f.cudnnCreateTensorDescriptor, f.cudnnDestroyTensorDescriptor, set)
        };
        let x = tensor(input)?;
        // SAFETY: the descriptor is made, set and destroyed by the functions for filters.
        let w = unsafe {
            let [k, c, r, s] = weight;
            let set = |raw| (f.cudnnSetFilter4dDescriptor)(raw, data, format, k, c, r, s) == 0;
            DnnDescriptor::new(f.cudnnCreateFilterDescriptor, f.cudnnDestroyFilterDescriptor, set)?
        };
        let y = tensor(output)?;
        // SAFETY: the descriptor is made, set and destroyed by the functions for convolutions.
        let convolution = unsafe {
            let [pad_h, pad_w] = padding;
            let [stride_h, stride_w] = stride;
            let [dilation_h, dilation_w] = dilation;
            let set = |raw| {
                (f.cudnnSetConvolution2dDescriptor)(
                    raw,
                    pad_h,
                    pad_w,
                    stride_h,
                    stride_w,
                    dilation_h,
                    dilation_w,
                    CORRELATION,
                    compute,
                ) == 0
                    && (f.cudnnSetConvolutionGroupCount)(raw, op.groups as c_int) == 0
                    && (f.cudnnSetConvolutionMathType)(raw, math) == 0
            };
            DnnDescriptor::new(f.cudnnCreateConvolutionDescriptor, f.cudnnDestroyConvolutionDescriptor, set)?
        };
        // Forward, 1 is `IMPLICIT_PRECOMP_GEMM` and 0 is `IMPLICIT_GEMM`. In both gradients, algorithm 0 uses atomics.
        let (descriptors, workspace_size, algorithms): (_, _, &[c_int]) = match op.part {
            ConvPart::Output => ([x, w, convolution, y], f.cudnnGetConvolutionForwardWorkspaceSize, &[1, 0]),
            ConvPart::Input => ([w, y, convolution, x], f.cudnnGetConvolutionBackwardDataWorkspaceSize, &[1]),
            ConvPart::Weight => ([x, y, convolution, w], f.cudnnGetConvolutionBackwardFilterWorkspaceSize, &[1]),
        };
        let handle = dnn.handle.lock();
        let _entered = enter();
        let [a, b, c, d] = descriptors.each_ref().map(|value| value.raw as DnnHandle);
        let algorithm = algorithms.iter().copied().find(|&algorithm| {
            let mut bytes = 0;
            // SAFETY: the descriptors are alive, and it writes one integer.
            let status = unsafe { workspace_size(*handle as DnnHandle, a, b, c, d, algorithm, &mut bytes) };
            tracing::debug!(?conv, algorithm, status, bytes, scratch, "cuDNN");

            status == 0 && bytes <= scratch
        })?;
        Some(Self { dnn, part: op.part, is_double: conv.dtype == DType::F64, descriptors, algorithm, scratch })
    }

    /// Queues the convolution on `stream`.
    ///
    /// # Safety
    /// `args` are those of a launch with this convolution, and stay allocated while it may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        let f = &self.dnn.functions;
        let args = ConvArgs::from_list(args);
        let [first, second, result, scratch] =
            [args.first, args.second, args.result, args.scratch].map(|address| address as DnnHandle);
        let [a, b, c, d] = self.descriptors.each_ref().map(|value| value.raw as DnnHandle);
        let mut double = [1.0_f64, 0.0];
        let mut single = [1.0_f32, 0.0];
        let [alpha, beta]: [DnnHandle; 2] =
            [0, 1].map(|i| if self.is_double { (&raw mut double[i]).cast() } else { (&raw mut single[i]).cast() });
        let run = match self.part {
            ConvPart::Output => f.cudnnConvolutionForward,
            ConvPart::Input => f.cudnnConvolutionBackwardData,
            ConvPart::Weight => f.cudnnConvolutionBackwardFilter,
        };
        let locked = self.dnn.handle.lock();
        let _entered = enter();
        let handle = *locked as DnnHandle;
        // SAFETY: `alpha` and `beta` are read during the call, and the caller vouches for the tensors. The handle
        // forgets the stream, which may be destroyed before the next call.
        unsafe {
            f.check((f.cudnnSetStream)(handle, stream.raw().cast()), "choosing a stream")?;
            let status =
                run(handle, alpha, a, first, b, second, c, self.algorithm, scratch, self.scratch, beta, d, result);
            (f.cudnnSetStream)(handle, null_mut());
            f.check(status, "launching a convolution")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::libraries::build_mock;
    use super::*;

    #[test]
    fn cudnn_9_11_is_passed_over_or_refused_for_volta() {
        const MOCK: LibrarySpec = LibrarySpec { stem: "librefrain_mock_cudnn", ..LIBRARY };
        let root = tempfile::tempdir().unwrap();
        let install = |folder: &str, version: usize| {
            let source = format!(
                "long cudnnGetVersion(void) {{ return {version}; }} long cudnnGetCudartVersion(void) {{ return 12090; }}"
            );
            build_mock(root.path(), &format!("{folder}/{}.so.9", MOCK.stem), &source, Functions::NAMES);
        };
        let version_for = |capability| {
            let functions =
                Functions::open(&MOCK, 13, capability, |name| (name == "CUDA_HOME").then(|| root.path().into()));
            // SAFETY: it takes nothing.
            functions.map(|functions| unsafe { (functions.cudnnGetVersion)() })
        };
        install("lib64", 91_100);
        let error = version_for(70).unwrap_err().to_string();
        assert!(
            ["version 9.11", "sm_70", "'nvidia-cudnn-cu12<9.11'"].iter().all(|word| error.contains(word)),
            "{error}"
        );
        install("lib", 91_002);
        assert_eq!([70, 75].map(version_for), [Ok(91_002), Ok(91_100)]);
    }
}
