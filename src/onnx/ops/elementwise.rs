//! Arithmetic, logic, casts and activations.

use super::InputUse::{
    Coefficient, Copied, Data, DecidesShape, Factor, NoGradient, Slope, Term, TypeOnly, Unconstrained, Variadic,
};
use super::reduce::to_float;
use super::{NodeContext, Operator, Outputs, TrainingSwitch, before_opset, one, op};
use crate::base::random::Packing;
use crate::base::{DType, Value};
use crate::formats::onnx_tensor;
use crate::graph::{self, Mistake, Mode, Recorded, Tensor};
use crate::onnx::call::missing_attribute;

const CAST_ATTRIBUTES: &[&str] = &["to", "saturate", "round_mode"];

pub(super) const OPERATORS: &[Operator] = &[
    op("Abs", &[Data], &[], |c| one(c.input(0)?.abs())).loss_part(),
    op("Neg", &[Data], &[], |c| one(-c.input(0)?)),
    op("Ceil", &[Data], &[], |c| one(c.input(0)?.ceil())),
    op("Floor", &[Data], &[], |c| one(c.input(0)?.floor())),
    op("Round", &[Data], &[], |c| one(c.input(0)?.round())),
    op("Sign", &[Data], &[], |c| c.input(0).and_then(|x| one(x.isnan().if_else(x.detach(), x.sign())))),
    op("Exp", &[Unconstrained], &[], |c| one(c.float_input(0)?.exp())).loss_part(),
    op("Log", &[Data], &[], |c| one(c.float_input(0)?.log())).loss_part(),
    op("Sqrt", &[Data], &[], |c| one(c.float_input(0)?.sqrt())),
    op("Reciprocal", &[Data], &[], |c| one(c.float_input(0)?.reciprocal())),
    op("Sin", &[Data], &[], |c| one(c.float_input(0)?.sin())),
    op("Cos", &[Data], &[], |c| one(c.float_input(0)?.cos())),
    op("Tan", &[Data], &[], |c| one(c.float_input(0)?.tan())),
    op("Asin", &[Data], &[], |c| one(c.float_input(0)?.asin())),
    op("Acos", &[Data], &[], |c| one(c.float_input(0)?.acos())),
    op("Atan", &[Data], &[], |c| one(c.float_input(0)?.atan())),
    op("Sinh", &[Data], &[], |c| one(c.float_input(0)?.sinh())),
    op("Cosh", &[Data], &[], |c| one(c.float_input(0)?.cosh())),
    op("Asinh", &[Data], &[], |c| one(c.float_input(0)?.asinh())),
    op("Acosh", &[Data], &[], |c| one(c.float_input(0)?.acosh())),
    op("Atanh", &[Data], &[], |c| one(c.float_input(0)?.atanh())),
    op("Erf", &[Data], &[], |c| c.input(0).and_then(|x| one(x.erf().cast(x.dtype())))),
    op("Tanh", &[Data], &[], |c| one(c.float_input(0)?.tanh())),
    op("Sigmoid", &[Unconstrained], &[], |c| one(c.float_input(0)?.sigmoid())),
    op("Softplus", &[Unconstrained], &[], |c| one(c.float_input(0)?.softplus())).loss_part(),
    op("Relu", &[Data], &[], |c| one(c.input(0)?.relu())),
    op("LeakyRelu", &[Data], &["alpha"], |c| one(c.input(0)?.leaky_relu(c.float_or("alpha", 0.01)?))),
    op("PRelu", &[Data, Slope], &[], |c| {
        let x = c.input(0)?;
        let slope = c.input_like(1, x)?.expand_to(&x.dims()?)?;
        one(x.gt(0).if_else(x, (x * slope).cast(x.dtype())))
    }),
    op("Elu", &[Data], &["alpha"], |c| one(c.input(0)?.elu(c.float_or("alpha", 1.0)?))),
    op("Selu", &[Data], &["alpha", "gamma"], |c| {
        one(c.input(0)?.widened(|x| Ok(x.elu(c.float_or("alpha", 1.673_263_2)?) * c.float_or("gamma", 1.050_701)?))?)
    }),
    op("Celu", &[Data], &["alpha"], |c| one(c.input(0)?.celu(c.float_or("alpha", 1.0)?))),
    op("Mish", &[Data], &[], |c| one(c.float_input(0)?.mish())),
    op("Softsign", &[Data], &[], |c| one(c.float_input(0)?.softsign())),
    op("Swish", &[Data], &["alpha"], |c| {
        one(c.input(0)?.widened(|x| Ok(x * (x * c.float_or("alpha", 1.0)?).sigmoid()))?)
    }),
    op("ThresholdedRelu", &[Data], &["alpha"], |c| {
        one(c.input(0)?.widened(|x| Ok(x.gt(c.float_or("alpha", 1.0)?).if_else(x, 0)))?)
    }),
    op("Shrink", &[Data], &["bias", "lambd"], |c| {
        let x = to_float(c.input(0)?);
        let bias = c.float_or("bias", 0.0)?;
        let bound = c.float_or("lambd", 0.5)?;
        one(x.lt(-bound).if_else(x + bias, x.gt(bound).if_else(x - bias, 0)).cast(c.input(0)?.dtype()))
    }),
    op("Gelu", &[Data], &["approximate"], |c| {
        one(if c.choice("approximate")? == "tanh" { c.input(0)?.gelu_tanh() } else { c.input(0)?.gelu() })
    })
    .with_choices(&[("approximate", &["none", "tanh"])]),
    op("HardSigmoid", &[Data], &["alpha", "beta"], |c| {
        one(c.input(0)?.widened(|x| Ok((x * c.float_or("alpha", 0.2)? + c.float_or("beta", 0.5)?).clamp(0, 1)))?)
    }),
    op("HardSwish", &[Data], &[], |c| one(c.input(0)?.widened(|x| Ok(x * ((x + 3.0).clamp(0, 6) / 6.0)))?)),
    op("Softmax", &[Data], &["axis"], |c| softmax_like(c, |x, axis| x.softmax(axis))),
    op("LogSoftmax", &[Data], &["axis"], |c| softmax_like(c, |x, axis| x.log_softmax(axis))).loss_part(),
    op("Hardmax", &[Data], &["axis"], |c| {
        along_lanes(c, &|x, axis| Ok(x.argmax_keepdim(axis).eq(x.positions(axis)?).cast(x.dtype())))
    }),
    op("Clip", &[Data, NoGradient, NoGradient], &["min", "max"], clip),
    op("Dropout", &[Data, NoGradient, DecidesShape], &["ratio", "seed"], dropout)
        .with_training_switch(TrainingSwitch::Input(2))
        .with_unsupported_form(|_, opset| before_opset("Dropout", 7, opset)),
    op("Add", &[Term, Term], &[], |c| fold_inputs(c, 2, |a, b| a + b)),
    op("Sub", &[Data, Data], &[], |c| fold_inputs(c, 2, |a, b| a - b)),
    op("Mul", &[Factor, Factor], &[], |c| fold_inputs(c, 2, |a, b| a * b)),
    op("Div", &[Data, Coefficient], &[], |c| fold_inputs(c, 2, truncated_div)),
    op("Mod", &[Data, Data], &["fmod"], |c| {
        fold_inputs(c, 2, if c.flag("fmod", false)? { fmod } else { |a, b| a % b })
    }),
    op("Pow", &[Data, Coefficient], &[], pow).loss_part(),
    op("Max", &[Variadic], &[], |c| fold_inputs(c, 1, Tensor::maximum)),
    op("Min", &[Variadic], &[], |c| fold_inputs(c, 1, Tensor::minimum)),
    op("Sum", &[Variadic], &[], |c| {
        let dtype = c.input(0)?.dtype();
        let inputs = c.all_inputs()?;
        let result = inputs.iter().fold(dtype, |result, x| if x.dtype() == result { result } else { dtype.wide() });
        one(inputs[1..].iter().fold(inputs[0].cast(dtype.wide()), |sum, &x| sum + x).cast(result))
    }),
    op("Mean", &[Variadic], &[], |c| {
        let dtype = c.float_input(0)?.dtype();
        let inputs = c.all_inputs()?;
        one((inputs[1..].iter().fold(inputs[0].cast(dtype.wide()), |sum, &x| sum + x) / inputs.len() as f64)
            .cast(dtype))
    }),
    op("Equal", &[Data, Data], &[], |c| fold_inputs(c, 2, Tensor::eq)),
    op("Less", &[Data, Data], &[], |c| fold_inputs(c, 2, Tensor::lt)),
    op("LessOrEqual", &[Data, Data], &[], |c| fold_inputs(c, 2, Tensor::le)),
    op("Greater", &[Data, Data], &[], |c| fold_inputs(c, 2, Tensor::gt)),
    op("GreaterOrEqual", &[Data, Data], &[], |c| fold_inputs(c, 2, Tensor::ge)),
    op("IsNaN", &[Data], &[], |c| one(c.float_input(0)?.isnan())),
    op("IsInf", &[Data], &["detect_negative", "detect_positive"], |c| {
        let is = |name, bound: f64| Ok(c.float_input(0)?.eq(if c.flag(name, true)? { bound } else { f64::NAN }));
        one(is("detect_negative", f64::NEG_INFINITY)? | is("detect_positive", f64::INFINITY)?)
    }),
    op("Not", &[Data], &[], |c| one(!c.input(0)?)),
    op("And", &[Data, Data], &[], |c| fold_inputs(c, 2, |a, b| a & b)),
    op("Or", &[Data, Data], &[], |c| fold_inputs(c, 2, |a, b| a | b)),
    op("Xor", &[Data, Data], &[], |c| fold_inputs(c, 2, |a, b| a ^ b)),
    op("Where", &[Data, Data, Data], &[], |c| one(c.input(0)?.if_else(c.input(1)?, c.input_like(2, c.input(1)?)?))),
    op("Cast", &[Copied], CAST_ATTRIBUTES, |c| {
        one(c.input(0)?.cast(dtype_attribute(c, "to")?.ok_or_else(|| missing_attribute("to"))?))
    }),
    op("CastLike", &[Copied, TypeOnly], CAST_ATTRIBUTES.split_at(1).1, |c| {
        one(c.input(0)?.cast(c.dtype_and_shape(1)?.0))
    }),
];

