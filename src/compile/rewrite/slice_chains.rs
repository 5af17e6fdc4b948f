//! The `slice-chains` pass: makes a long chain of `slice_scatter`s write in place, in one buffer.
//!
//! An unrolled loop that fills a tensor row by row is such a chain, and so is its gradient. If each link copied the whole
//! tensor, the loop would take quadratic time.
//!
//! A link may overwrite its predecessor if all else that reads the predecessor is small and comes earlier. Those reads are
//! materialized, and `fuse` makes the link wait for them. The chain's result is materialized too, so nothing else ever sees
//! the shared buffer.

use std::collections::{HashMap, HashSet};

use super::RuleLog;
use crate::compile::Machine;
use crate::graph::{Dag, Node, NodeId, Op, Trace, View};

/// A shorter chain fuses into one pass over the tensor, which is faster than a launch for each link.
const MIN_LINKS: usize = 16;
/// A read or a write is small if the tensor is this many times as large.
const MIN_SIZE_RATIO: usize = 4;

pub(in crate::compile) fn slice_chains(trace: &Trace, _: Machine, log: &mut RuleLog) -> Option<Trace> {
    let old = &trace.dag;
    let links = in_place_links(trace);
    if links.is_empty() {
        return None;
    }
    let overwritten: HashSet<_> = links.keys().map(|&link| old.operand(link)).collect();
    let mut dag = Dag::default();
    let mut new_ids = Vec::<NodeId>::new();
    let mut buffer_owners = HashMap::new();
    for id in old.ids() {
        let node = &old[id];
        let operands = old.operands(id);
        let mut new = dag.push(node.clone(), &Vec::from_iter(operands.iter().map(|operand| new_ids[operand.index()])));
        if let Some(first) = links.get(&id) {
            log.fired("scatter-in-place", node);
            buffer_owners.insert(new, new_ids[first.index()]);
        }
        let touches_chain = operands.first().is_some_and(|operand| overwritten.contains(operand));
        if touches_chain && !overwritten.contains(&id) {
            new = dag.push(Node { op: Op::Materialize, ..node.clone() }, &[new]);
        }
        new_ids.push(new);
    }
    Some(Trace { buffer_owners, ..trace.with_dag(dag, |id| new_ids[id.index()]) })
}

/// Each scatter that will write in place, with the first of its chain, which does not.
fn in_place_links(trace: &Trace) -> HashMap<NodeId, NodeId> {
    let roots: HashSet<_> = trace.roots().collect();
    let mut links = HashMap::new();
    let mut lengths = HashMap::<NodeId, usize>::new();
    for id in trace.dag.ids() {
        if let Some(next) = overwriter(&trace.dag, id).filter(|_| !roots.contains(&id)) {
            let first = links.get(&id).copied().unwrap_or(id);
            links.insert(next, first);
            *lengths.entry(first).or_default() += 1;
        }
    }
    links.retain(|_, first| lengths[first] >= MIN_LINKS);
    links
}

/// If `id` is a scatter, the scatter into it that may overwrite it.
fn overwriter(dag: &Dag, id: NodeId) -> Option<NodeId> {
    let is_scatter = |id: NodeId| matches!(dag[id].op, Op::SliceScatter { .. });
    let last = is_scatter(id).then(|| dag.users(id).max())??;
    let is_small = |part: NodeId| dag[part].count() <= dag[id].count() / MIN_SIZE_RATIO;
    let is_small_access = |user: NodeId| {
        let operands = dag.operands(user);
        let is_first_operand = operands[0] == id && !operands[1..].contains(&id);
        is_first_operand
            && match dag[user].op {
                Op::SliceScatter { .. } => user == last && is_small(operands[1]),
                Op::Gather { .. } | Op::View(View::Slice { .. }) => user != last && is_small(user),
                _ => false,
            }
    };
    dag.users(id).all(is_small_access).then_some(last)
}
