//! Convolutions through cuDNN.
//!
//! Only its implicit GEMMs are used, in a fixed order of preference. They sum without atomics, so equal runs give
//! equal bits, and without Winograd's or Fourier's transforms, so strict precision means what it does elsewhere.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use parking_lot::Mutex;

use super::blas::Blas;
use super::driver::{CudaContext, enter};
use super::handles::CudaStream;
use super::libraries::{LibrarySpec, Version, functions};
use crate::base::{DType, Error, Result};
use crate::compile::Convolution;
use crate::graph::ConvPart;

/// Any of the library's handles and descriptors, or a tensor's address.
type Raw = *mut c_void;
type Destroy = unsafe extern "C" fn(Raw) -> c_int;

const OLDEST: usize = 90_000;

functions!(Functions {
    cudnnGetVersion() -> usize;
    cudnnGetCudartVersion() -> usize;
    cudnnGetErrorString(c_int) -> *const c_char;
    cudnnCreate(*mut Raw) -> c_int;
    cudnnSetStream(Raw, Raw) -> c_int;
    cudnnCreateTensorDescriptor(*mut Raw) -> c_int;
    cudnnSetTensor4dDescriptor(Raw, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnDestroyTensorDescriptor(Raw) -> c_int;
    cudnnCreateFilterDescriptor(*mut Raw) -> c_int;
    cudnnSetFilter4dDescriptor(Raw, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnDestroyFilterDescriptor(Raw) -> c_int;
    cudnnCreateConvolutionDescriptor(*mut Raw) -> c_int;
    cudnnSetConvolution2dDescriptor(Raw, c_int, c_int, c_int, c_int, c_int, c_int, c_int, c_int) -> c_int;
    cudnnSetConvolutionGroupCount(Raw, c_int) -> c_int;
    cudnnSetConvolutionMathType(Raw, c_int) -> c_int;
    cudnnDestroyConvolutionDescriptor(Raw) -> c_int;
    cudnnGetConvolutionForwardWorkspaceSize(Raw, Raw, Raw, Raw, Raw, c_int, *mut usize) -> c_int;
    cudnnGetConvolutionBackwardDataWorkspaceSize(Raw, Raw, Raw, Raw, Raw, c_int, *mut usize) -> c_int;
    cudnnGetConvolutionBackwardFilterWorkspaceSize(Raw, Raw, Raw, Raw, Raw, c_int, *mut usize) -> c_int;
    cudnnConvolutionForward(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, Raw, usize, Raw, Raw, Raw) -> c_int;
    cudnnConvolutionBackwardData(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, Raw, usize, Raw, Raw, Raw) -> c_int;
    cudnnConvolutionBackwardFilter(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, Raw, usize, Raw, Raw, Raw) -> c_int;
});

/// The library, with a handle for one context. Like the context, it lives as long as the process.
pub(super) struct Dnn {
    functions: Functions,
    /// It holds the stream of the next call, so one thread has it at a time. It is taken before [`enter`].
    handle: Mutex<usize>,
}

impl Dnn {
    pub fn get(context: &'static CudaContext) -> Result<&'static Self> {
        const WANTED: LibrarySpec =
            LibrarySpec { stem: "libcudnn", companion: None, pip: "nvidia-cudnn-cu", conda: "libcudnn" };
        static LOADED: Mutex<BTreeMap<usize, &Dnn>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock();
        if let Some(dnn) = loaded.get(&(context.raw() as usize)) {
            return Ok(dnn);
        }
        // It opens cuBLASLt by its bare name, which finds pip's only once that is loaded.
        Blas::get(context)?;
        let functions = WANTED.open(
            context.driver.major,
            |name| std::env::var_os(name),
            |library| {
                let functions = Functions::load(library)?;
                // SAFETY: they take nothing.
                let (own, cuda) =
                    unsafe { ((functions.cudnnGetVersion)(), (functions.cudnnGetCudartVersion)() as u32) };
                if own < OLDEST {
                    return Err(format!("it is version {own}, and cuDNN 9 is needed"));
                }
                Ok((functions, Version { major: cuda / 1000, minor: cuda % 1000 / 10 }))
            },
        )?;
        let _exclusive = context.exclusive()?;
        let _entered = enter();
        let mut handle = null_mut();
        // SAFETY: it writes one handle, which is never destroyed.
        functions.check(unsafe { (functions.cudnnCreate)(&mut handle) }, "creating a handle")?;
        let dnn = Box::leak(Box::new(Self { functions, handle: Mutex::new(handle as usize) }));
        Ok(loaded.entry(context.raw() as usize).or_insert(dnn))
    }
}

impl Functions {
    fn check(&self, status: c_int, call: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let reason = unsafe { CStr::from_ptr((self.cudnnGetErrorString)(status)) }.to_string_lossy().into_owned();
        Err(Error::Backend { call: format!("cuDNN: {call}"), reason })
    }
}

struct Descriptor {
    raw: usize,
    destroy: Destroy,
}

impl Descriptor {
    /// # Safety
    /// `create` and `destroy` are a pair.
    unsafe fn new(
        create: unsafe extern "C" fn(*mut Raw) -> c_int,
        destroy: Destroy,
        set: impl FnOnce(Raw) -> bool,
    ) -> Option<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        (unsafe { create(&mut raw) } == 0).then(|| Self { raw: raw as usize, destroy }).filter(|_| set(raw))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `new` paired the descriptor with this function, and the library is never unloaded.
        unsafe { (self.destroy)(self.raw as Raw) };
    }
}

pub(super) struct Convolver {
    dnn: &'static Dnn,
    part: ConvPart,
    is_double: bool,
    /// Of the two operands, the convolution and the result, as every call takes them.
    descriptors: [Descriptor; 4],
    algorithm: c_int,
    scratch: usize,
}

impl Convolver {
    /// `None` if cuDNN cannot do it within `scratch` bytes.
    pub fn plan(dnn: &'static Dnn, conv: &Convolution, scratch: usize) -> Option<Self> {
        const FLOAT: c_int = 0;
        const DOUBLE: c_int = 1;
        const NCHW: c_int = 0;
        const CORRELATION: c_int = 1;
        let f = &dnn.functions;
        let op = conv.op;
        // The default math allows TF32. The other two are tensor cores and plain FMA.
        let (data, compute, math) = match conv.dtype {
            DType::F64 => (DOUBLE, DOUBLE, 0),
            DType::F16 => (2, FLOAT, 1),
            DType::BF16 => (9, FLOAT, 1),
            _ => (FLOAT, FLOAT, if conv.tf32 { 0 } else { 3 }),
        };
        let small = |sizes: [usize; 4]| {
            c_int::try_from(sizes.iter().product::<usize>()).ok().map(|_| sizes.map(|size| size as c_int))
        };
        let input = small(conv.input)?;
        let weight = small(conv.weight)?;
        let output = small(conv.output)?;
        let [padding, stride, dilation] =
            [op.padding, op.stride, op.dilation].map(|pair| pair.map(|each| each as c_int));
        // SAFETY: each descriptor is made, set and destroyed by the functions of its kind.
        let (x, w, y, convolution) = unsafe {
            let image = |[n, c, h, w]: [c_int; 4]| {
                let set = |raw| (f.cudnnSetTensor4dDescriptor)(raw, NCHW, data, n, c, h, w) == 0;
                Descriptor::new(f.cudnnCreateTensorDescriptor, f.cudnnDestroyTensorDescriptor, set)
            };
            let filter =
                |raw| (f.cudnnSetFilter4dDescriptor)(raw, data, NCHW, weight[0], weight[1], weight[2], weight[3]) == 0;
            let [top, left] = padding;
            let [down, across] = stride;
            let [tall, wide] = dilation;
            let settings = |raw| {
                (f.cudnnSetConvolution2dDescriptor)(raw, top, left, down, across, tall, wide, CORRELATION, compute) == 0
                    && (f.cudnnSetConvolutionGroupCount)(raw, op.groups as c_int) == 0
                    && (f.cudnnSetConvolutionMathType)(raw, math) == 0
            };
            (
                image(input)?,
                Descriptor::new(f.cudnnCreateFilterDescriptor, f.cudnnDestroyFilterDescriptor, filter)?,
                image(output)?,
                Descriptor::new(f.cudnnCreateConvolutionDescriptor, f.cudnnDestroyConvolutionDescriptor, settings)?,
            )
        };
        // In both gradients, algorithm 0 is the one with atomics.
        let (descriptors, needs, algorithms): (_, _, &[c_int]) = match op.part {
            ConvPart::Output => ([x, w, convolution, y], f.cudnnGetConvolutionForwardWorkspaceSize, &[1, 0]),
            ConvPart::Input => ([w, y, convolution, x], f.cudnnGetConvolutionBackwardDataWorkspaceSize, &[1]),
            ConvPart::Weight => ([x, y, convolution, w], f.cudnnGetConvolutionBackwardFilterWorkspaceSize, &[1]),
        };
        let handle = dnn.handle.lock();
        let _entered = enter();
        let [a, b, c, d] = descriptors.each_ref().map(|each| each.raw as Raw);
        let algorithm = algorithms.iter().copied().find(|&algorithm| {
            let mut bytes = 0;
            // SAFETY: the descriptors are alive, and it writes one integer.
            let status = unsafe { needs(*handle as Raw, a, b, c, d, algorithm, &mut bytes) };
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
        let [first, second, result, scratch] = [0, 1, 2, 3].map(|i| args[i] as Raw);
        let [a, b, c, d] = self.descriptors.each_ref().map(|each| each.raw as Raw);
        let mut double = [1.0_f64, 0.0];
        let mut single = [1.0_f32, 0.0];
        let [one, zero]: [Raw; 2] =
            [0, 1].map(|i| if self.is_double { (&raw mut double[i]).cast() } else { (&raw mut single[i]).cast() });
        let run = match self.part {
            ConvPart::Output => f.cudnnConvolutionForward,
            ConvPart::Input => f.cudnnConvolutionBackwardData,
            ConvPart::Weight => f.cudnnConvolutionBackwardFilter,
        };
        let locked = self.dnn.handle.lock();
        let _entered = enter();
        let handle = *locked as Raw;
        // SAFETY: the scales are read during the call, and the caller vouches for the tensors. The handle forgets the
        // stream, which may be destroyed before the next call.
        unsafe {
            f.check((f.cudnnSetStream)(handle, stream.raw().cast()), "choosing a stream")?;
            let status =
                run(handle, one, a, first, b, second, c, self.algorithm, scratch, self.scratch, zero, d, result);
            (f.cudnnSetStream)(handle, null_mut());
            f.check(status, "launching a convolution")
        }
    }
}
