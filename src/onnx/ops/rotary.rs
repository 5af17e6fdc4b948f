//! Rotary position embeddings, from tables of cosines and sines.

use super::InputUse::{Coefficient, Data, NoGradient};
use super::{NodeContext, Operator, one, op};
use crate::graph::{Mistake, Recorded, Tensor};

pub(super) const OPERATORS: &[Operator] = &[op(
    "RotaryEmbedding",
    &[Data, Coefficient, Coefficient, NoGradient],
    &["interleaved", "num_heads", "rotary_embedding_dim"],
    |c| one(c.input(0)?.widened(|x| rotate(c, x))?),
)];

fn rotate<'g>(c: &NodeContext<'_, 'g>, input: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let dims = input.dims()?;
    let heads = c.int("num_heads")?.unwrap_or(0).max(0) as usize;
    let (x, head_axis) = match dims[..] {
        [_, _, _, _] => (input, 1),
        [_, _, width] if heads > 0 && width.is_multiple_of(heads) => (input.unflatten(2, [heads, width / heads]), 2),
        _ => return Err(Mistake::shape("four axes, or three of which `num_heads` divides the last", &dims)),
    };
    let size = x.dims()?[3];
    let rotated = c.int("rotary_embedding_dim")?.filter(|&rotated| rotated != 0).unwrap_or(size as i64);
    if rotated % 2 != 0 || !(0..=size as i64).contains(&rotated) {
        return Err(Mistake::argument(format!("{rotated} elements of a head of {size} cannot be rotated in pairs")));
    }
    let half = rotated as usize / 2;
    let is_interleaved = c.flag("interleaved", false)?;
    let (pair_axis, sizes) = if is_interleaved { (4, [half, 2]) } else { (3, [2, half]) };
    let positions = c.optional_input(3)?;
    let factors = |index| {
        let table = c.input_like(index, c.input(0)?)?.cast(x.dtype());
        let rows = positions.map_or(table, |positions| table.index_select(0, positions));
        let rows = rows.narrow(-1, 0, half).expand_to(&[x.size(0), x.size(3 - head_axis), half])?;
        Ok(rows.unsqueeze(head_axis).unsqueeze(pair_axis))
    };
    let pairs = x.narrow(3, 0, 2 * half).unflatten(3, sizes);
    let sines = factors(2)?;
    let signed_sines = pairs.positions(pair_axis)?.eq(0).if_else(-sines, sines);
    let turned = (pairs * factors(1)? + pairs.flip(pair_axis) * signed_sines).flatten(3);
    let whole = if 2 * half == size { turned } else { c.graph.concat(&[turned, x.slice(3, rotated..)], 3) };
    whole.reshape_to(&dims)
}
