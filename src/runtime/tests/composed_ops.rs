//! The random graphs' ops for indexing, images and mathematics, which are composed from the closed set.

use super::generator::{GeneratedItem, GraphGenerator};
use crate::base::DType;
use crate::graph::{GridPadding, Interpolation, Reduction, Tensor};

/// Ops that multiply the size of a tensor take none larger than this.
const MAX_OPERAND: usize = 5000;

impl<'g> GraphGenerator<'g> {
    /// An op on `item`, if it has axes and is small. A graph in `f64` also gets inexact ones, and their gradients.
    pub fn composed(&mut self, item: GeneratedItem<'g>) -> Option<GeneratedItem<'g>> {
        if item.tensor.ndim() == 0 || !(1..=MAX_OPERAND).contains(&item.tensor.numel()) {
            return None;
        }
        let x = self.bounded(item);
        let axis = self.random.usize(..x.ndim());
        let kind = self.random.usize(..if self.float == DType::F64 { 6 } else { 2 });
        let tensor = match kind {
            0 if item.exact => self.indexing(x, axis),
            0 | 1 => self.rearrangement(x, axis),
            2 => self.image(x.reshape((1, 1, -1, x.size(-1)))),
            3 => self.function(x),
            4 => self.contraction(x, axis),
            _ => self.activation(x),
        };
        let exact = item.exact && kind < 2;
        if self.float == DType::F64 && tensor.dtype().is_float() && self.chance(3) {
            return Some(GeneratedItem { tensor: (tensor.sin().sum_all() + x.sum_all()).grad(x).tanh(), exact: false });
        }
        Some(GeneratedItem { tensor, exact })
    }

    fn rearrangement(&mut self, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
        let size = x.size(axis);
        let [before, after] = [(); 2].map(|()| self.random.usize(..size.min(4)));
        match self.random.usize(..9) {
            0 => x.roll(self.random.i64(-9..9), axis),
            1 => x.repeat(Vec::from_iter((0..x.ndim()).map(|each| 1 + usize::from(each == axis)))),
            2 => x.repeat_interleave(after + 1, axis),
            3 => x.unfold(axis, before + 1, after + 1),
            4 if axis > 0 => x.diagonal(self.random.i64(-2..3), axis, 0),
            5 => x.pad_reflect(axis, before, after),
            6 => x.pad_replicate(axis, before, after),
            7 => x.pad_circular(axis, before, after),
            _ => self
                .g
                .stack(&[x.flatten(0), -x.flatten(0), x.flatten(0), x.flatten(0)], 0)
                .unsqueeze(1)
                .pixel_shuffle(2),
        }
    }

    /// `x` is exact, and so is the result.
    fn indexing(&mut self, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
        let mut shape = x.shape();
        let size = shape[axis];
        shape[axis] = self.random.usize(1..12);
        let list = self.indices(&[shape[axis]], size);
        let mut column = vec![1; shape.len()];
        column[axis] = shape[axis];
        let indices = if self.chance(2) { self.indices(&shape, size) } else { list.reshape(column).expand(&shape) };
        let leaf = self.leaf(&shape);
        let values = self.bounded(leaf);
        let rows = self.indices(&[3], x.size(0));
        let volume = x.reshape((1, 1, x.size(0), -1, 1));
        match self.random.usize(..10) {
            0 => x.scatter(axis, indices, values),
            kind @ 1..=3 => {
                let by = [Reduction::Sum, Reduction::Max, Reduction::Min][kind - 1];
                x.scatter_reduce(axis, indices, values, by, self.random.bool())
            }
            4 => x.index_put(&[rows], x.index(&[-rows - 1]), self.random.bool()),
            5 => x.flatten(0).sort(0).0.searchsorted(values, self.random.bool()),
            6 => x.cummax(axis).0 - x.cummin(axis).1.cast(x.dtype()),
            7 => x.sign().cumprod(axis) + x.sign().prod_keepdim(axis),
            8 => volume.max_pool3d([2, 3, 1], 2, [1, 1, 0]).adaptive_max_pool2d([2, 1]),
            _ => volume.conv3d(values.flatten(0).select(0, 0).expand([2, 1, 3, 2, 1]), 1, [1, 1, 0], 1, 1),
        }
    }

    fn image(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let size = [(); 2].map(|()| self.random.usize(1..20));
        let mode = [Interpolation::Linear, Interpolation::Cubic][self.random.usize(..2)];
        let padding = [GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection][self.random.usize(..3)];
        let leaf = self.leaf(&[1, size[0], size[1], 2]);
        let grid = self.bounded(leaf);
        match self.random.usize(..4) {
            0 => x.interpolate(size, mode, self.random.bool()),
            1 => x.grid_sample(grid, mode, padding, self.random.bool()),
            2 => x.adaptive_avg_pool2d(size),
            _ => x.unsqueeze(-1).avg_pool3d([3, 2, 1], 2, [1, 1, 0]),
        }
    }

    fn function(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let ramp = self.g.linspace(x.dtype(), -1, 2, x.size(-1));
        match self.random.usize(..5) {
            0 => (x + 2.5).lgamma() + (x + 2.5).digamma(),
            1 => (x / 3).erfinv() + x.erfc(),
            2 => x.asinh() + (x + 3.5).acosh() + (x / 3).atanh(),
            3 => x.logaddexp(ramp),
            _ => x.lerp(ramp, 0.7) + x.xlogy(ramp + 2),
        }
    }

    fn contraction(&mut self, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
        let matrix = x.reshape((-1, x.size(-1)));
        let labels = self.indices(&[matrix.size(0)], matrix.size(1));
        match self.random.usize(..6) {
            0 => x.logcumsumexp(axis),
            1 => (x / x.size(axis) as f64).exp().cumprod(axis),
            2 => (x + 3).norm(self.random.f64() + 1.0, axis),
            3 => self.g.einsum("ij,kj,k->i", &[matrix, matrix, matrix.select(1, 0)]),
            4 => x.huber_loss(0.1, 0.6) + x.kl_div((x + 3) / 5) + matrix.nll_loss(labels),
            _ => matrix.scatter_reduce(1, labels.unsqueeze(1), matrix.cos(), Reduction::Mean, self.random.bool()),
        }
    }

    fn activation(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        // The offset keeps a multiple of a quarter off each kink.
        let x = 2.0 * x + 0.01;
        match self.random.usize(..5) {
            0 => x.selu() + x.celu(0.7) + x.prelu(0.3),
            1 => x.hardswish() + x.hardtanh(-1, 2) + x.relu6(),
            2 => x.softsign() + x.tanhshrink() + x.softshrink(0.5),
            3 => x.hardshrink(0.5) + x.threshold(1, -2),
            _ => self.g.cat(&[x, -x], -1).glu(-1),
        }
    }
}
