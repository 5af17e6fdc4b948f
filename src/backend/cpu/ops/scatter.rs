//! Scatters. A task owns a part of the result, and takes the values for it in their order, so threads change no bit.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::cache::{LINE, prefetch};
use crate::backend::cpu::math::Numeric;
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::simd::{fold_into, for_each_piece, piece, piece_mut, vectorized};
use crate::backend::cpu::team::{Team, share};
use crate::base::shape::Lanes;
use crate::compile::{ScatterArgs, ScatterKernel, SortedScatterArgs, SortedScatterKernel};
use crate::graph::Fold;

/// The fewest elements, of the values and the result, that are worth a task.
const MIN_TASK_ELEMENTS: usize = 1 << 13;
/// A part of up to this size is folded in the thread's own memory, and then copied.
const MAX_PRIVATE_BYTES: usize = 32 << 10;
/// A task picks its own indices out of this many at a time.
const BLOCK_INDICES: usize = 256;
/// So few are taken one by one, which costs less than setting up a block.
const FEW_INDICES: usize = 32;
/// The start of a row is prefetched this many rows ahead. The hardware finds the rest.
const ROWS_AHEAD: usize = 4;
const PREFETCHED_BYTES: usize = 4 * LINE;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(team: &Team, kernel: &ScatterKernel, args: ScatterArgs<usize>) {
    let ScatterKernel { fold, dtype, lanes, size, shared_indices, compensated, .. } = *kernel;
    let Lanes { outer, len, inner } = lanes;
    // In a GPU's plan, the last launch does it all.
    if !kernel.is_last() {
        return;
    }
    // SAFETY: the values have the elements of `lanes`.
    let values = unsafe { from_raw_parts(args.values as *const T, lanes.elements()) };
    // SAFETY: there is an index for each of them, or for each step of a lane.
    let indices =
        unsafe { from_raw_parts(args.indices as *const i64, if shared_indices { len } else { values.len() }) };
    let identity = T::from_value(fold.identity(dtype));
    let tasks = team.task_count(lanes.points() * (len + size), MIN_TASK_ELEMENTS);
    // Each part of a matrix reads all of its indices, so there are no more parts than threads.
    let parts = (tasks.min(team.size()) / outer).clamp(1, size);
    team.for_each_share(outer * parts, tasks, |number| {
        let matrix = number / parts;
        let rows = share(size, parts, number % parts);
        // SAFETY: the result has `size` rows for each matrix and overlaps no operand, and only this task has these rows. A
        // compensated scatter has scratch memory of the same size.
        let own = |address: usize| unsafe {
            from_raw_parts_mut((address as *mut T).add((matrix * size + rows.start) * inner), rows.len() * inner)
        };
        // A few rows are written all the time, so a cache line that two parts share would go back and forth between cores.
        let len_of_part = rows.len() * inner;
        let mut private = (parts > 1 && len_of_part * size_of::<T>() <= MAX_PRIVATE_BYTES)
            .then(|| Scratch::<T>::new(2 * len_of_part));
        let (results, excesses) = match &mut private {
            Some(private) => private.split_at_mut(len_of_part),
            None => (own(args.result), if compensated { own(args.scratch) } else { &mut [] }),
        };
        results.fill(identity);
        excesses.fill(T::from_i64(0));
        let values = &values[matrix * len * inner..][..len * inner];
        let indices = if shared_indices { indices } else { &indices[matrix * values.len()..][..values.len()] };
        let part = Part { rows: rows.clone(), width: inner, values, indices };
        match fold {
            _ if compensated => part.fold(Compensated { results, excesses }),
            Fold::Sum => part.fold(Plain { results, op: T::plus }),
            Fold::Prod => part.fold(Plain { results, op: T::times }),
            Fold::Max => part.fold(Plain { results, op: T::maximum }),
        }
        if let Some(private) = private {
            own(args.result).copy_from_slice(&private[..len_of_part]);
        }
    });
}

/// Some rows of one matrix of the result, and all of that matrix's values.
struct Part<'a, T> {
    rows: Range<usize>,
    width: usize,
    values: &'a [T],
    /// There is one for each value, or for each row of them.
    indices: &'a [i64],
}

