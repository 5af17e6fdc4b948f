//! Finds the stretches of a plan that become conditional nodes.
//!
//! A generated kernel leaves at once if its guard fails, but a library's kernel cannot, and even an
//! empty launch costs a microsecond. Neighbours in the plan's order that have the same guard can be
//! one node: no path leaves such a stretch and comes back to it.

use std::ops::Range;

use crate::codegen::Helper;
use crate::compile::{Launch, Plan, Work};

/// Fewer kernels than this leave sooner than a conditional node is decided.
const WORTH_A_NODE: usize = 4;

/// Each stretch of the plan's launches, and whether it is conditional.
pub(super) fn stretches(plan: &Plan) -> impl Iterator<Item = (Range<usize>, bool)> {
    let mut end = 0;
    plan.launches.chunk_by(|a, b| a.guard == b.guard).map(move |launches| {
        let cannot_leave = |launch: &Launch| !matches!(launch.work, Work::Kernels { .. });
        end += launches.len();
        let pays = launches.len() >= WORTH_A_NODE || launches.iter().any(cannot_leave);
        (end - launches.len()..end, !launches[0].guard.is_empty() && pays)
    })
}

/// The kernels that decide the plan's conditional nodes.
pub(super) fn deciders(plan: &Plan) -> impl Iterator<Item = Helper> {
    let conditional = stretches(plan).filter(|(_, conditional)| *conditional);
    conditional.map(|(launches, _)| Helper::Decide { conditions: plan.launches[launches.start].guard.len() })
}
