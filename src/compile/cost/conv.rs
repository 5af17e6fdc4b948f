//! How long a convolution in NHWC takes in each tiling of our implicit GEMM.
//!
//! The constants for 16 bits are fitted to 700 timings of 22 shapes on an H100. Those for TF32, and the weight gradient's
//! time for addressing, are estimates.

use super::device::H100;
use super::time::{LAUNCH_NS, STAGE_NS};
use crate::base::shape;
use crate::compile::ops::ImplicitGemm;
use crate::compile::{ConvKernel, GpuSpec, Im2colTiling};
use crate::graph::{ConvPart, Cost};

impl GpuSpec {
    /// In TF32, cuDNN uses `wgmma` where we cannot. That pays if its large tiles are full, and if it needs no split-K and no phases.
    pub(in crate::compile) fn prefers_cudnn(self, conv: &ConvKernel) -> bool {
        let [[_, source, ..], [_, target, ..]] = conv.images();
        let ImplicitGemm { batch, rows, .. } = ImplicitGemm::of(conv);
        let is_full = source >= 64 && target >= 128 && rows * target >= 128 * 64 * self.multiprocessors;
        conv.tf32 && conv.op.part != ConvPart::Weight && batch == 1 && is_full
    }

    /// With the launch that adds up its `splits`.
    pub(in crate::compile) fn im2col_conv_ns(self, conv: &ConvKernel, tiling: Im2colTiling, splits: usize) -> usize {
        let gemm = ImplicitGemm::of(conv);
        let [rows, columns] = [tiling.rows(), tiling.columns];
        let shares = tiling.cluster * splits;
        let steps = gemm.steps.div_ceil(shares);
        // A step is bound by the tensor cores, or by its loads from the L2 cache.
        let arithmetic = if conv.tf32 { 55 * H100.rates.tf32 / self.rates.tf32 } else { 23 };
        // The weight gradient has to find the pixels of each step anew.
        let addressing = if conv.op.part == ConvPart::Weight { 30 } else { 0 };
        let step = (rows * columns * arithmetic / 1000).max((rows + columns) * 176 / 100) + addressing;
        let start = if tiling.cluster > 1 { 1600 } else { 1000 };
        let end = rows * columns * if shares > 1 { 145 } else { 60 } / 1000;
        let alone = start + end + steps * (step * 115 / 100 + 18 * (rows + columns) / rows);
        let together = |blocks: usize| match blocks {
            0 => 0,
            _ => alone.max(blocks * (steps * step + end * 85 / 100) + start * 85 / 100),
        };

        // Large clusters leave some multiprocessors of each group idle.
        let multiprocessors = if tiling.cluster > 2 { self.multiprocessors * 10 / 11 } else { self.multiprocessors };
        let blocks = (tiling.tiles(conv) * shares).div_ceil(multiprocessors.max(1));
        let resident = tiling.resident_blocks(conv.dtype, splits, self);
        let busy = self.at_clock(blocks / resident * together(resident) + together(blocks % resident));
        let elements: usize = [conv.input, conv.weight, conv.output].iter().map(|sizes| shape::count(sizes)).sum();
        let tensors = Cost { bytes: (elements * conv.dtype.size()) as u128, flops: 0 };
        let partial_sums = Cost { bytes: (splits * gemm.batch * gemm.rows * gemm.columns * 4) as u128, flops: 0 };
        let sum = self.at_clock(LAUNCH_NS + 2 * STAGE_NS) + self.roofline_ns(partial_sums, None);
        self.at_clock(LAUNCH_NS) + busy.max(self.roofline_ns(tensors, None)) + if splits > 1 { sum } else { 0 }
    }
}
