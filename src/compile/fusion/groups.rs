//! The groups that become launches, and the rules by which an assignment joins one.
//!
//! An assignment joins a group if their loops fit together, and if it reads the group's values only at the position
//! where they are computed. Each group has a level above those of all that it depends on. An assignment joins only its
//! deepest dependencies, or groups of its own level. No path can leave such a group and come back to the assignment, so
//! the groups stay acyclic without any search.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use super::KernelContext;
use crate::base::SharedSort;
use crate::base::shape::Lanes;
use crate::compile::ir::own_position;
use crate::compile::memory::LARGE_BYTES;
use crate::compile::{
    Assignment, Buffer, Destination, FusionStop, Gemm, GeneratedGemm, Guard, Machine, PersistentTiling,
};
use crate::graph::{NodeId, Op, Round, View};

/// Bounds on a kernel, which keep it within a GPU's registers and shared memory.
pub(super) const LIMITS: KernelSize = KernelSize { values: 512, buffers: 64, reductions: 8, instructions: 0 };
/// How many recent readers of a buffer a new reader tries to share a kernel with.
const SIBLINGS_TRIED: usize = 4;

pub(in crate::compile) type GroupId = usize;

pub(in crate::compile) enum GroupKind {
    Kernel {
        lanes: Lanes,
        /// Each with a number that grows in the order in which they were added.
        assignments: Vec<(usize, Assignment)>,
        size: KernelSize,
    },
    /// A coarse op with launches of its own, by its first part.
    Unfused(NodeId),
    /// The moment at which all slices of a concat are written. It launches nothing.
    ConcatDone,
    MergedInto(GroupId),
}

#[derive(Clone, Copy)]
pub(in crate::compile) struct KernelSize {
    pub values: usize,
    pub buffers: usize,
    pub reductions: usize,
    /// For each element. Only the cost model bounds these.
    pub instructions: usize,
}

pub(in crate::compile) struct FusionGroup {
    pub kind: GroupKind,
    pub level: usize,
    pub guard: Guard,
    /// The latest round of recomputation that it depends on.
    pub(super) round: Round,
    /// The matmul whose generated GEMM its kernel starts with.
    pub gemm: Option<NodeId>,
    /// That GEMM, if it is a persistent one.
    pub(super) persistent: Option<(Gemm, PersistentTiling)>,
    /// Whether it is kept from a persistent GEMM: it makes a check, or it would fuse with a row kernel as well.
    pub(super) shuns_epilogues: bool,
    /// Whether it is a `slice_scatter` that overwrites its operand, which nothing may join.
    writes_in_place: bool,
    /// The realized nodes that it reads, some of which it may compute itself.
    pub reads: BTreeSet<NodeId>,
    /// Groups that depend on it. They may have been merged since.
    users: Vec<GroupId>,
}

impl FusionGroup {
    fn new(kind: GroupKind) -> Self {
        let reads = BTreeSet::new();
        Self {
            kind,
            level: 0,
            guard: Guard::new(),
            round: Round::NONE,
            gemm: None,
            persistent: None,
            shuns_epilogues: false,
            writes_in_place: false,
            reads,
            users: Vec::new(),
        }
    }

    pub(super) fn lanes(&self) -> Option<Lanes> {
        if let GroupKind::Kernel { lanes, .. } = self.kind { Some(lanes) } else { None }
    }

    /// What its kernel computes, with operands before their users.
    pub fn assignments(&self) -> Vec<Assignment> {
        let GroupKind::Kernel { assignments, .. } = &self.kind else { return Vec::new() };
        let mut sorted = assignments.clone();
        sorted.order_by_key(|&(sequence, _)| sequence);
        sorted.into_iter().map(|(_, assignment)| assignment).collect()
    }
}

