//! How the threads of `depthwise.cuh` share a depthwise convolution.

use super::ConvKernel;
use crate::base::DType;
use crate::compile::GpuSpec;
use crate::graph::ConvPart;

/// The largest side of a filter, stride, and width that a dilation spreads the filter over. Loops over them are unrolled.
const MAX_SIDE: usize = 32;
const MAX_STRIDE: usize = 4;
const MAX_SPAN: usize = 128;
/// The sums of a row of the filter that a thread can keep in registers, over all its channels.
const MAX_ROW_SUMS: usize = 32;
const LONGEST_STRIP: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DepthwiseTiling {
    /// The neighbouring channels of a thread.
    pub vector: usize,
    /// The threads that take neighbouring vectors.
    pub lanes: usize,
    /// The neighbouring pixels of a thread.
    pub strip: usize,
    pub threads: usize,
    /// Whether a thread starts the loads of all rows of the filter at once.
    pub is_streaming: bool,
}

impl DepthwiseTiling {
    /// It is `None` if the kernel cannot do this convolution, and then for all three passes.
    pub(in crate::compile) fn choose(conv: &ConvKernel) -> Option<Self> {
        let op = conv.op;
        let [channels, _, height, width] = conv.weight;
        let fits = [conv.input[1], op.groups] == [channels; 2]
            && conv.dtype != DType::F64
            && conv.has_32_bit_positions()
            && height.max(width) <= MAX_SIDE
            && op.stride[1] <= MAX_STRIDE
            && (width - 1) * op.dilation[1] <= MAX_SPAN;
        fits.then_some(())?;
        let vector =
            [4, 2, 1].into_iter().find(|&size| channels.is_multiple_of(size) && size * width <= MAX_ROW_SUMS)?;
        let evenly = |total: usize, max: usize| total.div_ceil(total.div_ceil(max));
        let [_, [.., pixels]] = conv.images();
        // A small filter on a large image is bound by memory, and gains more from many threads than from reusing its loads.
        let is_streaming = conv.depth() <= 9 && pixels > LONGEST_STRIP;
        let strip = match op.part {
            ConvPart::Input if op.stride[1] > 1 => evenly(pixels, 8).next_multiple_of(op.stride[1]),
            // A stride or a dilation makes a strip read more pixels.
            _ if is_streaming || op.stride[1] * op.dilation[1] > 1 => evenly(pixels, 4),
            ConvPart::Input | ConvPart::Output if width <= 8 => evenly(pixels, LONGEST_STRIP),
            _ => evenly(pixels, 8),
        };
        if op.part != ConvPart::Weight {
            return Some(Self { vector, lanes: evenly(channels / vector, 32), strip, threads: 128, is_streaming });
        }
        let lanes = evenly(channels / vector, 16);
        Some(Self { vector, lanes, strip, threads: (256 / (lanes * height)).max(1) * lanes * height, is_streaming })
    }

    /// The groups of `lanes` vectors, and the strips of all images.
    fn groups_and_strips(self, conv: &ConvKernel) -> [usize; 2] {
        let [_, [batch, channels, height, width]] = conv.images();
        [(channels / self.vector).div_ceil(self.lanes), batch * height * width.div_ceil(self.strip)]
    }

    /// The split-K factor that fills the GPU once, as long as each thread has a few strips.
    pub(super) fn splits(self, conv: &ConvKernel, gpu: GpuSpec) -> usize {
        if conv.op.part != ConvPart::Weight {
            return 1;
        }
        let [groups, strips] = self.groups_and_strips(conv);
        let workers = self.threads / (self.lanes * conv.weight[2]);
        let resident = if self.is_streaming { 4 } else { 2 };
        (resident * gpu.multiprocessors / groups).min(strips / (2 * workers)).max(1)
    }

    pub fn blocks(self, conv: &ConvKernel) -> usize {
        let [groups, strips] = self.groups_and_strips(conv);
        match conv.op.part {
            ConvPart::Weight => groups * conv.splits,
            ConvPart::Input | ConvPart::Output => (groups * strips * self.lanes).div_ceil(self.threads),
        }
    }
}
