//! A plan bound to one frame: one CUDA graph, or a list of launches for a stream.

use std::collections::HashSet;
use std::sync::Arc;

use super::copy_table::CopyTable;
use super::driver::call;
use super::graph::{CudaGraph, CudaNode, GraphExec};
use super::handles::{CudaEvent, CudaStream};
use super::nodes::NodeTable;
use super::program::{CudaProgram, LaunchCode, LibraryCall};
use super::timer::CudaTimer;
use super::{conditional, memsets};
use crate::backend::nvtx::stage;
use crate::backend::{Bindings, Executable, OutputCopy, Span, Timer};
use crate::base::{Error, Result};
use crate::codegen::Helper;
use crate::compile::{ArgList, OpWork, UploadArgs};

/// An instantiated graph. The graph that it came from is not kept, since that takes a lot of host memory.
pub(super) struct Instantiated {
    pub instance: GraphExec,
    pub nodes: NodeTable,
    #[cfg(test)]
    copy_sources: Vec<std::ops::Range<usize>>,
}

enum LaunchMode {
    Graph(Arc<Instantiated>),
    /// Each launch's number and arguments.
    Stream(Vec<(usize, Vec<u64>)>),
}

pub(super) struct CudaExecutable {
    mode: LaunchMode,
    feeds_done: CudaEvent,
    finished: CudaEvent,
    /// These two keep alive all that `mode` points at.
    program: Arc<CudaProgram>,
    bindings: Bindings,
}

/// The arguments of a launch. A generated kernel takes the latch's address first.
pub(super) fn arguments(program: &CudaProgram, bindings: &Bindings, number: usize) -> Vec<u64> {
    let latch = matches!(program.code[number], LaunchCode::Kernel(_)).then_some(bindings.latch.address() as u64);
    latch.into_iter().chain(bindings.resolve(&program.plan.launches[number])).collect()
}

/// Builds the plan's CUDA graph, which is valid while `program` and `bindings` live. `stream` must be idle.
fn build(program: &CudaProgram, bindings: &Bindings, stream: &CudaStream) -> Result<(CudaGraph, NodeTable)> {
    let launches = &program.plan.launches;
    let mut graph = CudaGraph::new(program.streams.context)?;
    let copy_table = CopyTable::of(program, bindings);
    // SAFETY: the executable owns the program and the memory.
    let start = Vec::from_iter(copy_table.as_ref().map_or(Ok(None), |table| unsafe { table.add_inputs(&mut graph) })?);
    // `final_nodes` holds the last nodes of each launch so far. Inside a conditional node, `body` is the first launch
    // of its body. Edges from earlier launches are then left out, since none may enter a body.
    let add_launch = |graph: &mut CudaGraph,
                      final_nodes: &mut Vec<Vec<CudaNode>>,
                      nodes: &mut NodeTable,
                      body: Option<usize>,
                      number: usize| {
        let first = body.unwrap_or(0);
        let launch = &launches[number];
        if bindings.skips(launch) {
            final_nodes.push(final_nodes_of(final_nodes, launch.after.iter()));
            return Ok(());
        }
        let pdl_predecessor = launch.pdl_after.filter(|&before| final_nodes[before].len() == 1);
        let after = final_nodes_of(
            final_nodes,
            launch.after.iter().filter(|&&before| before >= first && Some(before) != pdl_predecessor),
        );
        let after = if launch.after.is_empty() && body.is_none() { start.clone() } else { after };
        let args = arguments(program, bindings, number);
        // SAFETY: the code was made for this launch, and the executable owns it and the memory.
        let (last, count, blocks) = unsafe {
            match &program.code[number] {
                LaunchCode::Copy(bytes) => {
                    let UploadArgs { from, to } = UploadArgs::from_list(&args);
                    (vec![graph.add_memcpy_to_device(from, to, *bytes, &after)?], 1, None)
                }
                LaunchCode::Kernel(function) => {
                    (vec![graph.add_kernel(function, &args, &after)?], 1, Some(function.blocks))
                }
                // NCCL identifies a capture by its graph, and would mistake a second capture into the same graph for
                // the first. So each collective is captured into a child graph.
                LaunchCode::Library(library) if let LibraryCall::Collective(communicator, bucket) = &**library => {
                    let child = communicator.capture(bucket, args, Box::new(bindings.clone()))?;
                    nodes.add_child(number, child.node_count()?);
                    (vec![graph.add_child(&child, &after)?], 1, None)
                }
                LaunchCode::Library(library) => {
                    let count_before = graph.node_count()?;
                    let mut last = graph.add_captured(library, &args, &after, stream)?;
                    // A user's op, such as a kernel of PyTorch's, may add a child graph.
                    if matches!(launch.work.op(), Some(OpWork::Custom(_))) && body.is_none() {
                        nodes.add_child(number, graph.nested_node_count(count_before)?);
                    }
                    // Memsets in a conditional body stay. The device launches a body, so they cost the host nothing,
                    // and removing one would change how the driver numbers the nodes.
                    let fill = program.helpers.get(&Helper::Fill).filter(|_| body.is_none());
                    let removed = fill.map_or(Ok(0), |fill| memsets::replace(graph, fill, &after, &mut last))?;
                    (last, graph.node_count()? - count_before + removed, None)
                }
            }
        };
        if let Some(before) = pdl_predecessor {
            // SAFETY: both nodes are in this graph, only a generated kernel has a PDL predecessor, and `after` left
            // that edge out.
            unsafe { graph.add_programmatic_edge(final_nodes[before][0], last[0])? };
        }
        final_nodes.push(last);
        nodes.add(number, count, blocks, body.is_some());
        Ok(())
    };
    let mut final_nodes = Vec::new();
    let mut nodes = NodeTable::default();
    nodes.add_others(start.len());
    for (mut range, is_conditional) in conditional::runs(&program.plan) {
        let first = range.start;
        if !(is_conditional && program.has_conditional_nodes) {
            range.try_for_each(|number| add_launch(&mut graph, &mut final_nodes, &mut nodes, None, number))?;
            continue;
        }
        let after = final_nodes_of(
            &final_nodes,
            launches[range.clone()].iter().flat_map(|launch| &launch.after).filter(|&&before| before < first),
        );
        let after = if after.is_empty() { start.clone() } else { after };
        let conditions = bindings.guard(&launches[first]);
        let decide = &program.helpers[&Helper::SetConditional { conditions: conditions.len() }];
        let body = |graph: &mut CudaGraph| {
            range.try_for_each(|number| add_launch(graph, &mut final_nodes, &mut nodes, Some(first), number))
        };
        // SAFETY: as in `add_launch`.
        let node = unsafe { graph.add_conditional(decide, &conditions, &after, body)? };
        final_nodes[first..].fill(vec![node]);
        nodes.add_others(2);
    }
    if let Some(table) = copy_table {
        let followed: HashSet<_> = launches.iter().flat_map(|launch| &launch.after).collect();
        let sinks = Vec::from_iter((0..launches.len()).filter(|number| !followed.contains(number)));
        let after = if sinks.is_empty() { start } else { final_nodes_of(&final_nodes, sinks.iter()) };
        // SAFETY: as for the inputs.
        nodes.add_others(unsafe { table.add_outputs(&mut graph, &after)? }.iter().count());
    }
    Ok((graph, nodes))
}

