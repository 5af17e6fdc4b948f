//! Averages of weights, which are updated inside the step.

use std::borrow::Borrow;

use super::hyper::{claim_state, hyperparameter};
use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Operand, Port, Recorded, Role, Tensor, Term, Var};

/// Every this many steps, `sum_1` is flushed into `sum_2`, which bounds its rounding error.
const FLUSH_EVERY: i64 = 16384;

/// The mean of the weights over a sliding window: PaddlePaddle's `average_accumulates`, bit for bit.
///
/// For each parameter it keeps `sum_1`, `sum_2`, `sum_3` and the three [`Counters`], as `average.<parameter>.<part>`. A
/// window closes once its length reaches `rate` times the number of steps so far, clamped to `min..=max`. The average
/// is over the last closed window and the open one.
///
/// ```
/// # use refrain::{DType, Device, Engine, Graph, Init, optim::{ModelAverage, Optimizer, Sgd}};
/// # let g = Graph::new();
/// # let loss = g.param("w", DType::F32, [], Init::Zeros).get();
/// Sgd::new(1.0).minimize(loss);
/// let average = ModelAverage::new(0.15).window(100, 1000).accumulate(g.params(""));
///
/// let engine = Engine::new(Device::best()?)?;
/// let mut step = engine.capture(&g)?;
/// for _ in 0..3 {
///     step.replay()?;
/// }
/// average.apply(&engine)?;
/// assert_eq!(engine.read::<f32>("w")?, [-2.0]);
/// average.restore(&engine)?;
/// assert_eq!(engine.read::<f32>("w")?, [-3.0]);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "it records nothing until `accumulate`"]
pub struct ModelAverage<'g> {
    name: String,
    rate: Term<'g>,
    window: [Term<'g>; 2],
}

/// An exponential moving average of the weights, as `ema.<parameter>.average` and `.num_updates`.
///
/// As in PyTorch's `AveragedModel`, the first step copies the weights.
#[derive(Clone, Debug)]
#[must_use = "it records nothing until `accumulate`"]
pub struct Ema<'g> {
    name: String,
    decay: Term<'g>,
}

/// The counters of one parameter's [`ModelAverage`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// All steps so far.
    pub num_updates: i64,
    /// The steps in the open window.
    pub num_accumulates: i64,
    /// The steps in the last closed window.
    pub old_num_accumulates: i64,
}

impl Counters {
    pub(crate) const PARTS: [&str; 3] = ["num_updates", "num_accumulates", "old_num_accumulates"];
}

/// The averages of some variables. It borrows no graph, and swaps them in and out of an engine.
///
/// While the averages are applied, the trained values are kept in `<name>.<parameter>.backup`, and a launch that would
/// accumulate fails. Restoring would otherwise silently undo that launch's training.
#[derive(Clone, Debug)]
pub struct Average {
    name: String,
    is_windowed: bool,
    ports: Vec<(Port, Role)>,
}

/// Declares the state variables of one variable's average, in that variable's graph.
struct AverageState<'a, 'g> {
    name: &'a str,
    variable: Var<'g>,
}

impl<'g> AverageState<'_, 'g> {
    fn state(&self, part: &str, dtype: DType, shape: Vec<usize>) -> Var<'g> {
        self.variable.graph().state(format!("{}.{}.{part}", self.name, self.variable.name()), dtype, shape, Init::Zeros)
    }

    fn sum(&self, part: &str) -> Var<'g> {
        self.state(part, self.variable.dtype().wide(), self.variable.shape())
    }

    fn counter(&self, part: &str) -> Var<'g> {
        self.state(part, DType::I64, Vec::new())
    }

    fn sums(&self) -> [Var<'g>; 3] {
        ["sum_1", "sum_2", "sum_3"].map(|part| self.sum(part))
    }

    fn counters(&self) -> [Var<'g>; 3] {
        Counters::PARTS.map(|part| self.counter(part))
    }

    fn backup(&self) -> Var<'g> {
        self.state("backup", self.variable.dtype(), self.variable.shape())
    }

    fn is_applied(&self) -> Var<'g> {
        self.state("applied", DType::Bool, Vec::new())
    }
}

impl<'g> ModelAverage<'g> {
    /// A window of `rate` times the steps so far. Its minimum and maximum length are both 10,000 by default, as in
    /// Paddle.
    pub fn new(rate: impl Operand<'g>) -> Self {
        Self { name: "average".to_owned(), rate: Term::of(rate), window: [Term::of(10_000); 2] }
    }

    /// Sets the minimum and maximum length of a window, in steps.
    pub fn window(self, min: impl Operand<'g>, max: impl Operand<'g>) -> Self {
        Self { window: [Term::of(min), Term::of(max)], ..self }
    }

