//! Loops, whose bodies are recorded once, and `cond`.
//!
//! A recording keeps a body among its other nodes, between [`LoopMarker`](super::LoopMarker)s. So gradients, files and
//! dumps need no nested graphs. Only for the compiler does [`outline`] turn each loop into one op.

mod api;
mod body;
mod branches;
mod gradient;
mod outline;
mod record;
mod tensors;

pub use self::api::Loop;
pub(crate) use self::body::{BodyBuilder, LoopBody, LoopEntry, LoopExit};
pub(crate) use self::outline::outline;
pub(super) use self::record::OpenLoop;
pub use self::tensors::Tensors;

/// How deep loops may nest.
const MAX_DEPTH: usize = 8;
