use std::panic::Location;

use super::Layer;
use crate::base::Dims;
use crate::graph::{Pooling, Tensor};

macro_rules! layers {
    ($($type:ident $call:ident $rank:literal $pool:ident { $($own:item)* })*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($call), "`] as a layer. Each setting is one number, or one for each axis.")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $type {
            how: Pooling,
            made: &'static Location<'static>,
        }

        impl $type {
            /// Windows of this size that lie side by side, with no padding.
            #[track_caller]
            pub fn new(kernel: impl Dims) -> Self {
                let kernel = kernel.to_vec_i64();
                Self { how: Pooling::new($rank, kernel.clone(), kernel, vec![0]), made: Location::caller() }
            }

            /// Sets the distance between windows.
            pub fn stride(mut self, stride: impl Dims) -> Self {
                self.how.stride = stride.to_vec_i64();
                self
            }

            /// Sets the padding at both ends of each axis, which is at most half of the kernel.
            pub fn padding(mut self, padding: impl Dims) -> Self {
                self.how.padding = padding.to_vec_i64();
                self
            }

            /// Sets the distance between the elements of a window.
            pub fn dilation(mut self, dilation: impl Dims) -> Self {
                self.how.dilation = dilation.to_vec_i64();
                self
            }

            /// Keeps a last window that reaches past the padding, if it starts within the input.
            pub fn ceil_mode(mut self) -> Self {
                self.how.ceil_mode = true;
                self
            }

            $($own)*
        }

        impl Layer for $type {
            #[track_caller]
            fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
                let graph = input.graph();
                graph.attempt_for(self.made, "", stringify!($call), || self.how.$pool(input)).unwrap_or(Tensor::invalid(graph))
            }
        }
    )*};
}

macro_rules! both_kinds {
    ($($rank:literal: $max:ident $max_call:ident, $mean:ident $mean_call:ident;)*) => {$(
        layers! {
            $max $max_call $rank max {}
            $mean $mean_call $rank mean {
                /// Divides only by the elements that are no padding: PyTorch's `count_include_pad=False`.
                pub fn ignore_padding(mut self) -> Self {
                    self.how.counts_padding = false;
                    self
                }
            }
        }
    )*};
}

both_kinds! {
    1: MaxPool1d max_pool1d, AvgPool1d avg_pool1d;
    2: MaxPool2d max_pool2d, AvgPool2d avg_pool2d;
}
