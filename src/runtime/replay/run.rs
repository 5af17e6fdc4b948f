//! `Run`: one launch, and its results.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::queue::LaunchOutcome;
use super::ring::Ring;
use crate::base::{Element, Error, HostTensor, Result, Site, memory, values_of};
use crate::compile::Plan;
use crate::graph::{Port, taken_flag};
use crate::runtime::Engine;

/// One launch of a [`Step`](crate::Step). It owns its results, which later launches never change.
///
/// A run may be dropped at any time. If its launch fails, the error then comes from the next
/// `replay` that sees it, or from the engine's next `sync`, `read`, `write`, `seed`, `save`
/// or `load`.
pub struct Run {
    engine: Engine,
    plan: Arc<Plan>,
    output_numbers: Arc<HashMap<String, usize>>,
    step: u64,
    number: u64,
    outcome: Arc<LaunchOutcome>,
    /// The numbers of the outputs that `output_to` sent to device tensors.
    device_outputs: Vec<usize>,
}

impl Run {
    pub(super) fn new(
        engine: Engine,
        ring: &Ring,
        number: u64,
        outcome: Arc<LaunchOutcome>,
        device_outputs: Vec<usize>,
    ) -> Self {
        Self {
            engine,
            plan: ring.plan.clone(),
            output_numbers: ring.output_numbers.clone(),
            step: ring.step,
            number,
            outcome,
            device_outputs,
        }
    }

    /// The launch's number on its engine, counted from 1. Errors name launches by it.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Waits for this launch, and not for later ones.
    pub fn wait(&self) -> Result<()> {
        self.results().map(drop)
    }

    /// Waits, and returns an output that has one element.
    #[track_caller]
    pub fn item<T: Element>(&self, name: &str) -> Result<T> {
        let (_, port) = self.output(name)?;
        if port.count() != 1 {
            let what = format!("output {name:?}");
            let expected = "one element".to_owned();
            let advice = Some("read it with `vec`".to_owned());
            return Err(Error::ShapeMismatch {
                what,
                expected,
                found: port.shape.to_vec(),
                advice,
                at: Site::caller(),
            });
        }
        Ok(self.vec(name)?[0])
    }

    /// Waits, and returns an output's elements in row-major order. An output of a `when` block that
    /// was not taken gives [`Error::DeadOutput`].
    ///
    /// `T` has to be the output's type. To convert, use [`tensor`](Self::tensor) and [`HostTensor::to_vec`].
    #[track_caller]
    pub fn vec<T: Element>(&self, name: &str) -> Result<Vec<T>> {
        let (number, port) = self.output(name)?;
        let converted = || format!("`run.tensor({name:?})?.to_vec::<{}>()`, or with `cast` in the graph", T::DTYPE);
        port.expect_read_as("output", T::DTYPE, converted, &Site::caller())?;
        values_of(self.bytes(number, name)?)
    }

    /// Like [`vec`](Self::vec), for an output of any type.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Result<HostTensor> {
        let (number, port) = self.output(name)?;
        Ok(HostTensor::from_bytes(
            port.dtype,
            &port.shape,
            memory::collected(self.bytes(number, name)?.iter().copied())?,
        ))
    }

    /// Waits, and says whether an output is dead: whether a `when` block around it was not taken.
    #[track_caller]
    pub fn is_dead(&self, name: &str) -> Result<bool> {
        let results = self.output(name).and_then(|_| self.results())?;
        Ok(self.output_numbers.get(&taken_flag(name)).is_some_and(|&flag| results[flag][0] == 0))
    }

    #[track_caller]
    fn bytes(&self, number: usize, name: &str) -> Result<&[u8]> {
        if self.is_dead(name)? {
            return Err(Error::DeadOutput { name: name.to_owned(), launch: self.number });
        }
        if self.device_outputs.contains(&number) {
            return Err(Error::argument(
                format!("output {name:?}"),
                "it went to the tensor that `output_to` was given",
            ));
        }
        Ok(&self.results()?[number])
    }

    #[track_caller]
    fn output(&self, name: &str) -> Result<(usize, &Port)> {
        let at = Site::caller();
        let ports = || self.plan.trace.outputs.iter().map(|(port, _)| port);
        let found = self.output_numbers.get(name).map(|&number| (number, &self.plan.trace.outputs[number].0));
        found.ok_or_else(|| Error::unknown("output", name, ports().map(|port| port.name.as_str()), at))
    }

    pub(crate) fn results(&self) -> Result<&[Vec<u8>]> {
        if let Some(Ok(results)) = self.outcome.get() {
            return Ok(results);
        }
        let mut queue = self.engine.queue_after(self.number)?;
        let outcome = self.outcome.get().expect("retiring a launch sets the outcome of a live run");
        outcome.as_deref().map_err(|error| {
            queue.reported_by_run(self.step, self.number, error);
            error.clone()
        })
    }
}

impl fmt::Debug for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Run(launch {})", self.number)
    }
}
