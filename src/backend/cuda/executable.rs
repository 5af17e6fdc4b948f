//! A plan that is tied to one frame: one CUDA graph, or a list of launches for a stream.

use std::collections::HashSet;
use std::sync::Arc;

use super::driver::call;
use super::graph::{CudaGraph, Instance, Node};
use super::handles::{Event, Stream};
use super::nodes::NodeTable;
use super::program::{Code, CudaProgram};
use super::timer::CudaTimer;
use super::{conditional, memsets};
use crate::backend::nvtx::stage;
use crate::backend::{Bindings, Executable, Handover, Timer};
use crate::base::{Error, Result};
use crate::codegen::Helper;

/// A graph that can be launched. Its source is not kept, which would take much of the host's memory.
pub(super) struct Instantiated {
    pub instance: Instance,
    pub nodes: NodeTable,
    #[cfg(test)]
    copy_sources: Vec<std::ops::Range<usize>>,
}

enum Form {
    Graph(Arc<Instantiated>),
    /// Each launch's number and arguments.
    Stream(Vec<(usize, Vec<u64>)>),
}

pub(super) struct CudaExecutable {
    form: Form,
    uploaded: Event,
    finished: Event,
    /// These two keep alive all that `form` points at.
    program: Arc<CudaProgram>,
    bindings: Bindings,
}

pub(super) fn arguments(program: &CudaProgram, bindings: &Bindings, number: usize) -> Vec<u64> {
    let latch = matches!(program.code[number], Code::Kernel(_)).then_some(bindings.latch.address() as u64);
    latch.into_iter().chain(bindings.resolve(&program.plan.launches[number])).collect()
}

/// The plan as a graph, which is valid while `program` and `bindings` live. `stream` is idle.
fn build(program: &CudaProgram, bindings: &Bindings, stream: &Stream) -> Result<(CudaGraph, NodeTable)> {
    let launches = &program.plan.launches;
    // `ends` holds the nodes that end each launch so far. `body` is the first launch of the conditional
    // node that is being filled, if one is: no edge leads into it from outside.
    let add = |graph: &mut CudaGraph,
               ends: &mut Vec<Vec<Node>>,
               nodes: &mut NodeTable,
               body: Option<usize>,
               number: usize| {
        let first = body.unwrap_or(0);
        let launch = &launches[number];
        let overlaps = launches[number].overlaps.filter(|&before| ends[before].len() == 1);
        let after = nodes_of(ends, launch.after.iter().filter(|&&before| before >= first && Some(before) != overlaps));
        let args = arguments(program, bindings, number);
        // SAFETY: the code was made for this launch, and the executable owns it and the memory.
        let (last, count, blocks) = unsafe {
            match &program.code[number] {
                Code::Copy(bytes) => (vec![graph.add_upload(args[0], args[1], *bytes, &after)?], 1, None),
                Code::Kernel(function) => (vec![graph.add_kernel(function, &args, &after)?], 1, Some(function.blocks)),
                // NCCL knows a capture by its graph, and takes a second one into the same graph for the first.
                Code::Library(library) if launch.work.exchange().is_some() => {
                    let mut own = CudaGraph::new(program.streams.context)?;
                    own.add_captured(library, &args, &[], stream)?;
                    nodes.add_child(number, own.node_count()?);
                    (vec![graph.add_child(&own, &after)?], 1, None)
                }
                Code::Library(library) => {
                    let before = graph.node_count()?;
                    let mut last = graph.add_captured(library, &args, &after, stream)?;
                    // The device launches a body itself, and the driver numbers its nodes otherwise once one is removed.
                    let fill = program.helpers.get(&Helper::Fill).filter(|_| body.is_none());
                    let removed = fill.map_or(Ok(0), |fill| memsets::replace(graph, fill, &after, &mut last))?;
                    (last, graph.node_count()? - before + removed, None)
                }
            }
        };
        if let Some(before) = overlaps {
            // SAFETY: these are the graph's nodes, only a generated kernel overlaps, and `after` has left that edge out.
            unsafe { graph.add_programmatic_edge(ends[before][0], last[0])? };
        }
        ends.push(last);
        nodes.add(number, count, blocks, body.is_some());
        Ok(())
    };
    let mut graph = CudaGraph::new(program.streams.context)?;
    let mut ends = Vec::new();
    let mut nodes = NodeTable::default();
    for (mut stretch, is_conditional) in conditional::stretches(&program.plan) {
        let first = stretch.start;
        if !is_conditional {
            stretch.try_for_each(|number| add(&mut graph, &mut ends, &mut nodes, None, number))?;
            continue;
        }
        let after = nodes_of(
            &ends,
            launches[stretch.clone()].iter().flat_map(|launch| &launch.after).filter(|&&before| before < first),
        );
        let conditions = bindings.guard(&launches[first]);
        let decide = &program.helpers[&Helper::Decide { conditions: conditions.len() }];
        let body = |graph: &mut CudaGraph| {
            stretch.try_for_each(|number| add(graph, &mut ends, &mut nodes, Some(first), number))
        };
        // SAFETY: as in `add`.
        let node = unsafe { graph.add_conditional(decide, &conditions, &after, body)? };
        ends[first..].fill(vec![node]);
        nodes.add_conditional();
    }
    Ok((graph, nodes))
}

