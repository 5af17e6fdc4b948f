//! `Col2Im`, the inverse of cutting an image into overlapping blocks.

use super::InputUse::{Data, DecidesShape};
use super::shape::sizes;
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, shape};
use crate::graph::Mistake;

pub(super) const OPERATORS: &[Operator] =
    &[op("Col2Im", &[Data, DecidesShape, DecidesShape], &["dilations", "pads", "strides"], col2im)];

/// Adds blocks into an image, as PyTorch's `fold` does.
fn col2im<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let image = sizes(&c.known_integers(1)?)?;
    let rank = image.len();
    let setting = |name, given: Option<&[i64]>, count: usize, least: i64| match given {
        None => Ok(vec![least; count]),
        Some(list) if list.len() == count && list.iter().all(|size| (least..1 << 30).contains(size)) => {
            Ok(list.to_vec())
        }
        Some(_) => Err(Mistake::argument(format!("{name} must be {count} numbers from {least} to 2^30"))),
    };
    let block = setting("the block's shape", Some(&c.known_integers(2)?), rank, 1)?;
    let dilations = setting("dilations", c.ints("dilations")?, rank, 1)?;
    let strides = setting("strides", c.ints("strides")?, rank, 1)?;
    let pads = setting("pads", c.ints("pads")?, 2 * rank, 0)?;
    let pixels = c.graph.zeros(DType::Bool, &image[..]).dims().map(|dims| shape::count(&dims))?;
    // The pixel of each element of a block, in each block. One more pixel takes all that falls into the padding.
    let mut targets = c.graph.zeros(DType::I64, [1, 1]);
    for axis in 0..rank {
        let size = image[axis] as i64;
        let room = size + pads[axis] + pads[rank + axis] - dilations[axis] * (block[axis] - 1) - 1;
        let blocks = (room.div_euclid(strides[axis]) + 1).max(0) as usize;
        let offsets = (c.graph.arange(block[axis] as usize) * dilations[axis] - pads[axis]).reshape((-1, 1, 1));
        let positions = offsets + c.graph.arange(blocks) * strides[axis];
        let outer = targets.unsqueeze(1).unsqueeze(3);
        let inner = (outer.lt(0) | positions.lt(0) | positions.ge(size)).if_else(-1, outer * size + positions);
        let dims = inner.dims()?;
        targets = inner.reshape_to(&[dims[0] * dims[1], dims[2] * dims[3]])?;
    }
    let [elements, blocks] = [0, 1].map(|axis| targets.size(axis));
    if x.ndim() != 3 || !x.size(1).is_multiple_of(elements) || x.size(2) != blocks {
        return Err(Mistake::shape(format!("`[batch, channels * {elements}, {blocks}]`"), &x.dims()?));
    }
    let leading = [x.size(0), x.size(1) / elements];
    let columns = x.reshape_to(&[leading[0], leading[1], elements * blocks])?;
    let targets = targets.lt(0).if_else(pixels as i64, targets).flatten(0);
    let sums = c.graph.zeros(x.dtype(), [leading[0], leading[1], pixels + 1]).index_add(2, targets, columns);
    one(sums.narrow(2, 0, pixels).reshape_to(&[&leading, &image[..]].concat())?)
}
