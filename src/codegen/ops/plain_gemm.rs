//! The matmul that stands in where cuBLASLt has no algorithm, and for groups that no persistent GEMM takes. See `plain_gemm.cuh`.

use crate::codegen::cpp::{Cpp, CppType};
use crate::codegen::entry::{EntryPoint, KernelSource};
use crate::codegen::writer::emit;
use crate::compile::{Gemm, GemmOutputs, TakesArgs};
use crate::graph::{GELU_TANH, Grouped};

/// The side of a block's tile of results, and its threads, as in `plain_gemm.cuh`.
const SIDE: usize = 64;
const THREADS: usize = 256;
/// Each block loops over the tiles that are left.
const MAX_BLOCKS: usize = 1 << 20;

/// A kernel that takes the arguments of the library's call, and can do any matmul.
pub(crate) fn plain_gemm(gemm: &Gemm) -> KernelSource {
    let Gemm { dtype, batch, m, n, k, left, right, bias, addend, outputs, .. } = *gemm;
    let strides =
        |steps_are_adjacent, leading_dim| if steps_are_adjacent { [leading_dim, 1] } else { [1, leading_dim] };
    let [left_line, left_step] = strides(!left.column_major, left.leading_dim);
    let [right_line, right_step] = strides(right.column_major, right.leading_dim);
    let sizes = [
        ("BATCH", batch),
        ("M", m),
        ("N", n),
        ("K", k),
        ("LEFT_BATCH", left.batch_stride),
        ("LEFT_LINE", left_line),
        ("LEFT_STEP", left_step),
        ("RIGHT_BATCH", right.batch_stride),
        ("RIGHT_LINE", right_line),
        ("RIGHT_STEP", right_step),
    ];
    let flags = [
        ("WIDE_RESULT", gemm.result_dtype != dtype),
        ("GROUPS_OF_ROWS", gemm.grouped == Some(Grouped::Rows)),
        ("GROUPS_OF_TERMS", gemm.grouped == Some(Grouped::Terms)),
        ("BIAS", bias),
        ("ADDEND", addend),
        ("GELU", matches!(outputs, GemmOutputs::Gelu | GemmOutputs::GeluAndSum)),
        ("KEEPS_SUM", outputs != GemmOutputs::Gelu),
        ("ROW_SUMS", outputs == GemmOutputs::SumAndRowSums),
    ];
    let [gelu_scale, gelu_cubic] = GELU_TANH;

    let mut entry = EntryPoint::named(gemm.signature());
    let code = &mut entry.code;
    code.include(concat!("namespace op {\n", include_str!("plain_gemm.cuh"), "}  // namespace op"));
    emit!(code, "struct P {{");
    emit!(code, "  typedef {} T;", CppType::from(dtype));
    emit!(code, "  typedef {} Wide;", CppType::from(dtype.wide()));
    for (name, size) in sizes {
        emit!(code, "  static constexpr u64 {name} = {size};");
    }
    for (name, flag) in flags {
        emit!(code, "  static constexpr bool {name} = {flag};");
    }
    emit!(code, "  static constexpr Wide GELU_SCALE = {gelu_scale:?}, GELU_CUBIC = {gelu_cubic:?};");
    emit!(code, "  INLINE Wide widen(T x) {{ return {}; }}", Cpp::atom("x", dtype).widened());
    emit!(code, "  INLINE T narrow(Wide x) {{ return {}; }}", Cpp::atom("x", dtype.wide()).narrowed(dtype));
    emit!(code, "}};");
    let down = if gemm.grouped == Some(Grouped::Rows) { m / SIDE + batch + 1 } else { batch * m.div_ceil(SIDE) };
    let blocks = (down * n.div_ceil(SIDE)).min(MAX_BLOCKS);
    entry.finish("plain_gemm", [blocks, THREADS], |code| emit!(code, "op::plain_gemm<P>(params.args);"))
}
