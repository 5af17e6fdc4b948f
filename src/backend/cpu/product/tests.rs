use pulp::{Scalar, Scalar128b, Scalar512b};

use super::*;

/// Sizes on both sides of each edge: of a patch, a band, a part of a sum and a block.
fn shapes() -> impl Iterator<Item = [usize; 3]> {
    let small = (1..=7).flat_map(|m| [1, 7, 8, 9, 16, 17, 33, 64, 71].map(|n| [m, n, 1 + (m * n) % 13]));
    let kept_left = [BAND + 5, 300, 200];
    small.chain([kept_left, [BAND + 1, 40, DEPTH], [13, 530, DEPTH + 1], [2 * BAND, 3, 2 * DEPTH + 5], [2100, 19, 9]])
}

/// Runs a product in each layout, with gaps between the rows, and returns the results with their gaps.
fn results<T: Real>([m, n, k]: [usize; 3], draw: fn(&mut fastrand::Rng) -> f64, run: impl Fn(&Multiply<T>)) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(0);
    let layouts = (0..4).flat_map(|layout| {
        let mut matrix = |rows: usize, columns: usize, is_turned: bool| {
            let (lines, pitch) = if is_turned { (columns, rows + 3) } else { (rows, columns + 3) };
            let mut elements: Vec<_> = (0..lines * pitch).map(|_| T::from_f64(draw(&mut random))).collect();
            let grid = Grid::of(&mut elements, pitch);
            (elements, if is_turned { grid.t() } else { grid })
        };
        let all = [(m, n, false), (m, k, layout & 1 > 0), (k, n, layout & 2 > 0), (1, n, false), (m, n, false)];
        let [to, left, right, bias, addend] = all.map(|(rows, columns, is_turned)| matrix(rows, columns, is_turned));
        let plain = Multiply::new([to.1, left.1, right.1], [m, n, k]);
        run(&match layout {
            0 => plain,
            1 => plain.times(T::from_f64(-3.0)).adding(true),
            2 => Multiply { addends: [None, Some(addend.1)], ..plain },
            _ => Multiply { addends: [Some(Grid(bias.1.0, [0, 1])), Some(addend.1)], ..plain },
        });
        to.0
    });
    layouts.collect()
}

fn naive<T: Real>(product: &Multiply<T>) {
    let [m, n, k] = product.sizes;
    for (row, column) in (0..m * n).map(|i| (i / n, i % n)) {
        // SAFETY: `results` gives matrices of these sizes.
        unsafe {
            let terms = (0..k).map(|term| *product.left.from(row, term).0 * *product.right.from(term, column).0);
            let addends = product.addends.iter().flatten().map(|addend| *addend.from(row, column).0);
            *product.to.from(row, column).0 =
                addends.fold(terms.fold(T::from_i64(0), T::plus) * product.factor, T::plus);
        }
    }
}

#[test]
fn products_of_small_integers_are_exact_at_every_vector_width() {
    fn check<T: Real>(sizes: [usize; 3]) {
        let of = |run: &dyn Fn(&Multiply<T>)| results(sizes, |random| random.i8(-9..=9).into(), run);
        // SAFETY: `results` gives matrices of these sizes.
        let found = unsafe {
            [
                of(&|product| product.run()),
                of(&|product| product.in_blocks::<_, 2>(Scalar)),
                of(&|product| product.in_blocks::<_, 4>(Scalar128b)),
                of(&|product| product.in_blocks::<_, 4>(Scalar512b)),
            ]
        };
        let expected = of(&naive);
        assert_eq!(found.map(|found| found == expected), [true; 4], "{sizes:?}");
    }
    for sizes in shapes() {
        check::<f32>(sizes);
        check::<f64>(sizes);
    }
}

#[test]
fn a_triangle_skips_only_what_it_may() {
    for triangle in [Triangle::LowerResult, Triangle::LowerLeft, Triangle::UpperLeft] {
        for [m, n, k] in [[37, 50, 29], [DEPTH + 20, 17, DEPTH + 9], [250, 270, DEPTH]] {
            let is_zero = |row, term| match triangle {
                Triangle::LowerResult => false,
                Triangle::LowerLeft => term > row,
                Triangle::UpperLeft => term < row,
            };
            let mut left: Vec<_> =
                (0..m * k).map(|i| if is_zero(i / k, i % k) { 0.0 } else { (i % 7) as f32 }).collect();
            let mut right: Vec<_> = (0..k * n).map(|i| (i % 5) as f32).collect();
            let left = Grid::of(&mut left, k);
            let right = Grid::of(&mut right, n);
            let [mut found, mut expected] = [(); 2].map(|()| vec![f32::NAN; m * n]);
            naive(&Multiply::new([Grid::of(&mut expected, n), left, right], [m, n, k]));
            // SAFETY: the matrices have these sizes.
            unsafe { Multiply::new([Grid::of(&mut found, n), left, right], [m, n, k]).within(Some(triangle)).run() };
            let is_needed = |i: &usize| {
                !matches!(triangle, Triangle::LowerResult) || i % n < (i / n + 1).next_multiple_of(COLUMN_UNIT)
            };
            assert!((0..m * n).filter(is_needed).all(|i| found[i] == expected[i]), "{m} x {k} x {n}");
        }
    }
}

#[test]
fn the_size_of_the_team_changes_no_bit() {
    let teams = [1, 2, 3, 8].map(|size| Team::start(size).unwrap());
    for sizes in shapes() {
        // SAFETY: `results` gives matrices of these sizes.
        let on = |team| results::<f32>(sizes, fastrand::Rng::f64, |product| unsafe { product.run_on(team) });
        let [alone, others @ ..] = teams.each_ref().map(on);
        assert!(others.iter().all(|other| *other == alone), "{sizes:?}");
    }
}
