//! Tensors made from nothing but a shape: fills, ranges and masks.

use crate::base::{DType, IntoShape};
use crate::graph::{Graph, Mistake, Op, Operand, Recorded, Tensor, Term};

impl Graph {
    /// A tensor with `value` in every element.
    #[track_caller]
    pub fn full<'g>(&'g self, dtype: DType, shape: impl IntoShape, value: impl Operand<'g>) -> Tensor<'g> {
        let shape = shape.into_shape();
        self.call("full", || Term::of(value).to(self, dtype)?.expand_to(&shape))
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(&self, dtype: DType, shape: impl IntoShape) -> Tensor<'_> {
        self.call("zeros", || Ok(self.full(dtype, shape, 0)))
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(&self, dtype: DType, shape: impl IntoShape) -> Tensor<'_> {
        self.call("ones", || Ok(self.full(dtype, shape, 1)))
    }

    /// The `i64` values `0, 1, .., count - 1`.
    #[track_caller]
    pub fn arange(&self, count: usize) -> Tensor<'_> {
        self.call("arange", || self.push(Op::Iota, DType::I64, &[count], &[]))
    }

    /// `steps` evenly spaced values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace<'g>(
        &'g self,
        dtype: DType,
        start: impl Operand<'g>,
        end: impl Operand<'g>,
        steps: usize,
    ) -> Tensor<'g> {
        let ends = [Term::of(start), Term::of(end)];
        self.call("linspace", || {
            let [start, end] = ends.map(|bound| bound.to(self, DType::F64)?.reshape_to(&[]));
            let start = start?;
            let end = end?;
            let last = steps.saturating_sub(1) as f64;
            let step = (end - start) / last.max(1.0);
            // Each half counts from its own end, which makes both ends exact.
            let positions = self.arange(steps).cast(DType::F64);
            Ok(positions.le(last / 2.0).if_else(start + step * positions, end - step * (last - positions)).cast(dtype))
        })
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(&self, dtype: DType, size: usize) -> Tensor<'_> {
        self.call("eye", || Ok(self.diagonal_offsets(size, size).eq(0).cast(dtype)))
    }

    /// For each element of a matrix, how far above the main diagonal it is.
    fn diagonal_offsets(&self, rows: usize, columns: usize) -> Tensor<'_> {
        self.arange(columns) - self.arange(rows).unsqueeze(1)
    }
}

impl Tensor<'_> {
    /// Zeros of this tensor's type and shape.
    #[track_caller]
    pub fn zeros_like(self) -> Self {
        self.graph().call("zeros_like", || Ok(self.graph().zeros(self.dtype(), &self.dims()?[..])))
    }

    /// Ones of this tensor's type and shape.
    #[track_caller]
    pub fn ones_like(self) -> Self {
        self.graph().call("ones_like", || Ok(self.graph().ones(self.dtype(), &self.dims()?[..])))
    }

    /// Zeroes each matrix above its `diagonal`: 0 is the main one, and 1 the one above it.
    /// `graph.ones(DType::Bool, [n, n]).tril(0)` is a causal mask.
    #[track_caller]
    pub fn tril(self, diagonal: i64) -> Self {
        self.graph().call("tril", || Ok(self.masked_fill(self.own_diagonal_offsets()?.gt(diagonal), 0)))
    }

    /// Zeroes each matrix below its `diagonal`.
    #[track_caller]
    pub fn triu(self, diagonal: i64) -> Self {
        self.graph().call("triu", || Ok(self.masked_fill(self.own_diagonal_offsets()?.lt(diagonal), 0)))
    }

    fn own_diagonal_offsets(self) -> Recorded<Self> {
        match self.dims()?[..] {
            [.., rows, columns] => Ok(self.graph().diagonal_offsets(rows, columns)),
            ref found => Err(Mistake::shape("at least two axes", found)),
        }
    }

    /// Each element's position along `axis`, in a shape that broadcasts to this tensor's.
    pub(crate) fn positions(self, axis: usize) -> Recorded<Self> {
        let dims = self.dims()?;
        let mut shape = vec![1; dims.len()];
        shape[axis] = dims[axis];
        self.graph().arange(dims[axis]).reshape_to(&shape)
    }
}
