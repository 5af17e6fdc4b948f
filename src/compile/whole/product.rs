//! Matrix products and convolutions, and the scratch memory that their libraries get.

use super::{ABSENT, Call, Wholes, memory};
use crate::base::shape;
use crate::compile::layout::ALIGNMENT;
use crate::compile::strides::matrix;
use crate::compile::{Buffer, Convolution, Product, Results, Target, VECTOR_BYTES, Work};
use crate::graph::{Conv, ConvPart, Epilogue, EpiloguePart, NodeId, Op};

impl Wholes<'_> {
    pub(super) fn product(&self, id: NodeId) -> Call {
        let dag = &self.trace.dag;
        let (dtype, operands) = (dag[id].dtype, dag.operands(id));
        let (own, its) = (&dag[operands[0]].shape, &dag[operands[1]].shape);
        let (left, right, rank) = (matrix(dag, operands[0]), matrix(dag, operands[1]), own.len());
        let (bias, addend) = if let Op::Epilogue(op) = dag[id].op { (op.bias, op.addend) } else { (false, false) };
        let part = |wanted| {
            let is_wanted = |id: &NodeId| match dag[*id].op {
                Op::Epilogue(Epilogue { part, .. }) => part == wanted,
                _ => wanted == EpiloguePart::Sum,
            };
            self.parts(id).into_iter().find(is_wanted).map(|id| self.written(id))
        };
        let (results, first, second) = match [EpiloguePart::Sum, EpiloguePart::Gelu, EpiloguePart::RowSums].map(part) {
            [sum, None, Some(sums)] => (Results::SumAndRowSums, sum, Some(sums)),
            [Some(sum), Some(gelu), _] => (Results::GeluAndSum, Some(gelu), Some(sum)),
            [None, Some(gelu), _] => (Results::Gelu, Some(gelu), None),
            [sum, None, None] => (Results::Sum, sum, None),
        };
        let mut product = Product {
            dtype,
            tf32: self.uses_tf32(id, dtype),
            batch: shape::count(&own[..rank - 2]),
            m: own[rank - 2],
            n: its[rank - 1],
            k: own[rank - 1],
            left: left.layout,
            right: right.layout,
            aligned: [&left, &right].map(|own| (own.elements.start * dtype.size()).is_multiple_of(VECTOR_BYTES)),
            is_generated: false,
            bias,
            addend,
            results,
        };
        product.is_generated = matches!(self.target, Target::Sm(80..)) && is_small(&product);
        let room = for_blas(&product).next_multiple_of(ALIGNMENT);
        // A diagnosis may need only the row sums, which do not come without their product.
        let unused = || memory(Buffer::Scratch(id), room..room + product.m * product.n * dtype.size(), true);
        let args = vec![
            self.elements(left.node, &left.elements, false),
            self.elements(right.node, &right.elements, false),
            first.unwrap_or_else(unused),
            if self.target == Target::Cpu || product.is_generated {
                ABSENT
            } else {
                memory(Buffer::Scratch(id), 0..room, true)
            },
            if bias { self.read(operands[2]) } else { ABSENT },
            if addend { self.read(operands[operands.len() - 1]) } else { ABSENT },
            second.unwrap_or(ABSENT),
        ];
        (Work::Matmul(product), args)
    }

    pub(super) fn conv(&self, id: NodeId, op: Conv) -> Vec<Call> {
        /// The blocks that a direct kernel should have, to fill a GPU.
        const BLOCKS: usize = 1024;
        let dag = &self.trace.dag;
        let (dtype, count, operands) = (dag[id].dtype, dag[id].count(), dag.operands(id));
        let sizes = |id: NodeId| [0, 1, 2, 3].map(|axis| dag[id].shape[axis]);
        let [input, weight, output] = op.part.arrange(id, [operands[0], operands[1]]).map(sizes);
        let conv = Convolution { op, dtype, tf32: self.uses_tf32(id, dtype), input, weight, output, parts: 1 };
        let call = |conv, result, scratch| {
            (Work::Conv(Box::new(conv)), vec![self.read(operands[0]), self.read(operands[1]), result, scratch])
        };
        let parts = (BLOCKS / (weight[0] * weight[1])).min(input[0]);
        match self.target {
            Target::Sm(_) if !conv.is_thin() => {
                vec![call(conv, self.written(id), memory(Buffer::Scratch(id), 0..for_dnn(&conv), true))]
            }
            Target::Sm(_) if op.part == ConvPart::Weight && parts > 1 => {
                let shares = |written| memory(Buffer::Scratch(id), 0..parts * count * dtype.wide().size(), written);
                let sum = (Work::SumParts { dtype, parts, count }, vec![shares(false), self.written(id)]);
                vec![call(Convolution { parts, ..conv }, shares(true), ABSENT), sum]
            }
            _ => vec![call(conv, self.written(id), ABSENT)],
        }
    }
}

/// Whether a product is bound by latency. cuBLASLt's TF32 kernels take about 5 µs at the least, in which small tiles
/// that load straight from the cache get through this many terms, and one block through this depth.
fn is_small(product: &Product) -> bool {
    const TERMS: usize = 1 << 26;
    const DEPTH: usize = 1 << 12;
    let padded = [product.m, product.n, product.k].map(|size| size.next_multiple_of(16));
    product.tf32
        && product.batch == 1
        && product.k <= DEPTH
        && padded.into_iter().fold(1, usize::saturating_mul) <= TERMS
}

/// What cuBLASLt may use. A deep product with a small result needs room for the partial sums of a
/// split along `k`; any other needs next to nothing.
fn for_blas(product: &Product) -> usize {
    const LEAST: usize = 4 << 10;
    const MOST: usize = 4 << 20;
    let result = product.batch * product.m * product.n * product.dtype.wide().size();
    let splits = (product.k / 128).min(16).min(MOST / result);
    LEAST + if splits > 1 { splits * result } else { 0 }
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
