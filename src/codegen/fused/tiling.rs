//! How a fused kernel's loops are spread over blocks and threads.

use super::transposition::Transposition;
use super::vectorize::{Vectorizer, vector_counter};
use crate::base::shape::Lanes;
use crate::compile::{ColumnSums, Expr, FusedKernel, Gemm, GemmTiling, GpuSpec, LoopLevel, POINT, STEP, gates_of};

pub(super) const WARP: usize = 32;
pub(super) const MAX_THREADS: usize = 1024;
const MAP_THREADS: usize = 256;
/// The fewest threads of a reduction's block.
const MIN_THREADS: usize = 128;
/// A thread keeps values in registers between two passes over a lane if it has at most this many elements of the lane.
/// With more, it computes them again.
pub(super) const MAX_KEPT_ELEMENTS: usize = 16;
/// A thread that has a whole column of up to this many rows to itself unrolls it, and keeps its values too.
const MAX_UNROLLED_LEN: usize = 9;
/// From this many loads for each column on, a small column kernel gains from more and narrower blocks.
const HEAVY_COLUMN_LOADS: usize = 384;

/// What one block takes of a kernel.
#[derive(Clone, Copy)]
pub(super) enum BlockShare {
    /// Whatever suits the kernel.
    Free { max_threads: usize },
    /// Some of all `rows`, for a stage of row fusion.
    Rows { block_rows: usize, rows: usize, threads: usize },
    /// The rows and the units of a GEMM's tile, for a map with `gates` of `width` units in each row.
    GemmTile { tile: [usize; 2], gates: usize, width: usize, threads: usize },
    /// One tile of a GEMM's result after another.
    PersistentGemm,
}

