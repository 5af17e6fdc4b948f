//! How long cuBLASLt takes for a GEMM, and from that, whether to split a deep one or to pad an odd one.
//!
//! A block of the library owns a tile of the result and walks all of `k`. So a deep GEMM with a small result leaves most
//! of a GPU idle, unless `k` is split. The library's own split is about as fast as ours, given the workspace for it. Ours
//! also serves generated GEMMs, and its last sum fuses with the users.

use super::time::{LAUNCH_NS, LIBRARY_NS, STAGE_NS};
use crate::base::DType;
use crate::compile::{Gemm, GemmTiling, GpuSpec, Machine, MatrixLayout};
use crate::graph::Cost;

/// The sides of the library's usual tiles.
const TILE_SIDES: [usize; 2] = [64, 128];
/// The blocks of the library that hide each other's latency on one multiprocessor.
const RESIDENT_BLOCKS: usize = 2;
/// Up to this depth, the time of a small GEMM hardly grows if it is generated, or in TF32.
const SHALLOW_DEPTH: usize = 2048;
/// The library's own split-K of aligned 16-bit operands has up to this many parts of this depth, or more of eight times it.
const LIBRARY_SPLITS: usize = 16;
const LIBRARY_SPLIT_DEPTH: usize = 128;
/// The rows of the flattest generated tile.
const FEW_ROWS: usize = 8;
/// Our parts are multiples of this, which keeps them aligned.
const DEPTH_UNIT: usize = 32;
const MAX_SPLITS: usize = 512;
/// Up to this many partial sums are added by the kernel that uses the result.
pub(in crate::compile) const FUSED_SPLITS: usize = 8;

fn is_narrow(gemm: &Gemm) -> bool {
    gemm.dtype != gemm.dtype.wide()
}

/// The share of the peak rate that the library reaches, in percent.
fn percent_of_peak(gemm: &Gemm, is_aligned: bool) -> usize {
    match (is_narrow(gemm), gemm.tf32, is_aligned) {
        (true, _, true) | (false, false, _) => 70,
        (true, _, false) => 15,
        (false, true, true) => 35,
        (false, true, false) => 18,
    }
}

/// The room for the partial sums of the library's own split-K. On 3,500 random GEMMs, cuBLASLt 13 rarely asked for more.
pub(in crate::compile) fn partial_sum_bytes(gemm: &Gemm) -> usize {
    const MIB: usize = 1 << 20;
    const SHALLOWEST_PART: usize = 48;
    let result = gemm.batch * gemm.m * gemm.n * gemm.dtype.wide().size();
    let shallow = (gemm.k / LIBRARY_SPLIT_DEPTH).min(LIBRARY_SPLITS);
    // The most parts, the most bytes of all, and the largest result that gains by a split.
    let [splits, bytes, largest] = match (is_narrow(gemm), gemm.tf32, gemm.is_aligned()) {
        _ if gemm.batch > 1 => [shallow, 32 * MIB, 4 * MIB],
        (true, _, true) => [shallow.max(gemm.k / (8 * LIBRARY_SPLIT_DEPTH)), 32 * MIB, 4 * MIB],
        (false, true, true) => [gemm.k / SHALLOWEST_PART, 16 * MIB, 4 * MIB],
        _ => [gemm.k / SHALLOWEST_PART, 32 * MIB, 16 * MIB],
    };
    let splits = splits.min(MAX_SPLITS).min(bytes / result);
    if splits > 1 && result <= largest { splits * result } else { 0 }
}

impl GpuSpec {
    /// Whether the GEMM with `padded` sizes is faster, even if the padded operands and the result have to be copied.
    pub fn pads_gemm(self, gemm: &Gemm, padded: &Gemm) -> bool {
        let matrices = |gemm: &Gemm| [[gemm.m, gemm.k], [gemm.k, gemm.n], [gemm.m, gemm.n]];
        let changed = matrices(padded).into_iter().zip(matrices(gemm)).filter(|(new, old)| new != old);
        let copied: u128 =
            changed.map(|([rows, columns], _)| gemm.batch as u128 * rows as u128 * columns as u128).sum();
        let copying = Cost { bytes: 2 * copied * gemm.dtype.size() as u128, flops: 0 };
        let flops = [gemm.batch, gemm.m, gemm.n, gemm.k].map(|size| size as u128).into_iter().product::<u128>() * 2;
        let at_peak = self.roofline_ns(Cost { bytes: 0, flops }, Some((gemm.dtype, gemm.tf32)));
        let [odd, aligned] = [false, true].map(|is_aligned| at_peak * 100 / percent_of_peak(gemm, is_aligned));
        copied > 0 && self.has_mma() && odd > aligned + self.roofline_ns(copying, None) + 2 * self.at_clock(LIBRARY_NS)
    }

    /// The least that cuBLASLt takes for a GEMM on tensor cores, together with a launch for the epilogue that a
    /// generated kernel would have fused. `None` for a GEMM that does not run on tensor cores.
    pub fn library_gemm_ns(self, gemm: &Gemm) -> Option<usize> {
        match gemm.dtype {
            DType::F32 if gemm.tf32 => Some(self.at_clock(7500 + gemm.k.min(SHALLOW_DEPTH))),
            DType::BF16 | DType::F16 if gemm.is_aligned() => {
                // With few rows it waits for the weights, which a generated kernel starts to load before its predecessor has ended.
                let has_few_rows = gemm.batch == 1 && gemm.m <= FEW_ROWS && gemm.right.column_major;
                Some(self.at_clock(3900) + if has_few_rows { self.operands_ns(gemm) } else { 0 })
            }
            DType::BF16 | DType::F16 => Some(self.at_clock(3900) + self.main_loop_ns(gemm)),
            DType::F32 | DType::F64 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => None,
        }
    }

