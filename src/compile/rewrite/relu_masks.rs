//! The `relu-masks` pass: lets a ReLU's gradient take its mask from a tensor that the backward pass reads anyway.
//!
//! `relu(y) <= 0` is the same as `y <= 0`. PyTorch records the first, and Refrain the second.
//!
//! | Rule | Applies when |
//! |---|---|
//! | `mask-before-relu` | `y` is a cheap function of a tensor that is read later, as a norm's input is by the norm's gradient |
//! | `mask-after-relu` | `y` would have to be stored, as a residual sum would, and a convolution or a matmul keeps the result |

use std::collections::HashMap;

use super::RuleLog;
use super::rewriter::Rewriter;
use crate::compile::Machine;
use crate::compile::fusion::sources;
use crate::graph::{Binary, Compare, Dag, NodeId, Op, Trace};

const AT_MOST: Op = Op::Compare(Compare::Le);

pub(in crate::compile) fn relu_masks(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let found = HashMap::<_, _>::from_iter(dag.ids().filter_map(|id| Some((id, better_mask(dag, id)?))));
    let replace = |rewriter: &mut Rewriter<'_>, id: NodeId| {
        let &(rule, compared) = found.get(&id)?;
        rewriter.log.fired(rule, &dag[id]);
        let [compared, zero, gradient] =
            [compared, dag.operands(id)[1], dag.operands(id)[2]].map(|x| rewriter.new_id(x));
        let mask = rewriter.apply(&dag[id], AT_MOST, &[compared, zero]);
        Some(rewriter.add(dag[id].clone(), &[mask, zero, gradient]))
    };
    (!found.is_empty()).then(|| Rewriter::new(trace, machine, log).rebuild(trace, replace))
}

/// `[x, zero, value]`, if `id` is `select(x <= zero, zero, value)`.
fn masked(dag: &Dag, id: NodeId) -> Option<[NodeId; 3]> {
    let (Op::Select, &[mask, zero, value]) = (&dag[id].op, &dag.operands(id)[..]) else { return None };
    let &[x, bound] = &dag.operands(mask)[..] else { return None };
    (dag[mask].op == AT_MOST && bound == zero).then_some([x, zero, value])
}

/// If `id` is the gradient of a ReLU, a rule and the tensor that its mask is better taken from.
fn better_mask(dag: &Dag, id: NodeId) -> Option<(&'static str, NodeId)> {
    let [x, zero, _] = masked(dag, id).filter(|[x, _, value]| x != value)?;
    let is_used_later = |y: NodeId| sources(dag, y).any(|source| dag.users(source).any(|user| user > id));
    if let Some([y, ..]) = masked(dag, x).filter(|&[y, bound, value]| y == value && bound == zero) {
        return is_used_later(y).then_some(("mask-before-relu", y));
    }
    let relu = dag.users(x).find(|&user| user < id && masked(dag, user) == Some([x, zero, x]))?;
    let is_sum = sources(dag, x).last().is_some_and(|source| dag[source].op == Op::Binary(Binary::Add));
    let is_kept = dag.users(relu).any(|user| dag[user].op.precision().is_some());
    (is_sum && is_kept && !is_used_later(x)).then_some(("mask-after-relu", relu))
}
