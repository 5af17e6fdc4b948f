//! Positions in a buffer, as expressions of a kernel's loop counters.
//!
//! Views become arithmetic on positions. Expressions are kept in a normal form, so that a view and
//! its inverse cancel, and so that fusion can tell by `==` that two ops touch the same element.

use std::sync::Arc;

use smallvec::SmallVec;

use super::ValueId;
use crate::base::gcd;
use crate::base::shape;
use crate::graph::{Dag, NodeId, Op, View};

/// The longest chain of views that is looked through. Each reshape can multiply the size of an index.
pub(in crate::compile) const MAX_VIEWS: usize = 8;

/// An integer in `0..size`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Atom {
    /// A loop counter.
    Axis { axis: usize, size: i64 },
    /// A digit of a mixed-radix number: `of / divisor % size`, where `of` is never negative.
    Digit { of: Arc<Index>, divisor: i64, size: i64 },
    /// A value that the kernel has computed and clamped.
    Value { value: ValueId, size: i64 },
}

impl Atom {
    pub fn size(&self) -> i64 {
        match *self {
            Self::Axis { size, .. } | Self::Digit { size, .. } | Self::Value { size, .. } => size,
        }
    }

    /// Whether this is a digit that needs its `%`.
    pub fn wraps(&self) -> bool {
        matches!(self, Self::Digit { of, divisor, size } if of.upper_bound() / divisor >= *size)
    }
}

/// `offset` plus a multiple of each of some atoms. The atoms are sorted, distinct and not constant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Index {
    terms: Vec<(Atom, i64)>,
    offset: i64,
}

impl Index {
    pub fn axis(axis: usize, size: usize) -> Self {
        Self::atom(Atom::Axis { axis, size: size as i64 })
    }

    pub fn atom(atom: Atom) -> Self {
        Self { terms: if atom.size() > 1 { vec![(atom, 1)] } else { Vec::new() }, offset: 0 }
    }

    pub fn terms(&self) -> &[(Atom, i64)] {
        &self.terms
    }

    pub fn offset(&self) -> i64 {
        self.offset
    }

    /// The bound is exact unless two atoms depend on each other.
    pub fn lower_bound(&self) -> i64 {
        self.offset + self.terms.iter().map(|(atom, factor)| (factor * (atom.size() - 1)).min(0)).sum::<i64>()
    }

    pub fn upper_bound(&self) -> i64 {
        self.offset + self.terms.iter().map(|(atom, factor)| (factor * (atom.size() - 1)).max(0)).sum::<i64>()
    }

    pub fn shifted(mut self, by: i64) -> Self {
        self.offset += by;
        self
    }

    /// `self + other * factor`.
    pub fn plus(mut self, other: &Self, factor: i64) -> Self {
        self.offset += other.offset * factor;
        for (atom, added) in &other.terms {
            match self.terms.binary_search_by(|(existing, _)| existing.cmp(atom)) {
                Ok(found) => self.terms[found].1 += added * factor,
                Err(place) => self.terms.insert(place, (atom.clone(), added * factor)),
            }
        }
        self.terms.retain(|&(_, factor)| factor != 0);
        self.join_digits()
    }

    /// Turns two neighbouring digits of one number, at matching factors, into one digit.
    fn join_digits(mut self) -> Self {
        let pair = self.terms.iter().enumerate().find_map(|(low, (atom, factor))| {
            let Atom::Digit { of, divisor, size } = atom else { return None };
            let high = self.terms.iter().position(|(other, other_factor)| {
                let follows =
                    matches!(other, Atom::Digit { of: other_of, divisor: next, .. } if other_of == of && *next == divisor * size);
                follows && factor.checked_mul(*size) == Some(*other_factor)
            })?;
            Some((low, high, Self::digit(of, *divisor, size * self.terms[high].0.size()), *factor))
        });
        let Some((low, high, joined, factor)) = pair else { return self };
        self.terms.remove(low.max(high));
        self.terms.remove(low.min(high));
        self.plus(&joined, factor)
    }

    fn digit(of: &Arc<Self>, divisor: i64, size: i64) -> Self {
        let reached = of.upper_bound() / divisor + 1;
        if divisor == 1 && reached <= size {
            return Self::clone(of);
        }
        Self::atom(Atom::Digit { of: of.clone(), divisor, size: size.min(reached) })
    }

