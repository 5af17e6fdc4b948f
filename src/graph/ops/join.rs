//! Joining tensors along an axis, and taking them apart again.

use crate::base::{DType, Dim, Dims};
use crate::graph::{Graph, Mistake, Op, Operand, Recorded, Tensor, Term};

/// The most tensors that one call may split into.
const MAX_PARTS: usize = 1 << 20;

impl Graph {
    /// Joins tensors of one type along an existing axis. Under mixed precision, `f32` and 16-bit floats join as `f32`.
    #[track_caller]
    pub fn concat<'g>(&'g self, parts: &[Tensor<'g>], axis: impl Dim) -> Tensor<'g> {
        self.call("concat", || {
            let first = self.own(*parts.first().ok_or(Mistake::argument("there is nothing to join"))?)?;
            let shape = first.dims()?;
            let axis = first.axis(axis)?;
            let mut dtype = first.dtype();
            for &part in &parts[1..] {
                let dims = self.own(part)?.dims()?;
                if dims.len() != shape.len() || (0..dims.len()).any(|each| each != axis && dims[each] != shape[each]) {
                    return Err(Mistake::shape(format!("{:?}, apart from axis {axis}", first.shape()), &dims));
                }
                dtype = self.joined_dtype(dtype, part.dtype())?;
            }
            let parts: Vec<_> = parts.iter().map(|part| part.cast(dtype)).collect();
            if parts.len() == 1 { Ok(first) } else { self.apply(Op::Concat { axis }, &parts) }
        })
    }

    /// The type of a tensor that takes elements of two types. They have to be equal, except under mixed precision, where
    /// the ops that came before decide which of the floats are 16-bit.
    pub(super) fn joined_dtype(&self, first: DType, second: DType) -> Recorded<DType> {
        if first == second {
            Ok(first)
        } else if self.precision().narrow().is_some() && [first.wide(), second.wide()] == [DType::F32; 2] {
            Ok(DType::F32)
        } else {
            Err(Mistake::dtype(first, second))
        }
    }

    /// PyTorch's name for [`concat`](Self::concat).
    #[track_caller]
    pub fn cat<'g>(&'g self, parts: &[Tensor<'g>], axis: impl Dim) -> Tensor<'g> {
        self.concat(parts, axis)
    }

    /// Joins tensors of one type and shape along a new axis.
    #[track_caller]
    pub fn stack<'g>(&'g self, parts: &[Tensor<'g>], axis: impl Dim) -> Tensor<'g> {
        self.call("stack", || {
            let parts: Recorded<Vec<_>> = parts.iter().map(|&part| Ok(self.own(part)?.unsqueeze(axis))).collect();
            Ok(self.concat(&parts?, axis))
        })
    }
}

impl<'g> Tensor<'g> {
    /// Adds `before` and `after` elements of `value` at the two ends of one axis.
    #[track_caller]
    pub fn pad(self, axis: impl Dim, before: usize, after: usize, value: impl Operand<'g>) -> Self {
        let graph = self.graph();
        let value = Term::of(value);
        graph.call("pad", || {
            let dims = self.dims()?;
            let axis = self.axis(axis)?;
            let margin = |len: usize| {
                let mut shape = dims.to_vec();
                shape[axis] = len;
                (len > 0).then(|| graph.full(self.dtype(), shape, value))
            };
            let parts: Vec<_> = [margin(before), Some(self), margin(after)].into_iter().flatten().collect();
            Ok(graph.concat(&parts, axis))
        })
    }

    /// Cuts one axis into parts. One size gives parts of that size, of which the last may be
    /// shorter. A list of sizes must add up to the axis.
    #[track_caller]
    pub fn split<S: Dims>(self, sizes: S, axis: impl Dim) -> Vec<Self> {
        let sizes = sizes.to_vec_i64();
        self.split_by("split", sizes.len(), axis, |total| match sizes[..] {
            [size] if size > 0 && !S::IS_LIST => {
                let size = size as usize;
                part_count(total.div_ceil(size).max(1))
                    .map(|count| (0..count).map(|i| size.min(total - i * size)).collect())
            }
            _ if sizes.iter().all(|&size| size >= 0)
                && sizes.iter().map(|&size| size as u128).sum::<u128>() == total as u128 =>
            {
                Ok(sizes.iter().map(|&size| size as usize).collect())
            }
            _ => Err(Mistake::argument(format!("the sizes {sizes:?} do not make up an axis of size {total}"))),
        })
    }

    /// Cuts one axis into exactly `count` parts. As in PyTorch, the last is shorter if the axis does
    /// not divide; where PyTorch would return fewer parts, it is a mistake.
    #[track_caller]
    pub fn chunk(self, count: usize, axis: impl Dim) -> Vec<Self> {
        self.split_by("chunk", count, axis, |total| {
            let size = total.div_ceil(part_count(count)?.max(1));
            if count == 0 || (total > 0 && size * (count - 1) >= total) {
                return Err(Mistake::argument(format!("an axis of size {total} does not make {count} chunks")));
            }
            Ok((0..count).map(|i| size.min(total - i * size)).collect())
        })
    }

    /// Every position of one axis, which is removed.
    #[track_caller]
    pub fn unbind(self, axis: impl Dim) -> Vec<Self> {
        let parts = self.graph().attempt("unbind", || {
            Ok((0..part_count(self.size(axis))?).map(|position| self.select(axis, position)).collect())
        });
        parts.unwrap_or_else(|| vec![Self::invalid(self.graph())])
    }

    /// Consecutive slices, whose sizes `sizes` computes from the size of the axis. A mistake gives `expected` invalid
    /// tensors, so that the caller can still index the result.
    #[track_caller]
    fn split_by(
        self,
        call: &'static str,
        expected: usize,
        axis: impl Dim,
        sizes: impl FnOnce(usize) -> Recorded<Vec<usize>>,
    ) -> Vec<Self> {
        let parts = self.graph().attempt(call, || {
            let axis = self.axis(axis)?;
            let mut end = 0;
            let slices = sizes(self.dims()?[axis])?.into_iter().map(|size| {
                end += size;
                self.strided(axis, end - size, size, 1)
            });
            slices.collect()
        });
        parts.unwrap_or_else(|| vec![Self::invalid(self.graph()); expected.clamp(1, MAX_PARTS)])
    }
}

fn part_count(count: usize) -> Recorded<usize> {
    if count <= MAX_PARTS {
        Ok(count)
    } else {
        Err(Mistake::argument(format!("{count} parts are more than the limit of {MAX_PARTS}")))
    }
}
