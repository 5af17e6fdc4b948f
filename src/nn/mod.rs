//! Layers, with PyTorch's parameter names, layouts and initial distributions.
//!
//! A layer is a plain description that borrows no graph. [`Layer::forward`] declares its variables by name in its
//! input's graph, so one model can record into many graphs. Clones of a layer share their variables. Two separately
//! constructed layers that use one name in a graph are a recording mistake.

mod attention;
mod channel_norm;
mod conv;
mod cross_entropy;
mod dropout;
mod embedding;
mod experts;
mod linear;
mod norm;
mod packed;
mod parameters;
mod pool;
mod recurrence;
mod recurrent;
mod rotary;
mod sampler;
mod sequential;
mod upsample;

pub use attention::Attention;
pub use channel_norm::{BatchNorm, GroupNorm};
pub(crate) use channel_norm::{moments, standardised};
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use cross_entropy::CrossEntropy;
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use experts::MixtureOfExperts;
pub use linear::Linear;
pub use norm::{LayerNorm, RmsNorm};
pub use packed::Packed;
pub use parameters::Parameter;
pub use pool::{AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d};
pub(crate) use recurrence::{Recurrence, length_mask};
pub use recurrent::{Gru, Lstm};
#[cfg(feature = "aten")]
pub(crate) use recurrent::{gru, lstm};
pub use rotary::Rotary;
pub use sampler::Sampler;
pub use sequential::Sequential;
pub use upsample::Upsample;

use crate::graph::Tensor;

/// A function from one tensor to another, which may own variables.
pub trait Layer {
    /// Records the layer in the graph of `input`.
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g>;
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<L: Layer + ?Sized> Layer for $pointer {
            #[track_caller]
            fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
                input.graph().with_dyn_caller(|| (**self).forward(input))
            }
        }
    )*};
}

pointers!(&L, Box<L>, std::sync::Arc<L>);
