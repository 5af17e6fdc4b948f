//! The cost model: what the planner knows of the device, and how long it expects work to take there.
//!
//! | File | Answers |
//! |---|---|
//! | `device.rs` | What the GPU has: multiprocessors, shared memory, bandwidth and rates |
//! | `work.rs` | How many bytes and floating-point operations a launch needs |
//! | `time.rs` | How long it takes, and how much work fills the GPU |
//! | `library_gemm.rs`, `conv.rs`, `scatter.rs` | The same for cuBLASLt's matmuls, for convolutions, and for each way to scatter |
//! | `persistent_gemm.rs` | The same for our own large matmuls, and what their epilogues should take |
//! | `persistent_loop.rs` | How long a loop's trip takes inside one kernel |
//! | `attention.rs` | Whether attention is better fused, and better with spans |
//!
//! Nothing here is measured at run time. Equal programs therefore get equal plans, and equal bits, on GPUs of one model.

mod attention;
mod conv;
mod device;
mod library_gemm;
mod persistent_gemm;
mod persistent_loop;
mod scatter;
mod target;
mod time;
mod work;

pub(super) use attention::{AttentionSizes, reads_cache_in_place, spans_pay};
pub(crate) use device::{GpuSpec, Machine};
pub(super) use library_gemm::{FUSED_SPLITS, partial_sum_bytes};
pub(super) use scatter::{atomic_measures, atomic_replicas};
pub use target::Target;
pub(super) use time::iterations;
