//! How long a trip takes in a persistent kernel, and in the forms that it replaces. As in `time.rs`, the constants are nanoseconds on an H100.

use super::device::H100;
use super::time::{LAUNCH_NS, LIBRARY_NS, STAGE_NS};
use crate::compile::{
    Buffer, Gemm, GemmTiling, GeneratedGemmArgs, GpuSpec, GroupBarrier, Launch, LoopGrid, PersistentLoop, StageStart,
    TripMemory, TripPlace, TripStage,
};

/// From the last store before a barrier to the first load after it.
const CLUSTER_BARRIER_NS: usize = 550;
const COUNTER_BARRIER_NS: usize = 850;
/// The loads at the start of a phase that has no barrier to hide them.
const PHASE_NS: usize = 300;
/// A `__syncthreads`, and handing values to the block's next stage.
const HANDOVER_NS: usize = 40;
/// Combining the threads of a lane, or the warps of a GEMM.
const PASS_NS: usize = 120;
/// One instruction of each thread of a block, in picoseconds.
const INSTRUCTION_PS: usize = 2400;
/// What the L2 cache gives one multiprocessor, and all together, in bytes a nanosecond; and what shared memory does.
const BLOCK_BANDWIDTH: usize = 100;
const CACHE_BANDWIDTH: usize = 6000;
const ON_CHIP_BANDWIDTH: usize = 110;
/// Starting the kernel, and loading its weights.
const START_NS: usize = 6 * LAUNCH_NS;
/// The time of two blocks on one multiprocessor, in percent of that of one. Each fills some of the other's waits.
const SHARED_PERCENT: usize = 160;

impl GpuSpec {
    pub fn persistent_loop_ns(self, trips: usize, trip_ns: usize) -> usize {
        trips.saturating_mul(trip_ns).saturating_add(self.at_clock(START_NS))
    }

    /// What a loop node adds to a trip: it copies rows in and results out, and decides whether to go on.
    pub fn loop_node_ns(self, stages: &[TripStage]) -> usize {
        self.at_clock(2 * (LAUNCH_NS + STAGE_NS)) + self.memory_ns(2 * row_bytes(stages))
    }

    /// A stage as a launch of its own, or else as a call of cuBLASLt and a launch for its epilogue.
    pub fn launched_stage_ns(self, stage: &Launch<Buffer>) -> usize {
        self.launch_ns(stage).min(self.at_clock(LIBRARY_NS) + self.floor_ns(stage))
    }

    /// A trip as launches, given the time that each stage would take as one. Row fusion saves some of those.
    pub fn launched_trip_ns(self, stages: &[TripStage], launches_ns: usize) -> usize {
        let is_joined = |stage: &&TripStage| stage.sequence.gemm.is_none() && stage.start == StageStart::Follows;
        launches_ns - stages.iter().filter(is_joined).count() * self.at_clock(LAUNCH_NS)
    }

    /// A loop over blocks of rows as about two launches for each stage, on all rows: their latency, and the time of their traffic. A matmul is
    /// then cuBLASLt's, which stores its result for any epilogue to read.
    pub fn unblocked_ns(self, planned: &PersistentLoop) -> [usize; 2] {
        let each = planned.stages.iter().map(|stage| {
            // Its carries are the totals, which only the loop needs.
            let is_total = |param| matches!(stage.place_of(param), Some(TripPlace::Carry { .. }));
            let kernel = stage.kernel();
            let operands = stage.sequence.gemm.map_or(0, |generated| {
                let Gemm { dtype, batch, m, n, k, .. } = generated.gemm;
                let has_epilogue = batch == 1 && kernel.values.len() > 2;
                // On a very thin matmul, cuBLASLt reaches about half of the memory's speed.
                let thinness = if m.min(n).min(k) < 16 { (m * k).max(k * n).max(m * n) } else { 0 };
                batch * (m * k + k * n + thinness + if has_epilogue { 2 * m * n } else { 0 }) * dtype.size()
            });
            operands
                + kernel
                    .traffic()
                    .filter(|&(param, _)| !is_total(param))
                    .map(|(_, bytes)| bytes as usize)
                    .sum::<usize>()
        });
        [
            self.at_clock(planned.stages.len() * 2 * (LAUNCH_NS + STAGE_NS)),
            self.memory_ns(planned.trips * each.sum::<usize>()),
        ]
    }

