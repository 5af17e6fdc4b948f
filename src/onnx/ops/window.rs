//! The sliding windows of a convolution or a pool.

use super::NodeContext;
use crate::graph::{Graph, MAX_SPACING, Mistake, Recorded, Tensor};

pub(super) const AUTO_PAD: &[(&str, &[&str])] = &[("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])];

/// The windows along one axis. Element `k` of window `w` is at `w * stride + k * dilation - before`.
#[derive(Clone, Copy)]
pub(super) struct AxisWindows {
    /// The length of the input's axis.
    pub size: i64,
    /// The number of windows, which is the length of the output's axis.
    pub count: usize,
    pub kernel_size: usize,
    pub stride: i64,
    pub dilation: i64,
    /// The padding at the two ends.
    pub before: i64,
    pub after: i64,
}

fn checked(name: &str, given: &[i64], len: usize, min: i64) -> Recorded<Vec<i64>> {
    if given.len() != len || given.iter().any(|value| !(min..=MAX_SPACING as i64).contains(value)) {
        return Err(Mistake::argument(format!("{name} has to be {len} numbers from {min} to {MAX_SPACING}")));
    }
    Ok(given.to_vec())
}

/// An attribute of `len` numbers, each of which is at least `min`, and is that by default.
pub(super) fn setting(c: &NodeContext<'_, '_>, name: &str, len: usize, min: i64) -> Recorded<Vec<i64>> {
    c.ints(name)?.map_or(Ok(vec![min; len]), |given| checked(name, given, len, min))
}

impl AxisWindows {
    /// `kernel`, if it has a size for each spatial axis of `[batch, channels, ..]`.
    pub fn checked_kernel(dims: &[usize], kernel: &[i64]) -> Recorded<Vec<i64>> {
        let rank = kernel.len();
        if rank == 0 || dims.len() != rank + 2 {
            return Err(Mistake::shape(format!("a batch, channels and {} more axes", rank.max(1)), dims));
        }
        checked("the kernel", kernel, rank, 1)
    }

    /// The windows along each spatial axis of `[batch, channels, ..]`.
    pub fn of(c: &NodeContext<'_, '_>, dims: &[usize], kernel: &[i64]) -> Recorded<Vec<Self>> {
        let kernel = Self::checked_kernel(dims, kernel)?;
        let rank = kernel.len();
        let pads = setting(c, "pads", 2 * rank, 0)?;
        let strides = setting(c, "strides", rank, 1)?;
        let dilations = setting(c, "dilations", rank, 1)?;
        let padding = c.choice("auto_pad")?;
        let rounds_up = c.flag("ceil_mode", false)?;
        let windows_along = |axis: usize| {
            let size = dims[2 + axis] as i64;
            let stride = strides[axis];
            let dilation = dilations[axis];
            let span = (kernel[axis] - 1) * dilation + 1;
            let same_padding = ((size - 1) / stride * stride + span - size).max(0);
            let (before, after) = match padding {
                "NOTSET" => (pads[axis], pads[rank + axis]),
                "VALID" => (0, 0),
                "SAME_UPPER" => (same_padding / 2, same_padding - same_padding / 2),
                _ => (same_padding - same_padding / 2, same_padding / 2),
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
            Ok(Self {
                size,
                count: count as usize,
                kernel_size: kernel[axis] as usize,
                stride,
                dilation,
                before,
                after,
            })
        };
        (0..rank).map(windows_along).collect()
    }

    /// The input position of each window element, as `[count, kernel_size]`.
    pub fn positions(self, graph: &Graph) -> Tensor<'_> {
        graph.arange(self.count).unsqueeze(1) * self.stride + graph.arange(self.kernel_size) * self.dilation
            - self.before
    }

    /// Which window elements lie inside the input, and not in the padding.
    pub fn inside(self, graph: &Graph) -> Tensor<'_> {
        let positions = self.positions(graph);
        positions.ge(0) & positions.lt(self.size)
    }

    /// Replaces `axis` of `x` by `[count, kernel_size]`, gathering the elements at `positions`.
    pub fn take<'g>(self, x: Tensor<'g>, axis: usize, positions: Tensor<'g>) -> Recorded<Tensor<'g>> {
        Ok(x.gather_unchecked(axis, positions.clamp(0, self.size - 1).flatten(0))?
            .unflatten(axis, (self.count, self.kernel_size)))
    }

    /// im2col along one axis: [`take`](Self::take) at the windows' own positions, with zeros for the padding.
    pub fn unfold<'g>(self, x: Tensor<'g>, axis: usize) -> Recorded<Tensor<'g>> {
        let unfolded = self.take(x, axis, self.positions(x.graph()))?;
        Ok(align_to_axis(self.inside(x.graph()), unfolded, axis).if_else(unfolded, 0))
    }
}

/// Appends axes of size 1 to `x`, so that its first axis broadcasts against `axis` of `other`.
pub(super) fn align_to_axis<'g>(x: Tensor<'g>, other: Tensor<'g>, axis: usize) -> Tensor<'g> {
    (axis + x.ndim()..other.ndim()).fold(x, |x, _| x.unsqueeze(-1))
}
