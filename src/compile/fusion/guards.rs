//! Finds the work that a launch can skip: nodes that only the taken side of a gate needs.
//!
//! A skipped node leaves stale bytes behind. They may flow on through other ops, but only ever into
//! the side of a gate that is not chosen.

use crate::compile::Guard;
use crate::graph::{Dag, NodeId, Op, Trace};

/// The most conditions of a guard. Dropping the inner ones only means that less work is skipped.
const MAX_CONDITIONS: usize = 32;

/// Cuts `guard` down to the conditions that it shares with `other`, so that it holds whenever either did.
pub(super) fn weaken(guard: &mut Guard, other: &[NodeId]) {
    guard.truncate(guard.iter().zip(other).take_while(|(a, b)| a == b).count());
}

/// The guard of each node.
pub(super) fn of_nodes(trace: &Trace) -> Vec<Guard> {
    let dag = &trace.dag;
    let mut guards: Vec<Option<Guard>> = vec![None; dag.len()];
    trace.roots().for_each(|id| guards[id.index()] = Some(Guard::new()));
    for id in dag.ids().rev() {
        // Every rank has to run a collective, or the others would wait forever.
        if dag[id].op.is_collective() {
            guards[id.index()].iter_mut().for_each(Guard::clear);
        }
        let Some(user_guard) = guards[id.index()].clone() else { continue };
        let operands = dag.operands(id);
        for (position, &operand) in operands.iter().enumerate() {
            let condition = (dag[id].op == Op::Gate && position == 1).then_some(operands[0]);
            // What was recorded before a condition does not wait for it.
            let wanted: Guard = user_guard
                .iter()
                .copied()
                .chain(condition)
                .take_while(|&condition| condition < operand)
                .take(MAX_CONDITIONS)
                .collect();
            weaken(guards[operand.index()].get_or_insert_with(|| wanted.clone()), &wanted);
        }
    }
    guards.into_iter().map(Option::unwrap_or_default).collect()
}

/// The value inside up to `limit` nested gates, and their conditions as its guard. A gate is stripped only if `is_idle`
/// says, from its condition and its other side, that an effect behind it need not happen at all when it is shut.
pub(super) fn strip_gates(
    dag: &Dag,
    mut node: NodeId,
    limit: usize,
    is_idle: impl Fn(NodeId, &Op) -> bool,
) -> (NodeId, Guard) {
    let mut guard = Guard::new();
    while guard.len() < limit.min(MAX_CONDITIONS)
        && dag[node].op == Op::Gate
        && let [condition, taken, otherwise] = dag.operands(node)[..]
        && is_idle(condition, &dag[otherwise].op)
    {
        guard.push(condition);
        node = taken;
    }
    (node, guard)
}
