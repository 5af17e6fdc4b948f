//! Logic on the bits of integers.

use super::InputUse::NoGradient;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::graph::{Recorded, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    op("BitwiseNot", &[NoGradient], &[], |c| one(integers(c)?.bitwise_not())),
    op("BitwiseAnd", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a & b)),
    op("BitwiseOr", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a | b)),
    op("BitwiseXor", &[NoGradient, NoGradient], &[], |c| bitwise(c, |a, b| a ^ b)),
];

/// The first input, which has to hold integers.
fn integers<'g>(c: &NodeContext<'_, 'g>) -> Recorded<Tensor<'g>> {
    let x = c.input(0)?;
    x.as_indices().map(|_| x)
}

fn bitwise<'g>(c: &NodeContext<'_, 'g>, logic: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    let x = integers(c)?;
    one(x.bitwise(c.input_like(1, x)?, logic))
}
