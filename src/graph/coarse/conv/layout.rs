//! The order of the axes of a convolution's tensors.

use crate::base::shape;

/// A recording has only the first. The compiler's `layout` pass chooses the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvLayout {
    /// PyTorch's: images are NCHW, and the weight is `[filters, channels of a group, height, width]`.
    ChannelsFirst,
    /// Images are NHWC, and the weight is `[filters, height, width, channels of a group]`.
    ChannelsLast,
    /// Images are NHWC, and the weight is `[height, width, channels of a group, filters]`.
    Depthwise,
}

impl ConvLayout {
    /// For the input, the weight and the output: which of PyTorch's axes each axis is.
    pub fn orders(self) -> [[usize; 4]; 3] {
        const LAST: [usize; 4] = [0, 2, 3, 1];
        match self {
            Self::ChannelsFirst => [[0, 1, 2, 3]; 3],
            Self::ChannelsLast => [LAST; 3],
            Self::Depthwise => [LAST, [2, 3, 1, 0], LAST],
        }
    }

    /// Puts a number for each axis of the input, the weight and the output into PyTorch's order.
    pub fn unpermuted(self, tensors: [[usize; 4]; 3]) -> [[usize; 4]; 3] {
        let mut result = tensors;
        for ((to, from), order) in result.iter_mut().zip(tensors).zip(self.orders()) {
            order.into_iter().zip(from).for_each(|(axis, number)| to[axis] = number);
        }
        result
    }

    /// The strides of three tensors of these sizes. Both are in PyTorch's order.
    pub fn strides(self, sizes: [[usize; 4]; 3]) -> [[usize; 4]; 3] {
        self.unpermuted([0, 1, 2].map(|tensor| {
            let stored = self.orders()[tensor].map(|axis| sizes[tensor][axis]);
            [0, 1, 2, 3].map(|axis| shape::count(&stored[axis + 1..]))
        }))
    }

    /// Its name in dumps, unless it is PyTorch's.
    pub fn name(self) -> Option<&'static str> {
        (self != Self::ChannelsFirst).then_some("nhwc")
    }
}
