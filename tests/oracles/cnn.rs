//! The oracles' small CNN in training mode, composed from views, products and reductions.

use refrain::nn::{Layer, Linear};
use refrain::{DType, Init, Precision, Tensor};

pub struct Cnn {
    channels: Vec<usize>,
    head: Linear,
}

impl Cnn {
    pub fn new(channels: &[usize], side: usize, classes: usize, dtype: DType) -> Self {
        let features = channels[channels.len() - 1] * (side >> channels.len()).pow(2);
        Self { channels: channels.to_vec(), head: Linear::new("head", features, classes).dtype(dtype) }
    }
}

/// A 3 x 3 convolution that keeps the size of `[batch, channels, side, side]`.
fn convolve<'g>(x: Tensor<'g>, name: &str, channels: usize) -> Tensor<'g> {
    let (g, side, padded) = (x.graph(), x.size(2), x.pad(2, 1, 1, 0).pad(3, 1, 1, 0));
    let weight = g.param(format!("{name}.weight"), x.dtype(), [channels, x.size(1), 3, 3], Init::Zeros);
    let shifted: Vec<_> = (0..9).map(|tap| padded.narrow(2, tap / 3, side).narrow(3, tap % 3, side)).collect();
    let patches = g.stack(&shifted, 2).reshape((x.size(0), -1, side * side));
    // `Precision` is a setting of matrix products, and this product only stands in for a convolution.
    g.with_precision(Precision::Strict, || weight.get().flatten(1).matmul(patches)).unflatten(2, [side, side])
}

fn batch_norm<'g>(x: Tensor<'g>, name: &str) -> Tensor<'g> {
    const OTHERS: [usize; 3] = [0, 2, 3];
    let g = x.graph();
    for (part, statistic) in [("running_mean", x.mean(OTHERS)), ("running_var", x.var(OTHERS))] {
        let running = g.state(format!("{name}.{part}"), x.dtype(), [x.size(1)], Init::Zeros);
        running.set(0.9 * running + 0.1 * statistic);
    }
    let param = |part| g.param(format!("{name}.{part}"), x.dtype(), [x.size(1)], Init::Zeros).get().reshape((-1, 1, 1));
    let centred = x - x.mean_keepdim(OTHERS);
    centred * (centred.square().mean_keepdim(OTHERS) + 1e-5).rsqrt() * param("weight") + param("bias")
}

impl Layer for Cnn {
    fn forward<'g>(&self, mut x: Tensor<'g>) -> Tensor<'g> {
        for (i, &channels) in self.channels.iter().enumerate() {
            x = batch_norm(convolve(x, &format!("convs.{i}"), channels), &format!("norms.{i}")).relu();
            x = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).amax([3, 5]);
        }
        self.head.forward(x.flatten(1))
    }
}
