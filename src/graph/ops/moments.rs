//! The mean and the variance that `var` and every norm share, by the corrected two-pass algorithm.
//!
//! A rounded mean leaves the same small error in every deviation, which a norm would scale up as if it were signal. So
//! the pass that sums the squared deviations also sums the deviations themselves, which gives that error. The two sums
//! are independent, so this takes no further pass.

use crate::base::{DType, Dims};
use crate::graph::{Operand, Recorded, Tensor, Term};

/// Statistics of a float tensor of a wide type. Each keeps the reduced axes, with size 1.
#[derive(Clone, Copy)]
pub(crate) struct Moments<'g> {
    /// The mean as the first pass rounds it. It cancels out of every result, so it has no gradient.
    estimate: Tensor<'g>,
    /// What the true mean has beyond `estimate`.
    correction: Tensor<'g>,
    /// The mean squared deviation, which is the biased variance.
    pub variance: Tensor<'g>,
}

impl<'g> Moments<'g> {
    pub fn of(x: Tensor<'g>, axes: impl Dims + Copy) -> Self {
        let estimate = x.mean_keepdim(axes).detach();
        let deviations = x - estimate;
        Self::corrected(estimate, deviations.mean_keepdim(axes), deviations.square().mean_keepdim(axes))
    }

    /// Those of all groups along `axis` together, given those of each. The groups have one size.
    pub fn pooled(self, axis: usize) -> Self {
        let estimate = self.estimate.mean_keepdim(axis);
        let deviations = self.estimate - estimate + self.correction;
        let mean_square = (self.variance + deviations.square()).mean_keepdim(axis);
        Self::corrected(estimate, deviations.mean_keepdim(axis), mean_square)
    }

    /// From the mean and the mean square of the deviations from `estimate`.
    fn corrected(estimate: Tensor<'g>, correction: Tensor<'g>, mean_square: Tensor<'g>) -> Self {
        // A variance that overflows stays infinite, and does not become the NaN of a difference of infinities.
        let largest = if estimate.dtype() == DType::F64 { f64::MAX } else { f32::MAX.into() };
        let variance = (mean_square - correction.square().clamp_max(largest)).clamp_min(0);
        Self { estimate, correction, variance }
    }

    pub fn mean(self) -> Tensor<'g> {
        self.estimate + self.correction
    }

    /// `1 / sqrt(variance + eps)`.
    pub fn inverse_std(self, eps: impl Operand<'g>) -> Tensor<'g> {
        (self.variance + eps).rsqrt()
    }

    /// Gives `x` a mean of 0 and a variance of 1 over `axes`. These are its statistics over them.
    pub fn standardise(self, x: Tensor<'g>, axes: impl Dims, eps: impl Operand<'g>) -> Recorded<Tensor<'g>> {
        let eps = Term::of(eps);
        // The mean as the nearest float, and the rest of it. The compiler stores these two, so no user divides again.
        let nearest = self.mean().detach();
        let rest = self.correction - (nearest - self.estimate);
        let scale = self.inverse_std(eps.to(x.graph(), x.dtype())?);
        let result = (x - nearest - rest) * scale;
        if eps.literal().is_none() {
            return Ok(result);
        }
        // This gradient needs fewer statistics than that of the ops above, and its two sums take one pass.
        let axes = axes.to_vec_i64();
        result.with_rule(&[x], &[scale], true, move |gradient, inputs, result| {
            let mean = |y| Tensor::mean_keepdim(y, &axes[..]);
            vec![inputs[1] * (gradient - mean(gradient) - result * mean(gradient * result))]
        })
    }
}
