//! Finds the work that a launch can skip: nodes that only the taken side of a gate needs.
//!
//! A skipped node leaves stale bytes behind. They may flow on through other ops, but only ever into
//! the side of a gate that is not chosen.

use smallvec::SmallVec;

use crate::graph::{Dag, NodeId, Op, Trace};

/// Conditions, outermost first, that must all hold for some work to be needed.
pub(crate) type Guard = SmallVec<[NodeId; 2]>;

/// The most conditions of a guard. Dropping the inner ones only means that less work is skipped.
const MAX_CONDITIONS: usize = 32;

/// The guard under which either of two pieces of work is needed.
pub(super) fn weaken(guard: &mut Guard, other: &[NodeId]) {
    guard.truncate(guard.iter().zip(other).take_while(|(own, other)| own == other).count());
}

pub(super) fn of_nodes(trace: &Trace) -> Vec<Guard> {
    let dag = &trace.dag;
    let mut guards: Vec<Option<Guard>> = vec![None; dag.len()];
    trace.roots().for_each(|id| guards[id.index()] = Some(Guard::new()));
    for id in dag.ids().rev() {
        // Another rank may need it, and would wait for good.
        if let Op::Collective(_) = dag[id].op {
            guards[id.index()].iter_mut().for_each(Guard::clear);
        }
        let Some(own) = guards[id.index()].clone() else { continue };
        let operands = dag.operands(id);
        for (position, &operand) in operands.iter().enumerate() {
            let condition = (dag[id].op == Op::Gate && position == 1).then_some(operands[0]);
            // What was recorded before a condition does not wait for it.
            let wanted: Guard = own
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

/// Looks through up to `limit` gates whose condition and other side make it `is_idle`, for an effect that need not happen
/// at all if one of them is shut. Returns the value inside them, and their conditions.
pub(super) fn open(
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
