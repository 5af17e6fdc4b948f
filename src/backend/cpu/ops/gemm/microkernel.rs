//! The GEMM's microkernel: the innermost loop, which accumulates a small tile of the result in registers.

use std::ops::Range;

use bytemuck::Pod;
use pulp::Simd;

use super::{CpuGemm, MatrixPtr};
use crate::backend::cpu::cache::{LINE, prefetch, prefetch_for_write};
use crate::backend::cpu::math::Float;
use crate::backend::cpu::simd::{fold_into, for_each_piece, outlined, piece};

/// The rows of a full strip and of a full register tile, which BLIS calls `MR`.
pub(super) const STRIP_ROWS: usize = 6;

/// A float that has vectors in each instruction set.
pub(in crate::backend::cpu) trait SimdFloat: Float {
    type SimdVector<S: Simd>: Pod;

    fn splat<S: Simd>(self, simd: S) -> Self::SimdVector<S>;
    /// `a * b + c`, as one FMA if the instruction set has it.
    fn vector_mul_add<S: Simd>(
        simd: S,
        a: Self::SimdVector<S>,
        b: Self::SimdVector<S>,
        c: Self::SimdVector<S>,
    ) -> Self::SimdVector<S>;
    fn vector_add<S: Simd>(simd: S, a: Self::SimdVector<S>, b: Self::SimdVector<S>) -> Self::SimdVector<S>;
    fn vector_mul<S: Simd>(simd: S, a: Self::SimdVector<S>, b: Self::SimdVector<S>) -> Self::SimdVector<S>;

    #[inline(always)]
    fn vector_len<S: Simd>() -> usize {
        size_of::<Self::SimdVector<S>>() / size_of::<Self>()
    }
}

macro_rules! simd_floats {
    ($($type:ty: $vector:ident, $splat:ident, $mul_add:ident, $add:ident, $mul:ident;)*) => {$(
        impl SimdFloat for $type {
            type SimdVector<S: Simd> = S::$vector;
            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector { simd.$splat(self) }
            #[inline(always)]
            fn vector_mul_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                simd.$mul_add(a, b, c)
            }
            #[inline(always)]
            fn vector_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector { simd.$add(a, b) }
            #[inline(always)]
            fn vector_mul<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector { simd.$mul(a, b) }
        }
    )*};
}

simd_floats! {
    f32: f32s, splat_f32s, mul_add_e_f32s, add_f32s, mul_f32s;
    f64: f64s, splat_f64s, mul_add_e_f64s, add_f64s, mul_f64s;
}

/// Multiplies one strip of the left operand with the packed panels of the right one, which are `VECTORS` vectors wide.
pub(super) struct Microkernel<'a, T, S, const VECTORS: usize> {
    pub simd: S,
    /// It has up to [`STRIP_ROWS`] rows. Its operands and its `k` are not used.
    pub gemm: &'a CpuGemm<T>,
    pub strip: MatrixPtr<T>,
    /// Each panel has `depth` rows, of which only those in `k_range` are used.
    pub panels: &'a [T],
    pub depth: usize,
    pub k_range: Range<usize>,
}

