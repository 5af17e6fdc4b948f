//! A CUDA stream that the caller owns, and that may be capturing into the caller's graph.

use std::any::Any;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUstreamCaptureStatus};

use super::Cuda;
use super::build::{arguments, final_nodes_of};
use super::driver::call;
use super::graph::CudaNode;
use super::handles::CudaStream;
use super::program::CudaProgram;
use super::streams::CudaStreams;
use crate::backend::fork::Process;
use crate::backend::{Backend, Bindings, CopyOp, EventRef, OutputCopy, Program, SerialExecutor};
use crate::base::{Error, Result, Site};

pub(crate) struct ExternalStream<'a> {
    streams: &'a CudaStreams,
    stream: ManuallyDrop<CudaStream>,
}

/// The memory and code that a caller's graph keeps alive, through a CUDA user object.
type GraphResources = Box<dyn Any + Send>;

/// The user object's destructor, which the driver calls once no graph needs the resources. It must not call the driver,
/// so another thread frees them.
unsafe extern "C" fn release_resources(resources: *mut c_void) {
    static FREES: SerialExecutor = SerialExecutor::new("refrain-frees");
    // SAFETY: `attach_to_graph` made the box, and the driver calls this once.
    let resources = unsafe { Box::from_raw(resources.cast::<GraphResources>()) };
    FREES.submit(move || match IS_EXITING.lock().as_deref() {
        Ok(false) => drop(resources),
        _ => std::mem::forget(resources),
    });
}

/// Locked while graph resources are freed. It is the standard library's mutex, which needs no thread-local state at
/// exit.
static IS_EXITING: std::sync::Mutex<bool> = std::sync::Mutex::new(false);

/// Stops freeing graph resources once the process exits, so that no free races with the driver's shutdown. The driver
/// registered its `atexit` handler first, so that one runs after ours.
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

/// Adds a caller's `CUgraph` to the capture that `stream` is in, between copies into and out of the memory that it uses.
/// A copy is a source, a destination and a number of bytes. It is for the closure of a
/// [`stream_work`](crate::CustomOp::stream_work), in which Refrain already holds its lock on the driver.
///
/// # Safety
/// The handles are alive, and the memory stays allocated for as long as the captured graph does.
pub unsafe fn add_to_capture(stream: *mut c_void, graph: *mut c_void, copies: [&[[u64; 3]]; 2]) -> Result<()> {
    let stream = stream.cast();
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut parent = null_mut();
    let mut after = null();
    let mut count = 0;
    let mut node = null_mut();
    let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
    let check = |status| super::driver::check(status, "adding PyTorch's kernel to the graph");
    // SAFETY: passed on from the caller. The list of dependencies is used before the next call on the stream.
    unsafe {
        let copy = |&[from, to, bytes]: &[u64; 3]| check(sys::cuMemcpyDtoDAsync_v2(to, from, bytes as usize, stream));
        copies[0].iter().try_for_each(copy)?;
        let edges = null_mut();
        check(sys::cuStreamGetCaptureInfo_v3(
            stream,
            &mut status,
            null_mut(),
            &mut parent,
            &mut after,
            edges,
            &mut count,
        ))?;
        check(sys::cuGraphAddChildGraphNode(
            &mut node,
            parent,
            if count == 0 { null() } else { after },
            count,
            graph.cast(),
        ))?;
        check(sys::cuStreamUpdateCaptureDependencies_v2(stream, &mut node, null(), 1, replace))?;
        copies[1].iter().try_for_each(copy)
    }
}

