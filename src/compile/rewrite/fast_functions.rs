//! The rule `fast-function` of the `lower` pass: on a GPU, an activation or a softmax of a large 16-bit tensor takes cheaper functions.
//!
//! Such kernels are bound by their instructions, and the operand's own rounding is thousands of times the error that this adds.
//! The rule looks at `exp`, `sigmoid`, `1 + erf` and `1 + tanh` alone, so it serves every spelling of GELU and SiLU, and their gradients.

use super::rewriter::Rewriter;
use crate::base::{DType, Value};
use crate::graph::{Binary, Dag, Node, NodeId, Op, Trace, Unary, View};

/// The most nodes that are looked at around a function.
const MAX_VISITS: usize = 24;

pub(super) fn fast_function(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let (op, x) = match (&node.op, operands) {
        (Op::Unary(Unary::Exp), &[x]) => (Unary::FastExp, x),
        (Op::Unary(Unary::Sigmoid), &[x]) => (Unary::FastSigmoid, x),
        (Op::Binary(Binary::Add), &[one, erf] | &[erf, one])
            if is_one(dag, one) && dag[erf].op == Op::Unary(Unary::Erf) =>
        {
            (Unary::FastErfPlusOne, dag.operand(erf))
        }
        _ => return None,
    };
    may_be_fast(rewriter, node, x).then(|| rewriter.like(node, Op::Unary(op), &[x]))
}

/// Replaces a `tanh` of the old graph by `2 * sigmoid(2 * x) - 1`. That has few right digits near 0, so its users may only add 1 to it, or
/// square it as its gradient does.
pub(super) fn fast_tanh(rewriter: &mut Rewriter<'_>, id: NodeId) -> Option<NodeId> {
    let old = rewriter.old;
    let node = &old[id];
    let x = (node.op == Op::Unary(Unary::Tanh)).then(|| rewriter.new_id(old.operand(id)))?;
    (may_be_fast(rewriter, node, x) && only_meets_one(rewriter.trace, id)).then_some(())?;
    rewriter.log.fired("fast-function", node);
    let x = rewriter.cast(node, DType::F32, x);
    let [one, two] = [1.0, 2.0].map(|number| rewriter.literal_like(node, x, Value::Float(number)));
    let doubled = rewriter.apply(node, Op::Binary(Binary::Mul), &[x, two]);
    let gate = rewriter.apply(node, Op::Unary(Unary::FastSigmoid), &[doubled]);
    let doubled = rewriter.apply(node, Op::Binary(Binary::Mul), &[gate, two]);
    let tanh = rewriter.apply(node, Op::Binary(Binary::Sub), &[doubled, one]);
    Some(rewriter.cast(node, node.dtype, tanh))
}

/// Whether each use of `x` is `1 + x` or `1 - x * x`, but for casts.
fn only_meets_one(trace: &Trace, x: NodeId) -> bool {
    let dag = &trace.dag;
    let mut pending = vec![x];
    for _ in 0..MAX_VISITS {
        let Some(x) = pending.pop() else { return true };
        for user in dag.users(x) {
            match (&dag[user].op, &dag.operands(user)[..]) {
                (Op::Binary(Binary::Add | Binary::Sub), &[a, b]) if is_one(dag, a) || is_one(dag, b) => {}
                (Op::Binary(Binary::Mul), &[a, b]) if a == b => pending.push(user),
                (Op::Cast, _) if dag[user].dtype.is_float() => pending.push(user),
                _ => return false,
            }
        }
        if trace.roots().any(|root| root == x) {
            return false;
        }
    }
    false
}

fn is_one(dag: &Dag, x: NodeId) -> bool {
    dag[x].op == Op::Literal(Value::Float(1.0))
}

fn may_be_fast(rewriter: &Rewriter<'_>, node: &Node, x: NodeId) -> bool {
    let is_large = rewriter.machine.gpu().is_some_and(|gpu| node.count() > 4 * gpu.latency_bound_elements());
    is_large && node.dtype.wide() == DType::F32 && comes_from_16_bits(&rewriter.dag, x)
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
