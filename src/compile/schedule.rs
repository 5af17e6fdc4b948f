//! Makes the launches, in an order in which they can run one by one.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::fuse::{Fuser, Group, GroupId, Task};
use super::guards::{self, Guard};
use super::lower::{Buffer, Sink, Source, Unit};
use super::realize::{is_fusible, realize};
use super::whole::{Wholes, memory};
use super::{FrameLayout, Launch, Region, STATUS_BYTES, Space, Target, Work, abreast, chain, commit, ranks, tables};
use crate::graph::{Dag, NodeId, Op, Trace, taken_flag};

/// The most arguments of one packed launch: half of the 32 KiB that CUDA allows a kernel.
const MAX_PACKED_ARGS: usize = 2048;

pub(super) fn launches(trace: &Trace, frame: &FrameLayout, target: Target, explains: bool) -> Vec<Launch<Buffer>> {
    let wholes = Wholes::new(trace, target);
    let mut realized = realize(trace);
    wholes.passed_views().for_each(|(view, result)| realized[view.index()] = view == result);
    let source = Source { trace, realized: &realized, snapshots: None };
    let commits = commit::arrange(source);
    let fuser = fuse(source, &commits.snapshots, &wholes);

    let mut stored: HashSet<NodeId> = commits.reads.into_iter().collect();
    for (id, group) in fuser.groups.iter().enumerate() {
        stored.extend(group.reads.iter().filter(|&&node| fuser.producer(node) != Some(id)));
    }

    // Kernels that only prepare single numbers from what the launch starts with go first, as one.
    let mut numbers = Vec::new();
    let mut body = Vec::new();
    for id in order(&fuser, &trace.dag) {
        let Group { task, level, guard, product, .. } = &fuser.groups[id];
        let guarded = |launch| {
            let condition = |&node: &NodeId| Region { space: Buffer::of(trace, node), bytes: 0..1, written: false };
            let stops = if explains { fuser.stops(id) } else { Vec::new() };
            Launch { guard: guard.iter().map(condition).collect(), stops, ..launch }
        };
        match task {
            Task::Kernel { lanes, units, .. } => {
                let mut units = units.clone();
                units.sort_by_key(|&(sequence, _)| sequence);
                let mut builder = source.builder(*lanes, guard);
                units.into_iter().for_each(|(_, unit)| builder.add(unit, stored.contains(&unit.node)));
                let loads_own = builder.loads.iter().any(|&(node, _)| fuser.producer(node) == Some(id));
                assert!(!loads_own, "a kernel takes what it computes from registers, not from memory");
                match (builder.finish(false), product) {
                    (launch, Some(product)) => body.push(guarded(wholes.after_product(*product, launch))),
                    (launch, _) if lanes.elements() == 1 && *level == 0 => numbers.push(launch),
                    (launch, _) => body.push(guarded(launch)),
                }
            }
            &Task::Whole(node) => {
                body.extend(wholes.launches(node).into_iter().map(guarded));
                let results = wholes.results(node).map(|unit| (unit, guard.clone()));
                body.last_mut().expect("a node has launches").results.extend(results);
            }
            Task::Joined | Task::MergedInto(_) => {}
        }
    }

    body = ranks::bucket(body);
    let verdict = ranks::verdict(&body);
    if target != Target::Cpu {
        body = chain::join(&trace.dag, body);
        // It runs work as early as it can, which would undo a recomputation.
        if !trace.dag.recomputes() {
            body = abreast::join(&trace.dag, body);
        }
    }

    let updates = commits.groups.iter().map(|(guard, units)| {
        let mut builder =
            Source { snapshots: Some(&commits.snapshots), ..source }.builder(units[0].lanes(trace), guard);
        units.iter().for_each(|&unit| builder.add(unit, true));
        builder.finish(true)
    });
    let upload = (!frame.upload.is_empty()).then(|| {
        let from = memory(Buffer::Fixed(Space::Host), frame.upload.clone(), false);
        Launch::new(
            Work::Upload,
            vec![from, memory(Buffer::Fixed(Space::Frame), 0..frame.upload.len(), true)],
            Vec::new(),
        )
    });
    let mut last = pack(updates);
    if !trace.checks.is_empty() || !verdict.is_empty() {
        let status = memory(Buffer::Fixed(Space::Host), 0..STATUS_BYTES, true);
        // On a GPU, a launch of its own would be one more branch.
        if let (Target::Sm(_), Some(Launch { work: Work::Kernels { reports, .. }, args, .. })) =
            (target, last.first_mut())
        {
            *reports = true;
            args.push(status);
        } else {
            last.insert(0, Launch::new(Work::Report, vec![status], Vec::new()));
        }
    }
    let mut all: Vec<_> = upload
        .into_iter()
        .chain(pack(numbers))
        .chain(body)
        .chain(verdict)
        .chain(tables::launches(trace))
        .chain(last)
        .collect();
    for launch in &mut all {
        launch.nodes.sort_unstable();
        launch.nodes.dedup();
    }
    all
}

