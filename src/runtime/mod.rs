//! Devices, engines, steps and runs: who may touch which memory, and when.
//!
//! Three rules keep replay exact with many launches in flight:
//!
//! - A frame belongs to the host until it is launched, and to the device until its launch is
//!   *retired*. Only then is it handed out again, and by then its results have moved to their `Run`.
//! - The host touches variables and the latch only while it holds the queue, and the queue is empty.
//! - Whatever touches a user's tensor waits for the marks in its `Buffer`, leaves its own, and keeps the memory until then.

mod allocator;
mod arena;
mod averaging;
mod buffer;
mod capture;
mod checkpoint;
mod config;
mod copies;
mod courier;
mod device;
mod device_tensor;
mod diagnose;
mod engine;
mod frame;
mod guests;
mod interop;
mod pinned;
mod queue;
mod ranks;
mod rows;
mod run;
mod step;
mod step_cache;
mod stepper;
mod timing;
mod transfer;
mod variables;

#[cfg(test)]
mod tests;

pub use allocator::MemoryUse;
pub use capture::Execution;
pub use checkpoint::{LoadOptions, SaveOptions};
pub use config::{Config, set_signal_report};
pub use device::Device;
pub use device_tensor::{After, DeviceTensor};
pub use diagnose::Diagnosis;
pub use engine::Engine;
pub use pinned::Pinned;
pub use ranks::Ranks;
pub use run::Run;
pub use step::Step;
pub use step_cache::StepCache;
pub(crate) use stepper::Stepper;
pub(crate) use timing::Timings;
pub use transfer::Transfer;
