//! Persistent GEMMs, which instantiate the template in `persistent_gemm.cuh`.

use super::body::{arguments, operations};
use super::{epilogue, kernel_name};
use crate::base::DType;
use crate::codegen::entry::{EntryPoint, KernelSource, TensorMap};
use crate::codegen::mma::define_wgmma;
use crate::codegen::writer::emit;
use crate::compile::{Gemm, GeneratedGemmArgs, GpuSpec, KernelSequence, PersistentTiling};
use crate::graph::Grouped;

/// Those that multiply.
const MATMUL_WARPS: usize = 8;

pub(super) fn generate(sequence: &KernelSequence, gemm: &Gemm, tiling: PersistentTiling, gpu: GpuSpec) -> KernelSource {
    let Gemm { dtype, batch, grouped, m, n, k, left, right, .. } = *gemm;
    let columns = tiling.columns;
    let mut entry = EntryPoint::listed(sequence.arg_count());
    entry.min_resident_blocks = Some(1);
    entry.shared_bytes = tiling.shared_bytes(gpu);
    let cluster = tiling.cluster(gemm, gpu);
    entry.cluster = cluster;
    let k_contiguous = [!left.column_major, right.column_major];
    for (arg, (layout, lines, box_lines)) in
        [(left, m, PersistentTiling::ROWS), (right, n, columns)].into_iter().enumerate()
    {
        let (sizes, box_rows) =
            if k_contiguous[arg] { ([k, lines], box_lines) } else { ([lines, k], PersistentTiling::DEPTH) };
        let row_bytes = layout.leading_dim * dtype.size();
        let matrix_bytes = if batch > 1 { layout.batch_stride * dtype.size() } else { row_bytes * sizes[1] };
        let is_stacked = arg == GeneratedGemmArgs::POSITIONS.right && grouped == Some(Grouped::Rows);
        let stack = is_stacked.then_some([batch, matrix_bytes]);
        entry.tensor_maps.push(TensorMap { arg, sizes, row_bytes, box_rows, stack });
    }

    let epilogue_warps = PersistentTiling::ROWS / tiling.warp_rows() * columns / 64;
    let warps = (MATMUL_WARPS + epilogue_warps + 1).next_multiple_of(4);
    let code = &mut entry.code;
    emit!(code, "template <u32 N> struct Strip {{ float at[N / 2]; }};");
    define_wgmma(code, dtype, columns, Some(!k_contiguous[0]), !k_contiguous[1]);
    code.include(include_str!("persistent_tiles.cuh"));
    code.include(include_str!("persistent_gemm.cuh"));
    emit!(code, "struct P {{");
    emit!(code, "  static constexpr u32 M = {m}, N = {n}, K = {k}, GROUPS = {batch}, COLUMNS = {columns};");
    emit!(code, "  static constexpr u32 STAGES = {}, CLUSTER = {cluster};", tiling.stages(gpu));
    emit!(
        code,
        "  static constexpr u32 BAND = {}, WARP_ROWS = {};",
        tiling.band(gemm).div_ceil(cluster),
        tiling.warp_rows()
    );
    emit!(
        code,
        "  static constexpr u32 WARPS = {warps}, MATMUL_WARPS = {MATMUL_WARPS}, EPILOGUE_WARPS = {epilogue_warps};"
    );
    emit!(code, "  static constexpr bool BF16 = {};", dtype == DType::BF16);
    emit!(
        code,
        "  static constexpr bool LEFT_K_CONTIGUOUS = {}, RIGHT_K_CONTIGUOUS = {};",
        k_contiguous[0],
        k_contiguous[1]
    );
    let tile = match grouped {
        None => "PlainTile",
        Some(Grouped::Rows) => "TileOfRows",
        Some(Grouped::Terms) => "TileOfTerms",
    };
    emit!(code, "}};\ntypedef PersistentGemm<P, {tile}<P>> Gemm;\n");

    let epilogue = epilogue::define(code, &sequence.stages[0], gemm, tiling);
    let name = kernel_name("persistent_matmul", operations(&epilogue).into_iter().filter(|&name| name != "copy"));
    let args = arguments(&epilogue, &format!("(params.args + {})", sequence.gemm_arg_count()));
    let source = entry.finish_without_wait(&name, [tiling.blocks(gemm, gpu), 32 * warps], |code| {
        emit!(code, "const i64* ends = (const i64*)params.args[{}];", GeneratedGemmArgs::POSITIONS.ends);
        emit!(code, "Gemm::run(maps.at[0], maps.at[1], ends, [&](Gemm::Share share) {{ epilogue(share{args}); }});");
    });
    KernelSource { is_arch_specific: true, ..source }
}
