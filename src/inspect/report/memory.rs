//! Where a plan's values are stored: each launch's regions, and the workspace over time.

use std::collections::{HashMap, HashSet};

use super::{ReportAccess, WorkspaceBlock};
use crate::compile::{Buffer, Launch, Plan, Region, Space, Work};
use crate::graph::Op;

pub(super) const STATUS: &str = "the status of the checks";

/// The conditions, reads and writes of a launch, each once.
pub(super) fn accesses(plan: &Plan, launch: &Launch) -> [Vec<ReportAccess>; 3] {
    let mut lists = <[Vec<ReportAccess>; 3]>::default();
    let mut seen = HashSet::new();
    let touched = touched_bytes(plan, launch);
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
                bytes: touched.get(&(buffer, *written)).map_or(bytes.len(), |&touched| touched.min(bytes.len())),
            });
        }
    }
    lists
}

/// How many bytes a launch reads of each buffer, or writes. A region runs from the first of them to the last, or is the whole buffer.
fn touched_bytes(plan: &Plan, launch: &Launch) -> HashMap<(Buffer, bool), usize> {
    let dag = &plan.trace.dag;
    let mut touched = HashMap::new();
    let mut add = |key, bytes: usize| {
        let total: &mut usize = touched.entry(key).or_default();
        *total = total.saturating_add(bytes);
    };
    let mut buffers = launch.buffers.iter();
    let keys = Vec::from_iter(launch.args.iter().map(|arg| Some((arg.region()?.written, *buffers.next()?))));
    for (kernel, first) in launch.work.kernels_with_args() {
        for (param, bytes) in kernel.traffic() {
            let bytes = bytes.try_into().unwrap_or(usize::MAX);
            keys[first + param].into_iter().for_each(|(written, buffer)| add((buffer, written), bytes));
        }
    }
    let coarse = launch.nodes.iter().filter(|&&id| matches!(dag[id].op, Op::Coarse(_)));
    for operand in HashSet::<_>::from_iter(coarse.flat_map(|&id| dag.operands(id))) {
        let views = Vec::from_iter(dag.through_views(operand));
        let least = views.iter().map(|&id| dag[id].bytes()).min().unwrap_or(0);
        add((Buffer::of(&plan.trace, views[views.len() - 1]), false), least);
    }
    touched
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

/// The bytes of the workspace that are live during each launch.
pub(super) fn live_bytes(blocks: &[WorkspaceBlock], launches: usize) -> Vec<usize> {
    let mut changes = vec![0_i128; launches + 1];
    let ends: HashSet<_> =
        blocks.iter().filter(|block| block.first < block.last).map(|block| (block.offset, block.last)).collect();
    for block in blocks {
        // A result that overwrites its operand in place adds no bytes while the operand is live.
        changes[block.first + usize::from(ends.contains(&(block.offset, block.first)))] += block.bytes as i128;
        changes[block.last + 1] -= block.bytes as i128;
    }
    let running = changes[..launches].iter().scan(0, |live, change| {
        *live += change;
        Some(*live as usize)
    });
    running.collect()
}
