//! Operators that make a tensor from attributes, sizes or a shape.

use super::InputUse::{DecidesShape, TypeOnly};
use super::elementwise::dtype_attribute;
use super::shape::sizes;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, HostTensor, Value, shape};
use crate::graph::Mistake;
use crate::onnx::file::Attribute;

pub(super) const OPERATORS: &[Operator] = &[
    op("Constant", &[], &["value", "value_float", "value_floats", "value_int", "value_ints"], constant)
        .with_known_result(|c| Ok(c.node.constant().cloned())),
    op("ConstantOfShape", &[DecidesShape], &["value"], |c| {
        let (value, dtype) = match c.node.attribute("value") {
            None => (Value::Float(0.0), DType::F32),
            Some(Attribute::Tensor(given)) if given.len() == 1 => {
                (Value::read(given.dtype(), given.bytes()), given.dtype())
            }
            Some(_) => return Err(Mistake::argument("the attribute value is not a tensor of one element")),
        };
        one(c.graph.literal(value, dtype, &sizes(&c.known_integers(0)?)?)?)
    }),
    op("EyeLike", &[TypeOnly], &["dtype", "k"], |c| {
        let (dtype, dims) = c.dtype_and_shape(0)?;
        let [rows, columns] = dims[..] else { return Err(Mistake::shape("a matrix", &dims)) };
        let above = c.graph.arange(columns) - c.graph.arange(rows).unsqueeze(1);
        one(above.eq(c.int("k")?.unwrap_or(0)).cast(dtype_attribute(c, "dtype")?.unwrap_or(dtype)))
    }),
    op("Range", &[DecidesShape, DecidesShape, DecidesShape], &["stash_type"], range),
    op("Shape", &[TypeOnly], &["start", "end"], |c| {
        let dims: Vec<_> = c.dtype_and_shape(0)?.1.into_iter().map(|size| size as i64).collect();
        let rank = dims.len() as i64;
        let bound = |name, default| {
            Ok(c.int(name)?.map_or(default, |axis| if axis < 0 { axis + rank } else { axis }).clamp(0, rank))
        };
        let kept = dims.get(bound("start", 0)? as usize..bound("end", rank)? as usize).unwrap_or_default();
        one(c.graph.constant(kept, [kept.len()]))
    }),
    op("Size", &[TypeOnly], &[], |c| {
        one(c.graph.literal(Value::Int(shape::count(&c.dtype_and_shape(0)?.1) as i64), DType::I64, &[])?)
    }),
];

fn constant<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    one(c.graph.host_constant(&match &c.node.attributes[..] {
        [(_, Attribute::Tensor(values))] => values.clone(),
        [(_, Attribute::Float(value))] => HostTensor::flat(&[*value]).reshaped(&[]),
        [(_, Attribute::Int(value))] => HostTensor::flat(&[*value]).reshaped(&[]),
        [(_, Attribute::Floats(values))] => HostTensor::flat(values),
        [(_, Attribute::Ints(values))] => HostTensor::flat(values),
        _ => return Err(Mistake::argument("it has to give exactly one value")),
    })?)
}

fn range<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let dtype = c.dtype_and_shape(0)?.0;
    let start = c.known_scalar(0)?;
    let end = c.known_scalar(1)?;
    let step = c.known_scalar(2)?;
    let count = match (start, end, step) {
        (Value::Int(start), Value::Int(end), Value::Int(step)) if step != 0 => {
            let span = (i128::from(end) - i128::from(start)) * i128::from(step.signum());
            let step = step.unsigned_abs();
            (span.max(0) as u128).div_ceil(step.into()) as f64
        }
        _ => ((end.float() - start.float()) / step.float()).ceil(),
    };
    if !count.is_finite() {
        return Err(Mistake::argument(format!("there is no range from {start} to {end} in steps of {step}")));
    }
    let positions = c.graph.arange(count as usize);
    one(match dtype.is_float() {
        true => positions.cast(DType::F64) * step.float() + start.float(),
        false => positions * step.int() + start.int(),
    }
    .cast(dtype))
}
