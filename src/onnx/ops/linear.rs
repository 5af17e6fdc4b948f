//! Matrix products and convolutions.

use super::Slot::Data;
use super::window::{Windows, aligned};
use super::{Call, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{Convolving, Mistake, Recorded, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    op("MatMul", &[Data, Data], &[], |c| one(c.input(0)?.matmul(c.input(1)?))),
    op("Gemm", &[Data, Data, Data], &["alpha", "beta", "transA", "transB"], gemm),
    op("Conv", &[Data, Data, Data], &["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"], conv),
];

fn gemm<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let factor = |place, name| Ok(if c.flag(name, false)? { c.input(place)?.t() } else { c.input(place)? });
    let product = factor(0, "transA")?.matmul(factor(1, "transB")?);
    let beta = c.number("beta", 1.0)?;
    let scaled = |x: Tensor<'g>, by: f64| match x.dtype() {
        _ if by == 1.0 => x,
        dtype if dtype.is_float() => x * by,
        _ => x.cast(DType::F64) * by,
    };
    let mut sum = scaled(product, c.number("alpha", 1.0)?);
    if let Some(bias) = c.optional_like(2, product)?.filter(|_| beta != 0.0) {
        sum += scaled(bias.cast(product.dtype()), beta).expand_to(&product.dims()?)?;
    }
    one(sum.cast(product.dtype()))
}

fn conv<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.floats(0)?;
    let weight = c.floats(1)?;
    let groups = c.int("group")?.unwrap_or(1).max(0) as usize;
    let kernel: Vec<_> = weight.shape().into_iter().skip(2).map(|size| size as i64).collect();
    if c.ints("kernel_shape")?.is_some_and(|stated| *stated != kernel) {
        return Err(Mistake::shape("a weight that ends in the kernel_shape", &weight.dims()?));
    }
    let result = convolve(x, weight, &Windows::of(c, &x.dims()?, &kernel)?, groups)?;
    one(match c.optional_like(2, x)? {
        Some(bias) => result + aligned(bias.reshape_to(&[result.size(1)])?.cast(result.dtype()), result, 1),
        None => result,
    })
}

fn convolve<'g>(mut x: Tensor<'g>, weight: Tensor<'g>, axes: &[Windows], groups: usize) -> Recorded<Tensor<'g>> {
    if let [first, rest @ ..] = axes
        && rest.len() >= 2
    {
        // The first axis goes: its windows join the batch, and its taps the channels.
        let dims = x.dims()?;
        let filters = weight.dims()?;
        let taps = first.unfold(x, 2)?.transpose(1, 2);
        let planes = [&[dims[0].saturating_mul(first.count), dims[1].saturating_mul(first.taps)], &dims[3..]].concat();
        let merged = weight.reshape_to(&[&[filters[0], filters[1] * filters[2]], &filters[3..]].concat())?;
        let result = convolve(taps.reshape_to(&planes)?, merged, rest, groups)?;
        return Ok(result.unflatten(0, (dims[0], first.count)).transpose(1, 2));
    }
    let each = |setting: fn(&Windows) -> i64| axes.iter().map(setting).collect::<Vec<_>>();
    let shared = each(|axis| axis.before.min(axis.after));
    for (place, axis) in axes.iter().enumerate() {
        x = x.pad(2 + place, (axis.before - shared[place]) as usize, (axis.after - shared[place]) as usize, 0);
    }
    Convolving::new(axes.len(), each(|axis| axis.stride), shared, each(|axis| axis.dilation), groups).apply(x, weight)
}
