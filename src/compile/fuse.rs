//! Groups units into kernels.
//!
//! A unit joins a group if their loops fit together and it reads the group's values only at the
//! position where they are computed. Each group has a *level* above that of everything it depends
//! on. A unit joins only its deepest dependencies, or groups beside it; no path can leave such a
//! group and come back to the unit, so the groups stay acyclic without any search.

use std::collections::{BTreeSet, HashMap};

use super::guards::Guard;
use super::kernel::own_position;
use super::lower::{Sink, Source, Unit};
use crate::base::shape::Lanes;
use crate::graph::{NodeId, Op};

/// Bounds on a kernel, which keep it within a GPU's registers and shared memory.
const LIMITS: Size = Size { values: 512, buffers: 64, reductions: 8 };
/// How many recent readers of a buffer a new reader tries to share a kernel with.
const SIBLINGS: usize = 4;

pub(super) type GroupId = usize;

/// Why a value goes through memory from one launch to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stop {
    /// One of the two has a launch of its own.
    Whole,
    /// One of the two starts with a product, which only maps of its result can join.
    Product,
    Concat,
    Guard,
    Round,
    /// The loops of the writer and of the reader.
    Loops(Lanes, Lanes),
    Size,
    /// The reader takes elements from other places than where it is.
    Elements,
    /// The reader also depends on a deeper group.
    Depth,
    /// They fit as they have ended up, but did not when each unit was placed.
    Order,
}

pub(super) enum Task {
    Kernel {
        lanes: Lanes,
        units: Vec<(usize, Unit)>,
        size: Size,
    },
    /// A node with launches of its own, which its other parts share.
    Whole(NodeId),
    /// The moment at which all pieces of a concat are written. It launches nothing.
    Joined,
    MergedInto(GroupId),
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    values: usize,
    buffers: usize,
    reductions: usize,
}

pub(super) struct Group {
    pub task: Task,
    pub level: usize,
    pub guard: Guard,
    /// The latest round of recomputation that it depends on.
    round: u32,
    /// The generated product that its kernel starts with.
    pub product: Option<NodeId>,
    /// The realized nodes that it reads, some of which it may compute itself.
    pub reads: BTreeSet<NodeId>,
    /// Groups that depend on it. They may have been merged since.
    pub users: Vec<GroupId>,
}

pub(super) struct Fuser<'a> {
    source: Source<'a>,
    pub groups: Vec<Group>,
    producers: HashMap<NodeId, GroupId>,
    readers: HashMap<NodeId, Vec<GroupId>>,
    /// For each node, the latest round of recomputation that it depends on.
    rounds: Vec<u32>,
}

impl<'a> Fuser<'a> {
    pub fn new(source: Source<'a>) -> Self {
        let dag = &source.trace.dag;
        let mut rounds = Vec::<u32>::new();
        for id in dag.ids() {
            rounds.push(dag.operands(id).iter().fold(dag[id].origin.pass.round, |own, x| own.max(rounds[x.index()])));
        }
        Self { source, groups: Vec::new(), producers: HashMap::new(), readers: HashMap::new(), rounds }
    }

    /// The group that `id` has become part of.
    pub fn current(&self, mut id: GroupId) -> GroupId {
        while let Task::MergedInto(other) = self.groups[id].task {
            id = other;
        }
        id
    }

    pub fn producer(&self, node: NodeId) -> Option<GroupId> {
        self.producers.get(&node).map(|&id| self.current(id))
    }

    /// Adds nodes that share launches of their own, which read these realized nodes.
    pub fn add_whole(&mut self, parts: &[NodeId], mut reads: BTreeSet<NodeId>, guard: &[NodeId]) {
        reads.extend(guard);
        let id = self.open(Task::Whole(parts[0]), &self.producers_of(&reads), reads, guard);
        self.producers.extend(parts.iter().map(|&part| (part, id)));
    }

    /// Adds a generated product that reads these realized nodes. It starts a kernel, which maps of its result may join.
    pub fn add_product(&mut self, node: NodeId, mut reads: BTreeSet<NodeId>, guard: &[NodeId]) {
        reads.extend(guard);
        let unit = Unit { node, sink: Sink::Own };
        let size = Size { values: 8, buffers: 1, reductions: 0 };
        let task = Task::Kernel { lanes: unit.lanes(self.source.trace), units: vec![(self.groups.len(), unit)], size };
        let id = self.open(task, &self.producers_of(&reads), reads, guard);
        (self.groups[id].round, self.groups[id].product) = (self.rounds[node.index()], Some(node));
        self.producers.insert(node, id);
    }

    /// Adds a concat. Each operand is written into its place by a kernel that computes it, or else by the
    /// launch of the node that `passed` gives for it.
    pub fn add_concat(&mut self, concat: NodeId, axis: usize, guard: &[NodeId], passed: &HashMap<NodeId, NodeId>) {
        let dag = &self.source.trace.dag;
        let mut start = 0;
        let mut pieces = Vec::new();
        for node in dag.operands(concat) {
            pieces.push(match passed.get(&node) {
                Some(result) => self.producers[result],
                None => {
                    self.place(Unit { node, sink: Sink::Piece { concat, axis, start } }, guard, pieces.last().copied())
                }
            });
            start += dag[node].shape[axis];
        }
        let pieces = pieces.into_iter().map(|id| self.current(id)).collect();
        let id = self.open(Task::Joined, &pieces, BTreeSet::new(), guard);
        self.producers.insert(concat, id);
    }

