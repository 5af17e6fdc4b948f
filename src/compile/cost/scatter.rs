//! How long each of a GPU's methods takes for a scatter.

use super::time::{ITERATION_NS, LAUNCH_NS, OP_STAGES, STAGE_NS};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{GpuSpec, SortPass};
use crate::graph::{Cost, Fold};

/// The bytes that the L2 cache serves at once.
const SECTOR_BYTES: usize = 32;
/// The picoseconds that an H100 takes for each sector that atomics touch, and for each if they all touch the same one.
const ATOMIC_PS: usize = 16;
const CONTENDED_PS: usize = 2000;
/// The latency of the first pass of a sort, and of each merge.
const TILE_SORT_NS: usize = 9500;
const MERGE_NS: usize = 3600;
/// No plan knows the indices. It assumes that one in this many names the same row.
const SKEW: usize = 8;
/// The copies of a small result that atomics are spread over, and the elements that all copies may have.
const MAX_REPLICAS: usize = 32;
const REPLICATED_ELEMENTS: usize = 1 << 15;

/// The copies of the accumulators of an atomic scatter with a result of this many elements.
pub(in crate::compile) fn atomic_replicas(elements: usize) -> usize {
    (REPLICATED_ELEMENTS / elements.max(1)).clamp(1, MAX_REPLICAS)
}

/// Whether an atomic scatter has to find the range of its terms, in a pass of its own.
pub(in crate::compile) fn atomic_measures(fold: Fold, dtype: DType) -> bool {
    fold == Fold::Sum && dtype.is_float()
}

impl GpuSpec {
    fn moving_ns(self, elements: usize, bytes_each: usize) -> usize {
        self.roofline_ns(Cost { bytes: elements as u128 * bytes_each as u128, flops: 0 }, None)
    }

    /// Whether a scatter into many more rows than it has is faster if it stores only the rows that it names. That spares
    /// writing and reading the others, and takes a small scatter and two maps more.
    pub(in crate::compile) fn compacts_scatter(self, lanes: Lanes, size: usize, dtype: DType) -> bool {
        let spared = self.moving_ns(lanes.points() * size.saturating_sub(lanes.len), 2 * dtype.size());
        let indices = Lanes { outer: 1, len: lanes.len, inner: 1 };
        let finding = self.atomic_scatter_ns(indices, size, true, (Fold::Max, DType::I64));
        finding.is_some_and(|ns| spared > ns + 2 * self.at_clock(LAUNCH_NS + STAGE_NS))
    }

    /// With a thread for each lane, which clears `size` places, and then waits for memory at each value.
    pub(in crate::compile) fn serial_scatter_ns(self, lanes: Lanes, size: usize) -> usize {
        let [len, size] = [lanes.len, size].map(|count| count.min(u32::MAX as usize));
        self.at_clock(LAUNCH_NS + len * STAGE_NS + size * ITERATION_NS) + self.moving_ns(lanes.elements(), SECTOR_BYTES)
    }

    /// By sorting the indices. Unless they are `shared`, each value has one.
    pub(in crate::compile) fn sorted_scatter_ns(self, lanes: Lanes, size: usize, shared: bool) -> usize {
        let [indices, rows] = if shared { [lanes.len, size] } else { [lanes.elements(), lanes.points() * size] };
        let merges = indices.div_ceil(SortPass::TILE).next_power_of_two().ilog2() as usize;
        let sorting = self.at_clock(TILE_SORT_NS) + merges * (self.at_clock(MERGE_NS) + self.moving_ns(indices, 16));
        let values = self.moving_ns(lanes.elements(), 4).max(self.moving_ns(indices, SECTOR_BYTES));
        let launches = 4 * self.at_clock(LAUNCH_NS + OP_STAGES * STAGE_NS);
        sorting + launches + values + self.moving_ns(rows, 16) + self.moving_ns(lanes.points() * size, 4)
    }

    /// By integer atomics, if they can do it. A sum of floats goes over the values twice.
    pub(in crate::compile) fn atomic_scatter_ns(
        self,
        lanes: Lanes,
        size: usize,
        shared: bool,
        (fold, dtype): (Fold, DType),
    ) -> Option<usize> {
        // Each doubling of the terms takes a bit from a fixed-point sum. With this many, it still has 14 more than an `f32`.
        const MAX_TERMS: usize = 1 << 24;
        if fold == Fold::Prod || dtype == DType::F64 || lanes.len > MAX_TERMS {
            return None;
        }
        let results = lanes.points() * size;
        let passes = if atomic_measures(fold, dtype) { 2 } else { 1 };
        let neighbours = if shared { lanes.inner } else { 1 };
        let sectors = lanes.elements() / neighbours * (neighbours * size_of::<u64>()).div_ceil(SECTOR_BYTES);
        // A warp joins its values for one place first.
        let contended = lanes.len * lanes.inner.min(32) / 32 / atomic_replicas(results) / size.min(SKEW);
        let atomics_ps = sectors.saturating_mul(ATOMIC_PS).max(contended * CONTENDED_PS);
        let each_pass = self.at_clock(atomics_ps.min(1 << 40) / 1000) + self.moving_ns(lanes.elements(), dtype.size());
        Some((passes + 2) * self.at_clock(LAUNCH_NS + 2 * STAGE_NS) + passes * each_pass + self.moving_ns(results, 40))
    }
}
