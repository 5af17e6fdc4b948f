//! Random integers: from a range, as a permutation, or by weight.

use crate::base::{DType, IntoShape};
use crate::graph::{Graph, Mistake, Operand, Recorded, Tensor, Term};

impl Graph {
    /// `i64` values drawn uniformly from `low..high`. The bounds are integers that broadcast to `shape`.
    /// An empty range is a mistake, or fails the launch if a bound is a tensor. Each value is the
    /// remainder of 63 random bits, so chances are uneven by at most the range over 2^63.
    #[track_caller]
    pub fn randint<'g>(&'g self, low: impl Operand<'g>, high: impl Operand<'g>, shape: impl IntoShape) -> Tensor<'g> {
        const RULE: &str = "`low..high` must hold at least one integer, and fewer than 2^63";
        let bounds = [Term::of(low), Term::of(high)];
        let shape = shape.into_shape();
        self.call("randint", || {
            let [low, high] = bounds.map(|bound| match bound {
                Term::Tensor(tensor) if tensor.dims().is_ok() && !tensor.dtype().is_integer() => {
                    Err(Mistake::dtype("bounds of an integer type", tensor.dtype()))
                }
                _ => bound.to(self, DType::I64),
            });
            let low = low?;
            let high = high?;
            if let [Term::Literal(low), Term::Literal(high)] = bounds
                && high.int().checked_sub(low.int()).is_none_or(|span| span <= 0)
            {
                return Err(Mistake::argument(format!("{RULE}, and is {low}..{high}")));
            }
            self.require((low.lt(high) & (high - low).gt(0)).all_all(), RULE);
            let [upper, lower] =
                [31, 32].map(|bits| (self.uniform(DType::F64, &shape) * (1_i64 << bits)).cast(DType::I64));
            let offsets = (upper * (1_i64 << 32) + lower).unchecked_remainder((high - low).expand_to(&shape)?)?;
            Ok(low + offsets)
        })
    }

    /// The `i64` values `0..count`, in random order.
    #[track_caller]
    pub fn randperm(&self, count: usize) -> Tensor<'_> {
        self.call("randperm", || Ok(self.uniform(DType::F64, [count]).argsort(0)))
    }
}

impl Tensor<'_> {
    /// Draws `count` different `i64` positions of the last axis, each with a chance in proportion to its
    /// weight in this tensor. They take the place of that axis, in the order drawn.
    ///
    /// The launch fails unless all weights are finite and at least 0, and `count` of each lane are positive.
    #[track_caller]
    pub fn multinomial(self, count: usize) -> Self {
        self.graph().call("multinomial", || {
            let weights = self.checked_weights(count)?;
            // The Gumbel top-k trick: `-log(e)` is Gumbel noise if `e` is exponentially distributed.
            let exponential = -(-self.graph().uniform(DType::F64, self.shape())).log1p();
            Ok(weights.gt(0).if_else(weights.log() - exponential.log(), f64::NEG_INFINITY).topk(count, -1).1)
        })
    }

    /// Like [`multinomial`](Self::multinomial), but a position may be drawn again. One weight of each lane
    /// must be positive.
    #[track_caller]
    pub fn multinomial_with_replacement(self, count: usize) -> Self {
        let graph = self.graph();
        graph.call("multinomial", || {
            let weights = self.checked_weights(1)?;
            let axis = self.axis(-1)?;
            let mut shape = self.dims()?;
            shape[axis] = count;
            // The CDF is in integers, whose sums are exact in any order, so a weight of 0 is never drawn.
            let scaled = weights / weights.amax_keepdim(axis);
            let cdf = (scaled / scaled.sum_keepdim(axis) * (1_i64 << 52)).ceil().cast(DType::I64).cumsum(axis);
            let total = cdf.slice(axis, -1..);
            let drawn =
                (graph.uniform(DType::F64, &shape[..]) * total.cast(DType::F64)).cast(DType::I64).minimum(total - 1);
            cdf.binary_search(drawn, true)
        })
    }

    /// These weights as `f64`, with at least `positive` above 0 in each lane.
    fn checked_weights(self, positive: usize) -> Recorded<Self> {
        let size = self.expect_float()?.dims()?[self.axis(-1)?];
        if positive > size {
            return Err(Mistake::argument(format!("{positive} of {size} positions cannot be drawn")));
        }
        let weights = self.detach().cast(DType::F64);
        let enough = weights.gt(0).sum(-1).ge(positive as i64);
        self.graph().require(
            ((weights.ge(0) & weights.isfinite()).all(-1) & enough).all_all(),
            format!(
                "weights must be finite and at least 0, which logits are not, and {positive} or more must be above 0"
            ),
        );
        Ok(weights)
    }
}
