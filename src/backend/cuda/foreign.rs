//! A caller's own stream, and the capture that it may be in.

use std::any::Any;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::Cuda;
use super::driver::call;
use super::executable::{arguments, nodes_of};
use super::graph::Node;
use super::handles::Stream;
use super::program::CudaProgram;
use super::streams::Streams;
use crate::backend::fork::Process;
use crate::backend::{Backend, Bindings, Errands, Handover, Mark, Move, Program};
use crate::base::{Error, Result, Site};

pub(crate) struct Foreign<'a> {
    streams: &'a Streams,
    stream: ManuallyDrop<Stream>,
}

/// What a caller's graph owns.
type Kept = Box<dyn Any + Send>;

/// The driver calls this once no graph needs the memory any more. It must not call the driver in turn.
unsafe extern "C" fn let_go(kept: *mut c_void) {
    static FREES: Errands = Errands::new("refrain-frees");
    // SAFETY: `keep` made the box, and the driver calls this once.
    let kept = unsafe { Box::from_raw(kept.cast::<Kept>()) };
    FREES.send(move || match IS_EXITING.lock().as_deref() {
        Ok(false) => drop(kept),
        _ => std::mem::forget(kept),
    });
}

/// Held while such memory is freed. It is the standard library's, which needs no thread-local state at exit.
static IS_EXITING: std::sync::Mutex<bool> = std::sync::Mutex::new(false);

/// Keeps those frees out of the driver once the process ends. The driver's own handler was there first, and so runs later.
fn stop_frees_at_exit() {
    static OWNER: OnceLock<Process> = OnceLock::new();
    extern "C" fn stop() {
        if OWNER.get().is_some_and(|process| process.is_current()) {
            _ = IS_EXITING.lock().map(|mut is_exiting| *is_exiting = true);
        }
    }
    OWNER.get_or_init(|| {
        // SAFETY: the handler only takes a lock.
        unsafe { libc::atexit(stop) };
        Process::current()
    });
}

impl<'a> Foreign<'a> {
    /// `what` is the caller's call, and `captures` says whether the stream has to be in a capture, or must not be.
    ///
    /// # Safety
    /// `raw` is a `CUstream` that outlives the result, unless the back end is no GPU.
    #[track_caller]
    pub unsafe fn new(backend: &'a dyn Backend, raw: *mut c_void, what: &str, captures: bool) -> Result<Self> {
        let Some(Cuda(streams)) = (backend as &dyn Any).downcast_ref() else {
            return Err(Error::argument(what, "the engine is not on a GPU, so it has no use for a CUDA stream"));
        };
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut context = null_mut();
        streams.context.bind()?;
        // SAFETY: the caller vouches for the stream, and each call writes one value.
        unsafe {
            call!(cuStreamIsCapturing(raw.cast(), &mut status))?;
            match (status, captures) {
                (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, false)
                | (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE, true) => {}
                (_, true) => {
                    return Err(Error::argument(what, "the stream is in no capture, or in one that has failed"));
                }
                (_, false) => return Err(Error::CaptureInProgress { what: what.to_owned(), at: Site::caller() }),
            }
            call!(cuStreamGetCtx(raw.cast(), &mut context))?;
            if context != streams.context.raw() {
                return Err(Error::argument(what, "the stream is not in the primary context of the engine's GPU"));
            }
            Ok(Self { streams, stream: Stream::borrowed(streams.context, raw.cast()) })
        }
    }

    pub fn mark(&self) -> Result<Mark> {
        self.streams.context.bind().and_then(|()| self.streams.mark(&self.stream))
    }

    pub fn follow(&self, marks: &[Mark]) -> Result<()> {
        self.streams.follow(&self.stream, marks)
    }

    /// The graph that the stream is captured into, and the nodes that its next work will follow.
    fn captured(&self) -> Result<(sys::CUgraph, Vec<Node>)> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut graph = null_mut();
        let mut last = null();
        let mut edges = null();
        let mut count = 0;
        // SAFETY: the list is copied before the next call on the stream.
        unsafe {
            let stream = self.stream.raw();
            call!(cuStreamGetCaptureInfo_v3(
                stream,
                &mut status,
                null_mut(),
                &mut graph,
                &mut last,
                &mut edges,
                &mut count
            ))?;
            Ok((graph, (0..count).map(|i| *last.add(i)).collect()))
        }
    }

    fn continue_from(&self, mut nodes: Vec<Node>) -> Result<()> {
        let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
        let list = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
        // SAFETY: the nodes are this capture's, and the list is read during the call.
        unsafe { call!(cuStreamUpdateCaptureDependencies_v2(self.stream.raw(), list, null(), nodes.len(), replace)) }
    }

    /// Makes the captured graph, and each instance of it, an owner of `kept`.
    fn keep(&self, kept: Kept) -> Result<()> {
        stop_frees_at_exit();
        let graph = self.captured()?.0;
        let kept = Box::into_raw(Box::new(kept));
        let mut object = null_mut();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the box has one owner on every path, and our own count of the object is given up at the end.
        unsafe {
            call!(cuUserObjectCreate(&mut object, kept.cast(), Some(let_go), 1, flags))
                .inspect_err(|_| drop(Box::from_raw(kept)))?;
            call!(cuGraphRetainUserObject(graph, object, 1, 0)).and(call!(cuUserObjectRelease(object, 1)))
        }
    }

    /// Adds one launch of `program` to the capture, with the plan's edges, and has the graph keep all that it uses and
    /// `also`. It begins with `feeds`, and by rounding every copy of a parameter anew.
    ///
    /// # Safety
    /// `program` is of this back end. Nothing else touches the memory while the caller's graph runs.
    pub unsafe fn record(
        &self,
        program: Arc<dyn Program>,
        bindings: Bindings,
        feeds: Vec<Move>,
        handovers: Vec<Handover>,
        also: impl Any + Send,
    ) -> Result<()> {
        let program: Arc<CudaProgram> = Arc::downcast(program).expect("a GPU's programs are CUDA's");
        let streams = self.streams;
        let stream = &*self.stream;
        let plan = &program.plan;
        self.keep(Box::new((program.clone(), bindings.clone(), feeds.clone(), handovers.clone(), also)))?;
        // SAFETY: the graph now owns all that these nodes point at.
        unsafe {
            feeds.iter().try_for_each(|feed| streams.start(feed, stream))?;
            for (copy, variable) in
                bindings.variables.iter().zip(&plan.trace.variables).filter(|(own, _)| own.len() > 0)
            {
                let mut all = bindings.variables.iter().zip(&plan.trace.variables);
                if let Some((original, _)) =
                    variable.original().and_then(|name| all.find(|(_, own)| own.port.name == name))
                {
                    program.recast_on(original, copy, variable.port.dtype, stream)?;
                }
            }
            let start = self.captured()?.1;
            let mut ends = Vec::new();
            let mut is_last = vec![true; plan.launches.len()];
            for (number, launch) in plan.launches.iter().enumerate() {
                self.continue_from(if launch.after.is_empty() {
                    start.clone()
                } else {
                    nodes_of(&ends, launch.after.iter())
                })?;
                program.launch_on(number, &arguments(&program, &bindings, number), stream)?;
                ends.push(self.captured()?.1);
                launch.after.iter().for_each(|&before| is_last[before] = false);
            }
            let last: Vec<_> = (0..ends.len()).filter(|&number| is_last[number]).collect();
            self.continue_from(if last.is_empty() { start } else { nodes_of(&ends, last.iter()) })?;
            streams.hand_over(&handovers, &bindings.latch, stream)
        }
    }
}
