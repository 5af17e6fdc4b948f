//! Adding up the gradients that a tensor gets from its users.

use std::collections::BTreeMap;

use crate::graph::{Recorded, Tensor};

/// One user's share of a tensor's gradient.
pub(super) enum Part<'g> {
    Whole(Tensor<'g>),
    /// The gradient of the elements from `start` along `axis`. It is zero elsewhere.
    Slice {
        axis: usize,
        start: usize,
        gradient: Tensor<'g>,
    },
}

#[derive(Default)]
pub(super) struct Contributions<'g> {
    whole: Option<Tensor<'g>>,
    /// By axis, start and length.
    slices: BTreeMap<(usize, usize, usize), Tensor<'g>>,
}

impl<'g> Contributions<'g> {
    pub fn add(&mut self, part: Part<'g>) {
        match part {
            Part::Whole(gradient) => self.whole = Some(self.whole.map_or(gradient, |sum| sum + gradient)),
            Part::Slice { axis, start, gradient } => {
                let place = (axis, start, gradient.size(axis));
                self.slices.entry(place).and_modify(|sum| *sum += gradient).or_insert(gradient);
            }
        }
    }

    /// The gradient of `tensor`.
    ///
    /// Slices that do not overlap are joined, not padded and added, so that taking a tensor apart
    /// into `n` pieces costs one pass over it and not `n`.
    pub fn total(mut self, tensor: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let graph = tensor.graph();
        while let Some(&(axis, ..)) = self.slices.keys().next() {
            let mut shape = tensor.dims()?;
            let size = shape[axis];
            let mut zeros = |len: usize| {
                shape[axis] = len;
                (len > 0).then(|| graph.zeros(tensor.dtype(), &shape[..]))
            };
            let mut parts = Vec::new();
            let mut end = 0;
            while let Some((&place, &gradient)) = self.slices.range((axis, end, 0)..(axis + 1, 0, 0)).next() {
                let (_, start, len) = place;
                self.slices.remove(&place);
                parts.extend(zeros(start - end));
                parts.push(gradient);
                end = start + len;
            }
            parts.extend(zeros(size - end));
            self.add(Part::Whole(graph.concat(&parts, axis)));
        }
        Ok(self.whole.unwrap_or_else(|| tensor.zeros_like()))
    }
}
