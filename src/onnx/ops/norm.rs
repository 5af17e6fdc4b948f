//! Normalisations. Each computes in at least `f32`.

use super::InputUse::{Data, RunningStat, Weight};
use super::elementwise::dtype_attribute;
use super::{NodeContext, Operator, Outputs, TrainingSwitch, before_opset, one, op};
use crate::base::{DType, shape};
use crate::graph::{Mistake, Mode, Moments, Recorded, Tensor};
use crate::nn::{moments, standardised};
use crate::onnx::call::missing_attribute;

const LAYER_NORM_ATTRIBUTES: &[&str] = &["axis", "epsilon", "stash_type"];

pub(super) const OPERATORS: &[Operator] = &[
    op(
        "BatchNormalization",
        &[Data, Weight, Weight, RunningStat, RunningStat],
        &["epsilon", "momentum", "spatial", "training_mode"],
        batch_norm,
    )
    .with_training_switch(TrainingSwitch::Attribute("training_mode"))
    .with_unsupported_form(|node, opset| match (1..node.outputs.len()).any(|index| node.has_output(index)) {
        true => before_opset("BatchNormalization with several outputs", 14, opset),
        false => before_opset("BatchNormalization", 7, opset),
    }),
    op("InstanceNormalization", &[Data, Weight, Weight], &["epsilon"], |c| group_norm(c, c.input(0)?.size(1) as i64)),
    op("GroupNormalization", &[Data, Weight, Weight], &["epsilon", "num_groups", "stash_type"], |c| {
        group_norm(c, c.int("num_groups")?.ok_or_else(|| missing_attribute("num_groups"))?)
    }),
    op("LayerNormalization", &[Data, Weight, Weight], LAYER_NORM_ATTRIBUTES, layer_norm),
    op("RMSNormalization", &[Data, Weight], LAYER_NORM_ATTRIBUTES, |c| {
        let x = c.float_input(0)?;
        let scale = c.float_input(1)?;
        let normalised =
            to_compute_dtype(c, x)?.flatten(c.axis(x, -1)?).rms_norm(epsilon(c)?).reshape_to(&x.dims()?)?;
        one((normalised * scale.expand_to(&x.dims()?)?).cast(scale.dtype()))
    }),
    op("LpNormalization", &[Data], &["axis", "p"], |c| one(c.input(0)?.widened(|x| lp_normalise(c, x))?)),
    op("MeanVarianceNormalization", &[Data], &["axes"], |c| {
        one(c.input(0)?.widened(|x| {
            let axes = c.ints("axes")?.unwrap_or(&[0, 2, 3]);
            let centred = x - x.mean_keepdim(axes);
            Ok(centred / (centred.square().mean_keepdim(axes).sqrt() + 1e-9))
        })?)
    }),
    op("LRN", &[Data], &["alpha", "beta", "bias", "size"], local_response_norm),
];

/// A lane of zeros gives NaN, as in ONNX 1.19.
fn lp_normalise<'g>(c: &NodeContext<'_, 'g>, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    match c.int("p")?.unwrap_or(2) {
        p @ (1 | 2) => Ok(x / x.norm_keepdim(p as f64, c.axis(x, -1)?)),
        p => Err(Mistake::argument(format!("p is {p}, and not 1 or 2"))),
    }
}

fn local_response_norm<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = by_channel(c)?;
    let size = c.int("size")?.ok_or_else(|| missing_attribute("size"))?;
    if size < 1 {
        return Err(Mistake::argument(format!("a window of {size} channels is empty")));
    }
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| x.size(1).min(reach as usize));
    let sums = x.square().pad(1, before, after, 0).unfold(1, before + 1 + after, 1).sum(-1);
    let base = sums * (c.float_or("alpha", 1e-4)? / size as f64) + c.float_or("bias", 1.0)?;
    let (dtype, dims) = c.dtype_and_shape(0)?;
    one((x * base.pow(-c.float_or("beta", 0.75)?)).cast(dtype).reshape_to(&dims)?)
}

fn epsilon(c: &NodeContext<'_, '_>) -> Recorded<f64> {
    c.float_or("epsilon", 1e-5)
}

/// Casts `x` to its wide type, or to `f64` if `stash_type` asks for that.
fn to_compute_dtype<'g>(c: &NodeContext<'_, 'g>, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    Ok(x.cast(dtype_attribute(c, "stash_type")?.filter(|&dtype| dtype == DType::F64).unwrap_or(x.dtype().wide())))
}

/// The first input as `[batch, channels, elements]`, in the type that the norm computes in.
fn by_channel<'g>(c: &NodeContext<'_, 'g>) -> Recorded<Tensor<'g>> {
    let x = to_compute_dtype(c, c.float_input(0)?)?;
    match x.dims()?[..] {
        [] => Err(Mistake::shape("a batch", &[])),
        [batch] => x.reshape_to(&[batch, 1, 1]),
        [batch, channels, ref rest @ ..] => x.reshape_to(&[batch, channels, shape::count(rest)]),
    }
}