    /// `(quotient, rest)` with `self == quotient * divisor + rest`, where `rest` is never negative.
    fn separate(&self, divisor: i64) -> (Self, Self) {
        let (mut quotient, rest): (Vec<_>, Vec<_>) =
            self.terms.iter().cloned().partition(|(_, factor)| factor % divisor == 0);
        quotient.iter_mut().for_each(|(_, factor)| *factor /= divisor);
        let rest = Self { terms: rest, offset: self.offset };
        let carried = rest.lower_bound().div_euclid(divisor);
        (Self { terms: quotient, offset: carried }, rest.shifted(-carried * divisor))
    }

    /// The quotient and remainder by a positive number.
    pub fn div_rem(&self, divisor: usize) -> (Self, Self) {
        let divisor = divisor as i64;
        let (quotient, rest) = self.separate(divisor);
        if rest.upper_bound() < divisor {
            return (quotient, rest);
        }
        // If `rest` is `high * unit + low` with `low < unit`, and `unit` divides the divisor, then
        // only `high` has to be divided.
        for unit in rest.terms.iter().map(|(_, factor)| gcd(factor.abs(), divisor)).filter(|&unit| unit > 1) {
            let (high, low) = rest.separate(unit);
            if low.upper_bound() < unit {
                let (high_quotient, remainder) = high.div_rem((divisor / unit) as usize);
                return (quotient.plus(&high_quotient, 1), low.plus(&remainder, unit));
            }
        }
        let (of, below, size) = match (&rest.terms[..], rest.offset) {
            ([(atom @ Atom::Digit { of, divisor: below, size }, 1)], 0) if size % divisor == 0 || !atom.wraps() => {
                (of.clone(), *below, (size + divisor - 1) / divisor)
            }
            _ => (Arc::new(rest.clone()), 1, i64::MAX),
        };
        (quotient.plus(&Self::digit(&of, below * divisor, size), 1), Self::digit(&of, below, divisor))
    }

    /// This row-major position as one coordinate for each axis of `shape`, which is not empty.
    pub fn coordinates(&self, shape: &[usize]) -> Vec<Self> {
        let mut coordinates = vec![Self::default(); shape.len()];
        let mut rest = self.clone();
        let Some(outermost) = shape.iter().position(|&size| size > 1) else { return coordinates };
        for axis in (outermost + 1..shape.len()).rev() {
            (rest, coordinates[axis]) = rest.div_rem(shape[axis]);
        }
        coordinates[outermost] = rest;
        coordinates
    }

    /// The row-major position of these coordinates.
    pub fn position(coordinates: &[Self], shape: &[usize]) -> Self {
        let moving = coordinates.iter().zip(shape::strides(shape)).zip(shape).filter(|&(_, &size)| size > 1);
        moving.fold(Self::default(), |sum, ((coordinate, stride), _)| sum.plus(coordinate, stride as i64))
    }

    /// The row-major position in a tensor of `sizes`, with a loop counter for each axis.
    pub fn row_major(sizes: &[usize]) -> Self {
        Self::position(&Vec::from_iter(sizes.iter().enumerate().map(|(axis, &size)| Self::axis(axis, size))), sizes)
    }

    /// The node beneath up to [`MAX_VIEWS`] views of `id`, and the position there of the element at this one.
    pub fn beneath_views(&self, dag: &Dag, mut id: NodeId) -> (NodeId, Self) {
        let mut index = self.clone();
        for _ in 0..MAX_VIEWS {
            let Op::View(view) = &dag[id].op else { break };
            let source = dag.operand(id);
            index = index.through(view, &dag[id].shape, &dag[source].shape);
            id = source;
        }
        (id, index)
    }

    /// The position in a view's operand of the view's element at this position.
    pub fn through(&self, view: &View, result: &[usize], operand: &[usize]) -> Self {
        let coordinates = match *view {
            View::Reshape => return self.clone(),
            View::Broadcast => self.coordinates(result),
            View::Permute(ref order) => {
                let mut moved = vec![Self::default(); order.len()];
                for (coordinate, &axis) in self.coordinates(result).into_iter().zip(order) {
                    moved[axis] = coordinate;
                }
                moved
            }
            View::Slice { axis, start, step } => {
                let mut moved = self.coordinates(result);
                moved[axis] = Self::default().plus(&moved[axis], step).shifted(start as i64);
                moved
            }
        };
        Self::position(&coordinates, operand)
    }

