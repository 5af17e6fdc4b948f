use std::panic::Location;

use super::Layer;
use crate::graph::Tensor;

/// [`Tensor::dropout`] as a layer. For a probability that changes, call that method with a scalar.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dropout {
    p: f64,
    created_at: &'static Location<'static>,
}

impl Dropout {
    /// Zeroes each element with probability `p` while training.
    #[track_caller]
    pub fn new(p: f64) -> Self {
        Self { p, created_at: Location::caller() }
    }
}

impl Layer for Dropout {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        graph
            .attempt_for(self.created_at, "", "dropout", || Ok(input.dropout(self.p)))
            .unwrap_or(Tensor::invalid(graph))
    }
}
