//! Resizing the last axes of a tensor, such as the height and width of images.

use crate::base::{DType, Dims, IntoShape, shape};
use crate::graph::{Mistake, Recorded, ResizeFilter, Taps, Tensor};

/// The coefficient of PyTorch's cubic kernel, and that of Pillow's, which PyTorch takes when it antialiases.
pub(super) const CUBIC: f64 = -0.75;
const ANTIALIASED_CUBIC: f64 = -0.5;

/// How a value between the elements of a tensor is computed: PyTorch's `mode`. Each is for any number of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest element. Resizing takes the one that holds the start of the new element.
    #[default]
    Nearest,
    /// Resizing takes the element that holds the centre of the new one, as Pillow does.
    NearestExact,
    /// From the two elements around it on each axis: `linear`, `bilinear` or `trilinear`.
    #[doc(alias = "Bilinear", alias = "Trilinear")]
    Linear,
    /// From the four elements around it on each axis: `bicubic`. It can overshoot them.
    #[doc(alias = "Bicubic")]
    Cubic,
}

/// The settings of a resizing as the user gave them, not yet validated.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resizing {
    /// Without them, the factors decide the sizes.
    pub sizes: Option<Vec<i64>>,
    /// Without them, the sizes decide the positions.
    pub factors: Option<Vec<f64>>,
    pub mode: Interpolation,
    pub align_corners: bool,
    pub antialias: bool,
}

impl Resizing {
    pub fn apply<'g>(&self, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let dims = x.dims()?;
        if dims.len() < 3 || dims[2..].contains(&0) {
            return Err(Mistake::shape("a batch, channels, and further axes that are not empty", &dims));
        }
        if matches!(self.mode, Interpolation::Linear | Interpolation::Cubic) {
            let _ = x.expect_float()?;
        } else if self.align_corners || self.antialias {
            return Err(Mistake::argument("`align_corners` and `antialias` need a linear or a cubic mode"));
        }
        let rank = dims.len() - 2;
        for count in [self.sizes.as_ref().map(Vec::len), self.factors.as_ref().map(Vec::len)].into_iter().flatten() {
            if count != 1 && count != rank {
                return Err(Mistake::argument(format!(
                    "{count} numbers are neither one nor one for each of {rank} axes"
                )));
            }
        }
        let mut maps = Vec::new();
        for (axis, &old) in dims[2..].iter().enumerate() {
            let factor = self.factors.as_ref().map(|factors| factors[axis % factors.len()]);
            if let Some(factor) = factor.filter(|factor| !(factor.is_finite() && *factor > 0.0)) {
                return Err(Mistake::argument(format!("the scale factor {factor} is not a positive number")));
            }
            let scaled = (old as f64 * factor.unwrap_or(1.0)) as i64;
            let size = self.sizes.as_ref().map_or(scaled, |sizes| sizes[axis % sizes.len()]);
            if size < 1 {
                return Err(Mistake::argument(format!("an axis of size {old} cannot be resized to {size}")));
            }
            maps.push((2 + axis, self.taps(old, size as usize, factor)?));
        }
        Taps::apply_all(maps, x)
    }

    fn taps(&self, old: usize, size: usize, factor: Option<f64>) -> Recorded<Taps> {
        // How far apart the new elements are among the old ones.
        let step = match factor {
            _ if self.align_corners && size == 1 => 0.0,
            _ if self.align_corners => (old - 1) as f64 / (size - 1) as f64,
            Some(factor) => 1.0 / factor,
            None => old as f64 / size as f64,
        };
        let cubic = match self.mode {
            // PyTorch then ignores the factor.
            Interpolation::Nearest | Interpolation::Linear if size == old && !self.antialias => {
                return Taps::copying(old, size, &Some);
            }
            Interpolation::Nearest | Interpolation::NearestExact => {
                let is_multiple = size.is_multiple_of(old) && factor.is_none_or(|factor| factor == (size / old) as f64);
                let offset = if self.mode == Interpolation::Nearest { 0.0 } else { 0.5 };
                // PyTorch rounds the step and the product to `f32`, which decides some positions.
                let rounded = |target: usize| ((target as f64 + offset) * f64::from(step as f32)) as f32 as usize;
                let source = |target| if is_multiple { target / (size / old) } else { rounded(target).min(old - 1) };
                return Taps::copying(old, size, &|target| Some(source(target)));
            }
            Interpolation::Linear => None,
            Interpolation::Cubic => Some(if self.antialias { ANTIALIASED_CUBIC } else { CUBIC }),
        };
        let stretch = if self.antialias { step.max(1.0) } else { 1.0 };
        // With `antialias`, PyTorch takes only the step from `align_corners`.
        let offset = if self.align_corners && !self.antialias { 0.0 } else { 0.5 };
        let filter = ResizeFilter { cubic, stretch, excludes_outside: self.antialias };
        Taps::interpolating(old, size, filter, &|target| (target as f64 + offset) * step - offset)
    }
}

