//! Running sums, products and extremes along one axis.

use crate::base::{DType, Dim};
use crate::graph::{Fold, Recorded, Tensor};

impl Tensor<'_> {
    /// Running sums along `axis`. Integers and booleans give `i64`. The error does not grow with the length.
    #[track_caller]
    pub fn cumsum(self, axis: impl Dim) -> Self {
        self.graph().call("cumsum", || self.in_accumulator_type(|x| x.scan(x.axis(axis)?, Fold::Sum)))
    }

    /// Running products along `axis`. Integers and booleans give `i64`. The gradient is right at zeros too.
    #[track_caller]
    pub fn cumprod(self, axis: impl Dim) -> Self {
        self.graph().call("cumprod", || self.in_accumulator_type(|x| x.scan(x.axis(axis)?, Fold::Prod)))
    }

    /// The largest element so far along `axis`, and its `i64` position. Of equal elements the last counts, and NaN counts
    /// as largest.
    #[track_caller]
    pub fn cummax(self, axis: impl Dim) -> (Self, Self) {
        self.running_extremes("cummax", axis.to_i64(), false)
    }

    /// Like [`cummax`](Self::cummax), for the smallest. NaN counts as smallest.
    #[track_caller]
    pub fn cummin(self, axis: impl Dim) -> (Self, Self) {
        self.running_extremes("cummin", axis.to_i64(), true)
    }

    #[track_caller]
    fn running_extremes(self, call: &'static str, axis: i64, is_reversed: bool) -> (Self, Self) {
        let positions = self.graph().call(call, || {
            let axis = self.axis(axis)?;
            let keys = self.detach().cast(if self.dtype().is_float() { self.dtype().wide() } else { DType::I64 });
            let keys = if is_reversed { keys.in_reversed_order() } else { keys };
            keys.positions_of_maxima(axis, keys.scan(axis, Fold::Max)?)
        });
        (self.graph().call(call, || self.gather_unchecked(self.axis(axis)?, positions)), positions)
    }

    /// Maps numbers of a wide type so that the smallest become the largest. Doing so twice gives them back.
    pub(super) fn in_reversed_order(self) -> Self {
        if self.dtype().is_float() { -self } else { -self - 1 }
    }

    /// `log(cumsum(exp(x)))` of floats along `axis`, without overflow.
    #[track_caller]
    pub fn logcumsumexp(self, axis: impl Dim) -> Self {
        self.graph().call("logcumsumexp", || self.widened(|x| x.running_logsumexp(x.axis(axis)?)))
    }

    /// Each sum is kept relative to the maximum so far, and rescaled where that grows, as in an online softmax.
    fn running_logsumexp(self, axis: usize) -> Recorded<Self> {
        let maxima = self.detach().scan(axis, Fold::Max)?;
        let is_infinite = maxima.isinf();
        // Where the maximum is infinite it is the result, and a sum of 1 gives that with a finite gradient.
        let relative = |x: Self| is_infinite.if_else(0, x - maxima).exp();
        let factors = is_infinite.if_else(0, relative(maxima.predecessors(axis, f64::NEG_INFINITY)?));
        Ok(relative(self).linear_recurrence(axis, factors)?.log() + maxima)
    }
}
