//! Activations, softmax and normalisation.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::base::Dim;
use crate::graph::{Mistake, Moments, Operand, Recorded, Tensor, Term};

/// The `[a, b]` with which `gelu_tanh` is `x * sigmoid(a * (x + b * x^3))`.
pub(crate) const GELU_TANH: [f64; 2] = [2.0 * (FRAC_2_SQRT_PI * FRAC_1_SQRT_2), 0.044715];

impl<'g> Tensor<'g> {
    /// `max(x, 0)`, with a gradient of 0 at 0.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.graph().call("relu", || Ok(self.le(0).if_else(0, self)))
    }

    /// `x` where it is positive and `slope * x` elsewhere.
    #[track_caller]
    pub fn leaky_relu(self, slope: impl Operand<'g>) -> Self {
        self.graph().call("leaky_relu", || Ok(self.expect_float()?.gt(0).if_else(self, self * slope)))
    }

    /// `x` where it is positive and `alpha * (exp(x) - 1)` elsewhere.
    #[track_caller]
    pub fn elu(self, alpha: impl Operand<'g>) -> Self {
        self.graph().call("elu", || self.widened(|x| Ok(x.gt(0).if_else(x, x.clamp_max(0).expm1() * alpha))))
    }

    /// `x` times the normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(self) -> Self {
        self.graph().call("gelu", || {
            self.gated(
                |x| 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf()),
                |x, _| (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2) * (-0.5 * x.square()).exp(),
            )
        })
    }

    /// The approximation of [`gelu`](Self::gelu) by `tanh`, as in GPT-2.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        const A: f64 = GELU_TANH[0];
        const B: f64 = GELU_TANH[1];
        self.graph().call("gelu_tanh", || {
            self.gated(
                |x| (A * (x + B * x.pow(3))).sigmoid(),
                |x, gate| gate * (1.0 - gate) * (A + (3.0 * A * B) * x.pow(2)),
            )
        })
    }

    /// `x * sigmoid(x)`.
    #[track_caller]
    pub fn silu(self) -> Self {
        self.graph().call("silu", || self.gated(|x| x.sigmoid(), |_, gate| gate * (1.0 - gate)))
    }

    /// `log(1 + exp(x))`, without overflow.
    #[track_caller]
    pub fn softplus(self) -> Self {
        self.graph().call("softplus", || {
            self.widened(|x| {
                // One mask chooses both terms, so that every derivative is right at 0 too.
                let positive = x.gt(0);
                Ok(positive.if_else(x, 0) + positive.if_else(-x, x).exp().log1p())
            })
        })
    }

    /// `log(sigmoid(x))`, without overflow.
    #[track_caller]
    pub fn logsigmoid(self) -> Self {
        self.graph().call("logsigmoid", || Ok(-(-self).softplus()))
    }

    /// `x * tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(self) -> Self {
        self.graph().call("mish", || self.gated(|x| x.softplus().tanh(), |x, gate| x.sigmoid() * (1.0 - gate.square())))
    }

    /// The first half of `axis` times the sigmoid of its second half.
    #[track_caller]
    pub fn glu(self, axis: impl Dim) -> Self {
        self.graph().call("glu", || {
            let size = self.dims()?[self.axis(axis)?];
            if !size.is_multiple_of(2) {
                return Err(Mistake::shape(format!("an even size on axis {}", axis.to_i64()), &self.dims()?));
            }
            self.widened(|x| Ok(x.slice(axis, ..size / 2) * x.slice(axis, size / 2..).sigmoid()))
        })
    }

    /// `x * gate(x)`. `slope` gives the gate's derivative, from `x` and the gate. The gradient multiplies a huge `x` by
    /// that first, where the chain rule would overflow and then multiply infinity by 0.
    fn gated(
        self,
        gate: fn(Tensor<'_>) -> Tensor<'_>,
        slope: for<'r> fn(Tensor<'r>, Tensor<'r>) -> Tensor<'r>,
    ) -> Recorded<Self> {
        self.widened(|x| {
            Ok((x * gate(x)).with_grad([x], move |gradient, [x], _| {
                let gate = gate(x);
                [gradient * (gate + x * slope(x, gate))]
            }))
        })
    }

    /// Exponentials that sum to 1 along `axis`. Mask a position with negative infinity; a lane that
    /// is wholly masked gives zeros, and a gradient of zero.
    #[track_caller]
    pub fn softmax(self, axis: impl Dim) -> Self {
        self.graph().call("softmax", || {
            self.widened(|x| {
                let (shifted, total) = x.softmax_terms(x.axis(axis)?)?;
                Ok(shifted.exp() * total.reciprocal())
            })
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), computed without forming it.
    #[track_caller]
    pub fn log_softmax(self, axis: impl Dim) -> Self {
        self.graph().call("log_softmax", || {
            self.widened(|x| {
                let (shifted, total) = x.softmax_terms(x.axis(axis)?)?;
                Ok(shifted - total.log())
            })
        })
    }

    /// The terms of a stable softmax: `x - max(x)` along `axis`, and the sum of its exponentials. The sum of a fully
    /// masked lane is taken as 1.
    pub(in crate::graph) fn softmax_terms(self, axis: usize) -> Recorded<(Self, Self)> {
        let max = self.detached_max(&[axis])?;
        let masked = max.eq(f64::NEG_INFINITY);
        let shifted = self - masked.if_else(0, max);
        Ok((shifted, masked.if_else(1, shifted.exp().sum_keepdim(axis))))
    }

    /// Gives the last axis a mean of 0 and a variance of 1. `eps` is added to the variance.
    #[track_caller]
    pub fn layer_norm(self, eps: impl Operand<'g>) -> Self {
        self.graph().call("layer_norm", || self.widened(|x| Moments::of(x, -1).standardise(x, -1, eps)))
    }

    /// Gives the last axis a mean square of 1. `eps` is added to the mean square.
    #[track_caller]
    pub fn rms_norm(self, eps: impl Operand<'g>) -> Self {
        self.graph().call("rms_norm", || {
            self.widened(|x| Ok(x * (x.square().mean_keepdim(-1) + Term::of(eps).to(x.graph(), x.dtype())?).rsqrt()))
        })
    }
}
