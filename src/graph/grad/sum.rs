//! Accumulates the gradients that a tensor gets from its users.

use std::collections::BTreeMap;

use crate::graph::{Op, Recorded, Tensor};

/// One user's contribution to a tensor's gradient.
pub(super) enum Contribution<'g> {
    Dense(Tensor<'g>),
    /// The gradient of the elements from `start` along `axis`. It is zero elsewhere.
    Slice {
        axis: usize,
        start: usize,
        gradient: Tensor<'g>,
    },
}

#[derive(Default)]
pub(super) struct GradAccumulator<'g> {
    dense: Option<Tensor<'g>>,
    /// By axis, start and length.
    slices: BTreeMap<(usize, usize, usize), Tensor<'g>>,
}

impl<'g> GradAccumulator<'g> {
    pub fn add(&mut self, part: Contribution<'g>) {
        match part {
            Contribution::Dense(gradient) => self.dense = Some(self.dense.map_or(gradient, |sum| sum + gradient)),
            Contribution::Slice { axis, start, gradient } => {
                let key = (axis, start, gradient.size(axis));
                self.slices.entry(key).and_modify(|sum| *sum += gradient).or_insert(gradient);
            }
        }
    }

    /// The gradient of `tensor`.
    ///
    /// Slices that do not overlap are concatenated instead of padded and added, so that splitting a tensor into `n`
    /// pieces costs one pass over it in the backward pass, not `n`.
    pub fn total(mut self, tensor: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let graph = tensor.graph();
        // The gradient of a chain of scatters stays such a chain, which the compiler can run in place.
        let is_scatter = matches!(graph.state.borrow().trace.dag[tensor.id()?].op, Op::SliceScatter { .. });
        if let Some(dense) = self.dense.filter(|_| is_scatter) {
            return Ok(self.slices.into_iter().fold(dense, |sum, ((axis, start, len), gradient)| {
                sum.slice_scatter(sum.narrow(axis, start, len) + gradient, axis, start as i64)
            }));
        }
        while let Some(&(axis, ..)) = self.slices.keys().next() {
            let mut shape = tensor.dims()?;
            let size = shape[axis];
            let mut zeros = |len: usize| {
                shape[axis] = len;
                (len > 0).then(|| graph.zeros(tensor.dtype(), &shape[..]))
            };
            let mut parts = Vec::new();
            let mut end = 0;
            while let Some((&key, &gradient)) = self.slices.range((axis, end, 0)..(axis + 1, 0, 0)).next() {
                let (_, start, len) = key;
                self.slices.remove(&key);
                parts.extend(zeros(start - end));
                parts.push(gradient);
                end = start + len;
            }
            parts.extend(zeros(size - end));
            self.add(Contribution::Dense(graph.concat(&parts, axis)));
        }
        Ok(self.dense.unwrap_or_else(|| tensor.zeros_like()))
    }
}
