//! Finds the runs of launches that become conditional nodes.
//!
//! A fused kernel exits at once if its guard fails, but a library's kernel cannot, and even an
//! empty launch costs a microsecond. Neighbours in the plan's order that have the same guard can be
//! one node: no path leaves such a run and comes back to it.

use std::ops::Range;

use super::libraries::Version;
use crate::base::{Error, Result};
use crate::codegen::Helper;
use crate::compile::{Launch, OpWork, Plan, Work};

/// Fewer kernels than this test their own guard and exit faster than a conditional node is evaluated.
const MIN_KERNELS: usize = 4;

/// The first NVRTC that knows `cudaGraphSetConditional`.
const MIN_NVRTC: Version = Version { major: 12, minor: 3 };

/// Whether the plan may have conditional nodes. Without them, a launch that cannot exit runs in an untaken block too,
/// and its result is ignored. That is safe for our kernels and NVIDIA's, but a user's op may rely on its guard.
pub(super) fn are_available(plan: &Plan, nvrtc: Version) -> Result<bool> {
    let is_guarded_custom_op =
        |launch: &Launch| !launch.guard.is_empty() && matches!(launch.work.op(), Some(OpWork::Custom(_)));
    if nvrtc < MIN_NVRTC && plan.launches.iter().any(is_guarded_custom_op) {
        return Err(Error::VersionMismatch {
            library: "NVRTC".to_owned(),
            found: nvrtc.to_string(),
            needed: format!("{MIN_NVRTC} or later, for a custom op in a `when` block,"),
        });
    }
    Ok(nvrtc >= MIN_NVRTC)
}

/// Each run of launches that have one guard, and whether it is conditional.
pub(super) fn runs(plan: &Plan) -> impl Iterator<Item = (Range<usize>, bool)> {
    let mut end = 0;
    plan.launches.chunk_by(|a, b| a.guard == b.guard).map(move |launches| {
        let cannot_exit = |launch: &Launch| match &launch.work {
            Work::Sequences(sequences) => sequences.iter().any(|sequence| sequence.gemm.is_some()),
            work => !matches!(work, Work::Fused(_)),
        };
        end += launches.len();
        let pays = launches.len() >= MIN_KERNELS || launches.iter().any(cannot_exit);
        (end - launches.len()..end, !launches[0].guard.is_empty() && pays)
    })
}

/// The kernels that set the plan's conditional nodes.
pub(super) fn helpers(plan: &Plan) -> impl Iterator<Item = Helper> {
    let conditional = runs(plan).filter(|(_, conditional)| *conditional);
    let of_loops = plan.launches.iter().filter_map(|launch| launch.work.as_loop().map(|_| 1));
    let counts = conditional.map(|(launches, _)| plan.launches[launches.start].guard.len()).chain(of_loops);
    counts.map(|conditions| Helper::SetConditional { conditions })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::DType;
    use crate::compile::{Target, plan};
    use crate::graph::Graph;

    #[test]
    fn an_nvrtc_without_conditional_nodes_is_not_asked_for_them() {
        let g = Graph::new();
        let x = g.input("x", DType::F64, [64, 64]);
        g.when(g.scalar("go", DType::Bool), || g.output("y", x.matmul(x)));
        let plan = plan(&g.trace().unwrap(), Target::Sm(90).into());
        for (minor, expected) in [(1, false), (2, false), (3, true)] {
            let available = are_available(&plan, Version { major: 12, minor }).unwrap();
            let sources = super::super::program::helpers(&plan, available).into_iter().map(Helper::generate);
            assert_eq!(sources.into_iter().any(|source| source.code.contains("cudaGraphSetConditional")), expected);
        }
    }
}
