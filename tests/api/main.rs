//! Tests of the public API. They run on the device that `REFRAIN_DEVICE` names, or else the best one.
//!
//! They are one binary, since each has to be linked and carried to a GPU host.

mod command;
mod corpus;
mod dumps;
mod failures;
mod gradients;
mod hazards;
mod layering;
mod layers;
mod mistakes;
#[path = "../../examples/models/mod.rs"]
mod models;
mod ops;
mod plans;
mod runtime;
mod support;
#[path = "../../benches/workloads.rs"]
mod workloads;
