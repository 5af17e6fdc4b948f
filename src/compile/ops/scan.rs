//! Scans: one launch, or two if a GPU has too few lanes to be busy. It then cuts each into chunks, and first takes their totals.

use super::{OpKernel, OpNode};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Arg, Buffer, GpuSpec, Launch, kernel_args};
use crate::graph::{Cost, Fold, Scan, ScanKind};

/// The loads that a thread has in flight, as in `scan.cuh`.
const BATCH: usize = 8;
/// A thread waits for memory about this often in the time of a second launch.
const MIN_BATCHES: usize = 8;
/// The largest total of a chunk: the factor and the term of a linear recurrence.
const TOTAL_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScanKernel {
    pub kind: ScanKind,
    pub reversed: bool,
    pub dtype: DType,
    pub lanes: Lanes,
    /// The elements of a lane that one thread or warp takes.
    pub chunk: usize,
    /// Whether it is the first of two launches.
    pub only_totals: bool,
}

kernel_args! {
    struct ScanArgs for ScanKernel {
        input: In,
        /// Only a linear recurrence has them.
        factors: OptionalIn,
        totals: OptionalInOrOut,
        output: OptionalOut,
    }
}

impl ScanKernel {
    /// The threads of a GPU that share a chunk. Neighbouring threads need neighbouring addresses: along a lane, or across lanes.
    pub fn width(self) -> usize {
        if self.lanes.inner < 8 && self.lanes.len >= 16 { 32 } else { 1 }
    }

    /// The number of chunks in all lanes.
    pub fn chunks(self) -> usize {
        self.lanes.points() * self.lanes.len.div_ceil(self.chunk)
    }

    fn chunk_on(self, gpu: GpuSpec) -> usize {
        let len = self.lanes.len;
        let batch = BATCH * self.width();
        let parts = gpu.latency_bound_elements() / (self.lanes.points() * self.width()).max(1);
        // The totals cost a pass over the input, which pays only if the GPU would be three quarters idle.
        if parts < 4 || len <= MIN_BATCHES * batch {
            return len;
        }
        // A chunk also scans the totals before it, so there are no more of those than it has elements.
        len.div_ceil(parts).max(len.isqrt()).next_multiple_of(batch)
    }
}

pub(super) fn lower(&Scan { axis, kind, reversed }: &Scan, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let lanes = Lanes::along(&node.result().shape, axis);
    let whole = ScanKernel { kind, reversed, dtype: node.result().dtype, lanes, chunk: lanes.len, only_totals: false };
    let kernel = ScanKernel { chunk: node.machine.gpu().map_or(lanes.len, |gpu| whole.chunk_on(gpu)), ..whole };
    let factors = node.operands.get(1).map_or(Arg::Absent, |&factors| node.read(factors));
    let args =
        ScanArgs { input: node.read(node.operands[0]), factors, totals: Arg::Absent, output: node.written(node.id) };
    if kernel == whole {
        return vec![node.launch(kernel, args)];
    }
    let totals = |written| node.scratch(0..kernel.chunks() * TOTAL_BYTES, written);
    let first = ScanArgs { totals: totals(true), output: Arg::Absent, ..args.clone() };
    let op_cost = Cost { bytes: (first.input.bytes() + first.factors.bytes()) as u128, flops: 0 };
    vec![
        Launch { op_cost, ..node.launch(ScanKernel { only_totals: true, ..kernel }, first) },
        node.launch(kernel, ScanArgs { totals: totals(false), ..args }),
    ]
}

impl OpKernel for ScanKernel {
    fn kind(&self) -> &'static str {
        self.kind.name()
    }

    fn details(&self) -> String {
        format!("{}{}", self.lanes, super::flags([(self.reversed, "reversed"), (self.only_totals, "totals of chunks")]))
    }

    fn why_unfused(&self) -> &'static str {
        match self.kind {
            ScanKind::Fold(Fold::Sum) => "a running sum has a kernel of its own",
            _ => "a scan has a kernel of its own",
        }
    }
}