    /// The time in which the library's blocks walk `k`, with the tiles that suit the GEMM best.
    fn main_loop_ns(self, gemm: &Gemm) -> usize {
        let is_narrow = is_narrow(gemm);
        let percent = percent_of_peak(gemm, gemm.is_aligned() || gemm.tf32);
        // The picoseconds that a block alone takes for each step of `k`.
        let step_ps = match (is_narrow, gemm.tf32) {
            (true, _) if gemm.is_aligned() => 4000,
            (false, true) => 20_000,
            _ => 30_000,
        };
        let with_tile = |side: usize| {
            let tiles = gemm.batch * gemm.m.div_ceil(side) * gemm.n.div_ceil(side);
            let most_splits = if is_narrow && gemm.is_aligned() && gemm.batch == 1 { LIBRARY_SPLITS } else { 1 };
            let splits = (self.multiprocessors / tiles).min(gemm.k / LIBRARY_SPLIT_DEPTH).clamp(1, most_splits);
            let waves = (tiles * splits).div_ceil(self.multiprocessors);
            let tile_ps =
                side * side * 100_000_000 / (self.gemm_rate(gemm.dtype, gemm.tf32) * percent * self.clock_mhz);
            let ps = (waves * tile_ps).max(waves.div_ceil(RESIDENT_BLOCKS) * self.at_clock(step_ps));
            ps.saturating_mul(gemm.k / splits) / 1000
        };
        TILE_SIDES.map(with_tile).into_iter().fold(u32::MAX as usize, usize::min)
    }

    /// A GEMM by the kernel that it would get.
    fn gemm_ns(self, gemm: &Gemm) -> usize {
        let own = match GemmTiling::choose(gemm, Machine::Gpu(self)) {
            Some(tiling) => self.generated_gemm_ns(gemm, tiling),
            None => self.at_clock(LIBRARY_NS) + self.main_loop_ns(gemm),
        };
        own.max(self.operands_ns(gemm))
    }

    /// The time that memory needs for a GEMM's operands.
    fn operands_ns(self, gemm: &Gemm) -> usize {
        let bytes = gemm.batch as u128 * (gemm.m + gemm.n) as u128 * gemm.k as u128 * gemm.dtype.size() as u128;
        self.roofline_ns(Cost { bytes, flops: 0 }, None)
    }

    /// The depth of the parts, if a GEMM is clearly faster as a batch of those and a sum. A shallower part may be left over.
    pub fn split_depth(self, gemm: &Gemm) -> Option<usize> {
        let Gemm { m, n, k, .. } = *gemm;
        let fills_gpu = m.div_ceil(TILE_SIDES[1]) * n.div_ceil(TILE_SIDES[1]) >= self.multiprocessors;
        let is_generated = || GemmTiling::choose(gemm, Machine::Gpu(self)).is_some();
        let streams = self.is_gemv(gemm) || GemmTiling::streaming(gemm, self).is_some();
        if fills_gpu || streams || k < 4 * DEPTH_UNIT || (k < SHALLOW_DEPTH && (gemm.tf32 || is_generated())) {
            return None;
        }
        let launch_ns = self.at_clock(LAUNCH_NS + STAGE_NS);
        let split_ns = |depth: usize| {
            let batch = k / depth;
            let parts = |side: MatrixLayout, is_along_k: bool| MatrixLayout {
                batch_stride: depth * if is_along_k { 1 } else { side.leading_dim },
                ..side
            };
            let left = parts(gemm.left, !gemm.left.column_major);
            let right = parts(gemm.right, gemm.right.column_major);
            let partial_sums = Cost { bytes: (2 * batch * m * n * gemm.dtype.wide().size()) as u128, flops: 0 };
            let launches = usize::from(batch > FUSED_SPLITS) * 2 + usize::from(k % depth > 0) * 2;
            self.gemm_ns(&Gemm { batch, k: depth, left, right, ..*gemm })
                + self.roofline_ns(partial_sums, None)
                + launches * launch_ns
        };
        // The model of the library is rough, so a GEMM that it would get has to be slow, and to gain much.
        let unsplit_ns = self.gemm_ns(gemm);
        let limit_ns = match is_generated() {
            // The sum may need a launch, which parts cannot win back where memory is the bound.
            true if unsplit_ns <= self.operands_ns(gemm) + launch_ns => return None,
            true => unsplit_ns,
            false if unsplit_ns < 4 * self.at_clock(LIBRARY_NS) => return None,
            false => unsplit_ns / 4 * 3,
        };
        let many = (FUSED_SPLITS.ilog2()..MAX_SPLITS.ilog2()).flat_map(|power| [3 << (power - 1), 2 << power]);
        let counts = (2..=FUSED_SPLITS).chain(many);
        let depths = counts.map(|count| k / count / DEPTH_UNIT * DEPTH_UNIT).filter(|&depth| depth > 0);
        let (ns, depth) = depths.map(|depth| (split_ns(depth), depth)).min()?;
        (ns < limit_ns).then_some(depth)
    }
}
