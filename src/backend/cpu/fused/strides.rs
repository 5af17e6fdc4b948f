//! Finds the strides of an index, so that it is evaluated once for many elements of a tile.

use std::collections::HashMap;
use std::ops::Range;

use super::tiling::TileRanges;
use crate::base::gcd;
use crate::compile::{Atom, Expr, FusedKernel, Index, POINT, STEP, ValueId};

/// A shorter strided span costs more than a gather of its elements.
const MIN_SPAN: usize = 8;
/// A span of this length pays for evaluating the index. An index with shorter spans gets a pattern if it has one.
const LONG_SPAN: usize = 256;
/// The longest pattern that is searched for.
const MAX_PATTERN: usize = 1 << 11;
/// A counter with up to this many values may also be taken whole as one pattern.
const MAX_WHOLE_PATTERN: usize = 1 << 14;

/// When a loop counter goes up by one, an index moves by `stride`, except that it may jump where the counter is a multiple
/// of `period`. With a period of 0 it never jumps.
#[derive(Clone, Copy)]
pub(super) struct PeriodicStride {
    pub stride: i64,
    pub period: usize,
}

/// An index, and how it moves along the two loop counters.
pub(super) struct IndexWalker {
    pub index: Index,
    /// The counter that varies fastest in a register: [`POINT`] or [`STEP`].
    pub inner_counter: usize,
    pub inner: PeriodicStride,
    pub outer: PeriodicStride,
    /// A table of the index's offsets from its value at the table's start. They repeat along the inner counter.
    pub pattern: Option<Box<[i64]>>,
}

/// Neighbouring elements of a register, over which the index follows its pattern, or its stride if it has no pattern.
pub(super) struct IndexSegment {
    pub elements: Range<usize>,
    /// The index at the first element.
    pub first: i64,
    /// The first element's offset in the pattern.
    pub phase: usize,
}

impl IndexWalker {
    pub fn new(kernel: &FusedKernel, index: Index, inner_counter: usize) -> Self {
        let mut analysis = StrideAnalysis::new(kernel, inner_counter);
        let inner = analysis.stride(&index);
        let outer = stride_along(kernel, &index, other_counter(inner_counter));
        let extent = [kernel.lanes.points(), kernel.lanes.len][inner_counter];
        // The longest pattern is tried first. One helps only if the spans are short, and shorter than it.
        let whole_counter = (extent <= MAX_WHOLE_PATTERN).then_some(extent);
        let lengths = whole_counter.into_iter().chain((1..=extent.min(MAX_PATTERN)).rev());
        let mut lengths = lengths.take_while(|&length| (1..LONG_SPAN.min(length)).contains(&inner.period));
        let pattern = lengths.find(|&length| analysis.has_pattern(&index, length, extent)).map(|length| {
            let at = |count| index.evaluate(&if inner_counter == POINT { [count, 0] } else { [0, count] }, &|_| 0);
            let origin = at(0);
            (0..length).map(|count| at(count) - origin).collect()
        });
        Self { index, inner_counter, inner, outer, pattern }
    }

    /// Cuts a tile into the longest possible segments. `evaluate` gives the index, from the counters and the element's
    /// offset in the tile.
    #[inline(always)]
    pub fn for_each_segment(
        &self,
        tile: &TileRanges,
        evaluate: impl Fn([usize; 2], usize) -> i64,
        mut visit: impl FnMut(IndexSegment),
    ) {
        let rows = &tile[other_counter(self.inner_counter)];
        let columns = &tile[self.inner_counter];
        let period = self.pattern.as_ref().map_or(self.inner.period, |pattern| pattern.len());
        let tile_width = columns.len();
        // The index is evaluated once for each rectangle in which it does not jump.
        let mut top = rows.start;
        while top < rows.end {
            let height = until_jump(top..rows.end, self.outer.period).1;
            let mut left = columns.start;
            while left < columns.end {
                let (phase, width) = until_jump(left..columns.end, period);
                let corner = (top - rows.start) * tile_width + left - columns.start;
                let first = evaluate(if self.inner_counter == POINT { [left, top] } else { [top, left] }, corner);
                let rows_are_one_span = width == tile_width
                    && self.pattern.is_none()
                    && self.outer.stride == self.inner.stride * width as i64;
                let segments = if rows_are_one_span { 1 } else { height };
                let len = if rows_are_one_span { height * width } else { width };
                for row in 0..segments {
                    let start = corner + row * tile_width;
                    let first = first + row as i64 * self.outer.stride;
                    visit(IndexSegment { elements: start..start + len, first, phase });
                }
                left += width;
            }
            top += height;
        }
    }

    /// Cuts a segment into spans, over which the index has a constant stride. `visit` also gets each span's first index.
    #[inline(always)]
    pub fn for_each_span(&self, segment: IndexSegment, mut visit: impl FnMut(Range<usize>, i64)) {
        let IndexSegment { elements, first, phase } = segment;
        let mut done = 0;
        let mut len = match self.pattern {
            Some(_) => until_jump(phase..phase + elements.len(), self.inner.period).1,
            None => elements.len(),
        };
        while len > 0 {
            let offset = self.pattern.as_ref().map_or(0, |pattern| pattern[phase + done] - pattern[phase]);
            visit(elements.start + done..elements.start + done + len, first + offset);
            done += len;
            len = self.inner.period.min(elements.len() - done);
        }
    }
}

#[inline(always)]
fn other_counter(counter: usize) -> usize {
    POINT + STEP - counter
}