    /// The same expression, with an index in place of each loop counter.
    pub fn substituted(&self, counters: &[Self]) -> Self {
        self.rewritten(counters, &|value| value)
    }

    /// Like [`substituted`](Self::substituted), and with another number for each of the kernel's values.
    pub fn rewritten(&self, counters: &[Self], renumbered: &dyn Fn(ValueId) -> ValueId) -> Self {
        self.terms.iter().fold(Self::default().shifted(self.offset), |sum, (atom, factor)| {
            let term = match atom {
                Atom::Axis { axis, .. } => counters[*axis].clone(),
                Atom::Digit { of, divisor, size } => {
                    of.rewritten(counters, renumbered).div_rem(*divisor as usize).0.div_rem(*size as usize).1
                }
                &Atom::Value { value, size } => Self::atom(Atom::Value { value: renumbered(value), size }),
            };
            sum.plus(&term, *factor)
        })
    }

    /// Calls `visit` on every atom, also those inside digits.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        for (atom, _) in &self.terms {
            visit(atom);
            if let Atom::Digit { of, .. } = atom {
                of.visit(visit);
            }
        }
    }

    pub fn depends_on(&self, counter: usize) -> bool {
        let mut depends = false;
        self.visit(&mut |atom| depends |= matches!(*atom, Atom::Axis { axis, .. } if axis == counter));
        depends
    }

    /// What it grows by when `counter` grows by one, if that is the same everywhere.
    pub fn slope(&self, counter: usize) -> Option<i64> {
        let is_counter = |atom: &Atom| matches!(*atom, Atom::Axis { axis, .. } if axis == counter);
        let is_in_digit = |(atom, _): &(Atom, i64)| matches!(atom, Atom::Digit { of, .. } if of.depends_on(counter));
        let factor = self.terms.iter().find(|(atom, _)| is_counter(atom)).map_or(0, |&(_, factor)| factor);
        (!self.terms.iter().any(is_in_digit)).then_some(factor)
    }

    /// The kernel's values that it depends on.
    pub fn values(&self) -> SmallVec<[ValueId; 3]> {
        let mut values = SmallVec::new();
        self.visit(&mut |atom| {
            if let Atom::Value { value, .. } = atom {
                values.push(*value);
            }
        });
        values
    }

    pub fn evaluate(&self, axes: &[usize], computed: &impl Fn(ValueId) -> i64) -> i64 {
        self.terms.iter().fold(self.offset, |sum, (atom, factor)| {
            let value = match atom {
                Atom::Axis { axis, .. } => axes[*axis] as i64,
                Atom::Digit { of, divisor, size } => of.evaluate(axes, computed) / divisor % size,
                Atom::Value { value, .. } => computed(*value),
            };
            sum + value * factor
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn division_agrees_with_integers() {
        let a = Index::axis(0, 12);
        let b = Index::axis(1, 5);
        for (first, second, offset) in [(5, 1, 0), (8, 1, 3), (-6, 1, 66), (10, 2, 1), (1, 12, 0), (7, -1, 4)] {
            let index = Index::default().plus(&a, first).plus(&b, second).shifted(offset);
            for (outer, inner) in (1..14).flat_map(|outer| (1..8).map(move |inner| (outer, inner))) {
                let (quotient, remainder) = index.div_rem(outer);
                let (high, low) = quotient.div_rem(inner);
                for axes in (0..60).map(|i| [i / 5, i % 5]) {
                    let at = |index: &Index| index.evaluate(&axes, &|_| 0) as usize;
                    let value = at(&index);
                    assert_eq!(
                        [at(&high), at(&low), at(&remainder)],
                        [value / outer / inner, value / outer % inner, value % outer]
                    );
                }
            }
        }
    }

    #[test]
    fn a_view_and_its_inverse_cancel() {
        let flat = Index::axis(1, 7).plus(&Index::axis(0, 30), 7);
        let there = flat.through(&View::Permute([2, 0, 1][..].into()), &[7, 5, 6], &[5, 6, 7]);
        assert_ne!(there, flat);
        assert_eq!(there.through(&View::Permute([1, 2, 0][..].into()), &[5, 6, 7], &[7, 5, 6]), flat);
    }
}
