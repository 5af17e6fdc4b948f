//! Moves several images between their own layout and one in which each pixel is a vector, with an element for each image.
//!
//! A convolution then moves whole vectors, however narrow the images are and whatever its stride is.

use super::super::gemm::{MatrixPtr, SimdFloat, transpose};

/// Some images of one tensor.
#[derive(Clone, Copy)]
pub(super) struct Images<T> {
    /// It has a row for each.
    pub rows: MatrixPtr<T>,
    pub count: usize,
}

impl<T: SimdFloat> Images<T> {
    /// The elements of a vector that have no image get zeros.
    ///
    /// # Safety
    /// Each image has as many elements as `to`, and nothing writes them.
    pub unsafe fn interleave<const N: usize>(self, to: &mut [[T; N]]) {
        assert!(self.count <= N, "a vector holds the images");
        if self.count < N {
            to.fill([T::zeroed(); N]);
        }
        // SAFETY: passed on from the caller.
        unsafe { transpose(self.rows.t(), [to.len(), self.count], MatrixPtr::from_slice(to.as_flattened_mut(), N)) }
    }

    /// # Safety
    /// Each image has as many elements as `from`, and nothing else touches them.
    pub unsafe fn deinterleave<const N: usize>(self, from: &mut [[T; N]]) {
        assert!(self.count <= N, "a vector holds the images");
        let len = from.len();
        // SAFETY: passed on from the caller.
        unsafe { transpose(MatrixPtr::from_slice(from.as_flattened_mut(), N).t(), [self.count, len], self.rows) }
    }
}
