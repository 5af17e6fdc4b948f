//! A plan's code on a GPU: a loaded kernel or a planned library call for each launch.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::blas::{CublasLt, GemmProblem, LtMatmul};
use super::conditional;
use super::custom::CudaCustomOp;
use super::dnn::{Cudnn, DnnConv};
use super::driver::call;
use super::executable::{CudaExecutable, Instantiated};
use super::handles::{CudaFunction, CudaStream, NO_LATCH, kernel_params};
use super::nccl::Communicator;
use super::nvrtc::Nvrtc;
use super::streams::CudaStreams;
use crate::backend::nvtx::stage;
use crate::backend::timing::Log;
use crate::backend::{Bindings, Executable, Program, Span};
use crate::base::{DType, Error, Result};
use crate::codegen::{self, Helper, KernelSource, RecastArgs};
use crate::compile::{ArgList, Bucket, CustomCall, OpWork, Plan, TakesArgs, UploadArgs, Work};
use crate::graph::Role;

#[cfg(test)]
thread_local! {
    /// A test hook: this thread's builds act as if cuBLASLt had no algorithm for any matmul.
    pub(crate) static WITHOUT_CUBLAS_ALGORITHMS: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

#[derive(Clone)]
pub(super) enum LaunchCode {
    /// A copy from the host of this many bytes.
    Copy(usize),
    Kernel(Arc<CudaFunction>),
    Library(Arc<LibraryCall>),
    /// The programs of a loop's start and of its trip.
    Loop(Arc<[CudaProgram; 2]>),
}

pub(super) enum LibraryCall {
    Gemm(LtMatmul),
    Conv(DnnConv),
    Custom(CudaCustomOp),
    Collective(Arc<Communicator>, Bucket),
}

impl LibraryCall {
    /// # Safety
    /// `args` are those of a launch that it was planned for, and stay allocated while it may run.
    pub unsafe fn launch(&self, args: &[u64], stream: &CudaStream) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self {
                Self::Gemm(gemm) => gemm.launch(args, stream),
                Self::Conv(conv) => conv.launch(args, stream),
                Self::Custom(custom) => custom.launch(args, stream),
                Self::Collective(communicator, bucket) => communicator.launch(bucket, args, stream),
            }
        }
    }
}

pub(super) struct CudaProgram {
    pub plan: Arc<Plan>,
    /// For each launch.
    pub code: Vec<LaunchCode>,
    pub helpers: HashMap<Helper, Arc<CudaFunction>>,
    /// Whether guarded launches go into conditional nodes, where that pays.
    pub has_conditional_nodes: bool,
    pub streams: Arc<CudaStreams>,
    /// The graph that each timed replay launched.
    pub log: Log<Arc<Instantiated>>,
}

/// The helper kernels that a plan needs besides those of its launches, without duplicates.
pub(super) fn helpers(plan: &Plan, has_conditional_nodes: bool) -> Vec<Helper> {
    let copies = plan.trace.variables.iter().filter(|variable| variable.role == Role::Copy);
    let recasts = copies.map(|copy| Helper::Recast(copy.port.dtype));
    let fill = plan.launches.iter().any(|launch| launch.work.is_library_call()).then_some(Helper::Fill);
    let copies = plan.trace.borrowing.is_some().then_some(Helper::CopyList);
    let mut all = Vec::new();
    for helper in conditional::helpers(plan).filter(|_| has_conditional_nodes).chain(recasts).chain(fill).chain(copies)
    {
        all.extend((!all.contains(&helper)).then_some(helper));
    }
    all
}

impl CudaProgram {
    pub fn new(plan: Arc<Plan>, streams: Arc<CudaStreams>, communicator: Option<&Arc<Communicator>>) -> Result<Self> {
        let nvrtc = Nvrtc::get(streams.context.driver.major, streams.context.gpu.capability)?;
        let has_conditional_nodes = conditional::are_available(&plan, nvrtc.version)?;
        let helpers = helpers(&plan, has_conditional_nodes);
        let (works, mut sources): (Vec<_>, Vec<_>) = {
            let _stage = stage!("generate");
            codegen::generate_all(&plan).into_iter().unzip()
        };
        sources.extend(helpers.iter().map(|helper| helper.generate()));
        #[cfg(test)]
        let asks_cublas = !WITHOUT_CUBLAS_ALGORITHMS.get();
        #[cfg(not(test))]
        let asks_cublas = true;
        let plan_calls = || plan_calls(&plan, &streams, communicator, asks_cublas);
        // Loading the libraries takes about as long as compiling, so the two overlap.
        let (mut functions, calls) = std::thread::scope(|scope| {
            let planner = std::thread::Builder::new().spawn_scoped(scope, plan_calls);
            let functions = load_kernels(&sources, &streams);
            let calls = match planner {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(_) => plan_calls(),
            };
            Ok::<_, Error>((functions?, calls?))
        })?;
        let helpers = helpers.into_iter().zip(functions.split_off(works.len())).collect();
        let functions: HashMap<_, _> = works.into_iter().zip(functions).collect();
        let code = plan.launches.iter().zip(calls).map(|(launch, call)| match &launch.work {
            Work::Upload => LaunchCode::Copy(plan.frame.upload.len()),
            work => call.unwrap_or_else(|| LaunchCode::Kernel(functions[work].clone())),
        });
        Ok(Self { code: code.collect(), helpers, has_conditional_nodes, plan, streams, log: Log::closed() })
    }

    /// A generated kernel takes the latch's address before the arguments of its launch.
    pub fn with_latch(&self, number: usize, latch: u64, args: Vec<u64>) -> Vec<u64> {
        matches!(self.code[number], LaunchCode::Kernel(_)).then_some(latch).into_iter().chain(args).collect()
    }

