//! Sorts: one launch on the CPU, and the passes of a merge sort on a GPU.
//!
//! The first pass sorts tiles, and each later one merges pairs of runs. For a top-k, a pass keeps only the first `k` of
//! each run. If `k` is small, passes of a radix select come first, which find the least `k` of each group without sorting.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::ir::ALIGNMENT;
use crate::compile::{Buffer, Launch, Machine, kernel_args};
use crate::graph::Argsort;

/// One pass over each lane. It puts each `group` of its items in order, and keeps the first `kept` of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortPass {
    pub dtype: DType,
    /// The keys of the whole sort.
    pub lanes: Lanes,
    pub descending: bool,
    pub kept: usize,
    /// The items of a lane that it takes.
    pub items: usize,
    pub group: usize,
    pub method: SortMethod,
    pub is_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum SortMethod {
    /// It leaves what it keeps in no order.
    Select,
    Sort,
    /// A group is two sorted runs.
    Merge,
}

kernel_args! {
    struct SortArgs for SortPass {
        keys: In,
        /// Items, or from the last pass their `i64` positions.
        sorted: Out,
        /// The items of the pass before, unless this is the first.
        previous: OptionalIn,
    }
}

impl SortPass {
    /// The items that a block of a GPU sorts at once, as in `sort.cuh`.
    pub const TILE: usize = 2048;

    /// The most items that a block selects from. It holds them in registers.
    const MAX_SELECTED_FROM: usize = 4096;
    /// Up to here, a block sorts several groups in the time in which it would select from one.
    const MAX_ALWAYS_SORTED: usize = 512;

    /// The size of a key together with its position.
    pub fn item_bytes(self) -> usize {
        if self.dtype == DType::F32 && self.lanes.len < u32::MAX as usize { 8 } else { 16 }
    }

    pub fn is_last(self) -> bool {
        self.method != SortMethod::Select && self.group >= self.items
    }

    pub fn groups(self) -> usize {
        self.items.div_ceil(self.group)
    }

    /// The length of the runs that it leaves, but for the last.
    pub fn run(self) -> usize {
        self.kept.min(self.group)
    }

    pub fn items_left(self) -> usize {
        self.items / self.group * self.run() + self.run().min(self.items % self.group)
    }

    /// The passes that sort these keys.
    pub fn all(dtype: DType, lanes: Lanes, descending: bool, kept: usize, machine: Machine) -> Vec<Self> {
        let in_no_order = |items: usize| {
            let group = items.div_ceil(items.div_ceil(Self::MAX_SELECTED_FROM));
            match machine {
                Machine::Cpu => (SortMethod::Sort, items),
                _ if items > Self::MAX_ALWAYS_SORTED && 3 * kept <= group => (SortMethod::Select, group),
                _ => (SortMethod::Sort, items.min(Self::TILE)),
            }
        };
        let (method, group) = in_no_order(lanes.len);
        let first = Self { dtype, lanes, descending, kept, items: lanes.len, group, method, is_first: true };
        let next = |pass: &Self| {
            let items = pass.items_left();
            // Merging short runs in pairs takes more passes than sorting what is left afresh.
            let merges = pass.method != SortMethod::Select && 2 * pass.run() > Self::TILE / 2;
            let (method, group) = if merges { (SortMethod::Merge, 2 * pass.run()) } else { in_no_order(items) };
            (!pass.is_last()).then_some(Self { items, group, method, is_first: false, ..*pass })
        };
        std::iter::successors(Some(first), next).collect()
    }
}

/// The passes alternate between two halves of the scratch memory.
pub(super) fn lower(&Argsort { axis, descending }: &Argsort, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let keys = node.operand(0);
    let lanes = Lanes::along(&keys.shape, axis);
    let passes = SortPass::all(keys.dtype, lanes, descending, node.result().shape[axis], node.machine);
    let bytes = |pass: SortPass| lanes.points() * pass.items_left() * pass.item_bytes();
    let items_after = |number: usize, written| {
        let start = number % 2 * bytes(passes[0]).next_multiple_of(ALIGNMENT);
        node.scratch(start..start + bytes(passes[number]), written)
    };
    let launches = passes.iter().enumerate().map(|(number, &pass)| {
        let args = SortArgs {
            keys: node.read(node.operands[0]),
            sorted: if pass.is_last() { node.written(node.id) } else { items_after(number, true) },
            previous: number.checked_sub(1).map(|before| items_after(before, false)).into(),
        };
        let unread = if pass.is_first { 0 } else { args.keys.bytes() };
        let mut launch = node.side_launch(pass, args);
        launch.op_cost.bytes -= unread as u128;
        launch
    });
    launches.collect()
}

impl OpKernel for SortPass {
    fn kind(&self) -> &'static str {
        "sort"
    }

    fn details(&self) -> String {
        if self.method == SortMethod::Select {
            return format!("{}, selecting {} of each {}", self.lanes, self.kept, self.group);
        }
        format!("{} into runs of {}", self.lanes, self.run().min(self.items))
    }

    fn why_unfused(&self) -> &'static str {
        "each pass of a sort has a kernel of its own"
    }
}
