//! Matrix products.

use super::Lower::One;
use super::OpTable;
use crate::aten::call::Call;
use crate::base::DType;
use crate::graph::{Grouped, GroupedMatmul, Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("mm bmm", One(|c| product(c, "self", "mat2"))),
    ("mv", One(|c| product(c, "self", "vec"))),
    ("dot", One(|c| Ok((c.wide("self")? * c.wide("tensor")?).sum_all()))),
    ("addmm", One(|c| added(c, product(c, "mat1", "mat2")?))),
    ("addmv", One(|c| added(c, product(c, "mat", "vec")?))),
    ("baddbmm", One(|c| added(c, product(c, "batch1", "batch2")?))),
    ("_grouped_mm", One(grouped)),
];

fn product<'g>(c: &Call<'g>, left: &str, right: &str) -> Recorded<Tensor<'g>> {
    Ok(c.tensor(left)?.cast(c.dtype()).matmul(c.tensor(right)?.cast(c.dtype())))
}

/// `beta * self + alpha * product`. A `beta` of 0 leaves out even a NaN.
fn added<'g>(c: &Call<'g>, product: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let scaled = |x: Tensor<'g>, factor| Ok(if c.literal(factor) == Some(1.0) { x } else { x * c.wide(factor)? });
    let product = scaled(product, "alpha")?;
    Ok(if c.literal("beta") == Some(0.0) { product } else { product + scaled(c.x()?, "beta")? })
}

/// A product for each group, whose ends `offs` gives along one axis. Each group multiplies all of that axis under a mask.
fn grouped<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let left = c.x()?;
    let right = c.tensor("mat2")?;
    let Some(ends) = c.optional("offs").map(|ends| ends.cast(DType::I64)) else { return Ok(left.matmul(right)) };
    Ok(match (left.ndim(), right.ndim()) {
        (2, 2) => {
            let op = GroupedMatmul { grouped: Grouped::Terms, precision: c.graph.precision().of_matmuls() };
            c.graph.apply(op, &[left.t(), right, ends.checked_offsets(left.size(1))?])?
        }
        (2, _) => left.grouped_matmul(right, ends),
        _ => right.t().grouped_matmul(left.t(), ends).t(),
    })
}
