//! Optimizers with PyTorch's update rules, and their companions: gradient accumulation, loss scaling, learning-rate
//! schedules and weight averaging.
//!
//! An optimizer records ordinary ops, and the compiler packs all of its elementwise updates into one kernel.
//! Every hyperparameter is a literal, which is fixed, or a [`scalar`](crate::Graph::scalar), which
//! may change at every launch. The state of a parameter `w` lives in variables named
//! `<optimizer>.w.<part>`, in at least `f32`.

mod accumulate;
mod adagrad;
mod adam;
mod average;
mod hyper;
mod lion;
mod loss_scale;
mod muon;
mod rmsprop;
mod schedule;
mod sgd;

pub use accumulate::{Accumulate, Sums};
pub use adagrad::Adagrad;
pub use adam::{Adam, AdamW};
pub use average::{Average, Counters, Ema, ModelAverage};
pub use lion::Lion;
pub use loss_scale::LossScale;
pub use muon::Muon;
pub use rmsprop::RmsProp;
pub use schedule::Schedule;
pub use sgd::Sgd;

use crate::graph::{Grads, Tensor};

/// A rule that turns gradients into updates of their variables.
pub trait Optimizer<'g> {
    /// Records the update of each variable in `grads`. Other variables and their state stay as they are.
    fn apply(&self, grads: Grads<'g>);

    /// Differentiates `loss` with respect to every parameter that it depends on, and applies those gradients.
    #[track_caller]
    fn minimize(&self, loss: Tensor<'g>) {
        let graph = loss.graph();
        self.apply(graph.with_origin(graph.origin_in_scope("", "minimize"), || loss.param_grads()));
    }
}
