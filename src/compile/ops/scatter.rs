//! Scatters, and the choice of their method. Each method gives the same bits on every run.
//!
//! `rewrite/scatters.rs` turns a scatter that sorts its indices into other ops. All others are lowered here.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::cost::{atomic_measures, atomic_replicas};
use crate::compile::{Arg, Buffer, Launch, Machine, kernel_args};
use crate::graph::{Argsort, Coarse, Cost, Dag, Fold, NodeId, Op, Scatter};

/// A scatter that adds its floats one by one uses Kahan's summation if a lane has more values than this. That takes scratch
/// memory as large as the result, so it is left out if the result has many more rows than there are values.
const MAX_UNCOMPENSATED_VALUES: usize = 1024;
const MAX_COMPENSATED_ROWS_PER_VALUE: usize = 4;
/// A GPU searches the indices only up to these limits: on their number, and on that times the number of rows.
const MAX_SEARCHED_INDICES: usize = 2048;
const MAX_SEARCHED_PAIRS: usize = 1 << 21;

pub(super) const WHY_UNFUSED: &str = "a scatter has a kernel of its own";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterKernel {
    pub form: ScatterForm,
    pub fold: Fold,
    pub dtype: DType,
    /// The values, along the indexed axis.
    pub lanes: Lanes,
    /// The size of that axis in the result.
    pub size: usize,
    /// Whether all lanes share one list of indices.
    pub shared_indices: bool,
    /// Whether it uses Kahan's summation.
    pub compensated: bool,
}

/// How a GPU does the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ScatterForm {
    /// A block searches the shared indices for its row of the result, or else a thread takes a lane.
    Folding,
    /// No index repeats, so each thread stores one value.
    Unique,
    /// It only fills the result with the fold's identity, for a unique scatter that leaves some places out.
    Fill,
    /// One of the launches of a scatter by integer atomics, which `atomic_scatter.cuh` describes.
    Atomic(AtomicPass),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AtomicPass {
    Clear,
    Measure,
    Accumulate,
    Finish,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::compile) enum ScatterMethod {
    Unique,
    Folding,
    Atomic,
    Sorted,
}

impl ScatterMethod {
    pub fn choose(dag: &Dag, op: Scatter, [values, indices]: [NodeId; 2], size: usize, machine: Machine) -> Self {
        let lanes = Lanes::along(&dag[values].shape, op.axis);
        let shared = dag[indices].count() == lanes.len;
        if has_unique_indices(dag, op, indices) {
            return Self::Unique;
        }
        let is_searched = shared && lanes.len <= MAX_SEARCHED_INDICES && lanes.len * size <= MAX_SEARCHED_PAIRS;
        let Some(gpu) = machine.gpu().filter(|_| !is_searched) else { return Self::Folding };
        let times = [
            ((!shared).then(|| gpu.serial_scatter_ns(lanes, size)), Self::Folding),
            (gpu.atomic_scatter_ns(lanes, size, shared, (op.fold, dag[values].dtype)), Self::Atomic),
            (Some(gpu.sorted_scatter_ns(lanes, size, shared)), Self::Sorted),
        ];
        times.into_iter().filter(|(ns, _)| ns.is_some()).min().map_or(Self::Sorted, |(_, method)| method)
    }
}

impl ScatterKernel {
    pub fn results(self) -> usize {
        self.lanes.points() * self.size
    }

    /// The copies of the accumulators of an atomic scatter.
    pub fn replicas(self) -> usize {
        atomic_replicas(self.results())
    }

    /// Whether an atomic scatter has to find the range of its terms.
    pub fn measures(self) -> bool {
        atomic_measures(self.fold, self.dtype)
    }

    /// Whether it is the last launch of its scatter.
    pub fn is_last(self) -> bool {
        matches!(self.form, ScatterForm::Folding | ScatterForm::Unique | ScatterForm::Atomic(AtomicPass::Finish))
    }
}

kernel_args! {
    struct ScatterArgs for ScatterKernel {
        values: In,
        indices: In,
        result: Out,
        /// For a compensated scatter, how far rounding has put each element of the result above its true sum. For an
        /// atomic one, its accumulators.
        scratch: OptionalOut,
    }
}

