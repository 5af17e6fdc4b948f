//! Collectives among processes, by NCCL.
//!
//! Initialising, aborting and destroying a communicator can each block forever on another process. The last two also
//! block until every CUDA graph that holds a collective is destroyed. So they run on their own threads, and never hold
//! [`enter`]. The first collective that uses an algorithm blocks too, while NCCL connects the ranks for it. So each is
//! captured on a thread as well.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;

use super::driver::{self, CudaContext, enter};
use super::graph::CudaGraph;
use super::handles::CudaStream;
use super::libraries::{LibrarySpec, Version, functions};
use crate::backend::{Abort, Span};
use crate::base::{DType, Error, Result};
use crate::compile::{ArgList, Bucket, CollectiveArgs, VOTE_WORDS};
use crate::graph::{CoarseOp, Collective, Reduction};

/// 2.18.0.
const MIN_VERSION: c_int = 21_800;
/// How long a rank that leaves waits for NCCL to send what is left.
const DESTROY_TIMEOUT: Duration = Duration::from_secs(5);

/// The color of a rank that joins no part of a split.
const NO_COLOR: c_int = -1;

type NcclHandle = *mut c_void;

#[repr(C)]
#[derive(Clone, Copy)]
struct NcclUniqueId([u8; 128]);

functions!(Functions {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(NcclHandle) -> *const c_char;
    ncclGetUniqueId(*mut NcclUniqueId) -> c_int;
    ncclCommInitRank(*mut NcclHandle, c_int, NcclUniqueId, c_int) -> c_int;
    ncclCommSplit(NcclHandle, c_int, c_int, *mut NcclHandle, *const c_void) -> c_int;
    ncclCommGetAsyncError(NcclHandle, *mut c_int) -> c_int;
    ncclCommAbort(NcclHandle) -> c_int;
    ncclCommDestroy(NcclHandle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(NcclHandle, NcclHandle, usize, c_int, c_int, NcclHandle, NcclHandle) -> c_int;
    ncclReduceScatter(NcclHandle, NcclHandle, usize, c_int, c_int, NcclHandle, NcclHandle) -> c_int;
    ncclAllGather(NcclHandle, NcclHandle, usize, c_int, NcclHandle, NcclHandle) -> c_int;
    ncclBroadcast(NcclHandle, NcclHandle, usize, c_int, c_int, NcclHandle, NcclHandle) -> c_int;
});

impl Functions {
    fn get() -> Result<&'static Self> {
        const LIBRARY: LibrarySpec =
            LibrarySpec { stem: "libnccl", companion: None, pip: "nvidia-nccl-cu", conda: "nccl" };
        static LOADED: OnceLock<Functions> = OnceLock::new();
        if let Some(functions) = LOADED.get() {
            return Ok(functions);
        }
        let driver: Version = driver::start()?;
        let functions = LIBRARY.open(
            driver.major,
            |name| std::env::var_os(name),
            |library| {
                let functions = Self::load(library)?;
                let mut version = 0;
                // SAFETY: it writes one integer.
                unsafe { (functions.ncclGetVersion)(&mut version) };
                // NCCL does not say which CUDA it was built for. Joining fails if the driver is too old for that.
                let cuda = driver.min(Version { major: super::libraries::NEWEST_MAJOR, minor: 0 });
                if version >= MIN_VERSION {
                    Ok((functions, cuda))
                } else {
                    Err(format!("its version {version} is before {MIN_VERSION}").into())
                }
            },
        )?;
        Ok(LOADED.get_or_init(|| functions))
    }

    fn check(&self, status: c_int, call: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give strings that live as long as the library, and the second ignores its argument.
        let [kind, details] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Backend { call: call.to_owned(), reason: format!("{kind}: {details}") })
    }
}

/// A new id for the rendezvous of the ranks. With `NCCL_COMM_ID` set, every process gets the same. Without it, this
/// process listens for the ranks at an address that the id holds.
pub(crate) fn unique_id() -> Result<[u8; 128]> {
    let functions = Functions::get()?;
    let mut id = NcclUniqueId([0; _]);
    // SAFETY: it writes one id.
    functions.check(unsafe { (functions.ncclGetUniqueId)(&mut id) }, "ncclGetUniqueId").map(|()| id.0)
}

/// Runs `work` on a new thread, which sends the outcome.
fn on_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<mpsc::Receiver<T>> {
    let (sender, outcome) = mpsc::channel();
    let thread = std::thread::Builder::new().name("refrain-nccl".to_owned()).spawn(move || _ = sender.send(work()));
    thread.map(|_| outcome).map_err(Error::no_thread)
}

