//! Small products, which instantiate the template of `product.cuh`.

use super::scalar::type_name;
use super::text::{Text, emit};
use crate::base::DType;
use crate::compile::{Matrix, Product, Tiled, Tiles, VECTOR_BYTES, gcd};

/// The `mma.sync` that multiplies this type, with `f32` standing for TF32.
pub(super) fn mma(dtype: DType) -> String {
    let (element, depth) = if dtype == DType::F32 { ("tf32".to_owned(), 8) } else { (dtype.to_string(), 16) };
    format!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32")
}

/// Defines that as a member function.
pub(super) fn define_mma(text: &mut Text, dtype: DType) {
    emit!(text, "  INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {{");
    emit!(text, r#"    asm("{} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};""#, mma(dtype));
    emit!(text, r#"        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])"#);
    emit!(text, r#"        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));"#);
    emit!(text, "  }}");
}

/// Defines `Tile`, a block's share of the product, for blocks from `first` on.
pub(super) fn define(text: &mut Text, &Tiled { product, tiles, settled }: &Tiled, first: usize) {
    let Product { dtype, batch, m, n, k, left, right, aligned, .. } = product;
    let Tiles { eights: [rm, rn], warps: [wm, wn, wk], ahead } = tiles;
    let vector = VECTOR_BYTES / dtype.size();
    emit!(text, "struct P {{");
    emit!(text, "  typedef {} T;", type_name(dtype));
    emit!(text, "  static constexpr u32 FIRST = {first}, BATCH = {batch}, M = {m}, N = {n}, K = {k};");
    emit!(text, "  static constexpr u32 RM = {rm}, RN = {rn}, WM = {wm}, WN = {wn}, WK = {wk}, AHEAD = {ahead};");
    define_mma(text, dtype);
    for (side, (name, lines, matrix)) in [("Left", m, left), ("Right", n, right)].into_iter().enumerate() {
        let Matrix { pitch, batch_stride, .. } = matrix;
        let each = tiles.eights[side];
        let along = matrix.column_major == (side == 1);
        let (most, extent) = if along { (vector, k) } else { (each, lines) };
        let run = [pitch, batch_stride, extent].into_iter().fold(most as i64, |run, size| gcd(run, size as i64));
        let run = if aligned[side] { run } else { 1 };
        let past = [!lines.is_multiple_of(tiles.sides()[side]), !k.is_multiple_of(4 * vector * wk * ahead)];
        let sizes = format!("{lines}, {k}, {pitch}, {along}, {each}, {run}, {}, {}", past[0], past[1]);
        emit!(text, "  typedef product::Slice<T, {sizes}> {name};");
        let name = name.to_uppercase();
        emit!(text, "  static constexpr u64 {name}_APART = {batch_stride}, {name}_SETTLED = {};", settled[side]);
    }
    emit!(text, "}};\ntypedef product::Tile<P> Tile;\n");
}
