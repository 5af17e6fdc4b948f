//! Lets a kernel start before the end of the launch that it waits for last, by a programmatic edge.
//!
//! Every generated kernel first waits for that launch, and only then lets its own successor start. When a kernel
//! starts, all else that it depends on has therefore finished. What it reads from those is *settled*, and it may
//! load that while it waits.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Arg, Buffer, Kernel, Launch, Plan, Region, Space, Target, Work};

const LAUNCH_NS: usize = 1500;

/// Rough nanoseconds, which only have to tell a long path from a short one.
fn estimate(launch: &Launch) -> usize {
    let bytes = launch.regions().zip(&launch.buffers).filter(|(_, buffer)| !matches!(buffer, Buffer::Scratch(_)));
    let moved = bytes.fold(0, |sum: usize, (region, _)| sum.saturating_add(region.bytes.len() / 3000));
    let launches = if launch.work.is_library_call() {
        3
    } else if launch.work.has_product() {
        2
    } else {
        1
    };
    launches * (LAUNCH_NS + moved.min(u32::MAX as usize))
}

pub(super) fn arrange(plan: &mut Plan) {
    let Target::Sm(capability) = plan.target else { return };
    let launches = &mut plan.launches;
    // The time of the longest path through to the end of each launch, and that of the longest from there on.
    let times: Vec<_> = launches.iter().map(estimate).collect();
    let mut depths = Vec::<usize>::new();
    let mut heights = vec![0; launches.len()];
    for (launch, time) in launches.iter().zip(&times) {
        depths.push(time + launch.after.iter().map(|&before| depths[before]).max().unwrap_or(0));
    }
    for (number, launch) in launches.iter().enumerate().rev() {
        launch.after.iter().for_each(|&before| heights[before] = heights[before].max(heights[number] + times[number]));
    }
    let mut is_taken = vec![false; launches.len()];
    for number in 0..launches.len() {
        let (earlier, [launch, ..]) = launches.split_at_mut(number) else { continue };
        let is_kernel = |launch: &Launch| {
            launch.guard.is_empty() && !matches!(launch.work, Work::Upload | Work::Custom(_) | Work::Collective(_))
        };
        let can_start_early = capability >= 90 && is_kernel(launch) && !launch.work.is_library_call();
        let last = launch.after.iter().copied().max_by_key(|&before| (depths[before], Reverse(before)));
        launch.overlaps = last.filter(|&before| {
            let running = &earlier[before];
            // A commit reads the latch before it waits.
            let may_trip_latch = running.may_set_latch() || running.work.is_library_call();
            // Blocks that wait take room, so only the successor with the longest way ahead may.
            let is_next = heights[before] == heights[number] + times[number] && !is_taken[before];
            can_start_early && is_kernel(running) && is_next && !(launch.reads_latch() && may_trip_latch)
        });
        launch.overlaps.into_iter().for_each(|before| is_taken[before] = true);
        mark_settled(launch, launch.overlaps.map(|before| &earlier[before]));
    }
}

fn mark_settled(launch: &mut Launch, running: Option<&Launch>) {
    let written = running.into_iter().chain([&*launch]).flat_map(Launch::regions);
    let written: Vec<_> =
        written.filter(|region| region.written && !matches!(region.space, Space::Variable(_))).collect();
    let is_settled = |region: &Region| match running {
        // A library's kernel may let its successor start before it has waited itself.
        Some(running) if running.work.is_library_call() && region.space == Space::Workspace => false,
        // Only one kernel updates a variable, and no other that reads it runs after that.
        _ => !written.iter().any(|other| other.overlaps(region)),
    };
    let settled: Vec<_> = launch.args.iter().map(|arg| matches!(arg, Arg::Memory(own) if is_settled(own))).collect();
    let mut rest = &settled[..];
    let mut take = |count: usize| rest.split_off(..count).expect("each parameter has an argument");
    let mark = |kernel: &mut Arc<Kernel>, own: &[bool]| {
        let settled = (0..own.len()).filter(|&param| own[param]).collect();
        *kernel = Arc::new(Kernel { settled, ..Kernel::clone(kernel) });
    };
    match &mut launch.work {
        Work::Kernels { members, .. } => members.iter_mut().for_each(|kernel| mark(kernel, take(kernel.params.len()))),
        Work::Chains(chains) => {
            for chain in chains {
                chain.product.iter_mut().for_each(|tiled| tiled.settled.copy_from_slice(take(2)));
                chain.stages.iter_mut().for_each(|kernel| mark(kernel, take(kernel.params.len())));
            }
        }
        _ => {}
    }
}