pub(crate) struct FusionGroups<'a> {
    pub(super) context: KernelContext<'a>,
    pub(super) machine: Machine,
    pub(in crate::compile) groups: Vec<FusionGroup>,
    producers: HashMap<NodeId, GroupId>,
    pub(super) readers: HashMap<NodeId, Vec<GroupId>>,
    /// For each node, the latest round of recomputation that it depends on.
    rounds: Vec<Round>,
    /// For each node, whether elementwise ops lead from it to a reduction along rows.
    feeds_rows: Vec<bool>,
}

impl<'a> FusionGroups<'a> {
    pub(super) fn new(context: KernelContext<'a>, machine: Machine) -> Self {
        let dag = &context.trace.dag;
        let mut rounds = Vec::<Round>::new();
        for id in dag.ids() {
            rounds.push(dag.operands(id).iter().map(|operand| rounds[operand.index()]).fold(dag[id].round, Round::max));
        }
        let mut feeds_rows = vec![false; dag.len()];
        for id in dag.ids().rev() {
            let feeds = match &dag[id].op {
                Op::Reduce { .. } => Assignment::realized(id).lanes(dag).inner == 1,
                op => feeds_rows[id.index()] && (op.is_elementwise() || *op == Op::View(View::Reshape)),
            };
            dag.operands(id).iter().for_each(|operand| feeds_rows[operand.index()] |= feeds);
        }
        Self {
            context,
            machine,
            groups: Vec::new(),
            producers: HashMap::new(),
            readers: HashMap::new(),
            rounds,
            feeds_rows,
        }
    }

    /// The loops and the assignments of each fused kernel.
    pub fn kernels(&self) -> impl Iterator<Item = (Lanes, Vec<Assignment>)> {
        self.groups.iter().filter_map(|group| Some((group.lanes()?, group.assignments())))
    }

    /// The group that `id` has become part of.
    pub(super) fn current(&self, mut id: GroupId) -> GroupId {
        while let GroupKind::MergedInto(other) = self.groups[id].kind {
            id = other;
        }
        id
    }

    pub(in crate::compile) fn producer(&self, node: NodeId) -> Option<GroupId> {
        self.producers.get(&node).map(|&id| self.current(id))
    }

    /// The other groups that depend on `id`, some of them more than once.
    pub(in crate::compile) fn users(&self, id: GroupId) -> impl Iterator<Item = GroupId> {
        self.groups[id].users.iter().map(|&user| self.current(user)).filter(move |&user| user != id)
    }

    /// Adds the parts of a coarse op that has launches of its own, which read these realized nodes.
    pub(super) fn add_unfused(&mut self, parts: &[NodeId], mut reads: BTreeSet<NodeId>, guard: &[NodeId]) {
        reads.extend(guard);
        let id = self.push(GroupKind::Unfused(parts[0]), &self.producers_of(&reads), reads, guard);
        self.producers.extend(parts.iter().map(|&part| (part, id)));
    }

    /// Adds a generated GEMM that reads these realized nodes. It starts a kernel, which maps of its result may join.
    pub(super) fn add_generated_gemm(
        &mut self,
        node: NodeId,
        generated: &GeneratedGemm,
        mut reads: BTreeSet<NodeId>,
        guard: &[NodeId],
    ) {
        reads.extend(guard);
        let size = KernelSize { values: 8, buffers: 1, reductions: 0, instructions: 0 };
        let id = self.push_kernel(Assignment::realized(node), size, &self.producers_of(&reads), reads, guard);
        self.groups[id].gemm = Some(node);
        self.groups[id].persistent = generated.persistent().map(|tiling| (generated.gemm, tiling));
        self.producers.insert(node, id);
    }

