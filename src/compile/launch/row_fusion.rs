//! The `row-fusion` pass: joins small kernels that work row by row into one launch, with a `__syncthreads` in place of
//! each edge.
//!
//! Ordinary fusion needs a value at the very position where it was computed. Row fusion needs it only in the same row,
//! since a block owns whole rows through all stages. So an LSTM's gates follow their norm, and a loss its logits.
//!
//! Maps that combine equal slices of a GEMM's rows, as a recurrent cell does with its gates, need less than whole rows: a block
//! takes the same columns of each slice.
//!
//! A launch's level is the length of the longest path to it. A launch joins a sequence only if all else that it waits for
//! has a lower level than the sequence's first launch. Levels then still rise along every edge, so there is no cycle.

use super::merge::Merger;
use crate::base::SharedSort;
use crate::base::shape::Lanes;
use crate::compile::ir::{Access, MAX_GATES, keep_to_units};
use crate::compile::{Buffer, GemmMethod, GeneratedGemm, GpuSpec, KernelSequence, Launch, gates_of};
use crate::graph::Dag;

/// A few blocks must not be left with the work of many.
const MAX_BLOCK_ELEMENTS: usize = 4096;
const MAX_STAGES: usize = 4;

pub(in crate::compile) fn fuse_rows(dag: &Dag, launches: Vec<Launch<Buffer>>, gpu: GpuSpec) -> Vec<Launch<Buffer>> {
    let mut merger = Merger::new(launches);
    let mut levels = Vec::<usize>::new();
    for number in 0..merger.len() {
        let mut predecessors = Vec::from_iter(merger.predecessors(number));
        predecessors.order_by_key(|&head| levels[head]);
        levels.push(predecessors.last().map_or(0, |&head| levels[head] + 1));
        if let Some((&head, others)) = predecessors.split_last()
            && others.last().is_none_or(|&other| levels[other] < levels[head])
            && let Some(sequence) = joined(dag, &merger, head, number, gpu)
        {
            merger.merge(number, head, vec![sequence]);
        }
    }
    merger.finish()
}

/// The work of both launches as one sequence, if that is right and pays.
fn joined(dag: &Dag, merger: &Merger, first: usize, second: usize, gpu: GpuSpec) -> Option<KernelSequence> {
    let mut sequence = merger.sequences(first)?.pop()?;
    sequence.stages.extend(merger.sequences(second)?.pop().filter(|next| next.gemm.is_none())?.stages);
    // Recomputed work that ran early would be kept in memory from then on.
    let is_one_round = merger.launch(first).round(dag) == merger.launch(second).round(dag);
    // A larger kernel gains little by saving a launch, and does better with loops of its own.
    let is_small = sequence.stages.iter().all(|stage| stage.lanes.elements() <= 2 * gpu.latency_bound_elements());
    if sequence.stages.len() > MAX_STAGES || !is_one_round || !is_small || !merger.have_one_guard(first, second) {
        return None;
    }
    let args = [first, second].map(|number| &merger.launch(number).args[..]).concat();
    let accesses = sequence.stages_with_args().flat_map(|(stage, first)| Access::all(stage, &args[first..]));
    let mut accesses = Vec::from_iter(accesses);
    accesses.order_by_key(|access| access.region.space);
    let mut handed_on = Vec::from_iter(accesses.chunk_by(|a, b| a.region.space == b.region.space));
    handed_on.retain(|all| all.iter().any(|access| access.region.written != all[0].region.written));
    if sequence.stages.iter().all(|stage| stage.lanes.len == 1) {
        by_units(sequence, &handed_on, gpu)
    } else {
        by_rows(dag, sequence, &handed_on, gpu)
    }
}

/// The accesses to each buffer that passes from one stage to another.
type HandedOn<'a> = [&'a [Access<Buffer>]];

/// Lets each block of a GEMM take the same units of every gate, and go on with those.
fn by_units(mut sequence: KernelSequence, handed_on: &HandedOn<'_>, gpu: GpuSpec) -> Option<KernelSequence> {
    let Some(GeneratedGemm { gemm, method: GemmMethod::Small(tiling), .. }) = &mut sequence.gemm else { return None };
    let rows = gemm.batch * gemm.m;
    let gates = (2..=MAX_GATES).filter(|&gates| gemm.n.is_multiple_of(gates)).find(|gates| {
        let width = gemm.n / gates;
        sequence.stages.iter().all(|stage| gates_of(stage.lanes, rows, width).is_some())
            && handed_on.iter().all(|&accesses| keep_to_units(accesses, rows, width))
    })?;
    *tiling = tiling.with_gates(gates, gemm, gpu)?;
    Some(sequence)
}

/// Lets each block take whole rows.
fn by_rows(dag: &Dag, mut sequence: KernelSequence, handed_on: &HandedOn<'_>, gpu: GpuSpec) -> Option<KernelSequence> {
    let rows = sequence.stages.iter().find(|stage| stage.lanes.len > 1)?.lanes.points();
    let has_rows = |lanes: Lanes| {
        if lanes.len > 1 { lanes.inner == 1 && lanes.outer == rows } else { lanes.points().is_multiple_of(rows) }
    };
    if !sequence.stages.iter().all(|stage| has_rows(stage.lanes)) {
        return None;
    }
    if let Some(GeneratedGemm { gemm, method: GemmMethod::Small(tiling), .. }) = &mut sequence.gemm
        && sequence.rows.is_none()
    {
        *tiling = tiling.with_whole_rows(gemm, gpu).filter(|_| gemm.m == rows)?;
    }
    // Without a GEMM, a block takes no more short rows than make 256 elements.
    let longest = sequence.stages.iter().map(|stage| stage.lanes.len).max()?;
    let short_rows = 256 / longest.next_power_of_two().min(256);
    let block_rows =
        sequence.gemm.and_then(|gemm| gemm.small()).map_or(short_rows, |tiling| tiling.block_tile()[0]).min(rows);
    if sequence.stages.iter().any(|stage| stage.lanes.elements() / rows * block_rows > MAX_BLOCK_ELEMENTS) {
        return None;
    }
    sequence.rows = Some(rows);
    let keeps_to_rows = |access: &Access<Buffer>| matches!(access.region.space, Buffer::Node(id) if access.keeps_to_rows(rows, dag[id].bytes()));
    handed_on.iter().copied().flatten().all(keeps_to_rows).then_some(sequence)
}
