//! Devices, engines, steps and runs: who may touch which memory, and when.
//!
//! Two rules keep replay exact with many launches in flight:
//!
//! - A frame belongs to the host until it is launched, and to the device until its launch is
//!   *retired*. Only then is it handed out again, and by then its results have moved to their `Run`.
//! - The host touches variables and the latch only while it holds the queue, and the queue is empty.

mod allocator;
mod arena;
mod averaging;
mod capture;
mod checkpoint;
mod copies;
mod device;
mod diagnose;
mod engine;
mod frame;
mod pinned;
mod queue;
mod run;
mod step;
mod step_cache;
mod stepper;
mod timing;
mod variables;

#[cfg(test)]
mod tests;

pub use allocator::MemoryUse;
pub use capture::Execution;
pub use checkpoint::{LoadOptions, SaveOptions};
pub use device::Device;
pub use diagnose::Diagnosis;
pub use engine::Engine;
pub use pinned::Pinned;
pub use run::Run;
pub use step::Step;
pub use step_cache::StepCache;
pub(crate) use stepper::Stepper;
pub(crate) use timing::Timings;
