//! Scatter-add, in the order of the values.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::compile::{ScatterArgs, ScatterKernel};

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(kernel: &ScatterKernel, args: ScatterArgs<usize>) {
    let ScatterKernel { lanes, size, shared_indices, .. } = *kernel;
    // One index stands for `width` neighbouring values.
    let width = if shared_indices { lanes.inner } else { 1 };
    let index_count = if shared_indices { lanes.len } else { lanes.elements() };
    // SAFETY: the values have the elements of `lanes`.
    let values = unsafe { from_raw_parts(args.values as *const T, lanes.elements()) };
    // SAFETY: there is an index for each of them, or for each step of a lane.
    let indices = unsafe { from_raw_parts(args.indices as *const i64, index_count) };
    // SAFETY: the result has `size` elements for each lane, and overlaps neither operand.
    let sums = unsafe { from_raw_parts_mut(args.result as *mut T, lanes.points() * size) };
    sums.fill(T::from_i64(0));
    for ((number, terms), &index) in values.chunks_exact(width).enumerate().zip(indices.iter().cycle()) {
        if (0..size as i64).contains(&index) {
            let outer = number * width / (lanes.len * lanes.inner);
            let inner = number * width % lanes.inner;
            let row = &mut sums[(outer * size + index as usize) * lanes.inner + inner..][..width];
            row.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = sum.plus(term));
        }
    }
}
