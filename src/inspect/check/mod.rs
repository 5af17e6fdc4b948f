//! Finds the first launch that disagrees with the reference interpreter.

mod compare;

use std::fmt;

use serde::Serialize;

use self::compare::{CheckCounts, WrittenBuffer, WrongLaunch};
use super::Feeds;
use super::report::{Report, UserCall};
use crate::base::{Error, Result, Site, Value, memory};
use crate::compile::{Buffer, Plan, Space};
use crate::graph::Graph;
use crate::runtime::{Engine, Step};

/// The reference keeps 24 bytes for each element of each op of a launch.
const MAX_ELEMENTS: usize = 1 << 27;

/// Replays a few steps beside a naive interpreter.
///
/// Each step first runs launch by launch. The interpreter computes a launch's ops from the values that
/// the device really has, so errors do not pile up, and allows only what rounding can explain. The step
/// is then undone and replayed as a whole, which must give the same bits.
///
/// ```
/// # use refrain::{DType, Device, Engine, Graph, inspect::{Check, Feeds}};
/// # let g = Graph::new();
/// # g.output("p", g.input("x", DType::F32, [64, 10]).softmax(-1));
/// let mut feeds = Feeds::new(&g)?;
/// feeds.make_up()?;
/// let verdict = Check::new().run(&Engine::new(Device::best()?)?, &g, &feeds)?;
/// assert!(verdict.mismatch().is_none(), "{verdict}");
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Check {
    steps: usize,
}

/// What a [`Check`] found. It prints as a report for people.
#[derive(Clone, Debug)]
#[must_use = "a wrong kernel is no error, so look at `mismatch`"]
pub struct Verdict {
    device: String,
    steps: usize,
    counts: CheckCounts,
    mismatch: Option<Mismatch>,
}

/// The first launch that gave a wrong value. It prints with its kernel, ops and source lines.
#[derive(Clone, Debug)]
pub struct Mismatch(MismatchDetails);

#[derive(Clone, Debug, Serialize)]
struct MismatchDetails {
    step: usize,
    launch: usize,
    title: String,
    kernel: Option<String>,
    reason: String,
    calls: Vec<UserCall>,
}

impl Default for Check {
    fn default() -> Self {
        Self { steps: 2 }
    }
}

/// Estimates the host memory of a check: the reference's values and bounds for one op, and copies of the variables.
fn host_bytes(plan: &Plan) -> usize {
    let dag = &plan.trace.dag;
    let each = size_of::<Value>() + size_of::<f64>();
    let one_op = |id| dag.operands(id).into_iter().chain([id]).map(|id| dag[id].count()).sum::<usize>();
    let stored = plan.trace.variables.iter().map(|variable| 2 * variable.port.bytes());
    each * dag.ids().map(one_op).max().unwrap_or(0) + stored.sum::<usize>()
}

impl Check {
    /// A check of two steps, so that the second starts from an optimizer's state.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how many steps are compared.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps }
    }

    /// Captures and checks `graph`. The engine's variables change as in that many replays, and no other
    /// thread should change them meanwhile. A launch that rightly fails gives its error. No tensor may have
    /// more than 2^27 elements.
    #[track_caller]
    pub fn run(&self, engine: &Engine, graph: &Graph, feeds: &Feeds) -> Result<Verdict> {
        let dag = graph.trace()?.dag;
        let at = Site::caller();
        let reason = match dag.ids().map(|id| &dag[id]).find(|node| node.count() > MAX_ELEMENTS) {
            Some(node) => format!(
                "{} has shape {:?}, beyond the reference's 2^27 elements; use a smaller batch",
                node.origin, node.shape
            ),
            None if engine.ranks().count() > 1 && (engine.is_sharding() || graph.trace()?.has_collectives()) => {
                "the reference is one rank, so check this graph on an engine of its own".to_owned()
            }
            None if self.steps == 0 => "0 steps check nothing".to_owned(),
            None => {
                let mut step = engine.capture(graph)?;
                memory::expect(host_bytes(&step.plan()))?;
                return self.run_step(engine, &mut step, feeds);
            }
        };
        Err(Error::InvalidArgument { what: "check".to_owned(), reason, at })
    }

    #[track_caller]
    pub(crate) fn run_step(&self, engine: &Engine, step: &mut Step, feeds: &Feeds) -> Result<Verdict> {
        let plan = step.plan();
        let mut verdict =
            Verdict { device: engine.device().to_string(), steps: 0, counts: CheckCounts::default(), mismatch: None };
        while verdict.steps < self.steps && verdict.mismatch.is_none() {
            feeds.supply(step, verdict.steps)?;
            let compared = compare::launches(&plan, &mut step.stepper()?, feeds, verdict.steps, &mut verdict.counts)?;
            let wrong = match compared {
                Ok(effects) => compare_replay(engine, step, &plan, effects)?,
                Err(wrong) => Some(wrong),
            };
            verdict.steps += 1;
            verdict.mismatch = wrong.map(|wrong| Mismatch::new(&plan, verdict.steps, wrong));
        }
        Ok(verdict)
    }
}

