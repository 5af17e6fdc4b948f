use std::fmt;
use std::sync::Arc;

use super::Layer;
use crate::graph::Tensor;

/// Layers and functions that are applied one after another. Unlike PyTorch's, it adds no prefix to their parameters'
/// names.
///
/// ```
/// # use refrain::{DType, Graph, nn::{Layer, Linear, Sequential}};
/// let model = Sequential::new().then(Linear::new("hidden", 2, 16)).map(|x| x.relu()).then(Linear::new("head", 16, 1));
/// # let g = Graph::new();
/// assert_eq!(model.forward(g.input("x", DType::F32, [4, 2])).shape(), [4, 1]);
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Sequential(Vec<Arc<dyn Layer + Send + Sync>>);

struct FnLayer<F>(F);

impl<F: for<'g> Fn(Tensor<'g>) -> Tensor<'g>> Layer for FnLayer<F> {
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        self.0(input)
    }
}

impl Sequential {
    /// An empty sequence, which returns its input.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a layer at the end.
    pub fn then(mut self, layer: impl Layer + Send + Sync + 'static) -> Self {
        self.0.push(Arc::new(layer));
        self
    }

    /// Adds a function at the end, such as an activation.
    pub fn map(self, function: impl for<'g> Fn(Tensor<'g>) -> Tensor<'g> + Send + Sync + 'static) -> Self {
        self.then(FnLayer(function))
    }
}

impl Layer for Sequential {
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        self.0.iter().fold(input, |x, layer| layer.forward(x))
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequential({} layers)", self.0.len())
    }
}
