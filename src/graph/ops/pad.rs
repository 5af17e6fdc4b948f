//! Padding with a tensor's own elements. Both it and its gradient are gathers, which fuse.

use crate::base::Dim;
use crate::graph::{Mistake, Recorded, Tensor};

/// What lies past the ends of an axis.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PadMode {
    Reflect,
    Replicate,
    Circular,
}

impl PadMode {
    /// The most padding at one end that takes no element twice, unless it is the end itself.
    fn limit(self, size: usize) -> usize {
        match self {
            Self::Reflect => size.saturating_sub(1),
            Self::Replicate => usize::MAX,
            Self::Circular => size,
        }
    }

    /// Adds the gradient of the padding to that of the elements which it copies.
    fn backward(self, gradient: Tensor<'_>, axis: usize, before: usize, size: usize) -> Recorded<Tensor<'_>> {
        let after = gradient.size(axis) - before - size;
        let last = size as i64 - 1;
        gradient.widened(|gradient| {
            let mut sum = gradient.narrow(axis, before, size);
            let own = sum.positions(axis)?;
            for (is_start, start, len) in [(true, 0, before), (false, before + size, after)] {
                if len == 0 {
                    continue;
                }
                let margin = gradient.narrow(axis, start, len);
                // Where each element's copy is in the margin.
                let copy = match (self, is_start) {
                    (Self::Replicate, _) => {
                        sum += own.eq(if is_start { 0 } else { last }).if_else(margin.sum_keepdim(axis), 0);
                        continue;
                    }
                    (Self::Reflect, true) => -own + len as i64,
                    (Self::Reflect, false) => -own + (last - 1),
                    (Self::Circular, true) => own - (size - len) as i64,
                    (Self::Circular, false) => own,
                };
                sum += (copy.ge(0) & copy.lt(len as i64)).if_else(margin.gather_unchecked(axis, copy.flatten(0))?, 0);
            }
            Ok(sum)
        })
    }
}

impl Tensor<'_> {
    /// Pads one axis with its mirror image, without repeating the ends: `c b | a b c | b a`. Each amount is less
    /// than the axis's size. It is PyTorch's `pad` in its `reflect` mode.
    #[track_caller]
    pub fn pad_reflect(self, axis: impl Dim, before: usize, after: usize) -> Self {
        self.graph().call("pad_reflect", || self.padded_once(self.axis(axis)?, before, after, PadMode::Reflect))
    }

    /// Pads one axis with copies of its ends: `a a | a b c | c c`. It is PyTorch's `pad` in its `replicate` mode.
    #[track_caller]
    pub fn pad_replicate(self, axis: impl Dim, before: usize, after: usize) -> Self {
        self.graph().call("pad_replicate", || self.padded_once(self.axis(axis)?, before, after, PadMode::Replicate))
    }

    /// Pads each end of one axis with the other: `b c | a b c | a b`. Each amount is at most the axis's size. It is
    /// PyTorch's `pad` in its `circular` mode.
    #[track_caller]
    pub fn pad_circular(self, axis: impl Dim, before: usize, after: usize) -> Self {
        self.graph().call("pad_circular", || self.padded_once(self.axis(axis)?, before, after, PadMode::Circular))
    }

    fn padded_once(self, axis: usize, before: usize, after: usize, mode: PadMode) -> Recorded<Self> {
        let size = self.size(axis);
        let limit = mode.limit(size);
        if before.max(after) > limit {
            return Err(Mistake::argument(format!(
                "the padding {} is more than {limit}, the most for an axis of size {size}",
                before.max(after)
            )));
        }
        self.padded(axis, before, after, mode)
    }

    /// Pads by any amounts: the reflection or the wrapping goes on as often as needed.
    pub(crate) fn padded(self, axis: usize, before: usize, after: usize, mode: PadMode) -> Recorded<Self> {
        let size = self.dims()?[axis];
        if before.max(after) == 0 {
            return Ok(self);
        }
        if size == 0 {
            return Err(Mistake::shape(format!("elements on axis {axis} to pad it with"), &self.dims()?));
        }
        let last = size as i64 - 1;
        let positions = self.graph().arange(size.saturating_add(before).saturating_add(after)) - before.to_i64();
        let is_single_pass = before.max(after) <= mode.limit(size);
        let sources = match mode {
            // The gather clamps them too, but its gradient would not.
            PadMode::Replicate => positions.clamp(0, last),
            PadMode::Circular => positions % size as i64,
            PadMode::Reflect if is_single_pass => -(positions.abs() - last).abs() + last,
            PadMode::Reflect => -(positions % (2 * last).max(1) - last).abs() + last,
        };
        let result = self.gather_unchecked(axis, sources)?;
        if !is_single_pass || !self.dtype().is_float() {
            return Ok(result);
        }
        Ok(result.with_grad([self], move |gradient, _, _| {
            [gradient.graph().call("pad", || mode.backward(gradient, axis, before, size))]
        }))
    }
}
