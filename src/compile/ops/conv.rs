//! Convolutions. On a GPU, one with small filters gets a direct kernel, a small one in TF32 gets our implicit GEMM, and
//! the others go to cuDNN.

use std::ops::RangeInclusive;

use super::{OpKernel, OpNode, flags, precision_name};
use crate::base::{DType, shape};
use crate::compile::{Arg, ArgList, Buffer, GpuSpec, Launch, kernel_args};
use crate::graph::{Conv, ConvPart, NodeId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvKernel {
    pub op: Conv,
    pub dtype: DType,
    pub tf32: bool,
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    /// The split-K factor of a weight gradient. If it is above 1, the result is this many tensors of the wide type, each
    /// the sum over a share of the batch.
    pub splits: usize,
    /// Set if it runs on our implicit GEMM.
    pub tile: Option<ConvTile>,
}

kernel_args! {
    /// The operands are in the order of [`ConvPart::arrange`].
    struct ConvArgs for ConvKernel {
        first: In,
        second: In,
        result: Out,
        /// cuDNN's workspace.
        scratch: OptionalOut,
    }
}

/// What a block of the implicit GEMM works on at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvTile {
    /// Rows of the target image, as [`ConvKernel::images`] gives it.
    pub rows: usize,
    /// Channels of the source image, in a multiple of 8.
    pub channels: usize,
}

/// Adds up the `splits` wide tensors of `count` elements that a split weight gradient gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SumSplits {
    pub dtype: DType,
    pub splits: usize,
    pub count: usize,
}

kernel_args! {
    struct SumSplitsArgs for SumSplits {
        partial_sums: In,
        result: Out,
    }
}

pub(super) fn lower(op: &Conv, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let dims = |id: NodeId| node.dag[id].dims().expect("the node was admitted");
    let [input, weight, output] = op.part.arrange(node.id, [node.operands[0], node.operands[1]]).map(dims);
    let dtype = node.result().dtype;
    let kernel = ConvKernel { op: *op, dtype, tf32: node.uses_tf32(), input, weight, output, splits: 1, tile: None };
    let args = ConvArgs {
        first: node.read(node.operands[0]),
        second: node.read(node.operands[1]),
        result: node.written(node.id),
        scratch: Arg::Absent,
    };
    let Some(gpu) = node.machine.gpu() else { return vec![node.launch(kernel, args)] };

    let kernel = ConvKernel { tile: ConvTile::choose(&kernel, gpu), ..kernel };
    if kernel.is_library_call() {
        return vec![node.launch(kernel, ConvArgs { scratch: node.scratch(0..kernel.cudnn_bytes(), true), ..args })];
    }
    let splits = kernel.splits_to_fill(gpu);
    if op.part != ConvPart::Weight || splits < 2 {
        return vec![node.launch(kernel, args)];
    }
    let count = node.result().count();
    let partial_sums = |written| node.scratch(0..splits * count * dtype.wide().size(), written);
    let sum_args = SumSplitsArgs { partial_sums: partial_sums(false), result: node.written(node.id) };
    let mut split = node.launch(ConvKernel { splits, ..kernel }, args.clone());
    split.args = ConvArgs { result: partial_sums(true), ..args }.into_list();
    let mut sum = node.side_launch(SumSplits { dtype, splits, count }, sum_args);
    sum.op_cost.flops = (splits * count) as u128;
    vec![split, sum]
}

impl ConvKernel {
    /// The shapes of the source image, which the filter slides over, and of the target image, which has a pixel for each
    /// position of the filter. These are the input and the output, swapped for the data gradient.
    pub fn images(&self) -> [[usize; 4]; 2] {
        if self.op.part == ConvPart::Input { [self.output, self.input] } else { [self.input, self.output] }
    }

    /// The weights of one filter, which is the `k` of the forward convolution as a GEMM.
    pub fn depth(&self) -> usize {
        shape::count(&self.weight[1..])
    }

    /// Whether a filter has too few weights to feed tensor cores, as in a first layer or a depthwise one. A
    /// direct kernel then beats cuDNN, which would pad the channels and transpose both images.
    pub fn is_direct(&self) -> bool {
        let group_filters = self.weight[0] / self.op.groups;
        self.depth() <= 32 && (self.op.part != ConvPart::Input || group_filters <= 32)
    }

    /// The split-K factor that gives a weight gradient enough blocks to fill the GPU.
    fn splits_to_fill(&self, gpu: GpuSpec) -> usize {
        let [filters, channels, ..] = self.weight;
        let splits = match self.tile {
            Some(tile) => {
                gpu.multiprocessors / (filters.div_ceil(ConvTile::FILTERS) * channels.div_ceil(tile.channels))
            }
            None => 8 * gpu.blocks_to_fill() / (filters * channels),
        };
        splits.min(self.input[0])
    }

    /// The bytes of cuDNN's workspace: room for all three tensors with their channels last and padded, and for the
    /// partial sums of a weight gradient.
    fn cudnn_bytes(&self) -> usize {
        const MIN_BYTES: usize = 1 << 20;
        const MAX_PARTIAL_SUM_BYTES: usize = 64 << 20;
        let padded = |[outer, channels, height, width]: [usize; 4], groups: usize, size: usize| {
            outer * groups * (channels / groups).next_multiple_of(8) * height * width * size
        };
        let [input, output] = [self.input, self.output].map(|image| padded(image, self.op.groups, self.dtype.size()));
        let weight = padded(self.weight, 1, self.dtype.wide().size());
        let partial_sums = if self.op.part == ConvPart::Weight { (256 * weight).min(MAX_PARTIAL_SUM_BYTES) } else { 0 };
        MIN_BYTES + input + output + 2 * weight + partial_sums
    }
}

impl ConvTile {
    /// Channels of the target image.
    pub const FILTERS: usize = 32;

    /// The tile for a convolution that is too small for cuDNN, which first transposes both images.
    fn choose(conv: &ConvKernel, gpu: GpuSpec) -> Option<Self> {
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
        if !gpu.has_mma() || !is_supported || !is_small || conv.is_direct() {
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

const WHY_UNFUSED: &str = "a convolution takes and gives whole buffers";

impl OpKernel for ConvKernel {
    fn kind(&self) -> &'static str {
        "conv"
    }

    fn details(&self) -> String {
        let part = match self.op.part {
            ConvPart::Input => "dx ",
            ConvPart::Weight => "dw ",
            ConvPart::Output => "",
        };
        let precision = precision_name(self.dtype, self.tf32 && !self.is_direct());
        format!(
            "{part}{precision} {:?} by {:?}{}",
            self.input,
            self.weight,
            flags([(self.tile.is_some(), "generated")])
        )
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }

    fn is_library_call(&self) -> bool {
        !self.is_direct() && self.tile.is_none()
    }

    fn matmul_type(&self) -> Option<(DType, bool)> {
        (!self.is_direct()).then_some((self.dtype, self.tf32))
    }
}

impl OpKernel for SumSplits {
    fn kind(&self) -> &'static str {
        "conv"
    }

    fn details(&self) -> String {
        format!("sum of {} x {}", self.splits, self.count)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }
}
