//! The rule `fast-function` of the `lower` pass: on a GPU, an activation or a softmax of a large 16-bit tensor takes cheaper functions.
//!
//! Such kernels are bound by their instructions, and the operand's own rounding is thousands of times the error that this adds.
//! The rule looks at `exp`, `sigmoid` and `1 + erf` alone, so it serves every spelling of GELU and SiLU, and their gradients.

use super::rewriter::Rewriter;
use crate::base::{DType, Value};
use crate::graph::{Binary, Dag, Node, NodeId, Op, Unary, View};

/// How far back the 16-bit tensor is looked for.
const MAX_VISITS: usize = 24;

pub(super) fn fast_function(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let is_one = |x: NodeId| dag[x].op == Op::Literal(Value::Float(1.0));
    let (op, x) = match (&node.op, operands) {
        (Op::Unary(Unary::Exp), &[x]) => (Unary::FastExp, x),
        (Op::Unary(Unary::Sigmoid), &[x]) => (Unary::FastSigmoid, x),
        (Op::Binary(Binary::Add), &[one, erf] | &[erf, one]) if is_one(one) && dag[erf].op == Op::Unary(Unary::Erf) => {
            (Unary::FastErfPlusOne, dag.operand(erf))
        }
        _ => return None,
    };
    let is_large = node.count() > 4 * rewriter.machine.gpu()?.latency_bound_elements();
    (is_large && node.dtype.wide() == DType::F32 && comes_from_16_bits(dag, x))
        .then(|| rewriter.like(node, Op::Unary(op), &[x]))
}

/// Whether every tensor of full size that elementwise ops make `x` of has 16 bits, and there is one.
fn comes_from_16_bits(dag: &Dag, x: NodeId) -> bool {
    let mut pending = vec![x];
    let mut has_source = false;
    for _ in 0..MAX_VISITS {
        let Some(x) = pending.pop() else { return has_source };
        match &dag[x].op {
            Op::Literal(_) | Op::View(View::Broadcast) => {}
            _ if dag[x].dtype.size() == 2 => has_source = true,
            op if op.is_elementwise() || matches!(op, Op::View(_)) => pending.extend(dag.operands(x)),
            _ => return false,
        }
    }
    false
}
