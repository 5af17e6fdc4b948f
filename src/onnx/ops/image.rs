//! Sampling at a grid, and moving between channels and pixels.

use super::InputUse::{Copied, Data, DecidesShape};
use super::shape::sizes;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::DType;
use crate::graph::{GridPadding, Interpolation, Mistake, Recorded, Tensor};
use crate::onnx::call::missing_attribute;

pub(super) const OPERATORS: &[Operator] = &[
    op("GridSample", &[Data, Data], &["align_corners", "mode", "padding_mode"], grid_sample).with_choices(&[
        ("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"]),
        ("padding_mode", &["zeros", "border", "reflection"]),
    ]),
    op("AffineGrid", &[Data, DecidesShape], &["align_corners"], |c| {
        one(c.input(0)?.affine_grid(sizes(&c.known_integers(1)?)?, c.flag("align_corners", false)?))
    }),
    op("DepthToSpace", &[Copied], &["blocksize", "mode"], |c| {
        let (mut x, block) = images_and_block(c)?;
        let area = block.saturating_mul(block);
        if c.choice("mode")? == "DCR" && x.size(1).is_multiple_of(area) {
            x = interleave_channels(x, area)?;
        }
        one(x.pixel_shuffle(block))
    })
    .with_choices(ORDERS),
    op("SpaceToDepth", &[Copied], &["blocksize", "mode"], |c| {
        let (x, block) = images_and_block(c)?;
        let result = x.pixel_unshuffle(block);
        one(if c.choice("mode")? == "DCR" && x.size(1) > 0 { interleave_channels(result, x.size(1))? } else { result })
    })
    .with_choices(ORDERS),
];

/// `CRD` is PyTorch's order, in which the pixels of a block are neighbouring channels.
const ORDERS: &[(&str, &[&str])] = &[("mode", &["DCR", "CRD"])];

fn images_and_block<'g>(c: &NodeContext<'_, 'g>) -> Recorded<(Tensor<'g>, usize)> {
    let x = c.input(0)?;
    match c.int("blocksize")?.ok_or_else(|| missing_attribute("blocksize"))? {
        _ if x.ndim() != 4 => Err(Mistake::shape("`[batch, channels, height, width]`", &x.dims()?)),
        block @ 1.. => Ok((x, block as usize)),
        block => Err(Mistake::argument(format!("the blocksize {block} is not positive"))),
    }
}

/// Cuts the channels into `groups`, and takes one from each in turn.
fn interleave_channels(x: Tensor<'_>, groups: usize) -> Recorded<Tensor<'_>> {
    let dims = x.dims()?;
    x.unflatten(1, (groups, dims[1] / groups)).transpose(1, 2).reshape_to(&dims)
}

fn grid_sample<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let grid = c.float_input(1)?;
    let mode = match c.choice("mode")? {
        "nearest" => Interpolation::Nearest,
        "cubic" | "bicubic" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let padding = match c.choice("padding_mode")? {
        "border" => GridPadding::Border,
        "reflection" => GridPadding::Reflection,
        _ => GridPadding::Zeros,
    };
    // The two types may differ.
    let common = if grid.dtype() == DType::F64 { DType::F64 } else { x.dtype().wide() };
    one(x.cast(common).grid_sample(grid.cast(common), mode, padding, c.flag("align_corners", false)?).cast(x.dtype()))
}
