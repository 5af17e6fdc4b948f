//! The initial values of variables.

use super::{Mistake, Port, Recorded};
use crate::base::{Element, HostTensor, RandomFill, Value, random};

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
    /// What [`Init::values`] gives if there is no memory for its copy of this many bytes. No variable ever has it.
    #[doc(hidden)]
    OutOfMemory(usize),
}

impl Init {
    /// These values, in row-major order. They are copied, and converted to the variable's type.
    /// If there is no memory for the copy, the graph that uses it reports that.
    pub fn values<T: Element>(values: &[T]) -> Self {
        HostTensor::new(values, [values.len()]).map_or(Self::OutOfMemory(size_of_val(values)), Self::Values)
    }

    /// Checks everything but the source of a copy.
    pub(super) fn check(&self, port: &Port) -> Recorded<()> {
        let fits = |value: Value| match value.fit(port.dtype) {
            Some(_) => Ok(()),
            None => Err(Mistake::argument(format!("{value} does not fit {:?}, which is {}", port.name, port.dtype))),
        };
        match *self {
            Self::Zeros | Self::CopyOf(_) => Ok(()),
            Self::OutOfMemory(bytes) => Err(Mistake::OutOfMemory(bytes)),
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

    /// How to draw the values of `port`, if they are random.
    pub(crate) fn random_fill(&self, port: &Port, seed: u64) -> Option<RandomFill> {
        let (is_normal, offset, scale) = match *self {
            Self::Uniform { low, high } => (false, low, high - low),
            Self::Normal { mean, std } => (true, mean, std),
            Self::Zeros | Self::Constant(_) | Self::Values(_) | Self::CopyOf(_) | Self::OutOfMemory(_) => return None,
        };
        // The top bit keeps this counter apart from those of launches, which count up from 0.
        let counter = random::name_bits(&port.name) | 1 << 63;
        Some(RandomFill { dtype: port.dtype, seed, counter, is_normal, offset, scale })
    }

    /// The initial value of `port` for the reference interpreter, or `None` for a copy, which the caller has to look up.
    #[cfg(test)]
    pub(crate) fn generate(&self, port: &Port, seed: u64) -> Option<HostTensor> {
        let filled = |value| HostTensor::collect(port.dtype, std::iter::repeat_n(Value::Float(value), port.count()));
        Some(match *self {
            Self::Zeros => filled(0.0),
            Self::Constant(value) => filled(value),
            Self::Uniform { .. } | Self::Normal { .. } => {
                let mut bytes = vec![0; port.bytes()];
                self.random_fill(port, seed)?.write(0, &mut bytes);
                HostTensor::from_bytes(port.dtype, &[port.count()], bytes)
            }
            Self::Values(ref values) if values.dtype() == port.dtype => values.reshaped(&[values.len()]),
            Self::Values(ref values) => HostTensor::collect(port.dtype, values.values()),
            Self::CopyOf(_) | Self::OutOfMemory(_) => return None,
        })
    }
}
