use std::panic::Location;

use super::Layer;
use crate::base::Dims;
use crate::graph::{Pooling, Tensor};

macro_rules! layers {
    ($($type:ident $call:ident $rank:literal $pool:ident { $($method:item)* })*) => {$(
        #[doc = concat!("[`Tensor::", stringify!($call), "`] as a layer. Each setting is one number, or one for each axis.")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $type {
            options: Pooling,
            created_at: &'static Location<'static>,
        }

        impl $type {
            /// A pool with windows of size `kernel`, a stride equal to that size, and no padding.
            #[track_caller]
            pub fn new(kernel: impl Dims) -> Self {
                let kernel = kernel.to_vec_i64();
                Self { options: Pooling::new($rank, kernel.clone(), kernel, vec![0]), created_at: Location::caller() }
            }

            /// Sets the stride between windows.
            pub fn stride(mut self, stride: impl Dims) -> Self {
                self.options.stride = stride.to_vec_i64();
                self
            }

            /// Sets the padding at both ends of each axis, which is at most half of the kernel.
            pub fn padding(mut self, padding: impl Dims) -> Self {
                self.options.padding = padding.to_vec_i64();
                self
            }

            /// Sets the dilation: the spacing between the elements of a window.
            pub fn dilation(mut self, dilation: impl Dims) -> Self {
                self.options.dilation = dilation.to_vec_i64();
                self
            }

            /// Rounds the output size up. A last window may then reach past the padding, if it starts within the input.
            pub fn ceil_mode(mut self) -> Self {
                self.options.ceil_mode = true;
                self
            }

            $($method)*
        }

        impl Layer for $type {
            #[track_caller]
            fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
                let graph = input.graph();
                graph.attempt_for(self.created_at, "", stringify!($call), || self.options.$pool(input)).unwrap_or(Tensor::invalid(graph))
            }
        }
    )*};
}

macro_rules! both_kinds {
    ($($rank:literal: $max:ident $max_call:ident, $mean:ident $mean_call:ident;)*) => {$(
        layers! {
            $max $max_call $rank max {}
            $mean $mean_call $rank mean {
                /// Leaves the padding out of the divisor: PyTorch's `count_include_pad=False`.
                pub fn ignore_padding(mut self) -> Self {
                    self.options.counts_padding = false;
                    self
                }

                /// Divides each window's sum by this number, and not by the size of the window.
                pub fn divisor_override(mut self, divisor: i64) -> Self {
                    self.options.divisor = Some(divisor);
                    self
                }
            }
        }
    )*};
}

both_kinds! {
    1: MaxPool1d max_pool1d, AvgPool1d avg_pool1d;
    2: MaxPool2d max_pool2d, AvgPool2d avg_pool2d;
    3: MaxPool3d max_pool3d, AvgPool3d avg_pool3d;
}
