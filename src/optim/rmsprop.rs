use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::graph::{Grads, Operand, Term};

/// RMSprop, which divides each gradient by the root of a moving average of its square.
///
/// Its state is `rmsprop.<parameter>.square_avg` and `.step`, with `.momentum_buffer` if it has a momentum, and
/// `.grad_avg` if it is centered.
#[derive(Clone, Debug)]
#[must_use = "an optimizer records nothing until `minimize` or `apply`"]
#[doc(alias = "RMSprop")]
pub struct RmsProp<'g> {
    name: String,
    lr: Term<'g>,
    alpha: Term<'g>,
    eps: Term<'g>,
    weight_decay: Term<'g>,
    momentum: Term<'g>,
    centered: bool,
    created_at: &'static Location<'static>,
}

impl<'g> RmsProp<'g> {
    /// PyTorch's defaults: an `alpha` of 0.99, an `eps` of 1e-8, and no weight decay or momentum.
    #[track_caller]
    pub fn new(lr: impl Operand<'g>) -> Self {
        Self {
            name: "rmsprop".to_owned(),
            lr: Term::of(lr),
            alpha: Term::of(0.99),
            eps: Term::of(1e-8),
            weight_decay: Term::of(0.0),
            momentum: Term::of(0.0),
            centered: false,
            created_at: Location::caller(),
        }
    }

    /// Sets the decay rate of the moving averages.
    pub fn alpha(self, alpha: impl Operand<'g>) -> Self {
        Self { alpha: Term::of(alpha), ..self }
    }

    /// Sets the epsilon that is added to the denominator, after the root is taken.
    pub fn eps(self, eps: impl Operand<'g>) -> Self {
        Self { eps: Term::of(eps), ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
        Self { weight_decay: Term::of(weight_decay), ..self }
    }

    /// Sets the momentum factor, which applies to the divided gradient.
    pub fn momentum(self, momentum: impl Operand<'g>) -> Self {
        Self { momentum: Term::of(momentum), ..self }
    }

    /// Divides by the root of the gradient's variance, and not of its mean square.
    pub fn centered(self) -> Self {
        Self { centered: true, ..self }
    }

    /// Replaces `rmsprop` in the names of the state, to keep two optimizers of one parameter apart.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

impl<'g> Optimizer<'g> for RmsProp<'g> {
    #[track_caller]
    fn apply(&self, grads: Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, "rmsprop", || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let alpha = hyperparameter(graph, "alpha", self.alpha, 0.0..=1.0)?;
            let eps = hyperparameter(graph, "eps", self.eps, 0.0..)?;
            let decay = hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            let momentum = hyperparameter(graph, "momentum", self.momentum, 0.0..)?;
            let one_minus_alpha = 1.0 - alpha;
            ParamUpdate::apply_all(&self.name, &grads, |update| {
                let mut gradient = update.gradient;
                if !is_literal_zero(self.weight_decay) {
                    gradient += update.cast(decay) * update.value;
                }
                _ = update.count_step();
                let mut variance = update.moving_average("square_avg", [alpha, one_minus_alpha], gradient.square());
                if self.centered {
                    variance -= update.moving_average("grad_avg", [alpha, one_minus_alpha], gradient).square();
                }
                let mut direction = gradient / (variance.sqrt() + update.cast(eps));
                if !is_literal_zero(self.momentum) {
                    let buffer = update.moment("momentum_buffer");
                    buffer.set(update.cast(momentum) * buffer + direction);
                    direction = buffer.get();
                }
                update.value - update.cast(lr) * direction
            })
        });
    }
}
