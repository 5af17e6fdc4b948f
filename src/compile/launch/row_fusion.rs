//! The `row-fusion` pass: joins small kernels that work row by row into one launch, with a `__syncthreads` in place of
//! each edge.
//!
//! Ordinary fusion needs a value at the very position where it was computed. Row fusion needs it only in the same row,
//! since a block owns whole rows through all stages. So an LSTM's gates follow their norm, and a loss its logits.
//!
//! A launch's level is the length of the longest path to it. A launch joins a sequence only if all else that it waits for
//! has a lower level than the sequence's first launch. Levels then still rise along every edge, so there is no cycle.

use super::merge::Merger;
use crate::base::SharedSort;
use crate::compile::{
    Arg, Buffer, FusedKernel, GemmMethod, GeneratedGemm, GpuSpec, Index, KernelSequence, Launch, STEP,
};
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
    let rows = sequence.stages.iter().find(|stage| stage.lanes.len > 1)?.lanes.points();
    let fits = |stage: &FusedKernel| {
        let lanes = stage.lanes;
        let has_rows =
            if lanes.len > 1 { lanes.inner == 1 && lanes.outer == rows } else { lanes.points().is_multiple_of(rows) };
        // A larger kernel gains little by saving a launch, and does better with loops of its own.
        has_rows && lanes.elements() <= 2 * gpu.latency_bound_elements()
    };
    // Recomputed work that ran early would be kept in memory from then on.
    let is_one_round = merger.launch(first).round(dag) == merger.launch(second).round(dag);
    if sequence.stages.len() > MAX_STAGES || !is_one_round || !sequence.stages.iter().all(|stage| fits(stage)) {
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
    let args: Vec<_> = [first, second].into_iter().flat_map(|number| &merger.launch(number).args).collect();
    keeps_to_rows(dag, &sequence, &args, rows).then_some(sequence)
}

/// Whether each buffer that passes from one stage to another is written and read only in the current row.
fn keeps_to_rows(dag: &Dag, sequence: &KernelSequence, args: &[&Arg<Buffer>], rows: usize) -> bool {
    /// Two more loop counters, which stand for the row and for the position of a map's point in it.
    const ROW: usize = 2;
    const COLUMN: usize = 3;
    let row = Index::axis(ROW, rows);
    let mut accesses = Vec::new();
    for (stage, first_arg) in sequence.stages_with_args() {
        let width = stage.lanes.points() / rows;
        let counters = [Index::axis(COLUMN, width).plus(&row, width as i64), Index::axis(STEP, stage.lanes.len)];
        for (param, index) in stage.accesses() {
            accesses.extend(args[first_arg + param].region().map(|region| (region, index, counters.clone())));
        }
    }
    let is_accessed =
        |buffer, written| accesses.iter().any(|(region, ..)| region.space == buffer && region.written == written);
    accesses.iter().all(|(region, index, counters)| match region.space {
        buffer if !is_accessed(buffer, !region.written) => true,
        Buffer::Node(id) if dag[id].count().is_multiple_of(rows) => {
            let position = index.substituted(counters).shifted((region.bytes.start / dag[id].dtype.size()) as i64);
            position.div_rem(dag[id].count() / rows).0 == row
        }
        _ => false,
    })
}