    /// Adds a concat, which has no kernel. Each operand is written into its slice by the kernel that computes it, or by
    /// the launch of the coarse op that `written_by_ops` gives for it.
    pub(super) fn add_concat(
        &mut self,
        concat: NodeId,
        axis: usize,
        guard: &[NodeId],
        written_by_ops: &HashMap<NodeId, NodeId>,
    ) {
        let dag = &self.context.trace.dag;
        let mut start = 0;
        let mut writers = Vec::new();
        for node in dag.operands(concat) {
            let assignment = Assignment { node, to: Destination::ConcatSlice { concat, axis, start } };
            writers.push(match written_by_ops.get(&node) {
                Some(result) => self.producers[result],
                None => self.place(assignment, guard, writers.last().copied()),
            });
            start += dag[node].shape[axis];
        }
        let writers = writers.into_iter().map(|id| self.current(id)).collect();
        let id = self.push(GroupKind::ConcatDone, &writers, BTreeSet::new(), guard);
        self.producers.insert(concat, id);
    }

    /// Adds a `slice_scatter` that overwrites its operand. It waits for the operand's other users, each of which is
    /// materialized by the next node.
    pub(super) fn add_in_place_scatter(&mut self, scatter: NodeId, guard: &[NodeId]) {
        let trace = self.context.trace;
        let operands = trace.dag.operands(scatter);
        let reads: BTreeSet<_> = operands.iter().chain(guard).copied().collect();
        let readers = trace.dag.users(operands[0]).filter(|&user| user != scatter);
        let mut dependencies =
            self.producers_of(&readers.flat_map(|user| trace.dag.users(user).chain([user])).collect());
        dependencies.extend(self.producers_of(&reads));
        let to = Destination::Slice { buffer: Buffer::of(trace, scatter), scatter };
        let id = self.push_kernel(Assignment { node: operands[1], to }, LIMITS, &dependencies, reads, guard);
        self.groups[id].writes_in_place = true;
        self.producers.insert(scatter, id);
    }

    pub(super) fn add(&mut self, assignment: Assignment, guard: &[NodeId]) {
        let id = self.place(assignment, guard, None);
        if assignment.to == Destination::Realized {
            self.producers.insert(assignment.node, id);
        }
    }

    /// Puts an assignment into the kernel of its producers, or else of a sibling, or else into a new one.
    fn place(&mut self, assignment: Assignment, guard: &[NodeId], previous_slice: Option<GroupId>) -> GroupId {
        let dag = &self.context.trace.dag;
        let lanes = assignment.lanes(dag);
        let probe = self.context.probe(assignment, lanes, guard);
        let reads: BTreeSet<_> = probe.loads.iter().map(|&(node, _)| node).collect();
        let dependencies = self.producers_of(&reads);
        // Siblings gain by sharing a read of full size. Single numbers that wait for nothing are packed anyway, and
        // each does better in a block of its own.
        let full_size = lanes.elements().max(if dependencies.is_empty() { 2 } else { 1 });
        let full_reads: Vec<_> = reads.iter().copied().filter(|&node| dag[node].count() >= full_size).collect();
        let reduces = assignment.to == Destination::Realized && matches!(dag[assignment.node].op, Op::Reduce { .. });
        let [values, instructions] = [probe.kernel().values.len(), probe.kernel().instructions()];
        let size = KernelSize { values, buffers: 1, reductions: reduces.into(), instructions };

        let alone = self.push_kernel(assignment, size, &dependencies, reads, guard);
        self.groups[alone].shuns_epilogues =
            self.feeds_rows[assignment.node.index()] || matches!(assignment.to, Destination::Check(_));
        let is_copy = dag[assignment.node].op == Op::Materialize && dag[assignment.node].bytes() >= LARGE_BYTES;
        if let Some(id) = is_copy.then(|| self.join_deeper_reader(alone, &full_reads)).flatten() {
            return id;
        }
        let mut id = self.join_producers(alone, assignment, &dependencies);
        if id == alone {
            let previous_slice = previous_slice.map(|other| self.current(other));
            id = self.join_sibling(alone, &full_reads, previous_slice.filter(|other| !dependencies.contains(other)));
        } else if reduces && lanes.inner > 1 {
            // Column reductions that each have a producer of their own can still share a pass over memory.
            let reads =
                Vec::from_iter(self.groups[id].reads.iter().copied().filter(|&node| dag[node].count() >= full_size));
            id = self.join_sibling(id, &reads, None);
        }
        for node in full_reads {
            let readers = self.readers.entry(node).or_default();
            readers.extend((readers.last() != Some(&id)).then_some(id));
        }
        id
    }

