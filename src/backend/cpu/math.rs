//! The types of registers, and `f32` functions without branches or calls, which vectorise.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;

use crate::base::Value;

/// A boolean is a `u8` that is 0 or 1.
pub(super) trait Number: Pod + PartialOrd + Send + Sync {
    fn from_f32(x: f32) -> Self;
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn convert<T: Number>(self) -> T;
    fn plus(self, other: Self) -> Self;

    fn from_value(value: Value) -> Self {
        match value {
            Value::Float(x) => Self::from_f64(x),
            Value::Int(x) => Self::from_i64(x),
        }
    }

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.is_unordered() { self } else { other }
    }

    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.is_unordered() { self } else { other }
    }
}

macro_rules! numbers {
    ($($type:ty: |$x:ident| $from:expr, $convert:expr, $plus:expr;)*) => {$(
        #[allow(clippy::unnecessary_cast, reason = "each type casts from itself too")]
        impl Number for $type {
            #[inline(always)]
            fn from_f32($x: f32) -> Self { $from }
            #[inline(always)]
            fn from_f64($x: f64) -> Self { $from }
            #[inline(always)]
            fn from_i64($x: i64) -> Self { $from }
            #[inline(always)]
            fn convert<T: Number>(self) -> T { $convert(self.into()) }
            #[inline(always)]
            fn plus(self, other: Self) -> Self { $plus(self, other) }
        }
    )*};
}

numbers! {
    f32: |x| x as f32, T::from_f32, Add::add;
    f64: |x| x as f64, T::from_f64, Add::add;
    i64: |x| x as i64, T::from_i64, i64::wrapping_add;
    u8: |x| u8::from(x as f64 != 0.0), T::from_i64, std::ops::BitOr::bitor;
}

/// Combines a row in strands, which vectorises. Their number, not the SIMD width, decides the order of a sum.
#[inline(always)]
pub(super) fn fold<T: Number>(row: &[T], identity: T, op: impl Fn(T, T) -> T) -> T {
    const STRANDS: usize = 16;
    let absorb = |totals: &mut [T], terms: &[T]| {
        for (total, &term) in totals.iter_mut().zip(terms) {
            *total = op(*total, term);
        }
    };
    let (mut totals, (whole, rest)) = ([identity; STRANDS], row.as_chunks::<STRANDS>());
    for terms in whole {
        absorb(&mut totals, terms);
    }
    for width in [8, 4, 2, 1] {
        let (low, high) = totals.split_at_mut(width);
        absorb(low, high);
    }
    rest.iter().fold(totals[0], |total, &term| op(total, term))
}

pub(super) trait Float:
    Number + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    const ONE: Self;
    fn magnitude(self) -> Self;
    fn root(self) -> Self;
    fn exponential(self) -> Self;
    fn hyperbolic_tangent(self) -> Self;
}

macro_rules! floats {
    ($($type:ty: $exp:expr, $tanh:expr;)*) => {$(
        impl Float for $type {
            const ONE: Self = 1.0;
            #[inline(always)]
            fn magnitude(self) -> Self { self.abs() }
            #[inline(always)]
            fn root(self) -> Self { self.sqrt() }
            #[inline(always)]
            fn exponential(self) -> Self { $exp(self) }
            #[inline(always)]
            fn hyperbolic_tangent(self) -> Self { $tanh(self) }
        }
    )*};
}

floats! {
    f32: exp, tanh;
    f64: f64::exp, f64::tanh;
}

/// Highest power first. It uses no fused multiply-add, so every machine gives the same bits.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// `2^n * exp(r)` with `|r| <= ln(2) / 2`, where Taylor's series to the 7th power is exact in `f32`.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    /// Few enough bits of `ln(2)` that a multiple of them is exact, and the rest.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    /// Below this the result rounds to 0. Computing that would pass through subnormals, which are
    /// a hundred times slower, and every masked position of a softmax lands here.
    const UNDERFLOW: f32 = -104.0;
    let vanishes = x < UNDERFLOW;
    let x = if vanishes {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    };
    let rounded = x * std::f32::consts::LOG2_E + ROUNDER;
    let (n, power) = (rounded - ROUNDER, rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    let series =
        polynomial(x - n * LN_2_HIGH - n * LN_2_LOW, [5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0].map(f32::recip));
    // Two factors reach the subnormals and infinity, which one exponent could not.
    let two_to = |power: i32| f32::from_bits((power.wrapping_add(127) as u32) << 23);
    let value = series * two_to(power >> 1) * two_to(power - (power >> 1));
    if vanishes { 0.0 } else { value }
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    const SERIES: [f32; 7] =
        [21844.0 / 6081075.0, -1382.0 / 155925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    // Near 0 the closed form would cancel.
    let (near, far) = (x * polynomial(x * x, SERIES), (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x));
    if x.abs() < 0.45 { near } else { far }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_and_tanh_are_within_three_ulps_everywhere() {
        let functions = [(super::exp as fn(f32) -> f32, f64::exp as fn(f64) -> f64), (super::tanh, f64::tanh)];
        for (fast, exact) in functions {
            let spread = (0..=u32::MAX).step_by(4099).map(f32::from_bits);
            for x in spread.chain([f32::INFINITY, f32::NEG_INFINITY, -0.0]) {
                let (got, want) = (fast(x), exact(x.into()) as f32);
                assert!(
                    got.to_bits().abs_diff(want.to_bits()) <= 3 || (got.is_nan() && want.is_nan()),
                    "{x}: {got} != {want}"
                );
            }
        }
    }
}