/// The final nodes of `launches`, in order and without duplicates.
pub(super) fn final_nodes_of<'a>(
    final_nodes: &[Vec<CudaNode>],
    launches: impl Iterator<Item = &'a usize>,
) -> Vec<CudaNode> {
    let mut seen = HashSet::new();
    launches.flat_map(|&launch| &final_nodes[launch]).copied().filter(|&node| seen.insert(node)).collect()
}

impl CudaExecutable {
    pub fn new(program: Arc<CudaProgram>, bindings: Bindings, order: Option<&[usize]>) -> Result<Self> {
        let _stage = stage!("instantiate");
        let context = program.streams.context;
        let mode = if let Some(order) = order {
            LaunchMode::Stream(order.iter().map(|&number| (number, arguments(&program, &bindings, number))).collect())
        } else {
            let stream = CudaStream::new(context)?;
            let (graph, nodes) = build(&program, &bindings, &stream)?;
            LaunchMode::Graph(Arc::new(Instantiated {
                instance: graph.instantiate(&stream)?,
                nodes,
                #[cfg(test)]
                copy_sources: graph.copy_sources(),
            }))
        };
        Ok(Self { mode, feeds_done: CudaEvent::new(context)?, finished: CudaEvent::new(context)?, program, bindings })
    }

    #[track_caller]
    fn expect_graph(&self, what: &str) -> Result<()> {
        let LaunchMode::Stream(_) = self.mode else { return Ok(()) };
        let reason = "a step that was captured with `Execution::Stream` has no CUDA graph; use `capture`".to_owned();
        Err(Error::argument(what, reason))
    }
}

impl Executable for CudaExecutable {
    unsafe fn copies_input(&self, input: usize, from: &Span, to: &Span) -> bool {
        let table = CopyTable::of(&self.program, &self.bindings);
        // SAFETY: passed on from the caller.
        table.map(|table| unsafe { table.set_input(input, from.clone(), to.clone()) }).is_some()
    }

    unsafe fn launch(&self, after_feeds: bool, mut output_copies: &[OutputCopy]) -> Result<()> {
        if let Some(table) = CopyTable::of(&self.program, &self.bindings) {
            // SAFETY: the caller has waited for the frame's last launch.
            unsafe { table.set_outputs(std::mem::take(&mut output_copies)) };
        }
        let streams = &self.program.streams;
        let compute = streams.compute();
        streams.context.bind()?;
        if after_feeds {
            self.feeds_done.record(&streams.feeds)?;
            compute.wait_event(&self.feeds_done)?;
        }
        let queued = match &self.mode {
            LaunchMode::Graph(graph) => {
                self.program.log.add(|| graph.clone());
                // SAFETY: `Self` owns all that the graph points at, and waits for it when dropped.
                unsafe { call!(cuGraphLaunch(graph.instance.raw(), compute.raw())) }
            }
            LaunchMode::Stream(calls) => calls.iter().try_for_each(|(number, args)| {
                // SAFETY: the arguments were made for this launch, and `Self` owns the code and the memory.
                unsafe { self.program.launch_on(*number, args, &compute) }
            }),
        };
        // SAFETY: the caller keeps the output copies' memory allocated until the launch has finished.
        let queued =
            queued.and_then(|()| unsafe { streams.copy_outputs(output_copies, &self.bindings.latch, &compute) });
        // Even a launch that failed halfway has to be waited for.
        queued.and(self.finished.record(&compute))
    }

    fn is_finished(&self) -> Result<bool> {
        self.finished.is_complete()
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
        build(&self.program, &self.bindings, &CudaStream::new(self.program.streams.context)?)?.0.dot()
    }

    #[cfg(test)]
    fn copy_sources(&self) -> Vec<std::ops::Range<usize>> {
        let LaunchMode::Graph(graph) = &self.mode else { panic!("a stream has no copy nodes") };
        graph.copy_sources.clone()
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        // An error means that the device is lost, and then nothing is running.
        _ = self.wait();
    }
}
