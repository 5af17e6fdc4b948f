//! The methods of `Tensor`, by topic. Each checks its arguments and composes the closed set of ops.
//!
//! The methods for matmuls, attention, convolutions, sorts and collectives are with their ops, in `coarse/`.

mod activation;
mod create;
mod elementwise;
mod index;
mod join;
mod loss;
mod moments;
mod operators;
mod pool;
mod random;
mod reduce;
mod resize;
mod sample;
mod view;

pub(crate) use activation::GELU_TANH;
pub(crate) use loss::IGNORED;
pub(crate) use moments::Moments;
pub(crate) use pool::Pooling;
