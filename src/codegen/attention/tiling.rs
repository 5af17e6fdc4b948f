//! Which instructions an attention kernel multiplies with, and how it cuts up its work.

use crate::base::DType;
use crate::compile::{Attend, AttendPass};

/// The registers of a multiprocessor.
const REGISTERS: usize = 1 << 16;
/// Fewer blocks than this leave multiprocessors idle on a large device.
const FEW_BLOCKS: usize = 128;

/// What computes the products of tiles. Each has a `.cuh` file of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Engine {
    Fma,
    Mma,
    Wgmma,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub engine: Engine,
    /// Each warp of a block owns 16 rows.
    pub warps: usize,
    /// The rows of the other side that a block takes at a time.
    pub step: usize,
    /// The steps that shared memory has room for.
    pub stages: usize,
    /// Whether a warp keeps its own rows in registers.
    pub held: bool,
    /// The blocks that must fit on a multiprocessor, which limits their registers.
    pub resident: usize,
}

impl Tiling {
    pub fn choose(attend: &Attend, capability: u32) -> Self {
        let engine = match attend.dtype {
            DType::BF16 | DType::F16 if capability == 90 => Engine::Wgmma,
            DType::BF16 | DType::F16 if capability >= 80 => Engine::Mma,
            DType::F32 if attend.tf32 && capability >= 80 => Engine::Mma,
            _ => Engine::Fma,
        };
        let mut tiling = Self { engine, warps: 4, step: 32, stages: 2, held: false, resident: 1 };
        let row_bytes = tiling.widths(attend).iter().sum::<usize>() * tiling.stored(attend).size();
        let wide = row_bytes > 512;
        let long = Side::streamed(attend).length > 32;
        match engine {
            Engine::Wgmma => {
                tiling.step = if long { 64 } else { 32 };
                tiling.resident = tiling.resident_by_registers(attend);
            }
            Engine::Mma if long && row_bytes <= 128 => tiling.step = 64,
            Engine::Mma => tiling.held = !wide,
            Engine::Fma if attend.dtype == DType::F64 => tiling.step = 16,
            Engine::Fma => {}
        }
        // With wide rows, room for another block hides more latency than a second stage does.
        if wide {
            tiling.stages = 1;
        }
        if engine != Engine::Wgmma && tiling.blocks(attend) < FEW_BLOCKS {
            tiling.warps = 2;
        }
        while tiling.shared_bytes(attend) > shared_limit(capability) {
            tiling.shrink();
        }
        tiling
    }

    /// The blocks that fit if each thread has registers for its strips, and few to spare. Asking for more would make
    /// the compiler spill, and wait for each `wgmma` in turn.
    fn resident_by_registers(&self, attend: &Attend) -> usize {
        let [key, value] = self.widths(attend);
        let columns = match attend.pass {
            AttendPass::Forward => value + self.step,
            AttendPass::Queries => key + 2 * self.step,
            AttendPass::Keys => key + value + 2 * self.step,
        };
        let spare = if attend.mask.is_some() || attend.dropout { 80 } else { 32 };
        (REGISTERS / (32 * self.warps * (columns / 2 + spare))).clamp(1, 5)
    }

    /// Gives up some shared memory, where that costs the least.
    fn shrink(&mut self) {
        if self.stages > 1 {
            self.stages -= 1;
        } else if self.step > 16 {
            self.step /= 2;
        } else if self.warps > 1 {
            self.warps /= 2;
        } else {
            assert!(self.engine == Engine::Fma && self.step == 16, "the smallest tiles fit every device");
            self.step = 8;
        }
    }

    /// The type of a tile's elements.
    pub fn stored(&self, attend: &Attend) -> DType {
        if self.engine == Engine::Fma { attend.dtype.wide() } else { attend.dtype }
    }

    /// What the rows of a tile are padded to a multiple of.
    pub fn grain(&self, attend: &Attend) -> usize {
        if self.stored(attend).size() == 2 { 16 } else { 8 }
    }

    /// The padded sizes of a key and of a value.
    pub fn widths(&self, attend: &Attend) -> [usize; 2] {
        [attend.key_size, attend.value_size].map(|size| size.next_multiple_of(self.grain(attend)))
    }

    pub fn blocks(&self, attend: &Attend) -> usize {
        Side::owned(attend).heads * self.blocks_per_head(attend)
    }

    fn blocks_per_head(&self, attend: &Attend) -> usize {
        Side::owned(attend).length.div_ceil(16 * self.warps)
    }

    /// How many cohorts come before the last, and the heads in each. They are small, so that their rows stay in the L2
    /// cache. The last is larger, so that its short blocks fill the device while its long ones finish.
    pub fn early_cohorts(&self, attend: &Attend) -> (usize, usize) {
        let last = if attend.causal { (2048 / self.blocks_per_head(attend)).clamp(1, 64) } else { 1 };
        let cohort = last.min(8);
        (Side::owned(attend).heads.saturating_sub(last) / cohort, cohort)
    }

    /// Matches `Tile`, `Ring` and `Queries`; the kernel asserts that it is enough.
    pub fn shared_bytes(&self, attend: &Attend) -> usize {
        let padding = if self.engine == Engine::Wgmma { 0 } else { 16 };
        let [key, value] = self.widths(attend).map(|width| width * self.stored(attend).size() + padding);
        let (rows, ring) = (16 * self.warps, self.stages * self.step * (key + value));
        match attend.pass {
            AttendPass::Forward => (rows * key + ring).max(rows * value),
            AttendPass::Queries => rows * (key + value) + ring,
            AttendPass::Keys => rows * (key + value) + ring + 2 * 3 * self.step * attend.dtype.wide().size(),
        }
    }
}

/// The queries or the keys.
struct Side {
    /// Over the whole batch.
    heads: usize,
    length: usize,
}

impl Side {
    fn of(attend: &Attend, keys: bool) -> Self {
        let (heads, length) = if keys { (attend.kv_heads, attend.keys) } else { (attend.heads, attend.queries) };
        Self { heads: attend.batch * heads, length }
    }

    fn owned(attend: &Attend) -> Self {
        Self::of(attend, attend.pass == AttendPass::Keys)
    }

    fn streamed(attend: &Attend) -> Self {
        Self::of(attend, attend.pass != AttendPass::Keys)
    }
}

/// The most shared memory that a block can have.
fn shared_limit(capability: u32) -> usize {
    1024 * match capability {
        70 => 96,
        80 | 87 => 163,
        90 | 100 => 227,
        ..80 => 64,
        _ => 99,
    }
}
