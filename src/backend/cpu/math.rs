//! The wide element types that the CPU computes in, and their arithmetic.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use pulp::Simd;

use super::functions;
use super::simd::{fold_into, piece};
use crate::base::Value;
use crate::graph::Fold;

/// A boolean is a `u8` that is 0 or 1.
pub(super) trait Numeric: Pod + PartialOrd + Send + Sync {
    fn from_f32(x: f32) -> Self;
    fn from_f64(x: f64) -> Self;
    fn from_i64(x: i64) -> Self;
    fn convert<T: Numeric>(self) -> T;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn fold(self, fold: Fold, other: Self) -> Self {
        match fold {
            Fold::Sum => self.plus(other),
            Fold::Prod => self.times(other),
            Fold::Max => self.maximum(other),
        }
    }

    fn from_value(value: Value) -> Self {
        match value {
            Value::Float(x) => Self::from_f64(x),
            Value::Int(x) => Self::from_i64(x),
        }
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// Propagates NaN, unlike `f32::max`.
    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        if (self > other) | self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        if (self < other) | self.is_nan() { self } else { other }
    }
}

macro_rules! numbers {
    ($($type:ty: |$x:ident| $from:expr, $convert:expr, $plus:expr, $minus:expr, $times:expr;)*) => {$(
        #[allow(clippy::unnecessary_cast, reason = "each type casts from itself too")]
        impl Numeric for $type {
            #[inline(always)]
            fn from_f32($x: f32) -> Self { $from }
            #[inline(always)]
            fn from_f64($x: f64) -> Self { $from }
            #[inline(always)]
            fn from_i64($x: i64) -> Self { $from }
            #[inline(always)]
            fn convert<T: Numeric>(self) -> T { $convert(self.into()) }
            #[inline(always)]
            fn plus(self, other: Self) -> Self { $plus(self, other) }
            #[inline(always)]
            fn minus(self, other: Self) -> Self { $minus(self, other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { $times(self, other) }
        }
    )*};
}

numbers! {
    f32: |x| x as f32, T::from_f32, Add::add, Sub::sub, Mul::mul;
    f64: |x| x as f64, T::from_f64, Add::add, Sub::sub, Mul::mul;
    i64: |x| x as i64, T::from_i64, i64::wrapping_add, i64::wrapping_sub, i64::wrapping_mul;
    u8: |x| u8::from(x as f64 != 0.0), T::from_i64, std::ops::BitOr::bitor, u8::saturating_sub, u8::min;
}

/// Reduces a row with several interleaved accumulators, which vectorises. Their number is fixed, so the order of a sum does
/// not depend on the SIMD width.
#[inline(always)]
pub(super) fn reduce_row<T: Numeric>(row: &[T], identity: T, op: impl Fn(T, T) -> T + Copy) -> T {
    const ACCUMULATORS: usize = 16;
    /// Each accumulator starts anew after this many terms, so that a long row is summed in two levels.
    const BLOCK: usize = 64;
    let mut totals = [identity; ACCUMULATORS];
    let (chunks, tail) = row.as_chunks::<ACCUMULATORS>();
    for block in chunks.chunks(BLOCK) {
        let mut partial = [identity; ACCUMULATORS];
        for terms in block {
            fold_into(&mut partial, terms, op);
        }
        fold_into(&mut totals, &std::hint::black_box(partial), op);
    }
    // Without this barrier, LLVM would give the loop above the narrow vectors of the tree reduction below.
    let totals = std::hint::black_box(totals);
    let [a, b] = fold_halves(&fold_halves::<T, 4>(&fold_halves::<T, 8>(&totals, op), op), op);
    tail.iter().fold(op(a, b), |total, &term| op(total, term))
}

#[inline(always)]
fn fold_halves<T: Numeric, const HALF: usize>(terms: &[T], op: impl Fn(T, T) -> T) -> [T; HALF] {
    let mut totals = *piece(terms, 0);
    fold_into(&mut totals, piece(terms, HALF), op);
    totals
}

pub(super) trait Float:
    Numeric + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + Neg<Output = Self>
{
    const ONE: Self;
    fn abs(self) -> Self;
    fn sqrt(self) -> Self;
    fn exp<S: Simd>(self) -> Self;
}

macro_rules! floats {
    ($($type:ty: $exp:expr;)*) => {$(
        impl Float for $type {
            const ONE: Self = 1.0;
            #[inline(always)]
            fn abs(self) -> Self { self.abs() }
            #[inline(always)]
            fn sqrt(self) -> Self { self.sqrt() }
            #[inline(always)]
            fn exp<S: Simd>(self) -> Self { $exp(self) }
        }
    )*};
}

floats! {
    f32: functions::exp::<S>;
    f64: f64::exp;
}
