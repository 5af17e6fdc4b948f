//! Which of a fused kernel's loads and stores can be vectors of up to 16 bytes.
//!
//! A thread takes a vector of neighbouring elements at a time: of a lane in a row kernel, and of the points otherwise.

use crate::base::shape::Lanes;
use crate::compile::{Atom, Expr, FusedKernel, Index, POINT, Param, STEP, VECTOR_BYTES};

/// With vectors, a column kernel has up to 1,024 partial results of each reduction, in 48 KiB of shared memory.
const MAX_REDUCED_BYTES: usize = 48;

/// The loop counter that vectors lie along.
pub(super) fn vector_counter(lanes: Lanes) -> usize {
    if lanes.len > 1 && lanes.inner == 1 { STEP } else { POINT }
}

/// How an index moves within a vector.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AccessPattern {
    /// Not at all.
    Broadcast,
    /// By one at each element, from a multiple of the vector's width.
    Contiguous,
    /// In any other way.
    Strided,
}

pub(super) struct Vectorizer<'a> {
    kernel: &'a FusedKernel,
    width: i64,
    /// For each value, whether it is the same throughout a vector.
    is_invariant: Vec<bool>,
}

impl<'a> Vectorizer<'a> {
    pub fn new(kernel: &'a FusedKernel, width: usize) -> Self {
        let mut vectorizer = Self { kernel, width: width as i64, is_invariant: Vec::new() };
        for value in &kernel.values {
            vectorizer.is_invariant.push(match value.expr.index() {
                Some(index) => vectorizer.of_index(index) == AccessPattern::Broadcast,
                None if matches!(value.expr, Expr::Reduce(..)) => vector_counter(kernel.lanes) == STEP,
                None => value.expr.operands().iter().all(|&operand| vectorizer.is_invariant[operand]),
            });
        }
        vectorizer
    }

    /// The widest vector, of at most `max` elements, that divides `extent`, fits [`VECTOR_BYTES`] and makes most of the
    /// kernel's traffic contiguous.
    pub fn choose_width(kernel: &FusedKernel, extent: usize, max: usize) -> usize {
        let lanes = kernel.lanes;
        let accesses: Vec<_> = kernel.accesses().filter(|&(param, _)| kernel.accumulator != Some(param)).collect();
        let column_reductions =
            kernel.values.iter().filter(|value| lanes.inner > 1 && matches!(value.expr, Expr::Reduce(..)));
        let reduced_sizes = column_reductions.map(|value| value.dtype.size());
        if reduced_sizes.clone().sum::<usize>() > MAX_REDUCED_BYTES {
            return 1;
        }
        let pays = |&width: &usize| {
            let vectorizer = Vectorizer::new(kernel, width);
            let mut widest = reduced_sizes.clone().max().unwrap_or(0);
            let mut contiguous_less_strided = 0_i128;
            for &(param, index) in &accesses {
                let size = kernel.params[param].dtype().size();
                let bytes = i128::from(index.upper_bound() + 1).min(lanes.elements() as i128) * size as i128;
                match vectorizer.of_access(param, index) {
                    AccessPattern::Contiguous => {
                        widest = widest.max(size);
                        contiguous_less_strided += bytes;
                    }
                    AccessPattern::Strided => contiguous_less_strided -= bytes,
                    AccessPattern::Broadcast => {}
                }
            }
            contiguous_less_strided > 0 && widest * width <= VECTOR_BYTES
        };
        [8, 4, 2].into_iter().filter(|&width| width <= max && extent.is_multiple_of(width)).find(pays).unwrap_or(1)
    }

    pub fn is_vector(&self) -> bool {
        self.width > 1
    }

    pub fn of_access(&self, param: usize, index: &Index) -> AccessPattern {
        match (self.of_index(index), self.kernel.params[param]) {
            (AccessPattern::Contiguous, Param::Buffer { aligned: false, .. }) => AccessPattern::Strided,
            (pattern, _) => pattern,
        }
    }

    fn of_index(&self, index: &Index) -> AccessPattern {
        let mut moving_terms = 0;
        let mut is_aligned = index.offset() % self.width == 0;
        for (atom, factor) in index.terms() {
            match (self.of_atom(atom), factor) {
                (AccessPattern::Broadcast, _) => is_aligned &= factor % self.width == 0,
                (AccessPattern::Contiguous, 1) => moving_terms += 1,
                _ => return AccessPattern::Strided,
            }
        }
        match moving_terms {
            0 => AccessPattern::Broadcast,
            1 if is_aligned => AccessPattern::Contiguous,
            _ => AccessPattern::Strided,
        }
    }

    /// Whether `atom` is a digit of the position that cuts each vector into the same equal parts.
    pub fn splits_vector(&self, atom: &Atom) -> bool {
        let Atom::Digit { of, divisor, size } = atom else { return false };
        let period = divisor * if atom.wraps() { *size } else { 1 };
        self.is_vector() && self.width % period == 0 && self.of_index(of) == AccessPattern::Contiguous
    }

    pub fn of_atom(&self, atom: &Atom) -> AccessPattern {
        match atom {
            Atom::Axis { axis, .. } if *axis == vector_counter(self.kernel.lanes) => AccessPattern::Contiguous,
            Atom::Axis { .. } => AccessPattern::Broadcast,
            Atom::Value { value, .. } if self.is_invariant[*value] => AccessPattern::Broadcast,
            Atom::Value { .. } => AccessPattern::Strided,
            Atom::Digit { of, divisor, size } => match self.of_index(of) {
                AccessPattern::Contiguous if divisor % self.width == 0 => AccessPattern::Broadcast,
                AccessPattern::Contiguous if *divisor == 1 && size % self.width == 0 => AccessPattern::Contiguous,
                AccessPattern::Broadcast => AccessPattern::Broadcast,
                _ => AccessPattern::Strided,
            },
        }
    }
}
