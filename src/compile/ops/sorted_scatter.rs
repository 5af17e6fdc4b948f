//! A scatter whose indices are in order, in two launches.
//!
//! The first finds where each row's indices start, and folds each chunk of the values that belongs to a single row. The
//! second folds a row's chunks, and the values before and after them. So no thread has much to do, however skewed the indices are.

use super::scatter::WHY_UNFUSED;
use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::ir::{ALIGNMENT, append};
use crate::compile::{Arg, Buffer, Launch, kernel_args};
use crate::graph::{Cost, Fold, Scatter, SortedScatter};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortedScatterKernel {
    pub is_first: bool,
    pub fold: Fold,
    pub dtype: DType,
    /// The values that are looked up, along the indexed axis.
    pub lanes: Lanes,
    /// The size of that axis in their source, and in the result.
    pub source_rows: usize,
    pub size: usize,
    /// How many values make a chunk.
    pub chunk: usize,
}

kernel_args! {
    struct SortedScatterArgs for SortedScatterKernel {
        source: In,
        rows: In,
        indices: In,
        /// The first launch writes these two, and the second reads them.
        row_starts: OptionalInOrOut,
        chunk_sums: OptionalInOrOut,
        result: OptionalOut,
    }
}

pub(super) fn lower(&SortedScatter(fold): &SortedScatter, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let dtype = node.result().dtype;
    let size = node.result().shape[1];
    let source = Lanes::along(&node.operand(0).shape, 1);
    let len = node.operand(1).count();
    let lanes = Lanes { len, ..source };
    // A row then adds the values of up to two chunks one by one, and the sums of all others.
    let chunk = (len.isqrt() / 4).next_power_of_two().max(16);
    let mut end = 0;
    let sizes = [(size + 1) * DType::I64.size(), lanes.points() * len.div_ceil(chunk) * dtype.size()];
    let scratch = sizes.map(|bytes| append(&mut end, bytes, ALIGNMENT)..end);
    let launch = |is_first: bool| {
        let kernel = SortedScatterKernel { is_first, fold, dtype, lanes, source_rows: source.len, size, chunk };
        let [source, rows, indices] = [0, 1, 2].map(|operand| node.read(node.operands[operand]));
        let [row_starts, chunk_sums] = scratch.clone().map(|bytes| node.scratch(bytes, is_first));
        let result = if is_first { Arg::Absent } else { node.written(node.id) };
        node.launch(kernel, SortedScatterArgs { source, rows, indices, row_starts, chunk_sums, result })
    };
    let searching = Cost { bytes: (sizes[0] + node.operand(2).bytes()) as u128, flops: 0 };
    vec![Launch { op_cost: searching, ..launch(true) }, launch(false)]
}

impl OpKernel for SortedScatterKernel {
    fn kind(&self) -> &'static str {
        Scatter::name_of(self.fold)
    }

    fn details(&self) -> String {
        if self.is_first { format!("chunks of {}", self.lanes) } else { format!("{} into {}", self.lanes, self.size) }
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}