fn fuse<'a>(source: Source<'a>, snapshots: &BTreeMap<NodeId, Guard>, wholes: &Wholes<'_>) -> Fuser<'a> {
    let trace = source.trace;
    let dag = &source.trace.dag;
    let mut fuser = Fuser::new(source);
    let guards = guards::of_nodes(trace);
    let passed = wholes.passed_views().collect();
    for (node, guard) in dag.ids().zip(&guards) {
        match &dag[node].op {
            _ if !source.realized[node.index()] => {}
            Op::Input(_) | Op::Scalar(_) | Op::Read(_) | Op::Constant(_) => {}
            Op::Concat { axis } => fuser.add_concat(node, *axis, guard, &passed),
            op if is_fusible(op) => fuser.add(Unit { node, sink: Sink::Own }, guard),
            _ if wholes.parts(node).is_empty() => {}
            _ => {
                let parts = wholes.parts(node);
                let launches = wholes.launches(node);
                let mut guard = guard.clone();
                parts.iter().for_each(|part| guards::weaken(&mut guard, &guards[part.index()]));
                let reads =
                    launches.iter().flat_map(Launch::regions).filter(|region| !region.written).filter_map(|region| {
                        match region.space {
                            Buffer::Node(operand) => Some(operand),
                            _ => None,
                        }
                    });
                match wholes.tiled(node) {
                    Some(_) => fuser.add_product(node, reads.collect(), &guard),
                    None => fuser.add_whole(&parts, reads.collect(), &guard),
                }
            }
        }
    }
    let checks = trace.checks.iter().enumerate().map(|(number, check)| (check.failed, Sink::Check(number)));
    let outputs =
        trace.outputs.iter().enumerate().map(|(number, &(_, node))| (node, Sink::Copy(Buffer::Output(number))));
    let by_name: HashMap<_, _> = trace.outputs.iter().map(|(port, node)| (&port.name, *node)).collect();
    let is_zero = |_, op: &Op| matches!(op, Op::Literal(value) if !value.is_true());
    for (node, sink) in checks.chain(outputs).filter(|&(node, _)| dag[node].count() > 0) {
        // A check behind a shut gate cannot fail, and an output is not read if that gate also shuts its flag.
        let (node, guard) = if let Sink::Copy(Buffer::Output(number)) = sink {
            let flag = by_name.get(&taken_flag(&trace.outputs[number].0.name));
            let conditions = flag.map(|&flag| guards::open(dag, flag, usize::MAX, is_zero).1).unwrap_or_default();
            guards::open(dag, node, usize::MAX, |condition, _| conditions.contains(&condition))
        } else {
            guards::open(dag, node, usize::MAX, is_zero)
        };
        fuser.add(Unit { node, sink }, &guard);
    }
    for (&node, guard) in snapshots {
        fuser.add(Unit { node, sink: Sink::Copy(Buffer::Snapshot(node)) }, guard);
    }
    fuser
}

/// The groups in a topological order that stays as close to the recording as it can. That keeps
/// values short-lived, since the user's program made them near their uses. Outputs and checks go as
/// soon as they can, since they only end lives. So does a collective, with the kernel before it, to overlap what follows.
fn order(fuser: &Fuser<'_>, dag: &Dag) -> Vec<GroupId> {
    let users =
        |id: GroupId| fuser.groups[id].users.iter().map(|&user| fuser.current(user)).filter(move |&user| user != id);
    let mut waiting = vec![0_usize; fuser.groups.len()];
    (0..fuser.groups.len()).flat_map(users).for_each(|user| waiting[user] += 1);
    let is_end = |(_, unit): &(usize, Unit)| matches!(unit.sink, Sink::Check(_) | Sink::Copy(Buffer::Output(_)));
    let is_collective =
        |id: GroupId| matches!(fuser.groups[id].task, Task::Whole(node) if matches!(dag[node].op, Op::Collective(_)));
    let rank = |id: GroupId| match &fuser.groups[id].task {
        Task::Kernel { units, .. } => (!units.iter().all(is_end) && !users(id).any(is_collective), id),
        _ => (!is_collective(id), id),
    };
    let mut ready: BTreeSet<_> = (0..waiting.len()).filter(|&id| waiting[id] == 0).map(rank).collect();
    let mut order = Vec::with_capacity(waiting.len());
    while let Some((_, id)) = ready.pop_first() {
        order.push(id);
        for user in users(id) {
            waiting[user] -= 1;
            ready.extend((waiting[user] == 0).then(|| rank(user)));
        }
    }
    assert_eq!(order.len(), waiting.len(), "fusion keeps the groups acyclic");
    order
}

/// Joins independent maps into as few launches as their arguments allow.
fn pack(launches: impl IntoIterator<Item = Launch<Buffer>>) -> Vec<Launch<Buffer>> {
    let mut packs: Vec<Launch<Buffer>> = Vec::new();
    for mut launch in launches {
        if let Some(pack) = packs.last_mut().filter(|pack| pack.args.len() + launch.args.len() <= MAX_PACKED_ARGS)
            && let (Work::Kernels { members, .. }, Work::Kernels { members: more, .. }) =
                (&mut pack.work, &mut launch.work)
        {
            members.append(more);
            pack.absorb(&mut launch);
        } else {
            packs.push(launch);
        }
    }
    packs
}
