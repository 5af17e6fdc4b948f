//! How long work takes on a GPU, in nanoseconds, and how much of it fills one.
//!
//! The constants are fitted to an H100. For another GPU, latencies scale with the clock, and throughputs with the
//! multiprocessors, the rates and the bandwidth. That scaling is a model: only the H100 has been measured.

use super::device::H100;
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{
    Gemm, GemmMethod, GemmTiling, GeneratedGemm, GpuSpec, KernelSequence, Launch, MERGED_THREADS, Machine, OpKernel,
    Work,
};
use crate::graph::Cost;

/// Starting a kernel and waiting for its end, in a CUDA graph.
pub(super) const LAUNCH_NS: usize = 700;
/// One trip of a fused kernel's threads to memory and back.
pub(super) const STAGE_NS: usize = 400;
/// Each further element of a lane that a thread takes, with the loads in flight together.
pub(super) const ITERATION_NS: usize = 30;
/// The trips that the kernel of a coarse op makes one after another, however small it is.
pub(super) const OP_STAGES: usize = 4;
/// The smallest call of cuBLASLt or cuDNN.
pub(super) const LIBRARY_NS: usize = 4500;
/// The share of the peak bandwidth that a large copy reaches, in percent.
const BANDWIDTH_REACHED: usize = 90;
/// About what two cores reach.
const CPU_BYTES_PER_NS: u128 = 16;
const CPU_FLOPS_PER_NS: u128 = 128;

impl GpuSpec {
    /// About the fewest blocks that leave no multiprocessor idle.
    pub fn blocks_to_fill(self) -> usize {
        (128 * self.multiprocessors / H100.multiprocessors).max(1)
    }

    /// The blocks of [`MERGED_THREADS`] that are on the GPU at once, whatever registers they use.
    pub fn resident_blocks(self) -> usize {
        300 * self.multiprocessors / H100.multiprocessors
    }

    /// Up to this many elements, a fused kernel is bound by the latency of memory and not by its bandwidth.
    pub fn latency_bound_elements(self) -> usize {
        1024 * self.blocks_to_fill()
    }

    /// The bytes that memory moves during a call of a library. A pass may keep this many alive for longer to save launches.
    pub fn negligible_bytes(self) -> usize {
        self.bandwidth * LIBRARY_NS
    }

    /// The multiply-adds that the GPU can do without tensor cores in half of that time.
    pub fn negligible_terms(self) -> usize {
        self.rates.f32 * self.multiprocessors * self.clock_mhz * LIBRARY_NS / 2000
    }

    /// Whether a matmul is of one row, and a row kernel can read its weights with the whole GPU or in one trip to memory.
    pub fn is_gemv(self, &Gemm { batch, m, n, k, right, .. }: &Gemm) -> bool {
        [batch, m] == [1, 1] && right.column_major && (k <= 1 << 13 || n >= 2 * self.blocks_to_fill())
    }

    /// Whether such a kernel does better to repeat a norm of its input for so many weights, at about 16 instructions each.
    pub fn repeats_norm(self, weights: usize) -> bool {
        weights <= self.negligible_terms() / 16
    }

    /// What takes `ns` on an H100, and a fixed number of clocks everywhere.
    pub fn at_clock(self, ns: usize) -> usize {
        ns * H100.clock_mhz / self.clock_mhz
    }

    /// The multiply-adds of a GEMM in one clock of one multiprocessor.
    pub(super) fn gemm_rate(self, dtype: DType, tf32: bool) -> usize {
        match dtype {
            DType::F64 => self.rates.f64,
            DType::F32 if tf32 => self.rates.tf32,
            DType::BF16 | DType::F16 => self.rates.half,
            DType::F32 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => self.rates.f32,
        }
    }

    /// A launch of a generated GEMM. A small GEMM is bound by the path from the L2 cache to each multiprocessor, and
    /// not by arithmetic.
    pub fn generated_gemm_ns(self, gemm: &Gemm, tiling: GemmTiling) -> usize {
        let [rows, columns] = tiling.block_tile();
        let [warps_m, warps_n, warps_k] = tiling.warps;
        let blocks = tiling.blocks(gemm);
        let line_bytes = (gemm.k * gemm.dtype.size()).next_multiple_of(GemmTiling::SLICE_BYTES);
        let rounds = line_bytes.div_ceil(GemmTiling::SLICE_BYTES * warps_k * tiling.slices_in_flight);
        let slices = rounds * tiling.slices_in_flight;

        // The right operand is mostly a weight, which PDL lets the kernel load while it waits.
        let first_loads = rows * line_bytes / 540;
        let all_loads = (warps_n * rows + warps_m * columns) * line_bytes / 200;
        let reduction = warps_k * rows * columns / 32;
        let mma = warps_k * slices * rows * columns / 64 * H100.gemm_rate(gemm.dtype, true)
            / self.gemm_rate(gemm.dtype, true);
        let each_wave = 125 + first_loads + all_loads + reduction + mma;

        let issue = 170 * rounds + 12 * (tiling.warp_tile[0] + tiling.warp_tile[1]) * slices;
        let l2_traffic = blocks * (rows + columns) * line_bytes / 20000 * H100.multiprocessors / self.multiprocessors;
        // With half of the multiprocessors free, the next kernel gets through its own start undisturbed.
        let crowding = 6 * blocks.min(self.multiprocessors).saturating_sub(self.multiprocessors / 2) + blocks / 4;
        self.at_clock(500 + issue + blocks.div_ceil(self.multiprocessors) * each_wave + l2_traffic + crowding)
    }

