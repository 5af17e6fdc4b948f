//! Conversions from the ways in which callers write shapes, axes and ranges.

use std::ops::{Bound, RangeBounds, RangeFull};

use self::sealed::SealedDims;

mod sealed {
    /// Stops other crates from implementing the traits of this module, so that they are free to change.
    pub trait SealedDims {}

    impl SealedDims for () {}
    impl SealedDims for std::ops::RangeFull {}
    impl<T> SealedDims for Vec<T> {}
    impl<T> SealedDims for [T] {}
    impl<T, const N: usize> SealedDims for [T; N] {}
    impl<T: SealedDims + ?Sized> SealedDims for &T {}
}

/// A shape: an array, slice, vector or tuple of `usize`, or one `usize`. `[]` is the shape of a single number.
pub trait IntoShape: SealedDims {
    #[doc(hidden)]
    fn into_shape(self) -> Vec<usize>;
}

impl IntoShape for usize {
    fn into_shape(self) -> Vec<usize> {
        vec![self]
    }
}

impl IntoShape for () {
    fn into_shape(self) -> Vec<usize> {
        Vec::new()
    }
}

impl<const N: usize> IntoShape for [usize; N] {
    fn into_shape(self) -> Vec<usize> {
        self.to_vec()
    }
}

impl IntoShape for Vec<usize> {
    fn into_shape(self) -> Vec<usize> {
        self
    }
}

impl<const N: usize> IntoShape for &[usize; N] {
    fn into_shape(self) -> Vec<usize> {
        self.to_vec()
    }
}

impl IntoShape for &[usize] {
    fn into_shape(self) -> Vec<usize> {
        self.to_vec()
    }
}

impl IntoShape for &Vec<usize> {
    fn into_shape(self) -> Vec<usize> {
        self.clone()
    }
}

/// An axis, index or size that may be negative: a `usize`, `isize`, `i32` or `i64`.
pub trait Dim: SealedDims + Copy {
    #[doc(hidden)]
    fn to_i64(self) -> i64;
}

/// Several [`Dim`]s: an array, slice, vector or tuple of them, or one alone.
pub trait Dims: SealedDims {
    #[doc(hidden)]
    fn to_vec_i64(self) -> Vec<i64>;

    #[doc(hidden)]
    const IS_LIST: bool = true;
}

macro_rules! dims {
    ($($rust:ty),*) => {$(
        impl Dim for $rust {
            fn to_i64(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }

        impl SealedDims for $rust {}

        impl Dims for $rust {
            const IS_LIST: bool = false;

            fn to_vec_i64(self) -> Vec<i64> {
                vec![self.to_i64()]
            }
        }
    )*};
}

dims!(usize, isize, i32, i64);

impl<D: Dim> Dims for &[D] {
    fn to_vec_i64(self) -> Vec<i64> {
        self.iter().map(|dim| dim.to_i64()).collect()
    }
}

impl<D: Dim> Dims for &Vec<D> {
    fn to_vec_i64(self) -> Vec<i64> {
        self.as_slice().to_vec_i64()
    }
}

impl<D: Dim> Dims for Vec<D> {
    fn to_vec_i64(self) -> Vec<i64> {
        self.as_slice().to_vec_i64()
    }
}

impl<D: Dim, const N: usize> Dims for &[D; N] {
    fn to_vec_i64(self) -> Vec<i64> {
        self.as_slice().to_vec_i64()
    }
}

impl Dims for () {
    fn to_vec_i64(self) -> Vec<i64> {
        Vec::new()
    }
}

// The empty array implements `Dims` for `usize` only, so that `reshape([])` needs no type annotation.
impl Dims for [usize; 0] {
    fn to_vec_i64(self) -> Vec<i64> {
        Vec::new()
    }
}

macro_rules! arrays {
    ($($len:literal)*) => {$(
        impl<D: Dim> Dims for [D; $len] {
            fn to_vec_i64(self) -> Vec<i64> {
                self.as_slice().to_vec_i64()
            }
        }
    )*};
}

arrays!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);

macro_rules! tuples {
    (@usize $name:ident) => { usize };
    ($(($($name:ident $field:tt),*))*) => {$(
        impl<$($name),*> SealedDims for ($($name,)*) {}

        impl<$($name: Dim),*> Dims for ($($name,)*) {
            fn to_vec_i64(self) -> Vec<i64> {
                vec![$(self.$field.to_i64()),*]
            }
        }

        impl IntoShape for ($(tuples!(@usize $name),)*) {
            fn into_shape(self) -> Vec<usize> {
                vec![$(self.$field),*]
            }
        }
    )*};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

/// A range along an axis: any Rust range of [`Dim`]s, or a pair `(start, end)`.
///
/// The pair is for bounds such as `(1, -1)`, which Clippy takes for an empty range.
pub trait Bounds: SealedDims {
    #[doc(hidden)]
    fn to_bounds(self) -> (Bound<i64>, Bound<i64>);
}

macro_rules! ranges {
    ($($range:ident)*) => {$(
        impl<D> SealedDims for std::ops::$range<D> {}

        impl<D: Dim> Bounds for std::ops::$range<D> {
            fn to_bounds(self) -> (Bound<i64>, Bound<i64>) {
                (self.start_bound().map(|dim| dim.to_i64()), self.end_bound().map(|dim| dim.to_i64()))
            }
        }
    )*};
}

ranges!(Range RangeFrom RangeTo RangeInclusive RangeToInclusive);

impl Bounds for RangeFull {
    fn to_bounds(self) -> (Bound<i64>, Bound<i64>) {
        (Bound::Unbounded, Bound::Unbounded)
    }
}

impl<A: Dim, B: Dim> Bounds for (A, B) {
    fn to_bounds(self) -> (Bound<i64>, Bound<i64>) {
        (self.0.to_i64()..self.1.to_i64()).to_bounds()
    }
}
