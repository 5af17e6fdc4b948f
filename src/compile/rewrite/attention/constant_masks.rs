//! Finds the parts of a mask that are one number everywhere, though a model computes them.
//!
//! An exported model from transformers looks for packed sequences in its own positions, and so finds none at any launch.

use std::collections::{BTreeMap, HashMap};

use crate::base::Value;
use crate::graph::{Coarse, Dag, NodeId, Op};
use crate::reference;

/// The most elements of one node that are computed, and of all together.
const MAX_ELEMENTS: usize = 1 << 17;
const MAX_TOTAL: usize = 1 << 23;

/// The gathers of integers that depend on nothing outside the graph and have one value, with that value.
pub(super) fn uniform_gathers(dag: &Dag) -> BTreeMap<NodeId, Value> {
    let mut is_known = Vec::with_capacity(dag.len());
    for id in dag.ids() {
        let node = &dag[id];
        let is_cheap = match node.op {
            Op::Input(_) | Op::Scalar(_) | Op::Read(_) => false,
            Op::Coarse(ref op) => matches!(op, Coarse::Scan(_)),
            _ => true,
        };
        let is_small = !node.dtype.is_float() && (1..=MAX_ELEMENTS).contains(&node.count());
        is_known.push(is_cheap && is_small && dag.operands(id).iter().all(|x| is_known[x.index()]));
    }
    let gathers =
        Vec::from_iter(dag.ids().filter(|id| is_known[id.index()] && matches!(dag[*id].op, Op::Gather { .. })));
    let is_needed = dag.ancestors(gathers.iter().copied(), |_| true);

    let mut values = HashMap::<NodeId, Vec<Value>>::new();
    let mut total = 0;
    for id in dag.ids().filter(|id| is_needed[id.index()]) {
        total += dag[id].count();
        if total > MAX_TOTAL {
            break;
        }
        let operands = Vec::from_iter(dag.operands(id).iter().map(|x| (&dag[*x], &values[x][..])));
        values.insert(id, reference::evaluate_serially(&dag[id], &operands));
    }
    let uniform = |id| values.get(&id).filter(|all| all.iter().all(|&value| value == all[0])).map(|all| (id, all[0]));
    gathers.into_iter().filter_map(uniform).collect()
}
