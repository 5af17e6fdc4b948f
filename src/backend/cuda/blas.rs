//! Matmuls through cuBLASLt.
//!
//! The algorithm is the heuristic's first choice for the shape, never the result of autotuning. It may not reduce with
//! atomics, so results are bitwise reproducible.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t as Compute, cudaDataType_t as Data};
use parking_lot::Mutex;

use super::driver::{CudaContext, enter};
use super::handles::CudaStream;
use super::libraries::{LibrarySpec, Version, functions};
use crate::base::{DType, Error, Result};
use crate::compile::{Arg, Gemm, GemmArgs, GemmOutputs, Launch, MatrixLayout, TakesArgs, gcd};

/// Any of the library's handles and descriptors, or a matrix's address.
type LtHandle = *mut c_void;
type LtDestroy = unsafe extern "C" fn(LtHandle) -> c_int;
type SetAttribute = unsafe extern "C" fn(LtHandle, u32, *const c_void, usize) -> c_int;

functions!(Functions {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut LtHandle) -> c_int;
    cublasLtMatmulDescCreate(*mut LtHandle, Compute, Data) -> c_int;
    cublasLtMatmulDescSetAttribute(LtHandle, u32, *const c_void, usize) -> c_int;
    cublasLtMatmulDescDestroy(LtHandle) -> c_int;
    cublasLtMatrixLayoutCreate(*mut LtHandle, Data, u64, u64, i64) -> c_int;
    cublasLtMatrixLayoutSetAttribute(LtHandle, u32, *const c_void, usize) -> c_int;
    cublasLtMatrixLayoutDestroy(LtHandle) -> c_int;
    cublasLtMatmulPreferenceCreate(*mut LtHandle) -> c_int;
    cublasLtMatmulPreferenceSetAttribute(LtHandle, u32, *const c_void, usize) -> c_int;
    cublasLtMatmulPreferenceDestroy(LtHandle) -> c_int;
    cublasLtMatmulAlgoGetHeuristic(
        LtHandle, LtHandle, LtHandle, LtHandle, LtHandle, LtHandle, LtHandle, c_int,
        *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int
    ) -> c_int;
    cublasLtMatmul(
        LtHandle, LtHandle, *const c_void, LtHandle, LtHandle, LtHandle, LtHandle, *const c_void, LtHandle, LtHandle,
        LtHandle, LtHandle, *const sys::cublasLtMatmulAlgo_t, LtHandle, usize, LtHandle
    ) -> c_int;
});

fn check(status: c_int, call: &str) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::Backend { call: format!("cuBLASLt: {call}"), reason: format!("status {status}") })
    }
}

/// The library, with a handle for one context. Like the context, it lives as long as the process.
pub(super) struct CublasLt {
    functions: Functions,
    handle: usize,
}

impl CublasLt {
    pub fn get(context: &'static CudaContext) -> Result<&'static Self> {
        const LIBRARY: LibrarySpec =
            LibrarySpec { stem: "libcublasLt", companion: None, pip: "nvidia-cublas", conda: "libcublas" };
        static LOADED: Mutex<BTreeMap<usize, &CublasLt>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock();
        if let Some(blas) = loaded.get(&(context.raw() as usize)) {
            return Ok(blas);
        }
        let functions = LIBRARY.open(
            context.driver.major,
            |name| std::env::var_os(name),
            |library| {
                let functions = Functions::load(library)?;
                // SAFETY: it takes nothing.
                let number = unsafe { (functions.cublasLtGetVersion)() } as u32;
                Ok((functions, Version { major: number / 10_000, minor: number / 100 % 100 }))
            },
        )?;
        let _exclusive = context.exclusive()?;
        let _entered = enter();
        let mut handle = null_mut();
        // SAFETY: it writes one handle, which is never destroyed.
        check(unsafe { (functions.cublasLtCreate)(&mut handle) }, "creating a handle")?;
        let blas = Box::leak(Box::new(Self { functions, handle: handle as usize }));
        Ok(loaded.entry(context.raw() as usize).or_insert(blas))
    }
}

/// A descriptor, which does not change once it is used.
struct LtDescriptor {
    raw: usize,
    set: SetAttribute,
    destroy: LtDestroy,
}

impl LtDescriptor {
    fn new(create: impl FnOnce(*mut LtHandle) -> c_int, set: SetAttribute, destroy: LtDestroy) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw), "describing a matmul")?;
        Ok(Self { raw: raw as usize, set, destroy })
    }

    fn with<T>(self, attribute: u32, value: T) -> Result<Self> {
        // SAFETY: the library reads as many bytes as it is told, and refuses a wrong number of them.
        let status = unsafe { (self.set)(self.raw(), attribute, (&raw const value).cast(), size_of::<T>()) };
        check(status, "describing a matmul").map(|()| self)
    }

    fn raw(&self) -> LtHandle {
        self.raw as LtHandle
    }
}

