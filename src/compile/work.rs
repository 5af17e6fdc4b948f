//! What a launch does. It holds no addresses, so it also identifies the code that does it.

use std::sync::Arc;

use super::{Kernel, Tiles};
use crate::base::shape::{self, Lanes};
use crate::base::{DType, Value};
use crate::graph::{Collective, Conv, ConvPart, Custom, MAX_CHECKS};

/// An argument that is listed here, and that a launch has no use for, is the number 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Work {
    /// Copies the frame's scalars to the device. Arguments: from, to.
    Upload,
    /// Independent kernels, whose arguments follow one another. Several are always maps. Only a
    /// launch that `commits` writes variables, and it does nothing while the latch is set. If it `reports`, it also
    /// does the work of a [`Report`](Self::Report), whose argument comes last.
    Kernels { members: Vec<Arc<Kernel>>, commits: bool, reports: bool },
    /// Independent chains, whose arguments follow one another.
    Chains(Vec<Chain>),
    /// Arguments: left, right, result, scratch memory, bias, addend, and the second result.
    Matmul(Product),
    /// Arguments: q, k, v, mask; the generator's seed and draws, the least digit that is kept and the stream's
    /// first place; the statistics, the gradient of the values and the row products; and two results.
    Attention(Box<Attend>),
    /// Arguments: the two operands, result, scratch memory.
    Conv(Box<Convolution>),
    /// Adds up `parts` wide tensors of `count` elements. Arguments: those, result.
    SumParts { dtype: DType, parts: usize, count: usize },
    /// Arguments: operand, result.
    Cumsum { dtype: DType, lanes: Lanes },
    /// Arguments: keys, the result, and that of the pass before if there is one.
    Sort(SortPass),
    /// Arguments: values, indices, result; and if it is sorted, the order, the starts and the sums of the chunks.
    ScatterAdd(Scatter),
    /// What a sorted scatter needs first: where each row's indices start in their order, and the sum of each
    /// chunk of that order that belongs to one row. The arguments are the scatter's, without the result.
    ScatterChunks(Scatter),
    /// Arguments: its inputs, then its outputs.
    Custom(Custom),
    /// Writes rows of a table, unless the latch is set. Arguments: values, rows, the table.
    Put(Put),
    /// Arguments: the operand and the result of each part, which may have the same bytes.
    Collective(Exchange),
    /// Stores whether the latch is set, the step's number among those with collectives, and the negative of that. The
    /// ranks then take the maximum of each. Arguments: those three words, and the number.
    Declare,
    /// Sets the latch if the ranks' words show a [`Dissent`]. Arguments: the words, and the byte that the host sets before
    /// it aborts the collectives.
    Concur,
    /// Copies the latch to the frame's status, which is the argument.
    Report,
}

impl Work {
    /// Whether it multiplies matrices, or convolves.
    pub fn has_product(&self) -> bool {
        matches!(self, Self::Matmul(_) | Self::Conv(_))
            || matches!(self, Self::Chains(chains) if chains.iter().any(|chain| chain.product.is_some()))
    }

    pub fn exchange(&self) -> Option<&Exchange> {
        if let Self::Collective(exchange) = self { Some(exchange) } else { None }
    }

    /// Whether it writes variables.
    pub fn commits(&self) -> bool {
        matches!(self, Self::Kernels { commits: true, .. } | Self::Put(_))
    }

    /// Whether a GPU leaves it to a library, or to the user's code.
    pub fn is_library_call(&self) -> bool {
        matches!(self, Self::Matmul(_) | Self::Custom(_) | Self::Collective(_))
            || matches!(self, Self::Conv(conv) if conv.is_library_call())
    }
}

/// The most threads that a chain without a product gets in a launch of several, each of which pays for the widest.
pub(crate) const SIDE_BY_SIDE_THREADS: usize = 256;

/// A generated product and kernels, which each block runs in turn on its own share. Arguments: the two operands of the
/// product if there is one, then those of each stage.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Chain {
    /// The first stage takes its sums, as [`Kernel::product`].
    pub product: Option<Tiled>,
    pub stages: Vec<Arc<Kernel>>,
    /// If there are several stages, each has this many rows, and a block owns some of them whole.
    pub rows: Option<usize>,
}

impl Chain {
    pub fn first_arg(&self) -> usize {
        if self.product.is_some() { 2 } else { 0 }
    }

    pub fn args(&self) -> usize {
        self.first_arg() + self.stages.iter().map(|stage| stage.params.len()).sum::<usize>()
    }

    /// Each stage, with the place of its first argument.
    pub fn stages_with_args(&self) -> impl Iterator<Item = (&Kernel, usize)> {
        let next = |end: &mut usize, stage: &Kernel| std::mem::replace(end, *end + stage.params.len());
        self.stages.iter().scan(self.first_arg(), move |end, stage| Some((&**stage, next(end, stage))))
    }
}

/// A product that has a kernel of ours. Its bias and its addend are left to the stage that follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiled {
    pub product: Product,
    pub tiles: Tiles,
    /// For each operand, as in [`Kernel::settled`].
    pub settled: [bool; 2],
}

/// `batch` products of an `m` by `k` and a `k` by `n` matrix, into a row-major result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub left: Matrix,
    pub right: Matrix,
    /// Whether the address of each operand is a multiple of 16.
    pub aligned: [bool; 2],
    pub bias: bool,
    pub addend: bool,
    pub results: Results,
}

/// The [parts](crate::graph::EpiloguePart) that a product stores, in order. Only 16-bit products on a GPU have
/// any but the sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Results {
    Sum,
    Gelu,
    GeluAndSum,
    SumAndRowSums,
}

/// How an operand of a product lies in memory, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    pub column_major: bool,
    /// The distance between rows, or between columns if it is column-major.
    pub pitch: usize,
    pub batch_stride: usize,
}

