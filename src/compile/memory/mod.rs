//! Memory planning: the bytes of each buffer.
//!
//! Reusing bytes makes their new writer wait for their old readers. [`ReusePolicy`] weighs that against the size of the
//! workspace.

mod in_place;
mod place;
mod recompute;
mod temporaries;
mod workspace;

pub(crate) use self::in_place::Aliases;
pub(super) use self::in_place::write_in_place;
pub(super) use self::place::place;
pub(super) use self::recompute::recompute;
use super::Machine;
use crate::graph::Dag;

pub(super) const LARGE_BYTES: usize = 8 << 20;
/// A workspace may grow to this size before even a large buffer takes bytes that would serialise a branch.
const SPARE_BYTES: usize = 96 << 20;

/// Which buffers may take bytes even if that adds an edge to the plan.
///
/// On a GPU, a small buffer takes only bytes whose users it waits for anyway, so that reuse serialises no branch. A large
/// one may take any: its kernel fills the GPU, and gains little from overlap.
#[derive(Clone, Copy)]
pub(super) struct ReusePolicy {
    /// Whether every buffer may. The CPU runs no branches side by side, and the author of a graph that recomputes has
    /// chosen memory over time.
    saves_memory: bool,
}

impl ReusePolicy {
    /// For a plan that would pass its budget.
    pub const SAVING: Self = Self { saves_memory: true };

    pub fn new(dag: &Dag, machine: Machine) -> Self {
        Self { saves_memory: machine == Machine::Cpu || dag.recomputes() }
    }

    /// Whether a result of this size may be written over an operand.
    fn writes_in_place(self, bytes: usize) -> bool {
        self.saves_memory || bytes >= LARGE_BYTES
    }

    /// Whether a buffer of this size may take any free bytes of a workspace that has grown to `workspace_bytes`.
    fn takes_any_bytes(self, bytes: usize, workspace_bytes: usize) -> bool {
        self.saves_memory || (bytes >= LARGE_BYTES && workspace_bytes + bytes > SPARE_BYTES)
    }
}
