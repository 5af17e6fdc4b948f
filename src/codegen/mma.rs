//! The `mma.sync` and `wgmma` instructions of tensor cores, which generated GEMMs, convolutions and attention share.

use std::ops::Range;

use super::writer::{CodeWriter, emit};
use crate::base::DType;

/// The instruction that multiplies this type, with `f32` standing for TF32.
pub(super) fn instruction(dtype: DType) -> String {
    let (element, depth) = match dtype {
        DType::F32 => ("tf32", 8),
        DType::BF16 => ("bf16", 16),
        DType::F16 => ("f16", 16),
        DType::F64 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("{dtype} has no `mma` here"),
    };
    format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32")
}

/// Defines it as the member function `mma`.
pub(super) fn define(code: &mut CodeWriter, dtype: DType) {
    emit!(code, "  INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {{");
    emit!(code, r#"    asm("{} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};""#, instruction(dtype));
    emit!(code, r#"        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])"#);
    emit!(code, r#"        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));"#);
    emit!(code, "  }}");
}

/// Defines `wgmma` for sums of `width` columns. Inline assembly names each register, so a template cannot do this.
///
/// An operand in shared memory is transposed unless its terms are contiguous. With no `left_transposed`, the left operand is a
/// fragment in registers.
pub(super) fn define_wgmma(
    code: &mut CodeWriter,
    dtype: DType,
    width: usize,
    left_transposed: Option<bool>,
    right_transposed: bool,
) {
    let list = |range: Range<usize>, item: fn(usize) -> String| range.map(item).collect::<Vec<_>>().join(", ");
    let places = |range| list(range, |place| format!("%{place}"));
    let sums = width / 2;
    let right = sums;
    let add = sums + 1;
    let left = sums + 2;
    let (left_type, left_places, left_inputs) = match left_transposed {
        None => {
            ("Fragment", format!("{{{}}}", places(left..left + 4)), list(0..4, |i| format!(r#""r"(left.at[{i}])"#)))
        }
        Some(_) => ("u64", format!("%{left}"), r#""l"(left)"#.to_owned()),
    };
    let layouts: String =
        left_transposed.into_iter().chain([right_transposed]).map(|flag| format!(", {}", u8::from(flag))).collect();
    code.block(format_args!("INLINE void wgmma(Strip<{width}>& sums, {left_type} left, u64 right, u32 add)"), |code| {
        emit!(code, r#"asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{add}, 0; ""#);
        emit!(code, r#"  "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} ""#);
        emit!(code, r#"  "{{{}}}, {left_places}, %{right}, add, 1, 1{layouts}; }}""#, places(0..sums));
        emit!(code, "  : {}", list(0..sums, |e| format!(r#""+f"(sums.at[{e}])"#)));
        emit!(code, r#"  : "l"(right), "r"(add), {left_inputs} : "memory");"#);
    });
}
