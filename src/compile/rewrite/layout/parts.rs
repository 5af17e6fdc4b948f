//! Where the channels of a tensor are, whatever shape it has.
//!
//! A norm or a pool reshapes an image, so its channels need not be an axis. They stay one digit of the row-major position.

use crate::base::{Shape, shape};

/// A tensor whose elements are in the order `[outer, count, inner]` is stored as `[outer, inner, count]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Channels {
    pub count: usize,
    pub inner: usize,
}

impl Channels {
    pub fn of_image([_, count, height, width]: [usize; 4]) -> Self {
        Self { count, inner: height * width }
    }

    /// Whether storing them last moves any element.
    pub fn are_moved(self) -> bool {
        self.count > 1 && self.inner > 1
    }
}

/// A factor of the size of an axis.
#[derive(Clone, Copy, PartialEq)]
struct AxisPart {
    axis: usize,
    size: usize,
    is_channel: bool,
}

/// The axes of a tensor, cut at both ends of the channels' digit. Each axis has one to three parts.
///
/// The stored tensor has an axis for each part: first those that are no channels, and then the others.
#[derive(Clone)]
pub(super) struct Parts(Vec<AxisPart>);

impl Parts {
    /// It is `None` if a cut does not divide its axis.
    pub fn new(sizes: &[usize], Channels { count, inner }: Channels) -> Option<Self> {
        let mut parts = Vec::new();
        for (axis, (&size, stride)) in sizes.iter().zip(shape::strides(sizes)).enumerate() {
            let mut above = size * stride;
            for cut in [count * inner, inner] {
                if (stride + 1..above).contains(&cut) {
                    (above.is_multiple_of(cut) && cut.is_multiple_of(stride)).then_some(())?;
                    parts.push(AxisPart { axis, size: above / cut, is_channel: cut == inner });
                    above = cut;
                }
            }
            let is_channel = size > 1 && (inner..count * inner).contains(&stride);
            parts.push(AxisPart { axis, size: above / stride, is_channel });
        }
        (parts.len() <= shape::MAX_RANK).then_some(Self(parts))
    }

    /// The inverse of [`new`](Self::new), unless another part has come between the channels'.
    pub fn channels(&self) -> Option<Channels> {
        let moving = || self.0.iter().rev().filter(|part| part.size > 1);
        let inner = moving().take_while(|part| !part.is_channel).map(|part| part.size).product();
        let count = moving().filter(|part| part.is_channel).map(|part| part.size).product();
        let mut outer = moving().skip_while(|part| !part.is_channel).skip_while(|part| part.is_channel);
        outer.all(|part| !part.is_channel).then_some(Channels { count, inner })
    }

    /// The parts in the stored order, each with its number in the tensor's own order.
    fn stored(&self) -> impl Iterator<Item = (usize, &AxisPart)> {
        [false, true]
            .into_iter()
            .flat_map(|last| self.0.iter().enumerate().filter(move |(_, part)| part.is_channel == last))
    }

    pub fn shape(&self) -> Shape {
        self.0.iter().map(|part| part.size).collect()
    }

    pub fn stored_shape(&self) -> Shape {
        self.stored().map(|(_, part)| part.size).collect()
    }

    /// The permutation from [`shape`](Self::shape) to [`stored_shape`](Self::stored_shape).
    pub fn stored_order(&self) -> Shape {
        self.stored().map(|(number, _)| number).collect()
    }

    /// The stored axes that hold parts of `axes`, among the channels or among the others. They are neighbours.
    pub fn stored_axes(&self, axes: &std::ops::Range<usize>, is_channel: bool) -> Option<std::ops::Range<usize>> {
        let is_wanted = |(_, part): (usize, &AxisPart)| axes.contains(&part.axis) && part.is_channel == is_channel;
        let first = self.stored().position(is_wanted)?;
        Some(first..first + self.stored().filter(|&part| is_wanted(part)).count())
    }

    /// The stored axis that holds all of `axis`.
    pub fn stored_axis(&self, axis: usize) -> Option<usize> {
        let mut found = self.stored().enumerate().filter(|(_, (_, part))| part.axis == axis);
        found.next().filter(|_| found.next().is_none()).map(|(stored, _)| stored)
    }

    /// The parts of a tensor of `sizes`. An axis of several parts has to keep its size, or get the size 1.
    pub fn resized(&self, sizes: &[usize]) -> Self {
        let resized = |&part: &AxisPart| {
            let is_whole = self.0.iter().filter(|other| other.axis == part.axis).count() == 1;
            AxisPart { size: if is_whole || sizes[part.axis] == 1 { sizes[part.axis] } else { part.size }, ..part }
        };
        Self(self.0.iter().map(resized).collect())
    }

    /// The parts after the axes are put in `order`, and the same permutation of the stored axes. It leaves out parts of
    /// size 1, so that moving only those is no permutation.
    pub fn permuted(&self, order: &[usize]) -> (Self, Shape, Shape) {
        let moving = Self(self.0.iter().copied().filter(|part| part.size > 1).collect());
        let numbers = Vec::from_iter(order.iter().flat_map(|&axis| {
            moving.0.iter().enumerate().filter(move |(_, part)| part.axis == axis).map(|(number, _)| number)
        }));
        let result = Self(numbers.iter().map(|&number| moving.0[number]).collect());
        let before = moving.stored_order();
        let stored = result.stored().filter_map(|(number, _)| before.iter().position(|&old| old == numbers[number]));
        let stored = stored.collect();
        (result, moving.stored_shape(), stored)
    }
}
