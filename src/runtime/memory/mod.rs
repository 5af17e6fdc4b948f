//! Device and pinned memory, and the tensors that users keep in it.
//!
//! - `arena`: the caching allocator for one kind of memory
//! - `allocator`: an engine's two arenas, and its memory statistics
//! - `tracked_buffer`: memory with the events of its unfinished reads and writes
//! - `device_tensor`, `pinned`: the public `DeviceTensor` and `Pinned`, each a tracked buffer with a type and a shape

mod allocator;
mod arena;
mod device_tensor;
mod pinned;
mod tracked_buffer;

pub(super) use allocator::Allocator;
pub use allocator::MemoryUse;
pub use device_tensor::{After, DeviceTensor};
pub use pinned::Pinned;
pub(super) use tracked_buffer::{BufferAccess, TrackedBuffer};
