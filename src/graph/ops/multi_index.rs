//! Indexing by several tensors at once, as `x[rows, columns]` does in PyTorch and NumPy.
//!
//! The indexed axes are merged into one, and the indices into positions along it. That makes one gather or scatter.

use super::scatter::Merge;
use crate::base::{DType, Shape, SharedSort, shape};
use crate::graph::{CheckKind, Mistake, Operand, Recorded, Reduction, Tensor, Term};

/// A tensor as `[before, indexed, after]`, with the positions that some indices name on its middle axis.
struct MergedIndex<'g> {
    /// The order in which the tensor's axes are merged.
    order: Vec<usize>,
    data: Tensor<'g>,
    positions: Tensor<'g>,
    /// The shape of the indexed elements.
    selected: Shape,
}

impl<'g> MergedIndex<'g> {
    /// `indices` has `None` for an axis that is taken whole. The indices' own axes take the place of the indexed ones if
    /// those are neighbours, and come first otherwise.
    fn new(x: Tensor<'g>, indices: &[Option<Tensor<'g>>]) -> Recorded<Self> {
        let dims = x.dims()?;
        let (indexed, whole): (Vec<_>, Vec<_>) =
            (0..dims.len()).partition(|&axis| indices.get(axis).is_some_and(Option::is_some));
        if indices.len() > dims.len() || indexed.is_empty() {
            return Err(Mistake::argument(format!("{} indices cannot index the shape {dims:?}", indices.len())));
        }
        let mut positions: Option<Tensor<'g>> = None;
        for (&index, &axis) in indices.iter().flatten().zip(&indexed) {
            let index = x.graph().own(index)?.counted_from_either_end(dims[axis])?;
            positions = Some(positions.map_or(index, |outer| outer * dims[axis] as i64 + index));
        }
        let positions = positions.ok_or(Mistake::Earlier)?;
        let are_neighbours = indexed.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let (before, after) = whole.split_at(if are_neighbours { indexed[0] } else { 0 });
        let sizes = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| dims[axis]));
        let order = [before, &indexed, after].concat();
        let data = x.permute(&order).reshape_to(&[before, &indexed, after].map(|axes| shape::count(&sizes(axes))))?;
        let selected = [sizes(before), positions.dims()?.to_vec(), sizes(after)].concat().into();
        Ok(Self { order, data, positions: positions.flatten(0), selected })
    }
}

impl<'g> Tensor<'g> {
    /// `x[a, b]` is `x.index(&[a, b])`: one tensor of integers for each of the first axes. They broadcast together, and
    /// their shape replaces those axes. A negative index counts from the end, and one out of range fails the launch.
    #[track_caller]
    pub fn index(self, indices: &[Self]) -> Self {
        self.graph().call("index", || self.index_axes(&Vec::from_iter(indices.iter().copied().map(Some))))
    }

    /// This tensor with `values`, which broadcast, at the places that [`index`](Self::index) would read. Of several for one
    /// place the last wins. With `accumulate`, all are added to the tensor's element instead.
    #[track_caller]
    pub fn index_put(self, indices: &[Self], values: impl Operand<'g>, accumulate: bool) -> Self {
        let values = Term::of(values);
        self.graph().call("index_put", || {
            let merge = if accumulate { Merge::Reduce(Reduction::Sum, true) } else { Merge::Last };
            self.put_axes(&Vec::from_iter(indices.iter().copied().map(Some)), values, merge)
        })
    }

    /// [`index`](Self::index), with `None` for an axis that is taken whole.
    pub(crate) fn index_axes(self, indices: &[Option<Self>]) -> Recorded<Self> {
        let MergedIndex { data, positions, selected, .. } = MergedIndex::new(self, indices)?;
        data.gather_unchecked(1, positions)?.reshape_to(&selected)
    }

    /// [`index_put`](Self::index_put), with `None` for an axis that is taken whole.
    pub(crate) fn put_axes(self, indices: &[Option<Self>], values: Term<'g>, merge: Merge) -> Recorded<Self> {
        let MergedIndex { order, data, positions, selected } = MergedIndex::new(self, indices)?;
        if let Some(tensor) = values.tensor().filter(|tensor| tensor.ndim() > 0) {
            self.dtype_with(tensor)?;
        }
        let mut values = values.to(self.graph(), self.dtype())?;
        while values.ndim() > selected.len() && values.size(0) == 1 {
            values = values.squeeze(0);
        }
        let values = values.expand_to(&selected)?.reshape_to(&[data.size(0), positions.numel(), data.size(2)])?;
        let mut inverse = Vec::from_iter(0..order.len());
        inverse.order_by_key(|&axis| order[axis]);
        let permuted = Vec::from_iter(order.iter().map(|&axis| self.size(axis)));
        Ok(data.merged(1, positions, values, merge)?.reshape_to(&permuted)?.permute(inverse))
    }

    /// These indices as `i64` within `0..size`. The launch fails if any is outside `-size..size`.
    pub(crate) fn counted_from_either_end(self, size: usize) -> Recorded<Self> {
        if self.dtype() == DType::Bool {
            return Err(Mistake::dtype("indices of an integer type", DType::Bool)
                .advise("a mask would give a shape that depends on its values, so use `if_else` or `masked_fill`"));
        }
        let indices = self.as_indices()?;
        let failed = indices.lt(-(size as i64)) | indices.ge(size as i64);
        self.graph().fail_where(CheckKind::Index { bound: size }, failed, Some(indices))?;
        Ok(indices.lt(0).if_else(indices + size as i64, indices))
    }
}