pub(super) fn dtype_attribute(c: &NodeContext<'_, '_>, attribute: &str) -> Recorded<Option<DType>> {
    c.int(attribute)?.map(|code| onnx_tensor::dtype(code).map_err(Mistake::argument)).transpose()
}

/// Combines the inputs from left to right. There must be at least `min_inputs`.
fn fold_inputs<'g>(
    c: &NodeContext<'_, 'g>,
    min_inputs: usize,
    combine: fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Outputs<'g> {
    let _ = c.dtype_and_shape(min_inputs - 1)?;
    let inputs = c.all_inputs()?;
    one(inputs[1..].iter().copied().fold(inputs[0], combine))
}

/// True where the floor of the integer quotient `a / b` differs from its truncation.
fn floor_differs_from_trunc<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    (a % b).ne(0) & (a.lt(0) ^ b.lt(0))
}

/// Division in which integers round towards zero.
pub(super) fn truncated_div<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    if a.dtype().is_float() { a / b } else { a.floor_divide(b) + floor_differs_from_trunc(a, b).cast(a.dtype()) }
}

/// The remainder with the dividend's sign.
fn fmod<'g>(a: Tensor<'g>, b: Tensor<'g>) -> Tensor<'g> {
    if !a.dtype().is_float() {
        return floor_differs_from_trunc(a, b).if_else(a % b - b, a % b);
    }
    let magnitude = a.abs() % b.abs();
    a.lt(0).if_else(-magnitude, magnitude)
}

