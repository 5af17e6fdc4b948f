//! Rolling, repeating, windows and diagonals. Each is made of views and gathers, forward and backward, so it fuses.

use crate::base::{Dim, Dims, IntoShape, Shape, shape};
use crate::graph::record::legal_count;
use crate::graph::{Mistake, Recorded, Tensor};

impl Tensor<'_> {
    /// Moves the elements along each of `axes` by its shift. Those that leave one end come in at the other.
    #[track_caller]
    pub fn roll(self, shifts: impl Dims, axes: impl Dims) -> Self {
        let shifts = shifts.to_vec_i64();
        let axes = axes.to_vec_i64();
        self.graph().call("roll", || {
            if shifts.len() != axes.len() {
                return Err(Mistake::argument(format!(
                    "the shifts {shifts:?} are not one for each of the axes {axes:?}"
                )));
            }
            shifts.iter().zip(&axes).try_fold(self, |x, (&shift, &axis)| x.rolled(x.axis(axis)?, shift))
        })
    }

    fn rolled(self, axis: usize, shift: i64) -> Recorded<Self> {
        let size = self.size(axis) as i64;
        let Some(shift @ 1..) = shift.checked_rem_euclid(size) else { return Ok(self) };
        let sources = self.graph().arange(size as usize) - shift;
        let rolled = self.gather_unchecked(axis, sources.lt(0).if_else(sources + size, sources))?;
        if !self.dtype().is_float() {
            return Ok(rolled);
        }
        rolled.with_rule(&[self], &[], true, move |gradient, _, _| vec![gradient.roll(-shift, axis)])
    }

    /// Joins this many copies along each of the last axes. More numbers than axes add leading axes.
    #[track_caller]
    #[doc(alias = "tile")]
    pub fn repeat(self, repeats: impl IntoShape) -> Self {
        let repeats = repeats.into_shape();
        self.graph().call("repeat", || {
            let dims = self.dims()?;
            let added = repeats.len().checked_sub(dims.len());
            let added = added.ok_or_else(|| Mistake::shape(format!("a count for each axis of {dims:?}"), &repeats))?;
            let sizes = std::iter::repeat_n(1, added).chain(dims);
            self.repeated(repeats.iter().zip(sizes).map(|(&copies, size)| [copies, size, 1]))
        })
    }

    /// Repeats each element `repeats` times along `axis`, next to itself.
    #[track_caller]
    pub fn repeat_interleave(self, repeats: usize, axis: impl Dim) -> Self {
        self.graph().call("repeat_interleave", || {
            let axis = self.axis(axis)?;
            let sizes = self.dims()?.into_iter().enumerate();
            self.repeated(sizes.map(|(each, size)| [1, size, if each == axis { repeats } else { 1 }]))
        })
    }

    /// For each axis, `factors` has the copies of the whole axis, its size, and the copies of each element.
    fn repeated(self, factors: impl Iterator<Item = [usize; 3]>) -> Recorded<Self> {
        let mut source = Shape::new();
        let mut expanded = Shape::new();
        let mut result = Shape::new();
        for factors in factors {
            result.push(legal_count(&factors)?);
            for (place, factor) in factors.into_iter().enumerate().filter(|&(_, factor)| factor != 1) {
                source.push(if place == 1 { factor } else { 1 });
                expanded.push(factor);
            }
        }
        self.reshape_to(&source)?.expand_to(&expanded)?.reshape_to(&result)
    }

    /// All windows of `size` elements along `axis`, `step` apart. They take the place of that axis, and their elements
    /// are a new last axis.
    #[track_caller]
    pub fn unfold(self, axis: impl Dim, size: usize, step: usize) -> Self {
        self.graph().call("unfold", || {
            let dims = self.dims()?;
            let axis = self.axis(axis)?;
            let len = dims[axis];
            if size > len || step == 0 {
                return Err(Mistake::argument(format!("an axis of size {len} has no windows of {size}, {step} apart")));
            }
            let step = step.min(len + 1);
            let windows = (len - size) / step + 1;
            let graph = self.graph();
            let positions = graph.arange(windows).unsqueeze(1) * step as i64 + graph.arange(size);
            let mut all = self.gather_unchecked(axis, positions.flatten(0))?;
            if self.dtype().is_float() {
                all = all.with_rule(&[self], &[], true, move |gradient, _, _| {
                    vec![gradient.graph().call("unfold", || gradient.summed_windows(axis, [len, windows, size, step]))]
                })?;
            }
            let order = Vec::from_iter((0..=dims.len()).filter(|&each| each != axis + 1).chain([axis + 1]));
            Ok(all.reshape_to(&[&dims[..axis], &[windows, size], &dims[axis + 1..]].concat())?.permute(order))
        })
    }

    /// The transpose of an unfolding: `axis` lists the elements of all windows, and each position of the result gathers
    /// those that cover it.
    pub(crate) fn summed_windows(self, axis: usize, [len, windows, size, step]: [usize; 4]) -> Recorded<Self> {
        let graph = self.graph();
        let dims = self.dims()?;
        let overlap = size.div_ceil(step).min(windows);
        let positions = graph.arange(len);
        let window =
            positions.floor_divide(step as i64).clamp_max(windows as i64 - 1) - graph.arange(overlap).unsqueeze(1);
        let offset = positions - window * step as i64;
        let covers = (window.ge(0) & offset.lt(size as i64)).unsqueeze(-1);
        let terms = self.gather_unchecked(axis, (window * size as i64 + offset).flatten(0))?;
        let terms = terms.reshape_to(&[shape::count(&dims[..axis]), overlap, len, shape::count(&dims[axis + 1..])])?;
        covers.if_else(terms, 0).sum(1).reshape_to(&[&dims[..axis], &[len], &dims[axis + 1..]].concat())
    }

    /// The diagonal of two axes, which are removed, as a new last axis. An `offset` of 1 is the diagonal above the main one.
    #[track_caller]
    pub fn diagonal(self, offset: i64, first: impl Dim, second: impl Dim) -> Self {
        self.graph().call("diagonal", || {
            let pair = self.distinct_axes([first.to_i64(), second.to_i64()])?;
            let order =
                Vec::from_iter((0..self.ndim()).filter(|axis| !pair.contains(axis)).chain(pair.iter().copied()));
            let [rows, columns] = [0, 1].map(|side| self.size(pair[side]));
            let skipped_rows = (offset.min(0).unsigned_abs() as usize).min(rows);
            let skipped_columns = (offset.max(0) as usize).min(columns);
            let len = (rows - skipped_rows).min(columns - skipped_columns);
            let flat = self.permute(order).flatten(-2);
            flat.strided(flat.ndim() - 1, skipped_rows * columns + skipped_columns, len, columns as i64 + 1)
        })
    }
}
