//! Grouped matmuls. They are a [`Gemm`] whose batch is the groups, and a GPU runs them by kernels of our own.

use super::strides::{Strided, matrix, unreshaped};
use super::{Gemm, GemmArgs, GemmOutputs, MatrixLayout, OpNode, PersistentTiling};
use crate::compile::{Arg, Buffer, Launch, VECTOR_BYTES};
use crate::graph::{Dag, Grouped, GroupedMatmul, NodeId};

/// A matrix in row-major order, so that a group may start at any of its rows.
fn rows_of(dag: &Dag, x: NodeId) -> Strided<MatrixLayout> {
    let layout = MatrixLayout { column_major: false, leading_dim: dag[x].shape[1], batch_stride: 0 };
    let stored = Strided { node: unreshaped(dag, x), elements: 0..dag[x].count(), layout };
    Some(matrix(dag, x)).filter(|viewed| !viewed.layout.column_major).unwrap_or(stored)
}

/// The GEMM of a node, and its two matrices.
pub(super) fn describe(op: &GroupedMatmul, node: &OpNode<'_>) -> (Gemm, [Strided<MatrixLayout>; 2]) {
    let dtype = node.result().dtype;
    let [rows, width] = node.operand(0).dims().expect("the node was admitted");
    let mut left = rows_of(node.dag, node.operands[0]);
    left.layout.column_major = op.grouped == Grouped::Terms;
    let (m, k, right) = match op.grouped {
        Grouped::Rows => (rows, width, matrix(node.dag, node.operands[1])),
        Grouped::Terms => (width, rows, rows_of(node.dag, node.operands[1])),
    };
    let gemm = Gemm {
        dtype,
        right_dtype: dtype,
        result_dtype: dtype,
        tf32: false,
        batch: node.operand(2).count(),
        grouped: Some(op.grouped),
        m,
        n: node.result().shape[node.result().shape.len() - 1],
        k,
        left: left.layout,
        right: right.layout,
        aligned: [&left, &right].map(|side| (side.elements.start * dtype.size()).is_multiple_of(VECTOR_BYTES)),
        bias: false,
        addend: false,
        outputs: GemmOutputs::Sum,
    };
    (gemm, [left, right])
}

pub(super) fn lower(op: &GroupedMatmul, node: &OpNode<'_>) -> Vec<Launch<Buffer>> {
    let (gemm, matrices) = describe(op, node);
    let [left, right] = matrices.map(|side| node.elements(side.node, &side.elements, false));
    let args = GemmArgs {
        left,
        right,
        ends: node.read(node.operands[2]),
        result: node.written(node.id),
        scratch: Arg::Absent,
        bias: Arg::Absent,
        addend: Arg::Absent,
        second_result: Arg::Absent,
    };
    vec![node.launch(gemm, args)]
}

impl Gemm {
    /// The rows of all its results together.
    pub fn result_rows(&self) -> usize {
        if self.grouped == Some(Grouped::Rows) { self.m } else { self.batch * self.m }
    }

    /// For the cost model, one plain GEMM with the work of groups of equal size. Each wastes half a tile or half a stage.
    pub(in crate::compile) fn ungrouped(&self) -> Self {
        let [m, k] = match self.grouped {
            None => return *self,
            Some(Grouped::Rows) => [self.m + self.batch.min(self.m) * PersistentTiling::ROWS / 2, self.k],
            Some(Grouped::Terms) => [self.result_rows(), self.k / self.batch + PersistentTiling::DEPTH / 2],
        };
        Self { batch: 1, grouped: None, m, k, ..*self }
    }
}
