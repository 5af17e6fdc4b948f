//! Static shapes and their limits.

use smallvec::SmallVec;

/// The size of each axis, outermost first. Elements are stored in row-major order.
pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The most axes that a tensor may have.
pub(crate) const MAX_RANK: usize = 16;

/// An element's row-major position fits in this many bits. The latch and the random generator pack other fields beside
/// it.
pub(crate) const POSITION_BITS: u32 = 40;

/// Whether a shape is within the limits. Empty axes count as 1, so that the element count of any subset of the axes
/// fits too.
pub(crate) fn is_legal(shape: &[usize]) -> bool {
    let product = shape.iter().try_fold(1_u64, |product, &size| product.checked_mul(size.max(1) as u64));
    shape.len() <= MAX_RANK && product.is_some_and(|product| product <= 1 << POSITION_BITS)
}

/// The number of elements of a legal shape.
pub(crate) fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// The row-major stride of each axis, in elements.
pub(crate) fn strides(shape: &[usize]) -> Shape {
    (0..shape.len()).map(|axis| count(&shape[axis + 1..])).collect()
}

/// The shape that NumPy's broadcasting gives two shapes, if they are compatible.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Shape> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |index| shape[index]);
    (0..rank)
        .map(|axis| match (size(a, axis), size(b, axis)) {
            (1, other) | (other, 1) => Some(other),
            (left, right) => (left == right).then_some(left),
        })
        .collect()
}

/// A shape viewed as `[outer, len, inner]`, where `len` merges the adjacent axes that an op runs along. Each `(outer,
/// inner)` pair is a point, with a lane of `len` elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lanes {
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl Lanes {
    pub fn across(shape: &[usize], axes: std::ops::Range<usize>) -> Self {
        Self { outer: count(&shape[..axes.start]), inner: count(&shape[axes.end..]), len: count(&shape[axes]) }
    }

    pub fn along(shape: &[usize], axis: usize) -> Self {
        Self::across(shape, axis..axis + 1)
    }

    /// The number of lanes, each of `len` elements.
    pub fn points(self) -> usize {
        self.outer * self.inner
    }

    pub fn elements(self) -> usize {
        self.points() * self.len
    }

    /// The row-major position of element `step` of lane `point`.
    #[inline]
    pub fn position(self, point: usize, step: usize) -> usize {
        (point / self.inner * self.len + step) * self.inner + point % self.inner
    }
}

/// The sizes as dumps show them, without a last axis of 1.
impl std::fmt::Display for Lanes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self { len: 1, .. } => write!(f, "{}", self.points()),
            Self { outer, len, inner: 1 } => write!(f, "{outer} x {len}"),
            Self { outer, len, inner } => write!(f, "{outer} x {len} x {inner}"),
        }
    }
}
