//! The methods of `Tensor`, by topic. Each checks its arguments and composes the closed set of ops.

mod activation;
pub(super) mod attention;
mod collective;
mod conv;
mod create;
mod elementwise;
mod index;
mod join;
mod loss;
mod matmul;
mod operators;
mod pool;
mod random;
mod reduce;
mod resize;
mod sample;
mod sort;
mod view;

pub(crate) use activation::GELU_TANH;
pub(crate) use attention::{Attending, for_each_head, scores};
pub(crate) use collective::Collective;
pub use collective::Reduction;
pub(crate) use conv::{Convolving, per_axis};
pub(crate) use loss::IGNORED;
pub(crate) use pool::Pooling;
