//! Small generated GEMMs, which instantiate the template in `gemm.cuh`.

use crate::base::gcd;
use crate::codegen::cpp::CppType;
use crate::codegen::entry::declare_args;
use crate::codegen::mma;
use crate::codegen::writer::{CodeWriter, emit};
use crate::compile::{ArgList, Gemm, GemmTiling, GeneratedGemm, GeneratedGemmArgs, MatrixLayout, VECTOR_BYTES};

/// Writes the template, which all GEMMs of a launch share.
pub(super) fn include(code: &mut CodeWriter) {
    declare_args(code, <GeneratedGemmArgs>::SIGNATURE);
    code.include(include_str!("gemm.cuh"));
}

/// Defines `Tile`, a block's share of the GEMM, for the blocks from `first_block` on.
pub(super) fn define(code: &mut CodeWriter, generated: &GeneratedGemm, tiling: GemmTiling, first_block: usize) {
    code.note_generator();
    let GeneratedGemm { gemm, prefetchable, .. } = *generated;
    let Gemm { dtype, batch, m, n, k, left, right, aligned, .. } = gemm;
    let GemmTiling { warp_tile: [rm, rn], warps: [wm, wn, wk], slices_in_flight } = tiling;
    emit!(code, "struct P {{");
    emit!(code, "  typedef {} T;", CppType::from(dtype));
    emit!(code, "  static constexpr u32 FIRST_BLOCK = {first_block}, BATCH = {batch}, M = {m}, N = {n}, K = {k};");
    emit!(code, "  static constexpr u32 RM = {rm}, RN = {rn}, WM = {wm}, WN = {wn}, WK = {wk};");
    emit!(code, "  static constexpr u32 IN_FLIGHT = {slices_in_flight};");
    mma::define(code, dtype);
    // A line is a row of the left operand, or a column of the right one.
    for (side, (name, lines, layout)) in [("Left", m, left), ("Right", n, right)].into_iter().enumerate() {
        let MatrixLayout { column_major, leading_dim, batch_stride } = layout;
        let thread_lines = tiling.warp_tile[side];
        let k_contiguous = column_major == (side == 1);
        let (max_vector, extent) = if k_contiguous { (VECTOR_BYTES / dtype.size(), k) } else { (thread_lines, lines) };
        let sizes = [leading_dim, batch_stride, extent].map(|size| size as i64);
        let vector = if aligned[side] { sizes.into_iter().fold(max_vector as i64, gcd) } else { 1 };
        let ragged_lines = !lines.is_multiple_of(tiling.block_tile()[side]);
        let ragged_k = !k.is_multiple_of(GemmTiling::SLICE_BYTES / dtype.size() * wk * slices_in_flight);
        let shape = format!("{lines}, {k}, {leading_dim}, {k_contiguous}, {thread_lines}, {vector}");
        emit!(code, "  typedef gemm::Slice<T, {shape}, {ragged_lines}, {ragged_k}> {name};");
        let name = name.to_uppercase();
        emit!(code, "  static constexpr u64 {name}_BATCH_STRIDE = {batch_stride};");
        emit!(code, "  static constexpr bool {name}_PREFETCHABLE = {};", prefetchable[side]);
    }
    emit!(code, "}};\ntypedef gemm::Tile<P> Tile;\n");
}
