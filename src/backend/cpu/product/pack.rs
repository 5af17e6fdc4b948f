//! Copies a block of an operand into the order in which a patch reads it.

use super::super::cache::prefetch;
use super::{Grid, Real, stretches};

/// The side of the squares in which a block is copied, so that both sides use whole cache lines while they have them.
const SIDE: usize = 8;

/// Writes the columns of `from` as row-major panels of `depth` rows and `width` columns. The last is filled with zeros.
///
/// # Safety
/// `from` has this many rows and columns, and nothing writes it.
#[inline(always)]
pub(super) unsafe fn panels<T: Real>(from: Grid<T>, [depth, columns]: [usize; 2], width: usize, to: &mut [T]) {
    let whole = columns / width;
    let to = &mut to[..depth * columns.next_multiple_of(width)];
    to[whole * width * depth..].fill(T::from_i64(0));
    let start = to.as_mut_ptr();
    let panel = |number: usize| Grid(start.wrapping_add(number * width * depth), [width, 1]);
    // SAFETY: each copy stays within `from`, and within a panel of `to`.
    unsafe {
        if from.1[1] != 1 {
            for (number, own) in stretches(columns, width).enumerate() {
                transpose(from.from(0, own.start), [depth, own.len()], panel(number));
            }
            return;
        }
        for rows in stretches(depth, SIDE) {
            for number in 0..whole {
                for row in rows.clone() {
                    prefetch(from.from(row + 2 * SIDE, number * width).0);
                    from.from(row, number * width).0.copy_to_nonoverlapping(panel(number).from(row, 0).0, width);
                }
            }
        }
        if whole * width < columns {
            for row in 0..depth {
                from.from(row, whole * width).0.copy_to_nonoverlapping(panel(whole).from(row, 0).0, columns % width);
            }
        }
    }
}

/// Copies a column-major matrix to a row-major one.
///
/// # Safety
/// Both have this many rows and columns.
#[inline(always)]
unsafe fn transpose<T: Real>(from: Grid<T>, [rows, columns]: [usize; 2], to: Grid<T>) {
    // SAFETY: passed on from the caller.
    unsafe {
        let [done_rows, done_columns] = transpose_squares(from, [rows, columns], to);
        for column in 0..columns {
            for row in if column < done_columns { done_rows } else { 0 }..rows {
                to.from(row, column).0.write(from.from(row, column).0.read());
            }
        }
    }
}

/// Does as many rows and columns of [`transpose`] as the machine has shuffles for, and returns their numbers.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_squares<T: Real>(from: Grid<T>, [rows, columns]: [usize; 2], to: Grid<T>) -> [usize; 2] {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx")]
    unsafe fn run(from: Grid<f32>, [rows, columns]: [usize; 2], to: Grid<f32>) {
        for column in (0..columns).step_by(SIDE) {
            for row in (0..rows).step_by(4) {
                // Four turns read a cache line of each column, and ask for those of the next eight.
                let ahead = from.from(row, column + SIDE + row / 2 % SIDE);
                prefetch(ahead.0);
                prefetch(ahead.from(0, 1).0);
                let from = from.from(row, column);
                let to = to.from(row, column);
                // SAFETY: these four rows of eight columns lie within both.
                unsafe {
                    // Loads join the halves, which leaves only the shuffles within a half.
                    let pair = |column| _mm256_loadu2_m128(from.from(0, column + 4).0, from.from(0, column).0);
                    let a = pair(0);
                    let b = pair(1);
                    let c = pair(2);
                    let d = pair(3);
                    let ab_low = _mm256_unpacklo_ps(a, b);
                    let ab_high = _mm256_unpackhi_ps(a, b);
                    let cd_low = _mm256_unpacklo_ps(c, d);
                    let cd_high = _mm256_unpackhi_ps(c, d);
                    _mm256_storeu_ps(to.0, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
                    _mm256_storeu_ps(to.from(1, 0).0, _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
                    _mm256_storeu_ps(to.from(2, 0).0, _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
                    _mm256_storeu_ps(to.from(3, 0).0, _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
                }
            }
        }
    }

    if size_of::<T>() != size_of::<f32>() || from.1[0] != 1 || !is_x86_feature_detected!("avx") {
        return [0; 2];
    }
    let done = [rows - rows % 4, columns - columns % SIDE];
    // SAFETY: the machine has AVX, the elements have this size, and the caller answers for the rest.
    unsafe { run(Grid(from.0.cast(), from.1), done, Grid(to.0.cast(), to.1)) };
    done
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn transpose_squares<T: Real>(_: Grid<T>, _: [usize; 2], _: Grid<T>) -> [usize; 2] {
    [0; 2]
}
