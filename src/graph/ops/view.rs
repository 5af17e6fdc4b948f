//! Ops that rearrange elements. They move no data unless a matmul needs them to.

use std::ops::Bound;

use crate::base::{Bounds, Dim, Dims, IntoShape, Shape};
use crate::graph::record::legal_count;
use crate::graph::tensor::axis_among;
use crate::graph::{Mistake, Op, Recorded, Tensor, View};

impl Tensor<'_> {
    fn viewed(self, view: View, shape: &[usize]) -> Recorded<Self> {
        self.graph().push(Op::View(view), self.dtype(), shape, &[self])
    }

    pub(crate) fn reshape_to(self, shape: &[usize]) -> Recorded<Self> {
        let dims = self.dims()?;
        if legal_count(shape)? != self.numel() {
            return Err(Mistake::shape(format!("a shape with the {} elements of {dims:?}", self.numel()), shape)
                .advise("write -1 for the size that is to be worked out"));
        }
        if *dims == *shape { Ok(self) } else { self.viewed(View::Reshape, shape) }
    }

    pub(crate) fn expand_to(self, shape: &[usize]) -> Recorded<Self> {
        let dims = self.dims()?;
        legal_count(shape)?;
        if crate::base::shape::broadcast(&dims, shape).as_deref() != Some(shape) {
            return Err(Mistake::shape(format!("a shape that broadcasts to {shape:?}"), &dims));
        }
        let padded: Shape = std::iter::repeat_n(1, shape.len() - dims.len()).chain(dims).collect();
        let aligned = self.reshape_to(&padded)?;
        if *padded == *shape { Ok(aligned) } else { aligned.viewed(View::Broadcast, shape) }
    }

    /// `len` elements along `axis`, from `start` and `step` apart. The caller has checked the bounds.
    pub(crate) fn strided(self, axis: usize, start: usize, len: usize, step: i64) -> Recorded<Self> {
        let mut shape = self.dims()?;
        let start = if len == 0 { 0 } else { start };
        let step = if len <= 1 { 1 } else { step };
        if len == shape[axis] && step == 1 {
            return Ok(self);
        }
        shape[axis] = len;
        self.viewed(View::Slice { axis, start, step }, &shape)
    }

    /// The same elements in another shape. One size may be -1, and is then worked out.
    #[track_caller]
    #[doc(alias = "view")]
    pub fn reshape(self, shape: impl Dims) -> Self {
        let sizes = shape.to_vec_i64();
        self.graph().call("reshape", || self.reshape_to(&resolve(&sizes, self.inspect(|node| node.count())?)?))
    }

    /// Merges the axes from `first` to the last into one.
    #[track_caller]
    pub fn flatten(self, first: impl Dim) -> Self {
        self.graph().call("flatten", || {
            let dims = self.dims()?;
            let (kept, merged) = dims.split_at(axis_among(first, dims.len().max(1))?);
            self.reshape_to(&[kept, &[merged.iter().product()]].concat())
        })
    }

    /// Splits one axis into several. One size may be -1.
    #[track_caller]
    pub fn unflatten(self, axis: impl Dim, sizes: impl Dims) -> Self {
        let sizes = sizes.to_vec_i64();
        self.graph().call("unflatten", || {
            let dims = self.dims()?;
            let axis = self.axis(axis)?;
            let sizes = resolve(&sizes, dims[axis])?;
            if legal_count(&sizes)? != dims[axis] {
                return Err(Mistake::shape(format!("sizes whose product is {}", dims[axis]), &sizes));
            }
            self.reshape_to(&[&dims[..axis], &sizes, &dims[axis + 1..]].concat())
        })
    }

    /// Inserts an axis of size 1, which becomes axis `axis`.
    #[track_caller]
    pub fn unsqueeze(self, axis: impl Dim) -> Self {
        self.graph().call("unsqueeze", || {
            let mut dims = self.dims()?;
            dims.insert(axis_among(axis, dims.len() + 1)?, 1);
            self.reshape_to(&dims)
        })
    }

    /// Removes an axis, which must have size 1.
    #[track_caller]
    pub fn squeeze(self, axis: impl Dim) -> Self {
        self.graph().call("squeeze", || {
            let mut dims = self.dims()?;
            let axis = self.axis(axis)?;
            if dims[axis] != 1 {
                return Err(Mistake::shape(format!("size 1 on axis {axis}"), &dims));
            }
            dims.remove(axis);
            self.reshape_to(&dims)
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this tensor.
    #[track_caller]
    pub fn permute(self, order: impl Dims) -> Self {
        self.graph().call("permute", || {
            let dims = self.dims()?;
            let order = self.distinct_axes(order)?;
            if order.len() != dims.len() {
                return Err(Mistake::argument(format!("{order:?} does not list all {} axes", dims.len())));
            }
            if order.is_sorted() { Ok(self) } else { self.graph().apply(Op::View(View::Permute(order)), &[self]) }
        })
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(self, first: impl Dim, second: impl Dim) -> Self {
        self.graph().call("transpose", || {
            let mut order: Vec<usize> = (0..self.ndim()).collect();
            order.swap(self.axis(first)?, self.axis(second)?);
            Ok(self.permute(order))
        })
    }

    /// Swaps the last two axes. A tensor with fewer stays as it is.
    #[track_caller]
    pub fn t(self) -> Self {
        self.graph().call("t", || Ok(if self.ndim() < 2 { self } else { self.transpose(-2, -1) }))
    }

    /// Repeats axes of size 1, and adds leading axes, to reach `shape`.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl IntoShape) -> Self {
        let shape = shape.into_shape();
        self.graph().call("broadcast_to", || self.expand_to(&shape))
    }

    /// Like [`broadcast_to`](Self::broadcast_to), but a size of -1 keeps that axis as it is.
    #[track_caller]
    pub fn expand(self, shape: impl Dims) -> Self {
        let sizes = shape.to_vec_i64();
        self.graph().call("expand", || {
            let dims = self.dims()?;
            let shape = sizes.iter().enumerate().map(|(axis, &size)| match size {
                -1 => (axis + dims.len()).checked_sub(sizes.len()).map(|own| dims[own]),
                _ => usize::try_from(size).ok(),
            });
            let shape: Option<Shape> = shape.collect();
            self.expand_to(&shape.ok_or_else(|| Mistake::argument(format!("{dims:?} cannot expand to {sizes:?}")))?)
        })
    }

    /// A range of one axis, such as `1..`, `..-1` or `(1, -1)`. A negative bound counts from the end,
    /// and a range that leaves the axis is a mistake.
    #[track_caller]
    pub fn slice(self, axis: impl Dim, range: impl Bounds) -> Self {
        self.graph().call("slice", || Ok(self.slice_step(axis, range, 1)))
    }

    /// Every `step`-th element of a [`slice`](Self::slice), starting with its first.
    #[track_caller]
    pub fn slice_step(self, axis: impl Dim, range: impl Bounds, step: usize) -> Self {
        self.graph().call("slice_step", || {
            let axis = self.axis(axis)?;
            let size = self.dims()?[axis] as i64;
            let (start, end) = range.to_bounds();
            let start = match start {
                Bound::Included(start) => from_either_end(start, size),
                Bound::Excluded(before) => from_either_end(before, size).saturating_add(1),
                Bound::Unbounded => 0,
            };
            let end = match end {
                Bound::Included(last) => from_either_end(last, size).saturating_add(1),
                Bound::Excluded(end) => from_either_end(end, size),
                Bound::Unbounded => size,
            };
            if start < 0 || start > end || end > size {
                return Err(Mistake::argument(format!(
                    "{start}..{end} is not a range within axis {axis}, of size {size}"
                )));
            }
            if step == 0 {
                return Err(Mistake::argument("the step is 0"));
            }
            self.strided(axis, start as usize, ((end - start) as usize).div_ceil(step), step.to_i64())
        })
    }

    /// `len` elements of one axis, from `start`.
    #[track_caller]
    pub fn narrow(self, axis: impl Dim, start: impl Dim, len: usize) -> Self {
        self.graph().call("narrow", || {
            let size = self.size(axis) as i64;
            match from_either_end(start, size) {
                start @ 0.. => Ok(self.slice(axis, start..start.saturating_add(len.to_i64()))),
                _ => Err(Mistake::argument(format!("position {} is outside an axis of size {size}", start.to_i64()))),
            }
        })
    }

    /// One position of an axis, which is removed.
    #[track_caller]
    pub fn select(self, axis: impl Dim, position: impl Dim) -> Self {
        self.graph().call("select", || Ok(self.narrow(axis, position, 1).squeeze(axis)))
    }

    /// Reverses the order of elements along each of `axes`.
    #[track_caller]
    pub fn flip(self, axes: impl Dims) -> Self {
        self.graph().call("flip", || {
            let dims = self.dims()?;
            let mut axes = self.distinct_axes(axes)?.into_iter();
            axes.try_fold(self, |x, axis| x.strided(axis, dims[axis].saturating_sub(1), dims[axis], -1))
        })
    }

    /// The numbers of `axes`, in the given order. None may repeat.
    pub(super) fn distinct_axes(self, axes: impl Dims) -> Recorded<Shape> {
        let mut numbers = Shape::new();
        for axis in axes.to_vec_i64() {
            let number = self.axis(axis)?;
            if numbers.contains(&number) {
                return Err(Mistake::argument(format!("axis {number} is listed twice")));
            }
            numbers.push(number);
        }
        Ok(numbers)
    }
}

fn from_either_end(position: impl Dim, size: i64) -> i64 {
    match position.to_i64() {
        position @ 0.. => position,
        position => position + size,
    }
}

/// Replaces a size of -1 by the one that makes `count` elements.
fn resolve(sizes: &[i64], count: usize) -> Recorded<Shape> {
    let mut shape: Shape = sizes.iter().map(|&size| usize::try_from(size).unwrap_or(1)).collect();
    let known = legal_count(&shape)?;
    let open: Vec<_> = (0..sizes.len()).filter(|&axis| sizes[axis] < 0).collect();
    match open[..] {
        [] => {}
        [axis] if sizes[axis] == -1 && known != 0 && count.is_multiple_of(known) => shape[axis] = count / known,
        [axis] if sizes[axis] == -1 => {
            return Err(Mistake::shape(format!("a number of elements that decides the -1 in {sizes:?}"), &[count]));
        }
        _ => return Err(Mistake::argument(format!("{sizes:?} may hold one -1, and no other negative size"))),
    }
    Ok(shape)
}
