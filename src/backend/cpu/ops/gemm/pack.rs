//! Packs a block of an operand: copies it into the order in which the microkernel reads it.

use super::{MatrixPtr, SimdFloat, blocks};
use crate::backend::cpu::cache::prefetch;
use crate::backend::cpu::simd::{fill, for_each_piece};

/// The side of the squares in which a block is copied, so that the reads and the writes each use a whole cache line before
/// it is evicted.
const SQUARE_SIDE: usize = 8;

/// Writes the columns of `from` as row-major panels of `depth` rows and `width` columns. The last is padded with
/// zeros to a whole number of `unit` columns.
///
/// # Safety
/// `from` has this many rows and columns, and nothing writes it.
#[inline(always)]
pub(super) unsafe fn panels<T: SimdFloat>(
    from: MatrixPtr<T>,
    [depth, columns]: [usize; 2],
    [width, unit]: [usize; 2],
    to: &mut [T],
) {
    let full_panels = columns / width;
    let to = &mut to[..depth * columns.next_multiple_of(width)];
    let rest = columns % width;
    if !rest.is_multiple_of(unit) {
        for row in to[full_panels * width * depth..].chunks_exact_mut(width) {
            fill(&mut row[rest - rest % unit..][..unit], T::zeroed());
        }
    }
    let start = to.as_mut_ptr();
    let panel = |index: usize| MatrixPtr::row_major(start.wrapping_add(index * width * depth), width);
    // SAFETY: each copy stays within `from`, and within a panel of `to`.
    unsafe {
        if !from.is_row_major() {
            for (index, panel_columns) in blocks(columns, width).enumerate() {
                transpose(from.offset(0, panel_columns.start), [depth, panel_columns.len()], panel(index));
            }
            return;
        }
        for rows in blocks(depth, SQUARE_SIDE) {
            for index in 0..full_panels {
                for row in rows.clone() {
                    prefetch(from.element(row + 2 * SQUARE_SIDE, index * width));
                    from.element(row, index * width).copy_to_nonoverlapping(panel(index).element(row, 0), width);
                }
            }
        }
        for row in 0..if rest > 0 { depth } else { 0 } {
            let from = from.element(row, full_panels * width);
            let to = panel(full_panels).element(row, 0);
            for_each_piece!(rest, |column, N| from.add(column).copy_to_nonoverlapping(to.add(column), N));
        }
    }
}

/// Copies a column-major matrix to a row-major one.
///
/// # Safety
/// Both matrices have this many rows and columns.
#[inline(always)]
pub(in crate::backend::cpu::ops) unsafe fn transpose<T: SimdFloat>(
    from: MatrixPtr<T>,
    [rows, columns]: [usize; 2],
    to: MatrixPtr<T>,
) {
    // SAFETY: passed on from the caller.
    unsafe {
        let [done_rows, done_columns] = transpose_simd(from, [rows, columns], to);
        for column in 0..columns {
            for row in if column < done_columns { done_rows } else { 0 }..rows {
                to.element(row, column).write(from.element(row, column).read());
            }
        }
    }
}

/// Does as much of [`transpose`] as it can with SIMD shuffles, and returns how many rows and columns that is.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_simd<T: SimdFloat>(
    from: MatrixPtr<T>,
    [rows, columns]: [usize; 2],
    to: MatrixPtr<T>,
) -> [usize; 2] {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx")]
    unsafe fn run(from: MatrixPtr<f32>, [rows, columns]: [usize; 2], to: MatrixPtr<f32>) {
        for column in (0..columns).step_by(SQUARE_SIDE) {
            for row in (0..rows).step_by(4) {
                // Four iterations read one cache line of each column, and prefetch those lines of the next eight columns.
                let ahead = from.offset(row, column + SQUARE_SIDE + row / 2 % SQUARE_SIDE);
                prefetch(ahead.start);
                prefetch(ahead.element(0, 1));
                let from = from.offset(row, column);
                let to = to.offset(row, column);
                // SAFETY: these four rows of eight columns lie within both matrices.
                unsafe {
                    // Each load fills both 128-bit halves of a vector, so no shuffle has to cross between the halves.
                    let pair = |column| _mm256_loadu2_m128(from.element(0, column + 4), from.element(0, column));
                    let a = pair(0);
                    let b = pair(1);
                    let c = pair(2);
                    let d = pair(3);
                    let ab_low = _mm256_unpacklo_ps(a, b);
                    let ab_high = _mm256_unpackhi_ps(a, b);
                    let cd_low = _mm256_unpacklo_ps(c, d);
                    let cd_high = _mm256_unpackhi_ps(c, d);
                    _mm256_storeu_ps(to.start, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                    _mm256_storeu_ps(to.element(1, 0), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                    _mm256_storeu_ps(to.element(2, 0), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                    _mm256_storeu_ps(to.element(3, 0), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
                }
            }
        }
    }

    if size_of::<T>() != size_of::<f32>() || from.row_stride != 1 || !is_x86_feature_detected!("avx") {
        return [0; 2];
    }
    let done = [rows - rows % 4, columns - columns % SQUARE_SIDE];
    let as_f32 = |MatrixPtr { start, row_stride, column_stride }: MatrixPtr<T>| MatrixPtr {
        start: start.cast(),
        row_stride,
        column_stride,
    };
    // SAFETY: the machine has AVX, the elements have this size, and the caller answers for the rest.
    unsafe { run(as_f32(from), done, as_f32(to)) };
    done
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn transpose_simd<T: SimdFloat>(_: MatrixPtr<T>, _: [usize; 2], _: MatrixPtr<T>) -> [usize; 2] {
    [0; 2]
}
