//! Answers about a step: what runs, why it is slow, what changed, and which kernel is wrong.
//!
//! | Type | Shows | Needs a device |
//! |---|---|---|
//! | [`Dump`] | The ops, each pass of the compiler, the plan or the kernels, as text, DOT, JSON or a page | No |
//! | [`Diff`] | What changed between two graphs, or between their plans | No |
//! | [`Profiler`] | The time of each launch inside real replays | Yes |
//! | [`Check`] | The first launch that disagrees with a reference interpreter | Yes |
//!
//! ```
//! use refrain::{DType, Graph, Target, inspect::{Dump, Format, Stage}};
//!
//! let g = Graph::new();
//! g.output("p", g.input("x", DType::F32, [64, 10]).softmax(-1));
//! let plan = Dump::new(Stage::Plan).target(Target::Sm(90)).render(&g)?;
//! assert!(plan.contains("row 64 x 10"));
//! let dot = Dump::new(Stage::Graph).format(Format::Dot).render(&g)?;
//! assert!(dot.starts_with("digraph"));
//! # Ok::<(), refrain::Error>(())
//! ```

mod check;
mod diff;
mod dot;
mod dump;
mod feeds;
mod passes;
mod profile;
mod report;
mod text;
mod viewer;

pub use check::{Check, Mismatch, Verdict};
pub use diff::{Diff, Difference};
pub use dump::{Dump, Format, Stage};
pub use feeds::Feeds;
pub use profile::{Profile, Profiler};

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports have only text for keys")
}
