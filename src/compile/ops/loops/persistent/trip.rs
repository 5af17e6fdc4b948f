//! The stages of a trip. They are planned as a step whose variables are the loop's entries and whose outputs are its exits.

use std::collections::HashMap;
use std::sync::Arc;

use super::{TripMemory, TripPlace};
use crate::base::{DType, Value};
use crate::compile::pipeline::stages_of_a_trip;
use crate::compile::{
    Arg, Buffer, Destination, Expr, FusedKernel, Gemm, GeneratedGemmArgs, GpuSpec, Launch, MAX_ARGS, Param, Region,
    Space, Work,
};
use crate::graph::{Binary, Compare, Dag, LoopBody, LoopEntry, LoopExit, Node, NodeId, Op, Trace, View};

/// Bounds that keep the kernel quick to compile, and the partial results of its reductions within a block's shared memory.
const MAX_NODES: usize = 2048;
const MAX_STAGES: usize = 24;
const MAX_COLUMN_REDUCTIONS: usize = 10;

/// A stage whose blocks are not chosen yet.
pub(super) struct UnplacedStage {
    pub gemm: Option<Gemm>,
    pub kernel: Arc<FusedKernel>,
    /// Those of the GEMM, and then those of the kernel.
    pub args: Vec<Arg<TripMemory>>,
    /// Its time as a launch of its own.
    pub launch_ns: usize,
}

/// There are none if the device decides the number of trips, or if the body has an op with kernels of its own.
pub(super) fn stages(body: &LoopBody, gpu: GpuSpec) -> Option<Vec<UnplacedStage>> {
    let dag = &body.trace.dag;
    let is_fused = |id: NodeId| dag[id].op.coarse().is_none() || dag[id].op.is_matmul();
    let is_small = dag.len() <= MAX_NODES && body.entries.len() + body.exits.len() < MAX_ARGS;
    (body.condition().is_none() && is_small && dag.ids().all(is_fused)).then_some(())?;
    let (trace, mut launches) = stages_of_a_trip(&with_running_totals(body), gpu);

    let mut memories = TripMemories::new(body);
    launches.retain(|launch| {
        let Some((node, exit)) = plain_copy(&trace.dag, launch) else { return true };
        let memory = memories.0[&Buffer::Output(exit)];
        // The node is computed straight into the exit.
        *memories.0.entry(Buffer::Node(node)).or_insert(memory) != memory
    });
    let stages = launches.iter().map(|launch| memories.stage(&trace.dag, launch, gpu)).collect::<Option<Vec<_>>>()?;
    let in_columns = stages.iter().filter(|stage| stage.kernel.lanes.inner > 1);
    let fits = (1..=MAX_STAGES).contains(&stages.len())
        && in_columns.map(|stage| stage.kernel.reductions()).sum::<usize>() <= MAX_COLUMN_REDUCTIONS;
    fits.then(|| with_late_sinks(stages))
}

/// Moves each stage that only fills stacks back to the next GEMM. A barrier is likely there, and it can run while that is passed.
fn with_late_sinks(stages: Vec<UnplacedStage>) -> Vec<UnplacedStage> {
    let regions = |stage: &UnplacedStage| Vec::from_iter(stage.args.iter().filter_map(Arg::region).cloned());
    let read = Vec::from_iter(stages.iter().flat_map(regions).filter(|region| !region.written));
    let is_used = |region: &Region<TripMemory>| read.iter().any(|read| read.space.as_written() == region.space);
    let (mut ordered, mut sinks) = (Vec::new(), Vec::new());
    for stage in stages {
        if stage.gemm.is_some() {
            ordered.append(&mut sinks);
        }
        let is_sink = stage.gemm.is_none() && !regions(&stage).iter().any(|region| region.written && is_used(region));
        if is_sink { &mut sinks } else { &mut ordered }.push(stage);
    }
    ordered.extend(sinks);
    ordered
}

impl UnplacedStage {
    pub fn kernel_args(&self) -> &[Arg<TripMemory>] {
        &self.args[self.args.len() - self.kernel.params.len()..]
    }
}

/// The body, with each total as a carry. Those are further variables, in the order of the exits.
fn with_running_totals(body: &LoopBody) -> Trace {
    let mut trace = body.trace.clone();
    for exit in (0..body.exits.len()).filter(|&exit| body.exits[exit] == LoopExit::Total) {
        let term = body.exit_value(exit);
        let like = trace.dag[term].clone();
        let so_far = trace.add_data(format!("total {exit}"), like.dtype, &like.shape, &like.origin);
        let mut push = |op, dtype, shape: &[usize], operands: &[NodeId]| {
            trace.dag.push(Node { op, dtype, shape: shape.into(), ..like.clone() }, operands)
        };
        let trip = push(Op::Read(0), DType::I64, &[], &[]);
        let first = if body.reversed { body.trips as i64 - 1 } else { 0 };
        let first = push(Op::Literal(Value::Int(first)), DType::I64, &[], &[]);
        let is_first = push(Op::Compare(Compare::Eq), DType::Bool, &[], &[trip, first]);
        let is_first = push(Op::View(View::Reshape), DType::Bool, &vec![1; like.shape.len()], &[is_first]);
        let is_first = push(Op::View(View::Broadcast), DType::Bool, &like.shape, &[is_first]);
        let sum = push(Op::Binary(Binary::Add), like.dtype, &like.shape, &[so_far, term]);
        trace.outputs[exit].1 = push(Op::Select, like.dtype, &like.shape, &[is_first, term, sum]);
    }
    trace
}

