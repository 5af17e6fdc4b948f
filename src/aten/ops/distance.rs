//! The p-norm distances between rows. The differences of all pairs are never stored, since they fuse with the sums.

use super::Lower::One;
use super::OpTable;
use crate::aten::call::Call;
use crate::graph::{Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("_cdist_forward", One(|c| distances(c, differences(c, ["x1", "x2"])?))),
    ("_cdist_backward", One(between_sets_backward)),
    ("_pdist_forward", One(within_one_set)),
    ("_pdist_backward", One(within_one_set_backward)),
];

/// `[.., rows of the first, rows of the second, features]`
fn differences<'g>(c: &Call<'g>, [first, second]: [&str; 2]) -> Recorded<Tensor<'g>> {
    Ok(c.wide(first)?.unsqueeze(-2) - c.wide(second)?.unsqueeze(-3))
}

fn distances<'g>(c: &Call<'g>, differences: Tensor<'g>) -> Recorded<Tensor<'g>> {
    Ok(if differences.size(-1) == 0 { differences.sum(-1) } else { differences.norm(c.float("p")?, -1) })
}

/// It depends on the version of PyTorch.
fn gradient_name(c: &Call<'_>) -> &'static str {
    if c.has("grad") { "grad" } else { "grad_output" }
}

/// The gradient of the first set of rows. Where a distance has no derivative, it gives 0.
fn backward<'g>(
    c: &Call<'g>,
    differences: Tensor<'g>,
    distances: Tensor<'g>,
    gradient: Tensor<'g>,
) -> Recorded<Tensor<'g>> {
    let pairs = &differences.dims()?[..differences.ndim() - 1];
    let [distances, gradient] = [distances, gradient].map(|x| x.reshape(pairs).unsqueeze(-1));
    let slopes = match c.float("p")? {
        0.0 => differences.zeros_like(),
        1.0 => differences.sign(),
        f64::INFINITY => differences.abs().eq(distances).if_else(differences.sign(), 0),
        p => differences.eq(0).if_else(0, differences.sign() * (differences.abs() / distances).pow(p - 1.0)),
    };
    Ok((slopes * gradient).sum(-2))
}

fn between_sets_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    if c.tensor(gradient_name(c))?.numel() == 0 {
        return Ok(c.graph.zeros(c.dtype(), []));
    }
    backward(c, differences(c, ["x1", "x2"])?, c.wide("cdist")?, c.wide(gradient_name(c))?)
}

/// The position of the pair `(row, row + 1)` in the list of all pairs `(i, j)` with `i < j`.
fn first_pair(row: Tensor<'_>, rows: usize) -> Tensor<'_> {
    (row * (-row + (2 * rows as i64 - 1))).floor_divide(2)
}

fn within_one_set<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let x = c.wide("self")?;
    let pairs = c.graph.arange(c.shape()[0]);
    let first = first_pair(c.graph.arange(x.size(0)), x.size(0)).searchsorted(pairs, true) - 1;
    let second = first + 1 + pairs - first_pair(first, x.size(0));
    distances(c, x.gather_unchecked(0, first)? - x.gather_unchecked(0, second)?)
}

fn within_one_set_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let count = c.shape()[0];
    if count < 2 {
        return Ok(c.graph.zeros(c.dtype(), []));
    }
    let rows = c.graph.arange(count);
    let [first, second] = [rows.unsqueeze(1).minimum(rows), rows.unsqueeze(1).maximum(rows)];
    let pairs = (first_pair(first, count) + second - first - 1).flatten(0);
    let square = |name| Ok(first.eq(second).flatten(0).if_else(0, c.wide(name)?.gather_unchecked(0, pairs)?));
    backward(c, differences(c, ["self", "self"])?, square("pdist")?, square(gradient_name(c))?)
}
