//! The methods of `Tensor`, by topic. Each checks its arguments and composes the closed set of ops.
//!
//! The methods for matmuls, attention, convolutions, sorts and collectives are with their ops, in `coarse/`.

mod activation;
mod bits;
mod create;
mod ctc;
mod cumulative;
mod einsum;
mod elementwise;
mod grid;
mod index;
mod join;
mod loss;
mod moments;
mod multi_index;
mod operators;
mod pad;
mod piecewise;
mod pool;
mod random;
mod rearrange;
mod reduce;
mod resize;
mod sample;
mod scatter;
mod special;
mod taps;
mod view;

pub(crate) use activation::GELU_TANH;
pub use grid::GridPadding;
pub(crate) use loss::IGNORED;
pub(crate) use moments::Moments;
pub(crate) use pad::PadMode;
pub(crate) use pool::Pooling;
pub use resize::Interpolation;
pub(crate) use resize::Resizing;
pub(crate) use scatter::Merge;
pub(crate) use taps::{ResizeFilter, Taps};
