//! Scans. Running sums of floats are compensated, so their error does not grow with the length.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::backend::cpu::math::Numeric;
use crate::base::shape::Lanes;
use crate::compile::{ScanArgs, ScanKernel};
use crate::graph::scalar::CompensatedSum;
use crate::graph::{Fold, ScanKind};

/// The most neighbouring lanes that are scanned side by side.
const COLUMNS: usize = 256;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(&ScanKernel { kind, dtype, lanes }: &ScanKernel, args: ScanArgs<usize>) {
    // SAFETY: each operand that the kernel has holds the elements of `lanes`.
    let operand = |address: usize| unsafe { from_raw_parts(address as *const T, lanes.elements()) };
    let input = operand(args.input);
    // SAFETY: so does the output, which overlaps none of them.
    let output = unsafe { from_raw_parts_mut(args.output as *mut T, lanes.elements()) };
    match kind {
        ScanKind::Fold(Fold::Sum) if dtype.is_float() => {
            scan(lanes, output, CompensatedSum::default(), |sum, at| sum.add(input[at].convert()).convert());
        }
        ScanKind::Fold(Fold::Prod) if dtype.is_float() => scan(lanes, output, 1.0, |product: &mut f64, at| {
            *product *= input[at].convert::<f64>();
            product.convert()
        }),
        ScanKind::Fold(fold) => scan(lanes, output, T::from_value(fold.identity(dtype)), |state, at| {
            *state = state.fold(fold, input[at]);
            *state
        }),
        ScanKind::Linear => {
            let factors = operand(args.factors);
            scan(lanes, output, None, |state: &mut Option<f64>, at| {
                let term = input[at].convert::<f64>();
                state.insert(state.map_or(term, |earlier| factors[at].convert::<f64>() * earlier + term)).convert()
            });
        }
    }
}

/// `step` takes the element at a position into the state of its lane, and gives the result there.
fn scan<T, S: Copy>(lanes: Lanes, output: &mut [T], start: S, step: impl Fn(&mut S, usize) -> T) {
    let Lanes { len, inner, .. } = lanes;
    let mut states = [start; COLUMNS];
    for (offset, results) in (0..).step_by(len * inner).zip(output.chunks_exact_mut(len * inner)) {
        if inner == 1 {
            let mut state = start;
            (offset..).zip(results).for_each(|(at, result)| *result = step(&mut state, at));
            continue;
        }
        for first in (0..inner).step_by(COLUMNS) {
            let states = &mut states[..COLUMNS.min(inner - first)];
            states.fill(start);
            for row in (first..len * inner).step_by(inner) {
                for ((state, result), at) in states.iter_mut().zip(&mut results[row..]).zip(offset + row..) {
                    *result = step(state, at);
                }
            }
        }
    }
}
