//! Running sums. Those of floats are compensated, so their error does not grow with the length.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::base::shape::Lanes;
use crate::compile::{CumsumArgs, CumsumKernel};
use crate::graph::scalar::CompensatedSum;

/// The most neighbouring lanes that are summed side by side.
const COLUMNS: usize = 256;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(&CumsumKernel { dtype, lanes }: &CumsumKernel, args: CumsumArgs<usize>) {
    // SAFETY: the input holds the elements of `lanes`.
    let input = unsafe { from_raw_parts(args.input as *const T, lanes.elements()) };
    // SAFETY: so does the output, which does not overlap it.
    let output = unsafe { from_raw_parts_mut(args.output as *mut T, lanes.elements()) };
    if dtype.is_float() {
        scan(lanes, input, output, |sum: &mut CompensatedSum, term| sum.add(term.convert()).convert());
    } else {
        scan(lanes, input, output, |sum: &mut i64, term| {
            *sum = sum.wrapping_add(term.convert());
            T::from_i64(*sum)
        });
    }
}

/// `add` adds a term to the state of a lane, and gives the lane's sum so far.
fn scan<T: Copy, S: Copy + Default>(lanes: Lanes, input: &[T], output: &mut [T], add: impl Fn(&mut S, T) -> T) {
    let Lanes { len, inner, .. } = lanes;
    let mut states = [S::default(); COLUMNS];
    for (terms, sums) in input.chunks_exact(len * inner).zip(output.chunks_exact_mut(len * inner)) {
        if inner == 1 {
            let mut state = S::default();
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum = add(&mut state, term));
            continue;
        }
        for first in (0..inner).step_by(COLUMNS) {
            let states = &mut states[..COLUMNS.min(inner - first)];
            states.fill(S::default());
            for start in (first..len * inner).step_by(inner) {
                for ((state, sum), &term) in states.iter_mut().zip(&mut sums[start..]).zip(&terms[start..]) {
                    *sum = add(state, term);
                }
            }
        }
    }
}
