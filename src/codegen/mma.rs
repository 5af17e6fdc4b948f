//! The `mma.sync` instruction of tensor cores, which generated GEMMs, convolutions and attention share.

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
