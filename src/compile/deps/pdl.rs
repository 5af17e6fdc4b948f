//! The `pdl` pass: lets a kernel start before its predecessor has ended, by programmatic dependent launch.
//!
//! Every generated kernel waits for its predecessor (`griddepcontrol.wait`), and only then lets its own successor start.
//! So when a kernel starts, that one predecessor is all that may be unfinished among its dependencies. An argument that
//! the predecessor does not write is prefetchable: the kernel may load it before it waits.
//!
//! That is too little time to load weights, if the predecessor is short. Such a predecessor *releases early*: it lets its successor
//! start at once. Two launches may then be unfinished, and an argument is prefetchable if neither writes it.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::compile::{
    Arg, ArgList, FusedKernel, GeneratedGemmArgs, GpuSpec, Launch, Machine, OpWork, Region, Space, Work,
};

pub(in crate::compile) fn add_pdl(launches: &mut [Launch], gpu: GpuSpec) {
    let times: Vec<_> = launches.iter().map(|launch| gpu.launch_ns(launch)).collect();
    // The time of the longest path up to the end of each launch, and of the longest from that end on.
    let mut depths = Vec::<usize>::new();
    for (launch, time) in launches.iter().zip(&times) {
        depths.push(time + launch.after.iter().map(|&before| depths[before]).max().unwrap_or(0));
    }
    let mut heights = vec![0; launches.len()];
    for (number, launch) in launches.iter().enumerate().rev() {
        launch.after.iter().for_each(|&before| heights[before] = heights[before].max(heights[number] + times[number]));
    }

    let mut has_successor = vec![false; launches.len()];
    for number in 0..launches.len() {
        let (earlier, [launch, ..]) = launches.split_at_mut(number) else { continue };
        let ends_last = launch.after.iter().copied().max_by_key(|&before| (depths[before], Reverse(before)));
        launch.pdl_after = ends_last.filter(|&before| {
            // Blocks that wait take room, so only the successor with the longest way ahead starts early.
            let is_critical = heights[before] == heights[number] + times[number] && !has_successor[before];
            // No such edge can enter or leave a conditional node, which holds neighbours that have one guard.
            let is_beside = |other: &Launch| other.guard == launch.guard;
            let stays_inside = match launch.guard[..] {
                [] => is_beside(&earlier[before]),
                _ => earlier[before..].iter().all(is_beside),
            };
            gpu.has_pdl() && is_critical && stays_inside && can_overlap(&earlier[before], launch)
        });
        if let Some(before) = launch.pdl_after {
            has_successor[before] = true;
            let has_one_unfinished = earlier[before].unfinished(earlier).count() == 1;
            if has_one_unfinished && times[before] <= times[number] && waits_for_weights(launch, gpu) {
                release_early(&mut earlier[before]);
            }
        }
        mark_prefetchable(launch, &Vec::from_iter(launch.unfinished(earlier)));
    }
}

/// Whether nearly all that a launch moves are variables, which it starts to load before it waits, and which take a while to arrive.
fn waits_for_weights(launch: &Launch, gpu: GpuSpec) -> bool {
    let (weights, others): (Vec<_>, Vec<_>) =
        launch.regions().partition(|region| matches!(region.space, Space::Variable(_)) && !region.written);
    let [weights, others] =
        [weights, others].map(|regions| regions.iter().map(|region| region.bytes.len()).sum::<usize>());
    let prefetches =
        matches!(launch.work, Work::Fused(_)) || matches!(launch.work.op(), Some(OpWork::CachedAttention(_)));
    prefetches && !launch.reads_latch() && weights / 8 >= others && weights >= Machine::Gpu(gpu).bytes_in_a_launch() / 8
}

/// Only fused kernels can.
fn release_early(launch: &mut Launch) {
    let first = match &mut launch.work {
        Work::Fused(kernels) => &mut kernels.members[0],
        Work::Sequences(sequences) if sequences[0].gemm.is_none() => &mut sequences[0].stages[0],
        _ => return,
    };
    Arc::make_mut(first).releases_early = true;
}

/// Whether `launch` may start while `running` has not ended.
fn can_overlap(running: &Launch, launch: &Launch) -> bool {
    // PDL joins two kernel nodes, which a copy, NCCL or a user's op need not be. A persistent loop needs
    // the GPU's room for its own blocks.
    let ends_in_kernel = |launch: &Launch| {
        launch.work != Work::Upload
            && !matches!(launch.work.op(), Some(OpWork::Custom(_) | OpWork::Collective(_) | OpWork::PersistentLoop(_)))
    };
    // A commit reads the latch before it waits.
    let latch_races = launch.reads_latch() && (running.may_set_latch() || running.work.is_library_call());
    ends_in_kernel(running) && ends_in_kernel(launch) && !launch.work.is_library_call() && !latch_races
}

/// Tells the launch's kernels which of their arguments neither they nor the `running` launches write.
fn mark_prefetchable(launch: &mut Launch, running: &[&Launch]) {
    // Only one kernel updates a variable, and no other that reads it runs after that.
    let regions = running.iter().copied().chain([&*launch]).flat_map(Launch::regions);
    let written: Vec<_> =
        regions.filter(|region| region.written && !matches!(region.space, Space::Variable(_))).collect();
    // A library's kernel may let its successor start before it has waited itself.
    let is_after_library = running.iter().any(|running| running.work.is_library_call());
    let is_prefetchable = |region: &Region| {
        !(is_after_library && region.space == Space::Workspace || written.iter().any(|other| other.overlaps(region)))
    };
    let flags: Vec<_> = launch.args.iter().map(|arg| Arg::region(arg).is_some_and(is_prefetchable)).collect();

    let mut rest = &flags[..];
    let mut take = |count: usize| rest.split_off(..count).expect("each parameter has an argument");
    let mark = |kernel: &mut Arc<FusedKernel>, flags: &[bool]| {
        Arc::make_mut(kernel).prefetchable = (0..flags.len()).filter(|&param| flags[param]).collect();
    };
    match &mut launch.work {
        Work::Fused(kernels) => kernels.members.iter_mut().for_each(|kernel| mark(kernel, take(kernel.params.len()))),
        Work::Sequences(sequences) => {
            for sequence in sequences {
                let gemm_flags = take(sequence.gemm_arg_count());
                if let Some(gemm) = &mut sequence.gemm {
                    let GeneratedGemmArgs { left, right, .. } = GeneratedGemmArgs::from_list(gemm_flags);
                    gemm.prefetchable = [left, right];
                }
                sequence.stages.iter_mut().for_each(|kernel| mark(kernel, take(kernel.params.len())));
            }
        }
        // The other kernels wait before they load anything.
        _ => {}
    }
}
