//! The initial values of variables.

use super::{Mistake, Port, Recorded};
use crate::base::{DType, Distribution, Element, HostTensor, RandomFill, Truncation, Value, random, shape};

/// A variable's initial value. A random one depends only on the engine's seed and the variable's name.
///
/// The Xavier, Kaiming and orthogonal ones need a weight of two or more axes, which they take for
/// `[outputs, inputs, kernel..]`, as PyTorch's `nn.init` does. Their `gain` makes up for the activation that follows: 1
/// for none or a sigmoid, 5/3 for `tanh`, `sqrt(2)` for a ReLU, and `sqrt(2 / (1 + slope²))` for a leaky one.
///
/// ```
/// # use refrain::{Fan, Init, nn::Linear};
/// let hidden = Linear::new("hidden", 784, 256).init(Init::KaimingNormal { gain: 2_f64.sqrt(), mode: Fan::In });
/// let head = Linear::new("head", 256, 10).init(Init::TruncNormal { mean: 0.0, std: 0.02, low: -0.04, high: 0.04 });
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Zero in every element.
    Zeros,
    /// This value in every element.
    Constant(f64),
    /// Uniform between two bounds.
    Uniform {
        /// The lower bound.
        low: f64,
        /// The upper bound.
        high: f64,
    },
    /// Normally distributed.
    Normal {
        /// The mean.
        mean: f64,
        /// The standard deviation.
        std: f64,
    },
    /// Given values; see [`Init::values`].
    Values(HostTensor),
    /// The value that the variable of this name has when the graph is captured. That variable must
    /// be declared earlier in the same graph.
    CopyOf(String),
    /// What [`Init::values`] gives if there is no memory for its copy of this many bytes. No variable ever has it.
    #[doc(hidden)]
    OutOfMemory(usize),
    /// Normally distributed, but only between two bounds. Either may be infinite.
    #[doc(alias("trunc_normal_", "TruncatedNormal"))]
    TruncNormal {
        /// The mean before the truncation.
        mean: f64,
        /// The standard deviation before the truncation.
        std: f64,
        /// The lower bound, PyTorch's `a`. It is a value, and not a number of standard deviations.
        low: f64,
        /// The upper bound, PyTorch's `b`.
        high: f64,
    },
    /// Uniform around 0, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`.
    #[doc(alias("xavier_uniform_", "glorot"))]
    XavierUniform {
        /// PyTorch's default is 1.
        gain: f64,
    },
    /// Normal around 0, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`.
    #[doc(alias = "xavier_normal_")]
    XavierNormal {
        /// PyTorch's default is 1.
        gain: f64,
    },
    /// Uniform around 0, with a standard deviation of `gain / sqrt(fan)`.
    #[doc(alias("kaiming_uniform_", "he"))]
    KaimingUniform {
        /// PyTorch's default is `sqrt(2)`.
        gain: f64,
        /// PyTorch's default is [`Fan::In`].
        mode: Fan,
    },
    /// Normal around 0, with a standard deviation of `gain / sqrt(fan)`.
    #[doc(alias = "kaiming_normal_")]
    KaimingNormal {
        /// PyTorch's default is `sqrt(2)`.
        gain: f64,
        /// PyTorch's default is [`Fan::In`].
        mode: Fan,
    },
    /// A uniformly random matrix with orthonormal rows or columns, whichever are fewer. The axes after the first count
    /// as one. The host computes it, with up to 8 more bytes of memory for each element.
    #[doc(alias = "orthogonal_")]
    Orthogonal {
        /// The factor of the whole matrix. PyTorch's default is 1.
        gain: f64,
    },
}

/// Which of a weight's sizes a Kaiming [`Init`] divides by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fan {
    /// The inputs times the kernel's size, which keeps the variance of the forward pass.
    In,
    /// The outputs times the kernel's size, which keeps the variance of the backward pass.
    Out,
}

impl Init {
    /// These values, in row-major order. They are copied, and converted to the variable's type.
    /// If there is no memory for the copy, the graph that uses it reports that.
    pub fn values<T: Element>(values: &[T]) -> Self {
        HostTensor::new(values, [values.len()]).map_or(Self::OutOfMemory(size_of_val(values)), Self::Values)
    }

    /// The gain, if this is for weights of two or more axes alone.
    pub(crate) fn gain(&self) -> Option<f64> {
        match *self {
            Self::XavierUniform { gain }
            | Self::XavierNormal { gain }
            | Self::KaimingUniform { gain, .. }
            | Self::KaimingNormal { gain, .. }
            | Self::Orthogonal { gain } => Some(gain),
            _ => None,
        }
    }

    pub(crate) fn is_random(&self) -> bool {
        self.gain().is_some() || matches!(self, Self::Uniform { .. } | Self::Normal { .. } | Self::TruncNormal { .. })
    }

