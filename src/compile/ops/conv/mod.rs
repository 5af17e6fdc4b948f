//! Convolutions, and the choice of a kernel for each. The `layout` pass has decided where their channels are.

mod depthwise;
mod im2col;
mod tile;

pub(crate) use self::depthwise::DepthwiseTiling;
pub(crate) use self::im2col::Im2colTiling;
pub(in crate::compile) use self::im2col::ImplicitGemm;
pub(crate) use self::tile::ConvTile;
use super::{OpKernel, OpNode, flags, precision_name};
use crate::base::{DType, shape};
use crate::compile::{Arg, ArgList, Buffer, GpuSpec, Launch, Machine, kernel_args};
use crate::graph::{Conv, ConvLayout, ConvPart, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ConvKernel {
    pub op: Conv,
    pub dtype: DType,
    pub tf32: bool,
    /// The sizes have PyTorch's order in every layout.
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    /// The split-K factor. If it is above 1, the result is this many tensors of the wide type, which [`SumSplits`] adds up.
    pub splits: usize,
    pub method: ConvMethod,
}

/// How a GPU runs a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvMethod {
    /// By cuDNN.
    Library,
    /// Without tensor cores, for small filters in NCHW.
    Direct,
    /// As an implicit GEMM on `mma.sync`, for small TF32 convolutions in NCHW.
    Mma(ConvTile),
    /// As an implicit GEMM in NHWC, which gathers its operands into shared memory.
    Im2col(Im2colTiling),
    Depthwise(DepthwiseTiling),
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

/// Adds up the `splits` wide tensors of `count` elements that a split convolution gives.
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
    let kernel = ConvKernel::new(*op, node.result(), [node.operand(0), node.operand(1)], node.machine);
    let args = ConvArgs {
        first: node.read(node.operands[0]),
        second: node.read(node.operands[1]),
        result: node.written(node.id),
        scratch: Arg::Absent,
    };
    if kernel.is_library_call() && node.machine != Machine::Cpu {
        return vec![node.launch(kernel, ConvArgs { scratch: node.scratch(0..kernel.cudnn_bytes(), true), ..args })];
    }
    let ConvKernel { dtype, splits, .. } = kernel;
    if splits == 1 {
        return vec![node.launch(kernel, args)];
    }
    let count = node.result().count();
    let partial_sums = |written| node.scratch(0..splits * count * dtype.wide().size(), written);
    let sum_args = SumSplitsArgs { partial_sums: partial_sums(false), result: node.written(node.id) };
    let mut split = node.launch(kernel, args.clone());
    split.args = ConvArgs { result: partial_sums(true), ..args }.into_list();
    let mut sum = node.side_launch(SumSplits { dtype, splits, count }, sum_args);
    sum.op_cost.flops = (splits * count) as u128;
    vec![split, sum]
}

impl ConvKernel {
    /// The kernel that `machine` runs a node with.
    pub(in crate::compile) fn new(op: Conv, result: &Node, operands: [&Node; 2], machine: Machine) -> Self {
        let [input, weight, output] = op.sizes(result, operands);
        let dtype = result.dtype;
        let tf32 = machine.uses_tf32(Some(op.precision), dtype);
        let kernel = Self { op, dtype, tf32, input, weight, output, splits: 1, method: ConvMethod::Library };
        let (method, splits) = match machine {
            Machine::Cpu => kernel.has_small_filters().then_some((ConvMethod::Direct, 1)),
            Machine::Gpu(gpu) => kernel.generated(gpu),
        }
        .unwrap_or((ConvMethod::Library, 1));
        Self { method, splits, ..kernel }
    }

