//! The `recompute` pass: fits a plan into a memory budget by dropping buffers, and repeating their launches when they are needed.
//!
//! It is dynamic tensor rematerialization (DTR), run while planning. A repeated launch is the same kernel on the same values, so no
//! bit of a result changes. `sources.rs` finds which launches can be repeated, and `simulation.rs` chooses among them.

mod simulation;
mod sources;

use self::simulation::Simulation;
use self::sources::Sources;
use super::write_in_place;
use crate::compile::memory::ReusePolicy;
use crate::compile::{Buffer, Launch, Machine};
use crate::graph::Trace;

/// The most plans that are tried.
const MAX_ATTEMPTS: usize = 8;
/// This fraction of the limit is left free where that is possible, for the steps and tensors that come later.
const HEADROOM: usize = 64;

/// The launches whose workspace is at most `limit`, or else the smallest that was found. `workspace_of` places a list of launches.
pub(in crate::compile) fn recompute(
    trace: &Trace,
    launches: Vec<Launch<Buffer>>,
    limit: usize,
    machine: Machine,
    workspace_of: &dyn Fn(&[Launch<Buffer>]) -> usize,
) -> Vec<Launch<Buffer>> {
    let goal = limit - limit / HEADROOM;
    let mut smallest = (workspace_of(&launches), None);
    let aliases = write_in_place(&trace.dag, &mut launches.clone(), ReusePolicy::SAVING);
    let sources = Sources::new(trace, &launches, &aliases, machine);
    // The gaps between buffers are only known once they are placed, so each attempt corrects the one before.
    let mut live_bytes = goal;
    for _ in 0..MAX_ATTEMPTS {
        if smallest.0 <= goal {
            break;
        }
        match Simulation::run(&sources, &launches, live_bytes) {
            Some(repeating) => {
                let bytes = workspace_of(&repeating);
                live_bytes -= bytes.saturating_sub(goal).clamp(live_bytes / 64, live_bytes / 8);
                if bytes < smallest.0 {
                    smallest = (bytes, Some(repeating));
                }
            }
            None if smallest.1.is_some() => break,
            // An error can then say how near the step comes.
            None => live_bytes = live_bytes.midpoint(smallest.0),
        }
    }
    smallest.1.unwrap_or(launches)
}
