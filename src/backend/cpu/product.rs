//! Matrix products, through the `gemm` crate.

use gemm::Parallelism;
use rayon::prelude::*;

use super::math::Float;
use crate::compile::{Matrix, Product, Results};

/// A matrix in memory: its first element, and the distances between rows and between columns.
#[derive(Clone, Copy)]
pub(super) struct Grid<T>(pub *mut T, pub [usize; 2]);

impl<T> Grid<T> {
    /// A row-major matrix that starts `offset` elements after `address`.
    pub fn at(address: usize, offset: usize, pitch: usize) -> Self {
        Self((address as *mut T).wrapping_add(offset), [pitch, 1])
    }

    pub fn of(elements: &mut [T], pitch: usize) -> Self {
        Self(elements.as_mut_ptr(), [pitch, 1])
    }

    pub fn t(self) -> Self {
        Self(self.0, [self.1[1], self.1[0]])
    }
}

/// Sets `to` to `factor * left * right`, or `adds` that to it.
///
/// # Safety
/// The matrices are `m` by `n`, `m` by `k` and `k` by `n`. No other access touches `to`, or writes the others.
pub(super) unsafe fn multiply<T: Float>(
    [to, left, right]: [Grid<T>; 3],
    [m, n, k]: [usize; 3],
    factor: T,
    adds: bool,
    threads: Parallelism,
) {
    // `gemm` takes the distance between columns first.
    let [[c_down, c_across], [a_down, a_across], [b_down, b_across]] =
        [to.1, left.1, right.1].map(|strides| strides.map(|stride| stride as isize));
    // SAFETY: passed on from the caller.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            to.0,
            c_across,
            c_down,
            adds,
            left.0,
            a_across,
            a_down,
            right.0,
            b_across,
            b_down,
            T::ONE,
            factor,
            false,
            false,
            false,
            threads,
        );
    }
}

/// How each of `tasks` products that run side by side uses the pool.
pub(super) fn threads_for(tasks: usize) -> Parallelism {
    if tasks >= rayon::current_num_threads() { Parallelism::None } else { Parallelism::Rayon(0) }
}

/// # Safety
/// As in [`whole`](super::whole).
pub(super) unsafe fn matmul<T: Float>(product: &Product, [a, b, c, _, bias, addend]: [usize; 6]) {
    let Product { batch, m, n, k, left, right, results, .. } = *product;
    assert_eq!(results, Results::Sum, "the compiler widens 16-bit products");
    let terms = [(bias, n), (addend, m * n)].into_iter().filter(|&(address, _)| address != 0);
    for (number, (address, len)) in terms.enumerate() {
        // SAFETY: a product with these terms is a single one, and they have these lengths.
        let (sums, terms) = unsafe {
            (std::slice::from_raw_parts_mut(c as *mut T, m * n), std::slice::from_raw_parts(address as *const T, len))
        };
        for sums in sums.chunks_exact_mut(len) {
            match number {
                0 => sums.copy_from_slice(terms),
                _ => sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = *sum + term),
            }
        }
    }
    (0..batch).into_par_iter().for_each(|i| {
        let operand = |address, matrix: Matrix| {
            let grid = Grid::at(address, i * matrix.batch_stride, matrix.pitch);
            if matrix.column_major { grid.t() } else { grid }
        };
        let grids = [Grid::at(c, i * m * n, n), operand(a, left), operand(b, right)];
        // SAFETY: the caller's memory holds `batch` matrices with these strides, and each `i` has its own result.
        unsafe { multiply(grids, [m, n, k], T::ONE, product.bias || product.addend, threads_for(batch)) };
    });
}
