//! Chooses between a generated GEMM and cuBLASLt's, and the tiles of the former, by the cost model.
//!
//! cuBLASLt's kernels take 3 to 6 µs on an H100 however small they are, and fuse few epilogues.

use super::Gemm;
use crate::base::DType;
use crate::compile::{GpuSpec, Machine};

/// The most shared memory that a block's accumulators may take.
const MAX_SHARED_BYTES: usize = 40 << 10;
const MAX_THREADS: usize = 512;
/// A GEMM with more multiply-adds always goes to cuBLASLt.
const MAX_TERMS: usize = 1 << 30;
/// The warp tiles that the template has.
const WARP_TILES: [[usize; 2]; 5] = [[1, 2], [2, 2], [1, 4], [2, 4], [4, 4]];
/// What saving a launch by row fusion is worth, in nanoseconds on an H100.
const ROW_FUSION_GAIN_NS: usize = 400;

/// How a generated GEMM is spread over a block's warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmTiling {
    /// The rows and the columns of the result that a warp owns, in units of 8.
    pub warp_tile: [usize; 2],
    /// The block's warps along `m`, `n` and `k`. The last is a split-K within the block.
    pub warps: [usize; 3],
    /// The slices of `k` that a warp loads before it multiplies any.
    pub slices_in_flight: usize,
}

impl GemmTiling {
    /// A slice is this much of each row of the left operand, and of each column of the right one.
    pub const SLICE_BYTES: usize = 64;

    /// The best tiling, if a generated kernel with it beats cuBLASLt.
    pub(in crate::compile) fn choose(gemm: &Gemm, machine: Machine) -> Option<Self> {
        let gpu = machine.gpu().filter(|gpu| gpu.has_mma())?;
        let library_ns = gpu.library_gemm_ns(gemm)?;
        if [gemm.batch, gemm.m, gemm.n, gemm.k].into_iter().fold(1, usize::saturating_mul) > MAX_TERMS {
            return None;
        }
        fastest(candidates(gemm), gemm, gpu, library_ns)
    }

    /// A tiling whose blocks each own whole rows, as row fusion needs, if its slowdown against this one is less than
    /// row fusion saves.
    pub(in crate::compile) fn with_whole_rows(self, gemm: &Gemm, gpu: GpuSpec) -> Option<Self> {
        let whole_rows = candidates(gemm).filter(|tiling| {
            let [rows, columns] = tiling.block_tile();
            gemm.batch == 1 && columns >= gemm.n && tiling.threads() >= 4 * rows
        });
        fastest(whole_rows, gemm, gpu, gpu.generated_gemm_ns(gemm, self) + gpu.at_clock(ROW_FUSION_GAIN_NS))
    }

    /// The rows and the columns of the result that a block owns.
    pub fn block_tile(self) -> [usize; 2] {
        [0, 1].map(|axis| 8 * self.warp_tile[axis] * self.warps[axis])
    }

    pub fn threads(self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub fn blocks(self, gemm: &Gemm) -> usize {
        let [rows, columns] = self.block_tile();
        gemm.batch * gemm.m.div_ceil(rows) * gemm.n.div_ceil(columns)
    }

    /// The room for the accumulators of all warps, with each row padded against bank conflicts.
    pub fn shared_bytes(self) -> usize {
        let [rows, columns] = self.block_tile();
        self.warps[2] * rows * (columns + 4) * size_of::<f32>()
    }
}

/// The fastest of `tilings`, if it takes at most `limit_ns`.
fn fastest(
    tilings: impl Iterator<Item = GemmTiling>,
    gemm: &Gemm,
    gpu: GpuSpec,
    limit_ns: usize,
) -> Option<GemmTiling> {
    let time = |tiling: &GemmTiling| gpu.generated_gemm_ns(gemm, *tiling);
    tilings.min_by_key(time).filter(|tiling| time(tiling) <= limit_ns)
}

fn candidates(gemm: &Gemm) -> impl Iterator<Item = GemmTiling> {
    let slices = (gemm.k * gemm.dtype.size()).div_ceil(GemmTiling::SLICE_BYTES);
    // The smallest load is two 16-bit neighbours.
    let min_rows = if gemm.left.column_major && gemm.dtype != DType::F32 { 2 } else { 1 };
    let warps = [1, 2, 4, 8, 16]
        .into_iter()
        .flat_map(|k| [1, 2, 4, 8].into_iter().flat_map(move |n| [1, 2, 4].map(|m| [m, n, k])));
    let warp_tiles = WARP_TILES.into_iter().filter(move |warp_tile| warp_tile[0] >= min_rows);
    warp_tiles.flat_map(move |warp_tile| warps.clone().filter_map(move |warps| candidate(warp_tile, warps, slices)))
}

/// The tiling with as many of a GEMM's `slices` in flight as its registers hold, if it fits a block.
fn candidate(warp_tile: [usize; 2], warps: [usize; 3], slices: usize) -> Option<GemmTiling> {
    let tiling = GemmTiling { warp_tile, warps, slices_in_flight: 1 };
    let [rows, columns] = warp_tile;
    // Half of a multiprocessor's registers stay free for the next kernel, which PDL starts early.
    let registers = (GpuSpec::REGISTERS / 2 / tiling.threads()).min(160);
    let operand_registers = registers.checked_sub(24 + 2 * rows * columns)?;
    let max_in_flight = operand_registers / (4 * (rows + columns));
    let fits = max_in_flight > 0
        && tiling.threads() <= MAX_THREADS
        && warps[2] < 2 * slices
        && tiling.shared_bytes() <= MAX_SHARED_BYTES;
    let warp_slices = slices.div_ceil(warps[2]);
    fits.then(|| GemmTiling { slices_in_flight: warp_slices.div_ceil(warp_slices.div_ceil(max_in_flight)), ..tiling })
}
