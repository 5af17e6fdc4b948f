//! The data model of a dump of a graph or a plan. Every format is rendered from it, and the JSON is its serialization.

mod arena;
mod attribution;
mod graph;
mod memory;
mod plan;
mod reasons;
mod title;

use serde::Serialize;
pub(super) use title::launch_title;

use crate::compile::Firing;
use crate::graph::{Origin, Phase};

/// The version of the JSON. Keys are only ever added.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct Report {
    pub version: u32,
    pub title: String,
    /// `graph` or `plan`.
    pub stage: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<ProfileSummary>,
    /// Statements or launches, in topological order. The index of each is its id.
    pub nodes: Vec<ReportNode>,
    pub kernels: Vec<KernelReport>,
    /// The source that every kernel starts with.
    pub prelude: &'static str,
    pub memory: Vec<WorkspaceBlock>,
    pub arena: Vec<ArenaEntry>,
    /// For a simplified graph, the rules that fired.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleUse>,
}

/// How often a rewrite rule fired in a pass, and the op that it first fired on.
#[derive(Clone, Debug, Serialize)]
pub(super) struct RuleUse {
    pub pass: &'static str,
    pub rule: &'static str,
    pub times: usize,
    pub op: &'static str,
    /// The user's call that the op comes from, with its line.
    pub call: String,
}

