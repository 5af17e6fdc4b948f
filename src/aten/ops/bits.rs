//! Bitwise logic, shifts, and the integer types that the graph holds as bytes.

use super::Lower::One;
use super::OpTable;
use crate::aten::call::Call;
use crate::base::DType;
use crate::graph::{Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("bitwise_not", One(|c| Ok(c.x()?.bitwise_not()))),
    ("bitwise_and", One(and)),
    ("bitwise_or", One(|c| Ok(c.exact("self")?.bitwise(c.exact("other")?, |a, b| a | b)))),
    ("bitwise_xor", One(|c| Ok(c.exact("self")?.bitwise(c.exact("other")?, |a, b| a ^ b)))),
    ("bitwise_left_shift __lshift__ __ilshift__", One(shift_left)),
    ("bitwise_right_shift __rshift__ __irshift__", One(shift_right)),
    ("from_bytes", One(from_bytes)),
    ("to_bytes", One(to_bytes)),
];

fn and<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    // A mask of the low bits, as in unpacking quantized weights, is one remainder.
    let modulus = c.int("other").ok().and_then(|mask| mask.checked_add(1));
    Ok(match modulus.filter(|&modulus| modulus > 0 && modulus.count_ones() == 1 && c.dtype().is_integer()) {
        Some(modulus) => c.wide("self")? % modulus,
        None => c.exact("self")?.bitwise(c.exact("other")?, |a, b| a & b),
    })
}

/// `2^exponent`, for an exponent in `0..64`. The last wraps to the least integer.
fn power_of_two(exponent: Tensor<'_>) -> Recorded<Tensor<'_>> {
    let powers = exponent.graph().constant(&Vec::from_iter((0..64).map(|bit| 1_i64 << bit)), [64]);
    powers.gather_unchecked(0, exponent.reshape_to(&[exponent.numel()])?)?.reshape_to(&exponent.dims()?)
}

/// As in PyTorch, a negative distance shifts all bits out.
fn shift_left<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let distance = c.wide("other")?;
    Ok((distance.ge(0) & distance.lt(64)).if_else(c.wide("self")? * power_of_two(distance)?, 0))
}

fn shift_right<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.wide("self")?;
    let distance = c.wide("other")?;
    let shifted = x.floor_divide(power_of_two(distance.clamp(0, 62))?);
    Ok((distance.ge(0) & distance.lt(63)).if_else(shifted, x.lt(0).if_else(-1, 0)))
}

/// The integers that have `size` bytes each, the lowest first.
fn from_bytes<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let size = c.size("size")?;
    let bytes = c.x()?.cast(DType::I64).reshape_to(&[c.x()?.numel() / size, size])?;
    let unsigned = (0..size - 1).rev().fold(bytes.select(1, -1), |high, byte| high * 256 + bytes.select(1, byte));
    let range = 1_i64 << (8 * size);
    Ok(if c.flag("is_signed")? { unsigned.ge(range / 2).if_else(unsigned - range, unsigned) } else { unsigned })
}

/// The lowest `size` bytes of each integer.
fn to_bytes<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let places = Vec::from_iter((0..c.size("size")?).map(|byte| 1_i64 << (8 * byte)));
    Ok(c.wide("self")?.unsqueeze(-1).floor_divide(c.graph.constant(&places, [places.len()])))
}