impl BlockShare {
    /// The share of a map that follows a GEMM with this tiling.
    pub fn of_tile(map: &FusedKernel, gemm: &Gemm, tiling: GemmTiling) -> Self {
        let width = gemm.n / tiling.gates;
        let gates = gates_of(map.lanes, gemm.batch * gemm.m, width).expect("the planner has checked that");
        Self::GemmTile { tile: [tiling.block_tile()[0], tiling.units()], gates, width, threads: tiling.threads() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct ThreadTiling {
    pub share: BlockShare,
    /// The groups of threads in a block. Each works on one point, or on one vector of points.
    pub groups: usize,
    /// The threads of a group, which share its lanes: in a row kernel, the threads per row.
    pub lane_threads: usize,
    /// How many vectors each thread takes, one after another.
    pub iterations: usize,
    /// The vector width: the neighbouring elements that a thread takes at once.
    pub vector: usize,
    pub blocks: usize,
    /// Set for a map whose blocks take tiles, and not ranges of the points.
    pub transposition: Option<Transposition>,
    /// [`MAX_KEPT_ELEMENTS`], or more.
    pub max_kept: usize,
}

impl ThreadTiling {
    pub fn new(kernel: &FusedKernel, share: BlockShare, gpu: GpuSpec) -> Self {
        let lanes = kernel.lanes;
        // Of all `rows`, a block takes `block_rows` by `columns`. A vector must not cross the end of a whole row.
        let (rows, row_len, [block_rows, columns], threads, widest) = match share {
            BlockShare::Free { max_threads } => return Self::free(kernel, max_threads, gpu),
            BlockShare::Rows { block_rows, rows, threads } => {
                let row_len = lanes.elements() / rows;
                (
                    rows,
                    row_len,
                    [block_rows, row_len],
                    threads,
                    if lanes.len > 1 && lanes.inner > 1 { 1 } else { row_len },
                )
            }
            BlockShare::GemmTile { tile: [rows, units], gates, width, threads } => {
                (rows, width, [rows, gates * units], threads, units)
            }
            BlockShare::PersistentGemm => unreachable!("its template decides that"),
        };
        let vector = Vectorizer::choose_width(kernel, row_len, widest.min(block_rows * columns / threads));
        let groups = if lanes.len == 1 { threads } else { block_rows };
        let iterations = (block_rows * columns / vector).div_ceil(threads);
        Self {
            share,
            groups,
            lane_threads: threads / groups,
            iterations,
            vector,
            blocks: rows.div_ceil(block_rows),
            max_kept: MAX_KEPT_ELEMENTS,
            transposition: None,
        }
    }

    /// A kernel that is bound by latency spreads over as many threads as it can. A larger one takes vectors.
    fn free(kernel: &FusedKernel, max_threads: usize, gpu: GpuSpec) -> Self {
        let share = BlockShare::Free { max_threads };
        let lanes = kernel.lanes;
        let len = lanes.len;
        let is_row = vector_counter(lanes) == STEP;
        let is_large = lanes.elements() > gpu.latency_bound_elements();
        let max_vector = match is_large {
            true => 8,
            false if is_row && len >= 4 * WARP => 4,
            false => 1,
        };
        // The threads of a large GEMV would spend their time on adding up each other's sums, so each takes more.
        let fills_schedulers =
            lanes.points() * len.div_ceil(MAX_KEPT_ELEMENTS).next_power_of_two() > 512 * gpu.multiprocessors;
        let max_kept = if fills_schedulers && is_gemv(kernel) { 2 * MAX_KEPT_ELEMENTS } else { MAX_KEPT_ELEMENTS };
        // A row that is too long to unroll may end with less than a vector, as an odd vocabulary does in its padded matrix.
        let in_vectors = len - len % max_vector;
        let extent = match is_row {
            true if in_vectors > MAX_THREADS * max_kept => in_vectors,
            true => len,
            false => lanes.points(),
        };
        let vector = Vectorizer::choose_width(kernel, extent, max_vector);
        let all_groups = if is_row { lanes.points() } else { lanes.points() / vector };

        let tiled = [vector, 1].into_iter().find_map(|vector| Some((vector, Transposition::of(kernel, vector)?)));
        if let Some((vector, tiles)) = tiled.filter(|_| len == 1 && is_large) {
            let transposition = Some(tiles);
            let [groups, iterations] = [Transposition::THREADS, Transposition::ITERATIONS];
            return Self {
                share,
                groups,
                lane_threads: 1,
                iterations,
                vector,
                blocks: tiles.blocks(),
                transposition,
                max_kept,
            };
        }
        if len == 1 {
            let iterations = match vector {
                _ if lanes.elements() <= 4 * gpu.latency_bound_elements() => 1,
                1 => 4,
                _ => 2,
            };
            let blocks = all_groups.div_ceil(MAP_THREADS * iterations);
            return Self {
                share,
                groups: MAP_THREADS,
                lane_threads: 1,
                iterations,
                vector,
                blocks,
                transposition: None,
                max_kept,
            };
        }
        let without_vectors = len.div_ceil(if is_large { 4 } else { 2 }).next_power_of_two();
        let (min_groups, lane_threads) = if is_row {
            // Vectors give a thread enough loads in flight, so it takes more elements, and shares its row with fewer.
            let vectors = (len / vector).next_power_of_two();
            let wanted = match vector {
                // Blocks of the largest size with few loads each would leave memory idle while they add up.
                1 if is_large && without_vectors >= MAX_THREADS / 2 => without_vectors / 2,
                1 => without_vectors,
                _ if is_large => len.div_ceil(max_kept).next_power_of_two(),
                _ => vectors,
            };
            // Smaller blocks leave a thread the registers for sums of columns. And if a row is read several times, they let
            // one block compute while another waits for its first pass.
            let is_read_again = all_groups >= 2 * gpu.blocks_to_fill() && kernel.reductions() > 1;
            let is_read_again = is_read_again && len > MAX_THREADS * MAX_KEPT_ELEMENTS;
            let most = if is_read_again || kernel.column_sums.is_some() { MAX_THREADS / 2 } else { MAX_THREADS };
            (1, wanted.clamp(vectors.min(WARP), max_threads.min(most)))
        } else if len <= MAX_UNROLLED_LEN && all_groups >= MAP_THREADS * gpu.blocks_to_fill() {
            // Short lanes that fill the GPU, such as the windows of a pool, need no exchange between threads.
            (MAP_THREADS, 1)
        } else if vector == 1 {
            // A few blocks with many loads each would wait for their paths to the L2 cache. Eight columns still fill a sector.
            // Half of the GPU stays free, since such a kernel often runs beside the critical path.
            let is_heavy = max_threads == MAX_THREADS
                && kernel.accesses().count() * len >= HEAVY_COLUMN_LOADS
                && all_groups <= 4 * gpu.blocks_to_fill();
            let columns = all_groups.next_power_of_two().min(if is_heavy { 8 } else { WARP });
            let fills_gpu = all_groups >= 256 * gpu.blocks_to_fill();
            (columns, without_vectors.min(if fills_gpu { 8 } else { max_threads.min(512) / columns }))
        } else if len <= ColumnSums::CHUNKS[0] && lanes.points() >= 512 * gpu.blocks_to_fill() {
            // Many short columns. More threads for each would spend their time on adding up each other's few rows.
            (WARP, without_vectors.min(4))
        } else {
            // A block takes fewer columns, and more rows at once, if that is what fills the GPU.
            let columns =
                [64, 32].into_iter().find(|columns| lanes.points() >= columns * gpu.blocks_to_fill()).unwrap_or(16);
            (columns / vector, without_vectors.min(1024 / columns))
        };
        let summed_rows = kernel.column_sums.as_ref().map(|sums| sums.rows);
        let groups = match summed_rows {
            Some(rows) => (MAP_THREADS / lane_threads).clamp(1, rows),
            None => min_groups.max(MIN_THREADS / lane_threads),
        };
        let iterations = (if is_row { len / vector } else { len }).div_ceil(lane_threads);
        Self {
            share,
            groups,
            lane_threads,
            iterations,
            vector,
            blocks: all_groups.div_ceil(summed_rows.unwrap_or(groups)),
            transposition: None,
            max_kept,
        }
    }

    /// Whether a thread's loop is unrolled, so that values can stay in registers from one pass to the next.
    pub fn is_unrolled(self, lanes: Lanes) -> bool {
        let has_column = lanes.inner > 1 && self.lane_threads == 1 && self.iterations <= MAX_UNROLLED_LEN;
        has_column || self.iterations * self.vector <= self.max_kept
    }

    pub fn threads(self) -> usize {
        self.groups * self.lane_threads
    }
}

/// Whether a kernel gives only one result for each row, from a matrix and from a vector that all rows share.
fn is_gemv(kernel: &FusedKernel) -> bool {
    let is_shared_vector =
        |expr: &Expr| matches!(expr, Expr::Load { index, .. } if index.depends_on(STEP) && !index.depends_on(POINT));
    kernel.lanes.inner == 1
        && kernel.values.iter().any(|value| is_shared_vector(&value.expr))
        && kernel.effects.iter().all(|effect| effect.level() != LoopLevel::Element)
}
