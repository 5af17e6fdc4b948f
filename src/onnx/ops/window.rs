//! The windows of a convolution or a pool.

use super::Call;
use crate::graph::{Graph, MAX_SPACING, Mistake, Recorded, Tensor};

/// The windows along one axis. Tap `t` of window `w` is at `w * stride + t * dilation - before`.
#[derive(Clone, Copy)]
pub(super) struct Windows {
    pub size: i64,
    pub count: usize,
    pub taps: usize,
    pub stride: i64,
    pub dilation: i64,
    /// The padding at the two ends.
    pub before: i64,
    pub after: i64,
}

impl Windows {
    /// For each axis of `[batch, channels, ..]` after the first two.
    pub fn of(c: &Call<'_, '_>, dims: &[usize], kernel: &[i64]) -> Recorded<Vec<Self>> {
        let rank = kernel.len();
        if rank == 0 || dims.len() != rank + 2 {
            return Err(Mistake::shape(format!("a batch, channels and {} more axes", rank.max(1)), dims));
        }
        let checked = |name: &str, given: &[i64], len: usize, least: i64| {
            if given.len() != len || given.iter().any(|value| !(least..=MAX_SPACING as i64).contains(value)) {
                return Err(Mistake::argument(format!("{name} has to be {len} numbers from {least} to {MAX_SPACING}")));
            }
            Ok(given.to_vec())
        };
        let setting =
            |name, len, least| c.ints(name)?.map_or(Ok(vec![least; len]), |given| checked(name, given, len, least));
        let kernel = checked("the kernel", kernel, rank, 1)?;
        let pads = setting("pads", 2 * rank, 0)?;
        let strides = setting("strides", rank, 1)?;
        let dilations = setting("dilations", rank, 1)?;
        let padding = c.word("auto_pad")?;
        let rounds_up = c.flag("ceil_mode", false)?;
        let along = |axis: usize| {
            let size = dims[2 + axis] as i64;
            let stride = strides[axis];
            let dilation = dilations[axis];
            let span = (kernel[axis] - 1) * dilation + 1;
            let to_keep_size = ((size - 1) / stride * stride + span - size).max(0);
            let (before, after) = match padding {
                "NOTSET" => (pads[axis], pads[rank + axis]),
                "VALID" => (0, 0),
                "SAME_UPPER" => (to_keep_size / 2, to_keep_size - to_keep_size / 2),
                _ => (to_keep_size - to_keep_size / 2, to_keep_size / 2),
            };
            let mut count = (size + before + after - span).div_euclid(stride) + 1;
            // Rounding up adds a window that reaches past the padding, if it starts before the input's end.
            if rounds_up && padding == "NOTSET" {
                count = (size + before + after - span + stride - 1).div_euclid(stride) + 1;
                count -= i64::from((count - 1) * stride >= size + before);
            }
            if count < 1 || size == 0 {
                return Err(Mistake::shape(format!("room for a kernel of {kernel:?}"), dims));
            }
            Ok(Self { size, count: count as usize, taps: kernel[axis] as usize, stride, dilation, before, after })
        };
        (0..rank).map(along).collect()
    }

    /// The position of each tap, as `[windows, taps]`.
    pub fn positions(self, graph: &Graph) -> Tensor<'_> {
        graph.arange(self.count).unsqueeze(1) * self.stride + graph.arange(self.taps) * self.dilation - self.before
    }

    /// Which taps are not in the padding.
    pub fn inside(self, graph: &Graph) -> Tensor<'_> {
        let positions = self.positions(graph);
        positions.ge(0) & positions.lt(self.size)
    }

    /// Turns an axis of `x` into `[windows, taps]`, with the elements at these positions.
    pub fn take<'g>(self, x: Tensor<'g>, axis: usize, positions: Tensor<'g>) -> Recorded<Tensor<'g>> {
        Ok(x.pick(axis, positions.clamp(0, self.size - 1).flatten(0))?.unflatten(axis, (self.count, self.taps)))
    }

    /// [`take`](Self::take) for the taps' own positions, with zeros for the padding.
    pub fn unfold<'g>(self, x: Tensor<'g>, axis: usize) -> Recorded<Tensor<'g>> {
        let all = self.take(x, axis, self.positions(x.graph()))?;
        Ok(aligned(self.inside(x.graph()), all, axis).if_else(all, 0))
    }
}

/// Adds last axes to `part`, so that its first lines up with `axis` of `whole`.
pub(super) fn aligned<'g>(part: Tensor<'g>, whole: Tensor<'g>, axis: usize) -> Tensor<'g> {
    (axis + part.ndim()..whole.ndim()).fold(part, |part, _| part.unsqueeze(-1))
}
