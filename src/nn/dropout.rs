use super::Layer;
use crate::graph::Tensor;

/// [`Tensor::dropout`] as a layer. For a probability that changes, call that method with a scalar.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dropout {
    p: f64,
}

impl Dropout {
    /// Zeroes each element with probability `p` while training.
    pub fn new(p: f64) -> Self {
        Self { p }
    }
}

impl Layer for Dropout {
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        input.dropout(self.p)
    }
}