    pub fn add(&mut self, unit: Unit, guard: &[NodeId]) {
        let id = self.place(unit, guard, None);
        if unit.sink == Sink::Own {
            self.producers.insert(unit.node, id);
        }
    }

    fn place(&mut self, unit: Unit, guard: &[NodeId], previous_piece: Option<GroupId>) -> GroupId {
        let dag = &self.source.trace.dag;
        let lanes = unit.lanes(self.source.trace);
        let probe = self.source.probe(unit, lanes, guard);
        let reads: BTreeSet<_> = probe.loads.iter().map(|&(node, _)| node).collect();
        // Single numbers that wait for nothing are packed anyway, and each does better in a block of its own.
        let dependencies = self.producers_of(&reads);
        let least = lanes.elements().max(if dependencies.is_empty() { 2 } else { 1 });
        let large: Vec<_> = reads.iter().copied().filter(|&node| dag[node].count() >= least).collect();
        let reduces = unit.sink == Sink::Own && matches!(dag[unit.node].op, Op::Reduce { .. });
        let size = Size { values: probe.value_count(), buffers: 1, reductions: reduces.into() };

        let alone = self.open(
            Task::Kernel { lanes, units: vec![(self.groups.len(), unit)], size },
            &dependencies,
            reads,
            guard,
        );
        self.groups[alone].round = self.rounds[unit.node.index()];
        let mut id = self.join_producers(alone, unit, &dependencies);
        if id == alone {
            let level = self.groups[id].level;
            // Every user of a concat waits for all pieces, so a piece loses nothing by waiting for another.
            let piece = previous_piece.map(|other| self.current(other)).filter(|other| !dependencies.contains(other));
            let piece = piece.filter(|&other| self.groups[other].level >= level || self.groups[other].users.is_empty());
            let readers =
                large.iter().filter_map(|node| self.readers.get(node)).flat_map(|ids| ids.iter().rev().take(SIBLINGS));
            let beside = readers.map(|&other| self.current(other)).filter(|&other| self.groups[other].level == level);
            let sibling = piece.into_iter().chain(beside).find_map(|other| Some((other, self.fit_beside(id, other)?)));
            if let Some((other, lanes)) = sibling {
                id = self.merge(id, other, lanes);
                self.raise(id, level.max(self.groups[id].level));
            }
        }
        large.into_iter().for_each(|node| self.readers.entry(node).or_default().push(id));
        id
    }

    /// Merges a new group of one unit with those of its deepest dependencies that allow it.
    fn join_producers(&mut self, mut id: GroupId, unit: Unit, dependencies: &BTreeSet<GroupId>) -> GroupId {
        let alone = id;
        let level = self.groups[id].level;
        let mut deepest: Vec<_> =
            dependencies.iter().copied().filter(|&other| self.groups[other].level + 1 == level).collect();
        // Reductions go first: they fix the loops, in which maps of two sizes can then find a place.
        deepest.sort_by_key(|&other| !matches!(self.groups[other].task, Task::Kernel { lanes, .. } if lanes.len > 1));
        let mut waits = false;
        for other in deepest {
            match self.fit(id, other).ok().filter(|&lanes| self.reads_in_place(unit, other, lanes)) {
                Some(lanes) => id = self.merge(id, other, lanes),
                None => waits = true,
            }
        }
        if id != alone && waits {
            self.raise(id, level);
        }
        id
    }

    /// The loops of a kernel that holds both groups, if there is one.
    fn fit(&self, a: GroupId, b: GroupId) -> Result<Lanes, Stop> {
        let first = &self.groups[a];
        let second = &self.groups[b];
        let (Task::Kernel { lanes: x, size: own, .. }, Task::Kernel { lanes: y, size: other, .. }) =
            (&first.task, &second.task)
        else {
            return Err(if matches!(second.task, Task::Joined) { Stop::Concat } else { Stop::Whole });
        };
        // Work under one guard cannot share a kernel with other work, nor with what decides that guard.
        if first.guard != second.guard {
            return Err(Stop::Guard);
        }
        // Recomputed work that joined an earlier kernel would be stored from then on after all.
        if first.round != second.round {
            return Err(Stop::Round);
        }
        let products = [first, second].map(|group| group.product.is_some());
        if products == [true; 2] || (products.contains(&true) && x != y) {
            return Err(Stop::Product);
        }
        let holds =
            |outer: &Lanes, map: &Lanes| map.len == 1 && [outer.points(), outer.elements()].contains(&map.points());
        let nested = [(x, y), (y, x)].into_iter().find(|&(outer, inner)| outer == inner || holds(outer, inner));
        let lanes = *nested.ok_or(Stop::Loops(*y, *x))?.0;
        let outside = |node: &&NodeId| self.producer(**node).is_none_or(|producer| producer != a && producer != b);
        let is_small = own.values + other.values <= LIMITS.values
            && own.reductions + other.reductions <= LIMITS.reductions
            && own.buffers + other.buffers + first.reads.union(&second.reads).filter(outside).count() <= LIMITS.buffers;
        if !is_small {
            return Err(Stop::Size);
        }
        if self.survives(a, lanes) && self.survives(b, lanes) { Ok(lanes) } else { Err(Stop::Elements) }
    }