impl Drop for LtDescriptor {
    fn drop(&mut self) {
        // SAFETY: `new` paired the descriptor with this function, and the library is never unloaded.
        unsafe { (self.destroy)(self.raw()) };
    }
}

/// Everything that decides the algorithm of a matmul.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct GemmProblem {
    gemm: Gemm,
    /// The alignment in bytes of the left, right and result matrices.
    alignments: [u32; 3],
    scratch: usize,
}

impl GemmProblem {
    pub fn new(gemm: Gemm, launch: &Launch) -> Self {
        let GemmArgs { left, right, result, scratch, .. } = gemm.args(&launch.args);
        let start = |arg: &Arg| arg.region().expect("it is a matrix").bytes.start;
        let starts = [left, right, result].each_ref().map(start);
        let batch_strides = [gemm.left.batch_stride, gemm.right.batch_stride, gemm.m * gemm.n];
        let alignments = [0, 1, 2].map(|i| {
            let stride_bytes = if gemm.batch > 1 { batch_strides[i] * gemm.dtype.size() } else { 0 };
            gcd(gcd(256, starts[i] as i64), stride_bytes as i64) as u32
        });
        Self { gemm, alignments, scratch: scratch.bytes() }
    }
}

pub(super) struct LtMatmul {
    blas: &'static CublasLt,
    problem: GemmProblem,
    /// The layouts of the right operand, the left one, and the result.
    layouts: [LtDescriptor; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// The data type, the compute type, and the type of `alpha` and `beta`.
fn types(gemm: &Gemm) -> (Data, Compute, Data) {
    match gemm.dtype {
        DType::F64 => (Data::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F, Data::CUDA_R_64F),
        DType::BF16 => (Data::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
        DType::F16 => (Data::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
        DType::F32 if gemm.tf32 => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32, Data::CUDA_R_32F),
        DType::F32 => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
        DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("a matmul takes floats"),
    }
}

/// The matmul descriptor. It holds the addresses of the bias and of the epilogue's second result, `aux`.
fn matmul_descriptor(f: &Functions, gemm: &Gemm, bias: u64, aux: u64) -> Result<LtDescriptor> {
    use sys::cublasLtEpilogue_t::*;
    let (_, compute, scale) = types(gemm);
    let epilogue = match (gemm.outputs, gemm.bias) {
        (GemmOutputs::Sum, false) => CUBLASLT_EPILOGUE_DEFAULT,
        (GemmOutputs::Sum, true) => CUBLASLT_EPILOGUE_BIAS,
        (GemmOutputs::Gelu, false) => CUBLASLT_EPILOGUE_GELU,
        (GemmOutputs::Gelu, true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        (GemmOutputs::GeluAndSum, false) => CUBLASLT_EPILOGUE_GELU_AUX,
        (GemmOutputs::GeluAndSum, true) => CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        (GemmOutputs::SumAndRowSums, _) => CUBLASLT_EPILOGUE_BGRADB,
    };
    // SAFETY: it writes one handle.
    let create = |raw| unsafe { (f.cublasLtMatmulDescCreate)(raw, compute, scale) };
    let descriptor = LtDescriptor::new(create, f.cublasLtMatmulDescSetAttribute, f.cublasLtMatmulDescDestroy)?
        .with(CUBLASLT_MATMUL_DESC_TRANSA as u32, i32::from(gemm.right.column_major))?
        .with(CUBLASLT_MATMUL_DESC_TRANSB as u32, i32::from(gemm.left.column_major))?
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue as u32)?;
    let vector = if gemm.outputs == GemmOutputs::SumAndRowSums { Some(aux) } else { gemm.bias.then_some(bias) };
    let descriptor = vector.into_iter().try_fold(descriptor, |descriptor, address| {
        descriptor.with(CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, address)
    })?;
    if gemm.outputs != GemmOutputs::GeluAndSum {
        return Ok(descriptor);
    }
    descriptor
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER as u32, aux)?
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD as u32, gemm.n as i64)
}

impl LtMatmul {
    /// cuBLASLt is column-major, so it is asked for the transposed result: right times left.
    pub fn plan(blas: &'static CublasLt, problem: GemmProblem) -> Result<Self> {
        let f = &blas.functions;
        let Gemm { dtype, batch, m, n, k, left, right, .. } = problem.gemm;
        let unsupported = |why: &str| Error::Backend {
            call: format!("cuBLASLt: {batch} {dtype} matmuls of {m} x {k} x {n}"),
            reason: why.to_owned(),
        };
        let batches = i32::try_from(batch).map_err(|_| unsupported("it takes fewer than 2^31 at once"))?;
        let (data, ..) = types(&problem.gemm);
        let layout = |matrix: MatrixLayout, rows: usize, columns: usize| {
            let inner = if matrix.column_major { rows } else { columns };
            let outer = if matrix.column_major { columns } else { rows };
            // SAFETY: it writes one handle.
            let create = |raw| unsafe {
                (f.cublasLtMatrixLayoutCreate)(raw, data, inner as u64, outer as u64, matrix.leading_dim as i64)
            };
            LtDescriptor::new(create, f.cublasLtMatrixLayoutSetAttribute, f.cublasLtMatrixLayoutDestroy)?
                .with(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, batches)?
                .with(
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32,
                    if batch > 1 { matrix.batch_stride as i64 } else { 0 },
                )
        };
        let result = MatrixLayout { column_major: false, leading_dim: n, batch_stride: m * n };
        let layouts = [layout(right, k, n)?, layout(left, m, k)?, layout(result, m, n)?];

        // The heuristic looks only at the alignment of the bias and of the second result, which both start a buffer.
        let descriptor = matmul_descriptor(f, &problem.gemm, 256, 256)?;

        let [left_alignment, right_alignment, result_alignment] = problem.alignments;
        // SAFETY: it writes one handle.
        let create = |raw| unsafe { (f.cublasLtMatmulPreferenceCreate)(raw) };
        let preference =
            LtDescriptor::new(create, f.cublasLtMatmulPreferenceSetAttribute, f.cublasLtMatmulPreferenceDestroy)?
                .with(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, problem.scratch as u64)?
                .with(
                    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
                    sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
                )?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as u32, right_alignment)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as u32, left_alignment)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as u32, result_alignment)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as u32, result_alignment)?;

        let [a, b, c] = layouts.each_ref().map(LtDescriptor::raw);
        let mut best = MaybeUninit::zeroed();
        let mut found = 0;
        // The library loads its kernels while it chooses among them, which calls the driver.
        let _entered = enter();
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            (f.cublasLtMatmulAlgoGetHeuristic)(
                blas.handle as LtHandle,
                descriptor.raw(),
                a,
                b,
                c,
                c,
                preference.raw(),
                1,
                best.as_mut_ptr(),
                &mut found,
            )
        };
        if status != 0 || found == 0 {
            return Err(unsupported(&format!("it has no algorithm for them (status {status})")));
        }
        // SAFETY: the library has filled the result, and all zeros would be valid too.
        Ok(Self { blas, problem, layouts, algorithm: unsafe { best.assume_init() }.algo })
    }

    /// Queues the matmul on `stream`.
    ///
    /// # Safety
    /// `args` are those of a launch with this problem, and stay allocated while it may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        let args = self.problem.gemm.args(args);
        let [left, right, result, scratch] =
            [args.left, args.right, args.result, args.scratch].map(|address| address as LtHandle);
        let [a, b, c] = self.layouts.each_ref().map(LtDescriptor::raw);
        let gemm = &self.problem.gemm;
        let addend = if gemm.addend { args.addend as LtHandle } else { result };
        let beta = if gemm.addend { 1.0 } else { 0.0 };
        // `alpha` and `beta`, in both types that they may need.
        let double = [1.0, f64::from(beta)];
        let single = [1.0_f32, beta];
        let scale = |i: usize| {
            if gemm.dtype == DType::F64 { (&raw const double[i]).cast() } else { (&raw const single[i]).cast() }
        };
        let matmul = self.blas.functions.cublasLtMatmul;
        let handle = self.blas.handle as LtHandle;
        let descriptor = matmul_descriptor(&self.blas.functions, gemm, args.bias, args.second_result)?;
        let _entered = enter();
        // SAFETY: `alpha` and `beta` are read during the call, and the caller vouches for the matrices.
        let status = unsafe {
            matmul(
                handle,
                descriptor.raw(),
                scale(0),
                right,
                a,
                left,
                b,
                scale(1),
                addend,
                c,
                result,
                c,
                &self.algorithm,
                scratch,
                self.problem.scratch,
                stream.raw().cast(),
            )
        };
        check(status, "launching a matmul")
    }
}
