//! The innermost loop of a product: a patch of sums that stays in registers.

use std::ops::Range;

use bytemuck::Pod;
use pulp::Simd;

use super::super::cache::{LINE, prefetch, prefetch_for_write};
use super::super::math::Float;
use super::{Grid, Multiply};

/// The rows of a whole patch.
pub(super) const ROWS: usize = 6;

/// A float that has vectors in each instruction set.
pub(in crate::backend::cpu) trait Real: Float {
    type Vector<S: Simd>: Pod;

    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    /// `a * b + c`, rounded once if the machine can.
    fn multiply_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;
    fn sum<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn product<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;

    #[inline(always)]
    fn lanes<S: Simd>() -> usize {
        size_of::<Self::Vector<S>>() / size_of::<Self>()
    }
}

macro_rules! reals {
    ($($type:ty: $vector:ident, $splat:ident, $multiply_add:ident, $sum:ident, $product:ident;)*) => {$(
        impl Real for $type {
            type Vector<S: Simd> = S::$vector;
            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector { simd.$splat(self) }
            #[inline(always)]
            fn multiply_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                simd.$multiply_add(a, b, c)
            }
            #[inline(always)]
            fn sum<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector { simd.$sum(a, b) }
            #[inline(always)]
            fn product<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector { simd.$product(a, b) }
        }
    )*};
}

reals! {
    f32: f32s, splat_f32s, mul_add_e_f32s, add_f32s, mul_f32s;
    f64: f64s, splat_f64s, mul_add_e_f64s, add_f64s, mul_f64s;
}

/// One strip of the left operand, and the panels of the right one, which are `VECTORS` wide.
pub(super) struct Patch<'a, T, S, const VECTORS: usize> {
    simd: S,
    /// Gives the result, its sizes, the factor and the addends.
    part: &'a Multiply<T>,
    strip: Grid<T>,
    /// They have `depth` rows, of which only `terms` are used.
    panels: &'a [T],
    depth: usize,
    terms: Range<usize>,
}

#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the sums in registers")]
impl<'a, T: Real, S: Simd, const VECTORS: usize> Patch<'a, T, S, VECTORS> {
    /// Computes a `part` of up to [`ROWS`] rows.
    ///
    /// # Safety
    /// As for [`Multiply::run`], with `strip` as a left operand of `depth` columns.
    #[inline(always)]
    pub unsafe fn across(
        simd: S,
        part: &'a Multiply<T>,
        strip: Grid<T>,
        panels: &'a [T],
        depth: usize,
        terms: Range<usize>,
    ) {
        let patch = Self { simd, part, strip, panels, depth, terms };
        // SAFETY: passed on from the caller.
        unsafe {
            match part.sizes[0] {
                1 => patch.rows::<1>(),
                2 => patch.rows::<2>(),
                3 => patch.rows::<3>(),
                4 => patch.rows::<4>(),
                5 => patch.rows::<5>(),
                _ => patch.rows::<ROWS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn rows<const R: usize>(&self) {
        let lanes = T::lanes::<S>();
        let columns = self.part.sizes[1];
        // Rows that are not known to be evenly spaced share one offset, which leaves the loop fewer instructions.
        let strip: [_; R] = std::hint::black_box(std::array::from_fn(|row| self.strip.from(row, self.terms.start).0));
        // A function of its own has all the registers to itself.
        self.simd.vectorize(
            #[inline(always)]
            || {
                for (number, first) in (0..columns).step_by(VECTORS * lanes).enumerate() {
                    self.look_ahead::<R>(number, first);
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match (columns - first).div_ceil(lanes) {
                            1 => self.store(first, self.sums::<R, 1>(strip, first)),
                            2 if VECTORS > 2 => self.store(first, self.sums::<R, 2>(strip, first)),
                            _ => self.store(first, self.sums::<R, VECTORS>(strip, first)),
                        }
                    }
                }
            },
        );
    }

    /// Asks for what may lie in another core's cache: the patch's own result, and a row of the next strip.
    #[inline(always)]
    fn look_ahead<const R: usize>(&self, number: usize, first: usize) {
        for row in 0..R {
            prefetch_for_write(self.part.to.from(row, first).0);
        }
        if number < ROWS && self.strip.1[1] == 1 {
            for term in self.terms.clone().step_by(LINE / size_of::<T>()) {
                prefetch(self.strip.from(ROWS + number, term).0);
            }
        }
    }

    /// The patch that starts at the column `first`. `strip` has the first term of each row.
    #[inline(always)]
    unsafe fn sums<const R: usize, const V: usize>(&self, strip: [*mut T; R], first: usize) -> [[T::Vector<S>; V]; R] {
        let simd = self.simd;
        let width = VECTORS * T::lanes::<S>();
        let panel = &self.panels[first * self.depth..][width * self.terms.start..width * self.terms.end];
        let mut sums = [[T::from_i64(0).splat(simd); V]; R];
        for (term, right) in panel.chunks_exact(width).enumerate() {
            // SAFETY: a row of the panel has at least `V` vectors.
            let right = unsafe { right.as_ptr().cast::<[T::Vector<S>; V]>().read_unaligned() };
            for row in 0..R {
                // SAFETY: the strip has `R` rows of `depth`.
                let left = unsafe { strip[row].add(term * self.strip.1[1]).read() }.splat(simd);
                for vector in 0..V {
                    sums[row][vector] = T::multiply_add(simd, left, right[vector], sums[row][vector]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn store<const R: usize, const V: usize>(&self, first: usize, mut sums: [[T::Vector<S>; V]; R]) {
        let simd = self.simd;
        let lanes = T::lanes::<S>();
        let part = self.part;
        let at = |grid: Grid<T>, row: usize, vector: usize| {
            grid.0.wrapping_add(row * grid.1[0] + first + vector * lanes).cast::<T::Vector<S>>()
        };
        if part.sizes[1] - first < V * lanes {
            let spilled = sums;
            // SAFETY: passed on from the caller.
            return unsafe { store_ragged(part, first, bytemuck::cast_slice(spilled.as_flattened()), V * lanes) };
        }
        macro_rules! each {
            (|$row:ident, $vector:ident| $body:expr) => {
                for $row in 0..R {
                    for $vector in 0..V {
                        $body;
                    }
                }
            };
        }
        if part.factor != T::ONE {
            each!(|row, vector| sums[row][vector] = T::product(simd, sums[row][vector], part.factor.splat(simd)));
        }
        // SAFETY: the whole patch lies within the result and the addends.
        unsafe {
            for &addend in part.addends.iter().flatten() {
                each!(|row, vector| {
                    sums[row][vector] = T::sum(simd, sums[row][vector], at(addend, row, vector).read_unaligned())
                });
            }
            let to = part.to;
            each!(|row, vector| at(to, row, vector).write_unaligned(sums[row][vector]));
        }
    }
}

/// Stores a patch, of rows of `width`, that reaches past the last column. It rounds as a whole one does.
///
/// # Safety
/// As for [`Multiply::run`].
#[inline(never)]
unsafe fn store_ragged<T: Real>(part: &Multiply<T>, first: usize, sums: &[T], width: usize) {
    for (row, sums) in sums.chunks_exact(width).enumerate() {
        for (column, &sum) in (first..part.sizes[1]).zip(sums) {
            // SAFETY: the element lies within the result and the addends.
            unsafe {
                let addends = part.addends.iter().flatten().map(|addend| addend.from(row, column).0.read());
                part.to.from(row, column).0.write(addends.fold(sum * part.factor, T::plus));
            }
        }
    }
}
