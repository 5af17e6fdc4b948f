//! The dependencies between launches: the edges of the CUDA graph, and which of them use PDL.

mod edges;
mod pdl;

pub(super) use self::edges::{Ancestry, Dependencies, WINDOW, add_edges};
pub(super) use self::pdl::add_pdl;
