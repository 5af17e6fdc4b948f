//! The ways in which a scan or a scatter combines elements.

use crate::base::{DType, Value};
use crate::graph::{Binary, Reduce, scalar};

/// An associative op. `codegen/ops/lanes.cuh` has the same numbers. A minimum is the maximum in the reversed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fold {
    Sum = 0,
    Prod = 1,
    /// It propagates NaN.
    Max = 2,
}

impl Fold {
    pub const ALL: [Self; 3] = [Self::Sum, Self::Prod, Self::Max];

    /// The result for no elements.
    pub fn identity(self, dtype: DType) -> Value {
        match self {
            Self::Sum => Reduce::Sum.identity(dtype),
            Self::Prod => Value::Int(1).cast(dtype),
            Self::Max => Reduce::Max.identity(dtype),
        }
    }

    pub fn apply(self, a: Value, b: Value) -> Value {
        scalar::binary([Binary::Add, Binary::Mul, Binary::Max][self as usize], a, b)
    }
}
