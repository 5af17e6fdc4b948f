//! Matmuls through cuBLASLt.
//!
//! The algorithm is the heuristic's first sound choice that fits the plan's workspace, never the result of autotuning. It may not reduce with
//! atomics, so results are bitwise reproducible.

use std::ffi::{OsString, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t as Compute, cudaDataType_t as Data};
use parking_lot::Mutex;

use super::driver::{CudaContext, enter};
use super::handles::CudaStream;
use super::libraries::{LibrarySpec, TURING, Version, functions, newest_usable_major};
use crate::base::{DType, Error, Result, gcd};
use crate::compile::{Arg, Gemm, GemmArgs, GemmOutputs, Launch, MatrixLayout, Space, TakesArgs, VECTOR_BYTES};
use crate::graph::Trace;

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
    cublasLtMatmulAlgoConfigGetAttribute(
        *const sys::cublasLtMatmulAlgo_t, u32, *mut c_void, usize, *mut usize
    ) -> c_int;
    cublasLtMatmul(
        LtHandle, LtHandle, *const c_void, LtHandle, LtHandle, LtHandle, LtHandle, *const c_void, LtHandle, LtHandle,
        LtHandle, LtHandle, *const sys::cublasLtMatmulAlgo_t, LtHandle, usize, LtHandle
    ) -> c_int;
});

const LIBRARY: LibrarySpec =
    LibrarySpec { stem: "libcublasLt", companion: None, pip: "nvidia-cublas", conda: "libcublas" };

/// `INVALID_VALUE`, `ARCH_MISMATCH` and `NOT_SUPPORTED`, by which the heuristic says that it cannot do a matmul.
const CANNOT_DO: [c_int; 3] = [7, 8, 15];
/// NVIDIA's advice for Hopper. Offered any less, the heuristic overlooks its best kernels, even those that need no workspace,
/// and its choice can be 20 times as slow. So it is offered this much, and a choice that needs more than there is gets skipped.
const ADVISED_WORKSPACE: usize = 32 << 20;
/// How many of the heuristic's choices are looked at, if the first is faulty or does not fit.
const CHOICES: usize = 32;

/// The id of an algorithm that can give wrong results with this library and GPU.
///
/// By NVIDIA's release notes (5807900), 66 can when it runs beside another kernel that uses tensor memory, as the
/// branches of a graph do. That concerns CUDA 12.8 to 13.2, whose cuBLAS calls itself 13.3.
fn faulty_algorithm(cublas: Version, capability: u32) -> Option<c_int> {
    const VERSIONS: Range<Version> = Version { major: 12, minor: 8 }..Version { major: 13, minor: 4 };
    (VERSIONS.contains(&cublas) && (100..120).contains(&capability)).then_some(66)
}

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
    faulty_algorithm: Option<c_int>,
}

impl CublasLt {
    pub fn get(context: &'static CudaContext) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<(usize, &CublasLt)>> = Mutex::new(Vec::new());
        let mut loaded = LOADED.lock();
        if let Some((_, blas)) = loaded.iter().find(|(known, _)| *known == context.raw() as usize) {
            return Ok(blas);
        }
        let mut blas =
            Self::open(&LIBRARY, context.driver.major, context.gpu.capability, |name| std::env::var_os(name))?;
        let _exclusive = context.exclusive()?;
        let _entered = enter();
        let mut handle = null_mut();
        // SAFETY: it writes one handle, which is never destroyed.
        check(unsafe { (blas.functions.cublasLtCreate)(&mut handle) }, "creating a handle")?;
        blas.handle = handle as usize;
        Ok(loaded.push_mut((context.raw() as usize, Box::leak(Box::new(blas)))).1)
    }