/// Returns `counts.start % period`, and how many of `counts` come before the next multiple of `period`.
#[inline(always)]
fn until_jump(counts: Range<usize>, period: usize) -> (usize, usize) {
    counts.start.checked_rem(period).map_or((0, counts.len()), |phase| (phase, counts.len().min(period - phase)))
}

pub(super) fn stride_along(kernel: &FusedKernel, index: &Index, counter: usize) -> PeriodicStride {
    StrideAnalysis::new(kernel, counter).stride(index)
}

/// Whether the spans of `index` are so short that a gather or a scatter is faster.
pub(super) fn needs_gather(kernel: &FusedKernel, index: &Index, inner_counter: usize) -> bool {
    let PeriodicStride { stride, period } = stride_along(kernel, index, inner_counter);
    let min_span = if stride.abs() <= 1 { MIN_SPAN } else { 4 * MIN_SPAN };
    (1..min_span).contains(&period)
}

/// Splits `index` into its strided terms and its lookups: the computed values that change too often to form spans, each
/// with its factor.
pub(super) fn split_lookups(kernel: &FusedKernel, index: &Index, inner_counter: usize) -> (Index, Vec<(ValueId, i64)>) {
    let mut analysis = StrideAnalysis::new(kernel, inner_counter);
    let mut strided = index.clone();
    let mut lookups = Vec::new();
    for (atom, factor) in index.terms() {
        if let Atom::Value { value, .. } = *atom
            && (1..MIN_SPAN).contains(&analysis.value_period(value))
        {
            strided = strided.plus(&Index::atom(atom.clone()), -factor);
            lookups.push((value, *factor));
        }
    }
    (strided, lookups)
}

/// Finds how indices move along one loop counter.
struct StrideAnalysis<'a> {
    kernel: &'a FusedKernel,
    counter: usize,
    /// Caches [`value_period`](Self::value_period).
    value_periods: HashMap<ValueId, usize>,
}

/// The period of something that jumps wherever either of two things with these periods does.
fn common_period(a: usize, b: usize) -> usize {
    gcd(a, b)
}

impl<'a> StrideAnalysis<'a> {
    fn new(kernel: &'a FusedKernel, counter: usize) -> Self {
        Self { kernel, counter, value_periods: HashMap::new() }
    }

    fn is_counter(&self, index: &Index) -> bool {
        matches!((index.terms(), index.offset()), ([(Atom::Axis { axis, .. }, 1)], 0) if *axis == self.counter)
    }

    fn stride(&mut self, index: &Index) -> PeriodicStride {
        let mut total = PeriodicStride { stride: 0, period: 0 };
        for (atom, factor) in index.terms() {
            let term = self.atom_stride(atom);
            total.stride += term.stride * factor;
            total.period = common_period(total.period, term.period);
        }
        total
    }

    fn atom_stride(&mut self, atom: &Atom) -> PeriodicStride {
        let constant_for = |period| PeriodicStride { stride: 0, period };
        match *atom {
            Atom::Axis { axis, .. } => PeriodicStride { stride: (axis == self.counter).into(), period: 0 },
            Atom::Digit { ref of, divisor: 1, size } if self.is_counter(of) => {
                PeriodicStride { stride: 1, period: size as usize }
            }
            Atom::Digit { ref of, divisor, .. } if self.is_counter(of) => constant_for(divisor as usize),
            Atom::Digit { ref of, .. } => constant_for(self.index_period(of)),
            Atom::Value { value, .. } => constant_for(self.value_period(value)),
        }
    }

    /// `index` changes only where the counter is a multiple of the result, and never if that is 0.
    fn index_period(&mut self, index: &Index) -> usize {
        let PeriodicStride { stride, period } = self.stride(index);
        if stride == 0 { period } else { 1 }
    }

    /// Like [`index_period`](Self::index_period), for a value that the kernel computes.
    fn value_period(&mut self, id: ValueId) -> usize {
        if let Some(&period) = self.value_periods.get(&id) {
            return period;
        }
        let expr = &self.kernel.values[id].expr;
        let period = match expr.index() {
            Some(index) => self.index_period(index),
            None if matches!(expr, Expr::Reduce(..)) => (self.counter == POINT).into(),
            None => {
                let operands = expr.operands().into_iter();
                operands.fold(0, |period, operand| common_period(period, self.value_period(operand)))
            }
        };
        self.value_periods.insert(id, period);
        period
    }

    /// Whether `index` moves in the same way after each multiple of `length`, whatever the other counter and the computed
    /// values are. The counter has `extent` values.
    fn has_pattern(&mut self, index: &Index, length: usize, extent: usize) -> bool {
        index.terms().iter().all(|(atom, _)| {
            let PeriodicStride { stride, period } = self.atom_stride(atom);
            let is_linear_within = period.is_multiple_of(length) && (stride == 0 || period == 0);
            // A digit of the counter that steps at the same offsets in every repetition, and wraps only between two.
            let is_staircase = matches!(*atom, Atom::Digit { ref of, divisor, size } if self.is_counter(of)
                && length as i64 % divisor == 0
                && (divisor * size % length as i64 == 0 || !atom.wraps()));
            is_linear_within || is_staircase || self.is_periodic(atom, length, extent)
        })
    }

    /// Whether `atom` depends on nothing but the counter modulo `length`.
    fn is_periodic(&self, atom: &Atom, length: usize, extent: usize) -> bool {
        match *atom {
            Atom::Axis { axis, .. } => axis == self.counter && length == extent,
            Atom::Digit { ref of, divisor, size } => {
                (self.is_counter(of) && length as i64 % (divisor * size) == 0)
                    || of.terms().iter().all(|(atom, _)| self.is_periodic(atom, length, extent))
            }
            Atom::Value { .. } => false,
        }
    }
}