/// An NCCL communicator. Every program with a collective shares its ownership, so it outlives their CUDA graphs.
pub(crate) struct Communicator {
    functions: &'static Functions,
    context: &'static CudaContext,
    raw: usize,
    timeout: Mutex<Duration>,
    /// Held during each call on the handle, so that none overlaps the shutdown.
    in_use: Arc<Mutex<()>>,
    /// Set once the shutdown has begun, with a receiver that signals its end if its thread could start.
    shutdown: Mutex<Option<Option<mpsc::Receiver<()>>>>,
}

impl Communicator {
    /// Joins the other ranks. It gives `None` if they have not all joined within `timeout`.
    pub fn join(ordinal: usize, id: [u8; 128], [rank, count]: [usize; 2], timeout: Duration) -> Result<Option<Self>> {
        let functions = Functions::get()?;
        let context = CudaContext::get(ordinal)?;
        let joined = on_thread(move || {
            let mut raw = null_mut();
            context.bind()?;
            // SAFETY: it writes one handle.
            let status =
                unsafe { (functions.ncclCommInitRank)(&mut raw, count as c_int, NcclUniqueId(id), rank as c_int) };
            functions.check(status, "ncclCommInitRank")?;
            Ok(Self {
                functions,
                context,
                raw: raw as usize,
                timeout: timeout.into(),
                in_use: Arc::default(),
                shutdown: None.into(),
            })
        })?;
        joined.recv_timeout(timeout).ok().transpose()
    }

    /// The bytes that [`connect`](Self::connect) needs with this many ranks.
    pub fn bytes_to_connect(count: usize) -> usize {
        (1 + count) * size_of::<[i64; VOTE_WORDS]>()
    }

