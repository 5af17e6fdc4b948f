//! Checks a finished plan, by brute force and without the code that made it. It runs with debug assertions on.
//!
//! 1. A launch has the arguments that its work names, each of the right kind.
//! 2. Every region lies inside its space, and edges point backwards.
//! 3. Only a commit writes a variable, and nothing writes a constant.
//! 4. No launch reads bytes that it also writes, but for an update in place, a result that takes an operand's bytes, or
//!    what one stage of a sequence hands to another.
//! 5. Every check is made before any launch reads the latch.
//! 6. A path orders any two launches that touch the same bytes, if either writes them, and any two collectives.
//! 7. No collective has a guard.
//! 8. PDL joins a generated kernel to a launch that it waits for, on a GPU that has it. Before its wait, that kernel loads
//!    nothing that may still be written, the latch included.

use std::ptr;

use super::{Arg, ArgKinds, Bucket, Buffer, CollectiveArgs, GpuSpec, Launch, MAX_ARGS, Plan, Region, Space, Work};

/// Rule 6 takes quadratic time, so it looks at this many launches at the end of a plan.
const MAX_COMPARED: usize = 4096;

/// What is wrong with a launch.
type Verified = Result<(), &'static str>;

fn ensure(holds: bool, fault: &'static str) -> Verified {
    if holds { Ok(()) } else { Err(fault) }
}

pub(super) fn verify(plan: &Plan) -> Result<(), String> {
    let mut is_made = vec![false; plan.trace.checks.len()];
    for (number, launch) in plan.launches.iter().enumerate() {
        let verified = || {
            verify_args(launch)?;
            ensure(launch.after.iter().all(|&before| before < number), "waits for a later one")?;
            verify_regions(plan, launch)?;
            ensure(!launch.reads_latch() || !is_made.contains(&false), "reads the latch before every check is made")?;
            ensure(
                launch.work.bucket().is_none() || launch.guard.is_empty(),
                "is a collective that a rank could skip",
            )?;
            verify_pdl(plan, launch)
        };
        verified().map_err(|fault| format!("launch {number} {fault}"))?;
        launch.checks.iter().for_each(|&check| is_made[check] = true);
    }
    verify_order(plan)
}

fn verify_args(launch: &Launch) -> Verified {
    let kinds = launch.work.arg_kinds();
    ensure(kinds.len() <= MAX_ARGS || launch.work.is_library_call(), "has more arguments than a kernel may")?;
    ensure(kinds.len() == launch.args.len(), "has another number of arguments than its work names")?;
    ensure(kinds.iter().zip(&launch.args).all(|(kind, arg)| kind.accepts(arg)), "has an argument of the wrong kind")
}

fn verify_regions(plan: &Plan, launch: &Launch) -> Verified {
    let regions = || launch.regions().zip(&launch.buffers);
    for (region, buffer) in regions() {
        ensure(!region.bytes.is_empty() && region.bytes.end <= plan.size_of(region.space), "leaves its space")?;
        if !region.written {
            continue;
        }
        let is_status = launch.reads_latch() && *buffer == Buffer::Fixed(Space::Host);
        let is_variable = matches!(region.space, Space::Variable(_));
        let may_write = is_status || (region.space != Space::Constants && is_variable == launch.work.commits());
        ensure(may_write, "writes where it may not")?;
        let is_clobbered = |(read, its_buffer): (&Region, &Buffer)| {
            let is_handed_on = matches!(launch.work, Work::Sequences(_)) && its_buffer == buffer;
            !read.written && region.overlaps(read) && !is_in_place(launch, read, region) && !is_handed_on
        };
        ensure(!regions().any(is_clobbered), "reads what it writes")?;
    }
    Ok(())
}

/// Whether the launch's code is made for these two of its arguments having the same bytes.
fn is_in_place(launch: &Launch, operand: &Region, result: &Region) -> bool {
    let is = |arg: &Arg, region: &Region| arg.region().is_some_and(|own| ptr::eq(own, region));
    let is_pair = |loaded: &Arg, stored: &Arg| is(loaded, operand) && is(stored, result);
    let args = &launch.args;
    operand.bytes == result.bytes
        && match (&launch.work, launch.work.bucket()) {
            (Work::Fused(kernels), _) => {
                kernels.members[0].in_place.iter().any(|&[load, store]| is_pair(&args[load], &args[store]))
            }
            (_, Some(bucket)) if bucket.op.keeps_shape() => {
                Bucket::args(&Vec::from_iter(args)).any(|CollectiveArgs { operand, result }| is_pair(operand, result))
            }
            _ => false,
        }
}

fn verify_pdl(plan: &Plan, launch: &Launch) -> Verified {
    let prefetched = launch.prefetchable();
    let writes_any = |writer: &Launch| {
        let mut written = writer.regions().filter(|region| region.written);
        written.any(|written| prefetched.iter().any(|&loaded| !ptr::eq(loaded, written) && loaded.overlaps(written)))
    };
    // A later stage loads early too, and so before the stages in front of it have stored anything.
    ensure(!writes_any(launch), "prefetches what it writes itself")?;

    let Some(before) = launch.pdl_after else { return Ok(()) };
    let running = &plan.launches[before];
    ensure(plan.machine.gpu().is_some_and(GpuSpec::has_pdl), "uses PDL on a device without it")?;
    ensure(launch.after.contains(&before), "uses PDL on an edge that it does not have")?;
    let is_generated = !launch.work.is_library_call() && launch.work != Work::Upload;
    ensure(is_generated, "starts early, but may not wait")?;
    let mut since = plan.launches[before..].iter().take_while(|other| !ptr::eq(*other, launch));
    let stays_inside =
        (launch.guard.is_empty() && running.guard.is_empty()) || since.all(|other| other.guard == launch.guard);
    ensure(stays_inside, "uses PDL across the edge of a conditional node")?;
    launch.unfinished(&plan.launches).try_for_each(|running| {
        ensure(!writes_any(running), "prefetches what its PDL predecessor writes")?;
        ensure(
            !launch.reads_latch() || !running.may_set_latch(),
            "reads the latch while its PDL predecessor may set it",
        )?;
        // Nothing is known of how a library's kernels follow one another, nor of what they do with the workspace.
        let is_in_workspace = |region: &&Region| region.space == Space::Workspace;
        let trusts_library =
            running.work.is_library_call() && (launch.reads_latch() || prefetched.iter().any(is_in_workspace));
        ensure(!trusts_library, "prefetches from the workspace or the latch behind a library call")
    })
}

fn conflict(earlier: &Launch, later: &Launch) -> bool {
    (earlier.may_set_latch() && later.reads_latch())
        || (earlier.work.bucket().is_some() && later.work.bucket().is_some())
        || earlier.regions().any(|a| later.regions().any(|b| (a.written || b.written) && a.overlaps(b)))
}

fn verify_order(plan: &Plan) -> Result<(), String> {
    let first = plan.launches.len().saturating_sub(MAX_COMPARED);
    let launches = &plan.launches[first..];
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    for (number, launch) in launches.iter().enumerate() {
        let mut is_ancestor = vec![false; number];
        for before in launch.after.iter().filter_map(|before| before.checked_sub(first)) {
            is_ancestor[before] = true;
            is_ancestor.iter_mut().zip(&ancestors[before]).for_each(|(own, inherited)| *own |= inherited);
        }
        if let Some(other) = (0..number).find(|&other| !is_ancestor[other] && conflict(&launches[other], launch)) {
            return Err(format!("launches {} and {} race", first + other, first + number));
        }
        ancestors.push(is_ancestor);
    }
    Ok(())
}

#[cfg(test)]
mod tests;
