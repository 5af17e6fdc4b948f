//! Gathers, searches and slices whose indices are a tensor. An index out of range fails the launch.

use crate::base::{DType, Dim};
use crate::graph::{CheckKind, Mistake, Op, Operand, Recorded, Tensor, Term, View};

impl<'g> Tensor<'g> {
    /// The slices along `axis` that `indices` names. The axis is replaced by all axes of `indices`,
    /// so `table.index_select(0, tokens)` is an embedding.
    #[track_caller]
    pub fn index_select(self, axis: impl Dim, indices: Self) -> Self {
        self.graph().call("index_select", || {
            let dims = self.dims()?;
            let axis = self.axis(axis)?;
            let checked = self.graph().own(indices)?.checked_index(dims[axis], None)?;
            let shape = [&dims[..axis], &indices.dims()?, &dims[axis + 1..]].concat();
            self.gather_unchecked(axis, checked.flatten(0))?.reshape_to(&shape)
        })
    }

    /// One element for each of `indices`, which has this tensor's rank. Along `axis` its position
    /// is the index; along the other axes it is the index's own position.
    #[track_caller]
    pub fn gather(self, axis: impl Dim, indices: Self) -> Self {
        self.graph().call("gather", || {
            let axis = self.axis(axis)?;
            let indices = self.graph().own(indices)?;
            let data = self.cropped_to(indices, Some(axis))?;
            data.gather_unchecked(axis, indices.checked_index(self.dims()?[axis], None)?.shared_along(axis)?)
        })
    }

    /// For each of `values`, the `i64` position at which it would be inserted into this tensor's last axis, which is in
    /// ascending order. That is before equal elements, or after them if `right` is set.
    ///
    /// This tensor has one axis, or else the other axes of `values`.
    #[track_caller]
    #[doc(alias = "bucketize")]
    pub fn searchsorted(self, values: impl Operand<'g>, right: bool) -> Self {
        let graph = self.graph();
        let values = Term::of(values);
        graph.call("searchsorted", || {
            let axis = self.axis(-1)?;
            let dims = self.dims()?;
            let dtype = Term::of(self).common_dtype(values);
            let values = values.to(graph, dtype)?;
            let found = values.dims()?;
            if axis > 0 && (found.len() != dims.len() || found[..axis] != dims[..axis]) {
                return Err(Mistake::shape(format!("values that differ from {dims:?} only on the last axis"), &found));
            }
            self.cast(dtype)
                .binary_search(if axis == 0 { values.flatten(0) } else { values }, right)?
                .reshape_to(&found)
        })
    }

    /// How many elements of each sorted lane of the last axis come before each of `values`. NaN counts as largest.
    pub(super) fn binary_search(self, values: Self, right: bool) -> Recorded<Self> {
        let axis = self.axis(-1)?;
        let size = self.size(axis);
        let none = self.graph().zeros(DType::I64, values.shape());
        (0..usize::BITS - size.leading_zeros()).rev().try_fold(none, |found, bit| {
            let candidate = (found + (1_i64 << bit)).minimum(size as i64);
            let last = self.gather_unchecked(axis, candidate - 1)?;
            let is_before = if right { last.le(values) } else { last.lt(values) };
            Ok((is_before | values.isnan()).if_else(candidate, found))
        })
    }

    /// This tensor with `values` in place of the slice of `axis` that begins at `start`. That is a single integer, or, unless `axis` is
    /// the first, one for each row of the first axis.
    ///
    /// A variable that is `set` to this of itself has only that slice written, as a cache needs. A long chain of these
    /// writes in place too, as long as only small slices are read between its links.
    ///
    /// ```
    /// # use refrain::{DType, Graph, Init};
    /// # let g = Graph::new();
    /// let cache = g.data("cache", DType::F32, [1024, 64], Init::Zeros);
    /// let row = g.input("row", DType::F32, [1, 64]);
    /// let position = g.scalar("position", DType::I64);
    /// cache.set(cache.get().slice_scatter(row, 0, position));
    /// # g.check().unwrap();
    /// ```
    #[track_caller]
    pub fn slice_scatter(self, values: Self, axis: impl Dim, start: impl Operand<'g>) -> Self {
        self.graph().call("slice_scatter", || {
            let dims = self.dims()?;
            let axis = self.axis(axis)?;
            let found = self.dtype_with(values).and_then(|_| values.dims())?;
            let fits = |each: usize| if each == axis { found[each] <= dims[each] } else { found[each] == dims[each] };
            if found.len() != dims.len() || !(0..dims.len()).all(fits) {
                return Err(Mistake::shape(format!("values of shape {dims:?}, or shorter on axis {axis}"), &found));
            }
            let start = Term::of(start).to_tensor(self.graph())?;
            let start = match start.dims()?[..] {
                _ if start.numel() == 1 => start.reshape_to(&[])?,
                [rows] if axis > 0 && rows == dims[0] => start,
                _ if axis == 0 => return Err(Mistake::shape("a single number for the start", &start.dims()?)),
                _ => {
                    return Err(Mistake::shape(
                        format!("a single start, or one for each of {} rows", dims[0]),
                        &start.dims()?,
                    ));
                }
            };
            let start = start.checked_index(dims[axis] - found[axis] + 1, None)?;
            self.graph().apply(Op::SliceScatter { axis }, &[self, values.cast(self.dtype()), start])
        })
    }

