//! Random initial values. `codegen/support/draw.cuh` computes the same bits.
//!
//! The logarithm and the cosine are series in basic arithmetic. Every device rounds that alike, and it vectorises.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, TAU};

use half::{bf16, f16};

use super::shape::POSITION_BITS;
use super::{DType, random};

/// The terms of either series, which leave out less than 2^-59 of its sum.
const TERMS: usize = 11;
/// The values that are computed at once, before they are rounded to their type.
const BLOCK: usize = 256;

/// Each attempt at a truncated value has its own random bits, whose positions are this far from those of the last.
const ATTEMPT_STRIDE: u64 = 2 << POSITION_BITS;

/// The values of one tensor: `offset + scale * x`, where `x` has the `distribution`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RandomFill {
    /// A float type.
    pub dtype: DType,
    pub seed: u64,
    pub counter: u64,
    pub distribution: Distribution,
    pub offset: f64,
    pub scale: f64,
    /// Only the truncated distributions read it.
    pub truncation: Truncation,
}

/// A truncated normal value is drawn by rejection (Robert, 1995). One of three proposals suits any interval, so that
/// about every second attempt succeeds, however narrow the interval is and however far from the mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Distribution {
    /// In `[0, 1)`.
    Uniform,
    Normal,
    /// A wide interval around the mean: normal values, until one is inside.
    TruncatedWide,
    /// An interval over which the density changes little. `x` is uniform, and counts from the bound nearer the mean.
    TruncatedNarrow,
    /// A tail. `x` is exponential, and counts from the bound nearer the mean.
    TruncatedTail,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Truncation {
    pub low: f64,
    pub high: f64,
    /// How far the nearer bound is from the mean, in standard deviations. It is negative if the mean is inside.
    pub start: f64,
    /// The interval's width in standard deviations.
    pub width: f64,
}

impl Truncation {
    /// The truncation of a normal distribution to `low..=high`, with the distribution, offset and scale that draw it.
    pub fn of_normal(mean: f64, std: f64, low: f64, high: f64) -> (Self, Distribution, [f64; 2]) {
        let (nearer, scale) = if low - mean >= mean - high { (low, std) } else { (high, -std) };
        let start = (nearer - mean) / scale;
        let width = (high - low) / std;
        let truncation = Self { low, high, start, width };
        if start < 0.0 && width >= 2.5 {
            (truncation, Distribution::TruncatedWide, [mean, std])
        } else if start < 0.0 || width * (start + 0.5 * width) <= 1.0 {
            (truncation, Distribution::TruncatedNarrow, [nearer, scale])
        } else {
            (truncation, Distribution::TruncatedTail, [nearer, scale])
        }
    }
}

impl RandomFill {
    /// Fills `bytes` with the elements from position `first` on.
    #[inline(always)]
    pub fn write(&self, first: usize, bytes: &mut [u8]) {
        let size = self.dtype.size();
        let mut values = [0.0; BLOCK];
        for (block, bytes) in bytes.chunks_mut(BLOCK * size).enumerate() {
            let values = &mut values[..bytes.len() / size];
            self.compute((first + block * BLOCK) as u64, values);
            match self.dtype {
                DType::F64 => store(values, bytes, f64::to_ne_bytes),
                DType::F32 => store(values, bytes, |x| (x as f32).to_ne_bytes()),
                DType::BF16 => store(values, bytes, |x| bf16::from_f32(x as f32).to_ne_bytes()),
                DType::F16 => store(values, bytes, |x| f16::from_f32(x as f32).to_ne_bytes()),
                DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("random values are floats"),
            }
        }
    }

    #[inline(always)]
    fn compute(&self, first: u64, values: &mut [f64]) {
        if self.distribution == Distribution::Uniform {
            for (i, value) in values.iter_mut().enumerate() {
                *value = self.offset + self.scale * self.unit(first + i as u64);
            }
            return;
        }
        if matches!(self.distribution, Distribution::Normal | Distribution::TruncatedWide) {
            for (i, value) in values.iter_mut().enumerate() {
                *value = self.normal(2 * (first + i as u64));
            }
        }
        if self.distribution != Distribution::Normal {
            self.truncate(first, values);
        }
    }

