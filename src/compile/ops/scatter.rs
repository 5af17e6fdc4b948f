//! Scatters without atomics, so that the order of each sum is fixed.
//!
//! These are the small ones, and those of the CPU. For a large one on a GPU, `rewrite/scatters.rs` sorts the indices first.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Arg, Buffer, Launch, Machine, kernel_args};
use crate::graph::{Argsort, Coarse, Dag, Fold, NodeId, Op, Scatter};

/// A scatter that adds its floats one by one uses Kahan's summation if a lane has more values than this. That takes scratch
/// memory as large as the result, so it is left out if the result has many more rows than there are values.
const MAX_UNCOMPENSATED_VALUES: usize = 1024;
const MAX_COMPENSATED_ROWS_PER_VALUE: usize = 4;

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
}

kernel_args! {
    struct ScatterArgs for ScatterKernel {
        values: In,
        indices: In,
        result: Out,
        /// For a compensated scatter, how far rounding has put each element of the result above its true sum.
        excesses: OptionalOut,
    }
}

/// Whether the indices are positions from a sort of each lane, as in the gradient of `sort` and `topk`.
pub(in crate::compile) fn has_unique_indices(dag: &Dag, op: Scatter, indices: NodeId) -> bool {
    let Op::Coarse(Coarse::Argsort(Argsort { axis, .. })) = dag[indices].op else { return false };
    axis == op.axis || dag[indices].shape.len() == 1
}

pub(super) fn lower(&op @ Scatter { axis, fold }: &Scatter, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let dtype = node.result().dtype;
    let size = node.result().shape[axis];
    let lanes = Lanes::along(&node.operand(0).shape, axis);
    let len = lanes.len;
    let shared_indices = node.operand(1).count() == len;
    let is_unique = has_unique_indices(node.dag, op, node.operands[1]);
    let is_serial = node.machine == Machine::Cpu || !shared_indices;
    let is_long = len > MAX_UNCOMPENSATED_VALUES && size <= MAX_COMPENSATED_ROWS_PER_VALUE * len;
    let compensated = is_serial && is_long && !is_unique && dtype.is_float() && fold == Fold::Sum;
    let form = if is_unique { ScatterForm::Unique } else { ScatterForm::Folding };
    let kernel = ScatterKernel { form, fold, dtype, lanes, size, shared_indices, compensated };
    let args = ScatterArgs {
        values: node.read(node.operands[0]),
        indices: node.read(node.operands[1]),
        result: node.written(node.id),
        excesses: if compensated { node.scratch(0..node.result().bytes(), true) } else { Arg::Absent },
    };
    // A whole sort of as many keys as there are places names each of them.
    let is_permutation =
        || len == size && node.dag[node.dag.operand(node.operands[1])].count() == node.operand(1).count();
    let needs_fill = is_unique && node.machine != Machine::Cpu && !is_permutation();
    let fill = needs_fill.then(|| node.side_launch(ScatterKernel { form: ScatterForm::Fill, ..kernel }, args.clone()));
    fill.into_iter().chain([node.launch(kernel, args)]).collect()
}

impl OpKernel for ScatterKernel {
    fn kind(&self) -> &'static str {
        Scatter::name_of(self.fold)
    }

    fn details(&self) -> String {
        let form = match self.form {
            ScatterForm::Folding => "",
            ScatterForm::Unique => ", unique",
            ScatterForm::Fill => ", clearing",
        };
        format!("{} into {}{form}", self.lanes, self.size)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}
