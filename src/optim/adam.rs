use std::panic::Location;

use super::Optimizer;
use super::hyper::{Update, hyper, is_off};
use crate::graph::{Grads, Operand, Term};

#[derive(Clone, Debug)]
struct Settings<'g> {
    name: String,
    lr: Term<'g>,
    betas: [Term<'g>; 2],
    eps: Term<'g>,
    weight_decay: Term<'g>,
    /// Whether weight decay shrinks the parameter itself, or adds to its gradient.
    decoupled: bool,
    made: &'static Location<'static>,
}

impl<'g> Settings<'g> {
    #[track_caller]
    fn apply(&self, call: &'static str, grads: &Grads<'g>) {
        let graph = grads.graph();
        graph.attempt_for(self.made, &self.name, call, || {
            let lr = hyper(graph, "the learning rate", self.lr, 0.0..)?;
            let beta1 = hyper(graph, "the first beta", self.betas[0], 0.0..1.0)?;
            let beta2 = hyper(graph, "the second beta", self.betas[1], 0.0..1.0)?;
            let eps = hyper(graph, "eps", self.eps, 0.0..)?;
            let decay = hyper(graph, "weight decay", self.weight_decay, 0.0..)?;
            let shrink = 1.0 - lr * decay;
            let rest1 = 1.0 - beta1;
            let rest2 = 1.0 - beta2;
            let log1 = beta1.log();
            let log2 = beta2.log();
            Update::each(&self.name, grads, |update| {
                let mut value = update.value;
                let mut gradient = update.gradient;
                match self.decoupled {
                    _ if is_off(self.weight_decay) => {}
                    true => value *= update.narrow(shrink),
                    false => gradient += update.narrow(decay) * value,
                }
                let mean = update.moment("exp_avg");
                let square = update.moment("exp_avg_sq");
                mean.set(update.narrow(beta1) * mean + update.narrow(rest1) * gradient);
                square.set(update.narrow(beta2) * square + update.narrow(rest2) * gradient.square());
                // `1 - beta^step`, in a form that stays accurate in `f32`.
                let step = update.narrow(update.count_step());
                let correction = |log_beta| -(step * update.narrow(log_beta)).expm1();
                let spread = square.get().sqrt() * correction(log2).rsqrt() + update.narrow(eps);
                value - update.narrow(lr) / correction(log1) * (mean / spread)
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
        pub struct $type<'g>(Settings<'g>);

        impl<'g> $type<'g> {
            #[doc = concat!("PyTorch's defaults: betas of 0.9 and 0.999, an `eps` of 1e-8, and a weight decay of ", $decay, ".")]
            #[track_caller]
            pub fn new(lr: impl Operand<'g>) -> Self {
                Self(Settings {
                    name: $name.to_owned(),
                    lr: Term::of(lr),
                    betas: [Term::of(0.9), Term::of(0.999)],
                    eps: Term::of(1e-8),
                    weight_decay: Term::of($decay),
                    decoupled: $decoupled,
                    made: Location::caller(),
                })
            }

            /// Sets how much is kept of the mean gradient, and of the mean squared gradient.
            pub fn betas(self, first: impl Operand<'g>, second: impl Operand<'g>) -> Self {
                Self(Settings { betas: [Term::of(first), Term::of(second)], ..self.0 })
            }

            /// Sets what is added to the root of the mean squared gradient.
            pub fn eps(self, eps: impl Operand<'g>) -> Self {
                Self(Settings { eps: Term::of(eps), ..self.0 })
            }

            /// Sets the weight decay. [`Adam`] adds this multiple of a parameter to its gradient, and [`AdamW`] takes it,
            /// times the learning rate, from the parameter itself.
            pub fn weight_decay(self, weight_decay: impl Operand<'g>) -> Self {
                Self(Settings { weight_decay: Term::of(weight_decay), ..self.0 })
            }

            #[doc = concat!("Replaces `", $name, "` in the names of the state, to keep two optimizers of one parameter apart.")]
            pub fn name(self, name: impl Into<String>) -> Self {
                Self(Settings { name: name.into(), ..self.0 })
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