    /// Producer-consumer fusion: merges a new group with those of its deepest dependencies that allow it.
    fn join_producers(&mut self, alone: GroupId, assignment: Assignment, dependencies: &BTreeSet<GroupId>) -> GroupId {
        let level = self.groups[alone].level;
        let mut deepest: Vec<_> =
            dependencies.iter().copied().filter(|&other| self.groups[other].level + 1 == level).collect();
        // Reductions go first: they fix the loops, in which maps of two sizes can then find a place.
        deepest.order_by_key(|&other| self.groups[other].lanes().is_none_or(|lanes| lanes.len <= 1));
        let mut id = alone;
        let mut waits_for_one = false;
        for other in deepest {
            let fit = self.fit(id, other).ok().filter(|_| !self.leaves_to_rows(alone, other));
            match fit.filter(|&lanes| self.reads_at_own_position(assignment, other, lanes)) {
                Some(lanes) => id = self.merge(id, other, lanes),
                None => waits_for_one = true,
            }
        }
        if id != alone && waits_for_one {
            self.raise(id, level);
        }
        id
    }

    /// Sibling fusion: merges a new group with one of its level that shares a read, or that writes the concat's slice
    /// before it.
    fn join_sibling(&mut self, alone: GroupId, reads: &[NodeId], previous_slice: Option<GroupId>) -> GroupId {
        let level = self.groups[alone].level;
        // Every user of a concat waits for all slices, so one slice loses nothing by waiting for another.
        let slice =
            previous_slice.filter(|&other| self.groups[other].level >= level || self.groups[other].users.is_empty());
        let readers = reads.iter().filter_map(|node| self.readers.get(node));
        let readers = readers.flat_map(|ids| ids.iter().rev().take(SIBLINGS_TRIED)).map(|&other| self.current(other));
        let mut siblings = slice.into_iter().chain(readers.filter(|&other| self.groups[other].level == level));
        let Some((other, lanes)) = siblings.find_map(|other| Some((other, self.fit_as_siblings(alone, other)?))) else {
            return alone;
        };
        drop(siblings);
        let id = self.merge(alone, other, lanes);
        self.raise(id, level.max(self.groups[id].level));
        id
    }

    /// Lets the last reader of a new group's operands compute it too, or else leaves it by itself, if that reader is deeper. The
    /// `activations` pass relies on this.
    fn join_deeper_reader(&mut self, alone: GroupId, reads: &[NodeId]) -> Option<GroupId> {
        let reader = self.current(*self.readers.get(reads.last()?)?.last()?);
        let level = self.groups[reader].level;
        (level > self.groups[alone].level).then_some(())?;
        if let GroupKind::Kernel { size, .. } = &mut self.groups[alone].kind {
            // It shares all but its last ops.
            size.instructions = size.instructions.min(3);
        }
        Some(self.fit(alone, reader).map_or(alone, |lanes| self.merge(alone, reader, lanes)))
    }

