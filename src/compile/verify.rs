//! Checks a finished plan, by brute force and without the code that made it.
//!
//! 1. Every region lies inside its space, and edges point backwards.
//! 2. Only a commit writes a variable, and nothing writes a constant.
//! 3. No launch reads bytes that it also writes, but for an update in place, a result that takes an operand's, or
//!    what one stage of a chain hands to another.
//! 4. Every check is made, and precedes every commit and the report.
//! 5. A path orders any two launches that touch the same bytes, if either writes them, and any two collectives.
//! 6. No collective has a guard.

use super::{Arg, Buffer, Launch, Plan, Region, Space, Work};

/// Rules 4 and 5 take quadratic time, so they look at this many launches at the end of a plan.
const COMPARED: usize = 4096;

/// Whether a kernel is made for these two of its arguments having the same bytes.
fn overwrites(launch: &Launch, operand: &Region, result: &Region) -> bool {
    let is = |arg: usize, region: &Region| matches!(&launch.args[arg], Arg::Memory(own) if std::ptr::eq(own, region));
    let is_pair = |[load, store]: [usize; 2]| is(load, operand) && is(store, result);
    operand.bytes == result.bytes
        && match &launch.work {
            Work::Kernels { members, .. } => members[0].overwritten.iter().copied().any(is_pair),
            Work::Collective(own) => {
                own.op.keeps_shape() && (0..own.parts.len()).any(|part| is_pair([2 * part, 2 * part + 1]))
            }
            _ => false,
        }
}

fn conflict(earlier: &Launch, later: &Launch) -> bool {
    (earlier.may_set_latch() && later.reads_latch())
        || (earlier.work.exchange().is_some() && later.work.exchange().is_some())
        || earlier.regions().any(|a| later.regions().any(|b| (a.written || b.written) && a.overlaps(b)))
}

pub(super) fn verify(plan: &Plan) -> Result<(), String> {
    let mut made = vec![false; plan.trace.checks.len()];
    for (number, launch) in plan.launches.iter().enumerate() {
        let fault = |fault: &str| Err(format!("launch {number} {fault}"));
        let commits = launch.work.commits();
        if launch.after.iter().any(|&before| before >= number) {
            return fault("waits for a later one");
        }
        if launch.work.exchange().is_some() && !launch.guard.is_empty() {
            return fault("is a collective that a rank could skip");
        }
        for (region, own) in launch.regions().zip(&launch.buffers) {
            if region.bytes.is_empty() || region.bytes.end > plan.size_of(region.space) {
                return fault("leaves its space");
            }
            let is_status = launch.reads_latch() && *own == Buffer::Fixed(Space::Host);
            if region.written
                && !is_status
                && (region.space == Space::Constants || matches!(region.space, Space::Variable(_)) != commits)
            {
                return fault("writes where it may not");
            }
            let is_read = |(other, buffer): (&Region, &Buffer)| {
                let is_handed_on = matches!(launch.work, Work::Chains(_)) && buffer == own;
                !other.written && region.overlaps(other) && !overwrites(launch, other, region) && !is_handed_on
            };
            if region.written && launch.regions().zip(&launch.buffers).any(is_read) {
                return fault("reads what it writes");
            }
        }
        if launch.reads_latch() && made.contains(&false) {
            return fault("reads the latch before every check is made");
        }
        launch.checks.iter().for_each(|&check| made[check] = true);
    }

    let first = plan.launches.len().saturating_sub(COMPARED);
    let launches = &plan.launches[first..];
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    for (number, launch) in launches.iter().enumerate() {
        let mut own = vec![false; number];
        for before in launch.after.iter().filter_map(|before| before.checked_sub(first)) {
            own[before] = true;
            own.iter_mut().zip(&ancestors[before]).for_each(|(own, inherited)| *own |= inherited);
        }
        if let Some(other) = (0..number).find(|&other| !own[other] && conflict(&launches[other], launch)) {
            return Err(format!("launches {} and {} race", first + other, first + number));
        }
        ancestors.push(own);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::base::DType;
    use crate::compile::{Target, plan};
    use crate::graph::{Graph, Init};

    #[test]
    fn every_edge_is_needed() {
        let g = Graph::new();
        let w = g.param("w", DType::F32, [16, 16], Init::Zeros);
        let hidden = w.get().index_select(0, g.input("rows", DType::I64, [32])).matmul(w).tanh();
        let loss = hidden.matmul(w).square().sum_all();
        g.require_finite(loss);
        w.set(w - loss.grad(w));

        let mut plan = plan(&g.trace().unwrap(), Target::Sm(90));
        assert_eq!(super::verify(&plan), Ok(()));
        assert!(plan.critical_path(|_| 1).len() < plan.launches.len(), "the plan has branches");
        for launch in 0..plan.launches.len() {
            for edge in 0..plan.launches[launch].after.len() {
                let removed = plan.launches[launch].after.remove(edge);
                assert!(super::verify(&plan).unwrap_err().contains("race"));
                plan.launches[launch].after.insert(edge, removed);
            }
        }
    }
}