    /// # Safety
    /// `args` are those of the launch with this number. They and the program stay alive while it may run.
    pub unsafe fn launch_on(&self, number: usize, args: &[u64], stream: &CudaStream) -> Result<()> {
        // SAFETY: the code was made for this launch.
        unsafe {
            match &self.code[number] {
                LaunchCode::Copy(bytes) => {
                    let UploadArgs { from, to } = UploadArgs::from_list(args);
                    call!(cuMemcpyHtoDAsync_v2(to, from as *const _, *bytes, stream.raw()))
                }
                LaunchCode::Library(library) => library.launch(args, stream),
                LaunchCode::Kernel(kernel) => kernel.launch(args, stream),
                LaunchCode::Loop(programs) => {
                    let planned = self.plan.launches[number].work.as_loop().expect("it has a loop's code");
                    let [start, trip] = &**programs;
                    let mut all = [start].into_iter().chain(std::iter::repeat_n(trip, planned.max_trips));
                    all.try_for_each(|program| {
                        let mut launches = program.plan.launches.iter().enumerate();
                        launches.try_for_each(|(number, launch)| {
                            program.launch_on(
                                number,
                                &program.with_latch(number, NO_LATCH, planned.resolve(args, launch)),
                                stream,
                            )
                        })
                    })
                }
            }
        }
    }

    /// # Safety
    /// The spans are a parameter and its copy in this plan. They and the program stay alive while it may run.
    pub unsafe fn recast_on(&self, from: &Span, to: &Span, dtype: DType, stream: &CudaStream) -> Result<()> {
        let count = (to.len() / dtype.size()) as u64;
        let args = kernel_params(NO_LATCH, RecastArgs { from: from.address() as u64, to: to.address() as u64, count });
        self.streams.context.bind()?;
        // SAFETY: these are the kernel's arguments.
        unsafe { self.helpers[&Helper::Recast(dtype)].launch(&args, stream) }
    }
}

pub(super) fn load_kernels(sources: &[KernelSource], streams: &CudaStreams) -> Result<Vec<Arc<CudaFunction>>> {
    let context = streams.context;
    let cubins = Nvrtc::get(context.driver.major, context.gpu.capability)?.build(sources, context.gpu.capability)?;
    // SAFETY: each cubin comes from NVRTC, or from a cache entry whose digest matched.
    sources
        .iter()
        .zip(cubins)
        .map(|(source, cubin)| unsafe { CudaFunction::load(context, &cubin, source) }.map(Arc::new))
        .collect()
}

/// Plans the launches that call a library or a custom op. The others get `None`.
fn plan_calls(
    plan: &Plan,
    streams: &Arc<CudaStreams>,
    communicator: Option<&Arc<Communicator>>,
    asks_cublas: bool,
) -> Result<Vec<Option<LaunchCode>>> {
    let context = streams.context;
    context.bind()?;
    let mut gemms = HashMap::new();
    let mut convolutions = HashMap::new();
    let mut customs = HashMap::new();
    let library = |call| LaunchCode::Library(Arc::new(call));
    let own_kernel = |source| load_kernels(&[source], streams).map(|mut kernels| LaunchCode::Kernel(kernels.remove(0)));
    let calls = plan.launches.iter().map(|launch| {
        let code: &LaunchCode = match launch.work.op() {
            Some(OpWork::Gemm(gemm)) if launch.work.is_library_call() => {
                match gemms.entry(GemmProblem::new(*gemm, launch, &plan.trace)) {
                    Entry::Occupied(entry) => entry.into_mut(),
                    Entry::Vacant(entry) => {
                        let planned = LtMatmul::plan(CublasLt::get(context)?, *entry.key())?;
                        entry.insert(match planned.filter(|_| asks_cublas) {
                            Some(matmul) => library(LibraryCall::Gemm(matmul)),
                            None => {
                                tracing::warn!(?gemm, "cuBLASLt has no algorithm for this, so a slower kernel does it");
                                own_kernel(codegen::plain_gemm(gemm))?
                            }
                        })
                    }
                }
            }
            Some(OpWork::Conv(conv)) if launch.work.is_library_call() => match convolutions.entry(conv) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(
                    match DnnConv::plan(Cudnn::get(context)?, conv, conv.args(&launch.args).scratch.bytes()) {
                        Some(conv) => library(LibraryCall::Conv(conv)),
                        None => {
                            tracing::warn!(
                                ?conv,
                                "cuDNN has no repeatable algorithm for this, so a slower kernel does it"
                            );
                            own_kernel(codegen::direct_conv(conv))?
                        }
                    },
                ),
            },
            Some(OpWork::Loop(planned)) => {
                let [start, trip] =
                    [&planned.start, &planned.trip].map(|plan| CudaProgram::new(plan.clone(), streams.clone(), None));
                &LaunchCode::Loop(Arc::new([start?, trip?]))
            }
            Some(OpWork::Collective(bucket)) => {
                &library(LibraryCall::Collective(communicator.expect("it has a link").clone(), bucket.clone()))
            }
            Some(OpWork::Custom(CustomCall(op))) => match customs.entry(op.id()) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(library(LibraryCall::Custom(CudaCustomOp::new(op, context)?))),
            },
            _ => return Ok(None),
        };
        Ok(Some(code.clone()))
    });
    calls.collect()
}

impl Program for CudaProgram {
    fn bind(self: Arc<Self>, bindings: Bindings, order: Option<&[usize]>) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CudaExecutable::new(self, bindings, order)?))
    }

    unsafe fn recast(&self, from: &Span, to: &Span, dtype: DType) -> Result<()> {
        // SAFETY: the caller keeps the spans and the program alive.
        unsafe { self.recast_on(from, to, dtype, &self.streams.compute()) }
    }
}