    /// What the variable `port` keeps: a Xavier or Kaiming one becomes the uniform or normal one for its shape. Checks
    /// everything but the source of a copy.
    pub(super) fn for_port(self, port: &Port) -> Recorded<Self> {
        let Some(gain) = self.gain() else { return self.check(port).map(|()| self) };
        let [outputs, inputs, ref kernel @ ..] = port.shape[..] else {
            let mistake = Mistake::shape(format!("two or more axes for {:?}", port.name), &port.shape);
            return Err(mistake.advise(format!("{self:?} is for weights, so give this variable another `Init`")));
        };
        if !(0.0..f64::INFINITY).contains(&gain) {
            return Err(Mistake::argument(format!("the gain of {self:?} has to be finite, and at least 0")));
        }
        let features = match self {
            Self::KaimingUniform { mode, .. } | Self::KaimingNormal { mode, .. } => {
                (if mode == Fan::In { inputs } else { outputs }) as f64
            }
            _ => (inputs as f64 + outputs as f64) / 2.0,
        };
        // The fan of an empty weight may be 0.
        let std = gain / (features * shape::count(kernel) as f64).max(1.0).sqrt();
        let bound = 3_f64.sqrt() * std;
        let init = match self {
            Self::XavierUniform { .. } | Self::KaimingUniform { .. } => Self::Uniform { low: -bound, high: bound },
            Self::XavierNormal { .. } | Self::KaimingNormal { .. } => Self::Normal { mean: 0.0, std },
            other => other,
        };
        init.check(port).map(|()| init)
    }

    fn check(&self, port: &Port) -> Recorded<()> {
        let fits = |value: Value| match value.fit(port.dtype) {
            Some(_) => Ok(()),
            None => Err(Mistake::argument(format!("{value} does not fit {:?}, which is {}", port.name, port.dtype))),
        };
        match *self {
            Self::Zeros | Self::CopyOf(_) => Ok(()),
            Self::OutOfMemory(bytes) => Err(Mistake::OutOfMemory(bytes)),
            Self::Constant(value) => fits(Value::Float(value)),
            _ if self.is_random() && !port.dtype.is_float() => {
                Err(Mistake::dtype("a float type for a random initial value", port.dtype))
            }
            Self::Uniform { low, high } if low <= high && (high - low).is_finite() => {
                [low, high].map(Value::Float).into_iter().try_for_each(fits)
            }
            Self::Normal { mean, std } if mean.is_finite() && std.is_finite() && std >= 0.0 => {
                [mean, std].map(Value::Float).into_iter().try_for_each(fits)
            }
            Self::TruncNormal { mean, std, low, high }
                if mean.is_finite() && std.is_finite() && std > 0.0 && low < high =>
            {
                [mean.clamp(low, high), std].map(Value::Float).into_iter().try_for_each(fits)
            }
            Self::Orthogonal { gain } => fits(Value::Float(gain)),
            Self::Values(ref values) if values.len() == port.count() && values.dtype() == port.dtype => Ok(()),
            Self::Values(ref values) if values.len() == port.count() => values.values().try_for_each(fits),
            Self::Values(ref values) => {
                Err(Mistake::shape(format!("{} values for {:?}", port.count(), port.name), &[values.len()]))
            }
            _ => Err(Mistake::argument(format!("{self:?} is not a distribution"))),
        }
    }

    /// How to draw the values of `port`, if they are random. An orthogonal matrix is made from the values drawn.
    pub(crate) fn random_fill(&self, port: &Port, seed: u64) -> Option<RandomFill> {
        let (truncation, distribution, [offset, scale]) = match *self {
            Self::Uniform { low, high } => (Truncation::default(), Distribution::Uniform, [low, high - low]),
            Self::Normal { mean, std } => (Truncation::default(), Distribution::Normal, [mean, std]),
            Self::Orthogonal { .. } => (Truncation::default(), Distribution::Normal, [0.0, 1.0]),
            Self::TruncNormal { mean, std, low, high } => Truncation::of_normal(mean, std, low, high),
            _ => return None,
        };
        let dtype = if matches!(self, Self::Orthogonal { .. }) { DType::F64 } else { port.dtype };
        // The top bit keeps this counter apart from those of launches, which count up from 0.
        let counter = random::name_bits(&port.name) | 1 << 63;
        Some(RandomFill { dtype, seed, counter, distribution, offset, scale, truncation })
    }

    /// The initial value of `port` for the reference interpreter, or `None` for a copy, which the caller has to look up.
    #[cfg(test)]
    pub(crate) fn generate(&self, port: &Port, seed: u64) -> Option<HostTensor> {
        let filled = |value| HostTensor::collect(port.dtype, std::iter::repeat_n(Value::Float(value), port.count()));
        Some(match *self {
            Self::Zeros => filled(0.0),
            Self::Constant(value) => filled(value),
            Self::Orthogonal { gain } => super::orthogonal(port, gain, &self.random_fill(port, seed)?, 1).ok()?,
            Self::Uniform { .. } | Self::Normal { .. } | Self::TruncNormal { .. } => {
                let mut bytes = vec![0; port.bytes()];
                self.random_fill(port, seed)?.write(0, &mut bytes);
                HostTensor::from_bytes(port.dtype, &[port.count()], bytes)
            }
            Self::Values(ref values) if values.dtype() == port.dtype => values.reshaped(&[values.len()]),
            Self::Values(ref values) => HostTensor::collect(port.dtype, values.values()),
            _ => return None,
        })
    }
}
