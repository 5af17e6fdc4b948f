//! Asynchronous copies to and from users' tensors.
//!
//! - `queue`: starts a copy on a stream, and keeps its memory alive until it completes
//! - `handle`: `Transfer`, the future of a copy
//! - `rows`: `async_read` and `async_write`, which copy rows between a pinned table and the device

mod handle;
mod queue;
mod rows;

pub use handle::Transfer;
pub(super) use queue::{TransferQueue, TransferRequest};