/// The distinct nodes that end some launches, in order.
pub(super) fn nodes_of<'a>(ends: &[Vec<Node>], launches: impl Iterator<Item = &'a usize>) -> Vec<Node> {
    let mut seen = HashSet::new();
    launches.flat_map(|&launch| &ends[launch]).copied().filter(|&node| seen.insert(node)).collect()
}

impl CudaExecutable {
    pub fn new(program: Arc<CudaProgram>, bindings: Bindings, order: Option<&[usize]>) -> Result<Self> {
        let _stage = stage!("instantiate");
        let context = program.streams.context;
        let form = if let Some(order) = order {
            Form::Stream(order.iter().map(|&number| (number, arguments(&program, &bindings, number))).collect())
        } else {
            let stream = Stream::new(context)?;
            let (graph, nodes) = build(&program, &bindings, &stream)?;
            Form::Graph(Arc::new(Instantiated {
                instance: graph.instantiate(&stream)?,
                nodes,
                #[cfg(test)]
                copy_sources: graph.copy_sources(),
            }))
        };
        Ok(Self { form, uploaded: Event::new(context)?, finished: Event::new(context)?, program, bindings })
    }

    #[track_caller]
    fn expect_graph(&self, what: &str) -> Result<()> {
        let Form::Stream(_) = self.form else { return Ok(()) };
        let reason = "a step that was captured with `Execution::Stream` has no CUDA graph; use `capture`".to_owned();
        Err(Error::argument(what, reason))
    }
}

impl Executable for CudaExecutable {
    unsafe fn launch(&self, after_uploads: bool, handovers: &[Handover]) -> Result<()> {
        let streams = &self.program.streams;
        streams.context.bind()?;
        if after_uploads {
            self.uploaded.record(&streams.feeds)?;
            streams.queue.follow(&self.uploaded)?;
        }
        let queued = match &self.form {
            Form::Graph(graph) => {
                self.program.log.add(|| graph.clone());
                // SAFETY: `Self` owns all that the graph points at, and waits for it when dropped.
                unsafe { call!(cuGraphLaunch(graph.instance.raw(), streams.queue.raw())) }
            }
            Form::Stream(calls) => calls.iter().try_for_each(|(number, args)| {
                // SAFETY: the arguments were made for this launch, and `Self` owns the code and the memory.
                unsafe { self.program.launch_on(*number, args, &streams.queue) }
            }),
        };
        // SAFETY: the caller keeps their memory until the launch has finished.
        let queued =
            queued.and_then(|()| unsafe { streams.hand_over(handovers, &self.bindings.latch, &streams.queue) });
        // Even a launch that failed halfway has to be waited for.
        queued.and(self.finished.record(&streams.queue))
    }

    fn is_finished(&self) -> Result<bool> {
        self.finished.has_fired()
    }

    fn wait(&self) -> Result<()> {
        self.finished.wait()
    }

    fn start_timer(&self, buffer_multiple: usize) -> Result<Box<dyn Timer>> {
        self.expect_graph("timing launches")?;
        Ok(Box::new(CudaTimer::start(self.program.clone(), buffer_multiple)?))
    }

    fn driver_dot(&self) -> Result<String> {
        self.expect_graph("driver_dot")?;
        // The same program and memory give the same graph again.
        build(&self.program, &self.bindings, &Stream::new(self.program.streams.context)?)?.0.dot()
    }

    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>> {
        let Form::Graph(graph) = &self.form else { panic!("a stream has no copy nodes") };
        graph.copy_sources.clone()
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        // An error means that the device is lost, and then nothing is running.
        _ = self.wait();
    }
}