    /// A sequence that is bound by latency.
    pub fn sequence_ns(self, sequence: &KernelSequence) -> usize {
        let start = match sequence.gemm {
            Some(GeneratedGemm { gemm, method: GemmMethod::Small(tiling), .. }) => {
                self.generated_gemm_ns(&gemm, tiling)
            }
            Some(GeneratedGemm { method: GemmMethod::Persistent(_), .. }) => {
                self.at_clock(LAUNCH_NS + OP_STAGES * STAGE_NS)
            }
            None => self.at_clock(LAUNCH_NS),
        };
        let stages = sequence.stages_after_epilogue().iter();
        start + self.at_clock(stages.map(|stage| STAGE_NS + ITERATION_NS * iterations(stage.lanes)).sum())
    }

    /// The time in which the GPU's memory can move the bytes of `cost`, or its arithmetic can do the operations, whichever
    /// is longer. `matmul_type` is as in [`OpKernel::matmul_type`](crate::compile::OpKernel::matmul_type).
    pub(super) fn roofline_ns(self, cost: Cost, matmul_type: Option<(DType, bool)>) -> usize {
        let rate = matmul_type.map_or(self.rates.f32, |(dtype, tf32)| self.gemm_rate(dtype, tf32));
        let memory = cost.bytes * 100 / (BANDWIDTH_REACHED * self.bandwidth) as u128;
        let arithmetic = cost.flops * 1000 / (2 * rate * self.multiprocessors * self.clock_mhz) as u128;
        // The bound keeps sums along a path from overflowing.
        memory.max(arithmetic).min(u32::MAX.into()) as usize
    }

    /// The time in which the GPU's memory can move so many bytes.
    pub fn memory_ns(self, bytes: usize) -> usize {
        self.roofline_ns(Cost { bytes: bytes as u128, flops: 0 }, None)
    }

    /// Any launch, as its latency and then its roofline. That is enough to tell a long path through a plan from a short one.
    pub fn launch_ns<S>(self, launch: &Launch<S>) -> usize {
        let latency = match &launch.work {
            Work::Sequences(sequences) => {
                sequences.iter().map(|sequence| self.sequence_ns(sequence)).max().unwrap_or(0)
            }
            Work::Op(op) => {
                self.at_clock(if op.is_library_call() { LIBRARY_NS } else { LAUNCH_NS + OP_STAGES * STAGE_NS })
            }
            _ => self.at_clock(LAUNCH_NS + STAGE_NS),
        };
        latency + self.roofline_ns(launch.cost(), matmul_type(&launch.work))
    }

    /// What the best kernel for a launch would take: one trip to memory, and its roofline.
    pub fn floor_ns<S>(self, launch: &Launch<S>) -> usize {
        self.at_clock(LAUNCH_NS + STAGE_NS) + self.roofline_ns(launch.cost(), matmul_type(&launch.work))
    }
}

impl Machine {
    /// The bytes that memory moves in the time of the smallest launch.
    pub fn bytes_in_a_launch(self) -> usize {
        let on_gpu = |gpu: GpuSpec| gpu.at_clock(LAUNCH_NS + STAGE_NS) * gpu.bandwidth * BANDWIDTH_REACHED / 100;
        self.gpu().map_or(LAUNCH_NS * CPU_BYTES_PER_NS as usize, on_gpu)
    }

    /// [`GpuSpec::launch_ns`]. The CPU's figure is rougher, and only ranks its launches.
    pub fn launch_ns<S>(self, launch: &Launch<S>) -> usize {
        let Cost { bytes, flops } = launch.cost();
        let on_cpu = || LAUNCH_NS + (bytes / CPU_BYTES_PER_NS + flops / CPU_FLOPS_PER_NS).min(u32::MAX.into()) as usize;
        self.gpu().map_or_else(on_cpu, |gpu| gpu.launch_ns(launch))
    }
}

fn matmul_type(work: &Work) -> Option<(DType, bool)> {
    match work {
        Work::Sequences(sequences) => sequences.iter().find_map(|sequence| sequence.gemm?.gemm.matmul_type()),
        _ => work.op()?.matmul_type(),
    }
}

/// About how many elements of a lane one thread of a small kernel takes.
pub(in crate::compile) fn iterations(lanes: Lanes) -> usize {
    lanes.len.div_ceil(if lanes.inner > 1 { 8 } else { MERGED_THREADS })
}