    /// Our own kernel and its splits, unless it is left to cuDNN.
    fn generated(&self, gpu: GpuSpec) -> Option<(ConvMethod, usize)> {
        let [filters, channels, ..] = self.weight;
        // The weights' gradient is a sum over these parts of each image.
        let of_batch = |splits: usize, parts: usize| match self.op.part {
            ConvPart::Weight => splits.clamp(1, self.input[0] * parts),
            ConvPart::Input | ConvPart::Output => 1,
        };
        Some(match self.op.layout {
            ConvLayout::Depthwise => {
                let tiling = DepthwiseTiling::choose(self).expect("the `layout` pass has asked");
                (ConvMethod::Depthwise(tiling), tiling.splits(self, gpu))
            }
            ConvLayout::ChannelsLast => {
                Im2colTiling::choose(self, gpu).map(|(tiling, splits)| (ConvMethod::Im2col(tiling), splits))?
            }
            ConvLayout::ChannelsFirst
                if self.has_small_filters()
                    && (self.op.groups > 1 || !self.has_tensor_cores(gpu) || self.is_small(gpu)) =>
            {
                (ConvMethod::Direct, of_batch(8 * gpu.blocks_to_fill() / (filters * channels), 1))
            }
            ConvLayout::ChannelsFirst => {
                let tile = ConvTile::choose(self, gpu)?;
                let blocks = filters.div_ceil(ConvTile::FILTERS) * channels.div_ceil(tile.channels);
                (ConvMethod::Mma(tile), of_batch(gpu.multiprocessors / blocks, self.output[2].div_ceil(tile.rows)))
            }
        })
    }

    /// The shapes of the source image, which the filter slides over, and of the target image, which has a pixel for each
    /// position of the filter. These are the input and the output, swapped for the data gradient.
    pub fn images(&self) -> [[usize; 4]; 2] {
        if self.op.part == ConvPart::Input { [self.output, self.input] } else { [self.input, self.output] }
    }

    /// The weights of one filter, which is the `k` of the forward convolution as a GEMM.
    pub fn depth(&self) -> usize {
        shape::count(&self.weight[1..])
    }

    /// The multiply-adds of any of the three passes.
    pub fn terms(&self) -> usize {
        shape::count(&self.output).saturating_mul(self.depth())
    }

    /// Whether its type lets the GPU use tensor cores, which take the channels last.
    pub(in crate::compile) fn has_tensor_cores(&self, gpu: GpuSpec) -> bool {
        self.dtype.size() == 2 || (self.tf32 && gpu.has_mma())
    }

    /// Whether a direct kernel would end before a call of cuDNN that transposes both images.
    pub(in crate::compile) fn is_small(&self, gpu: GpuSpec) -> bool {
        self.terms() <= gpu.negligible_terms()
    }

    /// Whether a filter has too few weights to feed tensor cores, as in a first layer or a depthwise one.
    fn has_small_filters(&self) -> bool {
        let group_filters = self.weight[0] / self.op.groups;
        self.depth() <= 32 && (self.op.part != ConvPart::Input || group_filters <= 32)
    }

    /// Whether every position in its tensors fits an `i32`.
    fn has_32_bit_positions(&self) -> bool {
        [self.input, self.weight, self.output].iter().all(|sizes| shape::count(sizes) < 1 << 31)
    }

    /// The bytes of cuDNN's workspace: room for padded copies of all three tensors, and for the partial sums of a weight
    /// gradient. Some of its kernels copy even tensors that have their channels last.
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
        let precision = precision_name(self.dtype, self.tf32 && self.matmul_type().is_some());
        let is_generated = !matches!(self.method, ConvMethod::Library | ConvMethod::Direct);
        let flags = flags([(self.op.layout != ConvLayout::ChannelsFirst, "NHWC"), (is_generated, "generated")]);
        format!("{part}{precision} {:?} by {:?}{flags}", self.input, self.weight)
    }

    fn why_unfused(&self) -> &'static str {
        WHY_UNFUSED
    }

    fn is_library_call(&self) -> bool {
        self.method == ConvMethod::Library
    }

    fn matmul_type(&self) -> Option<(DType, bool)> {
        (!matches!(self.method, ConvMethod::Direct | ConvMethod::Depthwise(_))).then_some((self.dtype, self.tf32))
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
