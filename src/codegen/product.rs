//! Small products, which instantiate the template of `product.cuh`.

use super::text::{Text, emit};
use super::{Source, finish};
use crate::compile::Product;

const TEMPLATE: &str = include_str!("product.cuh");
/// Up to this many small tiles are all on a GPU at once. Past that, larger ones read their operands less often.
const SMALL_TILES: usize = 264;
/// About as many warps as a GPU holds at once.
const WARPS: usize = 4096;

pub(super) fn generate(product: &Product) -> Source {
    let Product { m, n, k, left, right, aligned, bias, addend, .. } = *product;
    let tiles = |side: usize| m.div_ceil(side) * n.div_ceil(side);
    // The sums of all warps have to fit shared memory.
    let (side, most) = if tiles(16) <= SMALL_TILES { (16, 16) } else { (32, 8) };
    let warps = k.div_ceil(16).min(most).min((WARPS / tiles(side)).max(1));
    let operands = [(m, left.pitch, !left.column_major, aligned[0]), (n, right.pitch, right.column_major, aligned[1])];
    let [left, right] =
        operands.map(|(lines, pitch, along, aligned)| format!("Operand<{lines}, {k}, {pitch}, {along}, {aligned}>"));
    let mut text = Text::default();
    emit!(text, "{TEMPLATE}");
    finish(text, "matmul".to_owned(), 7, [tiles(side), 32 * warps], |text| {
        emit!(text, "using namespace product;");
        emit!(text, "multiply<{left}, {right}, {m}, {n}, {k}, {}, {warps}, {bias}, {addend}>(args.at);", side / 8);
    })
}
