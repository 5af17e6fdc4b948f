//! Which instructions an attention kernel multiplies with, and how it cuts up its work.

use crate::base::DType;
use crate::compile::{AttentionKernel, AttentionPass, GpuSpec};

/// What computes the matmuls of tiles. Each has a `.cuh` file of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instructions {
    Fma,
    Mma,
    Wgmma,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct AttentionTiling {
    pub instructions: Instructions,
    /// Each warp of a block owns 16 rows.
    pub warps: usize,
    /// The rows of the other side that a block takes at a time.
    pub step: usize,
    /// Whether the next step's rows are fetched during this one, into room of their own.
    pub prefetch: bool,
    /// Whether a warp keeps its own rows in registers.
    pub held: bool,
    /// The blocks that must fit on a multiprocessor, which limits their registers.
    pub resident_blocks: usize,
    /// How many of the last heads take turns, block by block. A causal mask or spans make some blocks short, and these fill the
    /// GPU while the long ones finish. Too many heads at once would not fit the L2 cache.
    pub interleaved_heads: usize,
}

impl AttentionTiling {
    pub fn choose(kernel: &AttentionKernel, gpu: GpuSpec) -> Self {
        let instructions = match kernel.dtype {
            DType::BF16 | DType::F16 if gpu.has_wgmma() => Instructions::Wgmma,
            DType::BF16 | DType::F16 if gpu.has_mma() => Instructions::Mma,
            DType::F32 if kernel.tf32 && gpu.has_mma() => Instructions::Mma,
            DType::BF16 | DType::F16 | DType::F32 | DType::F64 => Instructions::Fma,
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("attention takes floats"),
        };
        let mut tiling = Self {
            instructions,
            warps: 4,
            step: 32,
            prefetch: true,
            held: false,
            resident_blocks: 1,
            interleaved_heads: 1,
        };
        let row_bytes = tiling.widths(kernel).iter().sum::<usize>() * tiling.stored(kernel).size();
        let has_wide_rows = row_bytes > 512;
        let is_long = streamed_length(kernel) > 32;
        // Shared memory decides how many warps fit, so wide rows call for short steps, no prefetch or larger blocks.
        match instructions {
            Instructions::Wgmma => {
                if is_long && (row_bytes <= 256 || kernel.pass != AttentionPass::Forward) {
                    tiling.step = 64;
                }
                tiling.resident_blocks = tiling.resident_by_registers(kernel);
            }
            Instructions::Mma if is_long && row_bytes <= 128 => tiling.step = 64,
            Instructions::Mma if has_wide_rows => tiling.warps = 8,
            Instructions::Mma => tiling.held = true,
            Instructions::Fma if kernel.dtype == DType::F64 => tiling.step = 16,
            Instructions::Fma => tiling.prefetch = !has_wide_rows,
        }
        if instructions != Instructions::Wgmma && tiling.blocks(kernel) < gpu.blocks_to_fill() {
            tiling.warps = 2;
        }
        while tiling.shared_bytes(kernel) > gpu.shared_bytes {
            tiling.shrink();
        }
        if kernel.causal || kernel.spans.is_some() {
            let wanted = (16 * gpu.blocks_to_fill() / tiling.blocks_per_head(kernel)).clamp(1, 48);
            tiling.interleaved_heads = wanted.min(owned_heads(kernel));
        }
        tiling
    }

    /// The blocks that fit if each thread has registers for its strips, and few to spare. Asking for more would make
    /// the compiler spill, and wait for each `wgmma` in turn.
    fn resident_by_registers(&self, kernel: &AttentionKernel) -> usize {
        let [key, value] = self.widths(kernel);
        let columns = match kernel.pass {
            AttentionPass::Forward => value + self.step,
            AttentionPass::Queries => key + 2 * self.step,
            AttentionPass::Mask { .. } => 3 * self.step,
            AttentionPass::Keys | AttentionPass::Both => key + value + 2 * self.step,
        };
        let spare = 32 * (1 + usize::from(kernel.mask.is_some()) + usize::from(kernel.dropout));
        (GpuSpec::REGISTERS / (32 * self.warps * (columns / 2 + spare))).clamp(1, 5)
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
            assert!(self.instructions == Instructions::Fma && self.step == 16, "the smallest tiles fit every device");
            self.step = 8;
        }
    }

    /// The type of a tile's elements.
    pub fn stored(&self, kernel: &AttentionKernel) -> DType {
        if self.instructions == Instructions::Fma { kernel.dtype.wide() } else { kernel.dtype }
    }

    /// What the rows of a tile are padded to a multiple of.
    pub fn row_multiple(&self, kernel: &AttentionKernel) -> usize {
        if self.stored(kernel).size() == 2 { 16 } else { 8 }
    }

    /// The padded sizes of a key and of a value.
    pub fn widths(&self, kernel: &AttentionKernel) -> [usize; 2] {
        [kernel.key_size, kernel.value_size].map(|size| size.next_multiple_of(self.row_multiple(kernel)))
    }

    pub fn blocks(&self, kernel: &AttentionKernel) -> usize {
        let blocks = owned_heads(kernel) * self.blocks_per_head(kernel);
        if let AttentionPass::Mask { items } = kernel.pass {
            blocks / items * kernel.keys.div_ceil(self.step)
        } else {
            blocks
        }
    }

    fn blocks_per_head(&self, kernel: &AttentionKernel) -> usize {
        let [queries, keys] = [kernel.queries, kernel.keys].map(|length| length.div_ceil(16 * self.warps));
        match kernel.pass {
            AttentionPass::Forward | AttentionPass::Queries | AttentionPass::Mask { .. } => queries,
            AttentionPass::Keys => keys,
            AttentionPass::Both => keys + kernel.heads / kernel.kv_heads * queries,
        }
    }

    /// Matches `Tile`, `TileStream` and `Queries`; the kernel asserts that it is enough.
    pub fn shared_bytes(&self, kernel: &AttentionKernel) -> usize {
        let [key, value] = self.widths(kernel).map(|width| {
            let bytes = width * self.stored(kernel).size();
            if self.instructions == Instructions::Wgmma { bytes.next_power_of_two() } else { bytes + 16 }
        });
        let rows = 16 * self.warps;
        let stream = (1 + usize::from(self.prefetch)) * self.step * (key + value);
        match kernel.pass {
            AttentionPass::Forward => (rows * key + stream).max(rows * value),
            AttentionPass::Queries | AttentionPass::Mask { .. } => rows * (key + value) + stream,
            AttentionPass::Keys | AttentionPass::Both => {
                rows * (key + value) + stream + 2 * 3 * self.step * kernel.dtype.wide().size()
            }
        }
    }
}

/// The heads that the blocks share out, over the whole batch.
fn owned_heads(kernel: &AttentionKernel) -> usize {
    let has_keys = matches!(kernel.pass, AttentionPass::Keys | AttentionPass::Both);
    kernel.batch * if has_keys { kernel.kv_heads } else { kernel.heads }
}

/// The most rows that a block loops over.
fn streamed_length(kernel: &AttentionKernel) -> usize {
    match kernel.pass {
        AttentionPass::Forward | AttentionPass::Queries | AttentionPass::Mask { .. } => kernel.keys,
        AttentionPass::Keys => kernel.queries,
        AttentionPass::Both => kernel.keys.max(kernel.queries),
    }
}
