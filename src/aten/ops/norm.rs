//! Layer, group and batch norms. Each saves its mean and the inverse of its deviation, which its backward op reads.

use super::Lower::Many;
use super::OpTable;
use crate::aten::call::Call;
use crate::base::shape::count;
use crate::graph::{Moments, Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("native_layer_norm", Many(layer)),
    ("native_layer_norm_backward", Many(layer_backward)),
    ("_fused_rms_norm", Many(rms)),
    ("_fused_rms_norm_backward", Many(rms_backward)),
    ("native_group_norm", Many(group)),
    ("native_group_norm_backward", Many(group_backward)),
    ("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training", Many(batch)),
    ("native_batch_norm_backward", Many(batch_backward)),
    ("_weight_norm_interface", Many(weight)),
    ("_weight_norm_interface_backward", Many(weight_backward)),
];

/// An argument in the wide type of the input, and in this shape.
fn shaped<'g>(c: &Call<'g>, name: &str, shape: &[usize]) -> Recorded<Tensor<'g>> {
    c.tensor(name)?.cast(c.tensor("input")?.dtype().wide()).reshape_to(shape)
}

/// `x * weight`, if the op has a weight, which gets this shape.
fn weighted<'g>(c: &Call<'g>, x: Tensor<'g>, shape: &[usize]) -> Recorded<Tensor<'g>> {
    Ok(if c.has("weight") { x * shaped(c, "weight", shape)? } else { x })
}

fn affine<'g>(c: &Call<'g>, x: Tensor<'g>, shape: &[usize]) -> Recorded<Tensor<'g>> {
    let scaled = weighted(c, x, shape)?;
    Ok(if c.has("bias") { scaled + shaped(c, "bias", shape)? } else { scaled })
}

/// The gradient of `x`, given that of `normalised`, which is `x` standardised over `axes` by the factor `scale`.
fn standardised_backward<'g>(
    gradient: Tensor<'g>,
    normalised: Tensor<'g>,
    scale: Tensor<'g>,
    axes: &[usize],
) -> Tensor<'g> {
    scale * (gradient - gradient.mean_keepdim(axes) - normalised * (gradient * normalised).mean_keepdim(axes))
}

/// The input as rows, and the length of a row.
fn rows(c: &Call<'_>) -> Recorded<[usize; 2]> {
    let dims = c.tensor("input")?.dims()?;
    let (outer, inner) = dims.split_at(dims.len().saturating_sub(c.ints("normalized_shape")?.len()));
    Ok([count(outer), count(inner)])
}

fn layer<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let shape = rows(c)?;
    let x = shaped(c, "input", &shape)?;
    let moments = Moments::of(x, 1);
    let scale = moments.inverse_std(c.float("eps")?);
    Ok(vec![affine(c, (x - moments.mean()) * scale, &shape[1..])?, moments.mean(), scale])
}

fn layer_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let shape = rows(c)?;
    let scale = shaped(c, "rstd", &[shape[0], 1])?;
    let normalised = (shaped(c, "input", &shape)? - shaped(c, "mean", &[shape[0], 1])?) * scale;
    let gradient = shaped(c, "grad_out", &shape)?;
    let input = standardised_backward(weighted(c, gradient, &shape[1..])?, normalised, scale, &[1]);
    Ok(vec![input, (gradient * normalised).sum(0), gradient.sum(0)])
}

fn rms<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let shape = rows(c)?;
    let x = shaped(c, "input", &shape)?;
    let least = if x.dtype().size() == 8 { f64::EPSILON } else { f32::EPSILON.into() };
    let scale = (x.square().mean_keepdim(1) + c.literal("eps").unwrap_or(least)).rsqrt();
    Ok(vec![weighted(c, x * scale, &shape[1..])?, scale])
}

fn rms_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let shape = rows(c)?;
    let scale = shaped(c, "rstd", &[shape[0], 1])?;
    let normalised = shaped(c, "input", &shape)? * scale;
    let gradient = shaped(c, "grad_out", &shape)?;
    let inner = weighted(c, gradient, &shape[1..])?;
    Ok(vec![scale * (inner - normalised * (inner * normalised).mean_keepdim(1)), (gradient * normalised).sum(0)])
}

/// The input as `[batch, groups, elements of a group]`, and as `[batch, channels, elements]`.
fn groups(c: &Call<'_>) -> Recorded<[[usize; 3]; 2]> {
    let by_channel @ [batch, channels, elements] = [c.size("N")?, c.size("C")?, c.size("HxW")?];
    Ok([[batch, c.size("group")?, channels / c.size("group")? * elements], by_channel])
}

