//! How an index moves through a tile, so that it is evaluated once for many elements.

use std::collections::HashMap;
use std::ops::Range;

use super::tiling::Tile;
use crate::compile::{Atom, Expr, Index, Kernel, POINT, STEP, ValueId, gcd};

/// Runs that are shorter than this cost more than taking their elements one by one.
const SHORTEST_RUN: usize = 8;
/// A run of this length pays for evaluating the index. Shorter ones look for a pattern.
const LONG_RUN: usize = 256;
/// The longest pattern that is looked for, and the longest counter that is taken as one pattern.
const PATTERN: [usize; 2] = [1 << 11, 1 << 14];

/// An index moves by `stride` at each count, except that it may jump at multiples of `period`. A period of 0 means never.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub stride: i64,
    pub period: usize,
}

pub(super) struct Walk {
    pub index: Index,
    /// The counter that is innermost in a register.
    pub fast: usize,
    pub along: Pace,
    /// The pace of the other counter.
    down: Pace,
    /// If there is one, how far the index is at each count from where it was at the last multiple of this length.
    pub pattern: Option<Box<[i64]>>,
}

/// Some neighbouring elements of a register, along which the index has its stride or follows its pattern.
pub(super) struct Run {
    pub elements: Range<usize>,
    /// The index at the first of them.
    pub first: i64,
    /// Where that is in the pattern.
    pub phase: usize,
}

impl Walk {
    pub fn new(kernel: &Kernel, index: Index, fast: usize) -> Self {
        let mut along = Pacer::new(kernel, fast);
        let pace = along.pace(&index);
        let down = Pacer::new(kernel, POINT + STEP - fast).pace(&index);
        let extent = [kernel.lanes.points(), kernel.lanes.len][fast];
        let lengths = (extent <= PATTERN[1]).then_some(extent).into_iter().chain((1..=extent.min(PATTERN[0])).rev());
        let mut lengths = lengths.take_while(|&length| (1..LONG_RUN.min(length)).contains(&pace.period));
        let pattern = lengths.find(|&length| along.repeats(&index, length, extent)).map(|length| {
            let at = |count| index.evaluate(&if fast == POINT { [count, 0] } else { [0, count] }, &|_| 0);
            let origin = at(0);
            (0..length).map(|count| at(count) - origin).collect()
        });
        Self { index, fast, along: pace, down, pattern }
    }

    /// Visits the runs of a tile, which are each as long as they can be. `evaluate` gives the index at an element.
    #[inline(always)]
    pub fn runs(&self, tile: &Tile, evaluate: impl Fn([usize; 2], usize) -> i64, mut visit: impl FnMut(Run)) {
        let rows = &tile[POINT + STEP - self.fast];
        let columns = &tile[self.fast];
        let period = self.pattern.as_ref().map_or(self.along.period, |pattern| pattern.len());
        let width = columns.len();
        let mut top = rows.start;
        while top < rows.end {
            let height = until_jump(top..rows.end, self.down.period).1;
            let mut left = columns.start;
            while left < columns.end {
                let (phase, len) = until_jump(left..columns.end, period);
                let start = (top - rows.start) * width + left - columns.start;
                let at = if self.fast == POINT { [left, top] } else { [top, left] };
                let first = evaluate(at, start);
                let joins =
                    len == width && self.pattern.is_none() && self.down.stride == self.along.stride * len as i64;
                let (count, each) = if joins { (1, height * len) } else { (height, len) };
                for row in 0..count {
                    let start = start + row * width;
                    visit(Run { elements: start..start + each, first: first + row as i64 * self.down.stride, phase });
                }
                left += len;
            }
            top += height;
        }
    }

    /// Visits the parts of a run along which the index has its stride, each with its first position.
    #[inline(always)]
    pub fn stretches(&self, Run { elements, first, phase }: Run, mut visit: impl FnMut(Range<usize>, i64)) {
        let (mut done, mut len) = match self.pattern {
            Some(_) => (0, until_jump(phase..phase + elements.len(), self.along.period).1),
            None => (0, elements.len()),
        };
        while len > 0 {
            let moved = self.pattern.as_ref().map_or(0, |pattern| pattern[phase + done] - pattern[phase]);
            visit(elements.start + done..elements.start + done + len, first + moved);
            done += len;
            len = self.along.period.min(elements.len() - done);
        }
    }
}

/// How far the first of `counts` is behind a multiple of `period`, and how many of them come before the next.
#[inline(always)]
fn until_jump(counts: Range<usize>, period: usize) -> (usize, usize) {
    counts.start.checked_rem(period).map_or((0, counts.len()), |phase| (phase, counts.len().min(period - phase)))
}