impl RuleUse {
    /// One for each rule among `firings`, in order of first use.
    pub fn count(pass: &'static str, firings: &[Firing], source_lines: bool) -> Vec<Self> {
        let mut uses = Vec::<Self>::new();
        for &Firing { rule, op, ref origin } in firings {
            match uses.iter_mut().find(|counted| counted.rule == rule) {
                Some(counted) => counted.times += 1,
                None => uses.push(Self {
                    pass,
                    rule,
                    times: 1,
                    op,
                    call: UserCall::new(origin, source_lines).label_with_site(),
                }),
            }
        }
        uses
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Summary {
    pub target: String,
    pub ops: usize,
    pub launches: usize,
    /// The length of the longest chain of dependent launches.
    pub critical_path: usize,
    pub kernels: usize,
    pub distinct_kernels: usize,
    /// The matmuls and convolutions. A launch may hold several.
    pub products: usize,
    pub workspace_bytes: usize,
    /// The most bytes of the workspace that hold a value at one time, in the order of the launches.
    pub peak_live_bytes: usize,
    pub variable_bytes: usize,
    pub constant_bytes: usize,
    pub arena_bytes: usize,
    pub frame_bytes: usize,
    /// What a memory budget has cost, if it made the plan repeat launches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recomputation: Option<RecomputationCost>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct RecomputationCost {
    pub launches: usize,
    /// Their time over that of the other launches, by the cost model.
    pub added_share: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct ProfileSummary {
    pub device: String,
    pub replays: usize,
    /// From the first start to the last end, in the median replay.
    pub step_us: f64,
    /// The total time of the launches on the critical path.
    pub critical_path_us: f64,
    /// The total time of all launches.
    pub busy_us: f64,
    pub dropped_records: u64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct ReportNode {
    pub id: usize,
    /// The keyword of a statement, or `upload`, `map`, `row`, `column`, `pack`, `matmul`, `sort`, the keyword of a
    /// scan or a scatter, `report` or `commit`.
    pub kind: &'static str,
    pub title: String,
    /// The scope that most of its work comes from, outermost first.
    pub scope: Vec<String>,
    /// `input`, `forward`, `recomputed`, `backward` or `effect`.
    pub pass: &'static str,
    pub calls: Vec<UserCall>,
    pub after: Vec<ReportEdge>,
    /// For a statement, `per launch` or `constant`, if it brings in a value of that kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub given: Option<&'static str>,
    #[serde(flatten)]
    pub launch: Option<LaunchReport>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct LaunchReport {
    /// Whether it is on the critical path: by time if there is a profile, and else by count.
    pub critical: bool,
    /// For each of its calls, an estimate of the share of its work.
    pub shares: Vec<f64>,
    /// The booleans of its guard. The launch is skipped unless all are true.
    pub conditions: Vec<ReportAccess>,
    pub reads: Vec<ReportAccess>,
    pub writes: Vec<ReportAccess>,
    /// The launches whose results it reads, each with why the two are not fused.
    pub stops: Vec<ReportStop>,
    /// The passes that have joined work into it.
    pub fused_by: Vec<&'static str>,
    /// Its index in [`Report::kernels`].
    pub kernel: Option<usize>,
    /// For a loop, the launches of one trip. Those of a loop inside follow it, indented.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trip: Vec<TripLaunch>,
    pub bytes: u64,
    pub flops: u64,
    /// The bytes of the workspace that hold a value while it runs.
    pub live_bytes: usize,
    #[serde(flatten)]
    pub time: Option<LaunchTime>,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct TripLaunch {
    pub title: String,
    /// Its index in [`Report::kernels`].
    pub kernel: Option<usize>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(super) struct LaunchTime {
    /// In the median replay.
    pub start_us: f64,
    pub end_us: f64,
    /// The median over the replays.
    pub time_us: f64,
    pub bytes_per_s: f64,
    pub flops_per_s: f64,
    /// On a GPU, what the best kernel for its bytes and its arithmetic would take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
}

impl LaunchTime {
    /// The time that it takes beyond its floor, if that is too much to put down to a library's start or to other launches.
    pub fn excess_us(&self) -> Option<f64> {
        self.floor_us.filter(|floor| self.time_us > 3.0 * floor + 5.0).map(|floor| self.time_us - floor)
    }
}

/// One call by the user, with the ops that come from it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(super) struct UserCall {
    /// Such as `gradient of linear in "head"`.
    pub label: String,
    pub call: String,
    /// `file:line`
    pub site: Option<String>,
    pub ops: Vec<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct ReportEdge {
    pub from: usize,
    pub reason: String,
}

/// Why a launch is not fused with one whose result it reads.
#[derive(Clone, Debug, Serialize)]
pub(super) struct ReportStop {
    #[serde(flatten)]
    pub edge: ReportEdge,
    /// What the user could change, as a sentence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(super) struct ReportAccess {
    /// Such as `matmul f32[128, 256]` or `param "w" f32[10]`.
    pub what: String,
    /// Such as `workspace[0..512]`. A variable has memory of its own.
    pub place: Option<String>,
    /// How many bytes of that it touches, which for a slice are fewer than all.
    pub bytes: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct KernelReport {
    pub name: String,
    pub blocks: usize,
    pub threads: usize,
    pub source: String,
    /// The source file of Refrain that generated it.
    pub generators: Vec<&'static str>,
    /// Where the source holds templates that many kernels share: the first line of each, counted from 0, and its end.
    pub template_lines: Vec<[usize; 2]>,
}

/// A buffer in the workspace, with the first and the last launch that touch it.
#[derive(Clone, Debug, Serialize)]
pub(super) struct WorkspaceBlock {
    pub what: String,
    pub offset: usize,
    pub bytes: usize,
    pub first: usize,
    pub last: usize,
}

/// A part of each frame's pinned memory.
#[derive(Clone, Debug, Serialize)]
pub(super) struct ArenaEntry {
    pub what: String,
    pub offset: usize,
    pub bytes: usize,
    /// The launches that read or write it.
    pub launches: Vec<usize>,
    /// How it is transferred, as the words that precede the list of launches.
    pub route: &'static str,
    /// If it is copied to the device, the launches that read that copy.
    pub users: Vec<usize>,
}

impl UserCall {
    pub fn new(origin: &Origin, source_lines: bool) -> Self {
        let site = source_lines.then(|| origin.site.to_string());
        Self { label: origin.label(), call: origin.call.to_string(), site, ops: Vec::new() }
    }

    /// The label, followed by the source line if there is one.
    pub fn label_with_site(&self) -> String {
        self.site.as_ref().map_or(self.label.clone(), |site| format!("{} at {site}", self.label))
    }
}

fn scope(origin: &Origin) -> Vec<String> {
    const MAX_DEPTH: usize = 16;
    // PyTorch joins the names of modules by dots.
    let separators: &[char] = if origin.site.file().ends_with(".py") { &['/', '.'] } else { &['/'] };
    origin.scope.splitn(MAX_DEPTH, separators).filter(|part| !part.is_empty()).map(str::to_owned).collect()
}

fn pass(origin: &Origin) -> &'static str {
    match origin.phase {
        Phase::Forward => "forward",
        Phase::Recomputed => "recomputed",
        Phase::Backward => "backward",
    }
}
