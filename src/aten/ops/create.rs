//! Copies, fills, ranges and random numbers. The result's type and shape say the rest.

use super::Lower::{Many, One};
use super::OpTable;
use crate::aten::call::Call;
use crate::base::{DType, HostTensor};
use crate::graph::{Recorded, Tensor, Term};

pub(super) const OPS: OpTable = &[
    ("clone _to_copy", One(|c| c.x())),
    ("copy", One(|c| c.tensor("src"))),
    ("constant", One(|c| c.graph.host_constant(&HostTensor::collect(c.dtype(), c.values("values")?.into_iter())))),
    ("zero zeros zeros_like new_zeros _efficientzerotensor", One(|c| Ok(c.graph.zeros(c.dtype(), c.shape())))),
    ("ones ones_like new_ones", One(|c| Ok(c.graph.ones(c.dtype(), c.shape())))),
    ("full full_like new_full", One(|c| c.tensor("fill_value"))),
    ("fill", One(|c| c.tensor("value"))),
    ("scalar_tensor", One(|c| c.tensor("s"))),
    ("arange", One(arange)),
    ("linspace", One(|c| Ok(c.graph.linspace(c.dtype(), c.term("start")?, c.term("end")?, c.size("steps")?)))),
    ("eye", One(|c| Ok(c.graph.arange(c.shape()[0]).unsqueeze(1).eq(c.graph.arange(c.shape()[1]))))),
    ("rand rand_like", One(|c| Ok(c.graph.uniform(c.dtype(), c.shape())))),
    ("randn randn_like", One(|c| Ok(c.graph.normal(c.dtype(), c.shape())))),
    (
        "normal normal_functional",
        One(|c| Ok(c.graph.normal(c.dtype().wide(), c.shape()) * c.term("std")? + c.term("mean")?)),
    ),
    ("uniform", One(|c| Ok(uniform(c) * (c.wide("to")? - c.wide("from")?) + c.wide("from")?))),
    ("exponential", One(|c| Ok(-(-uniform(c)).log1p().clamp_max(-f64::from(f32::MIN_POSITIVE)) / c.term("lambd")?))),
    ("bernoulli", One(|c| Ok(uniform(c).lt(c.tensor(if c.has("p") { "p" } else { "self" })?)))),
    ("randint randint_like", One(randint)),
    ("randperm", One(|c| Ok(c.graph.randperm(c.size("n")?)))),
    ("multinomial", One(multinomial)),
    ("native_dropout", Many(dropout)),
    ("native_dropout_backward", One(|c| Ok(c.tensor("mask")?.if_else(c.wide("grad_output")? * c.term("scale")?, 0)))),
];

fn arange<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let dtype = if c.dtype().is_float() { DType::F64 } else { DType::I64 };
    let mut values = c.graph.arange(c.shape()[0]);
    if c.has("step") && c.literal("step") != Some(1.0) {
        values = values.cast(dtype) * c.tensor("step")?.cast(dtype);
    }
    if c.has("start") && c.literal("start") != Some(0.0) {
        values = values.cast(dtype) + c.tensor("start")?.cast(dtype);
    }
    Ok(values)
}

fn uniform<'g>(c: &Call<'g>) -> Tensor<'g> {
    c.graph.uniform(if c.dtype() == DType::F64 { DType::F64 } else { DType::F32 }, c.shape())
}

fn randint<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let bound =
        |name| Ok(c.optional(name).map_or(Term::of(c.int(name).unwrap_or(0)), |live| Term::of(live.cast(DType::I64))));
    Ok(c.graph.randint(bound("low")?, bound("high")?, c.shape()))
}

fn multinomial<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let count = c.size("num_samples")?;
    Ok(if c.flag("replacement")? { c.x()?.multinomial_with_replacement(count) } else { c.x()?.multinomial(count) })
}

fn dropout<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    let p = if c.literal("train") == Some(0.0) { 0.0 } else { c.float("p")? };
    let is_kept = c.graph.uniform(DType::F32, c.shape()).ge(p);
    Ok(vec![is_kept.if_else(c.wide("input")? * if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 }, 0), is_kept])
}
