//! The tiles of the implicit GEMM in NHWC, and the choice among them by the cost model.

use super::ConvKernel;
use crate::base::DType;
use crate::compile::{GpuSpec, VECTOR_BYTES};
use crate::graph::ConvPart;

/// The most phases that a stride may divide a data gradient into.
const MAX_PHASES: usize = 64;
/// The warpgroups, the most columns and the stages of each tile that was the fastest for some convolution.
const SHAPES: [(usize, usize, usize); 7] =
    [(1, 64, 4), (1, 128, 4), (1, 256, 3), (2, 64, 3), (2, 128, 3), (2, 192, 4), (2, 256, 4)];
/// In TF32 the operands pass through registers, which leaves room for no more.
const MAX_TF32_COLUMNS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Im2colTiling {
    /// Each has 128 threads, and computes 64 rows.
    pub warpgroups: usize,
    pub columns: usize,
    /// The steps of the depth that shared memory holds.
    pub stages: usize,
    /// The blocks that split the depth of one tile, and add up their sums through shared memory.
    pub cluster: usize,
}

/// A convolution as `batch` matmuls: one for each group, and in a strided data gradient for each phase.
#[derive(Clone, Copy)]
pub(in crate::compile) struct ImplicitGemm {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    /// The steps of the depth, on average.
    pub steps: usize,
}

impl ImplicitGemm {
    pub fn of(conv: &ConvKernel) -> Self {
        let [samples, _, height, width] = conv.input;
        let [all_filters, channels, down, across] = conv.weight;
        let filters = all_filters / conv.op.groups;
        let pixels = samples * conv.output[2] * conv.output[3];
        let [y, x] = conv.op.stride;
        let [phases, rows, columns, depth] = match conv.op.part {
            ConvPart::Output => [1, pixels, filters, conv.depth()],
            ConvPart::Weight => [1, filters, conv.depth(), pixels],
            ConvPart::Input => {
                [y * x, samples * height.div_ceil(y) * width.div_ceil(x), channels, down * across * filters]
            }
        };
        let steps = (depth * conv.dtype.size()).div_ceil(phases * Im2colTiling::LINE_BYTES);
        Self { batch: phases * conv.op.groups, rows, columns, steps }
    }
}

/// Whether the kernel can do `conv`: by `wgmma` in 16 bits, or by `mma.sync` in TF32.
fn is_supported(conv: &ConvKernel, gpu: GpuSpec) -> bool {
    let op = conv.op;
    let is_whole = |channels: usize| (channels * conv.dtype.size()).is_multiple_of(VECTOR_BYTES);
    let has_simple_phases =
        op.stride[0] * op.stride[1] <= MAX_PHASES && (0..2).all(|axis| op.stride[axis].min(op.dilation[axis]) == 1);
    ((conv.dtype.size() == 2 && gpu.has_wgmma()) || (conv.tf32 && gpu.has_mma()))
        && is_whole(conv.weight[0] / op.groups)
        && is_whole(conv.weight[1])
        && conv.has_32_bit_positions()
        && (op.part != ConvPart::Input || has_simple_phases)
}

impl Im2colTiling {
    /// The bytes of a row's or a column's terms in one step.
    pub const LINE_BYTES: usize = 128;

    /// The fastest tiling and its splits, which stand in for a cluster, unless the convolution is left to cuDNN.
    pub(super) fn choose(conv: &ConvKernel, gpu: GpuSpec) -> Option<(Self, usize)> {
        if !is_supported(conv, gpu) || gpu.prefers_cudnn(conv) {
            return None;
        }
        let gemm = ImplicitGemm::of(conv);
        let shapes = SHAPES.into_iter().filter(|&(_, columns, _)| !conv.tf32 || columns <= MAX_TF32_COLUMNS);
        let candidates = shapes.flat_map(|(warpgroups, max_columns, stages)| {
            let columns = gemm.columns.div_ceil(gemm.columns.div_ceil(max_columns)).next_multiple_of(16);
            let tiling = Self { warpgroups, columns, stages, cluster: 1 };
            let resident = tiling.resident_blocks(conv.dtype, 2, gpu);
            let filling = [1, resident].map(|blocks| gpu.multiprocessors * blocks / tiling.tiles(conv));
            let clusters = [1, 2, 4, 8].map(|cluster| (Self { cluster, ..tiling }, 1));
            clusters.into_iter().chain(filling.map(|splits| (tiling, splits.min(gemm.steps / 2).max(1))))
        });
        let fitting = candidates.filter(|&(tiling, splits)| {
            tiling.shared_bytes(conv.dtype, splits) <= gpu.shared_bytes && (tiling.cluster == 1 || gpu.has_wgmma())
        });
        fitting.min_by_key(|&(tiling, splits)| gpu.im2col_conv_ns(conv, tiling, splits))
    }

    pub fn rows(self) -> usize {
        64 * self.warpgroups
    }

    pub fn threads(self) -> usize {
        128 * self.warpgroups
    }

    pub fn tiles(self, conv: &ConvKernel) -> usize {
        let gemm = ImplicitGemm::of(conv);
        gemm.batch * gemm.rows.div_ceil(self.rows()) * gemm.columns.div_ceil(self.columns)
    }

    /// Room for the stages, and afterwards for the sums.
    pub fn shared_bytes(self, dtype: DType, splits: usize) -> usize {
        let stage = (self.rows() + self.columns.next_multiple_of(Self::LINE_BYTES / dtype.size())) * Self::LINE_BYTES;
        let sum = if splits * self.cluster > 1 { dtype.wide() } else { dtype };
        (self.rows() * (self.columns + 8) * sum.size()).max(self.stages * stage)
    }

    /// The blocks that a multiprocessor's shared memory and registers hold at once. Each takes a KiB more than it asks for.
    pub fn resident_blocks(self, dtype: DType, splits: usize, gpu: GpuSpec) -> usize {
        let registers = self.columns / 2 + if dtype == DType::F32 { 64 } else { 56 };
        let by_memory = (gpu.shared_bytes + 1024) / (self.shared_bytes(dtype, splits) + 1024);
        by_memory.min(GpuSpec::REGISTERS / registers / self.threads()).max(1)
    }
}