    /// The loops of a kernel that holds both groups, if there is one.
    fn fit(&self, reader: GroupId, writer: GroupId) -> Result<Lanes, FusionStop> {
        let first = &self.groups[reader];
        let second = &self.groups[writer];
        if matches!(second.kind, GroupKind::ConcatDone) {
            return Err(FusionStop::Concat);
        }
        let GroupKind::Kernel { lanes: a, size: a_size, .. } = first.kind else { return Err(FusionStop::UnfusedOp) };
        let GroupKind::Kernel { lanes: b, size: b_size, .. } = second.kind else { return Err(FusionStop::UnfusedOp) };
        if first.writes_in_place || second.writes_in_place {
            return Err(FusionStop::InPlace);
        }
        // Work under one guard cannot share a kernel with other work, nor with what decides that guard.
        if first.guard != second.guard {
            return Err(FusionStop::Guard);
        }
        // Recomputed work that joined an earlier kernel would be kept in memory from then on.
        if first.round != second.round {
            return Err(FusionStop::Round);
        }
        let gemms = [first, second].iter().filter(|group| group.gemm.is_some()).count();
        if gemms == 2 || (gemms == 1 && a != b) {
            return Err(FusionStop::Gemm);
        }
        if let Some((gemm, tiling)) = first.persistent.or(second.persistent) {
            let instructions = a_size.instructions + b_size.instructions;
            let pays = self.machine.gpu().is_some_and(|gpu| gpu.epilogue_pays(&gemm, tiling, instructions));
            if !pays || first.shuns_epilogues || second.shuns_epilogues {
                return Err(FusionStop::Gemm);
            }
        }
        // A map fits into a reduction's loops if it has one element for each point, or for each step of each point.
        let holds =
            |outer: Lanes, map: Lanes| map.len == 1 && [outer.points(), outer.elements()].contains(&map.points());
        let nested = [(a, b), (b, a)].into_iter().find(|&(outer, inner)| outer == inner || holds(outer, inner));
        let (lanes, _) = nested.ok_or(FusionStop::Loops { writer: b, reader: a })?;

        let is_external = |node: &&NodeId| self.producer(**node).is_none_or(|id| id != reader && id != writer);
        let loads = || first.reads.union(&second.reads).filter(is_external).count();
        let is_small = a_size.values + b_size.values <= LIMITS.values
            && a_size.reductions + b_size.reductions <= LIMITS.reductions
            && a_size.buffers + b_size.buffers + loads() <= LIMITS.buffers;
        if !is_small {
            return Err(FusionStop::Size);
        }
        if self.allows_loops(reader, lanes) && self.allows_loops(writer, lanes) {
            Ok(lanes)
        } else {
            Err(FusionStop::Elements)
        }
    }

    /// Like `fit`, for groups that only share their reads. A map gains too little from that to give up its own loops
    /// for those of a column kernel.
    fn fit_as_siblings(&self, a: GroupId, b: GroupId) -> Option<Lanes> {
        let lanes = self.fit(a, b).ok().filter(|_| a != b)?;
        (lanes.inner == 1 || [a, b].iter().all(|&id| self.groups[id].lanes() == Some(lanes))).then_some(lanes)
    }

    /// Whether a group's assignments still read each other at their own position under other loops. An index that
    /// simplifies to the position in a map need not do so once the position has two counters.
    fn allows_loops(&self, id: GroupId, wanted: Lanes) -> bool {
        let GroupKind::Kernel { lanes, assignments, .. } = &self.groups[id].kind else { return false };
        *lanes == wanted
            || assignments.len() == 1
            || assignments.iter().all(|&(_, assignment)| self.reads_at_own_position(assignment, id, wanted))
    }

    /// Whether, in these loops, `assignment` takes each value of `group` from the iteration that computes it. The epilogue of
    /// a persistent GEMM can also take any result of its own row of the tile.
    pub(super) fn reads_at_own_position(&self, assignment: Assignment, group: GroupId, lanes: Lanes) -> bool {
        let dag = &self.context.trace.dag;
        let FusionGroup { gemm: matmul, persistent, .. } = self.groups[group];
        let mut loads = self.context.probe(assignment, lanes, &[]).loads.into_iter();
        loads.all(|(node, index)| {
            let own = || own_position(lanes, dag[node].count()).0;
            let is_in_tile = |(gemm, tiling): (Gemm, PersistentTiling)| tiling.has_in_one_row(&gemm, [&index, &own()]);
            self.producer(node) != Some(group)
                || index == own()
                || (matmul == Some(node) && persistent.is_some_and(is_in_tile))
        })
    }

