//! For each temporary buffer, the launches that could make it again.

use std::collections::HashMap;

use petgraph::unionfind::UnionFind;

use crate::compile::ir::ALIGNMENT;
use crate::compile::memory::Aliases;
use crate::compile::{Buffer, Launch, Machine, OpWork, Work};
use crate::graph::Trace;

/// The most launches that are repeated together.
const MAX_LAUNCHES: usize = 16;

/// A buffer of the workspace.
pub(super) struct Tracked {
    pub buffer: Buffer,
    pub bytes: usize,
    /// The launches that touch it, in order.
    pub users: Vec<usize>,
    /// Its number in [`Sources::all`], if it can be made again.
    pub source: Option<usize>,
    /// The sources that read it.
    pub readers: Vec<usize>,
    /// Whether its launch writes it over an operand that has no later use.
    pub is_in_place: bool,
}

/// Launches that write the same buffers, such as the slices of a concat, and so are repeated together.
#[derive(Default)]
pub(super) struct Source {
    pub launches: Vec<usize>,
    pub operands: Vec<usize>,
    pub results: Vec<usize>,
    pub ns: usize,
}

/// Buffers are known by their numbers in `tracked`.
pub(super) struct Sources {
    pub tracked: Vec<Tracked>,
    pub numbers: HashMap<Buffer, usize>,
    pub all: Vec<Source>,
    /// The first launch that may change a variable. Nothing can be repeated from there on.
    pub first_commit: usize,
}

impl Sources {
    pub fn new(trace: &Trace, launches: &[Launch<Buffer>], aliases: &Aliases, machine: Machine) -> Self {
        let first_commit = launches.iter().position(Launch::reads_latch).unwrap_or(launches.len());
        let mut sources = Self { tracked: Vec::new(), numbers: HashMap::new(), all: Vec::new(), first_commit };
        let mut together = UnionFind::new(launches.len());
        let mut last_writers = Vec::new();
        // The launches that could not be repeated, whatever the others are.
        let mut is_fixed = Vec::from_iter(launches.iter().map(|launch| !is_pure(launch)));
        for (number, launch) in launches.iter().enumerate() {
            for region in launch.regions() {
                let Some(index) = sources.track(trace, region.space, aliases) else {
                    is_fixed[number] |= region.written;
                    continue;
                };
                let tracked = &mut sources.tracked[index];
                last_writers.resize(last_writers.len().max(index + 1), number);
                if region.written {
                    // A launch in between has read what the buffer held then, or this one changes it in place.
                    let is_rewritten = tracked
                        .users
                        .iter()
                        .rev()
                        .find(|&&user| user != number)
                        .is_some_and(|&user| user > last_writers[index]);
                    is_fixed[number] |= is_rewritten
                        || matches!(region.space, Buffer::Snapshot(_))
                        || launch.results.iter().any(|(result, _)| trace.buffer_owners.contains_key(&result.node));
                    together.union(std::mem::replace(&mut last_writers[index], number), number);
                }
                tracked.bytes = tracked.bytes.max(region.bytes.end.next_multiple_of(ALIGNMENT));
                tracked.users.extend((tracked.users.last() != Some(&number)).then_some(number));
            }
            // A replay may bind these to their variables.
            launch.bypassed.iter().for_each(|(buffer, _)| is_fixed[last_writers[sources.numbers[buffer]]] = true);
        }

        let mut members = vec![Vec::new(); launches.len()];
        (0..launches.len()).for_each(|number| members[together.find(number)].push(number));
        for numbers in members {
            if (1..=MAX_LAUNCHES).contains(&numbers.len()) && numbers.iter().all(|&number| !is_fixed[number]) {
                let source = sources.source(launches, numbers, machine);
                // An operand that is made in between could depend on the results.
                if source.operands.iter().all(|&operand| last_writers[operand] < source.launches[0]) {
                    source.results.iter().for_each(|&result| sources.tracked[result].source = Some(sources.all.len()));
                    source
                        .operands
                        .iter()
                        .for_each(|&operand| sources.tracked[operand].readers.push(sources.all.len()));
                    sources.all.push(source);
                }
            }
        }
        sources
    }

    /// The number of a buffer, if it is in the workspace.
    fn track(&mut self, trace: &Trace, buffer: Buffer, aliases: &Aliases) -> Option<usize> {
        buffer.is_temporary(&trace.dag).then(|| {
            *self.numbers.entry(buffer).or_insert_with(|| {
                let is_in_place = aliases.owner(buffer) != buffer;
                self.tracked.push(Tracked {
                    buffer,
                    bytes: 0,
                    users: Vec::new(),
                    source: None,
                    readers: Vec::new(),
                    is_in_place,
                });
                self.tracked.len() - 1
            })
        })
    }

    fn source(&self, launches: &[Launch<Buffer>], numbers: Vec<usize>, machine: Machine) -> Source {
        let mut source = Source::default();
        for launch in numbers.iter().map(|&number| &launches[number]) {
            source.ns += machine.launch_ns(launch);
            for region in launch.regions() {
                let list = if region.written { &mut source.results } else { &mut source.operands };
                list.extend(self.numbers.get(&region.space));
            }
        }
        for list in [&mut source.results, &mut source.operands] {
            list.sort_unstable();
            list.dedup();
        }
        source.operands.retain(|operand| source.results.binary_search(operand).is_err());
        Source { launches: numbers, ..source }
    }
}

/// Whether all that a launch does is to write its results, and it always does.
fn is_pure(launch: &Launch<Buffer>) -> bool {
    let computes = match &launch.work {
        Work::Fused(_) | Work::Sequences(_) => !launch.work.commits(),
        Work::Op(op) => !matches!(**op, OpWork::Collective(_) | OpWork::Custom(_)),
        _ => false,
    };
    computes
        && launch.guard.is_empty()
        && launch.checks.is_empty()
        && launch.results.iter().all(|(_, guard)| guard.is_empty())
}