/// Whether the runs of `index` are too short to be worth finding.
pub(super) fn is_scattered(kernel: &Kernel, index: &Index, fast: usize) -> bool {
    let Pace { stride, period } = Pacer::new(kernel, fast).pace(index);
    (1..if matches!(stride, 0 | 1) { SHORTEST_RUN } else { 4 * SHORTEST_RUN }).contains(&period)
}

/// Takes the terms out of `index` whose values change too often for runs, and returns those with their factors.
pub(super) fn split_lookups(kernel: &Kernel, index: &Index, fast: usize) -> (Index, Vec<(ValueId, i64)>) {
    let mut pacer = Pacer::new(kernel, fast);
    let mut rest = index.clone();
    let mut lookups = Vec::new();
    for (atom, factor) in index.terms() {
        if let Atom::Value { value, .. } = *atom
            && (1..SHORTEST_RUN).contains(&pacer.steady_for(value))
        {
            rest = rest.plus(&Index::atom(atom.clone()), -factor);
            lookups.push((value, *factor));
        }
    }
    (rest, lookups)
}

/// Follows indices along one counter.
struct Pacer<'a> {
    kernel: &'a Kernel,
    counter: usize,
    steady: HashMap<ValueId, usize>,
}

fn common(a: usize, b: usize) -> usize {
    gcd(a as i64, b as i64) as usize
}

impl<'a> Pacer<'a> {
    fn new(kernel: &'a Kernel, counter: usize) -> Self {
        Self { kernel, counter, steady: HashMap::new() }
    }

    fn is_counter(&self, index: &Index) -> bool {
        matches!((index.terms(), index.offset()), ([(Atom::Axis { axis, .. }, 1)], 0) if *axis == self.counter)
    }

    fn pace(&mut self, index: &Index) -> Pace {
        index.terms().iter().fold(Pace { stride: 0, period: 0 }, |all, (atom, factor)| {
            let own = self.pace_of_atom(atom);
            Pace { stride: all.stride + own.stride * factor, period: common(all.period, own.period) }
        })
    }

    fn pace_of_atom(&mut self, atom: &Atom) -> Pace {
        let (stride, period) = match *atom {
            Atom::Axis { axis, .. } => ((axis == self.counter).into(), 0),
            Atom::Digit { ref of, divisor: 1, size } if self.is_counter(of) => (1, size as usize),
            Atom::Digit { ref of, divisor, .. } if self.is_counter(of) => (0, divisor as usize),
            Atom::Digit { ref of, .. } => (0, self.constant_for(of)),
            Atom::Value { value, .. } => (0, self.steady_for(value)),
        };
        Pace { stride, period }
    }

    /// The period for which `index` stays the same.
    fn constant_for(&mut self, index: &Index) -> usize {
        let Pace { stride, period } = self.pace(index);
        if stride == 0 { period } else { 1 }
    }

    /// The period for which a value stays the same.
    fn steady_for(&mut self, id: ValueId) -> usize {
        if let Some(&period) = self.steady.get(&id) {
            return period;
        }
        let expr = &self.kernel.values[id].expr;
        let period = match expr.index() {
            Some(index) => self.constant_for(index),
            None if matches!(expr, Expr::Reduce(..)) => (self.counter == POINT).into(),
            None => expr.operands().into_iter().fold(0, |period, operand| common(period, self.steady_for(operand))),
        };
        self.steady.insert(id, period);
        period
    }

    /// Whether `index` moves alike after each multiple of `length`, whatever the other counter and the values are.
    fn repeats(&mut self, index: &Index, length: usize, extent: usize) -> bool {
        index.terms().iter().all(|(atom, _)| {
            let Pace { stride, period } = self.pace_of_atom(atom);
            let climbs = matches!(*atom, Atom::Digit { ref of, divisor, size } if self.is_counter(of)
                && length as i64 % divisor == 0
                && (divisor * size % length as i64 == 0 || !atom.wraps()));
            (period.is_multiple_of(length) && (stride == 0 || period == 0))
                || climbs
                || self.cycles(atom, length, extent)
        })
    }

    /// Whether `atom` depends on nothing but the counter's remainder by `length`.
    fn cycles(&self, atom: &Atom, length: usize, extent: usize) -> bool {
        match *atom {
            Atom::Axis { axis, .. } => axis == self.counter && length == extent,
            Atom::Digit { ref of, divisor, size } => {
                (self.is_counter(of) && length as i64 % (divisor * size) == 0)
                    || of.terms().iter().all(|(atom, _)| self.cycles(atom, length, extent))
            }
            Atom::Value { .. } => false,
        }
    }
}
