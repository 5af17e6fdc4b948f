//! Gives every buffer its bytes.
//!
//! Reusing bytes makes their new writer wait for their old readers. On a GPU, a small buffer
//! therefore takes only bytes whose users it waits for anyway, so that reuse serialises no branch.
//! A large one in a large workspace takes any free bytes: its kernel fills the GPU, and gains little from overlap.
//! So does every buffer of a graph that recomputes, whose author has chosen memory over time.

use std::collections::HashMap;
use std::ops::Range;

use super::edges::{self, WINDOW};
use super::layout::{ALIGNMENT, append};
use super::lower::Buffer;
use super::{Arg, Delivery, FrameLayout, Launch, Plan, Region, Space, Target, in_place};
use crate::graph::{Op, Trace};

const LARGE_BYTES: usize = 8 << 20;
/// A workspace may grow to this size before even a large buffer takes bytes that would serialise a branch.
const SPARE_BYTES: usize = 96 << 20;

pub(super) fn place(trace: Trace, frame: FrameLayout, mut launches: Vec<Launch<Buffer>>, target: Target) -> Plan {
    let is_frugal = target == Target::Cpu || trace.dag.recomputes();
    let goes_anywhere = |bytes: usize| is_frugal || bytes >= LARGE_BYTES;
    let overwriting = in_place::overwrite(&trace.dag, &mut launches, goes_anywhere);
    let holder = |region: &Region<Buffer>| *overwriting.get(&region.space).unwrap_or(&region.space);
    let mut constants = Vec::new();
    let mut constant_bytes = 0;
    let mut places: HashMap<Buffer, (Space, usize)> = HashMap::new();
    let mut temporaries: HashMap<Buffer, Temporary> = HashMap::new();
    for (number, launch) in launches.iter().enumerate() {
        for region in launch.regions() {
            let buffer = holder(region);
            let place = match buffer {
                _ if places.contains_key(&buffer) => continue,
                Buffer::Fixed(space) => Some((space, 0)),
                Buffer::Output(output) => Some(match frame.outputs[output] {
                    Delivery::InLaunch { host } => (Space::Host, host),
                    Delivery::Copied { device } => (Space::Frame, device),
                }),
                Buffer::Snapshot(_) | Buffer::Scratch(_) => None,
                Buffer::Node(node) => match &trace.dag[node].op {
                    Op::Scalar(scalar) => Some((Space::Frame, frame.scalars[*scalar] - frame.upload.start)),
                    Op::Input(input) => Some(match frame.inputs[*input] {
                        Delivery::InLaunch { host } => (Space::Host, host),
                        Delivery::Copied { device } => (Space::Frame, device),
                    }),
                    Op::Constant(values) => {
                        let offset = append(&mut constant_bytes, values.bytes().len(), ALIGNMENT);
                        constants.push((offset, values.clone()));
                        Some((Space::Constants, offset))
                    }
                    _ => None,
                },
            };
            if let Some(place) = place {
                places.insert(buffer, place);
            } else {
                let temporary = temporaries.entry(buffer).or_default();
                assert!(region.written || !temporary.users.is_empty(), "a buffer is written before it is read");
                temporary.bytes = temporary.bytes.max(region.bytes.end.next_multiple_of(ALIGNMENT));
                temporary.users.push(number);
            }
        }
    }

    let (_, ancestry) = edges::derive(&launches);
    let mut workspace = Workspace::default();
    for (number, launch) in launches.iter().enumerate() {
        for buffer in launch.regions().map(holder) {
            places.entry(buffer).or_insert_with(|| {
                let bytes = temporaries[&buffer].bytes;
                let anywhere = is_frugal || (goes_anywhere(bytes) && workspace.size + bytes > SPARE_BYTES);
                let is_finished = |user| anywhere || user + WINDOW < number || ancestry.precedes(user, number);
                (Space::Workspace, workspace.take(bytes, is_finished))
            });
        }
        for buffer in launch.regions().map(holder) {
            if temporaries.get(&buffer).is_some_and(|temporary| temporary.users.last() == Some(&number))
                && let Some(Temporary { bytes, users }) = temporaries.remove(&buffer)
            {
                let start = places[&buffer].1;
                workspace.give_back(start..start + bytes, users);
            }
        }
        workspace.forget_users_before(if is_frugal { usize::MAX } else { number.saturating_sub(WINDOW) });
    }

    overwriting.iter().for_each(|(&buffer, first)| _ = places.insert(buffer, places[first]));
    let placed = |Region { space, bytes, written }| {
        let (space, start) = places[&space];
        Region { space, bytes: start + bytes.start..start + bytes.end, written }
    };
    let placed_arg = |arg| match arg {
        Arg::Number(number) => Arg::Number(number),
        Arg::Memory(region) => Arg::Memory(placed(region)),
    };
    let launches = launches.into_iter().map(|launch| {
        let buffers = launch.regions().map(|region| region.space).collect();
        let Launch { work, args, guard, checks, nodes, results, stops, .. } = launch;
        let args = args.into_iter().map(placed_arg).collect();
        let guard = guard.into_iter().map(placed).collect();
        Launch { guard, checks, results, buffers, stops, ..Launch::new(work, args, nodes) }
    });
    Plan {
        target,
        trace,
        launches: launches.collect(),
        frame,
        workspace_bytes: workspace.size,
        constants,
        constant_bytes,
        places,
    }
}

#[derive(Default)]
struct Temporary {
    bytes: usize,
    /// The launches that touch it, in order.
    users: Vec<usize>,
}

struct FreeBlock {
    bytes: Range<usize>,
    /// The launches that last touched it, in order.
    users: Vec<usize>,
}

#[derive(Default)]
struct Workspace {
    size: usize,
    /// In order of address.
    free: Vec<FreeBlock>,
}

impl Workspace {
    /// Takes the tightest run of free blocks whose users are all `finished`, or else grows.
    fn take(&mut self, bytes: usize, finished: impl Fn(usize) -> bool) -> usize {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for block in self.free.iter().filter(|block| block.users.iter().rev().all(|&user| finished(user))) {
            match runs.last_mut() {
                Some(run) if run.end == block.bytes.start => run.end = block.bytes.end,
                _ => runs.push(block.bytes.clone()),
            }
        }
        let fitting = runs.iter().filter(|run| run.len() >= bytes).min_by_key(|run| run.len());
        let start = fitting.or(runs.last().filter(|run| run.end == self.size)).map_or(self.size, |run| run.start);
        let end = start + bytes;
        self.size = self.size.max(end);
        self.free.retain_mut(|block| {
            if (start..end).contains(&block.bytes.start) {
                block.bytes.start = end;
            }
            !block.bytes.is_empty()
        });
        start
    }

    fn give_back(&mut self, bytes: Range<usize>, users: Vec<usize>) {
        let place = self.free.partition_point(|block| block.bytes.start < bytes.start);
        self.free.insert(place, FreeBlock { bytes, users });
    }

    /// Joins neighbouring blocks whose users are long past, which keeps the list short.
    fn forget_users_before(&mut self, launch: usize) {
        let is_old = |block: &FreeBlock| block.users.last().is_none_or(|&user| user < launch);
        self.free.dedup_by(|next, block| {
            let joins = block.bytes.end == next.bytes.start && is_old(block) && is_old(next);
            if joins {
                block.bytes.end = next.bytes.end;
            }
            joins
        });
    }
}
