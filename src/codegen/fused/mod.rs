//! Fused kernels. This file writes the entry point of one, or of several that are packed into one launch.
//!
//! | File | Writes or decides |
//! |---|---|
//! | `body.rs` | The function that holds one kernel |
//! | `loops.rs`, `reduction.rs` | Its loops: the map, and the row and column reductions |
//! | `expr.rs` | Its scalar expressions |
//! | `tiling.rs`, `vectorize.rs`, `prefetch.rs` | Its threads, its vector accesses and its early loads |
//! | `staging.rs` | The long rows that it keeps in shared memory |
//! | `transposition.rs` | The tiles of a map over a transposed operand |
//! | `hoist.rs` | The loops of a map that uses a value for each channel |
//! | `column_sums.rs` | The loops of a row kernel that also sums columns |
//! | `sequence.rs`, `gemm.rs` | Launches from row fusion and horizontal fusion, and small generated GEMMs |
//! | `persistent_gemm.rs`, `epilogue.rs` | Large generated GEMMs, and the loops of their epilogues |
//! | `persistent_loop.rs` | A whole loop as one kernel |

mod body;
mod column_sums;
mod epilogue;
mod expr;
mod gemm;
mod hoist;
mod loops;
mod persistent_gemm;
mod persistent_loop;
mod prefetch;
mod reduction;
mod sequence;
mod staging;
mod tiling;
mod transposition;
mod vectorize;

use std::collections::HashMap;

use self::body::{KernelBody, operations};
pub(super) use self::persistent_loop::generate_loop;
pub(super) use self::sequence::generate_sequences;
use self::tiling::{BlockShare, MAX_THREADS};
use super::entry::{EntryPoint, KernelSource};
use super::writer::emit;
use crate::compile::{FusedKernel, FusedKernels, GpuSpec, MERGED_THREADS};

pub(super) fn generate(kernels: &FusedKernels, gpu: GpuSpec) -> KernelSource {
    let FusedKernels { members, commits, reports } = kernels;
    let arg_count: usize = members.iter().map(|kernel| kernel.params.len()).sum();
    let mut entry = EntryPoint::listed(arg_count + usize::from(*reports));
    entry.releases_early = members.iter().any(|kernel| kernel.releases_early);
    let hoisted = kernels.as_single().and_then(|kernel| hoist::hoisted(kernel, gpu));
    // Equal members share a body.
    let mut bodies: Vec<KernelBody<'_>> = Vec::new();
    let mut body_numbers: HashMap<&FusedKernel, usize> = HashMap::new();
    let mut table = Vec::new();
    let mut blocks = 0;
    for (kernel, first_arg) in kernels.members_with_args() {
        let kernel = hoisted.as_ref().unwrap_or(kernel);
        let body = *body_numbers.entry(kernel).or_insert_with(|| {
            let share = BlockShare::Free { max_threads: if members.len() > 1 { MERGED_THREADS } else { MAX_THREADS } };
            bodies.push(KernelBody::define(&mut entry.code, bodies.len(), kernel, share, gpu));
            bodies.len() - 1
        });
        table.push(format!("{{{blocks}, {first_arg}, {body}}}"));
        blocks += bodies[body].tiling.blocks;
    }
    if members.len() > 1 {
        emit!(entry.code, "struct Member {{ u32 first_block, first_arg, body; }};");
        emit!(entry.code, "__constant__ Member members[] = {{{}}};\n", table.join(", "));
    }

    entry.shared_bytes = bodies[0].shared_bytes;
    let name = match (commits, &members[..]) {
        (true, _) => "commit".to_owned(),
        (false, [kernel]) => kernel_name(kernel.template(), operations(kernel)),
        (false, _) => "pack".to_owned(),
    };
    let threads = bodies.iter().map(|body| body.tiling.threads()).fold(0, usize::max);
    entry.finish_without_wait(&name, [blocks, threads], |code| {
        emit!(code, "const auto before = [] {{ pdl_wait(); }};");
        // The PDL predecessor of a commit makes no check, so the latch may be read before the wait.
        emit!(code, "const bool has_failed = {};", if *commits { "params.latch->key != 0" } else { "false" });
        if let Some(status) = kernels.status_arg() {
            emit!(code, "if (blockIdx.x == 0 && threadIdx.x == 0) report(params.latch, (u64*)params.args[{status}]);");
        }
        if members.len() == 1 {
            emit!(code, "if (has_failed) return pdl_wait();");
            return emit!(code, "{};", bodies[0].call("blockIdx.x", "params.latch", "params.args", "before"));
        }
        emit!(code, "u32 low = 0, high = {};", members.len());
        code.block(format_args!("while (high - low > 1)"), |code| {
            emit!(code, "const u32 middle = (low + high) / 2;");
            emit!(code, "if (members[middle].first_block <= blockIdx.x) low = middle; else high = middle;");
        });
        emit!(code, "const u32 block = blockIdx.x - members[low].first_block;");
        emit!(code, "const u64* args = params.args + members[low].first_arg;");
        emit!(code, "if (has_failed) return pdl_wait();");
        code.block(format_args!("switch (members[low].body)"), |code| {
            for (number, body) in bodies.iter().enumerate() {
                // A barrier does not wait for warps that have ended, so a narrower member lets its spare threads return.
                let own = body.tiling.threads();
                let spare = if own < threads { format!("if (threadIdx.x >= {own}) return; ") } else { String::new() };
                emit!(code, "case {number}: {spare}{}; return;", body.call("block", "params.latch", "args", "before"));
            }
        });
    })
}

/// A name for profilers, such as `row_amax_sub_exp_sum`.
fn kernel_name(kind: &str, operations: impl IntoIterator<Item = &'static str>) -> String {
    operations.into_iter().take(4).fold(kind.to_owned(), |name, operation| name + "_" + operation)
}
