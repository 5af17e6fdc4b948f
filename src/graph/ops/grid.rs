//! Sampling images at positions that are a tensor.

use crate::base::{DType, IntoShape, shape};
use crate::graph::{Interpolation, Mistake, Recorded, Tensor};

use super::resize::CUBIC;

/// What [`Tensor::grid_sample`] finds outside an image: PyTorch's `padding_mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel.
    Border,
    /// The image, mirrored at its edges as often as needed.
    Reflection,
}

/// One axis of a sampled image.
#[derive(Clone, Copy)]
struct GridAxis {
    size: f64,
    padding: GridPadding,
    align_corners: bool,
}

impl GridAxis {
    /// The length, in pixels, between the coordinates -1 and 1.
    fn span(self) -> f64 {
        self.size - f64::from(u8::from(self.align_corners))
    }

    /// Moves a position into the image, unless the padding is zeros. On the border it has no gradient, as in PyTorch.
    fn moved_inside(self, mut position: Tensor<'_>) -> Tensor<'_> {
        let span = self.span();
        let last = self.size - 1.0;
        match self.padding {
            GridPadding::Zeros => return position,
            GridPadding::Reflection if span > 0.0 => {
                let edge = (last - span) / 2.0;
                let phase = (position - edge).abs() % (2.0 * span);
                position = phase.lt(span).if_else(phase, 2.0 * span - phase) + edge;
            }
            _ => {}
        }
        position.le(0).if_else(0, position.ge(last).if_else(last, position))
    }

    /// The pixels around each of `coordinates`, whose first axis has size 1, and their weights. Both list them along
    /// that axis.
    fn taps(self, coordinates: Tensor<'_>, mode: Interpolation) -> [Tensor<'_>; 2] {
        let mut position = (coordinates + 1) * (self.span() / 2.0) - (self.span() - (self.size - 1.0)) / 2.0;
        if self.padding != GridPadding::Reflection {
            // Further out nothing changes, and an infinity would have no fraction.
            position = position.clamp(-3, self.size + 2.0);
        }
        let steps = |count: usize| position.graph().arange(count).cast(position.dtype()).unsqueeze(1);
        if mode == Interpolation::Cubic {
            let step = steps(4) - 1;
            let fraction = position - position.floor();
            let d = step.le(0).if_else(fraction - step, step - fraction);
            let near = ((CUBIC + 2.0) * d - (CUBIC + 3.0)) * d * d + 1;
            let far = CUBIC * (d - 1) * (d - 2).square();
            return [self.moved_inside(position.floor() + step), (step.eq(0) | step.eq(1)).if_else(near, far)];
        }
        let position = self.moved_inside(position);
        if mode == Interpolation::Nearest {
            return [position.round(), position.isnan().if_else(position, 1)];
        }
        let fraction = position - position.floor();
        [position.floor() + steps(2), steps(2).eq(0).if_else(1.0 - fraction, fraction)]
    }
}

impl Tensor<'_> {
    /// Samples `[batch, channels, height, width]` at the points of `grid`, which is `[batch, rows, columns, 2]`, and
    /// gives `[batch, channels, rows, columns]`. Volumes have one more axis, and three coordinates.
    ///
    /// A point is `(x, y)`, with `x` along the last axis. -1 and 1 are the outer edges of the image, or with
    /// `align_corners` the centres of its outer pixels. A point with a NaN gives NaN. Both tensors get gradients.
    ///
    /// ```
    /// # use refrain::{DType, Graph, GridPadding, Interpolation};
    /// # let g = Graph::new();
    /// let images = g.input("images", DType::F32, [8, 3, 64, 64]);
    /// let grid = g.input("theta", DType::F32, [8, 2, 3]).affine_grid([8, 3, 32, 32], false);
    /// let warped = images.grid_sample(grid, Interpolation::Linear, GridPadding::Zeros, false);
    /// assert_eq!(warped.shape(), [8, 3, 32, 32]);
    /// ```
    #[track_caller]
    pub fn grid_sample(self, grid: Self, mode: Interpolation, padding: GridPadding, align_corners: bool) -> Self {
        let graph = self.graph();
        graph.call("grid_sample", || {
            let dims = self.expect_float()?.dims()?;
            let points = graph.own(grid)?.expect_float()?.dims()?;
            let dtype = graph.joined_dtype(self.dtype(), grid.dtype())?;
            let (batch, channels, sizes) = match dims[..] {
                [batch, channels, ref sizes @ ..] if shape::count(sizes) > 0 && !sizes.is_empty() => {
                    (batch, channels, sizes)
                }
                _ => return Err(Mistake::shape("a batch, channels, and further axes that are not empty", &dims)),
            };
            let rank = sizes.len();
            if points.len() != rank + 2 || points[0] != batch || points[rank + 1] != rank {
                let expected = format!("a grid of a batch of {batch}, {rank} more axes, and {rank} coordinates");
                return Err(Mistake::shape(expected, &points));
            }
            if mode == Interpolation::NearestExact {
                return Err(Mistake::argument("`NearestExact` is only for resizing; use `Nearest`"));
            }
            let per_image = shape::count(&points[1..=rank]);
            let count = batch * per_image;
            let grid = grid.cast(dtype.wide()).reshape_to(&[1, count, rank])?;

            // These are `[taps, points]`, and each axis multiplies the taps.
            let mut rows = graph.arange(batch).each_repeated(0, per_image)?.unsqueeze(0);
            let mut weights = graph.ones(dtype.wide(), [1, count]);
            let mut is_inside = graph.ones(DType::Bool, [1, count]);
            for (axis, &size) in sizes.iter().enumerate() {
                let [pixel, weight] =
                    GridAxis { size: size as f64, padding, align_corners }.taps(grid.select(2, rank - 1 - axis), mode);
                let pixel = pixel.cast(DType::I64);
                let clamped = pixel.clamp(0, size as i64 - 1);
                let shape = [rows.size(0) * pixel.size(0), count];
                rows = (rows.unsqueeze(1) * size as i64 + clamped).reshape_to(&shape)?;
                weights = (weights.unsqueeze(1) * weight).reshape_to(&shape)?;
                is_inside = (is_inside.unsqueeze(1) & pixel.eq(clamped)).reshape_to(&shape)?;
            }

            // With a row for each pixel, all channels share the indices, and the gradient is that of an embedding.
            let pixels = self.cast(dtype.wide()).flatten(2).t().reshape_to(&[batch * shape::count(sizes), channels])?;
            let taps = rows.size(0);
            let values =
                pixels.gather_unchecked(0, rows.flatten(0))?.reshape_to(&[taps, batch, per_image, channels])?;
            let [weights, is_inside] = [weights, is_inside].map(|x| x.reshape((taps, batch, 1, per_image)));
            let sums = (is_inside.if_else(values.t(), 0) * weights).sum(0);
            sums.cast(dtype).reshape_to(&[&dims[..2], &points[1..=rank]].concat())
        })
    }