    pub fn persistent_trip_ns(self, stages: &[TripStage], grid: LoopGrid, barrier: Option<GroupBarrier>) -> usize {
        let starts = stages.iter().map(|stage| match (stage.start, barrier) {
            (StageStart::Follows, _) => 0,
            (StageStart::Phase, _) => PHASE_NS,
            (StageStart::Barrier, Some(GroupBarrier::Cluster)) => CLUSTER_BARRIER_NS,
            (StageStart::Barrier, _) => COUNTER_BARRIER_NS,
        });
        let alone =
            self.at_clock(starts.sum()) + stages.iter().map(|stage| self.trip_stage_ns(stage, grid)).sum::<usize>();
        // A cluster lies within one of the GPU's partitions, which leaves some multiprocessors over.
        let usable = self.multiprocessors * if barrier == Some(GroupBarrier::Cluster) { 7 } else { 8 } / 8;
        let waves = (grid.groups * grid.blocks).div_ceil(usable.max(1) * grid.resident);
        (waves * alone * if grid.resident > 1 { SHARED_PERCENT } else { 100 } / 100)
            .max(self.memory_ns(row_bytes(stages)))
    }

    pub fn trip_stage_ns(self, stage: &TripStage, LoopGrid { groups, blocks, .. }: LoopGrid) -> usize {
        let kernel = stage.kernel();
        let in_turn = stage.tiles.div_ceil(blocks);
        // A block that is a whole group has its temporaries in shared memory, and its carries if they are small.
        let is_on_chip = |arg: usize| match stage.args[arg].region().map(|region| region.space) {
            Some(TripMemory { place: TripPlace::Temporary { .. }, .. }) => blocks == 1,
            Some(TripMemory { place: TripPlace::Carry { .. }, bytes }) => {
                blocks == 1 && bytes / groups <= self.shared_bytes / 8
            }
            _ => false,
        };
        let mut bytes = [0; 2];
        let mut moves = |arg: usize, moved: usize| bytes[usize::from(is_on_chip(arg))] += moved;
        for (param, moved) in kernel.traffic() {
            moves(stage.sequence.gemm_arg_count() + param, moved as usize / stage.all_tiles);
        }
        let each_thread = kernel.lanes.elements().div_ceil(stage.all_tiles * PersistentLoop::THREADS);
        let passes = kernel.passes().into_iter().max().unwrap_or(0);
        let mut ns = kernel.instructions() * each_thread * INSTRUCTION_PS / 1000 + passes * PASS_NS;
        if let Some((generated, tiling)) = stage.sequence.gemm.and_then(|own| Some((own, own.small()?))) {
            let (loaded, computing_ns) = self.gemm_tile(&generated.gemm, tiling, stage.keeps_weights);
            let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
            [left, right].into_iter().zip(loaded).for_each(|(arg, moved)| moves(arg, moved));
            ns += computing_ns;
        }
        let active = (groups * stage.tiles.min(blocks)).min(self.multiprocessors);
        let bandwidth = BLOCK_BANDWIDTH.min(CACHE_BANDWIDTH * self.multiprocessors / H100.multiprocessors / active);
        // Only a block's one tile can be prefetched.
        let latency = if in_turn > 1 { STAGE_NS } else { HANDOVER_NS };
        self.at_clock(in_turn * (latency + ns + bytes[0] / bandwidth.max(1) + bytes[1] / ON_CHIP_BANDWIDTH))
    }

    /// The bytes that a tile of a GEMM loads of each operand, and the time that it needs besides.
    fn gemm_tile(self, gemm: &Gemm, tiling: GemmTiling, keeps_weights: bool) -> ([usize; 2], usize) {
        let [rows, columns] = tiling.block_tile();
        let [warps_m, warps_n, warps_k] = tiling.warps;
        let slices = tiling.warp_slices(gemm);
        let line_bytes = slices * warps_k * GemmTiling::SLICE_BYTES;
        // Warps that load the same lines mostly find them in the L1 cache.
        let with_repeats = |lines: usize, warps: usize| lines * line_bytes * (3 + warps) / 4;
        let bytes = [with_repeats(rows, warps_n), if keeps_weights { 0 } else { with_repeats(columns, warps_m) }];
        let mma = rows * columns * line_bytes / gemm.dtype.size() / self.gemm_rate(gemm.dtype, true);
        let later_rounds = slices.div_ceil(tiling.slices_in_flight) - 1;
        (bytes, PASS_NS + mma + warps_k * rows * columns / 32 + later_rounds * STAGE_NS)
    }
}

/// What a trip reads of its operands' rows, and writes to its stacks.
fn row_bytes(stages: &[TripStage]) -> usize {
    let is_row = |stage: &TripStage, param| matches!(stage.place_of(param), Some(TripPlace::Row { .. }));
    let rows = stages.iter().flat_map(|stage| stage.kernel().traffic().filter(move |&(param, _)| is_row(stage, param)));
    rows.map(|(_, bytes)| bytes as usize).sum()
}
