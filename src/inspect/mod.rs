//! Dumps of a graph at each stage, which need no device.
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

mod dot;
mod graph;
mod plan;

use crate::base::{Error, Result, Site};
use crate::compile::{self, Target};
use crate::graph::{Graph, Origin};

/// How far a graph is taken before it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The ops as they were recorded, gradients included.
    Graph,
    /// The launches, with the calls fused into each, their edges and their memory.
    Plan,
    /// The CUDA source of each distinct kernel. It has only a text form, and needs a GPU target.
    Kernels,
}

/// The language of a dump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Plain text, for people.
    #[default]
    Text,
    /// Graphviz's DOT.
    Dot,
}

/// The settings of a dump. Equal graphs and settings give equal bytes.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dump {
    stage: Stage,
    format: Format,
    target: Target,
    source_lines: bool,
}

impl Dump {
    /// A text dump for `sm_90`, with source lines.
    pub fn new(stage: Stage) -> Self {
        Self { stage, format: Format::Text, target: Target::Sm(90), source_lines: true }
    }

    /// Sets the language.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Sets the device that the plan is made for.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Sets whether ops show the line that recorded them. Without, a dump survives edits elsewhere.
    pub fn source_lines(self, source_lines: bool) -> Self {
        Self { source_lines, ..self }
    }

    /// The dump, or the first mistake in the recording.
    #[track_caller]
    pub fn render(self, graph: &Graph) -> Result<String> {
        let trace = graph.trace()?;
        let plan = || compile::plan(&trace, self.target);
        Ok(match (self.stage, self.format) {
            (Stage::Graph, Format::Text) => graph::text(&trace, self),
            (Stage::Graph, Format::Dot) => graph::dot(&trace, self),
            (Stage::Plan, Format::Text) => plan::text(&plan(), self),
            (Stage::Plan, Format::Dot) => plan::dot(&plan(), self),
            (Stage::Kernels, Format::Text) if self.target != Target::Cpu => plan::kernels(&plan()),
            (Stage::Kernels, _) => {
                let reason = "kernels are CUDA source, so they need the text format and a GPU target".to_owned();
                return Err(Error::InvalidArgument { what: "dump".to_owned(), reason, at: Site::caller() });
            }
        })
    }

    /// An origin on one line. Names are quoted and escaped, so they cannot break the layout.
    fn origin(self, origin: &Origin) -> String {
        if self.source_lines {
            format!("{} at {}", origin.label(), origin.site.to_string().escape_debug())
        } else {
            origin.label()
        }
    }
}
