//! Arithmetic, functions, comparisons and logic.

use std::f64::consts::LN_2;

use super::Lower::One;
use super::OpTable;
use crate::aten::call::Call;
use crate::base::DType;
use crate::graph::{Recorded, Tensor, Term};

macro_rules! method {
    ($name:literal, $method:ident) => {
        ($name, One(|c| Ok(operand(c, "self")?.$method())))
    };
    ($name:literal, $method:ident with other) => {
        ($name, One(|c| Ok(operand(c, "self")?.$method(c.term("other")?))))
    };
}

pub(super) const OPS: OpTable = &[
    ("add", One(|c| Ok(operand(c, "self")? + scaled(c, "other", "alpha")?))),
    ("sub", One(|c| Ok(operand(c, "self")? - scaled(c, "other", "alpha")?))),
    ("rsub", One(|c| Ok(operand(c, "other")? - scaled(c, "self", "alpha")?))),
    ("mul", One(|c| Ok(operand(c, "self")? * c.term("other")?))),
    ("div", One(divide)),
    ("fmod", One(|c| Ok(truncated_remainder(c.wide("self")?, c.wide("other")?)))),
    ("pow", One(power)),
    ("addcmul", One(|c| Ok(c.wide("self")? + c.wide("value")? * c.wide("tensor1")? * c.wide("tensor2")?))),
    ("addcdiv", One(|c| Ok(c.wide("self")? + c.wide("value")? * (c.wide("tensor1")? / c.wide("tensor2")?)))),
    ("lerp", One(|c| Ok(c.x()?.lerp(c.term("end")?, c.term("weight")?)))),
    ("clamp clamp_min clamp_max", One(clamp)),
    ("exp2", One(|c| Ok((c.wide("self")?.cast(DType::F64) * LN_2).exp()))),
    ("round", One(round)),
    ("where", One(|c| Ok(c.tensor("condition")?.cast(DType::Bool).if_else(c.exact("self")?, c.exact("other")?)))),
    ("masked_fill", One(|c| Ok(c.tensor("mask")?.if_else(c.exact("value")?, c.x()?)))),
    ("logical_not", One(|c| Ok(c.x()?.logical_not()))),
    ("logical_and", One(|c| Ok(c.x()?.logical_and(c.tensor("other")?)))),
    ("logical_or", One(|c| Ok(c.x()?.logical_or(c.tensor("other")?)))),
    ("logical_xor", One(|c| Ok(c.x()?.logical_xor(c.tensor("other")?)))),
    ("neg", One(|c| Ok(-c.x()?))),
    method!("floor_divide", floor_divide with other),
    method!("remainder", remainder with other),
    method!("maximum", maximum with other),
    method!("minimum", minimum with other),
    method!("atan2", atan2 with other),
    method!("logaddexp", logaddexp with other),
    method!("xlogy", xlogy with other),
    method!("eq", eq with other),
    method!("ne", ne with other),
    method!("lt", lt with other),
    method!("le", le with other),
    method!("gt", gt with other),
    method!("ge", ge with other),
    method!("abs", abs),
    method!("sign sgn", sign),
    method!("floor", floor),
    method!("ceil", ceil),
    method!("trunc", trunc),
    method!("reciprocal", reciprocal),
    method!("sqrt", sqrt),
    method!("rsqrt", rsqrt),
    method!("exp", exp),
    method!("expm1", expm1),
    method!("log", log),
    method!("log1p", log1p),
    method!("log2", log2),
    method!("log10", log10),
    method!("sin", sin),
    method!("cos", cos),
    method!("tan", tan),
    method!("asin", asin),
    method!("acos", acos),
    method!("atan", atan),
    method!("sinh", sinh),
    method!("cosh", cosh),
    method!("tanh", tanh),
    method!("asinh", asinh),
    method!("acosh", acosh),
    method!("atanh", atanh),
    method!("erf", erf),
    method!("erfc", erfc),
    method!("erfinv", erfinv),
    method!("lgamma", lgamma),
    method!("digamma", digamma),
    method!("sigmoid", sigmoid),
    method!("isnan", isnan),
    method!("isinf", isinf),
];

/// An operand that methods are called on. A number has no axes, so it does not decide the type.
fn operand<'g>(c: &Call<'g>, name: &str) -> Recorded<Tensor<'g>> {
    let x = c.tensor(name)?;
    Ok(if c.dtype().is_float() && !x.dtype().is_float() { x.cast(c.dtype().wide()) } else { x })
}

fn scaled<'g>(c: &Call<'g>, name: &str, factor: &str) -> Recorded<Term<'g>> {
    if c.literal(factor) == Some(1.0) || !c.has(factor) {
        return if c.dtype() == DType::Bool { c.exact(name).map(Term::Tensor) } else { c.term(name) };
    }
    Ok(Term::Tensor(c.wide(name)? * c.wide(factor)?))
}

fn divide<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = operand(c, "self")?;
    Ok(match c.text("rounding_mode") {
        None => x / c.term("other")?,
        Some("floor") => x.floor_divide(c.term("other")?),
        Some(_) if c.dtype().is_float() => (x / c.term("other")?).trunc(),
        Some(_) => {
            (c.wide("self")? - truncated_remainder(c.wide("self")?, c.wide("other")?)).floor_divide(c.wide("other")?)
        }
    })
}

/// C's remainder, which has the sign of the dividend.
fn truncated_remainder<'g>(x: Tensor<'g>, divisor: Tensor<'g>) -> Tensor<'g> {
    let magnitude = x.abs() % divisor.abs();
    x.lt(0).if_else(-magnitude, magnitude)
}

fn power<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    if c.dtype().is_float() || c.literal("exponent").is_some_and(|exponent| exponent >= 0.0) {
        return Ok(operand(c, "self")?.pow(c.term("exponent")?));
    }
    // Integers, by squaring. Past the low bits of the exponent, the result has wrapped or is that of 1, 0 or -1.
    let exponent = c.wide("exponent")?;
    let base = c.wide("self")?;
    let (result, _) = (0..7).fold((c.graph.ones(DType::I64, []), base), |(result, square), bit| {
        let is_set = (exponent.floor_divide(1_i64 << bit) % 2).eq(1);
        (is_set.if_else(result * square, result), square * square)
    });
    Ok((exponent.lt(0) & base.abs().ne(1) | exponent.gt(0) & base.eq(0)).if_else(0, result))
}

fn clamp<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.exact("self")?;
    let x = if c.has("min") { x.maximum(c.exact("min")?) } else { x };
    Ok(if c.has("max") { x.minimum(c.exact("max")?) } else { x })
}

fn round<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.wide("self")?;
    Ok(match c.literal("decimals").unwrap_or(0.0) {
        0.0 => x.round(),
        decimals if decimals > 0.0 => (x * 10_f64.powf(decimals)).round() / 10_f64.powf(decimals),
        decimals => (x / 10_f64.powf(-decimals)).round() * 10_f64.powf(-decimals),
    })
}
