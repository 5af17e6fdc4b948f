//! In a row kernel, splits an index into the base of each row and the positions within a row, which all rows share.

use super::strides::{PeriodicStride, needs_gather, stride_along};
use crate::compile::{Atom, Expr, FusedKernel, Index, POINT, STEP};

/// A row of this length pays for evaluating the whole index.
const LONG_ROW: usize = 256;

/// Whether something changes with each loop counter, indexed by [`POINT`] and [`STEP`].
type Dependence = [bool; 2];

pub(super) struct RowAnalysis<'a> {
    kernel: &'a FusedKernel,
    /// That of each value.
    dependences: Vec<Dependence>,
}

/// A row as spans of `len` elements, of which the last may be shorter, and the position of each span's first element.
pub(super) struct ColumnSpans {
    pub stride: i64,
    pub len: usize,
    pub offsets: Box<[i64]>,
}

impl<'a> RowAnalysis<'a> {
    pub fn new(kernel: &'a FusedKernel) -> Self {
        let mut analysis = Self { kernel, dependences: Vec::new() };
        for value in &kernel.values {
            let dependence = match (&value.expr, value.expr.index()) {
                (Expr::Reduce(..), _) => [true, false],
                (_, Some(index)) => analysis.of_index(index),
                (expr, None) => any_of(expr.operands().iter().map(|&operand| analysis.dependences[operand])),
            };
            analysis.dependences.push(dependence);
        }
        analysis
    }

    fn of_index(&self, index: &Index) -> Dependence {
        any_of(index.terms().iter().map(|(atom, _)| self.of_atom(atom)))
    }

    fn of_atom(&self, atom: &Atom) -> Dependence {
        match atom {
            Atom::Axis { axis, .. } => [*axis == POINT, *axis == STEP],
            Atom::Digit { of, .. } => self.of_index(of),
            Atom::Value { value, .. } => self.dependences[*value],
        }
    }

    /// The terms that give a row's base, and those that give the positions from there. Neither has the offset. It is
    /// `None` if a term depends on both counters, or if strides serve as well.
    pub fn split(&self, index: &Index) -> Option<[Index; 2]> {
        let lanes = self.kernel.lanes;
        let mut parts = [Index::default(), Index::default()];
        for (atom, factor) in index.terms() {
            let part = match self.of_atom(atom) {
                [true, true] => return None,
                [_, by_step] => &mut parts[usize::from(by_step)],
            };
            *part = std::mem::take(part).plus(&Index::atom(atom.clone()), *factor);
        }
        let [base, columns] =
            parts.each_ref().map(|part| part.terms().iter().all(|(atom, _)| matches!(atom, Atom::Axis { .. })));
        let is_strided = columns && (base || lanes.len >= LONG_ROW);
        (lanes.inner == 1 && lanes.len > 1 && self.of_index(index)[POINT] && !is_strided).then_some(parts)
    }

    /// The spans of the positions within a row, if those are known before the launch and a gather would be slower.
    pub fn spans(&self, columns: &Index) -> Option<ColumnSpans> {
        if !columns.values().is_empty() || needs_gather(self.kernel, columns, STEP) {
            return None;
        }
        let steps = self.kernel.lanes.len;
        let PeriodicStride { stride, period } = stride_along(self.kernel, columns, STEP);
        let len = if period == 0 { steps } else { period };
        let offsets = (0..steps).step_by(len).map(|step| columns.evaluate(&[0, step], &|_| 0)).collect();
        Some(ColumnSpans { stride, len, offsets })
    }
}

fn any_of(dependences: impl Iterator<Item = Dependence>) -> Dependence {
    dependences.fold([false; 2], |[a, b], [c, d]| [a | c, b | d])
}
