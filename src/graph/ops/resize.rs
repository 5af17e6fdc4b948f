//! Resizing the last axes of a tensor, such as the height and width of images.

use crate::base::{DType, IntoShape};
use crate::graph::{Mistake, Recorded, Tensor};

impl Tensor<'_> {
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
    #[doc(alias = "interpolate")]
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
        let mut shape = self.dims()?;
        let old = std::mem::replace(&mut shape[axis], size);
        if size.is_multiple_of(old) {
            // A whole multiple is a broadcast, whose gradient is a plain sum.
            let outer = shape[..axis].iter().product::<usize>() * old;
            let inner = shape[axis + 1..].iter().product();
            return self.reshape_to(&[outer, 1, inner])?.expand_to(&[outer, size / old, inner])?.reshape_to(&shape);
        }
        // PyTorch rounds the scale and the product to `f32`, which decides some positions.
        let sources = self.graph().arange(size).cast(DType::F32) * f64::from(old as f32 / size as f32);
        self.gather_unchecked(axis, sources.cast(DType::I64).clamp_max(old as i64 - 1))
    }
}
