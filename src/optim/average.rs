//! Averages of weights, which are updated inside the step.

use std::borrow::Borrow;

use super::hyper::{claim, hyper};
use crate::base::DType;
use crate::graph::{Graph, Init, Mistake, Operand, Port, Recorded, Role, Tensor, Term, Var};

/// How many steps a running sum holds before it moves into the next one, which bounds its rounding error.
const FLUSH_EVERY: i64 = 16384;

/// The mean of the weights over a sliding window: PaddlePaddle's `average_accumulates`, bit for bit.
///
/// For each parameter it keeps `sum_1`, `sum_2`, `sum_3` and the three [`Counters`], as
/// `average.<parameter>.<part>`. A window closes once it holds `rate` times all steps so far, but at
/// least `min` and at most `max` of them. The average is over the last closed window and the open one.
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
/// While they are applied, the trained values wait in `<name>.<parameter>.backup`, and a launch that
/// would accumulate fails: restoring would otherwise undo that training without a word.
#[derive(Clone, Debug)]
pub struct Average {
    name: String,
    is_windowed: bool,
    ports: Vec<(Port, Role)>,
}

/// One variable and the state of its average, in some graph.
struct Parts<'a, 'g> {
    name: &'a str,
    variable: Var<'g>,
}

impl<'g> Parts<'_, 'g> {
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
    /// A window of `rate` times the steps so far, between Paddle's bounds of 10,000 and 10,000.
    pub fn new(rate: impl Operand<'g>) -> Self {
        Self { name: "average".to_owned(), rate: Term::of(rate), window: [Term::of(10_000); 2] }
    }

    /// Sets the least and the most steps of a window.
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
            let rate = hyper(graph, "the rate", self.rate, 0.0..)?.cast(DType::F32);
            let [min, max] = self.window.map(|bound| hyper(graph, "a bound of the window", bound, 0.0..));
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
            Ok(move |parts: &Parts<'_, 'g>| {
                let [first, second, third] = parts.sums();
                let [updates, open, closed] = parts.counters();
                updates.set(updates + 1);
                open.set(open + 1);
                first.set(first + parts.variable.get().cast(first.dtype()));

                let flushes = (updates % FLUSH_EVERY).eq(0);
                second.set(flushes.if_else(second + first, second));
                first.set(flushes.if_else(0, first));

                // The product is rounded to `f32` for every type of parameter, as in Paddle.
                let share = (updates.get().cast(DType::F32) * rate).cast(DType::I64);
                let closes = open.get().ge(min) & open.get().ge(share.minimum(max));
                third.set(closes.if_else(first + second, third));
                closed.set(closes.if_else(open, closed));
                [first, second, open].iter().for_each(|part| part.set(closes.if_else(0, *part)));
            })
        })
    }
}

impl<'g> Ema<'g> {
    /// Keeps `decay` of the average at each step.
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
            let share = 1.0 - hyper(graph, "the decay", self.decay, 0.0..=1.0)?;
            Ok(move |parts: &Parts<'_, 'g>| {
                let average = parts.sum("average");
                let updates = parts.counter("num_updates");
                let value = parts.variable.get().cast(average.dtype());
                average
                    .set(updates.get().eq(0).if_else(value, average + (value - average) * share.cast(average.dtype())));
                updates.set(updates + 1);
            })
        })
    }
}

impl Average {
    /// Records the step that `rule` makes, for each of `variables`.
    #[track_caller]
    fn record<'g, V: Borrow<Var<'g>>, Step: Fn(&Parts<'_, 'g>)>(
        name: &str,
        call: &'static str,
        is_windowed: bool,
        variables: impl IntoIterator<Item = V>,
        rule: impl FnOnce(&'g Graph) -> Recorded<Step>,
    ) -> Self {
        let variables: Vec<Var<'g>> = variables.into_iter().map(|variable| *variable.borrow()).collect();
        let mut average = Self { name: name.to_owned(), is_windowed, ports: Vec::new() };
        let Some(graph) = variables.first().map(|variable| variable.graph()) else { return average };
        graph.attempt_in_scope(name, call, || {
            let step = rule(graph)?;
            let mut seen = std::collections::HashSet::new();
            let mut applied = Vec::new();
            for variable in variables.into_iter().filter(|variable| seen.insert(variable.name())) {
                let parts = Parts { name, variable };
                let shape = graph.own(variable.get())?.expect_float()?.dims()?;
                average.ports.push((Port { name: variable.name(), dtype: variable.dtype(), shape }, variable.role()?));
                // Declared now, so that every checkpoint of the run holds the same variables.
                _ = parts.backup();
                applied.push(claim(parts.is_applied())?.get());
                step(&parts);
            }
            // Also a launch that only gathers gradients for a later update would train on the averages.
            graph.unconditionally(|| {
                let any_applied = applied.into_iter().fold(graph.zeros(DType::Bool, []), |any, applied| any | applied);
                graph.require(!any_applied, "the averaged weights are applied; restore them before training on");
            });
            Ok(())
        });
        average
    }

    fn parts<'g>(&self, graph: &'g Graph) -> impl Iterator<Item = Parts<'_, 'g>> {
        self.ports.iter().map(move |(Port { name, dtype, shape }, role)| {
            let variable = match role {
                Role::Param => graph.param(name, *dtype, &shape[..], Init::Zeros),
                Role::State => graph.state(name, *dtype, &shape[..], Init::Zeros),
                Role::Data | Role::Table | Role::Copy => graph.data(name, *dtype, &shape[..], Init::Zeros),
            };
            Parts { name: &self.name, variable }
        })
    }

    /// A variable's average, and whether any step has gone into it.
    fn mean<'g>(&self, parts: &Parts<'_, 'g>) -> (Tensor<'g>, Tensor<'g>) {
        let (mean, steps) = if self.is_windowed {
            let [first, second, third] = parts.sums();
            let [_, open, closed] = parts.counters();
            ((first + second + third) / (open + closed).cast(first.dtype()), open + closed)
        } else {
            (parts.sum("average").get(), parts.counter("num_updates").get())
        };
        (mean.cast(parts.variable.dtype()), steps.gt(0))
    }

    /// The average of `variable`, in its graph, without changing it. It is the variable's own value
    /// until a step has been accumulated.
    #[track_caller]
    pub fn of<'g>(&self, variable: Var<'g>) -> Tensor<'g> {
        variable.graph().call("average", || {
            self.expect_averaged(&variable.name())?;
            let (mean, exists) = self.mean(&Parts { name: &self.name, variable });
            Ok(exists.if_else(mean, variable))
        })
    }

    /// Records the writing of a parameter's [`Counters`], in the order of their fields. Given as
    /// [scalars](Graph::scalar), they lie in the arena and go up in each launch's copy node.
    #[track_caller]
    pub fn record_counters<'g>(&self, variable: Var<'g>, counters: [impl Operand<'g>; 3]) {
        let graph = variable.graph();
        graph.attempt("record_counters", || {
            self.counter_names(&variable.name())?;
            for (counter, value) in (Parts { name: &self.name, variable }).counters().into_iter().zip(counters) {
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
            for parts in self.parts(&graph) {
                let variable = parts.variable;
                let backup = parts.backup();
                let is_applied = parts.is_applied();
                if apply {
                    let (mean, exists) = self.mean(&parts);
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

    /// For each variable, the name of some state that exists once the accumulating step is captured.
    pub(crate) fn witnesses(&self) -> impl Iterator<Item = String> {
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
