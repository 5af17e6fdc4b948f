//! Finds the runs of launches that become conditional nodes.
//!
//! A fused kernel exits at once if its guard fails, but a library's kernel cannot, and even an
//! empty launch costs a microsecond. Neighbours in the plan's order that have the same guard can be
//! one node: no path leaves such a run and comes back to it.

use std::ops::Range;

use crate::codegen::Helper;
use crate::compile::{Launch, Plan, Work};

/// Fewer kernels than this test their own guard and exit faster than a conditional node is evaluated.
const MIN_KERNELS: usize = 4;

/// Each run of launches that have one guard, and whether it is conditional.
pub(super) fn runs(plan: &Plan) -> impl Iterator<Item = (Range<usize>, bool)> {
    let mut end = 0;
    plan.launches.chunk_by(|a, b| a.guard == b.guard).map(move |launches| {
        let cannot_exit = |launch: &Launch| !matches!(launch.work, Work::Fused(_));
        end += launches.len();
        let pays = launches.len() >= MIN_KERNELS || launches.iter().any(cannot_exit);
        (end - launches.len()..end, !launches[0].guard.is_empty() && pays)
    })
}

/// The kernels that set the plan's conditional nodes.
pub(super) fn helpers(plan: &Plan) -> impl Iterator<Item = Helper> {
    let conditional = runs(plan).filter(|(_, conditional)| *conditional);
    conditional.map(|(launches, _)| Helper::SetConditional { conditions: plan.launches[launches.start].guard.len() })
}
