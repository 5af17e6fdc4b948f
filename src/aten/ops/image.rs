//! Convolutions, pools, resizing and sampling. Each backward op is Refrain's own gradient of the forward one.

use super::Lower::{Many, One};
use super::{OpTable, along_axis};
use crate::aten::call::Call;
use crate::base::DType;
use crate::graph::{ConvOptions, GridPadding, Interpolation, Pooling, Recorded, Resizing, Tensor};

pub(super) const OPS: OpTable = &[
    ("convolution _convolution", One(convolution)),
    ("convolution_backward", Many(convolution_backward)),
    ("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d", Many(max_pool)),
    ("max_pool2d_with_indices_backward max_pool3d_with_indices_backward", One(|c| pool_backward(c, Pooling::max))),
    ("adaptive_max_pool2d_backward adaptive_max_pool3d_backward", One(|c| pool_backward(c, Pooling::max))),
    ("avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d", One(mean_pool)),
    ("avg_pool2d_backward avg_pool3d_backward", One(|c| pool_backward(c, Pooling::mean))),
    ("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward", One(|c| pool_backward(c, Pooling::mean))),
    (
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        One(|c| resize(c, c.x()?)),
    ),
    (
        "upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
        _upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward
        upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward
        _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward",
        One(|c| c.gradient(c.graph.zeros(c.dtype(), c.shape()), c.tensor("grad_output")?, &|x| resize(c, x))),
    ),
    ("grid_sampler_2d grid_sampler_3d", One(sample)),
    ("grid_sampler_2d_backward grid_sampler_3d_backward", Many(|c| gradients(c, ["input", "grid"], sample))),
];

/// On the CPU, PyTorch takes images of integers too. The results are exact up to 2^48.
fn as_float(x: Tensor<'_>) -> Tensor<'_> {
    if x.dtype().is_float() { x } else { x.cast(DType::F64) }
}

/// The gradients of `forward` for two of its arguments.
fn gradients<'g>(
    c: &Call<'g>,
    names: [&'g str; 2],
    forward: fn(&Call<'g>) -> Recorded<Tensor<'g>>,
) -> Recorded<Vec<Tensor<'g>>> {
    let gradient = |name| c.gradient(c.tensor(name)?, c.tensor("grad_output")?, &|x| forward(&c.with(name, x)));
    names.into_iter().map(gradient).collect()
}

fn correlation<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let weight = c.tensor("weight")?;
    let options = ConvOptions::new(
        weight.ndim() - 2,
        c.ints("stride")?,
        c.ints("padding")?,
        c.ints("dilation")?,
        c.size("groups")?,
    );
    let options = if c.flag("transposed")? { options.transposed(c.ints("output_padding")?) } else { options };
    options.apply(as_float(c.tensor("input")?), as_float(weight))
}

fn convolution<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let result = correlation(c)?;
    Ok(c.optional("bias").map_or(result, |bias| result + along_axis(bias, 1, result.ndim())))
}

fn convolution_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let gradient = c.tensor("grad_output")?;
    let bias = gradient.sum(Vec::from_iter((0..gradient.ndim()).filter(|&axis| axis != 1)));
    Ok([gradients(c, ["input", "weight"], correlation)?, vec![bias]].concat())
}

/// The settings of a pool whose result has this shape.
fn pooling(c: &Call<'_>, pooled: &[usize]) -> Recorded<Pooling> {
    let rank = if c.op.contains("2d") { 2 } else { 3 };
    if c.op.contains("adaptive") {
        return Ok(Pooling::adaptive(rank, pooled[pooled.len() - rank..].iter().map(|&size| size as i64).collect()));
    }
    let kernel = c.ints("kernel_size")?;
    let or = |name, default: &[i64]| c.ints(name).map(|given| if given.is_empty() { default.to_vec() } else { given });
    Ok(Pooling {
        dilation: or("dilation", &[1])?,
        ceil_mode: c.flag("ceil_mode")?,
        counts_padding: c.flag("count_include_pad")?,
        divisor: c.int("divisor_override").ok(),
        ..Pooling::new(rank, kernel.clone(), or("stride", &kernel)?, or("padding", &[0])?)
    })
}

fn max_pool<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let pooling = pooling(c, c.shape())?;
    Ok(vec![pooling.max(as_float(c.x()?))?, pooling.argmax(as_float(c.x()?))?])
}

fn mean_pool<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let means = pooling(c, c.shape())?.mean(as_float(c.x()?))?;
    // A mean of integers is truncated, so a whole one must not lie a rounding below its value.
    Ok(if c.dtype().is_float() { means } else { means * (1.0 + 4.0 * f64::EPSILON) })
}

fn pool_backward<'g>(c: &Call<'g>, pool: fn(&Pooling, Tensor<'g>) -> Recorded<Tensor<'g>>) -> Recorded<Tensor<'g>> {
    let gradient = c.tensor("grad_output")?;
    let pooling = pooling(c, &gradient.dims()?)?;
    c.gradient(c.x()?, gradient, &|x| pool(&pooling, x))
}

fn resize<'g>(c: &Call<'g>, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let modes =
        [("exact", Interpolation::NearestExact), ("nearest", Interpolation::Nearest), ("cubic", Interpolation::Cubic)];
    let mode = modes.into_iter().find(|(word, _)| c.op.contains(word)).map_or(Interpolation::Linear, |(_, mode)| mode);
    let factors = ["scales", "scales_d", "scales_h", "scales_w"].into_iter().filter_map(|name| c.literal(name));
    let factors = Some(Vec::from_iter(factors)).filter(|factors| factors.len() + 2 == x.ndim());
    let sizes = Some(c.ints("output_size")?);
    Resizing { sizes, factors, mode, align_corners: c.flag("align_corners")?, antialias: c.op.contains("_aa") }.apply(x)
}

fn sample<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let mode = [Interpolation::Linear, Interpolation::Nearest, Interpolation::Cubic][c.size("interpolation_mode")? % 3];
    let padding = [GridPadding::Zeros, GridPadding::Border, GridPadding::Reflection][c.size("padding_mode")? % 3];
    Ok(c.tensor("input")?.grid_sample(c.tensor("grid")?, mode, padding, c.flag("align_corners")?))
}