    /// The library, with no handle yet.
    fn open(
        spec: &LibrarySpec,
        major: u32,
        capability: u32,
        env_var: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self> {
        let major = newest_usable_major(major, capability);
        spec.open(major, env_var, |library| {
            let functions = Functions::load(library)?;
            // SAFETY: it takes nothing.
            let number = unsafe { (functions.cublasLtGetVersion)() } as u32;
            let version = Version { major: number / 10_000, minor: number / 100 % 100 };
            if capability < TURING && version.major > 12 {
                return Err(spec.dropped_volta(version, capability));
            }
            Ok((Self { functions, handle: 0, faulty_algorithm: faulty_algorithm(version, capability) }, version))
        })
    }

    /// An algorithm that cannot be identified counts as faulty, if any is.
    fn is_sound(&self, algorithm: &sys::cublasLtMatmulAlgo_t) -> bool {
        let Some(faulty) = self.faulty_algorithm else { return true };
        let attribute = sys::cublasLtMatmulAlgoConfigAttributes_t::CUBLASLT_ALGO_CONFIG_ID as u32;
        let get = self.functions.cublasLtMatmulAlgoConfigGetAttribute;
        let mut id: c_int = 0;
        // SAFETY: it writes no more bytes than it is told, and their number.
        let status = unsafe { get(algorithm, attribute, (&raw mut id).cast(), size_of_val(&id), &mut 0) };
        status == 0 && id != faulty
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
    /// What all addresses are multiples of, if they start a buffer.
    buffer_alignment: u32,
    scratch: usize,
}

impl GemmProblem {
    pub fn new(gemm: Gemm, launch: &Launch, trace: &Trace) -> Self {
        let reads_variable = launch.regions().any(|region| matches!(region.space, Space::Variable(_)));
        let buffer_alignment = if trace.borrowing.is_some() && reads_variable { VECTOR_BYTES as u32 } else { 256 };
        let GemmArgs { left, right, result, scratch, .. } = gemm.args(&launch.args);
        let start = |arg: &Arg| arg.region().expect("it is a matrix").bytes.start;
        let starts = [left, right, result].each_ref().map(start);
        let batch_strides = [gemm.left.batch_stride, gemm.right.batch_stride, gemm.m * gemm.n];
        let alignments = [0, 1, 2].map(|i| {
            let size = [gemm.dtype, gemm.dtype, gemm.result_dtype][i].size();
            let stride_bytes = if gemm.batch > 1 { batch_strides[i] * size } else { 0 };
            gcd(gcd(buffer_alignment.into(), starts[i] as i64), stride_bytes as i64) as u32
        });
        Self { gemm, alignments, buffer_alignment, scratch: scratch.bytes() }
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
    /// `None` if the library has no sound algorithm for the problem.
    ///
    /// cuBLASLt is column-major, so it is asked for the transposed result: right times left.
    pub fn plan(blas: &'static CublasLt, problem: GemmProblem) -> Result<Option<Self>> {
        let f = &blas.functions;
        let Gemm { batch, m, n, k, left, right, .. } = problem.gemm;
        let Ok(batches) = i32::try_from(batch) else { return Ok(None) };
        let (data, ..) = types(&problem.gemm);
        let (result_data, ..) = types(&Gemm { dtype: problem.gemm.result_dtype, ..problem.gemm });
        let layout = |data: Data, matrix: MatrixLayout, rows: usize, columns: usize| {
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
        let layouts = [layout(data, right, k, n)?, layout(data, left, m, k)?, layout(result_data, result, m, n)?];

        // The heuristic looks only at the alignment of the bias and of the second result, which both start a buffer.
        let descriptor = matmul_descriptor(f, &problem.gemm, problem.buffer_alignment.into(), 256)?;

        let [left_alignment, right_alignment, result_alignment] = problem.alignments;
        let [a, b, c] = layouts.each_ref().map(LtDescriptor::raw);
        let choose = |workspace: usize, wanted: usize| -> Result<Option<sys::cublasLtMatmulAlgo_t>> {
            // SAFETY: it writes one handle.
            let create = |raw| unsafe { (f.cublasLtMatmulPreferenceCreate)(raw) };
            let preference =
                LtDescriptor::new(create, f.cublasLtMatmulPreferenceSetAttribute, f.cublasLtMatmulPreferenceDestroy)?
                    .with(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, workspace as u64)?
                    .with(
                        CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
                        sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
                    )?
                    .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as u32, right_alignment)?
                    .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as u32, left_alignment)?
                    .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as u32, result_alignment)?
                    .with(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as u32, result_alignment)?;
            // SAFETY: all zeros are a valid result.
            let mut choices: [sys::cublasLtMatmulHeuristicResult_t; CHOICES] = unsafe { std::mem::zeroed() };
            let mut found = 0;
            // The library loads its kernels while it chooses among them, which calls the driver.
            let _entered = enter();
            // SAFETY: the descriptors are alive, and there is room for the results that are asked for.
            let status = unsafe {
                (f.cublasLtMatmulAlgoGetHeuristic)(
                    blas.handle as LtHandle,
                    descriptor.raw(),
                    a,
                    b,
                    c,
                    c,
                    preference.raw(),
                    wanted as c_int,
                    choices.as_mut_ptr(),
                    &mut found,
                )
            };
            if CANNOT_DO.contains(&status) {
                return Ok(None);
            }
            check(status, "choosing an algorithm")?;
            let fitting = choices[..found as usize].iter().filter(|choice| choice.workspaceSize <= problem.scratch);
            Ok(fitting.map(|choice| choice.algo).find(|algo| blas.is_sound(algo)))
        };
        // Asking for many choices takes longer, and the first nearly always does.
        let offered = ADVISED_WORKSPACE.max(problem.scratch);
        let attempts = [(offered, 1), (offered, CHOICES), (problem.scratch, CHOICES)];
        let algorithm = attempts.into_iter().find_map(|(workspace, wanted)| choose(workspace, wanted).transpose());
        Ok(algorithm.transpose()?.map(|algorithm| Self { blas, problem, layouts, algorithm }))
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

#[cfg(test)]
mod tests {
    use super::super::libraries::build_mock;
    use super::*;

    const MOCK: LibrarySpec = LibrarySpec { stem: "librefrain_mock_cublas", ..LIBRARY };

    /// The mock's algorithm that needs a workspace of 1 MiB.
    const GREEDY: u64 = 99;

    /// A library whose heuristic returns `status` and offers the algorithms `ids`.
    fn open_mock(version: u32, capability: u32, status: c_int, ids: &[u64]) -> Result<&'static CublasLt> {
        let list: String = ids.iter().map(|id| format!("{id}, ")).collect();
        let source = format!(
            "typedef unsigned long long u64;
             u64 cublasLtGetVersion(void) {{ return {version}; }}
             int cublasLtMatmulAlgoConfigGetAttribute(u64* algo, int key, int* id) {{ *id = *algo; return key; }}
             int cublasLtMatmulAlgoGetHeuristic(
                 void* h, void* op, void* a, void* b, void* c, void* d, void* p, int wanted, u64* results, int* found) {{
               static const u64 ids[] = {{{list}0}};
               for (*found = 0; *found < wanted && ids[*found]; ++*found) {{
                 results[*found * {words}] = ids[*found];
                 results[*found * {words} + {workspace}] = (ids[*found] == {GREEDY}) << 20;
               }}
               return {status};
             }}",
            words = size_of::<sys::cublasLtMatmulHeuristicResult_t>() / 8,
            workspace = std::mem::offset_of!(sys::cublasLtMatmulHeuristicResult_t, workspaceSize) / 8,
        );
        let root = tempfile::tempdir().unwrap();
        build_mock(root.path(), &format!("lib/{}.so", MOCK.stem), &source, Functions::NAMES);
        let blas = CublasLt::open(&MOCK, 13, capability, |name| (name == "CUDA_HOME").then(|| root.path().into()))?;
        Ok(Box::leak(Box::new(blas)))
    }

    fn chosen(version: u32, capability: u32, status: c_int, ids: &[u64]) -> Result<Option<u64>> {
        let g = crate::graph::Graph::new();
        let x = g.input("x", DType::F64, [64, 64]);
        g.output("y", x.matmul(x));
        let plan = crate::compile::plan(&g.trace()?, crate::compile::Target::Sm(90).into());
        let problem = plan.launches.iter().find_map(|launch| match launch.work.op()? {
            crate::compile::OpWork::Gemm(gemm) => Some(GemmProblem::new(*gemm, launch, &plan.trace)),
            _ => None,
        });
        let matmul = LtMatmul::plan(open_mock(version, capability, status, ids)?, problem.unwrap())?;
        Ok(matmul.map(|matmul| matmul.algorithm.data[0]))
    }

    #[test]
    fn algorithm_66_is_skipped_where_it_can_be_wrong() {
        for (version, capability, expected) in [
            (120_803, 100, 21),
            (130_100, 103, 21),
            (130_300, 110, 21),
            (130_400, 100, 66),
            (120_604, 100, 66),
            (130_100, 90, 66),
            (130_100, 120, 66),
        ] {
            assert_eq!(chosen(version, capability, 0, &[66, 66, 21]), Ok(Some(expected)), "{version} {capability}");
        }
        assert_eq!(chosen(130_100, 100, 0, &[66]), Ok(None));
    }

    #[test]
    fn a_choice_that_needs_more_workspace_than_the_plan_has_is_skipped() {
        assert_eq!(chosen(130_100, 90, 0, &[GREEDY, 21]), Ok(Some(21)));
        assert_eq!(chosen(130_100, 90, 0, &[GREEDY]), Ok(None));
    }

    #[test]
    fn having_no_algorithm_is_no_error_but_a_failure_is() {
        assert_eq!(chosen(120_900, 75, 15, &[]), Ok(None));
        assert_eq!(chosen(120_900, 75, 0, &[]), Ok(None));
        assert!(matches!(chosen(120_900, 75, 3, &[]), Err(Error::Backend { reason, .. }) if reason == "status 3"));
    }

    #[test]
    fn cublas_13_is_refused_for_volta() {
        assert_eq!(chosen(120_900, 70, 0, &[5]), Ok(Some(5)));
        let error = chosen(130_100, 70, 0, &[5]).unwrap_err().to_string();
        assert!(["sm_70", "dropped Volta", "nvidia-cublas-cu12"].iter().all(|word| error.contains(word)), "{error}");
    }
}
