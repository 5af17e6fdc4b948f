//! The plan: a DAG of launches, each with the bytes that it reads and writes.

use std::collections::HashMap;
use std::ops::Range;

use super::guards::Guard;
use super::{Buffer, Exchange, FrameLayout, Stop, Target, Unit, Work};
use crate::base::HostTensor;
use crate::graph::{NodeId, Trace};

#[derive(Debug)]
pub(crate) struct Plan {
    pub target: Target,
    /// The simplified recording, whose nodes the launches name.
    pub trace: Trace,
    /// In an order in which they can run one by one.
    pub launches: Vec<Launch>,
    pub frame: FrameLayout,
    pub workspace_bytes: usize,
    /// Each constant, with its offset in [`Space::Constants`].
    pub constants: Vec<(usize, HostTensor)>,
    pub constant_bytes: usize,
    /// Where each buffer starts.
    pub places: HashMap<Buffer, (Space, usize)>,
}

/// A block of memory that a plan is given when it is bound to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Space {
    /// Scratch memory, which all steps of an engine share.
    Workspace,
    Constants,
    /// The variable with this number in the trace.
    Variable(usize),
    /// The frame's slot in the pinned arena.
    Host,
    /// The frame's device memory.
    Frame,
    /// One pinned byte, which the host sets when it ends the engine's communicator.
    Abandoned,
}

/// Some bytes of a space. Until memory is planned, the space is a buffer instead.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Region<S = Space> {
    pub space: S,
    pub bytes: Range<usize>,
    /// A written region may be read as well.
    pub written: bool,
}

impl Region {
    pub fn overlaps(&self, other: &Self) -> bool {
        self.space == other.space && self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Arg<S = Space> {
    Memory(Region<S>),
    Number(u64),
}

#[derive(Clone, Debug)]
pub(crate) struct Launch<S = Space> {
    pub work: Work,
    pub args: Vec<Arg<S>>,
    /// Booleans, unless all of which are true the launch may be skipped.
    pub guard: Vec<Region<S>>,
    /// The numbers of the checks that it makes.
    pub checks: Vec<usize>,
    /// The nodes that it computes, in order.
    pub nodes: Vec<NodeId>,
    /// What it stores or checks, each only if its conditions hold.
    pub results: Vec<(Unit, Guard)>,
    /// What each of its [`regions`](Self::regions) holds, once memory is planned.
    pub buffers: Vec<Buffer>,
    /// For nodes that it takes from another launch, why the two are not one. Only an explained plan has these.
    pub stops: Vec<(NodeId, Stop)>,
    /// The launches that it waits for.
    pub after: Vec<usize>,
    /// The one of those before whose end it may start.
    pub overlaps: Option<usize>,
}

impl<S> Launch<S> {
    pub(super) fn new(work: Work, args: Vec<Arg<S>>, nodes: Vec<NodeId>) -> Self {
        let (guard, checks, results, buffers, stops, after) = Default::default();
        Self { work, args, guard, checks, nodes, results, buffers, stops, after, overlaps: None }
    }

    /// Takes over all of `other` but its work.
    pub(super) fn absorb(&mut self, other: &mut Self) {
        self.args.append(&mut other.args);
        self.checks.append(&mut other.checks);
        self.nodes.append(&mut other.nodes);
        self.results.append(&mut other.results);
        self.stops.append(&mut other.stops);
    }

    pub fn regions(&self) -> impl Iterator<Item = &Region<S>> {
        let args = self.args.iter().filter_map(|arg| match arg {
            Arg::Memory(region) => Some(region),
            Arg::Number(_) => None,
        });
        args.chain(&self.guard)
    }

    /// The bytes that an argument covers.
    pub fn bytes_of(&self, arg: usize) -> usize {
        if let Arg::Memory(region) = &self.args[arg] { region.bytes.len() } else { 0 }
    }

    /// Whether it acts on the outcome of every check.
    pub fn reads_latch(&self) -> bool {
        matches!(self.work, Work::Report | Work::Declare) || self.work.commits()
    }

    pub fn may_set_latch(&self) -> bool {
        !self.checks.is_empty() || self.work == Work::Concur
    }
}

impl Plan {
    /// The bytes that a space must have.
    pub fn size_of(&self, space: Space) -> usize {
        match space {
            Space::Workspace => self.workspace_bytes,
            Space::Constants => self.constant_bytes,
            Space::Variable(number) => self.trace.variables[number].port.bytes(),
            Space::Host => self.frame.host_bytes,
            Space::Frame => self.frame.device_bytes,
            Space::Abandoned => 1,
        }
    }

    /// Each collective, in the order in which they run.
    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.launches.iter().filter_map(|launch| launch.work.exchange())
    }

    /// Sets the number by which ranks notice that they replay different steps.
    pub fn set_number(&mut self, number: u64) {
        self.launches
            .iter_mut()
            .filter(|launch| launch.work == Work::Declare)
            .for_each(|launch| launch.args[1] = Arg::Number(number));
    }

    /// The launches on the path whose weights add up to the most, in order.
    pub fn critical_path(&self, weight: impl Fn(usize) -> u64) -> Vec<usize> {
        let mut totals: Vec<u64> = Vec::with_capacity(self.launches.len());
        for (number, launch) in self.launches.iter().enumerate() {
            totals.push(weight(number) + launch.after.iter().map(|&before| totals[before]).max().unwrap_or(0));
        }
        let last = (0..totals.len()).max_by_key(|&number| totals[number]);
        let before = |&number: &usize| self.launches[number].after.iter().copied().max_by_key(|&before| totals[before]);
        let mut path: Vec<_> = std::iter::successors(last, before).collect();
        path.reverse();
        path
    }
}
