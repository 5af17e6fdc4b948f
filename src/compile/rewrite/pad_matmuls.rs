//! The `pad-matmuls` pass: pads the odd sizes of a large matmul with zeros, and slices its result.
//!
//! cuBLASLt's fast kernels need every row to start at a multiple of 16 bytes. Without that, as with a vocabulary of 50,257,
//! a 16-bit matmul takes about four times as long. The padding and the slice mostly fuse with their neighbours.

use std::collections::HashMap;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::Value;
use crate::compile::{Gemm, Machine, VECTOR_BYTES};
use crate::graph::{Node, NodeId, Op, Trace, View};

pub(in crate::compile) fn pad_matmuls(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let gpu = machine.gpu()?;
    let dag = &trace.dag;
    let padded_gemm = |id: NodeId| {
        let gemm = dag[id].op.is_matmul().then(|| Gemm::of(dag, id, machine))?;
        Some(with_aligned_sizes(gemm)).filter(|padded| gpu.pads_gemm(&gemm, padded))
    };
    let padded = HashMap::<_, _>::from_iter(dag.ids().filter_map(|id| Some((id, padded_gemm(id)?))));
    let replace = |rewriter: &mut Rewriter<'_>, id: NodeId| {
        let Gemm { m, n, k, left, right, .. } = *padded.get(&id)?;
        let node = &dag[id];
        rewriter.log.fired("pad-matmul", node);
        let operands = [(0, left, [m, k]), (1, right, [k, n])].map(|(position, layout, sides)| {
            let operand = rewriter.new_id(dag.operands(id)[position]);
            padded_matrix(rewriter, node, operand, sides, layout.column_major)
        });
        let mut result = rewriter.apply(node, node.op.clone(), &operands);
        for axis in node.shape.len() - 2..node.shape.len() {
            let mut shape = rewriter.dag[result].shape.clone();
            shape[axis] = node.shape[axis];
            result = rewriter.view(node, View::Slice { axis, start: 0, step: 1 }, &shape, result);
        }
        Some(result)
    };
    (!padded.is_empty()).then(|| Rewriter::new(trace, machine, log).rebuild(trace, replace))
}

/// Rounds up each size along which an operand or the result is contiguous. It leaves the layouts as they were.
fn with_aligned_sizes(gemm: Gemm) -> Gemm {
    let Gemm { m, n, k, left, right, dtype, .. } = gemm;
    let aligned = |size: usize| size.next_multiple_of(VECTOR_BYTES / dtype.size());
    Gemm {
        m: if left.column_major { aligned(m) } else { m },
        n: aligned(n),
        k: if left.column_major && !right.column_major { k } else { aligned(k) },
        ..gemm
    }
}

/// The padding goes beneath the transpose of a column-major matrix, so that a matmul and its gradients share it.
fn padded_matrix(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, sides: [usize; 2], column_major: bool) -> NodeId {
    let rank = rewriter.dag[x].shape.len();
    if column_major {
        let order = Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2]));
        let stored = rewriter.permute(at, &order, x);
        let padded = padded_matrix(rewriter, at, stored, [sides[1], sides[0]], false);
        return if padded == stored { x } else { rewriter.permute(at, &order, padded) };
    }
    (rank - 2..rank).zip(sides).fold(x, |x, (axis, size)| {
        let Node { dtype, mut shape, .. } = rewriter.dag[x].clone();
        shape[axis] = size - shape[axis];
        if shape[axis] == 0 {
            return x;
        }
        let zeros = rewriter.declare(at, Op::Literal(Value::Float(0.0)), dtype, &shape, &[]);
        rewriter.apply(at, Op::Concat { axis }, &[x, zeros])
    })
}