    /// For each node that a finished group takes from another, why the two have stayed apart.
    pub(in crate::compile) fn stops(&self, id: GroupId) -> Vec<(NodeId, FusionStop)> {
        let reader = &self.groups[id];
        let reason = |writer: GroupId| match self.fit(id, writer) {
            Err(stop) => stop,
            Ok(_) if reader.gemm.is_some() => FusionStop::Gemm,
            Ok(lanes) if !reader.assignments().iter().all(|&own| self.reads_at_own_position(own, writer, lanes)) => {
                FusionStop::Elements
            }
            Ok(_) if self.groups[writer].level + 1 < reader.level => FusionStop::Depth,
            Ok(_) => FusionStop::Order,
        };
        let mut reasons = HashMap::new();
        let stops = reader.reads.iter().filter_map(|&node| {
            let writer = self.producer(node).filter(|&writer| writer != id)?;
            Some((node, *reasons.entry(writer).or_insert_with(|| reason(writer))))
        });
        stops.collect()
    }

    /// Moves group `from` into group `into`, whose level stays.
    pub(super) fn merge(&mut self, from: GroupId, into: GroupId, merged_lanes: Lanes) -> GroupId {
        let mut moved = std::mem::replace(&mut self.groups[from], FusionGroup::new(GroupKind::MergedInto(into)));
        let kept = &mut self.groups[into];
        kept.gemm = kept.gemm.or(moved.gemm);
        kept.persistent = kept.persistent.or(moved.persistent);
        kept.shuns_epilogues |= moved.shuns_epilogues;
        kept.reads.append(&mut moved.reads);
        kept.users.append(&mut moved.users);
        if let GroupKind::Kernel { lanes, assignments, size } = &mut kept.kind
            && let GroupKind::Kernel { assignments: more, size: added, .. } = moved.kind
        {
            *lanes = merged_lanes;
            assignments.extend(more);
            size.values += added.values;
            size.buffers += added.buffers;
            size.reductions += added.reductions;
            size.instructions += added.instructions;
        }
        into
    }

    /// Lifts a group to `level`, and its users above it.
    fn raise(&mut self, id: GroupId, level: usize) {
        let mut pending = BinaryHeap::from([Reverse((level, id))]);
        while let Some(Reverse((level, id))) = pending.pop() {
            if self.groups[id].level < level {
                self.groups[id].level = level;
                pending.extend(self.users(id).map(|user| Reverse((level + 1, user))));
            }
        }
    }

    pub(super) fn producers_of(&self, nodes: &BTreeSet<NodeId>) -> BTreeSet<GroupId> {
        nodes.iter().filter_map(|&node| self.producer(node)).collect()
    }

    /// Adds a kernel of one assignment.
    fn push_kernel(
        &mut self,
        assignment: Assignment,
        size: KernelSize,
        dependencies: &BTreeSet<GroupId>,
        reads: BTreeSet<NodeId>,
        guard: &[NodeId],
    ) -> GroupId {
        let lanes = assignment.lanes(&self.context.trace.dag);
        let kind = GroupKind::Kernel { lanes, assignments: vec![(self.groups.len(), assignment)], size };
        let id = self.push(kind, dependencies, reads, guard);
        self.groups[id].round = self.rounds[assignment.node.index()];
        id
    }

    fn push(
        &mut self,
        kind: GroupKind,
        dependencies: &BTreeSet<GroupId>,
        reads: BTreeSet<NodeId>,
        guard: &[NodeId],
    ) -> GroupId {
        let id = self.groups.len();
        let level = dependencies.iter().map(|&other| self.groups[other].level + 1).max().unwrap_or(0);
        dependencies.iter().for_each(|&other| self.groups[other].users.push(id));
        self.groups.push(FusionGroup { level, guard: guard.into(), reads, ..FusionGroup::new(kind) });
        id
    }
}
