//! A plan that is tied to one frame: one CUDA graph, or a list of launches for a stream.

use std::collections::HashSet;
use std::ptr::null_mut;
use std::sync::Arc;

use super::conditional;
use super::driver::call;
use super::graph::{CudaGraph, Instance, Node};
use super::handles::{Event, Stream};
use super::program::{Code, CudaProgram};
use crate::backend::{Bindings, Executable};
use crate::base::Result;
use crate::compile::Work;

enum Form {
    Graph {
        instance: Instance,
        #[cfg(test)]
        graph: CudaGraph,
    },
    /// Each launch's number and arguments.
    Stream(Vec<(usize, Vec<u64>)>),
}

pub(super) struct CudaExecutable {
    form: Form,
    uploaded: Event,
    finished: Event,
    /// These two keep alive all that `form` points at.
    program: Arc<CudaProgram>,
    _bindings: Bindings,
}

fn arguments(program: &CudaProgram, bindings: &Bindings, number: usize) -> Vec<u64> {
    let latch = matches!(program.code[number], Code::Kernel(_)).then_some(bindings.latch.address() as u64);
    latch.into_iter().chain(bindings.resolve(&program.plan.launches[number])).collect()
}

/// The plan as a graph, which is valid while `program` and `bindings` live. `stream` is idle.
fn build(program: &CudaProgram, bindings: &Bindings, stream: &Stream) -> Result<CudaGraph> {
    let launches = &program.plan.launches;
    // `ends` holds the nodes that end each launch so far. Only launches from `first` are in this graph.
    let add = |graph: &mut CudaGraph, ends: &mut Vec<Vec<Node>>, first: usize, number: usize| {
        let after = nodes_of(ends, launches[number].after.iter().filter(|&&before| before >= first));
        let args = arguments(program, bindings, number);
        // SAFETY: the code was made for this launch, and the executable owns it and the memory.
        ends.push(unsafe {
            match &program.code[number] {
                Code::Copy(bytes) => vec![graph.add_upload(args[0], args[1], *bytes, &after)?],
                Code::Kernel(function) => vec![graph.add_kernel(function, &args, &after)?],
                Code::Gemm(gemm) => graph.add_gemm(gemm, &args, &after, stream)?,
            }
        });
        Ok(())
    };
    let (mut graph, mut ends) = (CudaGraph::new(program.streams.context)?, Vec::new());
    for (mut stretch, is_conditional) in conditional::stretches(&program.plan) {
        let first = stretch.start;
        if !is_conditional {
            stretch.try_for_each(|number| add(&mut graph, &mut ends, 0, number))?;
            continue;
        }
        let after = nodes_of(
            &ends,
            launches[stretch.clone()].iter().flat_map(|launch| &launch.after).filter(|&&before| before < first),
        );
        let conditions = bindings.guard(&launches[first]);
        let decide = &program.deciders[&Work::Decide { conditions: conditions.len() }];
        let body = |graph: &mut CudaGraph| stretch.try_for_each(|number| add(graph, &mut ends, first, number));
        // SAFETY: as in `add`.
        let node = unsafe { graph.add_conditional(decide, &conditions, &after, body)? };
        ends[first..].fill(vec![node]);
    }
    Ok(graph)
}

/// The distinct nodes that end some launches, in order.
fn nodes_of<'a>(ends: &[Vec<Node>], launches: impl Iterator<Item = &'a usize>) -> Vec<Node> {
    let mut seen = HashSet::new();
    launches.flat_map(|&launch| &ends[launch]).copied().filter(|&node| seen.insert(node)).collect()
}

impl CudaExecutable {
    pub fn new(program: Arc<CudaProgram>, bindings: Bindings, order: Option<&[usize]>) -> Result<Self> {
        let context = program.streams.context;
        let form = if let Some(order) = order {
            Form::Stream(order.iter().map(|&number| (number, arguments(&program, &bindings, number))).collect())
        } else {
            let stream = Stream::new(context)?;
            let graph = build(&program, &bindings, &stream)?;
            Form::Graph {
                instance: graph.instantiate(&stream)?,
                #[cfg(test)]
                graph,
            }
        };
        Ok(Self { form, uploaded: Event::new(context)?, finished: Event::new(context)?, program, _bindings: bindings })
    }

    fn launch_on_stream(&self, number: usize, args: &[u64]) -> Result<()> {
        let queue = &self.program.streams.queue;
        // SAFETY: the code was made for this launch, and `Self` owns it and the memory.
        unsafe {
            match &self.program.code[number] {
                Code::Copy(bytes) => call!(cuMemcpyHtoDAsync_v2(args[1], args[0] as *const _, *bytes, queue.raw())),
                Code::Gemm(gemm) => gemm.launch(args, queue),
                Code::Kernel(kernel) => {
                    let mut pointers = [args.as_ptr().cast_mut().cast()];
                    call!(cuLaunchKernel(
                        kernel.raw(),
                        kernel.blocks,
                        1,
                        1,
                        kernel.threads,
                        1,
                        1,
                        0,
                        queue.raw(),
                        pointers.as_mut_ptr(),
                        null_mut()
                    ))
                }
            }
        }
    }
}

impl Executable for CudaExecutable {
    unsafe fn launch(&self, after_uploads: bool) -> Result<()> {
        let streams = &self.program.streams;
        streams.context.bind()?;
        if after_uploads {
            self.uploaded.record(&streams.uploads)?;
            streams.queue.follow(&self.uploaded)?;
        }
        let queued = match &self.form {
            // SAFETY: `Self` owns all that the graph points at, and waits for it when dropped.
            Form::Graph { instance, .. } => unsafe { call!(cuGraphLaunch(instance.raw(), streams.queue.raw())) },
            Form::Stream(calls) => calls.iter().try_for_each(|(number, args)| self.launch_on_stream(*number, args)),
        };
        // Even a launch that failed halfway has to be waited for.
        queued.and(self.finished.record(&streams.queue))
    }

    fn is_finished(&self) -> Result<bool> {
        self.finished.has_fired()
    }

    fn wait(&self) -> Result<()> {
        self.finished.wait()
    }

    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>> {
        let Form::Graph { graph, .. } = &self.form else { panic!("a stream has no copy nodes") };
        graph.copy_sources()
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        // An error means that the device is lost, and then nothing is running.
        _ = self.wait();
    }
}
