//! Other loops for the same kernel, of which [`Bytecode::new`](super::Bytecode::new) takes the cheapest.
//!
//! A map over images or broadcast rows spends most of its time on positions. As a loop over rows and a loop within each,
//! it computes what depends only on the row once for each row, and what depends only on the column once for each task. A
//! short column reduction, such as a pool's, is first unrolled into a map. None of this changes a bit of the results.

use std::collections::{BTreeSet, HashMap};

use crate::base::DType;
use crate::base::shape::Lanes;
use crate::compile::{Atom, Effect, Expr, FusedKernel, Index, KernelValue, LoopLevel, POINT, STEP, ValueId};

/// The longest row that a map is cut into. A tile holds at least one.
const MAX_ROW_LEN: usize = 1 << 12;
/// Short rows are also tried several to a row, up to this length.
const JOINED_ROW_LEN: usize = 1 << 9;
/// How many of the periods of a map's indices are tried as its row's length.
const PERIODS_TRIED: usize = 4;
/// The longest lane that is unrolled, and the most values that this may give. A kernel with one reduction keeps no value of a step
/// for a later pass, and may have twice the steps.
const MAX_UNROLLED_STEPS: usize = 32;
const MAX_UNROLLED_VALUES: usize = 1 << 12;

pub(super) fn alternatives(kernel: &FusedKernel) -> Vec<FusedKernel> {
    let Lanes { len, inner, .. } = kernel.lanes;
    if len == 1 {
        return row_lengths(kernel).into_iter().map(|len| nested(kernel, len)).collect();
    }
    let most_steps = if kernel.reductions() == 1 { 2 * MAX_UNROLLED_STEPS } else { MAX_UNROLLED_STEPS };
    if inner == 1 || len > most_steps || len * kernel.values.len() > MAX_UNROLLED_VALUES {
        return Vec::new();
    }
    alternatives(&unrolled(kernel))
}

/// The lengths at which the indices of a map fall apart into a row's part and a column's.
fn row_lengths(map: &FusedKernel) -> Vec<usize> {
    let count = map.lanes.points();
    let mut periods = BTreeSet::new();
    let indices = map.values.iter().filter_map(|value| value.expr.index());
    for index in indices.chain(map.accesses().map(|(_, index)| index)) {
        index.visit(&mut |atom| {
            if let Atom::Digit { divisor, size, .. } = *atom {
                periods.extend([divisor, divisor.saturating_mul(size)].map(|period| period as usize));
            }
        });
    }
    let fitting =
        periods.range(2..=MAX_ROW_LEN).rev().filter(|&&period| period < count && count.is_multiple_of(period));
    let mut lengths = Vec::from_iter(fitting.copied().take(PERIODS_TRIED));
    if let Some(&longest) = lengths.first() {
        let mut joined = (2..=JOINED_ROW_LEN / longest).rev().map(|rows| rows * longest);
        lengths.extend(joined.find(|&len| len < count && count.is_multiple_of(len)));
    }
    lengths
}

/// A map as a row kernel.
fn nested(map: &FusedKernel, len: usize) -> FusedKernel {
    let rows = map.lanes.points() / len;
    let position = Index::axis(STEP, len).plus(&Index::axis(POINT, rows), len as i64);
    let lanes = Lanes { outer: rows, len, inner: 1 };
    LoopRewriter::rewrite(map, lanes, vec![[position, Index::default()]], LoopLevel::Element)
}

/// A column kernel as a map over its points.
fn unrolled(column: &FusedKernel) -> FusedKernel {
    let points = column.lanes.points();
    let at = |step: usize| [Index::axis(POINT, points), Index::default().shifted(step as i64)];
    let lanes = Lanes { outer: points, len: 1, inner: 1 };
    LoopRewriter::rewrite(column, lanes, (0..column.lanes.len).map(at).collect(), LoopLevel::Point)
}

/// Makes each iteration of a new kernel do the work of one point of an old one.
struct LoopRewriter<'a> {
    old: &'a FusedKernel,
    new: FusedKernel,
    /// For each step of the old kernel, its two counters in terms of the new ones.
    counters: Vec<[Index; 2]>,
    /// Caches of the new values: by the old value and its step, and by expression.
    copies: HashMap<(ValueId, usize), ValueId>,
    exprs: HashMap<(Expr, DType), ValueId>,
}

