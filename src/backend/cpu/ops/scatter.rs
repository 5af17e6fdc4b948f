//! Scatters. A task owns a part of the result, and takes the values for it in their order, so threads change no bit.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::cache::{LINE, prefetch};
use crate::backend::cpu::math::Numeric;
use crate::backend::cpu::simd::{for_each_piece, piece, piece_mut, vectorized};
use crate::backend::cpu::team::{Team, share};
use crate::base::shape::Lanes;
use crate::compile::{ScatterArgs, ScatterKernel, SortedScatterArgs, SortedScatterKernel};
use crate::graph::Fold;

/// The fewest elements, of the values and the result, that are worth a task.
const MIN_TASK_ELEMENTS: usize = 1 << 13;
/// A task picks its own indices out of this many at a time.
const BLOCK_INDICES: usize = 128;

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
        let results = own(args.result);
        let excesses = if compensated { own(args.scratch) } else { &mut [] };
        results.fill(identity);
        excesses.fill(T::from_i64(0));
        let mut part = Part { fold, rows: rows.clone(), width: inner, results, excesses };
        let values = &values[matrix * len * inner..][..len * inner];
        match (shared_indices, inner) {
            (true, 1) => part.take_elements(values, indices),
            (true, _) => part.take_rows(values, indices),
            (false, _) => part.take_elements(values, &indices[matrix * values.len()..][..values.len()]),
        }
    });
}

/// Some rows of one matrix of the result.
struct Part<'a, T> {
    fold: Fold,
    rows: Range<usize>,
    width: usize,
    results: &'a mut [T],
    /// For Kahan's summation, how far rounding has put each result above its true sum. Otherwise it is empty.
    excesses: &'a mut [T],
}

impl<T: Numeric> Part<'_, T> {
    /// Calls `take` with the numbers of some indices that name a row of this part. Those are picked without a branch,
    /// which could not be predicted.
    fn for_own_indices(&mut self, indices: &[i64], take: impl Fn(&mut Self, &[usize])) {
        let mut numbers = [0; BLOCK_INDICES];
        for (block, indices) in indices.chunks(BLOCK_INDICES).enumerate() {
            let mut count = 0;
            for (number, &index) in (block * BLOCK_INDICES..).zip(indices) {
                numbers[count] = number;
                count += usize::from((index as usize).wrapping_sub(self.rows.start) < self.rows.len());
            }
            take(self, &numbers[..count]);
        }
    }

    /// Each value has an index.
    fn take_elements(&mut self, values: &[T], indices: &[i64]) {
        self.for_own_indices(indices, |part, numbers| {
            let mut row_start = numbers.first().map_or(0, |first| first - first % part.width);
            for &number in numbers {
                if part.width > 1 && number - row_start >= part.width {
                    row_start = number - number % part.width;
                }
                let column = if part.width > 1 { number - row_start } else { 0 };
                part.take((indices[number] as usize - part.rows.start) * part.width + column, [values[number]]);
            }
        });
    }

    /// Each row of the values has an index.
    fn take_rows(&mut self, values: &[T], indices: &[i64]) {
        self.for_own_indices(indices, |part, numbers| {
            let width = part.width;
            let first_row = part.rows.start;
            let place = move |number: usize| (indices[number] as usize - first_row) * width;
            if width * size_of::<T>() <= 4 * LINE {
                numbers.iter().for_each(|&number| prefetch(part.results.as_ptr().wrapping_add(place(number))));
            }
            vectorized!(for &number in numbers {
                let row = &values[number * width..][..width];
                let place = place(number);
                for_each_piece!(width, |column, N| part.take(place + column, *piece::<T, N>(row, column)));
            })
        });
    }

    /// Folds `terms` into the results from `place` on.
    #[inline(always)]
    fn take<const N: usize>(&mut self, place: usize, terms: [T; N]) {
        let results = piece_mut::<T, N>(self.results, place);
        let before = *results;
        let mut after = before;
        if self.excesses.is_empty() {
            match self.fold {
                Fold::Sum => (0..N).for_each(|i| after[i] = before[i].plus(terms[i])),
                Fold::Prod => (0..N).for_each(|i| after[i] = before[i].times(terms[i])),
                Fold::Max => (0..N).for_each(|i| after[i] = before[i].maximum(terms[i])),
            }
        } else {
            let excesses = piece_mut::<T, N>(self.excesses, place);
            let mut excess = *excesses;
            for i in 0..N {
                let term = terms[i].minus(excess[i]);
                after[i] = before[i].plus(term);
                let rounding = after[i].minus(before[i]).minus(term);
                // The difference is NaN unless the rounding is finite.
                excess[i] = if rounding.minus(rounding).is_nan() { T::from_i64(0) } else { rounding };
            }
            *excesses = excess;
        }
        *results = after;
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
