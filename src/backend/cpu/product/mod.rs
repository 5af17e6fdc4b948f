//! Matrix products.
//!
//! The right operand is copied, a block at a time, into panels that stay in the second cache. A strip of a few rows
//! of the left one stays in the first, and meets each panel in a patch of sums that stays in registers.
//!
//! Each sum adds its terms in order, in parts whose length depends only on `k`. So no way of sharing out the rows
//! and columns changes a bit.

mod pack;
mod patch;
#[cfg(test)]
mod tests;

use std::ops::Range;

use pulp::Simd;

pub(super) use self::patch::Real;
use self::patch::{Patch, ROWS};
use super::scratch::Scratch;
use super::team::Team;
use crate::compile::{Matrix, Product, Results};

/// The most terms of a part of a sum.
const DEPTH: usize = 384;
/// The bytes of a block of panels: half of a small second cache.
const BLOCK_BYTES: usize = 256 << 10;
/// A column-major left operand that spans no more than this is read in place, since it stays in the first cache.
const NEAR_BYTES: usize = 16 << 10;
/// The rows of a larger one that are copied at once, which fill whole cache lines.
const BAND: usize = 8 * ROWS;
/// The fewest terms that are worth another thread.
const SHARED_TERMS: usize = 1 << 17;
/// With this many rows, a task spends little of its time on copying panels.
const AMPLE_ROWS: usize = 512;
/// Tasks get columns in multiples of this, which fill a cache line.
pub(super) const COLUMN_UNIT: usize = 16;

/// A matrix in memory: its first element, and the distances between rows and between columns.
#[derive(Clone, Copy)]
pub(super) struct Grid<T>(pub *mut T, pub [usize; 2]);

// SAFETY: it is only an address. Whoever reads or writes through it answers for races.
unsafe impl<T> Sync for Grid<T> {}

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

    /// What lies below and to the right of an element.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self(self.0.wrapping_add(row * self.1[0] + column * self.1[1]), self.1)
    }
}

/// A part of a product that may be skipped, as causal attention has on its diagonal.
#[derive(Clone, Copy)]
pub(super) enum Triangle {
    /// A row of the result is needed only up to its diagonal, and on to the next multiple of [`COLUMN_UNIT`].
    LowerResult,
    /// The left operand is zero above its diagonal.
    LowerLeft,
    /// The left operand is zero below its diagonal.
    UpperLeft,
}

/// `to = factor * left * right + addends`, where `to` and the addends are row-major, and the others either way.
#[derive(Clone, Copy)]
pub(super) struct Multiply<T> {
    to: Grid<T>,
    left: Grid<T>,
    right: Grid<T>,
    /// `m`, `n` and `k`: the matrices are `m` by `n`, `m` by `k` and `k` by `n`.
    sizes: [usize; 3],
    factor: T,
    addends: [Option<Grid<T>>; 2],
    triangle: Option<Triangle>,
}

impl<T: Real> Multiply<T> {
    pub fn new([to, left, right]: [Grid<T>; 3], sizes: [usize; 3]) -> Self {
        Self { to, left, right, sizes, factor: T::ONE, addends: [None; 2], triangle: None }
    }

    pub fn times(self, factor: T) -> Self {
        Self { factor, ..self }
    }

    /// Adds the product to what `to` holds, if it `adds`.
    pub fn adding(self, adds: bool) -> Self {
        Self { addends: [adds.then_some(self.to), None], ..self }
    }

    pub fn within(self, triangle: Option<Triangle>) -> Self {
        Self { triangle, ..self }
    }

    /// The columns and the terms that some rows need.
    #[inline(always)]
    fn needs(&self, rows: &Range<usize>) -> [Range<usize>; 2] {
        let [_, n, k] = self.sizes;
        match self.triangle {
            None => [0..n, 0..k],
            Some(Triangle::LowerResult) => [0..rows.end.next_multiple_of(COLUMN_UNIT), 0..k],
            Some(Triangle::LowerLeft) => [0..n, 0..rows.end],
            Some(Triangle::UpperLeft) => [0..n, rows.start..k],
        }
    }