    /// The Box-Muller transform of the bits at `position` and the next.
    #[inline(always)]
    fn normal(&self, position: u64) -> f64 {
        let radius = (-2.0 * log(1.0 - self.unit(position))).sqrt();
        self.offset + self.scale * radius * cos_of_turns(self.unit(position + 1))
    }

    /// For a wide interval, `values` holds the first attempts already.
    fn truncate(&self, first: u64, values: &mut [f64]) {
        let Truncation { low, high, .. } = self.truncation;
        for (i, value) in (first..).zip(values) {
            if self.distribution != Distribution::TruncatedWide || !(low..=high).contains(value) {
                let mut attempts = (0..).map(|attempt| self.attempt(2 * i + attempt * ATTEMPT_STRIDE));
                *value = attempts.find_map(|value| value).expect("the attempts do not end").clamp(low, high);
            }
        }
    }

    /// A truncated value from the bits at `position` and the next, unless it is rejected.
    fn attempt(&self, position: u64) -> Option<f64> {
        let Truncation { low, high, start, width } = self.truncation;
        if self.distribution == Distribution::TruncatedWide {
            return Some(self.normal(position)).filter(|value| (low..=high).contains(value));
        }
        // A proposal `x` is kept with the probability `exp(-cost)`.
        let (x, cost) = if self.distribution == Distribution::TruncatedNarrow {
            let x = width * self.unit(position);
            let from_peak = x + start.min(0.0);
            (x, from_peak * (start.max(0.0) + 0.5 * from_peak))
        } else {
            let mean = 1.0 / (0.5 * start + (0.25 * start * start + 1.0).sqrt());
            let x = -mean * log(1.0 - self.unit(position));
            (x, 0.5 * (x - mean) * (x - mean))
        };
        (x <= width && cost <= -log(1.0 - self.unit(position + 1))).then_some(self.offset + self.scale * x)
    }

    #[inline(always)]
    fn unit(&self, position: u64) -> f64 {
        random::fraction(random::bits(self.seed, self.counter, position), 53)
    }
}

#[inline(always)]
fn store<const N: usize>(values: &[f64], bytes: &mut [u8], round: impl Fn(f64) -> [u8; N]) {
    for (slot, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *slot = round(value);
    }
}

/// For a positive normal `x`, which is `2^n * m` with `m` near 1. `ln(m)` is `2 * atanh((m - 1) / (m + 1))`.
#[inline(always)]
fn log(x: f64) -> f64 {
    let power = x.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i64 >> 52;
    let m = f64::from_bits(x.to_bits().wrapping_sub((power << 52) as u64));
    let s = (m - 1.0) / (m + 1.0);
    let mut sum = 0.0;
    for n in (0..TERMS).rev() {
        sum = sum * (s * s) + 1.0 / (2 * n + 1) as f64;
    }
    f64::from(power as i32) * LN_2 + 2.0 * s * sum
}

/// `cos(2 pi turns)` for `turns` in `[0, 1]`, as the sine of an angle within a quarter turn of 0.
#[inline(always)]
fn cos_of_turns(turns: f64) -> f64 {
    let angle = TAU * ((turns - 0.5).abs() - 0.25);
    let mut sum = 1.0;
    for n in (1..TERMS).rev() {
        sum = 1.0 - sum * (angle * angle * (1.0 / (2 * n * (2 * n + 1)) as f64));
    }
    angle * sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_values_are_the_box_muller_transform_of_the_generators_bits() {
        let fill = RandomFill {
            dtype: DType::F64,
            seed: 7,
            counter: 1 << 63,
            distribution: Distribution::Normal,
            offset: 0.0,
            scale: 1.0,
            truncation: Truncation::default(),
        };
        let mut values = vec![0.0_f64; 100_000];
        fill.write(5, bytemuck::cast_slice_mut(&mut values));
        for (i, value) in (5..).zip(values) {
            let radius = (-2.0 * (-fill.unit(2 * i)).ln_1p()).sqrt();
            let expected = radius * (TAU * fill.unit(2 * i + 1)).cos();
            assert!((value - expected).abs() <= 5.0 * f64::EPSILON * radius, "{value} != {expected}");
        }
        assert_eq!([log(1.0), log(0.5_f64.powi(53)), cos_of_turns(0.25)], [0.0, -53.0 * LN_2, 0.0]);
    }
}
