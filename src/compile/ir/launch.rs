//! A launch: one kernel, library call or copy, with the bytes that it reads and writes.

use smallvec::SmallVec;

use super::{Arg, Buffer, GeneratedGemmArgs, KernelSequence, Region, Space, Work, map_lanes};
use crate::base::shape::Lanes;
use crate::graph::{Cost, Dag, NodeId, Op, Round};

/// Conditions of `when` blocks, outermost first, that must all hold for some work to be needed.
pub(crate) type Guard = SmallVec<[NodeId; 2]>;

/// `S` is [`Buffer`] until memory is placed.
#[derive(Clone, Debug)]
pub(crate) struct Launch<S = Space> {
    pub work: Work,
    pub args: Vec<Arg<S>>,
    /// Booleans. If any is false, the launch may be skipped.
    pub guard: Vec<Region<S>>,
    /// The numbers of the checks that it makes.
    pub checks: Vec<usize>,
    /// The nodes that it computes, in order.
    pub nodes: Vec<NodeId>,
    /// What it stores or checks, each only if its guard holds.
    pub results: Vec<(Assignment, Guard)>,
    /// The cost of the coarse ops that it computes. [`cost`](Self::cost) adds that of its fused kernels.
    pub op_cost: Cost,
    /// What each of its [`regions`](Self::regions) holds, once memory is placed.
    pub buffers: Vec<Buffer>,
    /// For nodes that it reads from another launch, why the two are not fused. Only an explained plan has these.
    pub stops: Vec<(NodeId, FusionStop)>,
    /// Set for a commit that a replay can bypass: each buffer that it copies, with the number of its variable.
    pub bypassed: Vec<(Buffer, usize)>,
    /// Whether it repeats an earlier launch, whose results were dropped to fit a memory budget. It then lists no `results`.
    pub is_repeat: bool,
    /// The launches that it waits for.
    pub after: Vec<usize>,
    /// The one among `after` that may still be running when this one starts, by PDL.
    pub pdl_after: Option<usize>,
}

impl<S> Launch<S> {
    pub(in crate::compile) fn new(work: Work, args: Vec<Arg<S>>) -> Self {
        Self {
            work,
            args,
            guard: Vec::new(),
            checks: Vec::new(),
            nodes: Vec::new(),
            results: Vec::new(),
            op_cost: Cost::default(),
            buffers: Vec::new(),
            stops: Vec::new(),
            bypassed: Vec::new(),
            is_repeat: false,
            after: Vec::new(),
            pdl_after: None,
        }
    }

    /// Takes over all of `other` but its work, which the caller merges.
    pub(in crate::compile) fn absorb(&mut self, other: Self) {
        self.args.extend(other.args);
        self.checks.extend(other.checks);
        self.nodes.extend(other.nodes);
        self.results.extend(other.results);
        self.op_cost = self.op_cost + other.op_cost;
        self.stops.extend(other.stops);
        self.bypassed.extend(other.bypassed);
    }

    /// The memory of its arguments, and then of its guard.
    pub fn regions(&self) -> impl Iterator<Item = &Region<S>> {
        self.args.iter().filter_map(Arg::region).chain(&self.guard)
    }

    /// The memory that its code may load before it has waited for its PDL predecessor.
    pub fn prefetchable(&self) -> Vec<&Region<S>> {
        let kernels = self.work.kernels_with_args().into_iter();
        let mut args = Vec::from_iter(
            kernels.flat_map(|(kernel, first)| kernel.prefetchable.iter().map(move |param| first + param)),
        );
        if let Work::Sequences(sequences) = &self.work {
            let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
            for (sequence, first) in KernelSequence::with_args(sequences) {
                let sides = sequence.gemm.into_iter().flat_map(|gemm| [left, right].into_iter().zip(gemm.prefetchable));
                args.extend(sides.filter_map(|(arg, is_prefetchable)| is_prefetchable.then_some(first + arg)));
            }
        }
        args.into_iter().filter_map(|arg| self.args[arg].region()).collect()
    }

    /// Whether its PDL successor may start before its own PDL predecessor has ended.
    pub fn releases_early(&self) -> bool {
        self.work.kernels_with_args().iter().any(|(kernel, _)| kernel.releases_early)
    }

    /// The launches that it depends on, and that may still be running when it starts.
    pub fn unfinished<'a>(&self, launches: &'a [Self]) -> impl Iterator<Item = &'a Self> + use<'a, S> {
        let predecessor = |launch: &Self| launch.pdl_after.map(|before| &launches[before]);
        std::iter::successors(predecessor(self), move |running| {
            predecessor(running).filter(|_| running.releases_early())
        })
    }

    /// The latest round of recomputation among its nodes.
    pub fn round(&self, dag: &Dag) -> Round {
        self.nodes.iter().map(|&id| dag[id].round).max().unwrap_or(Round::NONE)
    }

    /// Whether it acts on the outcome of every check.
    pub fn reads_latch(&self) -> bool {
        matches!(self.work, Work::Report | Work::CastVote) || self.work.commits()
    }

    pub fn may_set_latch(&self) -> bool {
        !self.checks.is_empty() || self.work == Work::ApplyVote
    }
}

/// One value that a launch computes, and where it goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub node: NodeId,
    pub to: Destination,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Destination {
    /// The node is realized here. It is stored in its own buffer if another launch reads it.
    Realized,
    /// Its slice of a concat's buffer.
    ConcatSlice { concat: NodeId, axis: usize, start: usize },
    /// The node sums chunks of rows, and is realized by a kernel that has the loops of its terms: see
    /// [`ColumnSums`](super::ColumnSums).
    ColumnSums,
    /// All of an output, a snapshot or a variable.
    Copy(Buffer),
    /// The slice that this [`Op::SliceScatter`] replaces in place, in a variable or in the buffer of its chain.
    Slice { buffer: Buffer, scatter: NodeId },
    /// The latch: the node is the mask of the check with this number.
    Check(usize),
}

impl Assignment {
    pub fn realized(node: NodeId) -> Self {
        Self { node, to: Destination::Realized }
    }

    /// The loops that it needs if it is alone in a kernel.
    pub fn lanes(self, dag: &Dag) -> Lanes {
        match (&dag[self.node].op, self.to) {
            (Op::Reduce { axes, .. }, Destination::Realized) => {
                Lanes::across(&dag[dag.operand(self.node)].shape, axes.clone())
            }
            (_, Destination::ColumnSums) => map_lanes(dag[dag.operand(self.node)].count()),
            _ => map_lanes(dag[self.node].count()),
        }
    }
}

/// Why a value goes through memory from one launch to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FusionStop {
    /// One of the two is a coarse op with launches of its own.
    UnfusedOp,
    /// One of the two starts with a generated GEMM, which only maps of its result can join, and only if that pays.
    Gemm,
    Concat,
    /// One of the two writes a slice in place, after all reads of the old value.
    InPlace,
    /// They have different guards.
    Guard,
    /// They belong to different rounds of recomputation.
    Round,
    /// Their loops do not nest.
    Loops {
        writer: Lanes,
        reader: Lanes,
    },
    /// One kernel would pass the limits on its size.
    Size,
    /// The reader takes other elements than the one at its own position.
    Elements,
    /// The reader also depends on later work.
    Depth,
    /// They fit as they have ended up, but did not when each of their nodes was placed.
    Order,
}