    #[inline(always)]
    fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let moved = |grid: Grid<T>| grid.from(rows.start, columns.start);
        Self {
            to: moved(self.to),
            left: self.left.from(rows.start, 0),
            right: self.right.from(0, columns.start),
            sizes: [rows.len(), columns.len(), self.sizes[2]],
            factor: self.factor,
            addends: [self.addends[0].map(moved), self.addends[1].map(moved)],
            triangle: None,
        }
    }

    /// # Safety
    /// The matrices have their sizes. No other access touches `to`, or writes the others.
    pub unsafe fn run(&self) {
        pulp::Arch::new().dispatch(Run(self));
    }

    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn run_on(&self, team: &Team) {
        let [m, n, k] = self.sizes;
        let threads = (m * n.max(COLUMN_UNIT) * k / SHARED_TERMS).clamp(1, team.size());
        let strips = m.div_ceil(ROWS);
        let units = n.div_ceil(COLUMN_UNIT);
        // A task copies its columns of the right operand, and reads or copies its rows of the left one. These weights
        // are what that costs for one element, in terms.
        let of_column = if self.right.1[1] == 1 { 8 } else { 16 };
        let of_row = if self.left.1[1] == 1 { 4 } else { 8 };
        let cost = |&[down, across]: &[usize; 2]| {
            let rows = strips.div_ceil(down) * ROWS;
            let columns = units.div_ceil(across) * COLUMN_UNIT;
            let terms = rows * columns + of_column * columns + of_row * rows;
            // The kernels around a product share out rows, so a split of the columns moves data between caches.
            terms + if across > 1 { terms / 16 } else { 0 }
        };
        let splits = (1..=threads).rev().map(|down| [down.min(strips), (threads / down).min(units)]);
        let [down, across] = splits.min_by_key(cost).expect("there is a thread");
        // Further tasks let a thread that was held up leave its work to the others.
        let down = down * (m / down / AMPLE_ROWS).max(1);
        team.for_each(down * across, |task| {
            let cut = |part: usize, parts: usize, unit: usize, len: usize| {
                let edge = |part: usize| len.min(len.div_ceil(unit) * part / parts * unit);
                edge(part)..edge(part + 1)
            };
            let rows = cut(task / across, down, ROWS, m);
            let columns = cut(task % across, across, COLUMN_UNIT, n);
            // SAFETY: passed on from the caller, and no other task has this part of `to`.
            unsafe { self.part(rows, columns).run() }
        });
    }

    /// Runs it in patches that are `VECTORS` wide.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn in_blocks<S: Simd, const VECTORS: usize>(&self, simd: S) {
        let [m, n, k] = self.sizes;
        let width = VECTORS * T::lanes::<S>();
        let depth = even_part(k, DEPTH, 8);
        let copies_left = self.left.1[1] != 1 && n > width && self.left.1[1] * depth * size_of::<T>() > NEAR_BYTES;
        // A copy that fits beside the panels serves every block of columns.
        let keeps_left = copies_left && k <= depth && m * depth * size_of::<T>() <= BLOCK_BYTES / 2;
        let block_bytes = if keeps_left { BLOCK_BYTES / 2 } else { BLOCK_BYTES };
        let breadth = even_part(n, block_bytes / size_of::<T>() / depth, width);
        let mut scratch =
            Scratch::<T>::new(depth * (breadth + if keeps_left { m.next_multiple_of(BAND) } else { BAND }));
        let (panels, strips) = scratch.split_at_mut(depth * breadth);
        for columns in stretches(n, breadth) {
            for terms in stretches(k, depth) {
                let mut block = self.part(0..m, columns.clone());
                let depth = terms.len();
                if terms.start > 0 {
                    block = block.adding(true);
                }
                // SAFETY: these terms and columns lie within the operand.
                unsafe { pack::panels(block.right.from(terms.start, 0), [depth, columns.len()], width, panels) };
                for band in stretches(m, BAND) {
                    let left = block.left.from(band.start, terms.start);
                    let strips = &mut strips[if keeps_left { band.start * depth } else { 0 }..];
                    if copies_left && !(keeps_left && columns.start > 0) {
                        // SAFETY: these rows and terms lie within the operand.
                        unsafe { pack::panels(left.t(), [depth, band.len()], ROWS, strips) };
                    }
                    for rows in stretches(band.len(), ROWS) {
                        let strip = match copies_left {
                            true => Grid::of(&mut strips[rows.start * depth..], ROWS).t(),
                            false => left.from(rows.start, 0),
                        };
                        let rows = band.start + rows.start..band.start + rows.end;
                        let [wanted, live] = self.needs(&rows);
                        let part = block.part(rows, overlap(wanted, &columns));
                        // SAFETY: the strip has the part's rows, and the caller answers for its result and addends.
                        unsafe {
                            Patch::<T, S, VECTORS>::across(simd, &part, strip, panels, depth, overlap(live, &terms))
                        };
                    }
                }
            }
        }
    }
}

/// Only [`Multiply::run`] makes one, and passes its contract on.
struct Run<'a, T>(&'a Multiply<T>);

impl<T: Real> pulp::WithSimd for Run<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        // SAFETY: see the type.
        unsafe {
            // The sums take three quarters of the registers.
            if const { S::REGISTER_COUNT >= 32 } {
                self.0.in_blocks::<S, 4>(simd)
            } else {
                self.0.in_blocks::<S, 2>(simd)
            }
        }
    }
}

/// The length, a multiple of `unit`, that cuts `len` into the fewest parts of about `longest` or less.
fn even_part(len: usize, longest: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(longest)).next_multiple_of(unit)
}

/// The part of `range` that lies in `block`, counted from the start of that.
#[inline(always)]
fn overlap(range: Range<usize>, block: &Range<usize>) -> Range<usize> {
    let within = |at: usize| at.clamp(block.start, block.end) - block.start;
    within(range.start)..within(range.end)
}

#[inline(always)]
fn stretches(len: usize, each: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(each)).map(move |number| number * each..len.min((number + 1) * each))
}

/// # Safety
/// As in [`whole`](super::whole).
pub(super) unsafe fn matmul<T: Real>(team: &Team, product: &Product, [a, b, c, _, bias, addend]: [usize; 6]) {
    let Product { batch, m, n, k, left, right, results, .. } = *product;
    assert_eq!(results, Results::Sum, "the compiler widens 16-bit products");
    let addends = [product.bias.then(|| Grid::at(bias, 0, 0)), product.addend.then(|| Grid::at(addend, 0, n))];
    let one = |i: usize| {
        let operand = |address, matrix: Matrix| {
            let grid = Grid::at(address, i * matrix.batch_stride, matrix.pitch);
            if matrix.column_major { grid.t() } else { grid }
        };
        let grids = [Grid::<T>::at(c, i * m * n, n), operand(a, left), operand(b, right)];
        Multiply { addends, ..Multiply::new(grids, [m, n, k]) }
    };
    // SAFETY: the caller's memory holds `batch` matrices with these strides, and each `i` has its own result. A product
    // with addends is a single one.
    unsafe {
        if batch < team.size() {
            return (0..batch).for_each(|i| one(i).run_on(team));
        }
        let each = SHARED_TERMS.div_ceil(m * n.max(COLUMN_UNIT) * k);
        team.for_each(batch.div_ceil(each), |task| {
            (task * each..batch.min((task + 1) * each)).for_each(|i| one(i).run())
        });
    }
}
