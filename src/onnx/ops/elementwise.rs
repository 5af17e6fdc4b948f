//! Arithmetic, logic, casts and activations.

use super::Slot::{Data, Kind, Known, Many, Setting};
use super::{Call, Operator, Outputs, one, op};
use crate::base::{DType, Value};
use crate::formats::onnx_tensor;
use crate::graph::{Mistake, Mode, Recorded, Tensor};
use crate::onnx::call::absent;

const CASTING: &[&str] = &["to", "saturate", "round_mode"];

pub(super) const OPERATORS: &[Operator] = &[
    op("Abs", &[Data], &[], |c| one(c.input(0)?.abs())),
    op("Neg", &[Data], &[], |c| one(-c.input(0)?)),
    op("Ceil", &[Data], &[], |c| one(c.input(0)?.ceil())),
    op("Floor", &[Data], &[], |c| one(c.input(0)?.floor())),
    op("Round", &[Data], &[], |c| one(c.input(0)?.round())),
    op("Sign", &[Data], &[], |c| c.input(0).and_then(|x| one(x.isnan().if_else(x.detach(), x.sign())))),
    op("Exp", &[Data], &[], |c| one(c.floats(0)?.exp())),
    op("Log", &[Data], &[], |c| one(c.floats(0)?.log())),
    op("Sqrt", &[Data], &[], |c| one(c.floats(0)?.sqrt())),
    op("Reciprocal", &[Data], &[], |c| one(c.floats(0)?.reciprocal())),
    op("Sin", &[Data], &[], |c| one(c.floats(0)?.sin())),
    op("Cos", &[Data], &[], |c| one(c.floats(0)?.cos())),
    op("Erf", &[Data], &[], |c| c.input(0).and_then(|x| one(x.erf().cast(x.dtype())))),
    op("Tanh", &[Data], &[], |c| one(c.floats(0)?.tanh())),
    op("Sigmoid", &[Data], &[], |c| one(c.floats(0)?.sigmoid())),
    op("Softplus", &[Data], &[], |c| one(c.floats(0)?.softplus())),
    op("Relu", &[Data], &[], |c| one(c.input(0)?.relu())),
    op("LeakyRelu", &[Data], &["alpha"], |c| one(c.input(0)?.leaky_relu(c.number("alpha", 0.01)?))),
    op("Elu", &[Data], &["alpha"], |c| one(c.input(0)?.elu(c.number("alpha", 1.0)?))),
    op("Gelu", &[Data], &["approximate"], |c| {
        one(if c.word("approximate")? == "tanh" { c.input(0)?.gelu_tanh() } else { c.input(0)?.gelu() })
    }),
    op("HardSigmoid", &[Data], &["alpha", "beta"], |c| {
        one(c.input(0)?.widened(|x| Ok((x * c.number("alpha", 0.2)? + c.number("beta", 0.5)?).clamp(0, 1)))?)
    }),
    op("HardSwish", &[Data], &[], |c| one(c.input(0)?.widened(|x| Ok(x * ((x + 3.0).clamp(0, 6) / 6.0)))?)),
    op("Softmax", &[Data], &["axis"], |c| normalised(c, |x, axis| x.softmax(axis))),
    op("LogSoftmax", &[Data], &["axis"], |c| normalised(c, |x, axis| x.log_softmax(axis))),
    op("Clip", &[Data, Setting, Setting], &["min", "max"], clip),
    op("Dropout", &[Data, Setting, Known], &["ratio", "seed"], dropout),
    op("Add", &[Data, Data], &[], |c| chain(c, 2, |a, b| a + b)),
    op("Sub", &[Data, Data], &[], |c| chain(c, 2, |a, b| a - b)),
    op("Mul", &[Data, Data], &[], |c| chain(c, 2, |a, b| a * b)),
    op("Div", &[Data, Data], &[], |c| chain(c, 2, quotient)),
    op("Mod", &[Data, Data], &["fmod"], |c| chain(c, 2, if c.flag("fmod", false)? { fmod } else { |a, b| a % b })),
    op("Pow", &[Data, Data], &[], pow),
    op("Max", &[Many], &[], |c| chain(c, 1, Tensor::maximum)),
    op("Min", &[Many], &[], |c| chain(c, 1, Tensor::minimum)),
    op("Sum", &[Many], &[], |c| chain(c, 1, |a, b| a + b)),
    op("Mean", &[Many], &[], |c| {
        let dtype = c.floats(0)?.dtype();
        let all = c.all()?;
        one((all[1..].iter().fold(all[0].cast(dtype.wide()), |sum, &x| sum + x) / all.len() as f64).cast(dtype))
    }),
    op("Equal", &[Data, Data], &[], |c| chain(c, 2, Tensor::eq)),
    op("Less", &[Data, Data], &[], |c| chain(c, 2, Tensor::lt)),
    op("LessOrEqual", &[Data, Data], &[], |c| chain(c, 2, Tensor::le)),
    op("Greater", &[Data, Data], &[], |c| chain(c, 2, Tensor::gt)),
    op("GreaterOrEqual", &[Data, Data], &[], |c| chain(c, 2, Tensor::ge)),
    op("IsNaN", &[Data], &[], |c| one(c.floats(0)?.isnan())),
    op("IsInf", &[Data], &["detect_negative", "detect_positive"], |c| {
        let is = |name, bound: f64| Ok(c.floats(0)?.eq(if c.flag(name, true)? { bound } else { f64::NAN }));
        one(is("detect_negative", f64::NEG_INFINITY)? | is("detect_positive", f64::INFINITY)?)
    }),
    op("Not", &[Data], &[], |c| one(!c.input(0)?)),
    op("And", &[Data, Data], &[], |c| chain(c, 2, |a, b| a & b)),
    op("Or", &[Data, Data], &[], |c| chain(c, 2, |a, b| a | b)),
    op("Xor", &[Data, Data], &[], |c| chain(c, 2, |a, b| a ^ b)),
    op("Where", &[Data, Data, Data], &[], |c| one(c.input(0)?.if_else(c.input(1)?, c.like(2, c.input(1)?)?))),
    op("Cast", &[Data], CASTING, |c| one(c.input(0)?.cast(named_type(c, "to")?.ok_or_else(|| absent("to"))?))),
    op("CastLike", &[Data, Kind], CASTING.split_at(1).1, |c| one(c.input(0)?.cast(c.kind(1)?.0))),
];

