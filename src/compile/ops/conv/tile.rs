//! The tiles of the implicit GEMM for small TF32 convolutions in NCHW.

use std::ops::RangeInclusive;

use super::ConvKernel;
use crate::base::shape;
use crate::compile::GpuSpec;
use crate::graph::ConvPart;

/// What a block of the implicit GEMM works on at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvTile {
    /// Rows of the target image, as [`ConvKernel::images`] gives it.
    pub rows: usize,
    /// Channels of the source image, in a multiple of 8.
    pub channels: usize,
}

impl ConvTile {
    /// Channels of the target image.
    pub const FILTERS: usize = 32;

    /// The tile for a convolution that is too small for cuDNN, which first transposes both images.
    pub(super) fn choose(conv: &ConvKernel, gpu: GpuSpec) -> Option<Self> {
        const MAX_TERMS: usize = 1 << 30;
        /// The target's pixels in a tile. With fewer, loading the weights would take most of a block's time.
        const PIXELS: RangeInclusive<usize> = 96..=256;
        /// The weights of a filter that a block works on at once.
        const MAX_DEPTH: usize = 400;
        /// Two blocks then fit a multiprocessor of an A100 or an H100.
        const MAX_SHARED_BYTES: usize = 80 << 10;
        let op = conv.op;
        let [source, [batch, filters, height, width]] = conv.images();
        let channel_groups = source[1].div_ceil(8);
        let window = conv.weight[2] * conv.weight[3];
        let padded = [batch, filters.next_multiple_of(Self::FILTERS), height, width, 8 * channel_groups, window];
        let is_small = padded.into_iter().fold(1, usize::saturating_mul).max(shape::count(&source)) <= MAX_TERMS;
        let is_supported = conv.tf32 && op.groups == 1 && (op.part != ConvPart::Input || op.stride == [1; 2]);
        if !gpu.has_mma() || !is_supported || !is_small {
            return None;
        }
        // The size of equal pieces of `total`, of at most `max`.
        let evenly = |total: usize, max: usize| (max > 0).then(|| total.div_ceil(total.div_ceil(max)));
        let rows = evenly(height, PIXELS.end() / width).filter(|rows| PIXELS.contains(&(rows * width)))?;
        let groups = (1..=MAX_DEPTH / window / 8).rev().filter_map(|max| evenly(channel_groups, max));
        let mut tiles = groups.map(|groups| Self { rows, channels: 8 * groups });
        tiles.find(|tile| tile.shared_bytes(conv) <= MAX_SHARED_BYTES.min(gpu.shared_bytes))
    }

    /// Room for the source's pixels with their halo, and for the weights or the output gradients that they are
    /// multiplied with. Each line is padded against bank conflicts.
    pub fn shared_bytes(self, conv: &ConvKernel) -> usize {
        let op = conv.op;
        let [_, [.., width]] = conv.images();
        let span = |axis: usize, pixels: usize| {
            (pixels - 1) * op.stride[axis] + (conv.weight[2 + axis] - 1) * op.dilation[axis] + 1
        };
        let plane = span(0, self.rows).saturating_mul(span(1, width)).min(1 << 32);
        let line = if op.part == ConvPart::Weight {
            self.rows * width
        } else {
            self.channels * conv.weight[2] * conv.weight[3]
        };
        (self.channels * (plane + 31) + Self::FILTERS * (line + 38)) * size_of::<f32>()
    }
}
