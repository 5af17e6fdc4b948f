//! Chooses between a persistent GEMM and cuBLASLt's, and the tiles of the former, by the cost model.

use super::{Gemm, GemmTiling};
use crate::base::DType;
use crate::compile::{GpuSpec, Index, Machine};
use crate::graph::Grouped;

/// The widths that the template has. A wider tile needs more registers than its threads have.
const WIDTHS: [usize; 2] = [192, 128];
const MAX_STAGES: usize = 6;
const MIN_STAGES: usize = 2;
const BARRIER_BYTES: usize = 256;
/// What surely stays in the L2 cache beside the streams of the other operand and the result.
const CACHED_BYTES: usize = 12 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PersistentTiling {
    /// Of a tile of the result.
    pub columns: usize,
}

impl PersistentTiling {
    pub const ROWS: usize = 128;
    /// The terms of one stage.
    pub const DEPTH: usize = 64;

    /// The best tiling, if the GEMM is no faster by cuBLASLt or by a small generated kernel. Neither takes groups.
    pub(in crate::compile) fn choose(gemm: &Gemm, machine: Machine) -> Option<Self> {
        let gpu = machine.gpu().filter(|gpu| gpu.has_wgmma())?;
        let fits = matches!(gemm.dtype, DType::BF16 | DType::F16)
            && gemm.result_dtype == gemm.dtype
            && (gemm.batch == 1 || gemm.grouped.is_some())
            && (gemm.batch == 1 || gemm.grouped == Some(Grouped::Terms) || gemm.right.batch_stride > 0)
            && gemm.is_aligned()
            && (gemm.m > 1 || gemm.grouped.is_some())
            && [gemm.result_rows(), gemm.batch, gemm.n, gemm.k, gemm.left.leading_dim, gemm.right.leading_dim]
                .iter()
                .all(|&size| size < 1 << 30);
        let tilings = WIDTHS.map(|columns| Self { columns }).into_iter();
        let tilings = tilings.filter(|tiling| fits && tiling.stages(gpu) >= MIN_STAGES && tiling.tiles(gemm) < 1 << 30);
        let best = tilings.min_by_key(|&tiling| gpu.persistent_gemm_ns(gemm, tiling))?;
        let pays = || gpu.persistent_gemm_pays(gemm, best) && GemmTiling::choose(gemm, machine).is_none();
        (gemm.grouped.is_some() || pays()).then_some(best)
    }

    /// The rows that a warp of the epilogue takes, of 64 columns. They are also a chunk, if it sums columns. More warps hide more
    /// latency, but the accumulators of the wider tile leave no registers for them.
    pub fn warp_rows(self) -> usize {
        if self.columns > Self::ROWS { 64 } else { 32 }
    }

    pub fn tiles(self, gemm: &Gemm) -> usize {
        gemm.ungrouped().m.div_ceil(Self::ROWS) * gemm.n.div_ceil(self.columns)
    }

    /// Whether two positions in the result always lie in the same row of the same tile.
    pub(in crate::compile) fn has_in_one_row(self, gemm: &Gemm, [a, b]: [&Index; 2]) -> bool {
        let mut runs = (2..=self.columns).filter(|&run| self.columns.is_multiple_of(run) && gemm.n.is_multiple_of(run));
        runs.any(|run| a.div_rem(run).0 == b.div_rem(run).0)
    }

    /// The tiles that each block takes, at most.
    pub fn waves(self, gemm: &Gemm, gpu: GpuSpec) -> usize {
        self.tiles(gemm).div_ceil(gpu.multiprocessors)
    }

    /// No more than that takes, so that other kernels can have the rest of the GPU. With groups, it is not known what that takes.
    pub fn blocks(self, gemm: &Gemm, gpu: GpuSpec) -> usize {
        match gemm.grouped {
            Some(_) => self.tiles(gemm).min(gpu.multiprocessors),
            None => self.tiles(gemm).div_ceil(self.waves(gemm, gpu)).next_multiple_of(self.cluster(gemm, gpu)),
        }
    }

    /// The blocks of a cluster, which take tiles below one another and share their loads of the right operand.
    pub fn cluster(self, gemm: &Gemm, gpu: GpuSpec) -> usize {
        let pairs_up = gemm.m.div_ceil(Self::ROWS).is_multiple_of(2) && gpu.multiprocessors.is_multiple_of(2);
        if pairs_up && gemm.grouped.is_none() && gpu.cluster_pays(gemm) { 2 } else { 1 }
    }

    /// The rows of tiles that are finished together. Their part of the left operand stays in the L2 cache, unless all of the
    /// right one does.
    pub fn band(self, gemm: &Gemm) -> usize {
        let line_bytes = gemm.ungrouped().k * gemm.dtype.size();
        let band =
            if gemm.n * line_bytes <= CACHED_BYTES { 1 } else { (CACHED_BYTES / (Self::ROWS * line_bytes)).max(8) };
        band.min(gemm.m.div_ceil(Self::ROWS))
    }

    pub fn stages(self, gpu: GpuSpec) -> usize {
        (gpu.shared_bytes.saturating_sub(self.other_bytes()) / self.stage_bytes()).min(MAX_STAGES)
    }

    pub fn shared_bytes(self, gpu: GpuSpec) -> usize {
        self.stages(gpu) * self.stage_bytes() + self.other_bytes()
    }

    fn stage_bytes(self) -> usize {
        2 * Self::DEPTH * (Self::ROWS + self.columns)
    }

    /// A tile of results, with each row padded, and the barriers.
    fn other_bytes(self) -> usize {
        2 * Self::ROWS * (self.columns + 8) + BARRIER_BYTES
    }
}
