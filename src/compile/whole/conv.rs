//! Convolutions: which kernel does one, and the scratch memory that it gets.

use super::{ABSENT, Call, Wholes, memory};
use crate::base::shape;
use crate::compile::{Bands, Buffer, Convolution, Target, Work};
use crate::graph::{Conv, ConvPart, NodeId};

impl Wholes<'_> {
    pub(super) fn conv(&self, id: NodeId, op: Conv) -> Vec<Call> {
        let dag = &self.trace.dag;
        let dtype = dag[id].dtype;
        let count = dag[id].count();
        let operands = dag.operands(id);
        let sizes = |id: NodeId| [0, 1, 2, 3].map(|axis| dag[id].shape[axis]);
        let [input, weight, output] = op.part.arrange(id, [operands[0], operands[1]]).map(sizes);
        let conv = Convolution {
            op,
            dtype,
            tf32: self.target.uses_tf32(&dag[id]),
            input,
            weight,
            output,
            parts: 1,
            bands: None,
        };
        let conv = Convolution { bands: bands(&conv).filter(|_| matches!(self.target, Target::Sm(80..))), ..conv };
        let call = |conv, result, scratch| {
            (Work::Conv(Box::new(conv)), vec![self.read(operands[0]), self.read(operands[1]), result, scratch])
        };
        // Enough blocks to fill a GPU.
        let parts = match conv.bands {
            Some(Bands { chunk, .. }) => 132 / (weight[0].div_ceil(Bands::FILTERS) * weight[1].div_ceil(chunk)),
            None => 1024 / (weight[0] * weight[1]),
        };
        match (self.target, parts.min(input[0])) {
            (Target::Sm(_), _) if conv.is_library_call() => {
                vec![call(conv, self.written(id), memory(Buffer::Scratch(id), 0..for_dnn(&conv), true))]
            }
            (Target::Sm(_), parts @ 2..) if op.part == ConvPart::Weight => {
                let shares = |written| memory(Buffer::Scratch(id), 0..parts * count * dtype.wide().size(), written);
                let sum = (Work::SumParts { dtype, parts, count }, vec![shares(false), self.written(id)]);
                vec![call(Convolution { parts, ..conv }, shares(true), ABSENT), sum]
            }
            _ => vec![call(conv, self.written(id), ABSENT)],
        }
    }
}

/// The bands of a convolution that is too small for cuDNN, which first transposes both images.
fn bands(conv: &Convolution) -> Option<Bands> {
    const MOST_TERMS: usize = 1 << 30;
    /// The places of a band. With fewer, loading the weights would take most of a block's time.
    const PLACES: std::ops::RangeInclusive<usize> = 96..=256;
    /// The weights of a filter that a block works on at once.
    const DEPTH: usize = 400;
    /// Two blocks then fit a multiprocessor of an A100, and one fits any later GPU's.
    const MOST_BYTES: usize = 80 << 10;
    let op = conv.op;
    let [source, result] = conv.images();
    let eights = source[1].div_ceil(8);
    let taps = conv.weight[2] * conv.weight[3];
    let padded = [result[0], result[1].next_multiple_of(Bands::FILTERS), result[2], result[3], 8 * eights, taps];
    let is_small = padded.into_iter().fold(1, usize::saturating_mul).max(shape::count(&source)) <= MOST_TERMS;
    if !conv.tf32 || conv.is_thin() || !is_small || op.groups > 1 || (op.part == ConvPart::Input && op.stride != [1; 2])
    {
        return None;
    }
    let even = |all: usize, most: usize| (most > 0).then(|| all.div_ceil(all.div_ceil(most)));
    let rows = even(result[2], PLACES.end() / result[3]).filter(|rows| PLACES.contains(&(rows * result[3])))?;
    let chunks = (1..=DEPTH / taps / 8).rev().filter_map(|most| even(eights, most));
    chunks.map(|eights| Bands { rows, chunk: 8 * eights }).find(|bands| bands.shared_bytes(conv) <= MOST_BYTES)
}

/// What cuDNN may use: room for all three tensors with their channels last and padded, and for the partial sums of
/// a weight's gradient.
fn for_dnn(conv: &Convolution) -> usize {
    const LEAST: usize = 1 << 20;
    const MOST_FOR_SUMS: usize = 64 << 20;
    let padded = |[outer, channels, height, width]: [usize; 4], groups: usize, size: usize| {
        outer * groups * (channels / groups).next_multiple_of(8) * height * width * size
    };
    let images = [conv.input, conv.output].map(|image| padded(image, conv.op.groups, conv.dtype.size()));
    let weight = padded(conv.weight, 1, conv.dtype.wide().size());
    let sums = if conv.op.part == ConvPart::Weight { (256 * weight).min(MOST_FOR_SUMS) } else { 0 };
    LEAST + images[0] + images[1] + 2 * weight + sums
}