    /// Has NCCL connect the ranks for small collectives, while all are known to be there. Every build starts with such
    /// collectives, so a rank that is missing then is noticed by a launch, which can be aborted. Nothing runs.
    ///
    /// # Safety
    /// `memory` is on the device, and has [`bytes_to_connect`](Self::bytes_to_connect).
    pub unsafe fn connect(self: &Arc<Self>, memory: &Span) -> Result<()> {
        let operand = memory.address() as u64;
        let args = CollectiveArgs { operand, result: operand + size_of::<[i64; VOTE_WORDS]>() as u64 };
        for op in [Collective::AllGather, Collective::AllReduce(Reduction::Max), Collective::Broadcast { root: 0 }] {
            let bucket = Bucket { op, tensors: vec![(DType::I64, VOTE_WORDS)] };
            // SAFETY: the memory has room for the operand, and for a result from every rank.
            unsafe { self.capture(&bucket, args.into_list(), Box::new(memory.clone()))? };
        }
        Ok(())
    }

    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }

    /// A graph of one bucket. If NCCL is still connecting at the timeout, its thread is left behind with all that it uses.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch), for the graph's lifetime. `owner` keeps the memory of `args` allocated.
    pub(super) unsafe fn capture(
        self: &Arc<Self>,
        bucket: &Bucket,
        args: Vec<u64>,
        owner: Box<dyn Send>,
    ) -> Result<CudaGraph> {
        let mut graph = CudaGraph::new(self.context)?;
        let stream = CudaStream::new(self.context)?;
        let communicator = self.clone();
        let bucket = bucket.clone();
        let (start, started) = mpsc::channel();
        let outcome = on_thread(move || {
            driver::leave_lock_to_caller();
            let captured = started.recv().map_err(Error::no_thread).and_then(|()| {
                communicator.context.bind()?;
                // SAFETY: passed on from the caller, whose thread holds the locks.
                unsafe { graph.capture(&[], &stream, || communicator.launch(&bucket, &args, &stream)) }.map(drop)
            });
            // Freeing any of these takes those locks, so they go back to the caller.
            (captured, graph, (stream, owner, communicator))
        })?;
        // The locks stay with this thread, so that a capture that never ends does not keep them.
        let locks = (self.context.exclusive()?, enter());
        let timeout = *self.timeout.lock();
        _ = start.send(());
        let received = outcome.recv_timeout(timeout);
        drop(locks);
        let (captured, graph, _) = received.map_err(|_| Error::timed_out(timeout))?;
        captured.map(|()| graph)
    }

    /// What NCCL's own threads have run into, such as a connection that another rank's death has closed.
    pub fn failure(&self) -> Option<Error> {
        let _in_use = self.in_use.try_lock()?;
        self.shutdown.lock().is_none().then_some(())?;
        let mut status = 0;
        // SAFETY: the handle has not been ended, and the call writes one integer.
        unsafe { (self.functions.ncclCommGetAsyncError)(self.raw as NcclHandle, &mut status) };
        let cause = self.functions.check(status, "a collective").err()?;
        Some(Error::CollectiveTimeout { timeout: *self.timeout.lock(), cause: Some(cause.to_string()) })
    }

    /// Aborts the communicator. NCCL first tells its kernels to give up, and frees nothing while a graph needs it.
    ///
    /// Over a network, a kernel ends once it has handed its last bytes to NCCL's proxy thread. An abort stops that
    /// thread at once, and no call says when it is idle. Hence [`Abort::Together`].
    pub fn abort(&self, when: Abort) {
        self.shut_down(self.functions.ncclCommAbort, when);
    }

    /// A barrier among the hosts: a split that no rank joins, over NCCL's own sockets. It runs no kernel, so it does not
    /// matter which collectives each rank has queued. An abort ends it if it is still waiting.
    fn handshake(&self) -> impl FnOnce() -> Result<c_int> + Send + use<> {
        let Self { functions, context, raw, .. } = *self;
        move || {
            driver::overtake_stuck_calls();
            context.bind()?;
            // SAFETY: the call writes one null handle. An abort makes it return, as it does any call that is blocked.
            Ok(unsafe { (functions.ncclCommSplit)(raw as NcclHandle, NO_COLOR, 0, &mut null_mut(), null()) })
        }
    }

    fn shut_down(&self, finalize: unsafe extern "C" fn(NcclHandle) -> c_int, when: Abort) {
        let Self { context, raw, .. } = *self;
        let timeout = *self.timeout.lock();
        let in_use = self.in_use.clone();
        let handshake = self.handshake();
        let shut_down = move || {
            driver::overtake_stuck_calls();
            let _in_use = in_use.lock();
            if when == Abort::Together {
                _ = on_thread(handshake).map(|met| met.recv_timeout(timeout));
            }
            // SAFETY: the handle is ended once, and `launch` no longer uses it.
            _ = context.bind().map(|()| unsafe { finalize(raw as NcclHandle) });
        };
        self.shutdown.lock().get_or_insert_with(|| on_thread(shut_down).ok());
    }

    /// # Safety
    /// `args` are those of a launch of `bucket` in a plan for this many ranks, and stay allocated while it may run.
    pub(super) unsafe fn launch(&self, bucket: &Bucket, args: &[u64], stream: &CudaStream) -> Result<()> {
        let _in_use = self.in_use.lock();
        let f = self.functions;
        let comm = self.raw as NcclHandle;
        let stream = stream.raw().cast();
        let _entered = enter();
        if self.shutdown.lock().is_some() {
            return Err(Error::Backend {
                call: bucket.op.name().to_owned(),
                reason: "the communicator has ended".to_owned(),
            });
        }
        // SAFETY: the caller vouches for the addresses, and the group is ended on every path.
        unsafe {
            f.check((f.ncclGroupStart)(), "ncclGroupStart")?;
            let queued = bucket.tensors.iter().zip(Bucket::args(args)).try_for_each(|(&(dtype, count), args)| {
                let [from, to] = [args.operand, args.result].map(|address| address as NcclHandle);
                let dtype = type_code(dtype);
                let status = match bucket.op {
                    Collective::AllReduce(reduction) => {
                        (f.ncclAllReduce)(from, to, count, dtype, op_code(reduction), comm, stream)
                    }
                    Collective::ReduceScatter(reduction) => {
                        (f.ncclReduceScatter)(from, to, count, dtype, op_code(reduction), comm, stream)
                    }
                    Collective::AllGather => (f.ncclAllGather)(from, to, count, dtype, comm, stream),
                    Collective::Broadcast { root } => {
                        (f.ncclBroadcast)(from, to, count, dtype, root as c_int, comm, stream)
                    }
                };
                f.check(status, bucket.op.name())
            });
            queued.and(f.check((f.ncclGroupEnd)(), "ncclGroupEnd"))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            self.shut_down(self.functions.ncclCommDestroy, Abort::AtOnce);
            self.shutdown.get_mut().iter().flatten().for_each(|shutdown| _ = shutdown.recv_timeout(DESTROY_TIMEOUT));
        }
    }
}

fn type_code(dtype: DType) -> c_int {
    match dtype {
        DType::U8 | DType::Bool => 1,
        DType::I32 => 2,
        DType::I64 => 4,
        DType::F16 => 6,
        DType::F32 => 7,
        DType::F64 => 8,
        DType::BF16 => 9,
    }
}

fn op_code(reduction: Reduction) -> c_int {
    match reduction {
        Reduction::Sum => 0,
        Reduction::Max => 2,
        Reduction::Min => 3,
        Reduction::Mean => 4,
    }
}