    /// Replaces `average` in the names of the state.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Adds the variables' current values, so record it after the optimizer.
    #[track_caller]
    pub fn accumulate<V: Borrow<Var<'g>>>(&self, variables: impl IntoIterator<Item = V>) -> Average {
        Average::record(&self.name, "model_average", true, variables, |graph| {
            let rate = hyperparameter(graph, "the rate", self.rate, 0.0..)?.cast(DType::F32);
            let [min, max] = self.window.map(|bound| hyperparameter(graph, "a bound of the window", bound, 0.0..));
            let min = min?.cast(DType::I64);
            let max = max?.cast(DType::I64);
            if let [Some(min), Some(max)] = self.window.map(Term::literal)
                && min > max
            {
                return Err(Mistake::argument(format!("the window's minimum {min} is above its maximum {max}")));
            }
            graph.require(
                rate.ge(0) & min.ge(0) & min.le(max),
                "a model average needs a rate of at least 0, and 0 <= min <= max",
            );
            Ok(move |state: &AverageState<'_, 'g>| {
                let [sum_1, sum_2, sum_3] = state.sums();
                let [updates, open, closed] = state.counters();
                updates.set(updates + 1);
                open.set(open + 1);
                sum_1.set(sum_1 + state.variable.get().cast(sum_1.dtype()));

                let flushes = (updates % FLUSH_EVERY).eq(0);
                sum_2.set(flushes.if_else(sum_2 + sum_1, sum_2));
                sum_1.set(flushes.if_else(0, sum_1));

                // As in Paddle, `updates * rate` is rounded to `f32` whatever the parameter's type.
                let target_window = (updates.get().cast(DType::F32) * rate).cast(DType::I64);
                let closes = open.get().ge(min) & open.get().ge(target_window.minimum(max));
                sum_3.set(closes.if_else(sum_1 + sum_2, sum_3));
                closed.set(closes.if_else(open, closed));
                [sum_1, sum_2, open].iter().for_each(|part| part.set(closes.if_else(0, *part)));
            })
        })
    }
}

impl<'g> Ema<'g> {
    /// Each step computes `decay * average + (1 - decay) * weights`.
    pub fn new(decay: impl Operand<'g>) -> Self {
        Self { name: "ema".to_owned(), decay: Term::of(decay) }
    }

    /// Replaces `ema` in the names of the state.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Mixes in the variables' current values, so record it after the optimizer.
    #[track_caller]
    pub fn accumulate<V: Borrow<Var<'g>>>(&self, variables: impl IntoIterator<Item = V>) -> Average {
        Average::record(&self.name, "ema", false, variables, |graph| {
            let weight = 1.0 - hyperparameter(graph, "the decay", self.decay, 0.0..=1.0)?;
            Ok(move |state: &AverageState<'_, 'g>| {
                let average = state.sum("average");
                let updates = state.counter("num_updates");
                let value = state.variable.get().cast(average.dtype());
                average.set(
                    updates.get().eq(0).if_else(value, average + (value - average) * weight.cast(average.dtype())),
                );
                updates.set(updates + 1);
            })
        })
    }
}

impl Average {
    /// Records the update of the average of each of `variables`. `make_update` checks the hyperparameters once, and
    /// returns the function that records one variable's update.
    #[track_caller]
    fn record<'g, V: Borrow<Var<'g>>, UpdateFn: Fn(&AverageState<'_, 'g>)>(
        name: &str,
        call: &'static str,
        is_windowed: bool,
        variables: impl IntoIterator<Item = V>,
        make_update: impl FnOnce(&'g Graph) -> Recorded<UpdateFn>,
    ) -> Self {
        let variables: Vec<Var<'g>> = variables.into_iter().map(|variable| *variable.borrow()).collect();
        let mut average = Self { name: name.to_owned(), is_windowed, ports: Vec::new() };
        let Some(graph) = variables.first().map(|variable| variable.graph()) else { return average };
        graph.attempt_in_scope(name, call, || {
            let update = make_update(graph)?;
            let mut seen = std::collections::HashSet::new();
            let mut applied = Vec::new();
            for variable in variables.into_iter().filter(|variable| seen.insert(variable.name())) {
                let state = AverageState { name, variable };
                let shape = graph.own(variable.get())?.expect_float()?.dims()?;
                average.ports.push((Port { name: variable.name(), dtype: variable.dtype(), shape }, variable.role()?));
                // Declared here although unused, so that every checkpoint of the run holds the same variables.
                _ = state.backup();
                applied.push(claim_state(state.is_applied())?.get());
                update(&state);
            }
            // The check applies outside any `when` block too: a launch that only accumulates gradients for a later
            // update would also train on the averages.
            graph.unconditionally(|| {
                let any_applied = applied.into_iter().fold(graph.zeros(DType::Bool, []), |any, applied| any | applied);
                graph.require(!any_applied, "the averaged weights are applied; restore them before training on");
            });
            Ok(())
        });
        average
    }

    fn states<'g>(&self, graph: &'g Graph) -> impl Iterator<Item = AverageState<'_, 'g>> {
        self.ports.iter().map(move |(Port { name, dtype, shape }, role)| {
            let variable = match role {
                Role::Param => graph.param(name, *dtype, &shape[..], Init::Zeros),
                Role::State => graph.state(name, *dtype, &shape[..], Init::Zeros),
                Role::Data | Role::Table | Role::Copy => graph.data(name, *dtype, &shape[..], Init::Zeros),
            };
            AverageState { name: &self.name, variable }
        })
    }

