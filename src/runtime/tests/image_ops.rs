//! The generator's convolutions that put a GPU's plan into NHWC, and the ops that then follow them in that layout.

use super::generator::{GeneratedItem, GraphGenerator};
use crate::graph::Tensor;

impl<'g> GraphGenerator<'g> {
    fn bounded_leaf(&mut self, shape: &[usize]) -> Tensor<'g> {
        let leaf = self.leaf(shape);
        self.bounded(leaf)
    }

    /// A depthwise convolution, then a few more layers, or one of the gradients of the last.
    pub fn image_net(&mut self) -> GeneratedItem<'g> {
        let shape = [1..4, 2..20, 5..12, 5..12].map(|range| self.random.usize(range));
        let x = self.bounded_leaf(&shape);
        let w = self.bounded_leaf(&[shape[1], 1, 7, 5]);
        let stride = [1..3, 1..4].map(|range| self.random.usize(range));
        let mut layer = (x, w, x.conv2d(w, stride, (3, 2), 1, shape[1]));
        for _ in 0..self.random.usize(..3) {
            let x = self.bounded(GeneratedItem { tensor: layer.2 / 4, exact: true });
            let x = self.between_convolutions(x);
            let x = self.bounded(GeneratedItem { tensor: x, exact: true });
            let [filters, side, stride] = [2..30, 1..4, 1..3].map(|range| self.random.usize(range));
            let w = self.bounded_leaf(&[filters, x.size(1), side, side]);
            let padding = if x.size(2).min(x.size(3)) < side { side } else { self.random.usize(..2) };
            layer = (x, w, x.conv2d(w, stride, padding, 1, 1));
        }
        let (x, w, y) = layer;
        let loss = (y * self.bounded_leaf(&y.shape())).sum_all();
        let part = self.random.usize(..3);
        GeneratedItem { tensor: if part == 0 { y } else { loss.grad([x, w][part - 1]) }, exact: true }
    }

    fn between_convolutions(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let shape = x.shape();
        let axis = self.random.usize(..4);
        match self.random.usize(..8) {
            0 => x.max_pool2d(3, 2, 1),
            1 => x - x.amax_keepdim([0, 2, 3]),
            2 => {
                let groups = x.reshape((shape[0], if shape[1].is_multiple_of(2) { 2 } else { 1 }, -1));
                (groups - groups.amin_keepdim(2)).reshape(shape)
            }
            3 => x.graph().cat(&[x, self.bounded_leaf(&shape)], axis),
            4 => x.flip(axis).narrow(axis, 0, shape[axis].div_ceil(2)),
            5 => (x.permute((0, 2, 3, 1)) * self.bounded_leaf(&[shape[1]])).permute((0, 3, 1, 2)),
            6 => x.index_select(axis, self.indices(&[3], shape[axis])),
            _ => x.transpose(2, 3).relu(),
        }
    }
}
