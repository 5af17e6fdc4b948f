//! The `schedule` pass: turns the fusion groups into launches, in an order in which they can run one by one.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};

use crate::compile::fusion::{Commits, FusionGroup, FusionGroups, GroupId, GroupKind, KernelContext};
use crate::compile::memory::LARGE_BYTES;
use crate::compile::ops::OpLowering;
use crate::compile::{Buffer, Destination, Launch, Region};
use crate::graph::{Collective, Dag, NodeId, Op};

/// A result whose first user comes this many groups later is not used soon.
const FAR: usize = 16;

pub(in crate::compile) struct LaunchSchedule {
    /// Kernels that compute single numbers from what the step starts with, such as Adam's bias corrections. They go
    /// first, in one launch.
    pub numbers: Vec<Launch<Buffer>>,
    /// All other launches, but for the updates of variables.
    pub body: Vec<Launch<Buffer>>,
}

impl LaunchSchedule {
    pub fn launches(&self) -> Vec<&Launch<Buffer>> {
        self.numbers.iter().chain(&self.body).collect()
    }
}

/// With `explains`, each launch gets the reasons why it is not fused with those that it reads from.
pub(in crate::compile) fn schedule(
    context: KernelContext<'_>,
    ops: &OpLowering,
    commits: &Commits,
    groups: &FusionGroups<'_>,
    explains: bool,
) -> LaunchSchedule {
    let trace = context.trace;
    // A realized node that only its own kernel reads stays in registers.
    let mut stored: HashSet<NodeId> = commits.reads.iter().copied().collect();
    for (id, group) in groups.groups.iter().enumerate() {
        stored.extend(group.reads.iter().filter(|&&node| groups.producer(node) != Some(id)));
    }

    let mut schedule = LaunchSchedule { numbers: Vec::new(), body: Vec::new() };
    for id in order(groups, &trace.dag) {
        let group @ FusionGroup { kind, level, guard, gemm, .. } = &groups.groups[id];
        let lowered = |node| ops.get(node).expect("a group starts at an op's first part");
        let finished = |launch| {
            let condition = |&node: &NodeId| Region { space: Buffer::of(trace, node), bytes: 0..1, written: false };
            let stops = if explains { groups.stops(id) } else { Vec::new() };
            Launch { guard: guard.iter().map(condition).collect(), stops, ..launch }
        };
        match *kind {
            GroupKind::Kernel { lanes, .. } => {
                let mut builder = context.builder(lanes, guard);
                for assignment in group.assignments() {
                    builder.add(assignment, stored.contains(&assignment.node));
                }
                let loads_own = builder.loads.iter().any(|&(node, _)| groups.producer(node) == Some(id));
                assert!(!loads_own, "a kernel takes what it computes from registers, not from memory");
                let launch = builder.finish(false);
                match *gemm {
                    Some(node) => schedule.body.push(finished(lowered(node).with_epilogue(&trace.dag, launch))),
                    None if lanes.elements() == 1 && *level == 0 => schedule.numbers.push(launch),
                    None => schedule.body.push(finished(launch)),
                }
            }
            GroupKind::Unfused(node) => {
                let op = lowered(node);
                schedule.body.extend(op.launches.iter().cloned().map(finished));
                let last = schedule.body.last_mut().expect("an op has launches");
                last.results.extend(op.results.iter().map(|&result| (result, guard.clone())));
            }
            GroupKind::ConcatDone | GroupKind::MergedInto(_) => {}
        }
    }
    schedule
}

/// The groups in a topological order that stays as close to the recording as it can. That keeps values short-lived,
/// since the user's program made them near their uses.
///
/// Some groups go as early as they can. Outputs and checks do, since they only end the lives of values. A collective and
/// the kernel before it do, so that it overlaps the work that follows; but not a gather, whose result is large. A coarse op whose result is much larger than its
/// operands, and is not used soon, goes as late as it can.
fn order(groups: &FusionGroups<'_>, dag: &Dag) -> Vec<GroupId> {
    let count = groups.groups.len();
    let mut waiting = vec![0_usize; count];
    (0..count).flat_map(|id| groups.users(id)).for_each(|user| waiting[user] += 1);
    let is_early = |op: &Op| op.is_collective() && *op != Collective::AllGather.into();
    let is_collective =
        |id: GroupId| matches!(groups.groups[id].kind, GroupKind::Unfused(node) if is_early(&dag[node].op));
    let is_urgent = |id: GroupId| match &groups.groups[id].kind {
        GroupKind::Kernel { assignments, .. } => {
            let mut destinations = assignments.iter().map(|(_, assignment)| assignment.to);
            destinations.all(|to| matches!(to, Destination::Check(_) | Destination::Copy(Buffer::Output(_))))
                || groups.users(id).any(is_collective)
        }
        _ => is_collective(id),
    };
    let grows = |group: &FusionGroup| {
        let read: usize = group.reads.iter().map(|&node| dag[node].bytes()).sum();
        let op = if let GroupKind::Unfused(node) = group.kind { Some(node) } else { group.gemm };
        op.is_some_and(|node| dag[node].bytes() >= (2 * read).max(LARGE_BYTES))
    };
    let priority = |id: GroupId| {
        let first_user = groups.users(id).min().filter(|&user| user > id + FAR && grows(&groups.groups[id]));
        Reverse(((!is_urgent(id), first_user.unwrap_or(id)), id))
    };
    let mut ready = BinaryHeap::from_iter((0..count).filter(|&id| waiting[id] == 0).map(priority));
    let mut order = Vec::with_capacity(count);
    while let Some(Reverse((_, id))) = ready.pop() {
        order.push(id);
        for user in groups.users(id) {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then(|| priority(user)));
        }
    }
    assert_eq!(order.len(), count, "fusion keeps the groups acyclic");
    order
}
