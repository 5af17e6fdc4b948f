//! How long a persistent GEMM takes, and whether a map is better done in its epilogue.

use super::device::H100;
use super::time::{LAUNCH_NS, LIBRARY_NS, STAGE_NS};
use crate::base::random;
use crate::compile::{Expr, FusedKernel, Gemm, GpuSpec, LoopLevel, PersistentTiling};
use crate::graph::{Binary, Cost, Unary};

/// To start, to fill the ring, and to store the last tile.
const START_NS: usize = 3000;
/// What the epilogue's warps need for a tile, however small `k` and `n` are.
const TILE_NS: usize = 3500;
/// Clusters lose on GEMMs of 55 µs, and gain on those of 900.
const LONG_NS: usize = 200_000;
/// The share of its peak rate that a busy GPU keeps up within its limit on power, in percent, with the wider tile.
const SUSTAINED_PERCENT: usize = 71;
/// What cuBLASLt reaches of that, with its choice of tiles, and what our narrower tile does.
const LIBRARY_PERCENT: usize = 95;
const NARROW_TILE_PERCENT: usize = 96;
/// The femtoseconds that each instruction takes for each element on an H100: in an epilogue's few warps, and in a map.
const EPILOGUE_FS: u128 = 65;
const MAP_FS: u128 = 50;
/// The share of their own time for which the tensor cores keep an epilogue from the registers, in percent.
const CONTENDED_PERCENT: usize = 55;

impl GpuSpec {
    fn sustained_ns(self, gemm: &Gemm, [m, n, k]: [usize; 3]) -> usize {
        let flops = 2 * m as u128 * n as u128 * k as u128;
        self.roofline_ns(Cost { bytes: 0, flops }, Some((gemm.dtype, false))) * 100 / SUSTAINED_PERCENT
    }

    /// The time that memory needs for the operands and the result.
    fn gemm_memory_ns(self, &Gemm { m, n, k, dtype, .. }: &Gemm) -> usize {
        let elements = [m * k, k * n, m * n].into_iter().map(|count| count as u128).sum::<u128>();
        self.roofline_ns(Cost { bytes: elements * dtype.size() as u128, flops: 0 }, None)
    }

    pub fn persistent_gemm_ns(self, gemm: &Gemm, tiling: PersistentTiling) -> usize {
        let gemm = &gemm.ungrouped();
        let rows = PersistentTiling::ROWS * tiling.waves(gemm, self) * self.multiprocessors;
        let ns = self.sustained_ns(gemm, [rows, tiling.columns, gemm.k.next_multiple_of(PersistentTiling::DEPTH)]);
        let ns = if tiling.columns > PersistentTiling::ROWS { ns } else { ns * 100 / NARROW_TILE_PERCENT };
        self.at_clock(START_NS) + ns.max(self.gemm_memory_ns(gemm))
    }

    /// Whether the GEMM is no faster by cuBLASLt. One that waits for its epilogue may take a quarter longer, which a fused
    /// map wins back.
    pub fn persistent_gemm_pays(self, gemm: &Gemm, tiling: PersistentTiling) -> bool {
        let library_ns = self.large_library_gemm_ns(gemm);
        let storing_ns = self.at_clock(TILE_NS).saturating_mul(tiling.waves(gemm, self));
        self.persistent_gemm_ns(gemm, tiling) <= library_ns && storing_ns <= library_ns + library_ns / 4
    }

    /// Whether blocks do better in pairs. Shared loads save power, which limits the clock of a long GEMM. But each block also waits
    /// for the other's loads, which slows a GEMM that is short, or nearly bound by memory.
    pub fn cluster_pays(self, gemm: &Gemm) -> bool {
        let ns = self.sustained_ns(gemm, [gemm.m, gemm.n, gemm.k]);
        ns > LONG_NS && ns / 3 > self.gemm_memory_ns(gemm) / 2
    }

    /// cuBLASLt's time for an aligned GEMM of 16-bit floats that is large enough to fill the GPU.
    fn large_library_gemm_ns(self, gemm: &Gemm) -> usize {
        let ns = self.sustained_ns(gemm, [gemm.m, gemm.n, gemm.k]) * 100 / LIBRARY_PERCENT;
        // With few tiles, the library has smaller ones, or splits `k`, to keep all of the GPU loading.
        let fills_gpu = 2 * gemm.m.div_ceil(PersistentTiling::ROWS) * gemm.n.div_ceil(192) > self.multiprocessors;
        if fills_gpu { self.at_clock(LIBRARY_NS) + ns.max(self.gemm_memory_ns(gemm)) } else { 0 }
    }

    /// Whether a map with this many [`instructions`](FusedKernel::instructions) is faster in the epilogue than after it. There
    /// it runs more slowly, but partly beside the tensor cores, and the results need no trip through memory.
    pub fn epilogue_pays(self, gemm: &Gemm, tiling: PersistentTiling, instructions: usize) -> bool {
        let elements = gemm.result_rows() as u128 * gemm.n as u128;
        let at_rate = |fs: u128| {
            let on_h100 = (elements * instructions as u128 * fs / 1_000_000).min(u32::MAX.into()) as usize;
            self.at_clock(on_h100) * H100.multiprocessors / self.multiprocessors
        };
        let [gemm_ns, epilogue_ns] = [self.persistent_gemm_ns(gemm, tiling), at_rate(EPILOGUE_FS)];
        let last_tile_ns = epilogue_ns / tiling.waves(gemm, self);
        let fused_ns = (gemm_ns + last_tile_ns).max(epilogue_ns + gemm_ns * CONTENDED_PERCENT / 100);
        let moving_ns = self.roofline_ns(Cost { bytes: 2 * elements * gemm.dtype.size() as u128, flops: 0 }, None);
        fused_ns <= gemm_ns + self.at_clock(LAUNCH_NS + STAGE_NS) + moving_ns.max(at_rate(MAP_FS))
    }
}

impl FusedKernel {
    /// About how many instructions a GPU needs for each element of a map.
    pub(in crate::compile) fn instructions(&self) -> usize {
        let each = |expr: &Expr| match expr {
            Expr::Unary(Unary::Not | Unary::Neg | Unary::Abs, _) => 0,
            Expr::Unary(Unary::FastExp, _) => 2,
            Expr::Unary(Unary::FastSigmoid, _) => 4,
            Expr::Unary(Unary::Exp | Unary::FastErfPlusOne | Unary::Sigmoid, _) | Expr::Binary(Binary::Div, ..) => 9,
            Expr::Unary(..) | Expr::Binary(Binary::Rem | Binary::Pow | Binary::Atan2, ..) => 20,
            Expr::Uniform { shift, .. } => 48 / if shift.is_some() { random::PACKED } else { 1 },
            _ => 1,
        };
        let varying = self.values.iter().filter(|value| value.level != LoopLevel::Uniform);
        varying.map(|value| each(&value.expr)).sum::<usize>() + self.effects.len()
    }
}
