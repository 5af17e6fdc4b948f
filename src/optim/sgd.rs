use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::graph::{Grads, Mistake, Operand, Term};

/// Stochastic gradient descent. With momentum, its state is `sgd.<parameter>.momentum_buffer`.
#[derive(Clone, Debug)]
#[must_use = "an optimizer records nothing until `minimize` or `apply`"]
pub struct Sgd<'g> {
    name: String,
    lr: Term<'g>,
    momentum: Term<'g>,
    weight_decay: Term<'g>,
    nesterov: bool,
    created_at: &'static Location<'static>,
}

impl<'g> Sgd<'g> {
    /// Plain gradient descent with the learning rate `lr`.
    #[track_caller]
    pub fn new(lr: impl Operand<'g>) -> Self {
        let off = Term::of(0.0);
        Self {
            name: "sgd".to_owned(),
            lr: Term::of(lr),
            momentum: off,
            weight_decay: off,
            nesterov: false,
            created_at: Location::caller(),
        }
    }

    /// Sets the momentum factor.
    pub fn momentum(self, momentum: impl Operand<'g>) -> Self {
        Self { momentum: Term::of(momentum), ..self }
    }

    /// Uses Nesterov momentum. [`momentum`](Self::momentum) has to be set too.
    pub fn nesterov(self) -> Self {
        Self { nesterov: true, ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
        Self { weight_decay: Term::of(weight_decay), ..self }
    }

    /// Replaces `sgd` in the names of the state, to keep two optimizers of one parameter apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl<'g> Optimizer<'g> for Sgd<'g> {
    #[track_caller]
    fn apply(&self, grads: Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, "sgd", || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let momentum = hyperparameter(graph, "momentum", self.momentum, 0.0..)?;
            let decay = hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            if self.nesterov && is_literal_zero(self.momentum) {
                return Err(Mistake::argument("Nesterov's form needs a momentum"));
            }
            ParamUpdate::apply_all(&self.name, &grads, |update| {
                let mut direction = update.gradient;
                if !is_literal_zero(self.weight_decay) {
                    direction += update.cast(decay) * update.value;
                }
                if !is_literal_zero(self.momentum) {
                    let buffer = update.moment("momentum_buffer");
                    let momentum = update.cast(momentum);
                    buffer.set(momentum * buffer + direction);
                    direction = if self.nesterov { direction + momentum * buffer } else { buffer.get() };
                }
                update.value - update.cast(lr) * direction
            })
        });
    }
}
