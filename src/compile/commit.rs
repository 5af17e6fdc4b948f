//! Updates variables in place, all at the end of a launch.
//!
//! Updates that read each other's variables element by element, as a weight and its moments do,
//! share a kernel, in which all loads come before all stores. Any other read of a changing variable
//! would race with its update, so it is made earlier, into a snapshot. An update that replaces a stretch of its
//! variable writes only that, in a kernel of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::Space;
use super::guards::{self, Guard};
use super::kernel::own_position;
use super::lower::{Buffer, Sink, Source, Unit};
use crate::graph::{NodeId, Op};

/// The most variables that one kernel updates together.
const MAX_TOGETHER: usize = 16;

pub(super) struct Commits {
    /// Updates that share a kernel. No group reads what another writes.
    pub groups: Vec<(Guard, Vec<Unit>)>,
    pub snapshots: BTreeMap<NodeId, Guard>,
    /// The realized nodes that the updates read.
    pub reads: BTreeSet<NodeId>,
}

pub(super) fn arrange(source: Source<'_>) -> Commits {
    let trace = source.trace;
    let dag = &source.trace.dag;
    // An update that a shut gate turns into "keep the old value" is skipped instead.
    let opened = |update: usize, limit| {
        let (variable, node) = trace.updates[update];
        let (node, guard) = guards::open(dag, node, limit, |_, otherwise| *otherwise == Op::Read(variable));
        match (&dag[node].op, &dag.operands(node)[..]) {
            (Op::SliceScatter { .. }, &[old, values, _]) if dag[old].op == Op::Read(variable) => {
                (Unit { node: values, sink: Sink::Stretch { variable, scatter: node } }, guard)
            }
            _ => (Unit { node, sink: Sink::Copy(Buffer::Fixed(Space::Variable(variable))) }, guard),
        }
    };
    let is_whole: Vec<_> =
        (0..trace.updates.len()).map(|update| matches!(opened(update, usize::MAX).0.sink, Sink::Copy(_))).collect();
    let updaters: HashMap<_, _> =
        trace.updates.iter().enumerate().map(|(update, &(variable, _))| (variable, update)).collect();

    let mut leaders: Vec<_> = (0..trace.updates.len()).collect();
    let mut groups: BTreeMap<_, _> =
        leaders.iter().map(|&update| (update, (opened(update, usize::MAX).1, vec![update]))).collect();
    let written = trace.writes.iter().flat_map(|write| [write.rows, write.values]).map(|node| (node, Guard::new()));
    let mut snapshots = written.collect::<BTreeMap<_, _>>();
    let mut reads = BTreeSet::new();
    for update in 0..leaders.len() {
        let (unit, guard) = opened(update, usize::MAX);
        let lanes = unit.lanes(trace);
        let count = dag[unit.node].count();
        for (node, index) in source.probe(unit, lanes, &guard).loads {
            let Op::Read(variable) = dag[node].op else { continue };
            let Some(&writer) = updaters.get(&variable) else { continue };
            let own = leaders[update];
            let other = leaders[writer];
            let aligned = is_whole[update]
                && is_whole[writer]
                && dag[node].count() == count
                && index == own_position(lanes, count).0;
            // Joining an update that happens more often would make this one lose its guard.
            let fits = groups[&other].0.starts_with(&groups[&own].0)
                && groups[&own].1.len() + groups[&other].1.len() <= MAX_TOGETHER;
            if aligned && own != other && fits {
                let (_, moved) = groups.remove(&other).unwrap_or_default();
                moved.iter().for_each(|&member| leaders[member] = own);
                groups.entry(own).or_default().1.extend(moved);
            } else if !aligned || own != other {
                let copied = if dag[node].count() <= count { node } else { unit.node };
                // Any update that reads the node will take it from the snapshot, so its guard is theirs too.
                snapshots.entry(copied).or_insert_with(|| guard.clone());
            }
        }
    }

    let groups: Vec<(Guard, Vec<Unit>)> = (groups.into_values())
        .map(|(guard, members)| {
            let units = members.into_iter().map(|update| opened(update, guard.len()).0).collect();
            (guard, units)
        })
        .collect();
    // What a kernel reads is known only now: a member that has lost its guard reads its gates too.
    for (guard, units) in &groups {
        let mut builder = Source { snapshots: Some(&snapshots), ..source }.builder(units[0].lanes(trace), guard);
        units.iter().for_each(|&unit| builder.add(unit, true));
        reads.extend(builder.loads.iter().map(|&(node, _)| node));
        for node in std::mem::take(&mut builder.snapshots_read) {
            // A condition is read to decide whether the rest is needed.
            let needed_under = guard.split(|&condition| condition == node).next().unwrap_or_default();
            snapshots.entry(node).and_modify(|own| guards::weaken(own, needed_under));
        }
    }
    Commits { groups, snapshots, reads }
}
