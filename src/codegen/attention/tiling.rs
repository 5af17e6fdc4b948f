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
    /// Whether the next step's rows are fetched during this one, into room of their own.
    pub prefetch: bool,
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
        let mut tiling = Self { engine, warps: 4, step: 32, prefetch: true, held: false, resident: 1 };
        let row_bytes = tiling.widths(attend).iter().sum::<usize>() * tiling.stored(attend).size();
        let wide = row_bytes > 512;
        let long = Side::streamed(attend).length > 32;
        // Shared memory decides how many warps fit, so wide rows call for short steps, no prefetch or larger blocks.
        match engine {
            Engine::Wgmma => {
                if long && (row_bytes <= 256 || attend.pass != AttendPass::Forward) {
                    tiling.step = 64;
                }
                tiling.resident = tiling.resident_by_registers(attend);
            }
            Engine::Mma if long && row_bytes <= 128 => tiling.step = 64,
            Engine::Mma if wide => tiling.warps = 8,
            Engine::Mma => tiling.held = true,
            Engine::Fma if attend.dtype == DType::F64 => tiling.step = 16,
            Engine::Fma => tiling.prefetch = !wide,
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
        let spare = 32 * (1 + usize::from(attend.mask.is_some()) + usize::from(attend.dropout));
        (REGISTERS / (32 * self.warps * (columns / 2 + spare))).clamp(1, 5)
    }

    /// Gives up some shared memory, where that costs the least.
    fn shrink(&mut self) {
        if self.warps > 4 {
            self.warps = 4;
        } else if self.prefetch {
            self.prefetch = false;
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

    /// How many of the last heads go side by side: enough for their short blocks to fill the device while the long
    /// ones finish, and few enough for the L2 cache.
    pub fn heads_together(&self, attend: &Attend) -> usize {
        let wanted = if attend.causal { (2048 / self.blocks_per_head(attend)).clamp(1, 48) } else { 1 };
        wanted.min(Side::owned(attend).heads)
    }

    /// Matches `Tile`, `Stream` and `Queries`; the kernel asserts that it is enough.
    pub fn shared_bytes(&self, attend: &Attend) -> usize {
        let [key, value] = self.widths(attend).map(|width| {
            let bytes = width * self.stored(attend).size();
            if self.engine == Engine::Wgmma { bytes.next_power_of_two() } else { bytes + 16 }
        });
        let rows = 16 * self.warps;
        let stream = (1 + usize::from(self.prefetch)) * self.step * (key + value);
        match attend.pass {
            AttendPass::Forward => (rows * key + stream).max(rows * value),
            AttendPass::Queries => rows * (key + value) + stream,
            AttendPass::Keys => rows * (key + value) + stream + 2 * 3 * self.step * attend.dtype.wide().size(),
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
