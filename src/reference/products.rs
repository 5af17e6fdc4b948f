//! Matrix products and convolutions, term by term.

use super::{Argument, tabulate};
use crate::base::shape;
use crate::graph::{Conv, ConvPart, Epilogue, EpiloguePart, GELU_TANH, Node};

pub(super) fn matmul((left, a): Argument<'_>, (right, b): Argument<'_>) -> Vec<f64> {
    let rank = left.shape.len();
    let m = left.shape[rank - 2];
    let n = right.shape[rank - 1];
    let k = left.shape[rank - 1];
    let rows = shape::count(&left.shape[..rank - 1]);
    let b = b.iter().map(|value| value.float()).collect::<Vec<_>>();
    let rows = tabulate(if n == 0 { 0 } else { rows }, (rows * n).max(b.len()), |row| {
        let mut sums = vec![0.0; n];
        for j in 0..k {
            let factor = a[row * k + j].float();
            let terms = &b[(row / m * k + j) * n..];
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
        }
        sums
    });
    rows.concat()
}

pub(super) fn epilogue(op: &Epilogue, operands: &[Argument<'_>]) -> Vec<f64> {
    if op.part == EpiloguePart::RowSums {
        let (left, values) = operands[0];
        return values.chunks(left.shape[1]).map(|row| row.iter().map(|value| value.float()).sum()).collect();
    }
    let mut sums = matmul(operands[0], operands[1]);
    let [a, b] = GELU_TANH;
    for (_, terms) in &operands[2..] {
        sums.iter_mut().zip(terms.iter().cycle()).for_each(|(sum, term)| *sum += term.float());
    }
    if op.part == EpiloguePart::Gelu {
        sums.iter_mut().for_each(|x| *x /= 1.0 + (-a * (*x + b * x.powi(3))).exp());
    }
    sums
}

pub(super) fn conv(op: &Conv, node: &Node, operands: [Argument<'_>; 2]) -> Vec<f64> {
    let [(input, x), (weight, w), (output, y)] = op.part.arrange((node, &[][..]), operands);
    let sizes = |node: &Node| [0, 1, 2, 3].map(|axis| node.shape[axis]);
    let [batch, channels, height, width] = sizes(input);
    let [filters, depth, rows, columns] = sizes(weight);
    let [.., down, across] = sizes(output);
    let mut sums = vec![0.0; node.count()];
    let reached = |axis: usize, place: usize, tap: usize, size: usize| {
        (place * op.stride[axis] + tap * op.dilation[axis]).checked_sub(op.padding[axis]).filter(|&at| at < size)
    };
    for at_y in 0..batch * filters * down * across {
        let sample = at_y / (filters * down * across);
        let filter = at_y / (down * across) % filters;
        for tap in 0..depth * rows * columns {
            let channel = filter / (filters / op.groups) * depth + tap / (rows * columns);
            let row = reached(0, at_y / across % down, tap / columns % rows, height);
            let column = reached(1, at_y % across, tap % columns, width);
            let at_x =
                row.zip(column).map(|(row, column)| ((sample * channels + channel) * height + row) * width + column);
            // Padding is a zero, so an infinity beside it gives NaN.
            let at_w = filter * depth * rows * columns + tap;
            let padded = || at_x.map_or(0.0, |at| x[at].float());
            match op.part {
                ConvPart::Output => sums[at_y] += padded() * w[at_w].float(),
                ConvPart::Weight => sums[at_w] += padded() * y[at_y].float(),
                ConvPart::Input => at_x.into_iter().for_each(|at| sums[at] += w[at_w].float() * y[at_y].float()),
            }
        }
    }
    sums
}
