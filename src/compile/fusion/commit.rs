//! The `commit` pass: groups the updates of variables, which are all made in place at the end of a launch.
//!
//! Updates that read each other's variables element by element, as a weight and its moments do, share a kernel, in which
//! all loads come before all stores. So do those that read one gradient, as a weight and a stored `.grad` do. Any other read of a changing variable would race with its update, so it is made
//! earlier, into a snapshot. An update that replaces a slice of its variable writes only that, in a kernel of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::builder::KernelBuilder;
use super::bypass::{self, Bypass};
use super::{KernelContext, guards};
use crate::base::inserted;
use crate::compile::ir::own_position;
use crate::compile::{Assignment, Buffer, Destination, Guard, Space};
use crate::graph::{NodeId, Op, Trace};

/// The most variables that one kernel updates together.
const MAX_TOGETHER: usize = 16;

pub(crate) struct Commits {
    /// Updates that share a kernel. No group reads what another writes.
    pub groups: Vec<(Guard, Vec<Assignment>)>,
    /// The groups that only copy a result, and that it can bypass.
    pub bypassed: BTreeSet<usize>,
    /// The nodes that are copied before any update.
    pub snapshots: BTreeMap<NodeId, Guard>,
    /// The realized nodes that the updates read.
    pub reads: BTreeSet<NodeId>,
}

/// Updates that share a kernel, by their numbers in the trace.
#[derive(Default)]
struct UpdateGroup {
    guard: Guard,
    members: Vec<usize>,
}

pub(in crate::compile) fn group_updates(context: KernelContext<'_>) -> Commits {
    let trace = context.trace;
    let dag = &trace.dag;
    let updates: Vec<_> = (0..trace.updates.len()).map(|update| assignment(trace, update, usize::MAX)).collect();
    let writes_all = |update: usize| matches!(updates[update].0.to, Destination::Copy(_));
    let update_of: HashMap<_, _> =
        trace.updates.iter().zip(0..).map(|(&(variable, _), update)| (variable, update)).collect();

    // Each group is known by one of its members, its leader.
    let mut leaders: Vec<_> = (0..updates.len()).collect();
    let alone = |update: usize| (update, UpdateGroup { guard: updates[update].1.clone(), members: vec![update] });
    let mut groups: BTreeMap<_, _> = inserted((0..updates.len()).map(alone));
    let table_operands = trace.writes.iter().flat_map(|write| [write.rows, write.values]);
    let mut snapshots: BTreeMap<_, _> = inserted(table_operands.map(|node| (node, Guard::new())));

    let bypasses = bypass::choose(context, &updates);
    let mut first_readers = HashMap::new();
    let mut siblings = Vec::new();
    for (update, (assignment, guard)) in updates.iter().enumerate() {
        if let Some(bypass) = bypasses[update] {
            snapshots.extend((bypass == Bypass::Snapshot).then(|| (assignment.node, Guard::new())));
            continue;
        }
        let lanes = assignment.lanes(dag);
        let count = dag[assignment.node].count();
        for (node, index) in context.probe(*assignment, lanes, guard).loads {
            let is_at_own_position = dag[node].count() == count && index == own_position(lanes, count).0;
            let writer = if let Op::Read(variable) = dag[node].op { update_of.get(&variable) } else { None };
            let Some(&writer) = writer else {
                if count > 1 && dag[node].count() >= count && writes_all(update) {
                    siblings.push([*first_readers.entry((node, index, count)).or_insert(update), update]);
                }
                continue;
            };
            let reading = leaders[update];
            let writing = leaders[writer];
            let is_elementwise = writes_all(update) && writes_all(writer) && is_at_own_position;
            // Joining an update that happens more often would make this one lose its guard.
            let fits = groups[&writing].guard.starts_with(&groups[&reading].guard)
                && groups[&reading].members.len() + groups[&writing].members.len() <= MAX_TOGETHER;
            if is_elementwise && reading != writing && fits {
                merge(&mut groups, &mut leaders, writing, reading);
            } else if !is_elementwise || reading != writing {
                let smaller = if dag[node].count() <= count { node } else { assignment.node };
                // Any update that reads the node will take it from the snapshot, so its guard is theirs too.
                snapshots.entry(smaller).or_insert_with(|| guard.clone());
            }
        }
    }
    for pair in siblings {
        let [first, second] = pair.map(|update| leaders[update]);
        let members = groups[&first].members.len() + groups[&second].members.len();
        if first != second && groups[&first].guard == groups[&second].guard && members <= MAX_TOGETHER {
            merge(&mut groups, &mut leaders, second, first);
        }
    }

    let bypassed = groups.keys().zip(0..).filter(|&(&leader, _)| bypasses[leader].is_some());
    let bypassed = bypassed.map(|(_, group)| group).collect();
    let groups = groups.into_values().map(|UpdateGroup { guard, members }| {
        let assignments = members.into_iter().map(|update| assignment(trace, update, guard.len()).0).collect();
        (guard, assignments)
    });
    let mut commits = Commits { groups: groups.collect(), bypassed, snapshots, reads: BTreeSet::new() };
    commits.find_reads(context);
    commits
}

fn merge(groups: &mut BTreeMap<usize, UpdateGroup>, leaders: &mut [usize], from: usize, into: usize) {
    let moved = groups.remove(&from).unwrap_or_default().members;
    moved.iter().for_each(|&member| leaders[member] = into);
    groups.entry(into).or_default().members.extend(moved);
}

/// What an update stores, beneath up to `max_gates` gates. An update that a shut gate turns into "keep the old value" is
/// skipped instead, so those gates become its guard.
fn assignment(trace: &Trace, update: usize, max_gates: usize) -> (Assignment, Guard) {
    let dag = &trace.dag;
    let (variable, node) = trace.updates[update];
    let (node, guard) = guards::strip_gates(dag, node, max_gates, |_, otherwise| *otherwise == Op::Read(variable));
    let assignment = match (&dag[node].op, &dag.operands(node)[..]) {
        (Op::SliceScatter { .. }, &[old, values, _]) if dag[old].op == Op::Read(variable) => Assignment {
            node: values,
            to: Destination::Slice { buffer: Buffer::Fixed(Space::Variable(variable)), scatter: node },
        },
        _ => Assignment { node, to: Destination::Copy(Buffer::Fixed(Space::Variable(variable))) },
    };
    (assignment, guard)
}

impl Commits {
    /// The kernel of one of the groups.
    pub(in crate::compile) fn kernel<'a>(&'a self, context: KernelContext<'a>, group: usize) -> KernelBuilder<'a> {
        let (guard, assignments) = &self.groups[group];
        let lanes = assignments[0].lanes(&context.trace.dag);
        let mut builder = context.with_snapshots(&self.snapshots).builder(lanes, guard);
        assignments.iter().for_each(|&assignment| builder.add(assignment, true));
        builder
    }

    /// What a kernel reads is known only once the groups are: a member that has lost its guard reads its gates too.
    fn find_reads(&mut self, context: KernelContext<'_>) {
        for group in 0..self.groups.len() {
            let KernelBuilder { loads, snapshots_read, .. } = self.kernel(context, group);
            self.reads.extend(loads.into_iter().map(|(node, _)| node));
            for node in snapshots_read {
                // A condition is read to decide whether the rest is needed.
                let needed_under =
                    self.groups[group].0.split(|&condition| condition == node).next().unwrap_or_default();
                self.snapshots.entry(node).and_modify(|guard| guards::weaken(guard, needed_under));
            }
        }
    }
}