    /// Adds a last axis of size `classes` that is 1 at each index and 0 elsewhere, as `i64`.
    #[track_caller]
    pub fn one_hot(self, classes: usize) -> Self {
        self.graph().call("one_hot", || {
            let positions = self.graph().arange(classes);
            Ok(self.checked_index(classes, None)?.unsqueeze(-1).eq(positions).cast(DType::I64))
        })
    }

    /// These indices as `i64`. The launch fails if any but `ignored` is outside `0..bound`.
    pub(crate) fn checked_index(self, bound: usize, ignored: Option<i64>) -> Recorded<Self> {
        let indices = self.as_indices()?;
        let outside = indices.lt(0) | indices.ge(bound.to_i64());
        let failed = ignored.map_or(outside, |ignored| outside & indices.ne(ignored));
        self.graph().fail_where(CheckKind::Index { bound }, failed, Some(indices))?;
        Ok(indices)
    }

    /// These offsets as `i64`. The launch fails unless they rise along the last axis, from 0 or more to `capacity` or less.
    pub(crate) fn checked_offsets(self, capacity: usize) -> Recorded<Self> {
        let offsets = self.as_indices()?;
        let graph = self.graph();
        offsets.axis(-1)?;
        graph.fail_where(CheckKind::Capacity { capacity }, offsets.gt(capacity.to_i64()), Some(offsets))?;
        let message = "offsets have to be in ascending order, and none may be negative".to_owned();
        let previous = offsets.pad(-1, 1, 0, 0).slice(-1, ..-1);
        graph.fail_where(CheckKind::Required { message }, offsets.lt(previous), None)?;
        Ok(offsets)
    }

    /// These integers as `i64`.
    pub(crate) fn as_indices(self) -> Recorded<Self> {
        if !self.inspect(|node| node.dtype.is_integer())? {
            return Err(Mistake::dtype("indices of an integer type", self.dtype())
                .advise("declare them as `DType::I64`, or convert them with `cast`"));
        }
        Ok(self.cast(DType::I64))
    }

    /// An [`Op::Gather`] with no bounds check. Indices out of range are clamped.
    pub(crate) fn gather_unchecked(self, axis: usize, indices: Self) -> Recorded<Self> {
        self.graph().apply(Op::Gather { axis }, &[self, indices])
    }

    /// These indices as one list, if they are a broadcast of one along `axis`. A scatter by a list is far faster.
    pub(super) fn shared_along(self, axis: usize) -> Recorded<Self> {
        let source = {
            let dag = &self.graph().state.borrow().trace.dag;
            let id = self.id()?;
            if dag[id].op == Op::View(View::Broadcast) { dag.operand(id) } else { id }
        };
        let source = Self::new(self.graph(), source);
        let is_list = source.numel() == self.size(axis) && source.size(axis) == self.size(axis);
        Ok(if is_list && source.numel() < self.numel() { source.flatten(0) } else { self })
    }

    pub(super) fn dtype_with(self, values: Self) -> Recorded<DType> {
        self.graph().joined_dtype(self.dtype(), self.graph().own(values)?.dtype())
    }

    /// Slices this tensor, from index 0, to the shape of `indices` on every axis but `except`.
    pub(super) fn cropped_to(self, indices: Self, except: Option<usize>) -> Recorded<Self> {
        let dims = self.dims()?;
        let wanted = indices.dims()?;
        let mut axes = (0..dims.len()).filter(|&axis| Some(axis) != except);
        if wanted.len() != dims.len() || axes.clone().any(|axis| wanted[axis] > dims[axis]) {
            return Err(Mistake::shape(format!("indices that have the rank of {dims:?} and fit within it"), &wanted));
        }
        axes.try_fold(self, |x, axis| x.strided(axis, 0, wanted[axis], 1))
    }
}
