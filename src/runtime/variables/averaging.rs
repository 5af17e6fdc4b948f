//! The methods of [`Average`] that need an engine: swapping the averaged weights in and out, and the counters.

use crate::base::{Error, Label, Result, Site};
use crate::graph::{Mistake, Origin, Phase};
use crate::optim::{Average, Counters};
use crate::runtime::Engine;

impl Average {
    /// Replaces the variables by their averages, after every launch so far, and keeps the trained
    /// values. It is an error if no step has been accumulated. Applying twice loses nothing.
    #[track_caller]
    pub fn apply(&self, engine: &Engine) -> Result<()> {
        self.run_swap(engine, true)
    }

    /// Puts the trained values back, bit for bit. It does nothing unless the averages are applied.
    #[track_caller]
    pub fn restore(&self, engine: &Engine) -> Result<()> {
        self.run_swap(engine, false)
    }

    #[track_caller]
    fn run_swap(&self, engine: &Engine, apply: bool) -> Result<()> {
        // Without this check, the capture below would create the variables that this engine lacks.
        let queue = engine.drained_queue()?;
        queue.variables.expect_all(self.applied_flag_names())?;
        drop(queue);
        engine.capture(&self.swap(apply))?.replay()?.wait()
    }

    /// The counters of a parameter's [`ModelAverage`](crate::optim::ModelAverage), after every launch so far.
    #[track_caller]
    pub fn counters(&self, engine: &Engine, parameter: &str) -> Result<Counters> {
        let names = self.names(parameter)?;
        let mut queue = engine.drained_queue()?;
        queue.variables.expect_all(&names)?;
        let [num_updates, num_accumulates, old_num_accumulates] =
            names.map(|name| engine.read_integer(&mut queue, &name));
        Ok(Counters {
            num_updates: num_updates?,
            num_accumulates: num_accumulates?,
            old_num_accumulates: old_num_accumulates?,
        })
    }

    /// Replaces those counters, after every launch so far. None may be negative.
    #[track_caller]
    pub fn set_counters(&self, engine: &Engine, parameter: &str, counters: Counters) -> Result<()> {
        let values = [counters.num_updates, counters.num_accumulates, counters.old_num_accumulates];
        if values.iter().any(|&value| value < 0) {
            let reason = format!("{counters:?} holds a negative count");
            return Err(Error::argument("counters", reason));
        }
        let names = self.names(parameter)?;
        let mut queue = engine.drained_queue()?;
        queue.variables.expect_all(&names)?;
        names
            .iter()
            .zip(values)
            .try_for_each(|(name, value)| engine.write_named(&mut queue, name, &value.to_ne_bytes()))
    }

    #[track_caller]
    fn names(&self, parameter: &str) -> Result<[String; 3]> {
        let origin =
            Origin { call: Label::Static("counters"), scope: "".into(), site: Site::caller(), phase: Phase::Forward };
        self.counter_names(parameter)
            .map_err(|mistake: Mistake| mistake.into_error(&origin).expect("it has no operands"))
    }
}
