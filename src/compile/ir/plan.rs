//! The plan: a DAG of launches, and the memory that they run in.

use std::collections::HashMap;

use super::{Arg, ArgList, Buffer, CastVoteArgs, FrameLayout, Launch, Space, Work};
use crate::base::{HostTensor, SharedSort};
use crate::compile::{Bucket, Machine};
use crate::graph::{Role, Trace, Variable};

#[derive(Debug)]
pub(crate) struct Plan {
    pub machine: Machine,
    /// The rewritten recording, whose nodes the launches name.
    pub trace: Trace,
    /// If the recording has loops: that, with each loop as one op. Rewrites lose the numbers of the trips.
    pub outlined: Option<Trace>,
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

impl Plan {
    /// The bytes that a space must have.
    pub fn size_of(&self, space: Space) -> usize {
        match space {
            Space::Workspace => self.workspace_bytes,
            Space::Constants => self.constant_bytes,
            Space::Variable(number) => self.trace.variables[number].port.bytes(),
            Space::Host => self.frame.host_bytes,
            Space::Frame => self.frame.device_bytes,
            Space::AbortFlag => 1,
        }
    }

    /// The device memory of its constants, its frames, and those of its variables that are `new`.
    pub fn bytes_beside_workspace(&self, is_new: impl Fn(&Variable) -> bool) -> usize {
        let variables = self.trace.variables.iter().filter(|variable| variable.role != Role::Table && is_new(variable));
        let own = [self.constant_bytes, self.frame.count() * self.frame.device_bytes];
        variables.map(|variable| variable.port.bytes()).chain(own).fold(0, usize::saturating_add)
    }

    /// The names and the bytes of its largest buffers on the device, largest first. Those with one name stand once.
    pub fn largest_buffers(&self, count: usize) -> Vec<(String, usize)> {
        let regions = self.launches.iter().flat_map(|launch| launch.regions().zip(&launch.buffers));
        let mut sizes = Vec::from_iter(regions.filter_map(|(region, &buffer)| match region.space {
            Space::Workspace | Space::Constants => Some((region.bytes.end - self.places[&buffer].1, buffer)),
            Space::Variable(number) if self.trace.variables[number].role != Role::Table => {
                Some((self.size_of(region.space), buffer))
            }
            _ => None,
        }));
        sizes.order_by(|a, b| b.0.cmp(&a.0));
        let mut largest = Vec::<(String, usize)>::new();
        for (bytes, buffer) in sizes.into_iter().filter(|(_, buffer)| !matches!(buffer, Buffer::Repeated { .. })) {
            if largest.len() == count {
                break;
            }
            let name = self.describe(buffer);
            largest.extend(largest.iter().all(|(other, _)| *other != name).then_some((name, bytes)));
        }
        largest
    }

    /// Whether a replay can set the latch.
    pub fn can_fail(&self) -> bool {
        self.launches.iter().any(Launch::may_set_latch)
    }

    /// The buffers that can bypass the commit, each with the number of its variable and with its own offset.
    pub fn bypasses(&self) -> HashMap<Buffer, (usize, usize)> {
        let copies = self.launches.iter().flat_map(|launch| &launch.bypassed);
        copies.map(|&(buffer, variable)| (buffer, (variable, self.places[&buffer].1))).collect()
    }

    /// Each launch of collectives, in the order in which they run.
    pub fn buckets(&self) -> impl Iterator<Item = &Bucket> {
        self.launches.iter().filter_map(|launch| launch.work.bucket())
    }

    /// Sets the number by which ranks notice that they replay different steps.
    pub fn set_step_number(&mut self, number: u64) {
        for launch in self.launches.iter_mut().filter(|launch| launch.work == Work::CastVote) {
            launch.args = CastVoteArgs { step: Arg::Number(number), ..ArgList::from_list(&launch.args) }.into_list();
        }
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
