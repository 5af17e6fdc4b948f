//! Ops that copy elements to other places. Views never get here: they are the strides of operands.

use super::Lower::One;
use super::OpTable;
use crate::aten::call::{Call, at_least_1d};
use crate::aten::strided::with_slice;
use crate::graph::{PadMode, Recorded, Tensor};

pub(super) const OPS: OpTable = &[
    ("cat", One(cat)),
    ("stack", One(|c| Ok(c.graph.stack(&parts(c)?, c.int("dim")?)))),
    ("flip", One(|c| Ok(at_least_1d(c.x()?).flip(c.ints("dims")?)))),
    ("roll", One(roll)),
    ("repeat", One(|c| Ok(c.x()?.repeat(Vec::from_iter(c.ints("repeats")?.into_iter().map(|count| count as usize)))))),
    ("tril", One(|c| Ok(c.x()?.tril(c.int("diagonal")?)))),
    ("triu", One(|c| Ok(c.x()?.triu(c.int("diagonal")?)))),
    ("pixel_shuffle", One(|c| Ok(c.x()?.pixel_shuffle(c.size("upscale_factor")?)))),
    ("pixel_unshuffle", One(|c| Ok(c.x()?.pixel_unshuffle(c.size("downscale_factor")?)))),
    ("constant_pad_nd", One(|c| pad(c, c.x()?, "pad"))),
    ("reflection_pad1d reflection_pad2d reflection_pad3d", One(|c| pad(c, c.x()?, "padding"))),
    ("replication_pad1d replication_pad2d replication_pad3d", One(|c| pad(c, c.x()?, "padding"))),
    ("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward", One(pad_backward)),
    ("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward", One(pad_backward)),
    ("slice_scatter", One(|c| into_slice(c, c.x()?, c.tensor("src")?, c.int("start").unwrap_or(0)))),
    ("select_scatter", One(|c| into_slice(c, c.x()?, c.tensor("src")?.unsqueeze(c.int("dim")?), c.int("index")?))),
    ("slice_backward", One(|c| slice_backward(c, c.tensor("grad_output")?, c.int("start")?))),
    ("select_backward", One(|c| slice_backward(c, c.tensor("grad_output")?.unsqueeze(c.int("dim")?), c.int("index")?))),
    ("unfold_backward", One(unfold_backward)),
    ("im2col", One(|c| patches(c, c.x()?))),
    ("col2im", One(|c| c.gradient(c.graph.zeros(c.dtype(), c.shape()), c.x()?, &|x| patches(c, x)))),
];

fn parts<'g>(c: &Call<'g>) -> Recorded<Vec<Tensor<'g>>> {
    Ok(c.tensors("tensors")?.into_iter().map(|part| part.cast(c.dtype())).collect())
}

fn cat<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    // PyTorch lets a tensor of shape `[0]` stand among those of any rank.
    let parts = Vec::from_iter(parts(c)?.into_iter().filter(|part| part.numel() > 0));
    Ok(c.graph.concat(&parts, c.int("dim")?))
}

fn roll<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let axes = c.ints("dims")?;
    Ok(if axes.is_empty() {
        c.x()?.flatten(0).roll(c.ints("shifts")?, 0)
    } else {
        c.x()?.roll(c.ints("shifts")?, axes)
    })
}

/// The margins come in pairs, from the last axis on. A negative one crops.
fn pad<'g>(c: &Call<'g>, mut x: Tensor<'g>, margins: &str) -> Recorded<Tensor<'g>> {
    for (pair, axis) in c.ints(margins)?.chunks(2).zip((0..x.ndim()).rev()) {
        let [before, after] = [pair[0], pair[1]].map(|margin| margin.max(0) as usize);
        x = match c.op {
            "constant_pad_nd" => x.pad(axis, before, after, c.tensor("value")?.cast(x.dtype())),
            op if op.starts_with("reflection") => x.padded(axis, before, after, PadMode::Reflect)?,
            _ => x.padded(axis, before, after, PadMode::Replicate)?,
        };
        x = x.slice(axis, (-pair[0]).max(0)..x.size(axis) as i64 + pair[1].min(0));
    }
    Ok(x)
}

fn pad_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    c.gradient(c.x()?, c.tensor("grad_output")?, &|x| pad(c, x, "padding"))
}

/// The position that a slice's `start` means on an axis of `size`.
fn first_position(start: i64, size: usize) -> usize {
    (if start < 0 { start.saturating_add(size as i64).max(0) } else { start } as usize).min(size)
}

fn into_slice<'g>(c: &Call<'g>, base: Tensor<'g>, part: Tensor<'g>, start: i64) -> Recorded<Tensor<'g>> {
    let axis = base.axis(c.int("dim")?)?;
    if part.numel() == 0 {
        return Ok(base);
    }
    with_slice(base, axis, first_position(start, base.size(axis)), c.size("step").unwrap_or(1), part.cast(base.dtype()))
}

fn slice_backward<'g>(c: &Call<'g>, gradient: Tensor<'g>, start: i64) -> Recorded<Tensor<'g>> {
    into_slice(c, c.graph.zeros(c.dtype(), c.shape()), gradient, start)
}

fn unfold_backward<'g>(c: &Call<'g>) -> Recorded<Tensor<'g>> {
    let input = at_least_1d(c.graph.zeros(c.dtype(), c.shape()));
    c.gradient(input, c.tensor("grad_in")?, &|x| Ok(x.unfold(c.int("dim")?, c.size("size")?, c.size("step")?)))
}

/// Images `[.., channels, height, width]` as `[.., channels * elements of a patch, patches]`.
fn patches<'g>(c: &Call<'g>, mut x: Tensor<'g>) -> Recorded<Tensor<'g>> {
    let height = x.ndim() - 2;
    for side in 0..2 {
        let setting = |name| Ok(c.ints(name)?.into_iter().cycle().nth(side).unwrap_or(1) as usize);
        let dilation = setting("dilation")?;
        x = x.pad(height + side, setting("padding")?, setting("padding")?, 0);
        x = x.unfold(height + side, dilation * (setting("kernel_size")? - 1) + 1, setting("stride")?);
        x = x.slice_step(-1, .., dilation);
    }
    let x = x.permute(Vec::from_iter((0..height).chain([height + 2, height + 3, height, height + 1]))).flatten(-2);
    let dims = x.dims()?;
    x.reshape_to(&[&dims[..height - 1], &[dims[height - 1] * dims[height] * dims[height + 1], x.size(-1)]].concat())
}
