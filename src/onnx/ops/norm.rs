//! Normalisations. Each computes in at least `f32`.

use super::Slot::{Data, Statistic};
use super::elementwise::named_type;
use super::{Call, Operator, Outputs, one, op};
use crate::base::{DType, shape};
use crate::graph::{Mistake, Mode, Recorded, Tensor};
use crate::nn::{moments, standardised};
use crate::onnx::call::absent;

const OVER_LAST_AXES: &[&str] = &["axis", "epsilon", "stash_type"];

pub(super) const OPERATORS: &[Operator] = &[
    op(
        "BatchNormalization",
        &[Data, Data, Data, Statistic, Statistic],
        &["epsilon", "momentum", "spatial", "training_mode"],
        batch,
    ),
    op("InstanceNormalization", &[Data, Data, Data], &["epsilon"], |c| grouped(c, c.input(0)?.size(1) as i64)),
    op("GroupNormalization", &[Data, Data, Data], &["epsilon", "num_groups", "stash_type"], |c| {
        grouped(c, c.int("num_groups")?.ok_or_else(|| absent("num_groups"))?)
    }),
    op("LayerNormalization", &[Data, Data, Data], OVER_LAST_AXES, layer),
    op("RMSNormalization", &[Data, Data], OVER_LAST_AXES, |c| {
        let x = c.floats(0)?;
        let scale = c.floats(1)?;
        let normal = wide(c, x)?.flatten(c.axis(x, -1)?).rms_norm(epsilon(c)?).reshape_to(&x.dims()?)?;
        one((normal * scale.expand_to(&x.dims()?)?).cast(scale.dtype()))
    }),
];

fn epsilon(c: &Call<'_, '_>) -> Recorded<f64> {
    c.number("epsilon", 1e-5)
}

fn wide<'g>(c: &Call<'_, 'g>, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    Ok(x.cast(named_type(c, "stash_type")?.filter(|&dtype| dtype == DType::F64).unwrap_or(x.dtype().wide())))
}

/// The first input as a wide `[batch, channels, elements]`.
fn by_channel<'g>(c: &Call<'_, 'g>) -> Recorded<Tensor<'g>> {
    let x = wide(c, c.floats(0)?)?;
    match x.dims()?[..] {
        [] => Err(Mistake::shape("a batch", &[])),
        [batch] => x.reshape_to(&[batch, 1, 1]),
        [batch, channels, ref rest @ ..] => x.reshape_to(&[batch, channels, shape::count(rest)]),
    }
}

/// An input with one number for each position of axis 1 of `x`, in its type.
fn along<'g>(c: &Call<'_, 'g>, place: usize, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    match c.floats(place)? {
        own if *own.dims()? == [x.size(1)] => Ok(own.cast(x.dtype()).unsqueeze(1)),
        own => Err(Mistake::shape(format!("{} numbers for input {}", x.size(1), place + 1), &own.dims()?)),
    }
}

/// Applies the scale and the bias, and goes back to the first input's type and shape.
fn affine<'g>(c: &Call<'_, 'g>, normal: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let (dtype, dims) = c.kind(0)?;
    (normal * along(c, 1, normal)? + along(c, 2, normal)?).cast(dtype).reshape_to(&dims)
}

fn batch<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = by_channel(c)?;
    let kept = c.number("momentum", 0.9)?;
    let is_training = c.flag("training_mode", false)?;
    let running = [along(c, 3, x)?, along(c, 4, x)?];
    let variables = [3, 4].map(|place| c.held(place)?.statistic);
    let updated = variables[0].zip(variables[1]).filter(|_| c.mode == Some(Mode::Train));
    if updated.is_none() && !(is_training && c.mode.is_none()) {
        // A norm that keeps no statistics is exported with nodes that take those of the batch.
        let is_of_batch = |place: usize| c.held(3 + place).is_some_and(|held| held.follows_inputs);
        let [mean, variance] =
            [0, 1].map(|place| if is_of_batch(place) { running[place] } else { running[place].detach() });
        let normal = (x - mean) * (variance + epsilon(c)?).rsqrt();
        return Ok(vec![affine(c, normal)?, c.input(3)?, c.input(4)?]);
    }
    let [mean, variance] = moments(x).map(|moment| moment.flatten(0));
    let blend = |old: Tensor<'g>, new: Tensor<'g>| (old.cast(x.dtype()) * kept + new * (1.0 - kept)).cast(old.dtype());
    if let Some((running_mean, running_variance)) = updated {
        // As in PyTorch, which the weights may go back to, the running variance is the unbiased one.
        let count = (x.size(0) * x.size(2)) as f64;
        if count < 2.0 {
            return Err(Mistake::shape("more than one value for each channel to train on", &c.kind(0)?.1));
        }
        running_mean.set(blend(running_mean.get(), mean));
        running_variance.set(blend(running_variance.get(), variance * (count / (count - 1.0))));
    }
    let result = affine(c, standardised(x, epsilon(c)?))?;
    if c.node.outputs.len() == 1 {
        one(result)
    } else {
        Ok(vec![result, blend(c.input(3)?, mean), blend(c.input(4)?, variance)])
    }
}

fn grouped<'g>(c: &Call<'_, 'g>, groups: i64) -> Outputs<'g> {
    let x = by_channel(c)?;
    let groups = groups.max(0) as usize;
    let batch = x.size(0);
    let channels = x.size(1);
    if groups == 0 || !channels.is_multiple_of(groups) {
        return Err(Mistake::argument(format!("{groups} groups do not divide {channels} channels")));
    }
    let normal = x.reshape_to(&[batch, groups, channels / groups * x.size(2)])?.layer_norm(epsilon(c)?);
    // Before opset 21 the scale and the bias are for each group.
    let is_by_group = c.opset < 21 && c.kind(1)?.1 == [groups];
    one(affine(c, if is_by_group { normal } else { normal.reshape_to(&x.dims()?)? })?)
}

fn layer<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.floats(0)?;
    let eps = epsilon(c)?;
    let dims = x.dims()?;
    let axis = c.axis(x, -1)?;
    let lanes = wide(c, x)?.flatten(axis);
    let mut result = lanes.layer_norm(eps).reshape_to(&dims)? * c.like(1, x)?.expand_to(&dims)?;
    if let Some(bias) = c.optional_like(2, x)? {
        result += bias.expand_to(&dims)?;
    }
    let mut results = vec![result.cast(x.dtype())];
    if c.node.gives(1) || c.node.gives(2) {
        let mean = lanes.mean_keepdim(-1);
        let stashed = named_type(c, "stash_type")?.unwrap_or(DType::F32);
        for statistic in [mean, ((lanes - mean).square().mean_keepdim(-1) + eps).rsqrt()] {
            results.push(statistic.cast(stashed).reshape_to(&[&dims[..axis], &vec![1; dims.len() - axis]].concat())?);
        }
    }
    Ok(results)
}