pub(super) fn named_type(c: &Call<'_, '_>, attribute: &str) -> Recorded<Option<DType>> {
    c.int(attribute)?.map(|code| onnx_tensor::dtype(code).map_err(Mistake::argument)).transpose()
}

/// Combines the inputs, which are at least `least`, from left to right.
fn chain<'g>(c: &Call<'_, 'g>, least: usize, combine: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>) -> Outputs<'g> {
    let _ = c.kind(least - 1)?;
    let all = c.all()?;
    one(all[1..].iter().copied().fold(all[0], combine))
}

/// Where rounding a quotient of integers down is not rounding it towards zero.
fn rounds_away<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    (a % b).ne(0) & (a.lt(0) ^ b.lt(0))
}

/// Integers round towards zero.
pub(super) fn quotient<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    if a.dtype().is_float() { a / b } else { a.floor_divide(b) + rounds_away(a, b).cast(a.dtype()) }
}

/// The remainder with the dividend's sign.
fn fmod<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    if !a.dtype().is_float() {
        return rounds_away(a, b).if_else(a % b - b, a % b);
    }
    let size = a.abs() % b.abs();
    a.lt(0).if_else(-size, size)
}

/// The result has the type of the base, whatever that of the exponent is.
fn pow<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let base = c.input(0)?;
    one(match (base.dtype().is_float(), c.literal(1)) {
        (true, Some(exponent)) => base.widened(|base| Ok(base.pow(exponent.float())))?,
        (true, None) => base.widened(|base| Ok(base.pow(c.input(1)?.cast(base.dtype()))))?,
        (false, _) if c.kind(1)?.0.is_float() => {
            // A power that is whole must not be cut to the number below for an error in its last bits.
            let power = base.cast(DType::F64).pow(c.input(1)?.cast(DType::F64));
            (power - power.round()).abs().le(power.abs() * 1e-15).if_else(power.round(), power).cast(base.dtype())
        }
        (false, _) => whole_power(base, c.input(1)?.cast(DType::I64)),
    })
}

/// By squaring. From 64 on, a power fits only if its base is -1, 0 or 1, and then the lowest bit decides.
fn whole_power<'g>(base: Tensor<'g>, exponent: Tensor<'g>) -> Tensor<'g> {
    let bits = (exponent.ge(0) & exponent.lt(64)).if_else(exponent, exponent % 2 + 64);
    let mut power = base.ones_like();
    let mut square = base;
    for bit in 0..7 {
        power *= (bits.floor_divide(1 << bit) % 2).eq(1).if_else(square, 1);
        square = square.square();
    }
    (exponent.lt(0) & base.abs().ne(1)).if_else(0, power)
}

fn normalised<'g>(c: &Call<'_, 'g>, normalise: fn(Tensor<'g>, usize) -> Tensor<'g>) -> Outputs<'g> {
    let x = c.floats(0)?;
    // Before opset 13 it is over all axes from the named one on.
    let axis = c.axis(x, if c.opset < 13 { 1 } else { -1 })?;
    let lanes = if c.opset < 13 { x.flatten(axis) } else { x };
    if x.numel() == 0 {
        return one(x);
    }
    // Refrain's own gives zeros for a lane that is wholly masked.
    let is_masked = lanes.amax_keepdim(axis).eq(f64::NEG_INFINITY);
    one(is_masked.if_else(f64::NAN, normalise(lanes, axis)).reshape_to(&x.dims()?)?)
}

fn clip<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let mut x = c.input(0)?;
    let bound = |name, place| match (c.optional_like(place, c.input(0)?)?, c.float(name)?) {
        (Some(bound), _) => bound.reshape_to(&[]).map(Some),
        (None, given) => given.map(|bound| c.graph.literal(Value::Float(bound), c.kind(0)?.0, &[])).transpose(),
    };
    x = bound("min", 1)?.map_or(x, |low| x.clamp_min(low));
    one(bound("max", 2)?.map_or(x, |high| x.clamp_max(high)))
}

/// The engine's seed decides what is dropped, and not the attribute.
fn dropout<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let x = c.floats(0)?;
    let graph = c.graph;
    let drops = match c.mode {
        Some(mode) => mode == Mode::Train,
        None => c.held(2).is_some() && c.single(2)?.is_true(),
    };
    let drop = |x: Tensor<'g>| {
        graph.with_mode(if drops { Mode::Train } else { Mode::Eval }, || {
            Ok(match (c.literal(1), c.held(1)) {
                (Some(ratio), _) => x.dropout(ratio.float()),
                (None, Some(_)) => x.dropout(c.input(1)?.reshape_to(&[])?),
                (None, None) => x.dropout(c.number("ratio", 0.5)?),
            })
        })
    };
    if !c.node.gives(1) {
        return one(drop(x)?);
    }
    let scales = drop(graph.ones(x.dtype().wide(), x.shape()))?;
    let mask = scales.ne(0).cast(if c.opset < 10 { x.dtype() } else { DType::Bool });
    Ok(vec![(x * scales).cast(x.dtype()), mask])
}
