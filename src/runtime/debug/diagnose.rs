//! Finds the op that made a NaN or an infinity.
//!
//! The failed launch changed nothing, and its scalars and inputs are kept, so it can run again. The second run updates
//! nothing, and probes the result of every op that leads to the failed check. Fusion changes no op's bits, so the
//! probes see the same values as the failed launch did.

use std::fmt;
use std::sync::Arc;

use super::probes::{Culprit, PROBES, Probes};
use crate::base::{Error, Result, Site};
use crate::compile::{self, Plan};
use crate::graph::{Node, Op, Origin, Phase};
use crate::runtime::Engine;
use crate::runtime::replay::SavedFeeds;

/// A launch that failed `require_finite`.
pub(in crate::runtime) struct NonFiniteLaunch {
    pub launch: u64,
    pub plan: Arc<Plan>,
    pub check: usize,
    pub feeds: SavedFeeds,
    /// The variables, if the engine does not own them.
    pub borrowed: Option<Vec<crate::backend::Span>>,
}

/// The first op of a launch that made a NaN or an infinity; see [`Engine::diagnose`].
#[derive(Clone, Debug)]
pub struct Diagnosis {
    launch: u64,
    op: &'static str,
    /// The name of an input, scalar or variable that brought the value in.
    name: Option<String>,
    is_nan: bool,
    origin: Origin,
    trips: Vec<usize>,
}

impl Diagnosis {
    /// The launch's number.
    pub fn launch(&self) -> u64 {
        self.launch
    }

    /// The op, such as `log` or `div`. It is `input`, `scalar` or `read` if the value came from outside.
    pub fn op(&self) -> &str {
        self.op
    }

    /// The method that recorded the op, such as `layer_norm`.
    pub fn call(&self) -> &str {
        &self.origin.call
    }

    /// The scopes around that call, joined by `/`.
    pub fn scope(&self) -> &str {
        &self.origin.scope
    }

    /// The line of that call.
    pub fn site(&self) -> &Site {
        &self.origin.site
    }

    /// Whether the op belongs to the call's gradient.
    pub fn is_backward(&self) -> bool {
        self.origin.phase == Phase::Backward
    }

    /// For each [loop](crate::Graph::scan) around the op, from the outside in, the row that its trip was at.
    pub fn trips(&self) -> &[usize] {
        &self.trips
    }

    /// Whether it made a NaN, and not only infinities.
    pub fn is_nan(&self) -> bool {
        self.is_nan
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let launch = self.launch;
        let value = if self.is_nan { "NaN" } else { "an infinity" };
        let trips = String::from_iter(self.trips.iter().map(|trip| format!(", trip {trip}")));
        match &self.name {
            Some(name) => write!(f, "launch {launch} started with {value} in {name:?} ({})", self.origin),
            None => write!(f, "in launch {launch}{trips}, `{}` made {value} in {}", self.op, self.origin),
        }
    }
}

impl Engine {
    /// After an [`Error::NotFinite`], runs that launch again op by op, and names the first op that
    /// made a NaN or infinity which reached the check. Infinities that come from constants, such as
    /// attention masks, are passed over.
    ///
    /// It changes nothing. It has to be called before any variable changes again.
    #[track_caller]
    pub fn diagnose(&self) -> Result<Diagnosis> {
        let at = Site::caller();
        let failed_launch = || {
            let reason = "no launch has failed `require_finite` since the variables last changed".to_owned();
            let queue = match self.drained_queue() {
                Err(Error::NotFinite { .. }) => self.queue(),
                other => other,
            };
            queue?.non_finite_launch.clone().ok_or(Error::InvalidArgument {
                what: "diagnose".to_owned(),
                reason,
                at: at.clone(),
            })
        };
        let failure = failed_launch()?;
        let check = &failure.plan.trace.checks[failure.check];
        let trace = failure.plan.outlined.as_ref().unwrap_or(&failure.plan.trace);
        // Rewrites drop checks, so one of the recording is known by its origin.
        let alike = trace.checks.iter().filter(|own| own.kind == check.kind && own.origin == check.origin);
        let masks =
            if failure.plan.outlined.is_some() { alike.map(|own| own.failed).collect() } else { vec![check.failed] };
        let (probed, probes) = Probes::of_step(trace, &masks);

        let plan = compile::plan(&probed, self.backend().machine());
        let mut step = self.build_on(plan, None, failure.borrowed.clone())?;
        step.restore_feeds(&failure.feeds)?;
        let findings = step.replay()?.vec::<u8>(PROBES)?;
        // Another thread may have changed the variables meanwhile.
        failed_launch()?;

        let Culprit { node: Node { op, origin, .. }, is_nan, trips } = probes.culprit(&findings);
        let name = match op {
            Op::Input(number) => Some(&*trace.inputs[number].name),
            Op::Scalar(number) => Some(&*trace.scalars[number].name),
            Op::Read(number) => trace.variables[number].original().or(Some(&trace.variables[number].port.name)),
            _ => None,
        };
        Ok(Diagnosis { launch: failure.launch, op: op.name(), name: name.map(str::to_owned), is_nan, origin, trips })
    }
}