/// The node and the exit of a launch that only copies the one into the other.
fn plain_copy(dag: &Dag, launch: &Launch<Buffer>) -> Option<(NodeId, usize)> {
    let (Work::Fused(kernels), [Arg::Memory(from), Arg::Memory(to)]) = (&launch.work, &launch.args[..]) else {
        return None;
    };
    let (Buffer::Node(node), [(result, _)]) = (from.space, &launch.results[..]) else { return None };
    let Destination::Copy(Buffer::Output(exit)) = result.to else { return None };
    let kernel = kernels.as_single()?;
    let [load, store] = Vec::from_iter(kernel.accesses())[..] else { return None };
    let is_plain = matches!(&kernel.values[..], [only] if matches!(only.expr, Expr::Load { .. })) && load.1 == store.1;
    let is_whole = from.bytes == (0..dag[node].bytes()) && from.bytes == to.bytes;
    (is_plain && is_whole && dag[node].dtype == dag[result.node].dtype && !dag.is_leaf(node)).then_some((node, exit))
}

/// The memory of each of the step's buffers so far.
struct TripMemories(HashMap<Buffer, TripMemory>);

impl TripMemories {
    fn new(body: &LoopBody) -> Self {
        let mut memories = Self(HashMap::new());
        let variable = |number| Buffer::Fixed(Space::Variable(number));
        memories.add(variable(0), TripPlace::TripNumber, size_of::<i64>());
        for (arg, entry) in body.entries.iter().enumerate() {
            let place = match entry {
                LoopEntry::Whole => TripPlace::Whole { arg },
                LoopEntry::Row => TripPlace::Row { arg },
                LoopEntry::Carry { .. } => continue,
            };
            memories.add(variable(1 + arg), place, body.port(arg).bytes());
        }
        let mut totals = 1 + body.entries.len()..;
        for (number, &exit) in body.exits.iter().enumerate() {
            let bytes = body.trace.outputs[number].0.bytes();
            let last = body.entries.len() + number;
            let (first, read_as) = match exit {
                LoopExit::Stack => {
                    memories.add(Buffer::Output(number), TripPlace::Row { arg: last }, bytes);
                    continue;
                }
                LoopExit::Last(entry) => (entry, 1 + entry),
                // The first trip ignores what it reads there.
                LoopExit::Total => (last, totals.next().expect("it has no end")),
            };
            for (buffer, is_next) in [(variable(read_as), false), (Buffer::Output(number), true)] {
                memories.add(buffer, TripPlace::Carry { first, last, is_next }, bytes);
            }
        }
        memories
    }

    fn add(&mut self, buffer: Buffer, place: TripPlace, bytes: usize) -> TripMemory {
        *self.0.entry(buffer).or_insert(TripMemory { place, bytes })
    }

    /// A constant has none.
    fn memory(&mut self, dag: &Dag, buffer: Buffer) -> Option<TripMemory> {
        self.0.get(&buffer).copied().or_else(|| {
            let bytes = dag[buffer.node().filter(|&id| !dag.is_leaf(id))?].bytes();
            Some(self.add(buffer, TripPlace::Temporary { number: self.0.len() }, bytes))
        })
    }

    fn stage(&mut self, dag: &Dag, launch: &Launch<Buffer>, gpu: GpuSpec) -> Option<UnplacedStage> {
        let (mut gemm, mut kernel) = match &launch.work {
            Work::Fused(kernels) => (None, kernels.as_single()?.clone()),
            Work::Sequences(sequences) => {
                let generated = sequences[0].gemm.filter(|generated| generated.small().is_some())?;
                (Some(generated.gemm), sequences[0].stages[0].clone())
            }
            _ => return None,
        };
        (kernel.lanes.elements() > 0).then_some(())?;
        let args = launch.args.iter().map(|arg| match *arg {
            Arg::Memory(Region { space, ref bytes, written }) => {
                Some(Arg::Memory(Region { space: self.memory(dag, space)?, bytes: bytes.clone(), written }))
            }
            Arg::Number(number) => Some(Arg::Number(number)),
            Arg::Absent => Some(Arg::Absent),
        });
        let args = args.collect::<Option<Vec<_>>>()?;

        let is_aligned = |arg: &Arg<TripMemory>| arg.region().is_none_or(|region| region.space.is_aligned());
        let first_arg = args.len() - kernel.params.len();
        for (param, arg) in Arc::make_mut(&mut kernel).params.iter_mut().zip(&args[first_arg..]) {
            if let Param::Buffer { aligned, .. } = param {
                *aligned &= is_aligned(arg);
            }
        }
        if let Some(Gemm { aligned, .. }) = &mut gemm {
            let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
            aligned.iter_mut().zip([left, right]).for_each(|(aligned, arg)| *aligned &= is_aligned(&args[arg]));
        }
        Some(UnplacedStage { gemm, kernel, args, launch_ns: gpu.launched_stage_ns(launch) })
    }
}
