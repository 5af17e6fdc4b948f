//! Logic on the bits of integers, for the importers. The graph's own logic is on booleans, so a number is first spread
//! into its bits.

use crate::base::DType;
use crate::graph::Tensor;

impl Tensor<'_> {
    /// Applies `logic` to two tensors of booleans, or to each bit of two tensors of one integer type.
    pub(crate) fn bitwise(self, other: Self, logic: fn(Self, Self) -> Self) -> Self {
        let dtype = self.dtype();
        if dtype == DType::Bool {
            return logic(self, other);
        }
        // The last place of an `i64` is that of the sign, and wraps to the least integer.
        let places = Vec::from_iter((0..8 * dtype.size()).map(|bit| 1_i64 << bit));
        let places = self.graph().constant(&places, [places.len()]);
        let bits = |x: Self| {
            let x = x.cast(DType::I64).unsqueeze(-1);
            places.lt(0).if_else(x.lt(0), (x.floor_divide(places) % 2).eq(1))
        };
        logic(bits(self), bits(other)).if_else(places, 0).sum(-1).cast(dtype)
    }

    /// Flips a boolean, or each bit of an integer.
    pub(crate) fn bitwise_not(self) -> Self {
        if self.dtype() == DType::Bool { !self } else { (-self.cast(DType::I64) - 1).cast(self.dtype()) }
    }
}
