//! The compiler: from a recording to a plan. Nothing here knows about a driver or a file.
//!
//! Start at `pipeline.rs`, which lists every pass in order.
//!
//! | Folder | Holds |
//! |---|---|
//! | `ir/` | The data that passes hand on: fused kernels, launches, their arguments, and the plan |
//! | `rewrite/` | Passes from a graph to a graph, made of named rules |
//! | `ops/` | The launches of each coarse op |
//! | `fusion/` | Which ops share a kernel, and that kernel's scalar expressions |
//! | `launch/` | The list of launches, and the merging of small ones |
//! | `memory/` | The bytes of each buffer, and recomputation under a memory budget |
//! | `deps/` | The edges between launches, and PDL |
//! | `cost/` | The description of the device, and the cost model on it |
//! | `verify/` | The invariants of a finished plan |

mod cost;
mod deps;
mod fusion;
mod ir;
mod launch;
mod memory;
mod ops;
mod pipeline;
mod rewrite;
mod verify;

pub use cost::Target;
pub(crate) use cost::{GpuSpec, Machine};
pub(crate) use fusion::Commits;
pub(crate) use ir::*;
pub(crate) use ops::*;
pub(crate) use pipeline::{Snapshot, WorkspaceLimit, budgeted, explained, observed, plan, simplified};
pub(crate) use rewrite::Firing;
