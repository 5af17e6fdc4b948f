//! The rule `split-k` of the `lower` pass: a deep matmul becomes a batch of shallow ones, and the sum of their results.
//!
//! The partial sums are `f32` at least. For 16-bit operands the batch is a TF32 matmul of their casts, which loses nothing,
//! and [`Gemm::of`] reads the operands beneath such casts.

use super::rewriter::Rewriter;
use crate::compile::Gemm;
use crate::graph::{Binary, Coarse, Matmul, Node, NodeId, Op, Precision, Reduce, Round, View};

/// The CPU's threads share a matmul by the rows and columns of its result, which takes more elements than this.
const MAX_CPU_RESULT: usize = 1 << 12;
/// Each of its splits has this depth or more.
const MIN_CPU_DEPTH: usize = 1 << 11;
const MAX_CPU_SPLITS: usize = 64;

/// It does not depend on the number of threads, so that they change no bit.
fn cpu_split_depth(gemm: &Gemm) -> Option<usize> {
    let splits = (gemm.k / MIN_CPU_DEPTH).min(MAX_CPU_SPLITS) & !1;
    (splits > 0 && gemm.m * gemm.n <= MAX_CPU_RESULT && gemm.dtype == gemm.dtype.wide()).then(|| gemm.k / splits)
}

pub(super) fn split_k(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (&Op::Coarse(Coarse::Matmul(op)), &[left, right], &[m, n]) = (&node.op, operands, &node.shape[..]) else {
        return None;
    };
    let gpu = rewriter.machine.gpu();
    let (gemm, [left, right]) = Gemm::with_operands(&rewriter.dag, &node.op, [left, right], rewriter.machine);
    let depth = gpu.map_or_else(|| cpu_split_depth(&gemm), |gpu| gpu.split_depth(&gemm))?;
    let splits = gemm.k / depth;
    let wide = node.dtype.wide();
    let op = if gemm.dtype == wide { op } else { Matmul { precision: Precision::Tf32 } };
    let slices = |rewriter: &mut Rewriter<'_>, start: usize, len: usize| {
        let slice = |axis| View::Slice { axis, start, step: 1 };
        [rewriter.view(node, slice(1), &[m, len], left), rewriter.view(node, slice(0), &[len, n], right)]
    };
    let multiply = |rewriter: &mut Rewriter<'_>, operands: [NodeId; 2]| {
        let operands = operands.map(|x| rewriter.cast(node, wide, x));
        rewriter.apply(node, op, &operands)
    };

    let [lefts, rights] = slices(rewriter, 0, splits * depth);
    let lefts = rewriter.reshape(node, &[m, splits, depth], lefts);
    let batches = [rewriter.permute(node, &[1, 0, 2], lefts), rewriter.reshape(node, &[splits, depth, n], rights)];
    let partial_sums = multiply(rewriter, batches);
    let sum = rewriter.apply(node, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, &[partial_sums]);
    let mut sum = rewriter.reshape(node, &node.shape, sum);
    if gemm.k % depth > 0 {
        let rest = slices(rewriter, splits * depth, gemm.k % depth);
        let rest = multiply(rewriter, rest);
        sum = rewriter.apply(node, Op::Binary(Binary::Add), &[sum, rest]);
    }
    let result = rewriter.cast(node, node.dtype, sum);
    // Fused into its users, the sum would keep its terms alive, and for a weight's gradient until the step ends.
    let is_negligible = gpu.is_some_and(|gpu| rewriter.dag[partial_sums].bytes() <= gpu.negligible_bytes());
    let saves_memory = node.round != Round::NONE || !is_negligible;
    Some(if saves_memory { rewriter.apply(node, Op::Materialize, &[result]) } else { result })
}
