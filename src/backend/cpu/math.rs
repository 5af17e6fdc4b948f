//! The types of registers, and their arithmetic.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::Pod;
use pulp::Simd;

use super::functions;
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
    let mut totals = [identity; STRANDS];
    let (whole, rest) = row.as_chunks::<STRANDS>();
    for terms in whole {
        absorb(&mut totals, terms);
    }
    // Otherwise the narrow steps that follow would set the width of the vectors in the loop.
    let mut totals = std::hint::black_box(totals);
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
    fn exponential<S: Simd>(self) -> Self;
    fn exponential_less_one<S: Simd>(self) -> Self;
    fn logarithm<S: Simd>(self) -> Self;
    fn logarithm_of_one_more<S: Simd>(self) -> Self;
    fn hyperbolic_tangent<S: Simd>(self) -> Self;
    fn error_function<S: Simd>(self) -> Self;
}

macro_rules! floats {
    ($($method:ident: $single:ident, $double:expr;)*) => {
        floats!(@one f32: $($method = functions::$single::<S>),*);
        floats!(@one f64: $($method = $double),*);
    };
    (@one $type:ty: $($method:ident = $function:expr),*) => {
        impl Float for $type {
            const ONE: Self = 1.0;
            #[inline(always)]
            fn magnitude(self) -> Self { self.abs() }
            #[inline(always)]
            fn root(self) -> Self { self.sqrt() }
            $(
                #[inline(always)]
                fn $method<S: Simd>(self) -> Self { $function(self) }
            )*
        }
    };
}

floats! {
    exponential: exp, f64::exp;
    exponential_less_one: exp_m1, f64::exp_m1;
    logarithm: ln, f64::ln;
    logarithm_of_one_more: ln_1p, f64::ln_1p;
    hyperbolic_tangent: tanh, f64::tanh;
    error_function: erf, libm::erf;
}
