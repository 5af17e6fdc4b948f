use pulp::{Scalar, Scalar128b, Scalar512b};

use super::*;

/// Sizes on both sides of each edge: of a register tile, and of a block along `m`, `k` and `n`.
fn shapes() -> impl Iterator<Item = [usize; 3]> {
    let small = (1..=7).flat_map(|m| [1, 7, 8, 9, 16, 17, 33, 64, 71].map(|n| [m, n, 1 + (m * n) % 13]));
    let left_packed_once = [BLOCK_M + 5, 300, 200];
    small.chain([
        left_packed_once,
        [BLOCK_M + 1, 40, MAX_BLOCK_K],
        [13, 530, MAX_BLOCK_K + 1],
        [2 * BLOCK_M, 3, 2 * MAX_BLOCK_K + 5],
        [2100, 19, 9],
    ])
}

/// Runs a GEMM in each layout, with gaps between the rows, and returns the results with their gaps.
fn results<T: SimdFloat>(
    [m, n, k]: [usize; 3],
    draw: fn(&mut fastrand::Rng) -> f64,
    run: impl Fn(&CpuGemm<T>),
) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(0);
    let layouts = (0..4).flat_map(|layout| {
        let mut matrix = |rows: usize, columns: usize, is_transposed: bool| {
            let lines = if is_transposed { columns } else { rows };
            let leading_dim = if is_transposed { rows + 3 } else { columns + 3 };
            let mut elements: Vec<_> = (0..lines * leading_dim).map(|_| T::from_f64(draw(&mut random))).collect();
            let matrix = MatrixPtr::from_slice(&mut elements, leading_dim);
            (elements, if is_transposed { matrix.t() } else { matrix })
        };
        let all = [(m, n, false), (m, k, layout & 1 > 0), (k, n, layout & 2 > 0), (1, n, false), (m, n, false)];
        let [out, left, right, bias, addend] =
            all.map(|(rows, columns, is_transposed)| matrix(rows, columns, is_transposed));
        let plain = CpuGemm::new([out.1, left.1, right.1], [m, n, k]);
        run(&match layout {
            0 => plain,
            1 => plain.alpha(T::from_f64(-3.0)).accumulate(true),
            2 => CpuGemm { addends: [None, Some(addend.1)], ..plain },
            _ => CpuGemm { addends: [Some(MatrixPtr { row_stride: 0, ..bias.1 }), Some(addend.1)], ..plain },
        });
        out.0
    });
    layouts.collect()
}

fn naive<T: SimdFloat>(gemm: &CpuGemm<T>) {
    let CpuGemm { m, n, k, .. } = *gemm;
    for (row, column) in (0..m * n).map(|i| (i / n, i % n)) {
        // SAFETY: `results` gives matrices of these sizes.
        unsafe {
            let terms = (0..k).map(|term| *gemm.left.element(row, term) * *gemm.right.element(term, column));
            let addends = gemm.addends.iter().flatten().map(|addend| *addend.element(row, column));
            *gemm.out.element(row, column) = addends.fold(terms.fold(T::from_i64(0), T::plus) * gemm.alpha, T::plus);
        }
    }
}

#[test]
fn matmuls_of_small_integers_are_exact_at_every_vector_width() {
    fn check<T: SimdFloat>(sizes: [usize; 3]) {
        let results_of = |run: &dyn Fn(&CpuGemm<T>)| results(sizes, |random| random.i8(-9..=9).into(), run);
        // SAFETY: `results` gives matrices of these sizes.
        let found = unsafe {
            [
                results_of(&|gemm| gemm.run()),
                results_of(&|gemm| gemm.run_tall()),
                results_of(&|gemm| gemm.run_blocked::<_, 2>(Scalar)),
                results_of(&|gemm| gemm.run_blocked::<_, 4>(Scalar128b)),
                results_of(&|gemm| gemm.run_blocked::<_, 4>(Scalar512b)),
            ]
        };
        let expected = results_of(&naive);
        assert_eq!(found.map(|found| found == expected), [true; 5], "{sizes:?}");
    }
    for sizes in shapes() {
        check::<f32>(sizes);
        check::<f64>(sizes);
    }
}

#[test]
fn a_triangle_skips_only_what_it_may() {
    for triangle in [Triangle::LowerResult, Triangle::LowerLeft, Triangle::UpperLeft] {
        for [m, n, k] in [[37, 50, 29], [MAX_BLOCK_K + 20, 17, MAX_BLOCK_K + 9], [250, 270, MAX_BLOCK_K]] {
            let is_zero = |row, term| match triangle {
                Triangle::LowerResult => false,
                Triangle::LowerLeft => term > row,
                Triangle::UpperLeft => term < row,
            };
            let mut left: Vec<_> =
                (0..m * k).map(|i| if is_zero(i / k, i % k) { 0.0 } else { (i % 7) as f32 }).collect();
            let mut right: Vec<_> = (0..k * n).map(|i| (i % 5) as f32).collect();
            let left = MatrixPtr::from_slice(&mut left, k);
            let right = MatrixPtr::from_slice(&mut right, n);
            let [mut found, mut expected] = [(); 2].map(|()| vec![f32::NAN; m * n]);
            naive(&CpuGemm::new([MatrixPtr::from_slice(&mut expected, n), left, right], [m, n, k]));
            // SAFETY: the matrices have these sizes.
            unsafe {
                CpuGemm::new([MatrixPtr::from_slice(&mut found, n), left, right], [m, n, k])
                    .triangle(Some(triangle))
                    .run()
            };
            let is_needed = |i: &usize| {
                !matches!(triangle, Triangle::LowerResult) || i % n < (i / n + 1).next_multiple_of(COLUMN_UNIT)
            };
            assert!((0..m * n).filter(is_needed).all(|i| found[i] == expected[i]), "{m} x {k} x {n}");
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let teams = [1, 2, 3, 8].map(|size| Team::start(size).unwrap());
    for sizes in shapes() {
        // SAFETY: `results` gives matrices of these sizes.
        let on = |team| results::<f32>(sizes, fastrand::Rng::f64, |gemm| unsafe { gemm.run_parallel(team) });
        let [alone, others @ ..] = teams.each_ref().map(on);
        assert!(others.iter().all(|other| *other == alone), "{sizes:?}");
    }
}
