//! The initial values of variables.

use std::f64::consts::TAU;

use super::{Mistake, Port, Recorded};
use crate::base::{Element, HostTensor, Value, random};

/// A variable's initial value. A random one depends only on the engine's seed and the variable's name.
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
}

impl Init {
    /// These values, in row-major order. They are copied, and converted to the variable's type.
    pub fn values<T: Element>(values: &[T]) -> Self {
        Self::Values(HostTensor::flat(values))
    }

    /// Checks everything but the source of a copy.
    pub(super) fn check(&self, port: &Port) -> Recorded<()> {
        let fits = |value: Value| match value.fit(port.dtype) {
            Some(_) => Ok(()),
            None => Err(Mistake::argument(format!("{value} does not fit {:?}, which is {}", port.name, port.dtype))),
        };
        match *self {
            Self::Zeros | Self::CopyOf(_) => Ok(()),
            Self::Constant(value) => fits(Value::Float(value)),
            Self::Uniform { .. } | Self::Normal { .. } if !port.dtype.is_float() => {
                Err(Mistake::dtype("a float type for a random initial value", port.dtype))
            }
            Self::Uniform { low, high } if low <= high && (high - low).is_finite() => {
                [low, high].map(Value::Float).into_iter().try_for_each(fits)
            }
            Self::Normal { mean, std } if mean.is_finite() && std.is_finite() && std >= 0.0 => {
                [mean, std].map(Value::Float).into_iter().try_for_each(fits)
            }
            Self::Uniform { .. } | Self::Normal { .. } => {
                Err(Mistake::argument(format!("{self:?} is not a distribution")))
            }
            Self::Values(ref values) if values.len() == port.count() && values.dtype() == port.dtype => Ok(()),
            Self::Values(ref values) if values.len() == port.count() => values.values().try_for_each(fits),
            Self::Values(ref values) => {
                Err(Mistake::shape(format!("{} values for {:?}", port.count(), port.name), &[values.len()]))
            }
        }
    }

    /// The initial value of `port`, or `None` for a copy, which the caller has to look up.
    pub(crate) fn generate(&self, port: &Port, seed: u64) -> Option<HostTensor> {
        // The top bit keeps this counter apart from those of launches, which count up from 0.
        let counter = random::name_bits(&port.name) | 1 << 63;
        let unit = |index: usize| random::fraction(random::bits(seed, counter, index as u64), 53);
        let each = |value: &(dyn Fn(usize) -> f64 + Sync)| {
            HostTensor::tabulate(port.dtype, port.count(), |i| Value::Float(value(i)))
        };
        Some(match *self {
            Self::Zeros => each(&|_| 0.0),
            Self::Constant(value) => each(&|_| value),
            Self::Uniform { low, high } => each(&|i| low + (high - low) * unit(i)),
            Self::Normal { mean, std } => {
                // The Box-Muller transform.
                each(&|i| mean + std * (-2.0 * (-unit(2 * i)).ln_1p()).sqrt() * (TAU * unit(2 * i + 1)).cos())
            }
            Self::Values(ref values) if values.dtype() == port.dtype => values.reshaped(&[values.len()]),
            Self::Values(ref values) => HostTensor::collect(port.dtype, values.values()),
            Self::CopyOf(_) => return None,
        })
    }
}