    /// The grid at which [`grid_sample`](Self::grid_sample) gives a result of the shape `size`, under these affine
    /// maps of its coordinates. They are `[batch, 2, 3]` for images, and `[batch, 3, 4]` for volumes.
    #[track_caller]
    pub fn affine_grid(self, size: impl IntoShape, align_corners: bool) -> Self {
        let size = size.into_shape();
        self.graph().call("affine_grid", || self.affine_points(&size, align_corners))
    }

    fn affine_points(self, size: &[usize], align_corners: bool) -> Recorded<Self> {
        let &[batch, _, ref sizes @ ..] = size else {
            return Err(Mistake::argument(format!("the size {size:?} lacks a batch and channels")));
        };
        let rank = sizes.len();
        if self.dims()?[..] != [batch, rank, rank + 1] {
            let expected = format!("matrices of {:?}, for the size {size:?}", [batch, rank, rank + 1]);
            return Err(Mistake::shape(expected, &self.dims()?));
        }
        self.widened(|theta| {
            let column =
                |number: usize| theta.select(2, number).reshape([&[batch][..], &vec![1; rank], &[rank]].concat());
            let mut points = column(rank).expand_to(&[&[batch], sizes, &[rank]].concat())?;
            for (axis, &size) in sizes.iter().enumerate() {
                let span = (size as f64 - f64::from(u8::from(align_corners))).max(1.0);
                let coordinates = (points.positions(1 + axis)? * 2 - (size as i64 - 1)).cast(theta.dtype()) / span;
                points += coordinates * column(rank - 1 - axis);
            }
            Ok(points)
        })
    }
}
