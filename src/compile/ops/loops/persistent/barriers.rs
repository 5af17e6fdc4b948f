//! Where the blocks of a group wait for each other, and what a stage may load before that.

use std::sync::Arc;

use super::dependencies::Dependency;
use super::{StageStart, TripStage};
use crate::compile::GeneratedGemmArgs;

/// The prefetches of a phase all take registers at once.
const MAX_PHASE_STAGES: usize = 5;

/// Sets where each stage starts a phase, waits and arrives, so that a barrier lies within each dependency that `crosses_blocks`.
pub(super) fn place(stages: &mut [TripStage], dependencies: &[Dependency], crosses_blocks: &[bool]) {
    let crossing = dependencies.iter().zip(crosses_blocks).filter_map(|(own, &crosses)| crosses.then_some(own));
    let (within_trip, carried): (Vec<_>, Vec<_>) = crossing.clone().partition(|own| own.distance <= own.reader);
    for dependency in within_trip.into_iter().chain(carried) {
        if !starts_before(stages, dependency).any(|start| start == StageStart::Barrier) {
            stages[dependency.reader].start = StageStart::Barrier;
        }
    }
    let head = head(stages);
    let order = Vec::from_iter((head..stages.len()).chain(0..head));
    let is_awaited = |&&number: &&usize| crossing.clone().any(|dependency| dependency.writer == number);
    let between_barriers = order.chunk_by(|_, &next| stages[next].start != StageStart::Barrier);
    let last_writers = between_barriers.map(|numbers| *numbers.iter().rfind(is_awaited).unwrap_or(&numbers[0]));
    for number in Vec::from_iter(last_writers) {
        stages[number].arrives = crosses_blocks.contains(&true);
    }

    let mut in_phase = MAX_PHASE_STAGES;
    for number in order {
        let start = &mut stages[number].start;
        if *start == StageStart::Follows && in_phase == MAX_PHASE_STAGES {
            *start = StageStart::Phase;
        }
        in_phase = if *start == StageStart::Follows { in_phase + 1 } else { 1 };
    }
}

/// How many stages come before the first barrier, if there is one.
pub(super) fn head(stages: &[TripStage]) -> usize {
    stages.iter().position(|stage| stage.start == StageStart::Barrier).unwrap_or(0)
}

/// The starts of the stages from the reader back to the one after the writer.
fn starts_before(stages: &[TripStage], dependency: &Dependency) -> impl Iterator<Item = StageStart> {
    let backwards = stages.iter().rev().cycle().skip(stages.len() - 1 - dependency.reader);
    backwards.take(dependency.distance).map(|stage| stage.start)
}

/// Tells each stage which of its arguments are ready when its phase starts.
pub(super) fn mark_prefetchable(stages: &mut [TripStage], dependencies: &[Dependency], crosses_blocks: &[bool]) {
    let mut is_ready = Vec::from_iter(stages.iter().map(|stage| vec![true; stage.args.len()]));
    for (dependency, &crosses_blocks) in dependencies.iter().zip(crosses_blocks) {
        let mut starts = starts_before(stages, dependency);
        let is_of_earlier_phase = starts.any(|start| start != StageStart::Follows);
        is_ready[dependency.reader][dependency.arg] &=
            is_of_earlier_phase && (!crosses_blocks || starts.any(|start| start == StageStart::Barrier));
    }
    for (stage, is_ready) in stages.iter_mut().zip(is_ready) {
        let first_arg = stage.sequence.gemm_arg_count();
        if let Some(gemm) = &mut stage.sequence.gemm {
            let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::POSITIONS;
            gemm.prefetchable = [is_ready[left], is_ready[right]];
        }
        let kernel = Arc::make_mut(&mut stage.sequence.stages[0]);
        kernel.prefetchable = (0..kernel.params.len()).filter(|param| is_ready[first_arg + param]).collect();
    }
}
