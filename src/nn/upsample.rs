use std::panic::Location;

use super::Layer;
use crate::base::Dims;
use crate::graph::{Interpolation, Resizing, Tensor};

/// [`Tensor::interpolate`] as a layer, which also takes scale factors, and can antialias. It shrinks as well.
///
/// ```
/// # use refrain::{DType, Graph, Interpolation, nn::{Layer, Upsample}};
/// # let g = Graph::new();
/// let images = g.input("images", DType::F32, [16, 3, 32, 20]);
/// let larger = Upsample::scale_factor([1.5]).mode(Interpolation::Linear).forward(images);
/// assert_eq!(larger.shape(), [16, 3, 48, 30]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Upsample {
    options: Resizing,
    created_at: &'static Location<'static>,
}

impl Upsample {
    /// Resizes to one size, or to one for each axis after the channels, by [`Interpolation::Nearest`].
    #[track_caller]
    pub fn size(size: impl Dims) -> Self {
        Self {
            options: Resizing { sizes: Some(size.to_vec_i64()), ..Resizing::default() },
            created_at: Location::caller(),
        }
    }

    /// Resizes by one factor, or by one for each axis after the channels, by [`Interpolation::Nearest`]. The sizes are
    /// rounded down. As in PyTorch, the positions follow from the factors, and not from those sizes.
    #[track_caller]
    pub fn scale_factor(factors: impl AsRef<[f64]>) -> Self {
        Self {
            options: Resizing { factors: Some(factors.as_ref().to_vec()), ..Resizing::default() },
            created_at: Location::caller(),
        }
    }

    /// Sets how the result is computed from the elements around each position.
    pub fn mode(mut self, mode: Interpolation) -> Self {
        self.options.mode = mode;
        self
    }

    /// Aligns the centres of the outer elements, and not their outer edges. It needs a linear or a cubic mode.
    pub fn align_corners(mut self) -> Self {
        self.options.align_corners = true;
        self
    }

    /// Widens the filter of an axis that shrinks, so that every element counts, as Pillow does. It needs a linear or
    /// a cubic mode.
    pub fn antialias(mut self) -> Self {
        self.options.antialias = true;
        self
    }
}

impl Layer for Upsample {
    #[track_caller]
    fn forward<'g>(&self, input: Tensor<'g>) -> Tensor<'g> {
        let graph = input.graph();
        graph
            .attempt_for(self.created_at, "", "interpolate", || self.options.apply(input))
            .unwrap_or(Tensor::invalid(graph))
    }
}