    /// A variable's average, and whether any step has gone into it.
    fn mean<'g>(&self, state: &AverageState<'_, 'g>) -> (Tensor<'g>, Tensor<'g>) {
        let (mean, steps) = if self.is_windowed {
            let [sum_1, sum_2, sum_3] = state.sums();
            let [_, open, closed] = state.counters();
            ((sum_1 + sum_2 + sum_3) / (open + closed).cast(sum_1.dtype()), open + closed)
        } else {
            (state.sum("average").get(), state.counter("num_updates").get())
        };
        (mean.cast(state.variable.dtype()), steps.gt(0))
    }

    /// The average of `variable` as a tensor in the same graph. The variable is not changed. Until a step has been
    /// accumulated, the result is the variable's own value.
    #[track_caller]
    pub fn of<'g>(&self, variable: Var<'g>) -> Tensor<'g> {
        variable.graph().call("average", || {
            self.expect_averaged(&variable.name())?;
            let (mean, exists) = self.mean(&AverageState { name: &self.name, variable });
            Ok(exists.if_else(mean, variable))
        })
    }

    /// Records an assignment of a parameter's [`Counters`], in the order of their fields. Values given as
    /// [scalars](Graph::scalar) are uploaded from the arena by each launch's copy node.
    #[track_caller]
    pub fn record_counters<'g>(&self, variable: Var<'g>, counters: [impl Operand<'g>; 3]) {
        let graph = variable.graph();
        graph.attempt("record_counters", || {
            self.counter_names(&variable.name())?;
            for (counter, value) in (AverageState { name: &self.name, variable }).counters().into_iter().zip(counters) {
                counter.set(Term::of(value).to(graph, DType::I64)?);
                graph.require(counter.get().ge(0), "a counter of a model average cannot be negative");
            }
            Ok(())
        });
    }

    /// A graph that swaps the averages in, or back out. Doing either twice changes nothing.
    #[track_caller]
    pub(crate) fn swap(&self, apply: bool) -> Graph {
        let graph = Graph::new();
        graph.attempt_in_scope(&self.name, if apply { "apply" } else { "restore" }, || {
            if self.ports.is_empty() {
                return Err(Mistake::argument(
                    "no variables are averaged; `params` finds only those declared before it",
                ));
            }
            for state in self.states(&graph) {
                let variable = state.variable;
                let backup = state.backup();
                let is_applied = state.is_applied();
                if apply {
                    let (mean, exists) = self.mean(&state);
                    graph.require(exists, "no step has been accumulated, so there is no average to apply");
                    backup.set(is_applied.get().if_else(backup, variable));
                    variable.set(mean);
                } else {
                    variable.set(is_applied.get().if_else(backup, variable));
                    // An evaluation then leaves no trace in later checkpoints.
                    backup.set(0);
                }
                is_applied.set(i64::from(apply));
            }
            Ok(())
        });
        graph
    }

    /// The name of each variable's `applied` flag, which exists in an engine once the accumulating step is captured.
    pub(crate) fn applied_flag_names(&self) -> impl Iterator<Item = String> {
        self.ports.iter().map(|(port, _)| format!("{}.{}.applied", self.name, port.name))
    }

    fn expect_averaged(&self, variable: &str) -> Recorded<()> {
        if self.ports.iter().any(|(port, _)| port.name == variable) {
            Ok(())
        } else {
            Err(Mistake::argument(format!("{variable:?} is not among the averaged variables")))
        }
    }

    pub(crate) fn counter_names(&self, variable: &str) -> Recorded<[String; 3]> {
        self.expect_averaged(variable)?;
        if !self.is_windowed {
            return Err(Mistake::argument("only a `ModelAverage` has these counters"));
        }
        Ok(Counters::PARTS.map(|part| format!("{}.{variable}.{part}", self.name)))
    }
}
