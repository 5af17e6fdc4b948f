//! Activations that are cheap rational or piecewise functions. At a kink, each has PyTorch's gradient.

use crate::graph::{Mistake, Operand, Tensor, Term};

/// The `alpha` and the scale with which `selu` keeps a mean of 0 and a variance of 1.
const SELU: [f64; 2] = [1.673_263_242_354_377_2, 1.050_700_987_355_480_5];

impl<'g> Tensor<'g> {
    /// [`leaky_relu`](Self::leaky_relu) with a learned slope: one for all elements, or one for each channel on axis 1.
    #[track_caller]
    pub fn prelu(self, weight: impl Operand<'g>) -> Self {
        let weight = Term::of(weight);
        self.graph().call("prelu", || {
            let dims = self.expect_float()?.dims()?;
            let weight = weight.to(self.graph(), self.dtype())?;
            let channels = dims.get(1).copied().unwrap_or(1);
            if weight.ndim() > 1 || ![1, channels].contains(&weight.numel()) {
                return Err(Mistake::shape(
                    format!("one slope, or one for each of {channels} channels"),
                    &weight.dims()?,
                ));
            }
            let shape = Vec::from_iter((0..dims.len()).map(|axis| if axis == 1 { weight.numel() } else { 1 }));
            Ok(self.leaky_relu(weight.reshape_to(&shape)?))
        })
    }

    /// [`elu`](Self::elu) with the constants of self-normalising networks.
    #[track_caller]
    pub fn selu(self) -> Self {
        self.graph().call("selu", || self.widened(|x| Ok(SELU[1] * x.elu(SELU[0]))))
    }

    /// `x` where it is positive and `alpha * (exp(x / alpha) - 1)` elsewhere.
    #[track_caller]
    pub fn celu(self, alpha: impl Operand<'g>) -> Self {
        self.graph().call("celu", || match Term::of(alpha).literal() {
            Some(0.0) => Err(Mistake::argument("alpha is 0")),
            _ => self.widened(|x| Ok(x.gt(0).if_else(x, (x.clamp_max(0) / alpha).expm1() * alpha))),
        })
    }

    /// [`clamp`](Self::clamp), with a gradient of 0 on the bounds.
    #[track_caller]
    pub fn hardtanh(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.graph().call("hardtanh", || Ok(self.le(low).if_else(low, self.ge(high).if_else(high, self))))
    }

    /// `min(max(x, 0), 6)`.
    #[track_caller]
    pub fn relu6(self) -> Self {
        self.graph().call("relu6", || Ok(self.hardtanh(0, 6)))
    }

    /// `relu6(x + 3) / 6`.
    #[track_caller]
    pub fn hardsigmoid(self) -> Self {
        self.graph().call("hardsigmoid", || self.widened(|x| Ok((x + 3).relu6() / 6)))
    }

    /// `x * hardsigmoid(x)`.
    #[track_caller]
    pub fn hardswish(self) -> Self {
        self.graph().call("hardswish", || self.widened(|x| Ok(x * x.hardsigmoid())))
    }

    /// `x / (1 + |x|)`.
    #[track_caller]
    pub fn softsign(self) -> Self {
        self.graph().call("softsign", || self.widened(|x| Ok(x / (x.abs() + 1))))
    }

    /// `x - tanh(x)`.
    #[track_caller]
    pub fn tanhshrink(self) -> Self {
        self.graph().call("tanhshrink", || self.widened(|x| Ok(x - x.tanh())))
    }

    /// 0 within `limit` of 0, and `x` elsewhere.
    #[track_caller]
    pub fn hardshrink(self, limit: impl Operand<'g>) -> Self {
        self.graph().call("hardshrink", || Ok(self.expect_float()?.abs().le(limit).if_else(0, self)))
    }

    /// 0 within `limit` of 0. Other elements move towards 0 by `limit`.
    #[track_caller]
    pub fn softshrink(self, limit: impl Operand<'g>) -> Self {
        self.graph().call("softshrink", || self.widened(|x| Ok(x.abs().le(limit).if_else(0, x - x.sign() * limit))))
    }

    /// `x` where it is above `threshold`, and `value` elsewhere.
    #[track_caller]
    pub fn threshold(self, threshold: impl Operand<'g>, value: impl Operand<'g>) -> Self {
        self.graph().call("threshold", || Ok(self.masked_fill(self.le(threshold), value)))
    }
}
