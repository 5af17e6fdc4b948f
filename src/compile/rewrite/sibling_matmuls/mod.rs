//! The `sibling-matmuls` pass: on a GPU, linear layers that share their input become one, as q, k and v do.
//!
//! Their weights stay variables of their own, and are cast into one concat. One wide matmul fills a GPU better than several narrow
//! ones, and reads the input once.
//!
//! | Rule | Joins |
//! |---|---|
//! | `join-outputs` | The layers and their biases, unless two of the results meet in one op, as in SwiGLU. That is better left to an epilogue |
//! | `join-input-gradients` | The sum of the gradients of the input, over the concat of the outputs' gradients |
//! | `join-weight-gradients`, `join-bias-gradients` | Those of the weights and of the biases, which read the same concat |

mod find;

use std::rc::Rc;

use super::RuleLog;
use super::rewriter::{Rewriter, order_with};
use crate::base::Value;
use crate::compile::Machine;
use crate::graph::{Binary, Node, NodeId, Op, Reduce, Trace, View};

/// An operand of a joined matmul: the concat of some matrices of the old DAG, or its transpose.
#[derive(Clone)]
struct JoinedMatrix {
    parts: Rc<[NodeId]>,
    axis: usize,
    is_transposed: bool,
}

/// What takes a node's place, but for a reshape. Each `start` is that of one layer's outputs among all.
enum JoinedResult {
    /// Some columns of the wide layer's result. They may be copied, so that they do not keep the others alive.
    Output {
        matmul: NodeId,
        operands: [JoinedMatrix; 2],
        biases: Rc<[Bias]>,
        start: usize,
        is_copied: bool,
    },
    /// A layer by itself, on its own columns of the joined weights.
    Apart {
        operands: [JoinedMatrix; 2],
        start: usize,
    },
    /// One term of the input's gradient takes the whole sum, and the others become zeros.
    InputGradient(Option<[JoinedMatrix; 2]>),
    WeightGradient {
        operands: [JoinedMatrix; 2],
        axis: usize,
        start: usize,
    },
    BiasGradient {
        gradients: JoinedMatrix,
        start: usize,
    },
}

/// A layer's bias, if it has one, and its number of outputs.
type Bias = (Option<NodeId>, usize);

impl JoinedResult {
    fn reads(&self) -> Vec<NodeId> {
        let (matrices, biases): (&[JoinedMatrix], &[Bias]) = match self {
            Self::Output { operands, biases, .. } => (operands, biases),
            Self::Apart { operands, .. }
            | Self::WeightGradient { operands, .. }
            | Self::InputGradient(Some(operands)) => (operands, &[]),
            Self::BiasGradient { gradients, .. } => (std::slice::from_ref(gradients), &[]),
            Self::InputGradient(None) => (&[], &[]),
        };
        let parts = matrices.iter().flat_map(|matrix| matrix.parts.iter().copied());
        parts.chain(biases.iter().filter_map(|&(bias, _)| bias)).collect()
    }
}

pub(in crate::compile) fn sibling_matmuls(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let found = Some(find::replacements(trace, machine.gpu()?)).filter(|found| !found.is_empty())?;
    // There is none if a layer's gradient depends on a sibling's.
    let order = order_with(&trace.dag, &|id| found.get(&id).map(JoinedResult::reads).unwrap_or_default())?;
    let replace = &mut |rewriter: &mut Rewriter<'_>, id| Some(replace(rewriter, &trace.dag[id], found.get(&id)?));
    Some(Rewriter::new(trace, machine, log).rebuild_in_order(trace, &order, replace))
}

/// Each sibling makes the joined ops again, and the rewriter keeps one of each.
fn replace(rewriter: &mut Rewriter<'_>, node: &Node, replacement: &JoinedResult) -> NodeId {
    let matrices = |rewriter: &mut Rewriter<'_>, at: &Node, operands: &[JoinedMatrix; 2]| {
        [0, 1].map(|side| operands[side].build(rewriter, at))
    };
    let slice = |rewriter: &mut Rewriter<'_>, axis: usize, start: usize, len: usize, x: NodeId| {
        let mut shape = rewriter.dag[x].shape.clone();
        shape[axis] = len;
        rewriter.view(node, View::Slice { axis, start, step: 1 }, &shape, x)
    };
    let (rule, result) = match replacement {
        &JoinedResult::Output { matmul, ref operands, ref biases, start, is_copied } => {
            let at = &rewriter.old[matmul];
            let operands = matrices(rewriter, at, operands);
            let sums = rewriter.apply(at, at.op.clone(), &operands);
            let sums = with_biases(rewriter, at, sums, biases);
            let own = slice(rewriter, 1, start, at.shape[1], sums);
            ("join-outputs", if is_copied { rewriter.apply(node, Op::Materialize, &[own]) } else { own })
        }
        &JoinedResult::Apart { ref operands, start } => {
            let [input, weights] = matrices(rewriter, node, operands);
            let own = slice(rewriter, 1, start, node.shape[1], weights);
            return rewriter.apply(node, node.op.clone(), &[input, own]);
        }
        JoinedResult::InputGradient(None) => return rewriter.like(node, Op::Literal(Value::Float(-0.0)), &[]),
        JoinedResult::InputGradient(Some(operands)) => {
            let operands = matrices(rewriter, node, operands);
            ("join-input-gradients", rewriter.apply(node, node.op.clone(), &operands))
        }
        &JoinedResult::WeightGradient { ref operands, axis, start } => {
            let operands = matrices(rewriter, node, operands);
            let all = rewriter.apply(node, node.op.clone(), &operands);
            ("join-weight-gradients", slice(rewriter, axis, start, node.shape[axis], all))
        }
        &JoinedResult::BiasGradient { ref gradients, start } => {
            let gradients = gradients.build(rewriter, node);
            let terms = rewriter.cast(node, node.dtype, gradients);
            let all = rewriter.apply(node, Op::Reduce { kind: Reduce::Sum, axes: 0..1 }, &[terms]);
            ("join-bias-gradients", slice(rewriter, 1, start, node.count(), all))
        }
    };
    rewriter.log.fired(rule, node);
    rewriter.reshape(node, &node.shape, result)
}

/// A layer with no bias gets -0, which changes nothing.
fn with_biases(rewriter: &mut Rewriter<'_>, at: &Node, sums: NodeId, biases: &[Bias]) -> NodeId {
    if biases.iter().all(|(bias, _)| bias.is_none()) {
        return sums;
    }
    let rows = Vec::from_iter(biases.iter().map(|&(bias, len)| match bias {
        Some(bias) => rewriter.reshape(at, &[1, len], rewriter.new_id(bias)),
        None => rewriter.declare(at, Op::Literal(Value::Float(-0.0)), at.dtype, &[1, len], &[]),
    }));
    let row = rewriter.apply(at, Op::Concat { axis: 1 }, &rows);
    let each = rewriter.view(at, View::Broadcast, &rewriter.dag[sums].shape.clone(), row);
    rewriter.apply(at, Op::Binary(Binary::Add), &[sums, each])
}

impl JoinedMatrix {
    fn build(&self, rewriter: &mut Rewriter<'_>, at: &Node) -> NodeId {
        let parts = Vec::from_iter(self.parts.iter().map(|&part| rewriter.new_id(part)));
        let all = rewriter.apply(at, Op::Concat { axis: self.axis }, &parts);
        if self.is_transposed { rewriter.permute(at, &[1, 0], all) } else { all }
    }
}