impl<'a> LoopRewriter<'a> {
    /// `level` is that of the innermost new loop.
    fn rewrite(old: &'a FusedKernel, lanes: Lanes, counters: Vec<[Index; 2]>, level: LoopLevel) -> FusedKernel {
        let new = FusedKernel { lanes, values: Vec::new(), effects: Vec::new(), ..old.clone() };
        let mut rewriter = Self { old, new, counters, copies: HashMap::new(), exprs: HashMap::new() };
        // A lane's steps go through one pass after another, so that few values are live at once.
        let passes = old.passes();
        for pass in 0..=passes.iter().copied().max().unwrap_or(0) {
            for step in 0..old.lanes.len {
                (0..old.values.len()).for_each(|id| rewriter.copy(id, step, pass, &passes));
            }
        }
        for effect in &old.effects {
            for step in 0..if effect.level() == LoopLevel::Element { old.lanes.len } else { 1 } {
                let at = |id: &ValueId| rewriter.value(*id, step);
                rewriter.new.effects.push(match effect {
                    Effect::Store { param, index, value, .. } => {
                        Effect::Store { param: *param, index: rewriter.index(index, step), value: at(value), level }
                    }
                    Effect::Check { failed, key, witness, .. } => {
                        Effect::Check { failed: at(failed), key: at(key), witness: at(witness), level }
                    }
                });
            }
        }
        rewriter.new
    }

    /// Does what the old value `id` does at this step of this pass, if anything.
    fn copy(&mut self, id: ValueId, step: usize, pass: usize, passes: &[usize]) {
        let KernelValue { ref expr, dtype, level } = self.old.values[id];
        let copy = match *expr {
            Expr::Reduce(kind, terms) if passes[id] == pass + 1 => {
                let total =
                    if step == 0 { self.push(Expr::Literal(kind.identity(dtype)), dtype) } else { self.value(id, 0) };
                Expr::Binary(kind.combine(), total, self.value(terms, step))
            }
            Expr::Reduce(..) => return,
            _ if passes[id] != pass || (step > 0 && level != LoopLevel::Element) => return,
            _ => self.expr(expr, step),
        };
        let copy = self.push(copy, dtype);
        self.copies.insert((id, if level == LoopLevel::Element { step } else { 0 }), copy);
    }

    fn value(&self, id: ValueId, step: usize) -> ValueId {
        self.copies[&(id, if self.old.values[id].level == LoopLevel::Element { step } else { 0 })]
    }

    fn index(&self, index: &Index, step: usize) -> Index {
        index.rewritten(&self.counters[step], &|id| self.value(id, step))
    }

    fn expr(&self, expr: &Expr, step: usize) -> Expr {
        let at = |id| self.value(id, step);
        match *expr {
            Expr::Literal(_) | Expr::Number(_) => expr.clone(),
            Expr::Load { param, ref index } => Expr::Load { param, index: self.index(index, step) },
            Expr::Position(ref index) => Expr::Position(self.index(index, step)),
            Expr::Convert(x) => Expr::Convert(at(x)),
            Expr::Narrow(dtype, x) => Expr::Narrow(dtype, at(x)),
            Expr::Unary(op, x) => Expr::Unary(op, at(x)),
            Expr::Binary(op, a, b) => Expr::Binary(op, at(a), at(b)),
            Expr::Compare(op, a, b) => Expr::Compare(op, at(a), at(b)),
            Expr::Select(mask, a, b) => Expr::Select(at(mask), at(a), at(b)),
            Expr::Uniform { seed, counter, position, precision, shift } => Expr::Uniform {
                seed: at(seed),
                counter: at(counter),
                position: at(position),
                precision,
                shift: shift.map(at),
            },
            Expr::Reduce(..) => unreachable!("it is unrolled"),
        }
    }

    fn push(&mut self, expr: Expr, dtype: DType) -> ValueId {
        *self.exprs.entry((expr, dtype)).or_insert_with_key(|(expr, _)| self.new.push(expr.clone(), dtype))
    }
}
