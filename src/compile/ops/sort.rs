//! Sorts: one launch on the CPU, and the passes of a merge sort on a GPU.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Arg, Buffer, Launch, Machine, kernel_args};
use crate::graph::Argsort;

/// The length of the sorted runs after a GPU's first pass.
const FIRST_RUN: usize = 128;
/// A GPU finds an element's rank by a binary search of each run that it is merged with, so a pass merges only so many.
const MERGED_RUNS: usize = 16;

/// One pass of a merge sort of each lane. It turns sorted runs of `from` positions into runs of `to`, and keeps only
/// the first `kept` positions of each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortPass {
    pub dtype: DType,
    pub lanes: Lanes,
    pub descending: bool,
    pub from: usize,
    pub to: usize,
    pub kept: usize,
}

kernel_args! {
    struct SortArgs for SortPass {
        keys: In,
        /// `i64` positions, in sorted runs.
        order: Out,
        /// The result of the pass before, unless this is the first.
        previous_order: OptionalIn,
    }
}

impl SortPass {
    /// The layout of the positions when they are in runs of this length.
    pub fn runs_of(self, run: usize) -> Lanes {
        Lanes { len: self.lanes.len.div_ceil(run) * self.kept.min(run), ..self.lanes }
    }
}

pub(super) fn lower(&Argsort { axis, descending }: &Argsort, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let keys = node.operand(0);
    let lanes = Lanes::along(&keys.shape, axis);
    let kept = node.result().shape[axis];
    let sort = SortPass { dtype: keys.dtype, lanes, descending, from: 1, to: lanes.len, kept };
    passes(sort, node, node.read(node.operands[0]), node.written(node.id))
}

/// The launches that together do `sort`. They alternate between two halves at the start of the node's scratch memory.
pub(super) fn passes(sort: SortPass, node: &OpNode<'_>, keys: Arg<Buffer>, order: Arg<Buffer>) -> Vec<Launch<Buffer>> {
    let first_run = if node.machine == Machine::Cpu { sort.to } else { FIRST_RUN };
    let growing = std::iter::successors(Some(first_run), |run| Some(run * MERGED_RUNS));
    // The length of the runs before each pass, and after the last.
    let runs: Vec<_> = [1].into_iter().chain(growing.take_while(|&run| run < sort.to)).chain([sort.to]).collect();
    let last = runs.len() - 1;
    let bytes = |run: usize| sort.runs_of(run).elements() * DType::I64.size();
    let half = runs[1..last].iter().map(|&run| bytes(run)).max().unwrap_or(0);
    let order_after = |pass: usize, written| {
        let start = (pass + 1) % 2 * half;
        node.scratch(start..start + bytes(runs[pass]), written)
    };
    let launches = (1..=last).map(|pass| {
        let args = SortArgs {
            keys: keys.clone(),
            order: if pass == last { order.clone() } else { order_after(pass, true) },
            previous_order: (pass > 1).then(|| order_after(pass - 1, false)).into(),
        };
        node.side_launch(SortPass { from: runs[pass - 1], to: runs[pass], ..sort }, args)
    });
    launches.collect()
}

impl OpKernel for SortPass {
    fn kind(&self) -> &'static str {
        "sort"
    }

    fn details(&self) -> String {
        format!("{} into runs of {}", self.lanes, self.to)
    }

    fn why_unfused(&self) -> &'static str {
        "each pass of a sort has a kernel of its own"
    }
}
