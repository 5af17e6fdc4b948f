//! Updates variables in place, all at the end of a launch.
//!
//! Updates that read each other's variables element by element, as a weight and its moments do,
//! share a kernel, in which all loads come before all stores. Any other read of a changing variable
//! would race with its update, so it is made earlier, into a snapshot.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::Space;
use super::kernel::own_position;
use super::lower::{Buffer, Sink, Source, Unit};
use crate::graph::{NodeId, Op};

/// The most variables that one kernel updates together.
const MAX_TOGETHER: usize = 16;

pub(super) struct Commits {
    /// Updates that share a kernel. No group reads what another writes.
    pub groups: Vec<Vec<Unit>>,
    pub snapshots: HashSet<NodeId>,
    /// The realized nodes that the updates read.
    pub reads: BTreeSet<NodeId>,
}

pub(super) fn arrange(source: Source<'_>) -> Commits {
    let (trace, dag) = (source.trace, &source.trace.dag);
    let sink = |variable| Sink::Copy(Buffer::Fixed(Space::Variable(variable)));
    let units: Vec<_> = trace.updates.iter().map(|&(variable, node)| Unit { node, sink: sink(variable) }).collect();
    let updaters: HashMap<_, _> =
        trace.updates.iter().enumerate().map(|(update, &(variable, _))| (variable, update)).collect();

    let mut leaders: Vec<_> = (0..units.len()).collect();
    let mut members: BTreeMap<_, _> = leaders.iter().map(|&update| (update, vec![update])).collect();
    let (mut snapshots, mut reads) = (HashSet::new(), BTreeSet::new());
    for (update, unit) in units.iter().enumerate() {
        let (lanes, count) = (unit.lanes(trace), dag[unit.node].count());
        for (node, index) in source.probe(*unit, lanes).loads {
            reads.insert(node);
            let Op::Read(variable) = dag[node].op else { continue };
            let Some(&writer) = updaters.get(&variable) else { continue };
            let (own, other) = (leaders[update], leaders[writer]);
            let aligned = dag[node].count() == count && index == own_position(lanes, count).0;
            if aligned && own != other && members[&own].len() + members[&other].len() <= MAX_TOGETHER {
                let moved = members.remove(&other).unwrap_or_default();
                moved.iter().for_each(|&member| leaders[member] = own);
                members.entry(own).or_default().extend(moved);
            } else if !aligned || own != other {
                snapshots.insert(if dag[node].count() <= count { node } else { unit.node });
            }
        }
    }
    let groups = members.into_values().map(|group| group.into_iter().map(|update| units[update]).collect());
    Commits { groups: groups.collect(), snapshots, reads }
}
