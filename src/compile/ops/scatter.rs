//! Scatters without atomics, so that the order of each sum is fixed.
//!
//! A small scatter is one launch, which searches the indices for each row of the result. A large one on a GPU, such as an
//! embedding's gradient, first sorts its indices and then adds each row in two levels.

use super::{OpKernel, OpNode, SortPass, sort};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::ir::{ALIGNMENT, append};
use crate::compile::{Arg, Buffer, Launch, Machine, kernel_args};
use crate::graph::{Fold, Scatter};

/// A GPU searches the indices only up to these limits: on their number, and on that times the number of rows.
const MAX_SEARCHED_INDICES: usize = 2048;
const MAX_SEARCHED_PAIRS: usize = 1 << 21;

/// A scatter that adds its floats one by one uses Kahan's summation if a lane has more values than this. That takes scratch
/// memory as large as the result, so it is left out if the result has many more rows than there are values.
const MAX_UNCOMPENSATED_VALUES: usize = 1024;
const MAX_COMPENSATED_ROWS_PER_VALUE: usize = 4;

const WHY_UNFUSED: &str = "a scatter has a kernel of its own";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterKernel {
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
    /// If the indices are sorted first, how many of them make a chunk.
    pub chunk: Option<usize>,
}

kernel_args! {
    /// Only a sorted scatter has the last three, as [`ScatterChunksArgs`] describes them.
    struct ScatterArgs for ScatterKernel {
        values: In,
        indices: In,
        result: Out,
        /// For a compensated scatter, how far rounding has put each element of the result above its true sum.
        excesses: OptionalOut,
        order: OptionalIn,
        row_starts: OptionalIn,
        chunk_sums: OptionalIn,
    }
}

/// The first level of a sorted scatter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterChunks(pub ScatterKernel);

kernel_args! {
    struct ScatterChunksArgs for ScatterChunks {
        values: In,
        indices: In,
        /// The argsort of the indices.
        order: In,
        /// Where the indices of each row start in that order.
        row_starts: Out,
        /// The sum of the values of each chunk of the order that belongs to a single row.
        chunk_sums: Out,
    }
}

pub(super) fn lower(&Scatter { axis, fold }: &Scatter, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let dtype = node.result().dtype;
    let size = node.result().shape[axis];
    let lanes = Lanes::along(&node.operand(0).shape, axis);
    let len = lanes.len;
    let shared_indices = node.operand(1).count() == len;
    let is_serial = node.machine == Machine::Cpu || !shared_indices;
    let is_long = len > MAX_UNCOMPENSATED_VALUES && size <= MAX_COMPENSATED_ROWS_PER_VALUE * len;
    let compensated = is_serial && is_long && dtype.is_float() && fold == Fold::Sum;
    let kernel = ScatterKernel { fold, dtype, lanes, size, shared_indices, compensated, chunk: None };
    let args = ScatterArgs {
        values: node.read(node.operands[0]),
        indices: node.read(node.operands[1]),
        result: node.written(node.id),
        excesses: if compensated { node.scratch(0..node.result().bytes(), true) } else { Arg::Absent },
        order: Arg::Absent,
        row_starts: Arg::Absent,
        chunk_sums: Arg::Absent,
    };
    let is_small = len <= MAX_SEARCHED_INDICES && len * size <= MAX_SEARCHED_PAIRS;
    if is_serial || is_small {
        return vec![node.launch(kernel, args)];
    }

    // A row then adds the values of up to two chunks one by one, and the sums of all others.
    let chunk = (len.isqrt() / 2).next_power_of_two().max(16);
    let kernel = ScatterKernel { chunk: Some(chunk), ..kernel };
    let index_bytes = DType::I64.size();
    // The passes of the sort take the start of the scratch memory: two orders, each padded to whole runs.
    let mut end = 4 * len * index_bytes;
    let sizes = [len * index_bytes, (size + 1) * index_bytes, lanes.points() * len.div_ceil(chunk) * dtype.size()];
    let [order, row_starts, chunk_sums] = sizes.map(|bytes| append(&mut end, bytes, ALIGNMENT)..end);

    let indices = Lanes { outer: 1, len, inner: 1 };
    let sort = SortPass { dtype: DType::I64, lanes: indices, descending: false, from: 1, to: len, kept: len };
    let mut launches = sort::passes(sort, node, args.indices.clone(), node.scratch(order.clone(), true));
    let order = node.scratch(order, false);
    let chunk_args = ScatterChunksArgs {
        values: args.values.clone(),
        indices: args.indices.clone(),
        order: order.clone(),
        row_starts: node.scratch(row_starts.clone(), true),
        chunk_sums: node.scratch(chunk_sums.clone(), true),
    };
    launches.push(node.side_launch(ScatterChunks(kernel), chunk_args));
    let [row_starts, chunk_sums] = [row_starts, chunk_sums].map(|bytes| node.scratch(bytes, false));
    launches.push(node.launch(kernel, ScatterArgs { order, row_starts, chunk_sums, ..args }));
    launches
}

impl OpKernel for ScatterKernel {
    fn kind(&self) -> &'static str {
        Scatter::name_of(self.fold)
    }

    fn details(&self) -> String {
        format!("{} into {}", self.lanes, self.size)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}

impl OpKernel for ScatterChunks {
    fn kind(&self) -> &'static str {
        self.0.kind()
    }

    fn details(&self) -> String {
        format!("chunks of {}", self.0.lanes)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}