impl<'a> ExternalStream<'a> {
    /// `what` names the public call in errors. It fails unless the stream's capture state matches `must_be_capturing`.
    ///
    /// # Safety
    /// If the back end is CUDA, `raw` is a `CUstream` that outlives the result.
    #[track_caller]
    pub unsafe fn new(backend: &'a dyn Backend, raw: *mut c_void, what: &str, must_be_capturing: bool) -> Result<Self> {
        let Some(Cuda(streams)) = (backend as &dyn Any).downcast_ref() else {
            return Err(Error::argument(what, "the engine is not on a GPU, so it has no use for a CUDA stream"));
        };
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut context = null_mut();
        streams.context.bind()?;
        // SAFETY: the caller vouches for the stream, and each call writes one value.
        unsafe {
            call!(cuStreamIsCapturing(raw.cast(), &mut status))?;
            match (status, must_be_capturing) {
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
            Ok(Self { streams, stream: CudaStream::borrowed(streams.context, raw.cast()) })
        }
    }

    pub fn record_event(&self) -> Result<EventRef> {
        self.streams.context.bind().and_then(|()| self.streams.record_event(&self.stream))
    }

    pub fn wait_events(&self, events: &[EventRef]) -> Result<()> {
        self.streams.wait_events(&self.stream, events)
    }

    /// The graph that the stream is capturing into, and the nodes that its next work will depend on.
    fn capture_info(&self) -> Result<(sys::CUgraph, Vec<CudaNode>)> {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut graph = null_mut();
        let mut dependencies = null();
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
                &mut dependencies,
                &mut edges,
                &mut count
            ))?;
            Ok((graph, (0..count).map(|i| *dependencies.add(i)).collect()))
        }
    }

    fn set_capture_dependencies(&self, mut nodes: Vec<CudaNode>) -> Result<()> {
        let replace = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES as u32;
        let list = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
        // SAFETY: the nodes are this capture's, and the list is read during the call.
        unsafe { call!(cuStreamUpdateCaptureDependencies_v2(self.stream.raw(), list, null(), nodes.len(), replace)) }
    }

    /// Makes the captured graph, and each instance of it, an owner of `resources`.
    fn attach_to_graph(&self, resources: GraphResources) -> Result<()> {
        stop_frees_at_exit();
        let graph = self.capture_info()?.0;
        let resources = Box::into_raw(Box::new(resources));
        let mut object = null_mut();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: the box has one owner on every path, and our own reference to the user object is released at the end.
        unsafe {
            call!(cuUserObjectCreate(&mut object, resources.cast(), Some(release_resources), 1, flags))
                .inspect_err(|_| drop(Box::from_raw(resources)))?;
            call!(cuGraphRetainUserObject(graph, object, 1, 0)).and(call!(cuUserObjectRelease(object, 1)))
        }
    }

    /// Adds one launch of `program` to the capture, with the plan's edges. In front of it go `feeds`, and a recast of
    /// every rounded copy. The graph keeps alive all that the launch uses, and `extra_resources`.
    ///
    /// # Safety
    /// `program` is of this back end. Nothing else touches the memory while the caller's graph runs.
    pub unsafe fn capture_launch(
        &self,
        program: Arc<dyn Program>,
        bindings: Bindings,
        feeds: Vec<CopyOp>,
        output_copies: Vec<OutputCopy>,
        extra_resources: impl Any + Send,
    ) -> Result<()> {
        let program: Arc<CudaProgram> = Arc::downcast(program).expect("a GPU's programs are CUDA's");
        let streams = self.streams;
        let stream = &*self.stream;
        let plan = &program.plan;
        self.attach_to_graph(Box::new((
            program.clone(),
            bindings.clone(),
            feeds.clone(),
            output_copies.clone(),
            extra_resources,
        )))?;
        // SAFETY: the graph now owns all that these nodes point at.
        unsafe {
            feeds.iter().try_for_each(|feed| streams.enqueue_op(feed, stream))?;
            let variables = || bindings.variables.iter().zip(&plan.trace.variables);
            for (copy, variable) in variables().filter(|(span, _)| span.len() > 0) {
                let original =
                    variable.original().and_then(|name| variables().find(|(_, other)| other.port.name == name));
                if let Some((original, _)) = original {
                    program.recast_on(original, copy, variable.port.dtype, stream)?;
                }
            }
            let start = self.capture_info()?.1;
            let mut final_nodes = Vec::new();
            let mut is_sink = vec![true; plan.launches.len()];
            for (number, launch) in plan.launches.iter().enumerate() {
                self.set_capture_dependencies(if launch.after.is_empty() {
                    start.clone()
                } else {
                    final_nodes_of(&final_nodes, launch.after.iter())
                })?;
                program.launch_on(number, &arguments(&program, &bindings, number), stream)?;
                final_nodes.push(self.capture_info()?.1);
                launch.after.iter().for_each(|&before| is_sink[before] = false);
            }
            let sinks: Vec<_> = (0..final_nodes.len()).filter(|&number| is_sink[number]).collect();
            self.set_capture_dependencies(if sinks.is_empty() {
                start
            } else {
                final_nodes_of(&final_nodes, sinks.iter())
            })?;
            streams.copy_outputs(&output_copies, &bindings.latch, stream)
        }
    }
}
