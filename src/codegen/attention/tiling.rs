//! Which instructions an attention kernel multiplies with, and how it cuts up its work.

use crate::base::DType;
use crate::compile::{Attend, AttendPass};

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
    /// The heads whose blocks start together.
    pub cohort: usize,
}

impl Tiling {
    pub fn choose(attend: &Attend, capability: u32) -> Self {
        let engine = match attend.dtype {
            DType::BF16 | DType::F16 if capability == 90 => Engine::Wgmma,
            DType::BF16 | DType::F16 if capability >= 80 => Engine::Mma,
            DType::F32 if attend.tf32 && capability >= 80 => Engine::Mma,
            _ => Engine::Fma,
        };
        let cohort = owners(attend);
        let mut tiling = Self { engine, warps: 4, step: 64, stages: 2, held: false, resident: 1, cohort };
        let row_bytes = tiling.widths(attend).iter().sum::<usize>() * tiling.stored(attend).size();
        if engine == Engine::Fma || row_bytes > 256 {
            tiling.step = if attend.dtype == DType::F64 { 16 } else { 32 };
        }
        while tiling.shared_bytes(attend) > shared_limit(capability) {
            tiling.shrink();
        }
        tiling
    }

    /// Gives up some shared memory, where that costs the least.
    fn shrink(&mut self) {
        if self.step > 16 {
            self.step /= 2;
        } else if self.stages > 1 {
            self.stages -= 1;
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
        let rows = if attend.pass == AttendPass::Keys { attend.keys } else { attend.queries };
        owners(attend) * rows.div_ceil(16 * self.warps)
    }

    /// Matches `Tile`, `Ring` and `Queries`; the kernel asserts that it is enough.
    pub fn shared_bytes(&self, attend: &Attend) -> usize {
        let padding = if self.engine == Engine::Wgmma { 0 } else { 16 };
        let [key, value] = self.widths(attend).map(|width| width * self.stored(attend).size() + padding);
        let (own, queries) = match attend.pass {
            AttendPass::Forward => (key, 0),
            AttendPass::Queries => (key + value, 0),
            AttendPass::Keys => (key + value, 2 * 3 * self.step * attend.dtype.wide().size()),
        };
        16 * self.warps * own + self.stages * self.step * (key + value) + queries
    }
}

/// The heads, over the whole batch, whose rows the blocks own.
fn owners(attend: &Attend) -> usize {
    attend.batch * if attend.pass == AttendPass::Keys { attend.kv_heads } else { attend.heads }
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
