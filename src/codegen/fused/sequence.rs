//! The entry point of a launch of sequences, each of which has some of the launch's blocks.
//!
//! A stage gets all that comes before it as a lambda, and runs that once its own first loads are under way.

use super::body::{KernelBody, operations};
use super::tiling::{BlockShare, MAX_THREADS, ThreadTiling};
use super::{gemm, kernel_name, persistent_gemm};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{GemmMethod, GeneratedGemm, GeneratedGemmArgs, GpuSpec, KernelSequence, MERGED_THREADS};

pub(in crate::codegen) fn generate_sequences(sequences: &[KernelSequence], gpu: GpuSpec) -> KernelSource {
    if let Some(GeneratedGemm { gemm, method: GemmMethod::Persistent(tiling), .. }) = &sequences[0].gemm {
        return persistent_gemm::generate(&sequences[0], gemm, *tiling, gpu);
    }
    let mut entry = EntryPoint::listed(sequences.iter().map(KernelSequence::arg_count).sum());
    if let Some(bytes) = sequences.iter().filter_map(|sequence| Some(sequence.gemm?.small()?.shared_bytes())).max() {
        entry.shared_bytes = bytes;
        gemm::include(&mut entry.code, false);
    }
    let max_threads = if sequences.len() > 1 { MERGED_THREADS } else { MAX_THREADS };
    let mut branches = Vec::new();
    let mut first_block = 0;
    let mut widest = 0;
    for (number, (sequence, first_arg)) in KernelSequence::with_args(sequences).enumerate() {
        emit!(entry.code, "namespace sequence{number} {{");
        let [blocks, threads] = define(&mut entry, sequence, max_threads, gpu);
        emit!(entry.code, "}}  // namespace sequence{number}\n");
        let call =
            format!("sequence{number}::run(blockIdx.x - {first_block}, params.latch, params.args + {first_arg})");
        first_block += blocks;
        widest = widest.max(threads);
        // A barrier does not wait for warps that have ended, so a narrower sequence lets its spare threads return.
        branches.push(format!("if (blockIdx.x < {first_block}) {{ if (threadIdx.x < {threads}) {call}; return; }}"));
    }
    let first = &sequences[0];
    entry.releases_early = first.stages[0].releases_early;
    entry.min_resident_blocks = Some(if first.stages[0].column_sums.is_some() { MAX_THREADS / 2 / widest } else { 1 });
    let kind = if first.gemm.is_some() { "matmul" } else { first.stages[0].template() };
    let name =
        kernel_name(kind, first.stages.iter().flat_map(|stage| operations(stage)).filter(|&name| name != "copy"));
    entry.finish_without_wait(&name, [first_block, widest], |code| {
        branches.iter().for_each(|branch| emit!(code, "{branch}"));
    })
}

/// Defines `run`, and returns the number of its blocks and their threads.
fn define(entry: &mut EntryPoint, sequence: &KernelSequence, max_threads: usize, gpu: GpuSpec) -> [usize; 2] {
    let code = &mut entry.code;
    let free = BlockShare::Free { max_threads };
    // The GEMM decides the grid, or else the stage with the longest lanes.
    let small_gemm = sequence.gemm.and_then(|generated| Some((generated, generated.small()?)));
    let (block_rows, [blocks, threads]) = match small_gemm {
        Some((generated, tiling)) => {
            gemm::define(code, &generated, tiling);
            (tiling.block_tile()[0], [tiling.blocks(&generated.gemm), tiling.threads()])
        }
        None => {
            let longest = sequence.stages.iter().max_by_key(|stage| stage.lanes.len).expect("a sequence has stages");
            let tiling = ThreadTiling::new(longest, free, gpu);
            (tiling.groups, [tiling.blocks, tiling.threads()])
        }
    };
    let bodies = sequence.stages.iter().enumerate().map(|(number, stage)| {
        let share = match (small_gemm, sequence.rows) {
            (Some((generated, tiling)), rows) if number == 0 || rows.is_none() => {
                BlockShare::of_tile(stage, &generated.gemm, tiling)
            }
            (_, Some(rows)) => BlockShare::Rows { block_rows, rows, threads },
            (_, None) => free,
        };
        KernelBody::define(code, number, stage, share, gpu)
    });
    let bodies: Vec<_> = bodies.collect();
    entry.shared_bytes = bodies.iter().map(|body| body.shared_bytes).fold(entry.shared_bytes, usize::max);
    code.block(format_args!("INLINE void run(u32 block, Latch* latch, const u64* args)"), |code| {
        let multiply = |GeneratedGemmArgs { left, right, .. }: GeneratedGemmArgs<usize>| {
            format!(
                "Tile::multiply(block, (const void*)args[{left}], (const void*)args[{right}], [] {{ pdl_wait(); }})"
            )
        };
        let start = sequence.gemm.map_or("pdl_wait()".to_owned(), |_| multiply(GeneratedGemmArgs::POSITIONS));
        emit!(code, "const auto before0 = [&] {{ {start}; }};");
        for (number, (body, (_, first_arg))) in bodies.iter().zip(sequence.stages_with_args()).enumerate() {
            let call = body.call("block", "latch", &format!("(args + {first_arg})"), &format!("before{number}"));
            if number + 1 < bodies.len() {
                emit!(code, "const auto before{} = [&] {{ {call}; __syncthreads(); }};", number + 1);
            } else {
                emit!(code, "{call};");
            }
        }
    });
    [blocks, threads]
}
