//! Running sums.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::compile::{CumsumArgs, CumsumKernel};

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(&CumsumKernel { lanes, .. }: &CumsumKernel, args: CumsumArgs<usize>) {
    // SAFETY: the input holds the elements of `lanes`.
    let input = unsafe { from_raw_parts(args.input as *const T, lanes.elements()) };
    // SAFETY: so does the output, which does not overlap it.
    let output = unsafe { from_raw_parts_mut(args.output as *mut T, lanes.elements()) };
    output.copy_from_slice(input);
    for block in output.chunks_exact_mut(lanes.len * lanes.inner) {
        for i in lanes.inner..block.len() {
            block[i] = block[i - lanes.inner].plus(block[i]);
        }
    }
}
