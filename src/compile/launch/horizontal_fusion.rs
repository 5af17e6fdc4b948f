//! The `horizontal-fusion` pass: puts small independent launches into one, such as the three gradients of a small layer.
//!
//! Branches of a CUDA graph overlap too, but each costs the host and the device about as much as one of these launches,
//! and only one edge into a launch can use PDL.
//!
//! A launch's level is the length of the longest path to it. Launches of one level cannot depend on each other, so
//! merging them makes no cycle.

use std::cmp::Reverse;

use super::merge::Merger;
use crate::base::SharedSort;
use crate::compile::cost::iterations;
use crate::compile::{Buffer, GpuSpec, KernelSequence, Launch, MERGED_THREADS};
use crate::graph::{Dag, Op};

const MAX_SEQUENCES: usize = 6;
/// Their partial results share a block's shared memory.
const MAX_REDUCTIONS: usize = 12;
/// A sequence that takes longer has little to gain. Like the next, it is in nanoseconds on an H100.
const MAX_NS: usize = 3200;
/// How much longer a sequence may take than the launch that it joins.
const MAX_DELAY_NS: usize = 1000;
/// How many launches of its level a launch tries to join.
const HEADS_TRIED: usize = 4;

pub(in crate::compile) fn fuse_horizontally(
    dag: &Dag,
    launches: Vec<Launch<Buffer>>,
    gpu: GpuSpec,
) -> Vec<Launch<Buffer>> {
    let sections = sections(dag, &launches);
    let mut merger = Merger::new(launches);
    let mut levels = Vec::<usize>::new();
    for number in 0..merger.len() {
        levels.push(merger.predecessors(number).into_iter().map(|before| levels[before] + 1).max().unwrap_or(0));
    }
    // The length of the longest path from each launch on.
    let mut heights = vec![0; merger.len()];
    for number in (0..merger.len()).rev() {
        for before in merger.predecessors(number) {
            heights[before] = heights[before].max(heights[number] + 1);
        }
    }
    // Scalars arrive late, and no other work should have to wait for them.
    let is_scalar = |buffer| matches!(buffer, Buffer::Node(id) if matches!(dag[id].op, Op::Scalar(_)));
    let mut order: Vec<_> = (0..merger.len()).collect();
    order.retain(|&number| !merger.launch(number).regions().any(|region| is_scalar(region.space)));
    // The launch with the longest way ahead of it comes first, and so do its blocks.
    let peers = |number: usize| (sections[number], levels[number]);
    order.order_by_key(|&number| (peers(number), Reverse(heights[number])));
    for candidates in order.chunk_by(|&a, &b| peers(a) == peers(b)) {
        let mut heads = Vec::new();
        for &number in candidates {
            let mut tried = heads.iter().take(HEADS_TRIED);
            match tried.find_map(|&head| Some((head, joined(&merger, head, number, gpu)?))) {
                Some((head, sequences)) => merger.merge(number, head, sequences),
                None => heads.extend(merger.sequences(number).map(|_| number)),
            }
        }
    }
    merger.finish()
}

/// Numbers the runs of consecutive launches that belong to one round of recomputation. Launches merge only within such
/// a section, so that no recomputation runs earlier, relative to other work, than it was scheduled.
fn sections(dag: &Dag, launches: &[Launch<Buffer>]) -> Vec<usize> {
    let rounds: Vec<_> = launches.iter().map(|launch| launch.round(dag)).collect();
    let runs = rounds.chunk_by(|a, b| a == b).enumerate();
    runs.flat_map(|(section, run)| std::iter::repeat_n(section, run.len())).collect()
}

/// The work of both launches, if `head` loses next to nothing by it.
fn joined(merger: &Merger, head: usize, number: usize, gpu: GpuSpec) -> Option<Vec<KernelSequence>> {
    let sequences = [merger.sequences(head)?, merger.sequences(number)?].concat();
    let grids: Vec<_> = sequences.iter().map(|sequence| small_grid(sequence, gpu)).collect::<Option<_>>()?;
    let blocks: usize = grids.iter().map(|grid| grid.blocks).sum();
    let threads = grids.iter().map(|grid| grid.threads).max()?;
    let reductions: usize =
        sequences.iter().flat_map(|sequence| &sequence.stages).map(|stage| stage.reductions()).sum();
    let max_ns = gpu.at_clock(MAX_NS).min(gpu.sequence_ns(&sequences[0]) + gpu.at_clock(MAX_DELAY_NS));

    let head_predecessors = merger.predecessors(head);
    let head_waits_for = |before: usize| {
        head_predecessors.contains(&before) || (before < head && merger.ancestry.precedes(before, head))
    };
    let fits = sequences.len() <= MAX_SEQUENCES
        && merger.have_one_guard(head, number)
        && reductions <= MAX_REDUCTIONS
        && blocks * threads <= gpu.resident_blocks() * MERGED_THREADS
        && sequences.iter().all(|sequence| gpu.sequence_ns(sequence) <= max_ns)
        && merger.predecessors(number).into_iter().all(head_waits_for);
    fits.then_some(sequences)
}

struct SequenceGrid {
    blocks: usize,
    threads: usize,
}

/// About the blocks and threads of a sequence, unless it is too large to be bound by latency.
fn small_grid(sequence: &KernelSequence, gpu: GpuSpec) -> Option<SequenceGrid> {
    let stages = sequence.stages_after_epilogue().iter().map(|stage| stage.lanes);
    if stages.clone().any(|lanes| lanes.elements() > gpu.latency_bound_elements()) {
        return None;
    }
    Some(match &sequence.gemm {
        Some(generated) => {
            let tiling = generated.small()?;
            SequenceGrid { blocks: tiling.blocks(&generated.gemm), threads: tiling.threads() }
        }
        None => {
            let blocks = stages.map(|lanes| lanes.elements().div_ceil(MERGED_THREADS * iterations(lanes))).max()?;
            SequenceGrid { blocks, threads: MERGED_THREADS }
        }
    })
}