/// One pass of an [`Attention`](crate::graph::Attention).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attend {
    pub pass: AttendPass,
    pub dtype: DType,
    pub tf32: bool,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub scale: Value,
    pub causal: bool,
    pub mask: Option<Mask>,
    pub dropout: bool,
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    /// That of the values, in a backward pass.
    pub gradient: Option<Rows>,
    /// Whether it has the statistics, which the forward pass writes and the others read.
    pub statistics: bool,
    /// A result that is `None` is not written.
    pub results: [Option<Rows>; 2],
}

/// Each backward pass owns its results, so neither needs an atomic. The price is that both compute the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttendPass {
    /// Gives the values.
    Forward,
    /// Gives the gradient of the queries.
    Queries,
    /// Gives the gradients of the keys and of the values.
    Keys,
}

/// How `[batch, positions, heads, size]` lies in memory. The last axis is contiguous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Rows {
    pub strides: [usize; 3],
    /// Whether the first element's address is a multiple of 16.
    pub aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mask {
    /// Whether it holds wide floats, and not booleans.
    pub additive: bool,
    /// Of `[batch, heads, queries, keys]`.
    pub strides: [usize; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Convolution {
    pub op: Conv,
    pub dtype: DType,
    pub tf32: bool,
    pub input: [usize; 4],
    pub weight: [usize; 4],
    pub output: [usize; 4],
    /// If more than 1, a weight's gradient is this many wide tensors, each for a share of the batch.
    pub parts: usize,
    /// Set if a GPU has a kernel of ours for it on tensor cores.
    pub bands: Option<Bands>,
}

/// What a block of such a kernel works on at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bands {
    /// Of the result, as [`Convolution::images`] gives it.
    pub rows: usize,
    /// Channels of the source, in a multiple of 8.
    pub chunk: usize,
}

impl Bands {
    /// Channels of the result.
    pub const FILTERS: usize = 32;

    /// Room for the rows of the source, and for the weights or the gradients that they meet. Each line may be padded.
    pub fn shared_bytes(self, conv: &Convolution) -> usize {
        let op = conv.op;
        let width = conv.images()[1][3];
        let [down, across] = [(0, self.rows), (1, width)]
            .map(|(axis, places)| (places - 1) * op.stride[axis] + (conv.weight[2 + axis] - 1) * op.dilation[axis] + 1);
        let line =
            if op.part == ConvPart::Weight { self.rows * width } else { self.chunk * conv.weight[2] * conv.weight[3] };
        (self.chunk * (down.saturating_mul(across).min(1 << 32) + 31) + Self::FILTERS * (line + 38)) * size_of::<f32>()
    }
}

impl Convolution {
    pub fn is_library_call(&self) -> bool {
        !self.is_thin() && self.bands.is_none()
    }

    /// The image that the taps move over, and the one that has a place for each move. The input's gradient swaps them.
    pub fn images(&self) -> [[usize; 4]; 2] {
        if self.op.part == ConvPart::Input { [self.output, self.input] } else { [self.input, self.output] }
    }

    /// The weights of one filter.
    pub fn depth(&self) -> usize {
        shape::count(&self.weight[1..])
    }

    /// Whether a filter has too few weights to feed tensor cores, as in a first layer or a depthwise one. A
    /// direct kernel then beats cuDNN, which would pad the channels and transpose both images.
    pub fn is_thin(&self) -> bool {
        let filters = self.weight[0] / self.op.groups;
        self.depth() <= 32 && (self.op.part != ConvPart::Input || filters <= 32)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter {
    pub dtype: DType,
    /// The values, along the indexed axis.
    pub lanes: Lanes,
    /// The size of that axis in the result.
    pub size: usize,
    /// Whether all lanes share one list of indices.
    pub shared: bool,
    /// If those are sorted first, the length of a chunk of their order.
    pub chunk: Option<usize>,
}

/// One collective on each of some tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Exchange {
    pub op: Collective,
    /// The type of each, and its elements without any axis of ranks.
    pub parts: Vec<(DType, usize)>,
}

impl Exchange {
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(|(dtype, count)| count * dtype.size()).sum()
    }
}

/// Why the ranks do not commit a launch. Of several, the first is the one that counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dissent {
    /// The host has aborted the collectives, so their results mean nothing.
    Abandoned,
    /// The ranks have replayed different steps.
    OutOfStep,
    /// The latch of some rank is set.
    Failed,
}

impl Dissent {
    pub const ALL: [Self; 3] = [Self::Abandoned, Self::OutOfStep, Self::Failed];

    /// Whether it takes the place of a failed check, which may only have seen what a broken collective left behind.
    pub fn overrules_checks(self) -> bool {
        self != Self::Failed
    }

    /// Its key in the latch. That is greater than any check's, so a rank's own failure is the one that it reports.
    pub fn key(self) -> u64 {
        (MAX_CHECKS as u64) << shape::POSITION_BITS | self as u64
    }
}

/// `count` rows on their way into a table of `size` rows. Their places differ, and one outside the table is passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Put {
    pub count: usize,
    pub row_bytes: usize,
    pub size: usize,
}

/// One pass of a merge sort of each lane. It turns sorted runs of `from` positions into runs of `to`,
/// and keeps only the first `kept` positions of each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortPass {
    pub dtype: DType,
    pub lanes: Lanes,
    pub descending: bool,
    pub from: usize,
    pub to: usize,
    pub kept: usize,
}

impl SortPass {
    /// The layout of the positions when they lie in runs of this length.
    pub fn runs_of(self, run: usize) -> Lanes {
        Lanes { len: self.lanes.len.div_ceil(run) * self.kept.min(run), ..self.lanes }
    }
}
