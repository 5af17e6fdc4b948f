//! Writing and accumulating at indices that are a tensor. An index out of range fails the launch.
//!
//! Where indices repeat, the result is the same on each run, and the last of several writes wins.

use crate::base::{DType, Dim};
use crate::graph::{Fold, Mistake, Operand, Recorded, Reduction, Tensor, Term};

/// What a scatter does with the values that go to one place.
#[derive(Clone, Copy)]
pub(crate) enum Merge {
    /// The last replaces the tensor's own element.
    Last,
    /// They are reduced, with the tensor's own element if the flag is set.
    Reduce(Reduction, bool),
    Product(bool),
}

impl<'g> Tensor<'g> {
    /// Puts each of `values` at the place that [`gather`](Self::gather) would take it from. `values` may be one number. Of
    /// several for one place the last wins, and only that one gets a gradient.
    #[track_caller]
    pub fn scatter(self, axis: impl Dim, indices: Self, values: impl Operand<'g>) -> Self {
        let values = Term::of(values);
        self.graph().call("scatter", || {
            let values = match values.tensor() {
                Some(tensor) if tensor.ndim() > 0 => tensor,
                _ => values.to(self.graph(), self.dtype())?.expand_to(&indices.dims()?)?,
            };
            self.scatter_elements(self.axis(axis)?, indices, values, Merge::Last)
        })
    }

    /// Adds each of `values` at the place that [`gather`](Self::gather) would take it from.
    /// Each run gives the same bits.
    #[track_caller]
    pub fn scatter_add(self, axis: impl Dim, indices: Self, values: Self) -> Self {
        let merge = Merge::Reduce(Reduction::Sum, true);
        self.graph().call("scatter_add", || self.scatter_elements(self.axis(axis)?, indices, values, merge))
    }

    /// Like [`scatter`](Self::scatter), but reduces all values for one place, together with this tensor's element there if
    /// `include_self` is set. A place that no index names keeps its element.
    ///
    /// Equal extremes share the gradient. The mean of integers rounds down.
    ///
    /// ```
    /// # use refrain::{DType, Graph, Reduction};
    /// # let g = Graph::new();
    /// let messages = g.input("messages", DType::F32, [500, 16]);
    /// let targets = g.input("targets", DType::I64, [500]).unsqueeze(1).expand([500, 16]);
    /// let pooled = g.zeros(DType::F32, [100, 16]).scatter_reduce(0, targets, messages, Reduction::Max, false);
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn scatter_reduce(
        self,
        axis: impl Dim,
        indices: Self,
        values: Self,
        by: Reduction,
        include_self: bool,
    ) -> Self {
        let merge = Merge::Reduce(by, include_self);
        self.graph().call("scatter_reduce", || self.scatter_elements(self.axis(axis)?, indices, values, merge))
    }

    /// Adds slice `i` of `values` to slice `indices[i]` along `axis`. Each run gives the same bits.
    #[track_caller]
    pub fn index_add(self, axis: impl Dim, indices: Self, values: Self) -> Self {
        let merge = Merge::Reduce(Reduction::Sum, true);
        self.graph().call("index_add", || self.scatter_slices(self.axis(axis)?, indices, values, merge))
    }

    /// A scatter with an index for each slice of `values` along `axis`.
    pub(crate) fn scatter_slices(self, axis: usize, indices: Self, values: Self, merge: Merge) -> Recorded<Self> {
        let mut dims = self.dims()?;
        let indices = self.graph().own(indices)?;
        let size = std::mem::replace(&mut dims[axis], indices.numel());
        if indices.ndim() > 1 {
            return Err(Mistake::shape("indices with one axis", &indices.dims()?));
        }
        let dtype = self.dtype_with(values)?;
        if values.dims()? != dims {
            return Err(Mistake::shape(format!("values of shape {dims:?}"), &values.dims()?));
        }
        self.cast(dtype).merged(axis, indices.checked_index(size, None)?.flatten(0), values, merge)
    }

    /// A scatter with an index for each of `values`.
    pub(crate) fn scatter_elements(self, axis: usize, indices: Self, values: Self, merge: Merge) -> Recorded<Self> {
        let dims = self.dims()?;
        let indices = self.graph().own(indices)?;
        let reached = self.cropped_to(indices, Some(axis))?.dims()?;
        let base = self.cast(self.dtype_with(values)?);
        // What the indices do not reach on the other axes stays as it is.
        if let Some(cut) = (0..dims.len()).find(|&each| reached[each] < dims[each]) {
            let changed = base.slice(cut, ..reached[cut]).scatter_elements(axis, indices, values, merge)?;
            return Ok(self.graph().concat(&[changed, base.slice(cut, reached[cut]..)], cut));
        }
        let values = values.cropped_to(indices, None)?;
        base.merged(axis, indices.checked_index(dims[axis], None)?.shared_along(axis)?, values, merge)
    }