/// An input with one number for each position of axis 1 of `x`, cast to the type of `x` and shaped to broadcast with
/// it.
fn per_channel_input<'g>(c: &NodeContext<'_, 'g>, index: usize, x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    match c.float_input(index)? {
        input if *input.dims()? == [x.size(1)] => Ok(input.cast(x.dtype()).unsqueeze(1)),
        input => Err(Mistake::shape(format!("{} numbers for input {}", x.size(1), index + 1), &input.dims()?)),
    }
}

/// Applies the scale and the bias, and goes back to the first input's type and shape.
fn affine<'g>(c: &NodeContext<'_, 'g>, normalised: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let (dtype, dims) = c.dtype_and_shape(0)?;
    (normalised * per_channel_input(c, 1, normalised)? + per_channel_input(c, 2, normalised)?)
        .cast(dtype)
        .reshape_to(&dims)
}

fn batch_norm<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = by_channel(c)?;
    let momentum = c.float_or("momentum", 0.9)?;
    let is_training = c.flag("training_mode", false)?;
    let running = [per_channel_input(c, 3, x)?, per_channel_input(c, 4, x)?];
    let variables = [3, 4].map(|index| c.value(index)?.statistic);
    let updated = variables[0].zip(variables[1]).filter(|_| c.mode == Some(Mode::Train));
    if updated.is_none() && !(is_training && c.mode.is_none()) {
        // A norm without running statistics is exported with nodes that compute the batch's, and gradients have to flow
        // through those. The batch may be a weight, as in weight standardisation.
        let is_batch_statistic = |index: usize| {
            c.value(3 + index).is_some_and(|value| value.depends_on_inputs || value.depends_on_reduction)
        };
        let [mean, variance] =
            [0, 1].map(|index| if is_batch_statistic(index) { running[index] } else { running[index].detach() });
        let normalised = (x - mean) * (variance + epsilon(c)?).rsqrt();
        return Ok(vec![affine(c, normalised)?, c.input(3)?, c.input(4)?]);
    }
    let [mean, variance] = moments(x).map(|moment| moment.flatten(0));
    let blend =
        |old: Tensor<'g>, new: Tensor<'g>| (old.cast(x.dtype()) * momentum + new * (1.0 - momentum)).cast(old.dtype());
    if let Some((running_mean, running_variance)) = updated {
        // The running variance is the unbiased one, as in PyTorch, where the weights may be loaded again.
        let count = (x.size(0) * x.size(2)) as f64;
        if count < 2.0 {
            return Err(Mistake::shape("more than one value for each channel to train on", &c.dtype_and_shape(0)?.1));
        }
        running_mean.set(blend(running_mean.get(), mean));
        running_variance.set(blend(running_variance.get(), variance * (count / (count - 1.0))));
    }
    let result = affine(c, standardised(x, epsilon(c)?)?)?;
    if c.node.outputs.len() == 1 {
        one(result)
    } else {
        Ok(vec![result, blend(c.input(3)?, mean), blend(c.input(4)?, variance)])
    }
}

fn group_norm<'g>(c: &NodeContext<'_, 'g>, groups: i64) -> Outputs<'g> {
    let x = by_channel(c)?;
    let groups = groups.max(0) as usize;
    let batch = x.size(0);
    let channels = x.size(1);
    if groups == 0 || !channels.is_multiple_of(groups) {
        return Err(Mistake::argument(format!("{groups} groups do not divide {channels} channels")));
    }
    let normalised = x.reshape_to(&[batch, groups, channels / groups * x.size(2)])?.layer_norm(epsilon(c)?);
    // Before opset 21, the scale and the bias have one element for each group.
    let is_by_group = c.opset < 21 && c.dtype_and_shape(1)?.1 == [groups];
    one(affine(c, if is_by_group { normalised } else { normalised.reshape_to(&x.dims()?)? })?)
}

fn layer_norm<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let eps = epsilon(c)?;
    let dims = x.dims()?;
    let axis = c.axis(x, -1)?;
    let lanes = to_compute_dtype(c, x)?.flatten(axis);
    let mut result = lanes.layer_norm(eps).reshape_to(&dims)? * c.input_like(1, x)?.expand_to(&dims)?;
    if let Some(bias) = c.optional_input_like(2, x)? {
        result += bias.expand_to(&dims)?;
    }
    let mut results = vec![result.cast(x.dtype())];
    if c.node.has_output(1) || c.node.has_output(2) {
        let moments = Moments::of(lanes, -1);
        let stash_dtype = dtype_attribute(c, "stash_type")?.unwrap_or(DType::F32);
        for statistic in [moments.mean(), moments.inverse_std(eps)] {
            results
                .push(statistic.cast(stash_dtype).reshape_to(&[&dims[..axis], &vec![1; dims.len() - axis]].concat())?);
        }
    }
    Ok(results)
}
