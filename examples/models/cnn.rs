//! A convolutional classifier: blocks of a 3 x 3 convolution, BatchNorm, ReLU and a 2 x 2 max pool, then a linear head.

use refrain::nn::{BatchNorm, Conv2d, Layer, Linear};
use refrain::{DType, Tensor};

pub struct Cnn {
    blocks: Vec<(Conv2d, BatchNorm)>,
    head: Linear,
}

impl Cnn {
    /// A model for images of `side` by `side`. `channels[0]` is the number of input channels.
    pub fn new(channels: &[usize], side: usize, classes: usize, dtype: DType) -> Self {
        let blocks = channels.windows(2).enumerate().map(|(i, pair)| {
            let conv = Conv2d::new(format!("convs.{i}"), pair[0], pair[1], 3).padding(1).no_bias();
            (conv.dtype(dtype), BatchNorm::new(format!("norms.{i}"), pair[1]).dtype(dtype))
        });
        let features = channels[blocks.len()] * (side >> blocks.len()).pow(2);
        Self { blocks: blocks.collect(), head: Linear::new("head", features, classes).dtype(dtype) }
    }
}

impl Layer for Cnn {
    /// From images of shape `[batch, channels, side, side]` to logits of `[batch, classes]`.
    fn forward<'g>(&self, images: Tensor<'g>) -> Tensor<'g> {
        let block = |x, (conv, norm): &(Conv2d, BatchNorm)| norm.forward(conv.forward(x)).relu().max_pool2d(2, 2, 0);
        self.head.forward(self.blocks.iter().fold(images, block).flatten(1))
    }
}
