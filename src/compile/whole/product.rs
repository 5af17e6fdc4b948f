//! Matrix products: generated ones, and the scratch memory that cuBLASLt gets for the others.

use super::{ABSENT, Call, Wholes, memory};
use crate::base::shape;
use crate::compile::layout::ALIGNMENT;
use crate::compile::strides::{Strided, matrix};
use crate::compile::{Buffer, Chain, Launch, Matrix, Product, Results, Target, Tiled, VECTOR_BYTES, Work, tiles};
use crate::graph::{Dag, Epilogue, EpiloguePart, NodeId, Op};

/// The sizes of a product or of an epilogue, which stores only its sum, and the bytes that it takes its operands from.
pub(in crate::compile) fn describe(dag: &Dag, id: NodeId, target: Target) -> (Product, [Strided<Matrix>; 2]) {
    let dtype = dag[id].dtype;
    let operands = dag.operands(id);
    let own = &dag[operands[0]].shape;
    let its = &dag[operands[1]].shape;
    let left = matrix(dag, operands[0]);
    let right = matrix(dag, operands[1]);
    let rank = own.len();
    let (bias, addend) = if let Op::Epilogue(op) = dag[id].op { (op.bias, op.addend) } else { (false, false) };
    let product = Product {
        dtype,
        tf32: target.uses_tf32(&dag[id]),
        batch: shape::count(&own[..rank - 2]),
        m: own[rank - 2],
        n: its[rank - 1],
        k: own[rank - 1],
        left: left.layout,
        right: right.layout,
        aligned: [&left, &right].map(|own| (own.elements.start * dtype.size()).is_multiple_of(VECTOR_BYTES)),
        bias,
        addend,
        results: Results::Sum,
    };
    (product, [left, right])
}

impl Wholes<'_> {
    /// The product of `id`, if it gets a generated kernel.
    pub fn tiled(&self, id: NodeId) -> Option<Tiled> {
        let dag = &self.trace.dag;
        let is_plain = matches!(dag[id].op, Op::Matmul(_) | Op::Epilogue(Epilogue { part: EpiloguePart::Sum, .. }));
        let product = (is_plain && self.parts(id) == [id]).then(|| describe(dag, id, self.target).0)?;
        let tiles = tiles::choose(&product, self.target)?;
        let product = Product { bias: false, addend: false, ..product };
        Some(Tiled { product, tiles, settled: [false; 2] })
    }

    /// Puts the generated product of `id` in front of the kernel that takes its sums.
    pub fn after_product(&self, id: NodeId, mut launch: Launch<Buffer>) -> Launch<Buffer> {
        let Work::Kernels { members: stages, .. } = launch.work else { unreachable!("it is a kernel") };
        launch.work = Work::Chains(vec![Chain { product: self.tiled(id), stages, rows: None }]);
        let operands = describe(&self.trace.dag, id, self.target).1;
        launch.args.splice(..0, operands.map(|operand| self.elements(operand.node, &operand.elements, false)));
        launch
    }

    pub(super) fn product(&self, id: NodeId) -> Call {
        let dag = &self.trace.dag;
        let (product, [left, right]) = describe(dag, id, self.target);
        let operands = dag.operands(id);
        let Product { dtype, bias, addend, .. } = product;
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
        let product = Product { results, ..product };
        let room = for_blas(&product).next_multiple_of(ALIGNMENT);
        // A diagnosis may need only the row sums, which do not come without their product.
        let unused = || memory(Buffer::Scratch(id), room..room + product.m * product.n * dtype.size(), true);
        let args = vec![
            self.elements(left.node, &left.elements, false),
            self.elements(right.node, &right.elements, false),
            first.unwrap_or_else(unused),
            if self.target == Target::Cpu { ABSENT } else { memory(Buffer::Scratch(id), 0..room, true) },
            if bias { self.read(operands[2]) } else { ABSENT },
            if addend { self.read(operands[operands.len() - 1]) } else { ABSENT },
            second.unwrap_or(ABSENT),
        ];
        (Work::Matmul(product), args)
    }
}

/// What cuBLASLt may use. A deep product with a small result needs room for the partial sums of a
/// split along `k`; any other needs next to nothing.
fn for_blas(product: &Product) -> usize {
    const LEAST: usize = 4 << 10;
    const SMALL_RESULT: usize = 4 << 20;
    const MOST: usize = 32 << 20;
    let result = product.batch * product.m * product.n * product.dtype.wide().size();
    let splits = if result <= SMALL_RESULT { (product.k / 128).min(16).min(MOST / result) } else { 1 };
    LEAST + if splits > 1 { splits * result } else { 0 }
}
