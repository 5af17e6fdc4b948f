//! Matrix products through cuBLASLt.
//!
//! The algorithm is the library's first choice for the shape, never the fastest of a timing, and
//! may not sum with atomics, so equal runs give equal bits.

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
use crate::compile::{Launch, Matrix, Product, Results, gcd};

/// Any of the library's handles and descriptors.
type Raw = *mut c_void;
type Destroy = unsafe extern "C" fn(Raw) -> c_int;
type SetAttribute = unsafe extern "C" fn(Raw, u32, *const c_void, usize) -> c_int;

functions!(Functions {
    cublasLtGetVersion() -> usize;
    cublasLtCreate(*mut Raw) -> c_int;
    cublasLtMatmulDescCreate(*mut Raw, Compute, Data) -> c_int;
    cublasLtMatmulDescSetAttribute(Raw, u32, *const c_void, usize) -> c_int;
    cublasLtMatmulDescDestroy(Raw) -> c_int;
    cublasLtMatrixLayoutCreate(*mut Raw, Data, u64, u64, i64) -> c_int;
    cublasLtMatrixLayoutSetAttribute(Raw, u32, *const c_void, usize) -> c_int;
    cublasLtMatrixLayoutDestroy(Raw) -> c_int;
    cublasLtMatmulPreferenceCreate(*mut Raw) -> c_int;
    cublasLtMatmulPreferenceSetAttribute(Raw, u32, *const c_void, usize) -> c_int;
    cublasLtMatmulPreferenceDestroy(Raw) -> c_int;
    cublasLtMatmulAlgoGetHeuristic(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut sys::cublasLtMatmulHeuristicResult_t, *mut c_int) -> c_int;
    cublasLtMatmul(Raw, Raw, *const c_void, Raw, Raw, Raw, Raw, *const c_void, Raw, Raw, Raw, Raw, *const sys::cublasLtMatmulAlgo_t, Raw, usize, Raw) -> c_int;
});

fn check(status: c_int, call: &str) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(Error::Backend { call: format!("cuBLASLt: {call}"), reason: format!("status {status}") })
    }
}

/// The library, with a handle for one context. Like the context, it lives as long as the process.
pub(super) struct Blas {
    functions: Functions,
    handle: usize,
}

impl Blas {
    pub fn get(context: &'static CudaContext) -> Result<&'static Self> {
        const WANTED: LibrarySpec =
            LibrarySpec { stem: "libcublasLt", companion: None, pip: "nvidia-cublas", conda: "libcublas" };
        static LOADED: Mutex<BTreeMap<usize, &Blas>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock();
        if let Some(blas) = loaded.get(&(context.raw() as usize)) {
            return Ok(blas);
        }
        let functions = WANTED.open(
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
struct Descriptor {
    raw: usize,
    set: SetAttribute,
    destroy: Destroy,
}

impl Descriptor {
    fn new(create: impl FnOnce(*mut Raw) -> c_int, set: SetAttribute, destroy: Destroy) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw), "describing a product")?;
        Ok(Self { raw: raw as usize, set, destroy })
    }

    fn with<T>(self, attribute: u32, value: T) -> Result<Self> {
        // SAFETY: the library reads as many bytes as it is told, and refuses a wrong number of them.
        let status = unsafe { (self.set)(self.raw(), attribute, (&raw const value).cast(), size_of::<T>()) };
        check(status, "describing a product").map(|()| self)
    }

    fn raw(&self) -> Raw {
        self.raw as Raw
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `new` paired the descriptor with this function, and the library is never unloaded.
        unsafe { (self.destroy)(self.raw()) };
    }
}

/// Everything that decides how a product is done.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    product: Product,
    /// What the address of each left, right and result matrix is a multiple of.
    alignments: [u32; 3],
    scratch: usize,
}

impl Problem {
    pub fn new(product: Product, launch: &Launch) -> Self {
        let regions: Vec<_> = launch.regions().collect();
        let apart = [product.left.batch_stride, product.right.batch_stride, product.m * product.n];
        let alignments = [0, 1, 2].map(|i| {
            let between = if product.batch > 1 { apart[i] * product.dtype.size() } else { 0 };
            gcd(gcd(256, regions[i].bytes.start as i64), between as i64) as u32
        });
        Self { product, alignments, scratch: launch.bytes_of(3) }
    }
}

