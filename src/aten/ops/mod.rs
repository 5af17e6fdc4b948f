//! ATen's ops as compositions, by topic.
//!
//! One function lowers all overloads of an op, its in-place form and its `out=` form. It gives the results in any type and
//! shape that convert to PyTorch's. An op that is missing here is decomposed by PyTorch, or runs PyTorch's own kernel.

mod activation;
mod bits;
mod create;
mod distance;
mod elementwise;
mod image;
mod index;
mod linear;
mod loss;
mod norm;
mod random;
mod reduce;
mod sequence;
mod shape;

use std::collections::HashMap;
use std::sync::LazyLock;

use super::call::Call;
use crate::graph::{Recorded, Tensor};

/// The lowering of an op with one result, or with any number.
#[derive(Clone, Copy)]
enum Lower {
    One(for<'g> fn(&Call<'g>) -> Recorded<Tensor<'g>>),
    Many(for<'g> fn(&Call<'g>) -> Recorded<Vec<Tensor<'g>>>),
}

/// The names of some ops, with spaces between them, and their lowering.
type OpTable = &'static [(&'static str, Lower)];

static OPS: LazyLock<HashMap<&str, Lower>> = LazyLock::new(|| {
    let tables = [
        activation::OPS,
        bits::OPS,
        create::OPS,
        distance::OPS,
        elementwise::OPS,
        image::OPS,
        index::OPS,
        linear::OPS,
        loss::OPS,
        norm::OPS,
        random::OPS,
        reduce::OPS,
        sequence::OPS,
        shape::OPS,
    ];
    let entries = tables.into_iter().flatten();
    entries.flat_map(|&(names, lower)| names.split_whitespace().map(move |name| (name, lower))).collect()
});

/// The names of the ATen ops that have a lowering.
pub fn lowered_ops() -> Vec<&'static str> {
    OPS.keys().copied().collect()
}

pub(super) fn find<'g>(name: &str) -> Option<impl Fn(&Call<'g>) -> Recorded<Vec<Tensor<'g>>> + use<'g>> {
    let lower = *OPS.get(name)?;
    Some(move |call: &Call<'g>| match lower {
        Lower::One(lower) => Ok(vec![lower(call)?]),
        Lower::Many(lower) => lower(call),
    })
}

/// `x`, which has one axis, in a shape that broadcasts along `axis` of a tensor with `rank` axes.
fn along_axis(x: Tensor<'_>, axis: usize, rank: usize) -> Tensor<'_> {
    x.reshape(Vec::from_iter((0..rank).map(|each| if each == axis { x.numel() } else { 1 })))
}
