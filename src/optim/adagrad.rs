use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::graph::{Grads, Init, Operand, Term};

/// Adagrad, which divides each gradient by the root of the sum of its squares so far.
///
/// Its state is `adagrad.<parameter>.sum` and `.step`.
#[derive(Clone, Debug)]
#[must_use = "an optimizer records nothing until `minimize` or `apply`"]
pub struct Adagrad<'g> {
    name: String,
    lr: Term<'g>,
    lr_decay: Term<'g>,
    weight_decay: Term<'g>,
    initial_sum: f64,
    eps: Term<'g>,
    created_at: &'static Location<'static>,
}

impl<'g> Adagrad<'g> {
    /// PyTorch's defaults: sums that start at 0, an `eps` of 1e-10, and no decay of the rate or the weights.
    #[track_caller]
    pub fn new(lr: impl Operand<'g>) -> Self {
        Self {
            name: "adagrad".to_owned(),
            lr: Term::of(lr),
            lr_decay: Term::of(0.0),
            weight_decay: Term::of(0.0),
            initial_sum: 0.0,
            eps: Term::of(1e-10),
            created_at: Location::caller(),
        }
    }

    /// Divides the learning rate by `1 + lr_decay * n` after `n` steps.
    pub fn lr_decay(self, lr_decay: impl Operand<'g>) -> Self {
        Self { lr_decay: Term::of(lr_decay), ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
        Self { weight_decay: Term::of(weight_decay), ..self }
    }

    /// Sets the value that the sums start from.
    pub fn initial_accumulator_value(self, value: f64) -> Self {
        Self { initial_sum: value, ..self }
    }

    /// Sets the epsilon that is added to the denominator, after the root is taken.
    pub fn eps(self, eps: impl Operand<'g>) -> Self {
        Self { eps: Term::of(eps), ..self }
    }

    /// Replaces `adagrad` in the names of the state, to keep two optimizers of one parameter apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl<'g> Optimizer<'g> for Adagrad<'g> {
    #[track_caller]
    fn apply(&self, grads: Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, "adagrad", || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let lr_decay = hyperparameter(graph, "the learning rate's decay", self.lr_decay, 0.0..)?;
            let decay = hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            let eps = hyperparameter(graph, "eps", self.eps, 0.0..)?;
            _ = hyperparameter(graph, "the initial accumulator value", Term::of(self.initial_sum), 0.0..)?;
            ParamUpdate::apply_all(&self.name, &grads, |update| {
                let mut gradient = update.gradient;
                if !is_literal_zero(self.weight_decay) {
                    gradient += update.cast(decay) * update.value;
                }
                let step = update.count_step();
                let mut rate = update.cast(lr);
                if !is_literal_zero(self.lr_decay) {
                    rate /= 1.0 + update.cast(step - 1) * update.cast(lr_decay);
                }
                let sum = update.moment_from("sum", Init::Constant(self.initial_sum));
                sum.set(sum + gradient.square());
                update.value - rate * (gradient / (sum.get().sqrt() + update.cast(eps)))
            })
        });
    }
}