impl Tensor<'_> {
    /// Resizes the axes after the channels of `[batch, channels, ..]` to `size`, which is one number or one for each.
    ///
    /// The outer edges of the old and the new elements coincide, or with `align_corners`, which needs a linear or a
    /// cubic mode, the centres of the outer elements. The layer `nn::Upsample` has scale factors and antialiasing.
    #[track_caller]
    #[doc(alias = "resize", alias = "upsample_bilinear", alias = "upsample_bicubic")]
    pub fn interpolate(self, size: impl Dims, mode: Interpolation, align_corners: bool) -> Self {
        let settings = Resizing { sizes: Some(size.to_vec_i64()), mode, align_corners, ..Resizing::default() };
        self.graph().call("interpolate", || settings.apply(self))
    }

    /// Turns `[.., channels * factor², height, width]` into `[.., channels, height * factor, width * factor]`: each
    /// pixel's channels fill a square.
    #[track_caller]
    #[doc(alias = "depth_to_space")]
    pub fn pixel_shuffle(self, factor: usize) -> Self {
        self.graph().call("pixel_shuffle", || {
            let dims = self.dims()?;
            let area = factor.saturating_mul(factor);
            let (leading, channels, height, width) = match dims[..] {
                [ref leading @ .., c, h, w] if factor > 0 && c.is_multiple_of(area) => (leading, c / area, h, w),
                _ => {
                    return Err(Mistake::shape(
                        format!(
                            "`[.., channels, height, width]`, with channels that fill squares of {factor} by {factor}"
                        ),
                        &dims,
                    ));
                }
            };
            let squares = self.reshape_to(&[shape::count(leading) * channels, factor, factor, height, width])?;
            squares
                .permute([0, 3, 1, 4, 2])
                .reshape_to(&[leading, &[channels, height * factor, width * factor]].concat())
        })
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    #[track_caller]
    #[doc(alias = "space_to_depth")]
    pub fn pixel_unshuffle(self, factor: usize) -> Self {
        self.graph().call("pixel_unshuffle", || {
            let dims = self.dims()?;
            let divides = |size: usize| factor > 0 && size.is_multiple_of(factor);
            let (leading, channels, height, width) = match dims[..] {
                [ref leading @ .., c, h, w] if divides(h) && divides(w) => (leading, c, h / factor, w / factor),
                _ => {
                    return Err(Mistake::shape(
                        format!("`[.., channels, height, width]`, with a height and a width that {factor} divides"),
                        &dims,
                    ));
                }
            };
            let squares = self.reshape_to(&[shape::count(leading) * channels, height, factor, width, factor])?;
            squares
                .permute([0, 2, 4, 1, 3])
                .reshape_to(&[leading, &[channels * factor * factor, height, width]].concat())
        })
    }

    /// Repeats each element along the last axes, by one factor for each: `[2, 2]` doubles the height and
    /// the width of `[batch, channels, height, width]`.
    #[track_caller]
    pub fn upsample_nearest(self, factors: impl IntoShape) -> Self {
        let factors = factors.into_shape();
        self.graph().call("upsample_nearest", || {
            let sizes = self.dims()?.into_iter().skip(self.first_resized(&factors)?).zip(&factors);
            Ok(self.resize_nearest(sizes.map(|(size, &factor)| size.saturating_mul(factor)).collect::<Vec<_>>()))
        })
    }

    /// Gives the last axes these sizes, larger or smaller, as PyTorch's `interpolate` does in its `nearest` mode.
    /// A whole multiple of a size repeats each element equally often, which PyTorch's rounding can miss.
    #[track_caller]
    pub fn resize_nearest(self, sizes: impl IntoShape) -> Self {
        let sizes = sizes.into_shape();
        self.graph().call("resize_nearest", || {
            (self.first_resized(&sizes)?..).zip(&sizes).try_fold(self, |x, (axis, &size)| x.resized(axis, size))
        })
    }

    fn first_resized(self, given: &[usize]) -> Recorded<usize> {
        let dims = self.dims()?;
        let first = dims.len().checked_sub(given.len());
        let first = first.ok_or_else(|| Mistake::shape(format!("at least {} axes", given.len()), &dims))?;
        if given.contains(&0) || dims[first..].contains(&0) {
            return Err(Mistake::argument(format!("{dims:?} cannot be resized by {given:?}, since an axis is empty")));
        }
        Ok(first)
    }

    fn resized(self, axis: usize, size: usize) -> Recorded<Self> {
        let old = self.size(axis);
        if size.is_multiple_of(old) {
            return self.each_repeated(axis, size / old);
        }
        if Taps::fit(size) {
            return Resizing::default().taps(old, size, None)?.apply(self, axis);
        }
        // The same positions, for an axis that is too long for a table of them.
        let sources = self.graph().arange(size).cast(DType::F32) * f64::from(old as f32 / size as f32);
        self.gather_unchecked(axis, sources.cast(DType::I64).clamp_max(old as i64 - 1))
    }

    /// Repeats each element along `axis`. That is a broadcast, whose gradient is a plain sum.
    pub(super) fn each_repeated(self, axis: usize, copies: usize) -> Recorded<Self> {
        if copies == 1 {
            return Ok(self);
        }
        let mut shape = self.dims()?;
        let outer = shape::count(&shape[..=axis]);
        let inner = shape::count(&shape[axis + 1..]);
        shape[axis] *= copies;
        self.reshape_to(&[outer, 1, inner])?.expand_to(&[outer, copies, inner])?.reshape_to(&shape)
    }
}
