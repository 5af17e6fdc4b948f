use super::hyper::{claim_state, hyperparameter};
use crate::base::DType;
use crate::graph::{Grads, Init, Mistake, Operand, Tensor, Term};

/// Dynamic loss scaling, which keeps small `f16` gradients from vanishing, as PyTorch's `GradScaler`.
///
/// The device decides whether a step overflowed. Its state is `loss_scale.scale` and
/// `loss_scale.good_steps`. To skip bad steps without scaling, use [`Grads::all_finite`].
///
/// ```
/// # use refrain::{DType, Graph, Init, optim::{LossScale, Optimizer, Sgd}};
/// # let g = Graph::new();
/// # let loss = g.param("w", DType::F32, [], Init::Zeros).get();
/// let skipped = LossScale::new().step(loss, |grads| Sgd::new(0.1).apply(grads));
/// g.output("skipped", skipped);
/// # g.check().unwrap();
/// ```
#[derive(Clone, Debug)]
#[must_use = "it records nothing until `step`"]
#[doc(alias = "GradScaler")]
pub struct LossScale<'g> {
    name: String,
    initial: f64,
    growth: Term<'g>,
    interval: Term<'g>,
    backoff: Term<'g>,
    all_reduces: bool,
}

impl Default for LossScale<'_> {
    fn default() -> Self {
        Self {
            name: "loss_scale".to_owned(),
            initial: 65536.0,
            growth: Term::of(2.0),
            interval: Term::of(2000),
            backoff: Term::of(0.5),
            all_reduces: false,
        }
    }
}

impl<'g> LossScale<'g> {
    /// A scale of 65,536 that halves on overflow, and doubles after 2,000 good steps in a row.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the initial scale.
    pub fn initial(self, initial: f64) -> Self {
        Self { initial, ..self }
    }

    /// Multiplies the scale by `factor` after every `interval` good steps in a row.
    pub fn growth(self, factor: impl Operand<'g>, interval: impl Operand<'g>) -> Self {
        Self { growth: Term::of(factor), interval: Term::of(interval), ..self }
    }

    /// Multiplies the scale by `factor` on overflow.
    pub fn backoff(self, factor: impl Operand<'g>) -> Self {
        Self { backoff: Term::of(factor), ..self }
    }

    /// Takes the gradients' [mean over all ranks](Grads::all_reduce) before checking them for overflow, so that all
    /// ranks skip the same steps.
    pub fn all_reduce(self) -> Self {
        Self { all_reduces: true, ..self }
    }

    /// Replaces `loss_scale` in the names of the state. Each scale of an engine needs its own.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Differentiates the scaled `loss`, and records `apply` on the unscaled gradients in a
    /// [`when`](crate::Graph::when) block that is taken if all are finite. Returns whether the block is skipped.
    #[track_caller]
    pub fn step(&self, loss: Tensor<'g>, apply: impl FnOnce(Grads<'g>)) -> Tensor<'g> {
        let graph = loss.graph();
        let unscaled = graph.attempt_in_scope(&self.name, "loss_scale", || {
            let growth = hyperparameter(graph, "the growth", self.growth, 1.0..)?;
            let interval = hyperparameter(graph, "the interval", self.interval, 1.0..)?;
            let backoff = hyperparameter(graph, "the backoff", self.backoff, f64::MIN_POSITIVE..=1.0)?;
            if !(self.initial as f32).is_normal() || self.initial < 0.0 {
                return Err(Mistake::argument(format!("the first scale is {}, not a positive f32", self.initial)));
            }
            let scale =
                claim_state(graph.state(format!("{}.scale", self.name), DType::F32, [], Init::Constant(self.initial)))?;
            let good_steps = graph.state(format!("{}.good_steps", self.name), DType::I64, [], Init::Zeros);
            let grads = (loss.expect_float()?.cast(loss.dtype().wide()) * scale).param_grads();
            let grads = if self.all_reduces { grads.all_reduce() } else { grads };
            let grads = grads.map(|_, gradient| gradient.cast(gradient.dtype().wide()) / scale);

            let is_finite = grads.all_finite();
            let streak = good_steps + 1;
            let grows = is_finite & streak.ge(interval);
            let next = (scale * is_finite.if_else(grows.if_else(growth, 1), backoff)).cast(DType::F32);
            // The scale could never recover from 0 or infinity, and every later step would be skipped.
            scale.set((next.isfinite() & next.ge(f64::from(f32::MIN_POSITIVE))).if_else(next, scale));
            good_steps.set((is_finite & !grows).if_else(streak, 0));
            Ok((grads, is_finite))
        });
        let Some((grads, is_finite)) = unscaled else { return Tensor::invalid(graph) };
        graph.when(is_finite, || apply(grads));
        !is_finite
    }
}
