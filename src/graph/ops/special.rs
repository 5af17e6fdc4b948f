//! Elementwise functions that are composed from others.

use std::f64::consts::PI;

use super::elementwise::float_or_f32;
use crate::graph::operand::broadcast_together;
use crate::graph::{Operand, Recorded, Tensor, Term};

/// `digamma` moves its argument up by this much, to where its asymptotic series is exact in `f64`.
const DIGAMMA_SHIFT: usize = 10;
/// That series in `1 / x^2`, from the highest power down: the Bernoulli numbers `B(2n)` over `2n`.
const DIGAMMA_SERIES: [f64; 7] =
    [1.0 / 12.0, -691.0 / 32760.0, 1.0 / 132.0, -1.0 / 240.0, 1.0 / 252.0, -1.0 / 120.0, 1.0 / 12.0];

impl<'g> Tensor<'g> {
    /// Computes `body` on this tensor and `others` in the wide type of their common float type, and rounds the result.
    fn with_floats<const N: usize>(
        self,
        others: [Term<'g>; N],
        body: impl FnOnce(Self, [Self; N]) -> Recorded<Self>,
    ) -> Recorded<Self> {
        let promoted = others.iter().fold(self, |x, &other| x.cast(Term::of(x).common_dtype(other)));
        let dtype = float_or_f32(promoted.dtype());
        let mut wide = [self; N];
        for (slot, other) in wide.iter_mut().zip(others) {
            *slot = other.to(self.graph(), dtype.wide())?;
        }
        Ok(body(self.cast(dtype.wide()), wide)?.cast(dtype))
    }

    /// `log(exp(x) + exp(other))`, without overflow.
    #[track_caller]
    pub fn logaddexp(self, other: impl Operand<'g>) -> Self {
        let other = Term::of(other);
        self.graph().call("logaddexp", || {
            self.with_floats([other], |a, [b]| {
                let [a, b] = broadcast_together([a, b])?;
                // Equal infinities have no difference. One mask chooses both terms, so ties get the right derivatives.
                let difference = (a.eq(b) & a.isinf()).if_else(0, a - b);
                let is_first = difference.gt(0);
                Ok(is_first.if_else(a, b) + is_first.if_else(-difference, difference).exp().log1p())
            })
        })
    }

    /// `x + weight * (end - x)`, which is exactly `x` at a weight of 0 and `end` at 1.
    #[track_caller]
    pub fn lerp(self, end: impl Operand<'g>, weight: impl Operand<'g>) -> Self {
        let others = [Term::of(end), Term::of(weight)];
        self.graph().call("lerp", || {
            self.with_floats(others, |start, [end, weight]| {
                let is_near_start = weight.abs().lt(0.5);
                Ok(is_near_start.if_else(start, end) + is_near_start.if_else(weight, weight - 1) * (end - start))
            })
        })
    }

    /// `x * log(other)`, which is 0 where `x` is, unless `other` is NaN.
    #[track_caller]
    pub fn xlogy(self, other: impl Operand<'g>) -> Self {
        let other = Term::of(other);
        self.graph().call("xlogy", || {
            self.with_floats([other], |x, [y]| Ok(x * (x.eq(0) & (y.le(0) | y.isinf())).if_else(1, y).log()))
        })
    }

    /// The derivative of [`lgamma`](Self::lgamma). It is NaN at the negative integers.
    #[track_caller]
    pub fn digamma(self) -> Self {
        self.graph().call("digamma", || {
            self.with_floats([], |x, []| {
                // The reflection formula gives the values left of 0.
                let is_negative = x.lt(0);
                let positive = is_negative.if_else(1.0 - x, x);
                let shifted = positive + DIGAMMA_SHIFT as f64;
                let inverse = shifted.reciprocal();
                let series = DIGAMMA_SERIES.iter().fold(x.zeros_like(), |sum, &term| (sum + term) * inverse.square());
                let mut result = shifted.log() - 0.5 * inverse - series;
                for step in (1..DIGAMMA_SHIFT).rev() {
                    result -= (positive + step as f64).reciprocal();
                }
                let fraction = is_negative.if_else(x - x.round(), 0.25);
                let reflection = fraction.eq(0).if_else(f64::NAN, PI / (PI * fraction).tan());
                Ok(result - positive.reciprocal() - is_negative.if_else(reflection, 0))
            })
        })
    }
}