#[allow(clippy::needless_range_loop, reason = "plain counted loops unroll, which keeps the accumulators in registers")]
impl<T: SimdFloat, S: Simd, const VECTORS: usize> Microkernel<'_, T, S, VECTORS> {
    /// # Safety
    /// As for [`CpuGemm::run`], with `strip` as a left operand of `depth` columns.
    #[inline(always)]
    pub unsafe fn run(&self) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.gemm.m {
                1 => self.run_rows::<1>(),
                2 => self.run_rows::<2>(),
                3 => self.run_rows::<3>(),
                4 => self.run_rows::<4>(),
                5 => self.run_rows::<5>(),
                _ => self.run_rows::<STRIP_ROWS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn run_rows<const R: usize>(&self) {
        let vector_len = T::vector_len::<S>();
        let columns = self.gemm.n;
        let mut strip = [std::ptr::null_mut(); R];
        for row in 0..R {
            strip[row] = self.strip.element(row, self.k_range.start);
        }
        // Hiding that the rows are evenly spaced makes LLVM index them all with one offset, which takes fewer instructions.
        let strip = std::hint::black_box(strip);
        // This makes the loop a function of its own, which has all the registers to itself.
        outlined(
            self.simd,
            #[inline(always)]
            || {
                for (panel_index, first_column) in (0..columns).step_by(VECTORS * vector_len).enumerate() {
                    self.prefetch_ahead::<R>(panel_index, first_column);
                    // SAFETY: passed on from the caller.
                    unsafe {
                        match (columns - first_column).div_ceil(vector_len) {
                            1 => self.store(first_column, self.accumulate::<R, 1>(strip, first_column)),
                            2 if VECTORS > 2 => self.store(first_column, self.accumulate::<R, 2>(strip, first_column)),
                            3 if VECTORS > 3 => self.store(first_column, self.accumulate::<R, 3>(strip, first_column)),
                            _ => self.store(first_column, self.accumulate::<R, VECTORS>(strip, first_column)),
                        }
                    }
                }
            },
        );
    }

    /// Prefetches what may be in another core's cache: this tile of the result, and one row of the next strip.
    #[inline(always)]
    fn prefetch_ahead<const R: usize>(&self, panel_index: usize, first_column: usize) {
        for row in 0..R {
            prefetch_for_write(self.gemm.out.element(row, first_column));
        }
        if panel_index < STRIP_ROWS && self.strip.is_row_major() {
            for k in self.k_range.clone().step_by(LINE / size_of::<T>()) {
                prefetch(self.strip.element(STRIP_ROWS + panel_index, k));
            }
        }
    }

    /// Computes the tile of `R` rows and `V` vectors that starts at `first_column`. `strip` points at the start of
    /// `k_range` in each row.
    #[inline(always)]
    unsafe fn accumulate<const R: usize, const V: usize>(
        &self,
        strip: [*mut T; R],
        first_column: usize,
    ) -> [[T::SimdVector<S>; V]; R] {
        let simd = self.simd;
        let width = VECTORS * T::vector_len::<S>();
        let panel = &self.panels[first_column * self.depth..][width * self.k_range.start..width * self.k_range.end];
        let mut sums = [[T::from_i64(0).splat(simd); V]; R];
        for (k, right) in panel.chunks_exact(width).enumerate() {
            // SAFETY: a row of the panel has at least `V` vectors.
            let right = unsafe { right.as_ptr().cast::<[T::SimdVector<S>; V]>().read_unaligned() };
            for row in 0..R {
                // SAFETY: the strip has `R` rows of `depth`.
                let left = unsafe { strip[row].add(k * self.strip.column_stride).read() }.splat(simd);
                for vector in 0..V {
                    sums[row][vector] = T::vector_mul_add(simd, left, right[vector], sums[row][vector]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn store<const R: usize, const V: usize>(&self, first_column: usize, mut sums: [[T::SimdVector<S>; V]; R]) {
        let simd = self.simd;
        let vector_len = T::vector_len::<S>();
        let gemm = self.gemm;
        let address = |matrix: MatrixPtr<T>, row: usize, vector: usize| {
            matrix
                .start
                .wrapping_add(row * matrix.row_stride + first_column + vector * vector_len)
                .cast::<T::SimdVector<S>>()
        };
        if gemm.n - first_column < V * vector_len {
            let spilled = sums;
            // SAFETY: passed on from the caller.
            return unsafe {
                store_edge_tile(gemm, first_column, bytemuck::cast_slice(spilled.as_flattened()), V * vector_len)
            };
        }
        macro_rules! for_each_vector {
            (|$row:ident, $vector:ident| $body:expr) => {
                for $row in 0..R {
                    for $vector in 0..V {
                        $body;
                    }
                }
            };
        }
        if gemm.alpha != T::ONE {
            for_each_vector!(
                |row, vector| sums[row][vector] = T::vector_mul(simd, sums[row][vector], gemm.alpha.splat(simd))
            );
        }
        // SAFETY: the whole tile lies within the result and the addends.
        unsafe {
            for &addend in gemm.addends.iter().flatten() {
                for_each_vector!(|row, vector| {
                    sums[row][vector] =
                        T::vector_add(simd, sums[row][vector], address(addend, row, vector).read_unaligned())
                });
            }
            let out = gemm.out;
            for_each_vector!(|row, vector| address(out, row, vector).write_unaligned(sums[row][vector]));
        }
    }
}

/// Stores a tile, with rows of `width`, that reaches past the last column. It rounds as the store of a full tile does.
///
/// # Safety
/// As for [`CpuGemm::run`].
#[inline(never)]
unsafe fn store_edge_tile<T: SimdFloat>(gemm: &CpuGemm<T>, first_column: usize, sums: &[T], width: usize) {
    for_each_piece!(gemm.n - first_column, |column, N| {
        for row in 0..gemm.m {
            let address = |matrix: MatrixPtr<T>| {
                matrix.start.wrapping_add(row * matrix.row_stride + first_column + column).cast::<[T; N]>()
            };
            let mut results = *piece::<T, N>(sums, row * width + column);
            fold_into(&mut results, &[gemm.alpha; N], T::times);
            // SAFETY: the elements lie within the result and the addends.
            unsafe {
                gemm.addends.iter().flatten().for_each(|&addend| fold_into(&mut results, &*address(addend), T::plus));
                address(gemm.out).write(results);
            }
        }
    });
}
