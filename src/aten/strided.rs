//! Turns sizes and strides back into reshapes, slices, permutes and broadcasts, which the compiler can see through.
//!
//! The axes of nearly every view are *nested*: one step along an axis passes all that the axes of smaller stride reach.
//! The buffer can then be reshaped so that each axis of the view is a slice of one axis. Any other view, such as the
//! overlapping windows of `unfold`, is a gather.

use std::cmp::Reverse;

use super::program::StridedView;
use crate::base::{DType, gcd, shape};
use crate::graph::{Merge, Op, Recorded, Tensor};

/// All elements of a buffer: a tensor with no axis of size 1, and the stride of each of its axes in memory.
///
/// It keeps the order of axes that the op which wrote it had, so that a reader of the same view needs no permute.
#[derive(Clone)]
pub(super) struct Contents<'g> {
    tensor: Tensor<'g>,
    strides: Vec<usize>,
}

/// `len` elements of an axis of `size`.
#[derive(Clone, Copy)]
struct AxisSlice {
    size: usize,
    start: usize,
    len: usize,
    step: usize,
}

/// The order that puts these strides from the largest to the smallest.
fn memory_order(strides: &[usize]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..strides.len());
    order.sort_by_key(|&axis| Reverse(strides[axis]));
    order
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
    inverse
}

impl StridedView {
    /// The sizes and the strides of the axes along which the position in memory changes.
    fn moving_axes(&self) -> (Vec<usize>, Vec<usize>) {
        self.shape.iter().zip(&self.strides).filter(|&(&size, &stride)| size > 1 && stride > 0).unzip()
    }

    /// If the view is nested in a buffer of `count` elements: its slice of each axis of the reshaped buffer, outermost first.
    fn nested_slices(&self, count: usize) -> Option<Vec<AxisSlice>> {
        let (sizes, strides) = self.moving_axes();
        let mut reach: usize = sizes.iter().zip(&strides).map(|(size, stride)| (size - 1) * stride).sum();
        let mut remaining = count;
        let mut offset = self.offset;
        let mut slices = Vec::new();
        for axis in memory_order(&strides) {
            reach -= (sizes[axis] - 1) * strides[axis];
            let inner = gcd(remaining, strides[axis]);
            let slice = AxisSlice {
                size: remaining / inner,
                start: offset / inner,
                len: sizes[axis],
                step: strides[axis] / inner,
            };
            if offset % inner + reach >= inner || slice.start + (slice.len - 1) * slice.step >= slice.size {
                return None;
            }
            slices.push(slice);
            remaining = inner;
            offset %= inner;
        }
        slices.extend((remaining > 1).then_some(AxisSlice { size: remaining, start: offset, len: 1, step: 1 }));
        Some(slices)
    }

    /// The position in the buffer of each element along the moving axes, as one list.
    fn positions<'g>(&self, like: Tensor<'g>) -> Tensor<'g> {
        let graph = like.graph();
        let (sizes, strides) = self.moving_axes();
        let first = graph.full(DType::I64, [], self.offset as i64);
        let along = |outer: Tensor<'g>, (&size, &stride)| outer.unsqueeze(-1) + graph.arange(size) * stride as i64;
        sizes.iter().zip(&strides).fold(first, along).flatten(0)
    }
}

impl<'g> Contents<'g> {
    pub fn row_major(tensor: Tensor<'g>) -> Self {
        let shape = Vec::from_iter(tensor.shape().into_iter().filter(|&size| size != 1));
        Self { strides: shape::strides(&shape).to_vec(), tensor: tensor.reshape(shape) }
    }

    /// The contents after `value` is written to `view`, if that view has each of the buffer's `count` elements once.
    pub fn covering(view: &StridedView, count: usize, value: Tensor<'g>) -> Recorded<Option<Self>> {
        let (sizes, strides) = view.moving_axes();
        let is_whole = |slices: Vec<AxisSlice>| slices.iter().all(|slice| slice.len == slice.size);
        if value.numel() != count || !view.nested_slices(count).is_some_and(is_whole) {
            return Ok(None);
        }
        Ok(Some(Self { tensor: value.reshape_to(&sizes)?, strides }))
    }

