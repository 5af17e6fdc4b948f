//! Looking inside a step. `inspect` builds its checks and profiles on this.
//!
//! - `diagnose`: finds the op that made a NaN or an infinity
//! - `probes`: looks at the result of each op for that, also inside loops
//! - `stepper`: runs a plan's launches one at a time
//! - `timing`: when each launch ran, and the driver's view of the CUDA graph

mod diagnose;
mod probes;
mod stepper;
mod timing;

pub use diagnose::Diagnosis;
pub(super) use diagnose::NonFiniteLaunch;
pub(crate) use stepper::Stepper;
pub(super) use timing::MAX_BUFFER_MULTIPLE;
pub(crate) use timing::Timings;