    /// For each node that a finished group takes from another, why the two have stayed apart.
    pub fn stops(&self, id: GroupId) -> Vec<(NodeId, Stop)> {
        let reader = &self.groups[id];
        let mut known = HashMap::new();
        let reason = |producer: GroupId| match (self.fit(id, producer), &reader.task) {
            (Err(stop), _) => stop,
            _ if reader.product.is_some() => Stop::Product,
            (Ok(lanes), Task::Kernel { units, .. })
                if !units.iter().all(|&(_, unit)| self.reads_in_place(unit, producer, lanes)) =>
            {
                Stop::Elements
            }
            _ if self.groups[producer].level + 1 < reader.level => Stop::Depth,
            _ => Stop::Order,
        };
        let others =
            reader.reads.iter().filter_map(|&node| Some((node, self.producer(node).filter(|&other| other != id)?)));
        others.map(|(node, producer)| (node, *known.entry(producer).or_insert_with(|| reason(producer)))).collect()
    }

    /// Whether a group's units still read each other in place under other loops. An index that came
    /// out as the position itself in a map need not do so once that position has two counters.
    fn survives(&self, id: GroupId, wanted: Lanes) -> bool {
        let Task::Kernel { lanes, units, .. } = &self.groups[id].task else { return false };
        *lanes == wanted || units.len() == 1 || units.iter().all(|&(_, unit)| self.reads_in_place(unit, id, wanted))
    }

    /// Like `fit`, for groups that only share their reads. A map gains too little from that to give
    /// up its own loops for those of a column kernel.
    fn fit_beside(&self, a: GroupId, b: GroupId) -> Option<Lanes> {
        let has =
            |id: GroupId, wanted: Lanes| matches!(self.groups[id].task, Task::Kernel { lanes, .. } if lanes == wanted);
        self.fit(a, b).ok().filter(|&lanes| a != b && (lanes.inner == 1 || (has(a, lanes) && has(b, lanes))))
    }

    fn reads_in_place(&self, unit: Unit, group: GroupId, lanes: Lanes) -> bool {
        let dag = &self.source.trace.dag;
        let loads = self.source.probe(unit, lanes, &[]).loads;
        loads.iter().all(|(node, index)| {
            self.producer(*node) != Some(group) || *index == own_position(lanes, dag[*node].count()).0
        })
    }

    /// Moves group `from` into group `into`, whose level stays.
    fn merge(&mut self, from: GroupId, into: GroupId, merged: Lanes) -> GroupId {
        let gone = Group {
            task: Task::MergedInto(into),
            level: 0,
            guard: Guard::new(),
            round: 0,
            product: None,
            reads: BTreeSet::new(),
            users: Vec::new(),
        };
        let mut moved = std::mem::replace(&mut self.groups[from], gone);
        let kept = &mut self.groups[into];
        kept.product = kept.product.or(moved.product);
        kept.reads.append(&mut moved.reads);
        kept.users.append(&mut moved.users);
        if let (Task::Kernel { lanes, units, size }, Task::Kernel { units: more, size: added, .. }) =
            (&mut kept.task, moved.task)
        {
            *lanes = merged;
            units.extend(more);
            size.values += added.values;
            size.buffers += added.buffers;
            size.reductions += added.reductions;
        }
        into
    }

    /// Lifts a group to `level`, and its users above it.
    fn raise(&mut self, id: GroupId, level: usize) {
        let mut pending = BTreeSet::from([(level, id)]);
        while let Some((level, id)) = pending.pop_first() {
            if self.groups[id].level < level {
                self.groups[id].level = level;
                let users = self.groups[id].users.iter().map(|&user| self.current(user));
                pending.extend(users.filter(|&user| user != id).map(|user| (level + 1, user)));
            }
        }
    }

    fn producers_of(&self, nodes: &BTreeSet<NodeId>) -> BTreeSet<GroupId> {
        nodes.iter().filter_map(|&node| self.producer(node)).collect()
    }

    fn open(
        &mut self,
        task: Task,
        dependencies: &BTreeSet<GroupId>,
        reads: BTreeSet<NodeId>,
        guard: &[NodeId],
    ) -> GroupId {
        let id = self.groups.len();
        let level = dependencies.iter().map(|&other| self.groups[other].level + 1).max().unwrap_or(0);
        dependencies.iter().for_each(|&other| self.groups[other].users.push(id));
        self.groups.push(Group { task, level, guard: guard.into(), round: 0, product: None, reads, users: Vec::new() });
        id
    }
}