/// The result has the base's type, whatever the exponent's is.
fn pow<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let base = c.input(0)?;
    one(match (base.dtype().is_float(), c.literal(1)) {
        (true, Some(exponent)) => base.widened(|base| Ok(base.pow(exponent.float())))?,
        (true, None) => base.widened(|base| Ok(base.pow(c.input(1)?.cast(base.dtype()))))?,
        (false, _) if c.dtype_and_shape(1)?.0.is_float() => {
            // The cast truncates, so a power within rounding error of an integer is first snapped to that integer.
            let power = base.cast(DType::F64).pow(c.input(1)?.cast(DType::F64));
            (power - power.round()).abs().le(power.abs() * 1e-15).if_else(power.round(), power).cast(base.dtype())
        }
        (false, _) => integer_power(base, c.input(1)?.cast(DType::I64)),
    })
}

/// Exponentiation by squaring. With an exponent of 64 or more, the result fits only if the base is -1, 0 or 1, and then
/// only the exponent's parity matters.
fn integer_power<'g>(base: Tensor<'g>, exponent: Tensor<'g>) -> Tensor<'g> {
    let bits = (exponent.ge(0) & exponent.lt(64)).if_else(exponent, exponent % 2 + 64);
    let mut power = base.ones_like();
    let mut square = base;
    for bit in 0..7 {
        power *= (bits.floor_divide(1 << bit) % 2).eq(1).if_else(square, 1);
        square = square.square();
    }
    (exponent.lt(0) & base.abs().ne(1)).if_else(0, power)
}