impl<T: Numeric> Part<'_, T> {
    fn fold(&self, mut totals: impl Totals<T>) {
        if self.width == 1 && self.indices.len() <= FEW_INDICES {
            for (&index, &value) in self.indices.iter().zip(self.values) {
                if self.rows.contains(&(index as usize)) {
                    totals.row(index as usize - self.rows.start, 1).take(0, [value]);
                }
            }
            return;
        }
        let mut numbers = [0; BLOCK_INDICES];
        for first in (0..self.indices.len()).step_by(BLOCK_INDICES) {
            let numbers = self.own_indices(first, &mut numbers);
            if self.indices.len() == self.values.len() {
                self.take_elements(numbers, &mut totals);
            } else {
                let totals = &mut totals;
                vectorized!(self.take_rows(numbers, totals));
            }
        }
    }

    /// The numbers of the indices in a block that name a row of this part. They are picked without a branch, which could not
    /// be predicted.
    #[inline(never)]
    fn own_indices<'n>(&self, first: usize, numbers: &'n mut [usize; BLOCK_INDICES]) -> &'n [usize] {
        let mut count = 0;
        for (offset, &index) in self.indices[first..].iter().take(BLOCK_INDICES).enumerate() {
            numbers[count % BLOCK_INDICES] = first + offset;
            count += usize::from((index as usize).wrapping_sub(self.rows.start) < self.rows.end - self.rows.start);
        }
        &numbers[..count]
    }

    #[inline(never)]
    fn take_elements(&self, numbers: &[usize], totals: &mut impl Totals<T>) {
        let Self { width, values, indices, .. } = *self;
        let mut row_start = numbers.first().map_or(0, |first| first - first % width);
        for &number in numbers {
            if width > 1 && number - row_start >= width {
                row_start = number - number % width;
            }
            let column = if width > 1 { number - row_start } else { 0 };
            totals.row((indices[number] as usize - self.rows.start) * width + column, 1).take(0, [values[number]]);
        }
    }

    #[inline(always)]
    fn take_rows(&self, numbers: &[usize], totals: &mut impl Totals<T>) {
        let Self { width, values, indices, .. } = *self;
        let place = |number: usize| (indices[number] as usize - self.rows.start) * width;
        for (turn, &number) in numbers.iter().enumerate() {
            // Neither the rows of the values nor those of the result follow one another.
            let ahead = numbers[(turn + ROWS_AHEAD).min(numbers.len() - 1)];
            for column in (0..width.min(PREFETCHED_BYTES / size_of::<T>())).step_by(LINE / size_of::<T>()) {
                prefetch(values.as_ptr().wrapping_add(ahead * width + column));
                totals.prefetch(place(ahead) + column);
            }
            let terms = &values[number * width..][..width];
            let mut row = totals.row(place(number), width);
            for_each_piece!(width, |column, N| {
                row.take(column, *piece::<T, N>(terms, column));
                // A piece is a vector already. Without this barrier, LLVM would interleave sixteen of them.
                std::hint::black_box(());
            });
        }
    }
}

/// Running results, which values are folded into.
trait Totals<T> {
    /// The `len` of them from `start` on.
    fn row(&mut self, start: usize, len: usize) -> impl Totals<T>;
    fn prefetch(&self, place: usize);
    /// Folds `terms` into those from `place` on.
    fn take<const N: usize>(&mut self, place: usize, terms: [T; N]);
}

struct Plain<'a, T, Op> {
    results: &'a mut [T],
    op: Op,
}

impl<T: Numeric, Op: Fn(T, T) -> T + Copy> Totals<T> for Plain<'_, T, Op> {
    #[inline(always)]
    fn row(&mut self, start: usize, len: usize) -> impl Totals<T> {
        Plain { results: &mut self.results[start..][..len], op: self.op }
    }

    #[inline(always)]
    fn prefetch(&self, place: usize) {
        prefetch(self.results.as_ptr().wrapping_add(place));
    }

    #[inline(always)]
    fn take<const N: usize>(&mut self, place: usize, terms: [T; N]) {
        fold_into(piece_mut(self.results, place), &terms, self.op);
    }
}

/// Kahan's summation.
struct Compensated<'a, T> {
    results: &'a mut [T],
    /// How far rounding has put each result above its true sum.
    excesses: &'a mut [T],
}

impl<T: Numeric> Totals<T> for Compensated<'_, T> {
    #[inline(always)]
    fn row(&mut self, start: usize, len: usize) -> impl Totals<T> {
        Compensated { results: &mut self.results[start..][..len], excesses: &mut self.excesses[start..][..len] }
    }

    #[inline(always)]
    fn prefetch(&self, place: usize) {
        prefetch(self.results.as_ptr().wrapping_add(place));
        prefetch(self.excesses.as_ptr().wrapping_add(place));
    }

    #[inline(always)]
    fn take<const N: usize>(&mut self, place: usize, terms: [T; N]) {
        let mut sums = *piece::<T, N>(self.results, place);
        let mut excesses = *piece::<T, N>(self.excesses, place);
        for i in 0..N {
            let term = terms[i].minus(excesses[i]);
            let sum = sums[i].plus(term);
            let rounding = sum.minus(sums[i]).minus(term);
            sums[i] = sum;
            // The difference is NaN unless the rounding is finite.
            excesses[i] = if rounding.minus(rounding).is_nan() { T::from_i64(0) } else { rounding };
        }
        *piece_mut(self.results, place) = sums;
        *piece_mut(self.excesses, place) = excesses;
    }
}

/// Only a GPU's plan has a sorted scatter. Its second launch does all the work here.
///
/// # Safety
/// See [the module above](super).
pub(super) unsafe fn sorted<T: Numeric>(kernel: &SortedScatterKernel, args: SortedScatterArgs<usize>) {
    let SortedScatterKernel { is_first: false, fold, dtype, lanes, source_rows, size, .. } = *kernel else { return };
    // SAFETY: the kernel gives the sizes of its operands and of its result, which overlaps none of them.
    let (source, [rows, indices], sums) = unsafe {
        (
            from_raw_parts(args.source as *const T, lanes.points() * source_rows),
            [args.rows, args.indices].map(|list| from_raw_parts(list as *const i64, lanes.len)),
            from_raw_parts_mut(args.result as *mut T, lanes.points() * size),
        )
    };
    sums.fill(T::from_value(fold.identity(dtype)));
    let width = lanes.inner;
    for (source, sums) in source.chunks_exact(source_rows * width).zip(sums.chunks_exact_mut(size * width)) {
        for (&row, &index) in rows.iter().zip(indices).filter(|(_, index)| (0..size as i64).contains(index)) {
            let terms = &source[row.clamp(0, source_rows as i64 - 1) as usize * width..][..width];
            sums[index as usize * width..].iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.fold(fold, term));
        }
    }
}
