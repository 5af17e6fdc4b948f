//! Fourier transforms and their windows. A last axis of size 2 holds the parts of a complex number.
//!
//! A transform is one matmul in `f64`, which has the accuracy of an FFT, and a cost that grows with the square of its length.

use std::f64::consts::TAU;

use super::InputUse::{Coefficient, Data, DecidesShape};
use super::elementwise::dtype_attribute;
use super::shape::sizes;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{Mistake, Recorded, Tensor};

const MAX_LENGTH: i64 = 1 << 12;
const WINDOW_ATTRIBUTES: &[&str] = &["output_datatype", "periodic"];

pub(super) const OPERATORS: &[Operator] = &[
    op("DFT", &[Data, DecidesShape, DecidesShape], &["axis", "inverse", "onesided"], dft),
    op("STFT", &[Data, DecidesShape, Coefficient, DecidesShape], &["onesided"], stft),
    op("HannWindow", &[DecidesShape], WINDOW_ATTRIBUTES, |c| window(c, [0.5, 0.5, 0.0])),
    op("HammingWindow", &[DecidesShape], WINDOW_ATTRIBUTES, |c| window(c, [25.0 / 46.0, 21.0 / 46.0, 0.0])),
    op("BlackmanWindow", &[DecidesShape], WINDOW_ATTRIBUTES, |c| window(c, [0.42, 0.5, 0.08])),
];

fn window<'g>(c: &NodeContext<'_, 'g>, [constant, first, second]: [f64; 3]) -> Outputs<'g> {
    let size = sizes(&[c.known_scalar(0)?.int()])?[0];
    let period = size as f64 - if c.flag("periodic", true)? { 0.0 } else { 1.0 };
    let angles = c.graph.arange(size).cast(DType::F64) * (TAU / period);
    let values = constant - first * angles.cos() + second * (2.0 * angles).cos();
    one(values.cast(dtype_attribute(c, "output_datatype")?.unwrap_or(DType::F32)))
}

fn optional_int(c: &NodeContext<'_, '_>, index: usize) -> Recorded<Option<i64>> {
    c.value(index).map(|_| Ok(c.known_scalar(index)?.int())).transpose()
}

fn dft<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let axis = x.axis(optional_int(c, 2)?.or(c.int("axis")?).unwrap_or(if c.opset < 20 { 1 } else { -2 }))?;
    if axis + 1 == x.ndim() {
        return Err(Mistake::argument("the last axis holds real and imaginary parts, so it cannot be transformed"));
    }
    let is_inverse = c.flag("inverse", false)?;
    let is_onesided = c.flag("onesided", false)?;
    let size = x.size(axis) as i64;
    let length = optional_int(c, 1)?.unwrap_or(if is_inverse && is_onesided { 2 * (size - 1) } else { size });
    one(transform(x.transpose(axis, -2), length, is_inverse, is_onesided)?.transpose(axis, -2).cast(x.dtype()))
}

fn stft<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    // PyTorch leaves out the last axis of a real signal.
    let signal = if x.ndim() == 2 { x.unsqueeze(2) } else { x }.cast(DType::F64);
    let window = c.optional_input(2)?;
    let step = sizes(&[c.known_scalar(1)?.int()])?[0];
    let length = optional_int(c, 3)?.unwrap_or_else(|| window.map_or(x.size(1), Tensor::numel) as i64);
    let mut frames = signal.unfold(1, sizes(&[length])?[0], step);
    if window.is_some() {
        frames *= c.shaped_input(2, &[length as usize])?.cast(DType::F64);
    }
    one(transform(frames.transpose(-1, -2), length, false, c.flag("onesided", true)?)?.cast(x.dtype()))
}

/// Transforms the last axis but one, cropped or padded to `length`. A one-sided spectrum has only the frequencies up to
/// half of that, and its signal is real.
fn transform(x: Tensor<'_>, length: i64, is_inverse: bool, is_onesided: bool) -> Recorded<Tensor<'_>> {
    let graph = x.graph();
    let parts = x.dims()?[x.axis(-1)?];
    if !(1..=2).contains(&parts) {
        return Err(Mistake::shape("a last axis of size 1 for real numbers, or 2 for complex ones", &x.dims()?));
    }
    if !(1..=MAX_LENGTH).contains(&length) {
        return Err(Mistake::argument(format!("a transform of length {length} is outside 1..={MAX_LENGTH}")));
    }
    let whole = length as usize;
    let (inputs, outputs, output_parts) = match (is_onesided, is_inverse) {
        (false, _) => (whole, whole, 2),
        (true, false) => (whole, whole / 2 + 1, 2),
        (true, true) => (whole / 2 + 1, whole, 1),
    };
    let inputs = inputs.min(x.size(-2));
    let grid = graph.zeros(DType::I64, [inputs, parts, outputs, output_parts]);
    let from = grid.positions(0)?;
    let turns = (from * grid.positions(2)? % length).cast(DType::F64) / length as f64;
    let angles = turns * if is_inverse { -TAU } else { TAU };
    let crossing = grid.positions(1)? - grid.positions(3)?;
    let mut matrix = crossing.eq(0).if_else(angles.cos(), angles.sin() * crossing);
    if is_inverse {
        // In a one-sided spectrum, each frequency but the lowest and the highest stands for its mirror image too.
        matrix =
            if is_onesided { (from * 2 % length).eq(0).if_else(matrix, 2.0 * matrix) } else { matrix } / length as f64;
    }
    let rows = x.narrow(-2, 0, inputs).cast(DType::F64).flatten(-2);
    Ok(rows
        .matmul(matrix.reshape_to(&[inputs * parts, outputs * output_parts])?)
        .unflatten(-1, [outputs, output_parts]))
}
