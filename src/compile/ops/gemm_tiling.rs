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
/// With more rows, cuBLASLt reads large weights as fast.
const MAX_STREAMING_ROWS: usize = 16;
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
    /// The equal slices that the result's columns are cut into, such as the four gates of an LSTM. A block takes the same
    /// columns, or *units*, of each.
    pub gates: usize,
}

impl GemmTiling {
    /// A slice is this much of each row of the left operand, and of each column of the right one.
    pub const SLICE_BYTES: usize = 64;

    /// The best tiling, if a generated kernel with it beats cuBLASLt.
    pub(in crate::compile) fn choose(gemm: &Gemm, machine: Machine) -> Option<Self> {
        let gpu = machine.gpu()?;
        let beats_library = |&best: &Self| Some(gpu.generated_gemm_ns(gemm, best)) <= gpu.library_gemm_ns(gemm);
        Self::streaming(gemm, gpu).or_else(|| Self::best(gemm, machine).filter(beats_library))
    }

    /// For a layer on a few rows, whose time is that in which memory gives its weights. A multiprocessor gets 16 warps or more, which
    /// each load whole cache lines, so that some always wait for memory while others multiply.
    pub fn streaming(gemm: &Gemm, gpu: GpuSpec) -> Option<Self> {
        let narrow = Self { warp_tile: [gemm.m.div_ceil(8), 2], warps: [1, 1, 8], slices_in_flight: 4, gates: 1 };
        let streams = can_generate(gemm, gpu)
            && gemm.batch == 1
            && gemm.m <= MAX_STREAMING_ROWS
            && [gemm.left.column_major, gemm.right.column_major] == [false, true]
            && gemm.is_aligned()
            && narrow.warp_slices(gemm) >= 2 * narrow.slices_in_flight
            && 2 * narrow.blocks(gemm) > gpu.multiprocessors
            && gemm.n.saturating_mul(gemm.k * gemm.dtype.size()) > gpu.negligible_bytes();
        let is_alone = narrow.blocks(gemm) <= gpu.multiprocessors;
        streams.then_some(if is_alone { Self { warps: [1, 1, 16], ..narrow } } else { narrow })
    }

    /// The best tiling, even if cuBLASLt is faster.
    pub(in crate::compile) fn best(gemm: &Gemm, machine: Machine) -> Option<Self> {
        let gpu = machine.gpu().filter(|&gpu| can_generate(gemm, gpu))?;
        fastest(candidates(gemm), gemm, gpu, usize::MAX)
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

    /// The same for a tiling with these [`gates`](Self::gates).
    pub(in crate::compile) fn with_gates(self, gates: usize, gemm: &Gemm, gpu: GpuSpec) -> Option<Self> {
        let gated = candidates(gemm).filter_map(|tiling| tiling.cut_into(gates, gemm));
        fastest(gated, gemm, gpu, gpu.generated_gemm_ns(gemm, self) + gpu.at_clock(ROW_FUSION_GAIN_NS))
    }

    /// Every tiling with so many warps. Each loads all of `k` at once, if `registers` of a thread hold it.
    pub(in crate::compile) fn of_warps(gemm: &Gemm, count: usize, registers: usize) -> impl Iterator<Item = Self> {
        let all = shapes(gemm).filter(move |tiling| tiling.threads() == 32 * count);
        all.filter_map(move |tiling| tiling.within(registers, gemm))
    }

    /// This tiling with these [`gates`](Self::gates), if that leaves a block enough neighbouring units to load them well.
    pub(in crate::compile) fn cut_into(self, gates: usize, gemm: &Gemm) -> Option<Self> {
        let gated = Self { gates, ..self };
        let fewest = if gemm.right.column_major { 4 } else { 16 / gemm.dtype.size() };
        (gates == 1 || gated.units() >= fewest).then_some(gated)
    }

    /// The slices of `k` that each warp multiplies.
    pub fn warp_slices(self, gemm: &Gemm) -> usize {
        slices(gemm).div_ceil(self.warps[2])
    }

    /// This tiling with as many slices in flight as `registers` hold, if it fits a block.
    fn within(self, registers: usize, gemm: &Gemm) -> Option<Self> {
        let [rows, columns] = self.warp_tile;
        let max_in_flight = registers.checked_sub(24 + 2 * rows * columns)? / (4 * (rows + columns));
        let slices = self.warp_slices(gemm);
        let fits = max_in_flight > 0 && self.threads() <= MAX_THREADS && self.shared_bytes() <= MAX_SHARED_BYTES;
        fits.then(|| Self { slices_in_flight: slices.div_ceil(slices.div_ceil(max_in_flight)), ..self })
    }

    /// The units of each gate that a block owns.
    pub fn units(self) -> usize {
        self.block_tile()[1] / self.gates.next_power_of_two()
    }

    /// The blocks that share some rows.
    pub fn blocks_across(self, gemm: &Gemm) -> usize {
        (gemm.n / self.gates).div_ceil(self.units())
    }

    /// The rows and the columns that a block multiplies.
    pub fn block_tile(self) -> [usize; 2] {
        [0, 1].map(|axis| 8 * self.warp_tile[axis] * self.warps[axis])
    }

    pub fn threads(self) -> usize {
        32 * self.warps.iter().product::<usize>()
    }

    pub fn blocks(self, gemm: &Gemm) -> usize {
        gemm.batch * gemm.m.div_ceil(self.block_tile()[0]) * self.blocks_across(gemm)
    }

    /// The room for the accumulators of all warps, with each row padded against bank conflicts.
    pub fn shared_bytes(self) -> usize {
        let [rows, columns] = self.block_tile();
        self.warps[2] * rows * (columns + 4) * size_of::<f32>()
    }
}

/// Whether tensor cores take the GEMM, and it is not too large.
fn can_generate(gemm: &Gemm, gpu: GpuSpec) -> bool {
    let terms = [gemm.batch, gemm.m, gemm.n, gemm.k].into_iter().fold(1, usize::saturating_mul);
    gpu.has_mma() && terms <= MAX_TERMS && gpu.library_gemm_ns(gemm).is_some()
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

fn slices(gemm: &Gemm) -> usize {
    (gemm.k * gemm.dtype.size()).div_ceil(GemmTiling::SLICE_BYTES)
}

/// The tilings for a launch of its own.
fn candidates(gemm: &Gemm) -> impl Iterator<Item = GemmTiling> {
    // Half of a multiprocessor's registers stay free for the next kernel, which PDL starts early.
    let registers = |tiling: GemmTiling| (GpuSpec::REGISTERS / 2 / tiling.threads()).min(160);
    let busy = shapes(gemm).filter(|tiling| tiling.warps[2] < 2 * slices(gemm));
    busy.filter_map(move |tiling| tiling.within(registers(tiling), gemm))
}

/// All that the template has, with one slice in flight.
fn shapes(gemm: &Gemm) -> impl Iterator<Item = GemmTiling> {
    // The smallest load is two 16-bit neighbours.
    let min_rows = if gemm.left.column_major && gemm.dtype != DType::F32 { 2 } else { 1 };
    let warps = [1, 2, 4, 8, 16]
        .into_iter()
        .flat_map(|k| [1, 2, 4, 8].into_iter().flat_map(move |n| [1, 2, 4].map(|m| [m, n, k])));
    let warp_tiles = WARP_TILES.into_iter().filter(move |warp_tile| warp_tile[0] >= min_rows);
    warp_tiles.flat_map(move |warp_tile| {
        warps.clone().map(move |warps| GemmTiling { warp_tile, warps, slices_in_flight: 1, gates: 1 })
    })
}