/// Whether the indices are positions from a sort of each lane, as in the gradient of `sort` and `topk`.
fn has_unique_indices(dag: &Dag, op: Scatter, indices: NodeId) -> bool {
    let Op::Coarse(Coarse::Argsort(Argsort { axis, .. })) = dag[indices].op else { return false };
    axis == op.axis || dag[indices].shape.len() == 1
}

pub(super) fn lower(&op @ Scatter { axis, fold }: &Scatter, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let dtype = node.result().dtype;
    let size = node.result().shape[axis];
    let lanes = Lanes::along(&node.operand(0).shape, axis);
    let len = lanes.len;
    let shared_indices = node.operand(1).count() == len;
    let method = ScatterMethod::choose(node.dag, op, [node.operands[0], node.operands[1]], size, node.machine);
    let is_unique = method == ScatterMethod::Unique;
    let is_serial = node.machine == Machine::Cpu || !shared_indices;
    let is_long = len > MAX_UNCOMPENSATED_VALUES && size <= MAX_COMPENSATED_ROWS_PER_VALUE * len;
    let compensated = is_serial && is_long && method == ScatterMethod::Folding && dtype.is_float() && fold == Fold::Sum;
    let form = if is_unique { ScatterForm::Unique } else { ScatterForm::Folding };
    let kernel = ScatterKernel { form, fold, dtype, lanes, size, shared_indices, compensated };
    let args = ScatterArgs {
        values: node.read(node.operands[0]),
        indices: node.read(node.operands[1]),
        result: node.written(node.id),
        scratch: if compensated { node.scratch(0..node.result().bytes(), true) } else { Arg::Absent },
    };
    if method == ScatterMethod::Atomic {
        return atomic_launches(node, kernel, args);
    }
    // A whole sort of as many keys as there are places names each of them.
    let is_permutation =
        || len == size && node.dag[node.dag.operand(node.operands[1])].count() == node.operand(1).count();
    let needs_fill = is_unique && node.machine != Machine::Cpu && !is_permutation();
    let fill = needs_fill.then(|| node.side_launch(ScatterKernel { form: ScatterForm::Fill, ..kernel }, args.clone()));
    fill.into_iter().chain([node.launch(kernel, args)]).collect()
}

fn atomic_launches(node: &OpNode<'_>, kernel: ScatterKernel, args: ScatterArgs<Arg<Buffer>>) -> Vec<Launch<Buffer>> {
    let each_result = kernel.replicas() * size_of::<u64>() + usize::from(kernel.measures()) * size_of::<u32>();
    let args = ScatterArgs { scratch: node.scratch(0..kernel.results() * each_result, true), ..args };
    let operand_bytes = args.values.bytes() + args.indices.bytes();
    let passes = [
        Some((AtomicPass::Clear, args.scratch.bytes())),
        kernel.measures().then_some((AtomicPass::Measure, operand_bytes)),
        Some((AtomicPass::Accumulate, operand_bytes)),
        Some((AtomicPass::Finish, args.scratch.bytes() + args.result.bytes())),
    ];
    let launches = passes.into_iter().flatten().map(|(pass, bytes)| Launch {
        op_cost: Cost { bytes: bytes as u128, flops: 0 },
        ..node.side_launch(ScatterKernel { form: ScatterForm::Atomic(pass), ..kernel }, args.clone())
    });
    launches.collect()
}

impl OpKernel for ScatterKernel {
    fn kind(&self) -> &'static str {
        Scatter::name_of(self.fold)
    }

    fn details(&self) -> String {
        let form = match self.form {
            ScatterForm::Folding => "",
            ScatterForm::Unique => ", unique",
            ScatterForm::Fill | ScatterForm::Atomic(AtomicPass::Clear) => ", clearing",
            ScatterForm::Atomic(AtomicPass::Measure) => ", finding ranges",
            ScatterForm::Atomic(AtomicPass::Accumulate) => ", by atomics",
            ScatterForm::Atomic(AtomicPass::Finish) => ", finishing",
        };
        format!("{} into {}{form}", self.lanes, self.size)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}