    /// Scatters by checked indices, which have the shape of `values` or one axis.
    pub(crate) fn merged(self, axis: usize, indices: Self, values: Self, merge: Merge) -> Recorded<Self> {
        let graph = self.graph();
        let dtype = self.dtype();
        let size = self.size(axis);
        if values.numel() == 0 || size == 0 {
            return Ok(self + values.scatter_add_zeros(axis, indices, size)?.cast(dtype));
        }
        let wide = if dtype.is_float() { dtype.wide() } else { DType::I64 };
        let index_axis = if indices.ndim() == 1 { 0 } else { axis };
        let mut column = vec![1; self.ndim()];
        column[axis] = size;
        // Lines a number for each place up with this tensor.
        let aligned = |x: Self| if indices.ndim() == 1 { x.reshape_to(&column) } else { Ok(x) };
        let counts = || aligned(indices.ones_like().scatter_add_zeros(index_axis, indices, size)?);
        let sums = || values.cast(wide).scatter_add_zeros(axis, indices, size);
        let folded = |fold, [own, values]: [Self; 2], includes_self: bool| {
            if !includes_self {
                return Ok(counts()?.gt(0).if_else(values.scatter_fold(fold, axis, indices, size)?, own));
            }
            // As values of the scatter, the tensor's own elements take their share of the gradient.
            let places =
                if indices.ndim() == 1 { graph.arange(size) } else { own.positions(axis)?.expand(own.shape()) };
            let all_indices = graph.concat(&[places, indices], index_axis);
            graph.concat(&[own, values], axis).scatter_fold(fold, axis, all_indices, size)
        };
        let both = || [self, values].map(|x| x.cast(wide));
        let result = match merge {
            Merge::Last => return self.overwritten(axis, indices, values.cast(dtype), aligned),
            Merge::Reduce(Reduction::Sum, true) => self + sums()?,
            Merge::Reduce(Reduction::Sum, false) => counts()?.gt(0).if_else(sums()?, self),
            Merge::Reduce(Reduction::Mean, includes_self) => {
                let has_own = counts()?.eq(0) | graph.full(DType::Bool, [], i64::from(includes_self));
                let total = has_own.if_else(self.cast(wide), 0) + sums()?;
                let count = counts()? + has_own.cast(DType::I64);
                if dtype.is_float() { total / count.cast(wide) } else { total.floor_divide(count) }
            }
            Merge::Reduce(Reduction::Max, includes_self) => folded(Fold::Max, both(), includes_self)?,
            Merge::Reduce(Reduction::Min, includes_self) => {
                folded(Fold::Max, both().map(Self::in_reversed_order), includes_self)?.in_reversed_order()
            }
            Merge::Product(includes_self) => folded(Fold::Prod, both(), includes_self)?,
        };
        Ok(result.cast(dtype))
    }

    /// Each place gathers the last value that names it. The gradient is a gather too.
    fn overwritten(
        self,
        axis: usize,
        indices: Self,
        values: Self,
        aligned: impl Fn(Self) -> Recorded<Self>,
    ) -> Recorded<Self> {
        let is_shared = indices.ndim() == 1;
        let index_axis = if is_shared { 0 } else { axis };
        let steps = indices.positions(index_axis)?.expand_to(&indices.dims()?)?;
        let winners = steps.scatter_fold(Fold::Max, index_axis, indices, self.size(axis))?;
        let mut written = values.gather_unchecked(axis, winners)?;
        if self.dtype().is_float() {
            let mut wins = winners.gather_unchecked(index_axis, indices)?.eq(steps);
            if is_shared {
                wins = wins.reshape_to(&values.positions(axis)?.dims()?)?;
            }
            written = written.with_rule(&[values], &[indices, wins], true, move |gradient, saved, _| {
                let gathered = gradient.graph().call("scatter", || gradient.gather_unchecked(axis, saved[1]));
                vec![saved[2].if_else(gathered, 0)]
            })?;
        }
        Ok(aligned(winners)?.ge(0).if_else(written, self))
    }
}
