//! Scatters, in the order of the values.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::compile::{ScatterArgs, ScatterKernel, SortedScatterArgs, SortedScatterKernel};
use crate::graph::Fold;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(kernel: &ScatterKernel, args: ScatterArgs<usize>) {
    let ScatterKernel { fold, dtype, lanes, size, shared_indices, compensated, .. } = *kernel;
    // One index stands for `width` neighbouring values.
    let width = if shared_indices { lanes.inner } else { 1 };
    let index_count = if shared_indices { lanes.len } else { lanes.elements() };
    // SAFETY: the values have the elements of `lanes`.
    let values = unsafe { from_raw_parts(args.values as *const T, lanes.elements()) };
    // SAFETY: there is an index for each of them, or for each step of a lane.
    let indices = unsafe { from_raw_parts(args.indices as *const i64, index_count) };
    // SAFETY: the result has `size` elements for each lane, and overlaps neither operand.
    let sums = unsafe { from_raw_parts_mut(args.result as *mut T, lanes.points() * size) };
    let excesses = if compensated {
        // SAFETY: a compensated scatter has scratch memory of the result's size.
        unsafe { from_raw_parts_mut(args.excesses as *mut T, sums.len()) }
    } else {
        &mut []
    };
    sums.fill(T::from_value(fold.identity(dtype)));
    excesses.fill(T::from_i64(0));
    for ((number, terms), &index) in values.chunks_exact(width).enumerate().zip(indices.iter().cycle()) {
        if (0..size as i64).contains(&index) {
            let outer = number * width / (lanes.len * lanes.inner);
            let inner = number * width % lanes.inner;
            let start = (outer * size + index as usize) * lanes.inner + inner;
            let row = sums[start..][..width].iter_mut().zip(terms);
            if compensated {
                row.zip(&mut excesses[start..]).for_each(|((sum, &term), excess)| add_compensated(sum, excess, term));
            } else if fold == Fold::Sum {
                row.for_each(|(sum, &term)| *sum = sum.plus(term));
            } else {
                row.for_each(|(folded, &term)| *folded = folded.fold(fold, term));
            }
        }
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

/// A step of Kahan's summation, on floats. `excess` is how far rounding has put `sum` above the true sum.
#[inline(always)]
fn add_compensated<T: Numeric>(sum: &mut T, excess: &mut T, term: T) {
    let before = *sum;
    let term = term.minus(*excess);
    *sum = before.plus(term);
    let rounding = sum.minus(before).minus(term);
    *excess = if rounding.convert::<f64>().is_finite() { rounding } else { T::from_i64(0) };
}