    pub fn in_memory_order(&self) -> Tensor<'g> {
        self.tensor.permute(memory_order(&self.strides))
    }

    pub fn read(&self, view: &StridedView) -> Recorded<Tensor<'g>> {
        let (sizes, strides) = view.moving_axes();
        let own = self.tensor.dims()?;
        let same_axis =
            |axis: usize| (0..own.len()).find(|&each| (own[each], self.strides[each]) == (sizes[axis], strides[axis]));
        let order: Option<Vec<_>> = (0..sizes.len()).map(same_axis).collect();
        let moving = match (order, view.nested_slices(self.tensor.numel())) {
            (Some(order), Some(_)) if order.len() == own.len() => self.tensor.permute(order),
            (_, Some(slices)) => {
                let order = memory_order(&strides);
                let split =
                    self.in_memory_order().reshape_to(&Vec::from_iter(slices.iter().map(|slice| slice.size)))?;
                let sliced = slices.iter().enumerate().try_fold(split, |x, (axis, slice)| slice.of(x, axis))?;
                sliced.reshape_to(&Vec::from_iter(order.iter().map(|&axis| sizes[axis])))?.permute(inverse(&order))
            }
            (_, None) => self.in_memory_order().flatten(0).gather_unchecked(0, view.positions(self.tensor))?,
        };
        let unbroadcast =
            view.shape.iter().zip(&view.strides).map(|(&size, &stride)| if stride == 0 { 1 } else { size });
        moving.reshape_to(&Vec::from_iter(unbroadcast))?.expand_to(&view.shape)
    }

    /// The contents after `value` is written to a part of them.
    pub fn with(&self, view: &StridedView, value: Tensor<'g>) -> Recorded<Self> {
        let (sizes, strides) = view.moving_axes();
        // All copies along a broadcast axis go to one place.
        let broadcast = (0..view.shape.len()).filter(|&axis| view.strides[axis] == 0);
        let value = broadcast.fold(value, |value, axis| value.slice(axis, -1..)).reshape_to(&sizes)?;
        let old = self.in_memory_order();
        let new = match view.nested_slices(old.numel()) {
            Some(slices) => {
                let split = old.reshape_to(&Vec::from_iter(slices.iter().map(|slice| slice.size)))?;
                let part = value.permute(memory_order(&strides));
                replaced(split, &slices, 0, part.reshape_to(&Vec::from_iter(slices.iter().map(|slice| slice.len)))?)?
            }
            None => old.flatten(0).merged(0, view.positions(old), value.flatten(0), Merge::Last)?,
        };
        Ok(Self::row_major(new))
    }
}

impl AxisSlice {
    fn of(self, x: Tensor<'_>, axis: usize) -> Recorded<Tensor<'_>> {
        x.strided(axis, self.start, self.len, self.step as i64)
    }
}

/// `base` with `value` in place of its slices on `axis` and all later axes.
fn replaced<'g>(base: Tensor<'g>, slices: &[AxisSlice], axis: usize, value: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let Some(&slice) = slices.get(axis) else { return Ok(value) };
    with_slice(base, axis, slice.start, slice.step, replaced(slice.of(base, axis)?, slices, axis + 1, value)?)
}

/// `base` with `part` in place of every `step`-th element of `axis`, from `start` on.
pub(super) fn with_slice<'g>(
    base: Tensor<'g>,
    axis: usize,
    start: usize,
    step: usize,
    part: Tensor<'g>,
) -> Recorded<Tensor<'g>> {
    let graph = base.graph();
    let len = part.size(axis);
    if len == base.size(axis) {
        return Ok(part);
    }
    if step == 1 || len <= 1 {
        let start = graph.full(DType::I64, [], start as i64);
        return graph.apply(Op::SliceScatter { axis }, &[base, part, start]);
    }
    let offsets = base.positions(axis)? - start as i64;
    let is_new = offsets.ge(0) & offsets.lt((len * step) as i64) & (offsets % step as i64).eq(0);
    Ok(is_new.if_else(part.gather_unchecked(axis, offsets.flatten(0).floor_divide(step as i64))?, base))
}
