//! Random tensors. The `seed` attribute is ignored: the engine's seed decides what is drawn, anew at each replay.

use super::InputUse::{NoGradient, TypeOnly};
use super::elementwise::dtype_attribute;
use super::shape::sizes;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{Mistake, Recorded};
use crate::onnx::call::missing_attribute;

const NORMAL_ATTRIBUTES: &[&str] = &["shape", "dtype", "mean", "scale", "seed"];
const UNIFORM_ATTRIBUTES: &[&str] = &["shape", "dtype", "high", "low", "seed"];

pub(super) const OPERATORS: &[Operator] = &[
    op("RandomNormal", &[], NORMAL_ATTRIBUTES, normal),
    op("RandomNormalLike", &[TypeOnly], NORMAL_ATTRIBUTES.split_at(1).1, normal),
    op("RandomUniform", &[], UNIFORM_ATTRIBUTES, uniform),
    op("RandomUniformLike", &[TypeOnly], UNIFORM_ATTRIBUTES.split_at(1).1, uniform),
    op("Bernoulli", &[NoGradient], &["dtype", "seed"], |c| {
        let p = c.float_input(0)?;
        c.graph.require((p.ge(0) & p.le(1)).all_all(), "a probability is outside 0..=1");
        let is_drawn = c.graph.uniform(p.dtype().wide(), p.shape()).lt(p.cast(p.dtype().wide()));
        one(is_drawn.cast(dtype_attribute(c, "dtype")?.unwrap_or(p.dtype())))
    }),
    op("Multinomial", &[NoGradient], &["dtype", "sample_size", "seed"], |c| {
        let logits = c.float_input(0)?;
        let count = sizes(&[c.int("sample_size")?.unwrap_or(1)])?[0];
        let drawn = logits.cast(DType::F64).softmax(-1).multinomial_with_replacement(count);
        one(drawn.cast(dtype_attribute(c, "dtype")?.unwrap_or(DType::I32)))
    }),
];

/// The type and the shape to draw. The attributes give them, or else the input.
fn dtype_and_shape(c: &NodeContext<'_, '_>) -> Recorded<(DType, Vec<usize>)> {
    let (default, shape) = match c.node.operator.inputs {
        [] => (DType::F32, sizes(c.ints("shape")?.ok_or_else(|| missing_attribute("shape"))?)?),
        _ => c.dtype_and_shape(0)?,
    };
    match dtype_attribute(c, "dtype")?.unwrap_or(default) {
        dtype if dtype.is_float() => Ok((dtype, shape)),
        dtype => Err(Mistake::dtype("a float type to draw", dtype)),
    }
}

fn normal<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let (dtype, shape) = dtype_and_shape(c)?;
    one((c.graph.normal(dtype.wide(), shape) * c.float_or("scale", 1.0)? + c.float_or("mean", 0.0)?).cast(dtype))
}

fn uniform<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let (dtype, shape) = dtype_and_shape(c)?;
    let low = c.float_or("low", 0.0)?;
    let high = c.float_or("high", 1.0)?;
    // Drawn in its own type, a 16-bit number cannot round up to 1.
    one(c.graph.uniform(dtype, shape).widened(|unit| Ok(unit * (high - low) + low))?)
}
