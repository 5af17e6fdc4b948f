//! Scans. Running sums of floats are taken in `f64`, and compensated if that is their own type, so their error does not
//! grow with the length.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use crate::backend::cpu::math::Numeric;
use crate::backend::cpu::team::{Team, share};
use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{ScanArgs, ScanKernel};
use crate::graph::scalar::CompensatedSum;
use crate::graph::{Fold, ScanKind};

/// The most neighbouring lanes that are scanned side by side.
const COLUMNS: usize = 256;
/// Fewer lanes than this are scanned one by one, with their state in a register.
const MIN_COLUMNS: usize = 4;
/// The fewest elements that are worth a task.
const MIN_TASK_ELEMENTS: usize = 1 << 12;

/// # Safety
/// See [the module above](super).
pub(super) unsafe fn run<T: Numeric>(team: &Team, kernel: &ScanKernel, args: ScanArgs<usize>) {
    let ScanKernel { kind, reversed, dtype, lanes, only_totals, .. } = *kernel;
    // In a GPU's plan, the second launch does it all.
    if only_totals {
        return;
    }
    // SAFETY: each operand that the kernel has holds the elements of `lanes`.
    let operand = |address: usize| unsafe { from_raw_parts(address as *const T, lanes.elements()) };
    let scanner = Scanner { team, lanes, reversed, input: operand(args.input), output: args.output };
    match kind {
        ScanKind::Fold(Fold::Sum) if dtype == DType::F32 => scanner.run(0.0, |sum: &mut f64, term, _| {
            *sum += term.convert::<f64>();
            sum.convert()
        }),
        ScanKind::Fold(Fold::Sum) if dtype.is_float() => {
            scanner.run(CompensatedSum::default(), |sum, term, _| sum.add(term.convert()).convert());
        }
        ScanKind::Fold(Fold::Prod) if dtype.is_float() => scanner.run(1.0, |product: &mut f64, factor, _| {
            *product *= factor.convert::<f64>();
            product.convert()
        }),
        ScanKind::Fold(fold) => scanner.run(T::from_value(fold.identity(dtype)), |state, element, _| {
            *state = state.fold(fold, element);
            *state
        }),
        ScanKind::Linear => {
            let factors = operand(args.factors);
            scanner.run(None, |state: &mut Option<f64>, term, at| {
                let term = term.convert::<f64>();
                state.insert(state.map_or(term, |earlier| factors[at].convert::<f64>() * earlier + term)).convert()
            });
        }
    }
}

/// Only [`run`] makes one, so `output` is the address of as many elements as `input` has, which nothing else touches.
struct Scanner<'a, T> {
    team: &'a Team,
    lanes: Lanes,
    reversed: bool,
    input: &'a [T],
    output: usize,
}

impl<T: Numeric> Scanner<'_, T> {
    /// `step` takes an element, with its position, into the state of its lane, and gives the result there.
    fn run<S: Copy + Sync>(&self, start: S, step: impl Fn(&mut S, T, usize) -> T + Sync) {
        let Lanes { outer, len, inner } = self.lanes;
        let [first_row, stride] = if self.reversed { [(len - 1) * inner, inner.wrapping_neg()] } else { [0, inner] };
        let tasks = self.team.task_count(self.input.len(), MIN_TASK_ELEMENTS);
        let parts = inner.div_ceil(COLUMNS).max((tasks.min(self.team.size()) / outer).min(inner / (4 * MIN_COLUMNS)));
        self.team.for_each_share(outer * parts, tasks, |number| {
            let (matrix, columns) =
                if parts == 1 { (number, 0..inner) } else { (number / parts, share(inner, parts, number % parts)) };
            let first = matrix * len * inner + columns.start;
            // SAFETY: see the type. Only this task has these columns of this matrix, and it asks for no others.
            let output =
                |at: usize, count: usize| unsafe { from_raw_parts_mut((self.output as *mut T).add(at), count) };
            if inner < MIN_COLUMNS {
                let results = output(first, len * inner);
                let input = &self.input[first..][..results.len()];
                for column in columns {
                    let mut state = start;
                    let mut at = first_row + column;
                    while at < results.len() {
                        results[at] = step(&mut state, input[at], first + at);
                        at = at.wrapping_add(stride);
                    }
                }
                return;
            }
            let states = &mut SmallVec::<[S; COLUMNS]>::from_elem(start, columns.len())[..];
            for row in (0..len).map(|step| (first + first_row).wrapping_add(step.wrapping_mul(stride))) {
                scan_row(states, &self.input[row..], output(row, columns.len()), |state, x, column| {
                    step(state, x, row + column)
                });
            }
        });
    }
}

/// As arguments, the slices are known not to overlap, so the loop vectorises without a check.
#[inline(always)]
fn scan_row<S, T: Copy>(states: &mut [S], elements: &[T], results: &mut [T], step: impl Fn(&mut S, T, usize) -> T) {
    let elements = &elements[..states.len()];
    let results = &mut results[..states.len()];
    for column in 0..states.len() {
        results[column] = step(&mut states[column], elements[column], column);
    }
}
