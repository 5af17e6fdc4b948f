//! Where a plan's values are stored: each launch's regions, the workspace over time, and the arena.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::{ArenaEntry, ReportAccess, WorkspaceBlock};
use crate::base::SharedSort;
use crate::compile::{Buffer, Delivery, Launch, Plan, Region, STATUS_BYTES, Space, Work};

const STATUS: &str = "the status of the checks";

/// The conditions, reads and writes of a launch, each once.
pub(super) fn accesses(plan: &Plan, launch: &Launch) -> [Vec<ReportAccess>; 3] {
    let mut lists = <[Vec<ReportAccess>; 3]>::default();
    let mut seen = HashSet::new();
    let first_condition = launch.buffers.len() - launch.guard.len();
    for (index, (Region { space, bytes, written }, &buffer)) in launch.regions().zip(&launch.buffers).enumerate() {
        let list = if index >= first_condition { 0 } else { 1 + usize::from(*written) };
        let name = match space {
            Space::Workspace => Some("workspace"),
            Space::Constants => Some("constants"),
            Space::Host => Some("arena"),
            Space::Frame => Some("frame"),
            Space::AbortFlag => None,
            Space::Variable(_) => (bytes.len() < plan.size_of(*space)).then_some("bytes"),
        };
        if seen.insert((list, buffer, bytes.clone())) {
            let what = if launch.work == Work::Report { STATUS.to_owned() } else { plan.describe(buffer) };
            lists[list].push(ReportAccess {
                what,
                place: name.map(|name| format!("{name}[{bytes:?}]")),
                bytes: bytes.len(),
            });
        }
    }
    lists
}

/// The launches that write each buffer.
pub(super) fn writers(plan: &Plan) -> HashMap<Buffer, Vec<usize>> {
    let mut writers = HashMap::<_, Vec<_>>::new();
    for (number, launch) in plan.launches.iter().enumerate() {
        for (_, &buffer) in launch.regions().zip(&launch.buffers).filter(|(region, _)| region.written) {
            let known = writers.entry(buffer).or_default();
            known.extend((known.last() != Some(&number)).then_some(number));
        }
    }
    writers
}

/// The buffers of the workspace, in order of first use.
pub(super) fn blocks(plan: &Plan) -> Vec<WorkspaceBlock> {
    let mut blocks = Vec::new();
    let mut indices = HashMap::new();
    for (number, launch) in plan.launches.iter().enumerate() {
        for (region, &buffer) in
            launch.regions().zip(&launch.buffers).filter(|(region, _)| region.space == Space::Workspace)
        {
            let index = *indices.entry(buffer).or_insert_with(|| {
                blocks.push(WorkspaceBlock {
                    what: plan.describe(buffer),
                    offset: region.bytes.start,
                    bytes: 0,
                    first: number,
                    last: number,
                });
                blocks.len() - 1
            });
            let block = &mut blocks[index];
            let start = block.offset.min(region.bytes.start);
            let end = region.bytes.end.max(block.offset + block.bytes);
            block.offset = start;
            block.bytes = end - start;
            block.last = number;
        }
    }
    blocks
}

/// The most bytes of the workspace that are live at once.
pub(super) fn peak_live_bytes(blocks: &[WorkspaceBlock], launches: usize) -> usize {
    let mut changes = vec![0_i128; launches + 1];
    let ends: HashSet<_> =
        blocks.iter().filter(|block| block.first < block.last).map(|block| (block.offset, block.last)).collect();
    for block in blocks {
        // A result that overwrites its operand in place adds no bytes while the operand is live.
        changes[block.first + usize::from(ends.contains(&(block.offset, block.first)))] += block.bytes as i128;
        changes[block.last + 1] -= block.bytes as i128;
    }
    changes.into_iter().fold((0, 0), |(live, peak), change| (live + change, peak.max(live + change))).1 as usize
}

/// The parts of a frame's slot in the arena, in order of address.
pub(super) fn arena_entries(plan: &Plan) -> Vec<ArenaEntry> {
    let trace = &plan.trace;
    let frame = &plan.frame;
    let entry = |what, offset, bytes, route| ArenaEntry { what, offset, bytes, launches: Vec::new(), route };
    let status = (!trace.checks.is_empty() || plan.buckets().next().is_some())
        .then(|| entry(STATUS.to_owned(), 0, STATUS_BYTES, "written by"));
    let scalars = trace.scalars.iter().zip(&frame.scalars).map(|(declared, &offset)| {
        entry(declared.describe("scalar"), offset, declared.bytes(), "read by the memcpy node")
    });
    let inputs = trace.inputs.iter().zip(&frame.inputs).zip(&frame.staging).map(|((declared, delivery), &offset)| {
        let route = if matches!(delivery, Delivery::InLaunch { .. }) {
            "read by"
        } else {
            "read by the copy stream, before the launch"
        };
        entry(declared.describe("input"), offset, declared.bytes(), route)
    });
    let outputs = trace.outputs.iter().zip(&frame.outputs).filter_map(|((declared, _), delivery)| match *delivery {
        Delivery::InLaunch { host } => Some(entry(declared.describe("output"), host, declared.bytes(), "written by")),
        Delivery::Copied { .. } => None,
    });
    let mut entries: Vec<_> =
        status.into_iter().chain(scalars).chain(inputs).chain(outputs).filter(|entry| entry.bytes > 0).collect();
    entries.order_by_key(|entry| entry.offset);
    for (number, launch) in plan.launches.iter().enumerate() {
        for Range { start, end } in
            launch.regions().filter(|region| region.space == Space::Host).map(|region| &region.bytes)
        {
            let first = entries.partition_point(|entry| entry.offset + entry.bytes <= *start);
            entries[first..]
                .iter_mut()
                .take_while(|entry| entry.offset < *end)
                .for_each(|entry| entry.launches.push(number));
        }
    }
    entries
}