fn softmax_like<'g>(c: &NodeContext<'_, 'g>, normalise: fn(Tensor<'g>, usize) -> Tensor<'g>) -> Outputs<'g> {
    // For a lane that is all `-inf`, Refrain's softmax gives zeros, and ONNX's gives NaN.
    along_lanes(c, &|x, axis| Ok(x.amax_keepdim(axis).eq(f64::NEG_INFINITY).if_else(f64::NAN, normalise(x, axis))))
}

/// Applies `body` along `axis`, or before opset 13 along all axes from `axis` on.
fn along_lanes<'g>(c: &NodeContext<'_, 'g>, body: &dyn Fn(Tensor<'g>, usize) -> Recorded<Tensor<'g>>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let axis = c.axis(x, if c.opset < 13 { 1 } else { -1 })?;
    if x.numel() == 0 {
        return one(x);
    }
    one(body(if c.opset < 13 { x.flatten(axis) } else { x }, axis)?.reshape_to(&x.dims()?)?)
}

fn clip<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut x = c.input(0)?;
    let bound = |name, index| match (c.optional_input_like(index, c.input(0)?)?, c.float(name)?) {
        (Some(bound), _) => bound.reshape_to(&[]).map(Some),
        (None, given) => {
            given.map(|bound| c.graph.literal(Value::Float(bound), c.dtype_and_shape(0)?.0, &[])).transpose()
        }
    };
    x = bound("min", 1)?.map_or(x, |low| x.clamp_min(low));
    one(bound("max", 2)?.map_or(x, |high| x.clamp_max(high)))
}

/// The `seed` attribute is ignored: the engine's seed decides what is dropped.
fn dropout<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let graph = c.graph;
    let is_training = match c.mode {
        Some(mode) => mode == Mode::Train,
        None => c.value(2).is_some() && c.known_scalar(2)?.is_true(),
    };
    let drop = |x: Tensor<'g>| {
        graph.with_mode(if is_training { Mode::Train } else { Mode::Eval }, || {
            Ok(match (c.literal(1), c.value(1)) {
                (Some(ratio), _) => x.dropout_with(graph::Term::of(ratio.float()), Packing::Neighbours),
                (None, Some(_)) => x.dropout(c.input(1)?.reshape_to(&[])?),
                (None, None) => x.dropout_with(graph::Term::of(c.float_or("ratio", 0.5)?), Packing::Neighbours),
            })
        })
    };
    if !c.node.has_output(1) {
        return one(drop(x)?);
    }
    let scales = drop(graph.ones(x.dtype().wide(), x.shape()))?;
    let mask = scales.ne(0).cast(if c.opset < 10 { x.dtype() } else { DType::Bool });
    Ok(vec![(x * scales).cast(x.dtype()), mask])
}