pub(super) struct Gemm {
    blas: &'static Blas,
    problem: Problem,
    /// Of the right operand, the left one, and the result.
    layouts: [Descriptor; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// The type of the matrices, that of the arithmetic, and that of the scales.
fn types(product: &Product) -> (Data, Compute, Data) {
    match product.dtype {
        DType::F64 => (Data::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F, Data::CUDA_R_64F),
        DType::BF16 => (Data::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
        DType::F16 => (Data::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
        _ if product.tf32 => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32, Data::CUDA_R_32F),
        _ => (Data::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F, Data::CUDA_R_32F),
    }
}

/// The operation, which holds the addresses of the bias and of the second result.
fn operation(f: &Functions, product: &Product, [bias, second]: [u64; 2]) -> Result<Descriptor> {
    use sys::cublasLtEpilogue_t::*;
    let (_, compute, scale) = types(product);
    let epilogue = match (product.results, product.bias) {
        (Results::Sum, false) => CUBLASLT_EPILOGUE_DEFAULT,
        (Results::Sum, true) => CUBLASLT_EPILOGUE_BIAS,
        (Results::Gelu, false) => CUBLASLT_EPILOGUE_GELU,
        (Results::Gelu, true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        (Results::GeluAndSum, false) => CUBLASLT_EPILOGUE_GELU_AUX,
        (Results::GeluAndSum, true) => CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
        (Results::SumAndRowSums, _) => CUBLASLT_EPILOGUE_BGRADB,
    };
    // SAFETY: it writes one handle.
    let create = |raw| unsafe { (f.cublasLtMatmulDescCreate)(raw, compute, scale) };
    let operation = Descriptor::new(create, f.cublasLtMatmulDescSetAttribute, f.cublasLtMatmulDescDestroy)?
        .with(CUBLASLT_MATMUL_DESC_TRANSA as u32, i32::from(product.right.column_major))?
        .with(CUBLASLT_MATMUL_DESC_TRANSB as u32, i32::from(product.left.column_major))?
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue as u32)?;
    let vector = if product.results == Results::SumAndRowSums { Some(second) } else { product.bias.then_some(bias) };
    let operation =
        vector.into_iter().try_fold(operation, |own, at| own.with(CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, at))?;
    if product.results != Results::GeluAndSum {
        return Ok(operation);
    }
    operation
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER as u32, second)?
        .with(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD as u32, product.n as i64)
}

impl Gemm {
    /// cuBLASLt is column-major, so it is asked for the transposed result: right times left.
    pub fn plan(blas: &'static Blas, problem: Problem) -> Result<Self> {
        let f = &blas.functions;
        let Product { dtype, batch, m, n, k, left, right, .. } = problem.product;
        let unsupported = |why: &str| Error::Backend {
            call: format!("cuBLASLt: {batch} {dtype} products of {m} x {k} x {n}"),
            reason: why.to_owned(),
        };
        let batches = i32::try_from(batch).map_err(|_| unsupported("it takes fewer than 2^31 at once"))?;
        let (data, ..) = types(&problem.product);
        let layout = |matrix: Matrix, rows: usize, columns: usize| {
            let (fast, slow) = if matrix.column_major { (rows, columns) } else { (columns, rows) };
            // SAFETY: it writes one handle.
            let create = |raw| unsafe {
                (f.cublasLtMatrixLayoutCreate)(raw, data, fast as u64, slow as u64, matrix.pitch as i64)
            };
            Descriptor::new(create, f.cublasLtMatrixLayoutSetAttribute, f.cublasLtMatrixLayoutDestroy)?
                .with(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, batches)?
                .with(
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32,
                    if batch > 1 { matrix.batch_stride as i64 } else { 0 },
                )
        };
        let result = Matrix { column_major: false, pitch: n, batch_stride: m * n };
        let layouts = [layout(right, k, n)?, layout(left, m, k)?, layout(result, m, n)?];

        // The choice looks only at the alignment of these addresses, and both are those of whole buffers.
        let operation = operation(f, &problem.product, [256; 2])?;

        let [of_left, of_right, of_result] = problem.alignments;
        // SAFETY: it writes one handle.
        let create = |raw| unsafe { (f.cublasLtMatmulPreferenceCreate)(raw) };
        let preference =
            Descriptor::new(create, f.cublasLtMatmulPreferenceSetAttribute, f.cublasLtMatmulPreferenceDestroy)?
                .with(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, problem.scratch as u64)?
                .with(
                    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
                    sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
                )?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as u32, of_right)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as u32, of_left)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as u32, of_result)?
                .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as u32, of_result)?;

        let [a, b, c] = layouts.each_ref().map(Descriptor::raw);
        let mut best = MaybeUninit::zeroed();
        let mut found = 0;
        // The library loads its kernels while it chooses among them, which calls the driver.
        let _entered = enter();
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            (f.cublasLtMatmulAlgoGetHeuristic)(
                blas.handle as Raw,
                operation.raw(),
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

    /// Queues the product on `stream`.
    ///
    /// # Safety
    /// `args` are those of a launch with this problem, and stay allocated while it may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        let [left, right, result, scratch] = [0, 1, 2, 3].map(|i| args[i] as Raw);
        let [a, b, c] = self.layouts.each_ref().map(Descriptor::raw);
        let product = &self.problem.product;
        let (addend, beta) = if product.addend { (args[5] as Raw, 1.0) } else { (result, 0.0) };
        let double = [1.0, f64::from(beta)];
        let single = [1.0_f32, beta];
        let scale = |i: usize| {
            if product.dtype == DType::F64 { (&raw const double[i]).cast() } else { (&raw const single[i]).cast() }
        };
        let matmul = self.blas.functions.cublasLtMatmul;
        let handle = self.blas.handle as Raw;
        let operation = operation(&self.blas.functions, product, [args[4], args[6]])?;
        let _entered = enter();
        // SAFETY: the scales are read during the call, and the caller vouches for the matrices.
        let status = unsafe {
            matmul(
                handle,
                operation.raw(),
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
        check(status, "launching a product")
    }
}
