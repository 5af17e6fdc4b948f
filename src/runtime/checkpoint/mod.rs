//! Checkpoints, as safetensors files.
//!
//! - `selection`: what a save writes
//! - `save`: writes an engine's variables
//! - `parts`: the same by all ranks together, in the background
//! - `load`: reads them in place
//! - `source`: the open files of one load, and which of their tensors fits a variable
//! - `pending`: the loads that wait for a capture to declare their variables
//! - `mismatch`: the errors for keys that a checkpoint lacks
//! - `report`: what the loads have and have not done
//! - `options`: filtering, renaming and converting, for saves and loads

mod load;
mod mismatch;
mod options;
mod parts;
mod pending;
mod report;
mod save;
mod selection;
mod source;

pub use options::{LoadOptions, SaveOptions};
pub(super) use parts::LastSave;
pub use parts::Saving;
pub(super) use pending::PendingTensors;
pub use report::LoadReport;
pub(super) use source::LoadTarget;
