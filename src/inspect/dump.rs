//! Dumps of a graph at each stage, which need no device.

use super::report::Report;
use super::{dot, json, text, viewer};
use crate::base::{Error, Result};
use crate::compile::{self, Target};
use crate::formats::rfn::{Detail, Listing};
use crate::graph::Graph;

/// How far a graph is taken before it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stage {
    /// The ops as they were recorded, gradients included. As text, it is a `.rfn` file.
    Graph,
    /// The launches: the calls fused into each, why fusion stopped, the edges, and the memory.
    Plan,
    /// The CUDA source of each distinct kernel, which needs a GPU target. The other formats than text
    /// show the plan that the kernels belong to.
    Kernels,
}

/// The language of a dump.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Plain text, for people.
    #[default]
    Text,
    /// Graphviz's DOT.
    Dot,
    /// One line of JSON. Later releases only add keys.
    Json,
    /// The viewer, as one file that needs no network.
    Html,
}

/// The settings of a dump. Equal graphs and settings give equal bytes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dump {
    stage: Stage,
    format: Format,
    target: Target,
    ranks: usize,
    source_lines: bool,
    brief: bool,
    title: String,
}

impl Dump {
    /// A text dump for `sm_90`, with source lines.
    pub fn new(stage: Stage) -> Self {
        Self {
            stage,
            format: Format::Text,
            target: Target::Sm(90),
            ranks: 1,
            source_lines: true,
            brief: false,
            title: String::new(),
        }
    }

    /// Chooses between text, DOT, JSON and the viewer.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Sets the device that the plan is made for.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// Sets the number of [ranks](crate::Ranks) that the plan is made for. The default is 1, which has no collectives.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks: ranks.max(1), ..self }
    }

    /// Sets whether ops show the line that recorded them. Without, a dump survives edits elsewhere.
    pub fn source_lines(self, source_lines: bool) -> Self {
        Self { source_lines, ..self }
    }

    /// Sets whether the text of a graph shortens a list of more than 1,024 values, as the other formats always do. It
    /// is then no `.rfn` file that could be loaded.
    pub fn brief(self, brief: bool) -> Self {
        Self { brief, ..self }
    }

    /// Names the graph in the viewer and in JSON.
    pub fn title(self, title: impl Into<String>) -> Self {
        Self { title: title.into(), ..self }
    }

    /// The dump, or the first mistake in the recording.
    #[track_caller]
    pub fn render(&self, graph: &Graph) -> Result<String> {
        let trace = graph.trace()?;
        let report = match (self.stage, self.format) {
            (Stage::Graph, Format::Text) => {
                let detail = if self.brief { Detail::Brief } else { Detail::Whole };
                return Ok(Listing::new(&trace, detail).text(self.source_lines));
            }
            (Stage::Graph, _) => Report::of_graph(&Listing::new(&trace, Detail::Brief), self.source_lines),
            (Stage::Kernels, _) if self.target == Target::Cpu => {
                let reason = "kernels are CUDA source, so they need a GPU target such as sm_90".to_owned();
                return Err(Error::argument("dump", reason));
            }
            _ => Report::of_plan(&compile::explained(&trace.for_rank(0, self.ranks)?, self.target), self.source_lines),
        };
        let as_text = if self.stage == Stage::Kernels { text::kernels } else { text::plan };
        Ok(self.format.render(&Report { title: self.title.clone(), ..report }, as_text))
    }
}

impl Format {
    pub(super) fn render(self, report: &Report, as_text: fn(&Report) -> String) -> String {
        match self {
            Self::Text => as_text(report),
            Self::Dot => dot::render(report),
            Self::Json => json(report) + "\n",
            Self::Html => viewer::render(report),
        }
    }
}
