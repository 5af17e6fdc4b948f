//! Dumps of a graph at each stage, which need no device.

use super::report::{Report, RuleUse};
use super::{dot, json, passes, text, viewer};
use crate::base::{Error, Result};
use crate::compile::{self, Machine, Snapshot, Target, WorkspaceLimit};
use crate::formats::rfn::{Detail, Listing};
use crate::graph::{Graph, Sharding, Trace};
use crate::runtime::Device;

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
    /// The ops after the compiler has rewritten them for the target, and the rules that fired. As text, it has the
    /// syntax of a `.rfn` file, with ops of the compiler's own that no file can hold.
    Simplified,
    /// What each pass of the compiler leaves behind. It has only the text format, which later releases may change.
    Passes,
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
    machine: Machine,
    ranks: usize,
    sharding: Sharding,
    memory_budget: Option<usize>,
    /// Whether the variables count towards the budget.
    owns_variables: bool,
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
            machine: Target::Sm(90).into(),
            ranks: 1,
            sharding: Sharding::None,
            memory_budget: None,
            owns_variables: true,
            source_lines: true,
            brief: false,
            title: String::new(),
        }
    }

    /// Chooses between text, DOT, JSON and the viewer.
    pub fn format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Sets the kind of device that the plan is made for.
    pub fn target(self, target: Target) -> Self {
        Self { machine: target.into(), ..self }
    }

    /// Makes the very plan that an engine on `device` runs. That differs from its [`target`](Self::target)'s if the GPU
    /// has other multiprocessors, clocks or memory than the one that stands for its compute capability.
    pub fn device(self, device: &Device) -> Self {
        Self { machine: device.machine(), ..self }
    }

    /// Sets the number of [ranks](crate::Ranks) that the plan is made for. The default is 1, which has no collectives.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks: ranks.max(1), ..self }
    }

    /// Sets what those ranks [divide among them](crate::Ranks::sharding).
    pub fn sharding(self, sharding: Sharding) -> Self {
        Self { sharding, ..self }
    }

    /// Makes the plan for an empty engine with this [memory budget](crate::Engine::set_memory_budget). The dump then says what
    /// is recomputed, and what that costs.
    pub fn memory_budget(self, bytes: Option<usize>) -> Self {
        Self { memory_budget: bytes, ..self }
    }

    /// Leaves the variables out of the budget, since they are PyTorch's memory.
    #[cfg(feature = "aten")]
    #[doc(hidden)]
    pub fn of_borrowed_variables(self) -> Self {
        Self { owns_variables: false, ..self }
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
        let (report, as_text): (_, fn(&Report) -> String) = match self.stage {
            Stage::Graph if self.format == Format::Text => return Ok(self.listing(&trace).text(self.source_lines)),
            Stage::Graph => (Report::of_graph(&self.listing(&trace), self.source_lines), text::plan),
            Stage::Simplified => return Ok(self.simplified(&self.for_first_rank(trace)?)),
            Stage::Passes if self.format == Format::Text => {
                let trace = self.for_first_rank(trace)?;
                return Ok(self.with_limit(|limit| passes::render(&trace, self.machine, limit, self.source_lines)));
            }
            Stage::Passes => return Err(Error::argument("dump", "the passes have only the text format")),
            Stage::Plan => (self.plan(trace)?, text::plan),
            Stage::Kernels if self.machine == Machine::Cpu => {
                return Err(Error::argument(
                    "dump",
                    "kernels are CUDA source, so they need a GPU target such as sm_90",
                ));
            }
            Stage::Kernels => (self.plan(trace)?, text::kernels),
        };
        Ok(self.format.render(&Report { title: self.title.clone(), ..report }, as_text))
    }

    fn listing(&self, trace: &Trace) -> Listing {
        Listing::new(trace, if self.brief || self.format != Format::Text { Detail::Brief } else { Detail::Whole })
    }

    fn for_first_rank(&self, trace: Trace) -> Result<Trace> {
        trace.for_rank(0, self.ranks)?.sharded(self.sharding, [0, self.ranks], &|_| None)
    }

    fn plan(&self, trace: Trace) -> Result<Report> {
        let trace = self.for_first_rank(trace)?;
        Ok(Report::of_plan(
            &self.with_limit(|limit| compile::explained(&trace, self.machine, limit)),
            self.source_lines,
        ))
    }

    fn with_limit<T>(&self, plan: impl FnOnce(WorkspaceLimit<'_>) -> T) -> T {
        let Some(budget) = self.memory_budget else { return plan(None) };
        plan(Some(&|plan| budget.saturating_sub(plan.bytes_beside_workspace(|_| self.owns_variables))))
    }

    fn simplified(&self, trace: &Trace) -> String {
        let mut rules = Vec::new();
        let simplified = compile::simplified(trace, self.machine, &mut |pass, snapshot| {
            if let Snapshot::Graph(_, firings) = snapshot {
                rules.extend(RuleUse::count(pass, firings, self.source_lines));
            }
        });
        let listing = self.listing(&simplified);
        if self.format == Format::Text {
            let [before, after] = [trace, &simplified].map(|trace| trace.dag.len());
            let heading = format!("# simplified for {}: {before} ops became {after}\n", self.machine.target());
            return heading + &text::rules(&rules) + &listing.statements_text(self.source_lines);
        }
        let report = Report { title: self.title.clone(), rules, ..Report::of_graph(&listing, self.source_lines) };
        self.format.render(&report, text::plan)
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