/// Replays the step as a whole, and finds the first of `effects` whose bytes differ from the launch-by-launch run.
#[track_caller]
fn compare_replay(
    engine: &Engine,
    step: &mut Step,
    plan: &Plan,
    effects: Vec<WrittenBuffer>,
) -> Result<Option<WrongLaunch>> {
    let run = step.replay()?;
    let outputs = run.results()?;
    let mut wrong = None;
    for WrittenBuffer { launch, buffer, bytes } in effects {
        let replayed = match buffer {
            Buffer::Fixed(Space::Variable(number)) => engine.read_bytes(&plan.trace.variables[number].port.name)?,
            Buffer::Output(number) => outputs[number].clone(),
            _ => continue,
        };
        if replayed != bytes && wrong.is_none() {
            let what = plan.describe(buffer);
            let reason = format!(
                "{what} is right when launches run one by one, but differs in a whole replay, \
                 so this launch or one before it races"
            );
            wrong = Some(WrongLaunch { launch, reason });
        }
    }
    Ok(wrong)
}

impl Verdict {
    /// The first wrong launch, if there is one.
    pub fn mismatch(&self) -> Option<&Mismatch> {
        self.mismatch.as_ref()
    }

    /// The verdict as one line of JSON.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct VerdictJson<'a> {
            device: &'a str,
            steps: usize,
            #[serde(flatten)]
            counts: CheckCounts,
            mismatch: Option<&'a MismatchDetails>,
        }
        let mismatch = self.mismatch.as_ref().map(|Mismatch(details)| details);
        super::json(&VerdictJson { device: &self.device, steps: self.steps, counts: self.counts, mismatch })
    }
}

impl Mismatch {
    fn new(plan: &Plan, step: usize, WrongLaunch { launch, reason }: WrongLaunch) -> Self {
        let mut report = Report::of_plan(plan, true);
        let node = report.nodes.swap_remove(launch);
        let kernel =
            node.launch.and_then(|details| details.kernel).map(|kernel| report.kernels.swap_remove(kernel).name);
        Self(MismatchDetails { step, launch, title: node.title, kernel, reason, calls: node.calls })
    }

    /// The step, counted from 1.
    pub fn step(&self) -> usize {
        self.0.step
    }

    /// The launch's number in the plan's dump, for the engine's [device](super::Dump::device).
    pub fn launch(&self) -> usize {
        self.0.launch
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MismatchDetails { step, launch, title, kernel, reason, calls } = &self.0;
        let kernel = kernel.as_ref().map_or(String::new(), |kernel| format!(" (kernel {kernel})"));
        write!(f, "launch #{launch} {title}{kernel} is wrong in step {step}\n  {reason}")?;
        super::text::calls(calls).iter().try_for_each(|call| write!(f, "\n  | {call}"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, steps, .. } = self;
        let CheckCounts { launches, skipped_launches, elements, undecided_elements } = self.counts;
        if let Some(mismatch) = &self.mismatch {
            return write!(f, "on {device}, {mismatch}");
        }
        write!(f, "{launches} launches in {steps} steps on {device} agree with the reference, in {elements} elements")?;
        if undecided_elements > 0 {
            write!(f, "\n{undecided_elements} more elements could be anything within rounding, and were not compared")?;
        }
        if skipped_launches > 0 {
            write!(f, "\n{skipped_launches} more launches were in `when` blocks that were not taken")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
