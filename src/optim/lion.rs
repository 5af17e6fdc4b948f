use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::graph::{Grads, Operand, Term};

/// Lion (Chen et al., 2023), which moves each element by the learning rate, against the sign of its momentum.
///
/// Its steps are larger than AdamW's, so it takes a rate that is 3 to 10 times smaller. Its state is
/// `lion.<parameter>.exp_avg`.
#[derive(Clone, Debug)]
#[must_use = "an optimizer records nothing until `minimize` or `apply`"]
pub struct Lion<'g> {
    name: String,
    lr: Term<'g>,
    betas: [Term<'g>; 2],
    weight_decay: Term<'g>,
    created_at: &'static Location<'static>,
}

impl<'g> Lion<'g> {
    /// Its authors' defaults: betas of 0.9 and 0.99, and no weight decay.
    #[track_caller]
    pub fn new(lr: impl Operand<'g>) -> Self {
        Self {
            name: "lion".to_owned(),
            lr: Term::of(lr),
            betas: [Term::of(0.9), Term::of(0.99)],
            weight_decay: Term::of(0.0),
            created_at: Location::caller(),
        }
    }

    /// Sets the moving average's weight against the new gradient in a step's direction, and the average's decay rate.
    pub fn betas(self, first: impl Operand<'g>, second: impl Operand<'g>) -> Self {
        Self { betas: [Term::of(first), Term::of(second)], ..self }
    }

    /// Subtracts `lr * weight_decay * parameter` from each parameter, as [`AdamW`](super::AdamW) does.
    pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
        Self { weight_decay: Term::of(weight_decay), ..self }
    }

    /// Replaces `lion` in the names of the state, to keep two optimizers of one parameter apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl<'g> Optimizer<'g> for Lion<'g> {
    #[track_caller]
    fn apply(&self, grads: Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, "lion", || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let beta1 = hyperparameter(graph, "the first beta", self.betas[0], 0.0..1.0)?;
            let beta2 = hyperparameter(graph, "the second beta", self.betas[1], 0.0..1.0)?;
            let shrink = 1.0 - lr * hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            let one_minus_beta1 = 1.0 - beta1;
            let one_minus_beta2 = 1.0 - beta2;
            ParamUpdate::apply_all(&self.name, &grads, |update| {
                let mut value = update.value;
                if !is_literal_zero(self.weight_decay) {
                    value *= update.cast(shrink);
                }
                let blend = update.blend([beta1, one_minus_beta1], update.moment("exp_avg").get(), update.gradient);
                _ = update.moving_average("exp_avg", [beta2, one_minus_beta2], update.gradient);
                // The sign of NaN is 0, which would freeze the element for good and show nothing.
                value - update.cast(lr) * blend.isnan().if_else(blend, blend.sign())
            })
        });
    }
}
