//! Matmuls and convolutions.

use super::InputUse::{Data, Weight};
use super::window::{AUTO_PAD, AxisWindows, align_to_axis};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{ConvOptions, Mistake, Recorded, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    op("MatMul", &[Weight, Weight], &[], |c| one(c.input(0)?.matmul(c.input(1)?))).product(),
    op("Gemm", &[Weight, Weight, Weight], &["alpha", "beta", "transA", "transB"], gemm).product(),
    op("Conv", &[Data, Weight, Weight], &["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"], conv)
        .product()
        .with_choices(AUTO_PAD),
];

fn gemm<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let operand = |index, name| Ok(if c.flag(name, false)? { c.input(index)?.t() } else { c.input(index)? });
    let matmul_result = operand(0, "transA")?.matmul(operand(1, "transB")?);
    let beta = c.float_or("beta", 1.0)?;
    let scaled = |x: Tensor<'g>, by: f64| match x.dtype() {
        _ if by == 1.0 => x,
        dtype if dtype.is_float() => x.cast(dtype.wide()) * by,
        _ => x.cast(DType::F64) * by,
    };
    let mut sum = scaled(matmul_result, c.float_or("alpha", 1.0)?);
    if let Some(bias) = c.optional_input_like(2, matmul_result)?.filter(|_| beta != 0.0) {
        sum += scaled(bias.cast(matmul_result.dtype()), beta).expand_to(&matmul_result.dims()?)?;
    }
    one(sum.cast(matmul_result.dtype()))
}

fn conv<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let weight = c.float_input(1)?;
    let groups = c.int("group")?.unwrap_or(1).max(0) as usize;
    let kernel: Vec<_> = weight.shape().into_iter().skip(2).map(|size| size as i64).collect();
    if c.ints("kernel_shape")?.is_some_and(|stated| *stated != kernel) {
        return Err(Mistake::shape("a weight that ends in the kernel_shape", &weight.dims()?));
    }
    let result = convolve(x, weight, &AxisWindows::of(c, &x.dims()?, &kernel)?, groups)?;
    one(match c.optional_input_like(2, x)? {
        Some(bias) => result + align_to_axis(bias.reshape_to(&[result.size(1)])?.cast(result.dtype()), result, 1),
        None => result,
    })
}

fn convolve<'g>(mut x: Tensor<'g>, weight: Tensor<'g>, axes: &[AxisWindows], groups: usize) -> Recorded<Tensor<'g>> {
    if let [first, rest @ ..] = axes
        && rest.len() >= 2
    {
        // Refrain convolves at most two axes, so the first is removed by im2col: its windows join the batch, and its
        // filter elements join the channels.
        let dims = x.dims()?;
        let filters = weight.dims()?;
        let unfolded = first.unfold(x, 2)?.transpose(1, 2);
        let planes =
            [&[dims[0].saturating_mul(first.count), dims[1].saturating_mul(first.kernel_size)], &dims[3..]].concat();
        let merged = weight.reshape_to(&[&[filters[0], filters[1] * filters[2]], &filters[3..]].concat())?;
        let result = convolve(unfolded.reshape_to(&planes)?, merged, rest, groups)?;
        return Ok(result.unflatten(0, (dims[0], first.count)).transpose(1, 2));
    }
    let per_axis = |setting: fn(&AxisWindows) -> i64| axes.iter().map(setting).collect::<Vec<_>>();
    let symmetric_padding = per_axis(|axis| axis.before.min(axis.after));
    for (index, axis) in axes.iter().enumerate() {
        x = x.pad(
            2 + index,
            (axis.before - symmetric_padding[index]) as usize,
            (axis.after - symmetric_padding[index]) as usize,
            0,
        );
    }
    ConvOptions::new(
        axes.len(),
        per_axis(|axis| axis.stride),
        symmetric_padding,
        per_axis(|axis| axis.dilation),
        groups,
    )
    .apply(x, weight)
}
