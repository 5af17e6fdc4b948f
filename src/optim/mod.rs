//! Optimizers, with PyTorch's update rules.
//!
//! An optimizer records ordinary ops, and the compiler packs all of its updates into one kernel.
//! Every hyperparameter is a literal, which is fixed, or a [`scalar`](crate::Graph::scalar), which
//! may change at every launch. The state of a parameter `w` lives in variables named
//! `<optimizer>.w.<part>`, in at least `f32`.

mod adam;
mod hyper;
mod sgd;

pub use adam::{Adam, AdamW};
pub use sgd::Sgd;

use crate::graph::{Grads, Tensor};

/// A rule that turns gradients into updates of their variables.
pub trait Optimizer<'g> {
    /// Records the update of each variable in `grads`. Other variables and their state stay as they are.
    #[track_caller]
    fn apply(&self, grads: Grads<'g>);

    /// Applies the gradients of all parameters that `loss` reaches.
    #[track_caller]
    fn minimize(&self, loss: Tensor<'g>) {
        self.apply(loss.param_grads());
    }
}
