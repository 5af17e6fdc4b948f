//! Copies, fills and ranges. The result's type and shape say the rest.

use super::Lower::One;
use super::OpTable;
use crate::aten::call::Call;
use crate::base::{DType, HostTensor};
use crate::graph::{Recorded, Tensor};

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
    ("linspace", One(linspace)),
    ("eye", One(|c| Ok(c.graph.arange(c.shape()[0]).unsqueeze(1).eq(c.graph.arange(c.shape()[1]))))),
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

/// For integers, the ends are truncated first.
fn linspace<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let end = |name| if c.dtype().is_float() { c.tensor(name) } else { c.wide(name) };
    Ok(c.graph.linspace(c.dtype(), end("start")?, end("end")?, c.size("steps")?))
}