fn group<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let [by_group, by_channel] = groups(c)?;
    let x = shaped(c, "input", &by_group)?;
    let moments = Moments::of(x, 2);
    let scale = moments.inverse_std(c.float("eps")?);
    let normalised = ((x - moments.mean()) * scale).reshape_to(&by_channel)?;
    Ok(vec![affine(c, normalised, &[by_channel[1], 1])?, moments.mean(), scale])
}

fn group_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let [by_group, by_channel] = groups(c)?;
    let each = [by_group[0], by_group[1], 1];
    let scale = shaped(c, "rstd", &each)?;
    let normalised = (shaped(c, "input", &by_group)? - shaped(c, "mean", &each)?) * scale;
    let gradient = shaped(c, "grad_out", &by_channel)?;
    let inner = weighted(c, gradient, &[by_channel[1], 1])?.reshape_to(&by_group)?;
    let weight = (gradient * normalised.reshape_to(&by_channel)?).sum([0, 2]);
    Ok(vec![standardised_backward(inner, normalised, scale, &[2]), weight, gradient.sum([0, 2])])
}

/// The input as `[batch, channels, elements]`, and the shape of a value for each channel.
fn channels(c: &Call<'_>) -> Recorded<([usize; 3], [usize; 2])> {
    let dims = c.tensor("input")?.dims()?;
    Ok(([dims[0], dims[1], count(&dims[2..])], [dims[1], 1]))
}

fn running_statistics<'g>(c: &Call<'g>, each: &[usize]) -> Recorded<[Tensor<'g>; 2]> {
    Ok([shaped(c, "running_mean", each)?, (shaped(c, "running_var", each)? + c.float("eps")?).rsqrt()])
}

/// In training, the new running mean and variance follow the op's three results.
fn batch<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let (shape, each) = channels(c)?;
    let x = shaped(c, "input", &shape)?;
    if !c.flag("training")? {
        let [mean, scale] = running_statistics(c, &each)?;
        return Ok(vec![affine(c, (x - mean) * scale, &each)?, mean, scale]);
    }
    let moments = Moments::of(x, 2).pooled(0);
    let scale = moments.inverse_std(c.float("eps")?);
    let mut results = vec![affine(c, (x - moments.mean()) * scale, &each)?, moments.mean(), scale];
    let momentum = c.float("momentum")?;
    let samples = (shape[0] * shape[2]) as f64;
    for (name, new) in
        [("running_mean", moments.mean()), ("running_var", moments.variance * (samples / (samples - 1.0)))]
    {
        if c.has(name) {
            results.push((1.0 - momentum) * shaped(c, name, &each)? + momentum * new);
        }
    }
    Ok(results)
}

fn batch_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let (shape, each) = channels(c)?;
    let trains = c.flag("train")?;
    let saved = |name| shaped(c, name, &[1, each[0], 1]);
    let [mean, scale] =
        if trains { [saved("save_mean")?, saved("save_invstd")?] } else { running_statistics(c, &each)? };
    let normalised = (shaped(c, "input", &shape)? - mean) * scale;
    let gradient = shaped(c, "grad_out", &shape)?;
    let [weight, bias] = [gradient * normalised, gradient].map(|terms| terms.sum_keepdim([0, 2]));
    let samples = (shape[0] * shape[2]) as f64;
    let centred = if trains { gradient - bias / samples - normalised * (weight / samples) } else { gradient };
    Ok(vec![centred * weighted(c, scale, &each)?, weight, bias])
}

/// The axes that a weight norm sums over.
fn all_but_dim(c: &Call<'_>, direction: Tensor<'_>) -> Recorded<Vec<usize>> {
    let kept = direction.axis(c.int("dim")?)?;
    Ok((0..direction.ndim()).filter(|&axis| axis != kept).collect())
}

fn weight<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let direction = c.wide("v")?;
    let norms = direction.square().sum_keepdim(all_but_dim(c, direction)?).sqrt();
    Ok(vec![direction * (c.wide("g")?.reshape_to(&norms.dims()?)? / norms), norms])
}

fn weight_backward<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let direction = c.wide("saved_v")?;
    let gradient = c.wide("grad_w")?;
    let along = (gradient * direction).sum_keepdim(all_but_dim(c, direction)?);
    let norms = c.wide("saved_norms")?.reshape_to(&along.dims()?)?;
    let scale = c.wide("saved_g")?.reshape_to(&along.dims()?)? / norms;
    Ok(vec![scale * (gradient - direction * (along / norms.square())), along / norms])
}
