//! Logic on the bits of integers. Refrain's own logic is on booleans, so a number is first spread into its bits.

use super::InputUse::NoGradient;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::Tensor;

pub(super) const OPERATORS: &[Operator] = &[
    op("BitwiseNot", &[NoGradient], &[], |c| one((-(c.input(0)?.as_indices()?) - 1).cast(c.input(0)?.dtype()))),
    op("BitwiseAnd", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a & b)),
    op("BitwiseOr", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a | b)),
    op("BitwiseXor", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a ^ b)),
];

fn bitwise<'g>(c: &NodeContext<'_, 'g>, combine: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    let dtype = c.input(0)?.dtype();
    let a = c.input(0)?.as_indices()?;
    let b = c.input_like(1, c.input(0)?)?.cast(DType::I64);
    let powers = Vec::from_iter((0..63.min(8 * dtype.size())).map(|bit| 1_i64 << bit));
    let weights = c.graph.constant(&powers, [powers.len()]);
    let bits = |x: Tensor<'g>| (x.unsqueeze(-1).floor_divide(weights) % 2).eq(1);
    let low = combine(bits(a), bits(b)).if_else(weights, 0).sum(-1);
    // All higher bits repeat the sign, which in two's complement weighs minus twice the last power.
    let sign_weight = -2 * powers[powers.len() - 1];
    one(combine(a.lt(0), b.lt(0)).if_else(low + sign_weight, low).cast(dtype))
}
