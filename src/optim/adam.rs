use std::panic::Location;

use super::Optimizer;
use super::hyper::{ParamUpdate, hyperparameter, is_literal_zero};
use crate::graph::{Grads, Operand, Term};

#[derive(Clone, Debug)]
struct AdamSettings<'g> {
    name: String,
    lr: Term<'g>,
    betas: [Term<'g>; 2],
    eps: Term<'g>,
    weight_decay: Term<'g>,
    /// Whether weight decay shrinks the parameter itself, or adds to its gradient.
    decoupled: bool,
    created_at: &'static Location<'static>,
}

impl<'g> AdamSettings<'g> {
    #[track_caller]
    fn apply(&self, call: &'static str, grads: &Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.created_at, &self.name, call, || {
            let lr = hyperparameter(graph, "the learning rate", self.lr, 0.0..)?;
            let beta1 = hyperparameter(graph, "the first beta", self.betas[0], 0.0..1.0)?;
            let beta2 = hyperparameter(graph, "the second beta", self.betas[1], 0.0..1.0)?;
            let eps = hyperparameter(graph, "eps", self.eps, 0.0..)?;
            let decay = hyperparameter(graph, "weight decay", self.weight_decay, 0.0..)?;
            let shrink = 1.0 - lr * decay;
            let one_minus_beta1 = 1.0 - beta1;
            let one_minus_beta2 = 1.0 - beta2;
            let log_beta1 = beta1.log();
            let log_beta2 = beta2.log();
            ParamUpdate::apply_all(&self.name, grads, |update| {
                let mut value = update.value;
                let mut gradient = update.gradient;
                match self.decoupled {
                    _ if is_literal_zero(self.weight_decay) => {}
                    true => value *= update.cast(shrink),
                    false => gradient += update.cast(decay) * value,
                }
                let exp_avg = update.moment("exp_avg");
                let exp_avg_sq = update.moment("exp_avg_sq");
                exp_avg.set(update.cast(beta1) * exp_avg + update.cast(one_minus_beta1) * gradient);
                exp_avg_sq.set(update.cast(beta2) * exp_avg_sq + update.cast(one_minus_beta2) * gradient.square());
                // `1 - beta^step`, in a form that stays accurate in `f32`.
                let step = update.cast(update.count_step());
                let bias_correction = |log_beta| -(step * update.cast(log_beta)).expm1();
                let denominator = exp_avg_sq.get().sqrt() * bias_correction(log_beta2).rsqrt() + update.cast(eps);
                value - update.cast(lr) / bias_correction(log_beta1) * (exp_avg / denominator)
            })
        });
    }
}

macro_rules! adam {
    ($(#[$doc:meta])* $type:ident $name:literal, decay: $decay:literal, decoupled: $decoupled:literal) => {
        $(#[$doc])*
        ///
        #[doc = concat!("Its state is `", $name, ".<parameter>.exp_avg`, `.exp_avg_sq` and `.step`.")]
        #[derive(Clone, Debug)]
        #[must_use = "an optimizer records nothing until `minimize` or `apply`"]
        pub struct $type<'g>(AdamSettings<'g>);

        impl<'g> $type<'g> {
            #[doc = concat!("PyTorch's defaults: betas of 0.9 and 0.999, an `eps` of 1e-8, and a weight decay of ", $decay, ".")]
            #[track_caller]
            pub fn new(lr: impl Operand<'g>) -> Self {
                Self(AdamSettings {
                    name: $name.to_owned(),
                    lr: Term::of(lr),
                    betas: [Term::of(0.9), Term::of(0.999)],
                    eps: Term::of(1e-8),
                    weight_decay: Term::of($decay),
                    decoupled: $decoupled,
                    created_at: Location::caller(),
                })
            }

            /// Sets the decay rates of the moving averages of the gradient and of its square.
            pub fn betas(self, first: impl Operand<'g>, second: impl Operand<'g>) -> Self {
                Self(AdamSettings { betas: [Term::of(first), Term::of(second)], ..self.0 })
            }

            /// Sets the epsilon that is added to the denominator, the root of the mean squared gradient.
            pub fn eps(self, eps: impl Operand<'g>) -> Self {
                Self(AdamSettings { eps: Term::of(eps), ..self.0 })
            }

            /// Sets the weight decay. [`Adam`] adds `weight_decay * parameter` to the gradient, and [`AdamW`] subtracts
            /// `lr * weight_decay * parameter` from the parameter itself.
            pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
                Self(AdamSettings { weight_decay: Term::of(weight_decay), ..self.0 })
            }

            #[doc = concat!("Replaces `", $name, "` in the names of the state, to keep two optimizers of one parameter apart.")]
            pub fn name(self, name: impl Into<String>) -> Self {
                Self(AdamSettings { name: name.into(), ..self.0 })
            }
        }

        impl<'g> Optimizer<'g> for $type<'g> {
            #[track_caller]
            fn apply(&self, grads: Grads<'g>) {
                self.0.apply($name, &grads);
            }
        }
    };
}

adam!(
    /// Adam. Weight decay adds a multiple of each parameter to its gradient.
    Adam "adam", decay: 0.0, decoupled: false
);

adam!(
    /// Adam with decoupled weight decay, which shrinks each parameter by `lr * weight_decay`.
    AdamW "adamw", decay: 0.01, decoupled: true
);
