//! CUDA C++ for the launches of a plan. It calls no driver, and no text of the user's enters it.
//!
//! | Place | Writes |
//! |---|---|
//! | `fused/` | Fused kernels: maps, row and column reductions, and GEMMs with their epilogues |
//! | `ops/` | The kernels of coarse ops, from templates in `.cuh` files |
//! | `support/` | The kernels around a step: the latch, the ranks' vote, tables and copies |
//! | `cpp.rs`, `writer.rs`, `entry.rs` | Typed expressions, indented text, and a kernel's entry point |
//! | `prelude.cuh` | What every kernel may use |

mod cpp;
mod entry;
mod fused;
mod mma;
mod ops;
mod support;
mod writer;

use std::collections::HashSet;

pub(crate) use self::entry::{KernelSource, PRELUDE, TensorMap};
pub(crate) use self::ops::{direct_conv, plain_gemm};
pub(crate) use self::support::{CopyListArgs, CopyOutputArgs, DrawArgs, FillArgs, GatherRowsArgs, Helper, RecastArgs};
use crate::compile::{GpuSpec, Plan, Work};

/// Each distinct kernel of a plan, in order of first use. A plan for the CPU has none.
pub(crate) fn generate_all(plan: &Plan) -> Vec<(&Work, KernelSource)> {
    let Some(gpu) = plan.machine.gpu() else { return Vec::new() };
    let mut seen = HashSet::new();
    let distinct = plan.launches.iter().map(|launch| &launch.work).filter(|&work| seen.insert(work));
    distinct.filter_map(|work| Some((work, generate(work, gpu)?))).collect()
}

/// The kernel for `work`, unless a copy node or a library does it.
fn generate(work: &Work, gpu: GpuSpec) -> Option<KernelSource> {
    match work {
        Work::Upload => None,
        Work::Fused(kernels) => Some(fused::generate(kernels, gpu)),
        Work::Sequences(sequences) => Some(fused::generate_sequences(sequences, gpu)),
        Work::Op(op) => ops::generate(op, gpu),
        Work::WriteRows(writes) => Some(support::write_rows(writes)),
        Work::CastVote => Some(support::cast_vote()),
        Work::ApplyVote => Some(support::apply_vote()),
        Work::Report => Some(support::report()),
    }
}
