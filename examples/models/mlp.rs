//! A multi-layer perceptron.

use refrain::nn::{Layer, Linear};
use refrain::{DType, Tensor};

pub struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    pub fn new(widths: &[usize], dtype: DType) -> Self {
        let layer = |(i, pair): (usize, &[usize])| Linear::new(format!("layers.{i}"), pair[0], pair[1]).dtype(dtype);
        Self { layers: widths.windows(2).enumerate().map(layer).collect() }
    }
}

impl Layer for Mlp {
    fn forward<'g>(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.layers[1..].iter().fold(self.layers[0].forward(x), |x, layer| layer.forward(x.relu()))
    }
}
