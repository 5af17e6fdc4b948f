//! Operators that rearrange, join, cut and pad.

use super::InputUse::{Copied, Data, DecidesShape, NoGradient, Variadic};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::{DType, Value, shape};
use crate::graph::{Mistake, PadMode, Recorded, Tensor};
use crate::onnx::call::missing_attribute;
use crate::onnx::file::GradientStop;

pub(super) const OPERATORS: &[Operator] = &[
    op("Identity", &[Copied], &[], |c| {
        one(if c.node.gradient_stop == Some(GradientStop::All) { c.input(0)?.detach() } else { c.input(0)? })
    })
    .identity(),
    op("Reshape", &[Copied, DecidesShape], &["allowzero"], reshape),
    op("Flatten", &[Copied], &["axis"], |c| {
        let x = c.input(0)?;
        let dims = c.dtype_and_shape(0)?.1;
        let axis = if c.int("axis")?.unwrap_or(1) == dims.len() as i64 { dims.len() } else { c.axis(x, 1)? };
        one(x.reshape_to(&[shape::count(&dims[..axis]), shape::count(&dims[axis..])])?)
    }),
    op("Squeeze", &[Copied, DecidesShape], &["axes"], squeeze),
    op("Unsqueeze", &[Copied, DecidesShape], &["axes"], |c| {
        let x = c.input(0)?;
        let given = c.input_or_ints("axes", 1)?.ok_or_else(|| missing_attribute("axes"))?;
        let mut added = axes(&given, x.ndim() + given.len())?;
        added.sort_unstable();
        one(x.reshape_to(&added.into_iter().fold(x.shape(), |mut dims, axis| {
            dims.insert(axis, 1);
            dims
        }))?)
    }),
    op("Transpose", &[Copied], &["perm"], |c| {
        let x = c.input(0)?;
        one(x.permute(c.ints("perm")?.map_or_else(|| (0..x.ndim() as i64).rev().collect(), <[_]>::to_vec)))
    }),
    op("Expand", &[Data, DecidesShape], &[], |c| {
        let x = c.input(0)?;
        let wanted = sizes(&c.known_integers(1)?)?;
        one(x.expand_to(&shape::broadcast(&x.dims()?, &wanted).unwrap_or(wanted.into()))?)
    }),
    op("Tile", &[Data, DecidesShape], &[], tile),
    op("Concat", &[Variadic], &["axis"], |c| {
        let inputs = c.all_inputs()?;
        // Only mixed precision lets the types differ.
        let dtype = inputs[0].dtype();
        let dtype = if inputs.iter().all(|part| part.dtype() == dtype) { dtype } else { DType::F32 };
        let parts: Vec<_> = inputs.iter().map(|part| part.cast(dtype)).collect();
        one(c.graph.concat(&parts, c.axis(inputs[0], 1)?))
    }),
    op("Split", &[Data, DecidesShape], &["axis", "split", "num_outputs"], split),
    op("Slice", &[Data, DecidesShape, DecidesShape, DecidesShape, DecidesShape], &["starts", "ends", "axes"], slice),
    op("Pad", &[Data, DecidesShape, NoGradient, DecidesShape], &["mode", "pads", "value"], pad)
        .with_choices(&[("mode", &["constant", "reflect", "edge", "wrap"])]),
    op("Trilu", &[Data, NoGradient], &["upper"], |c| {
        let x = c.input(0)?;
        let diagonal =
            c.optional_input(1)?.map_or(Ok(c.graph.zeros(DType::I64, [])), |k| k.as_indices()?.reshape_to(&[]))?;
        let above = x.positions(x.axis(-1)?)? - x.positions(x.axis(-2)?)?;
        one(x.masked_fill(if c.flag("upper", true)? { above.lt(diagonal) } else { above.gt(diagonal) }, 0))
    }),
];

pub(super) fn sizes(given: &[i64]) -> Recorded<Vec<usize>> {
    let sizes = within_max_rank(given)?.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<_>>();
    sizes.ok_or_else(|| Mistake::argument(format!("{given:?} holds a negative size")))
}

/// Checks that a list with one number for each axis is not longer than `MAX_RANK`.
pub(super) fn within_max_rank(given: &[i64]) -> Recorded<&[i64]> {
    if given.len() > shape::MAX_RANK {
        return Err(Mistake::argument(format!("{} axes pass the limit of {}", given.len(), shape::MAX_RANK)));
    }
    Ok(given)
}

/// Resolves axes that may count from the end. None may repeat.
pub(super) fn axes(given: &[i64], rank: usize) -> Recorded<Vec<usize>> {
    let rank = rank as i64;
    let mut resolved = Vec::new();
    for &axis in within_max_rank(given)? {
        if !(-rank..rank).contains(&axis) || resolved.contains(&(axis.rem_euclid(rank) as usize)) {
            return Err(Mistake::argument(format!("{given:?} are not different axes among {rank}")));
        }
        resolved.push(axis.rem_euclid(rank) as usize);
    }
    Ok(resolved)
}

fn reshape<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let given = c.known_integers(1)?;
    let zero_copies_size = !c.flag("allowzero", false)?;
    let size = |(axis, &size): (usize, &i64)| if size == 0 && zero_copies_size { x.size(axis) as i64 } else { size };
    one(x.reshape(within_max_rank(&given)?.iter().enumerate().map(size).collect::<Vec<_>>()))
}

fn squeeze<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let dims = c.dtype_and_shape(0)?.1;
    let mut removed = match c.input_or_ints("axes", 1)? {
        Some(given) => axes(&given, dims.len())?,
        None => (0..dims.len()).filter(|&axis| dims[axis] == 1).collect(),
    };
    removed.sort_unstable();
    one(removed.into_iter().rev().fold(x, Tensor::squeeze))
}

fn tile<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut x = c.input(0)?;
    let repeats = sizes(&c.known_integers(1)?)?;
    if repeats.len() != x.ndim() {
        return Err(Mistake::shape(format!("one axis for each of the repeats {repeats:?}"), &x.dims()?));
    }
    for (axis, count) in repeats.into_iter().enumerate().filter(|&(_, count)| count != 1) {
        let dims = x.dims()?;
        let copies = x.unsqueeze(axis).expand_to(&[&dims[..axis], &[count], &dims[axis..]].concat())?;
        x = copies.reshape_to(&[&dims[..axis], &[count * dims[axis]], &dims[axis + 1..]].concat())?;
    }
    one(x)
}

fn split<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.input(0)?;
    let count = c.node.outputs.len();
    let axis = c.axis(x, 0)?;
    let total = x.size(axis) as i64;
    let part_len = x.size(axis).div_ceil(count) as i64;
    let even = || (0..count as i64).map(|part| (total - part * part_len).clamp(0, part_len)).collect();
    let lengths = c.input_or_ints("split", 1)?.filter(|lengths| !lengths.is_empty()).unwrap_or_else(even);
    if lengths.len() != count || c.int("num_outputs")?.is_some_and(|stated| stated != count as i64) {
        return Err(Mistake::argument(format!("it has {count} outputs, and asks for another number of parts")));
    }
    Ok(x.split(lengths, axis))
}

fn slice<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut x = c.input(0)?;
    let starts = c.input_or_ints("starts", 1)?.ok_or_else(|| missing_attribute("starts"))?;
    let ends = c.input_or_ints("ends", 2)?.ok_or_else(|| missing_attribute("ends"))?;
    let sliced_axes =
        axes(&c.input_or_ints("axes", 3)?.unwrap_or_else(|| (0..starts.len() as i64).collect()), x.ndim())?;
    let steps = c.input_or_ints("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    if [&starts, &ends, &steps].iter().any(|list| list.len() != sliced_axes.len()) || steps.contains(&0) {
        return Err(Mistake::argument("each axis needs one start, one end, and one step that is not 0"));
    }
    for (index, axis) in sliced_axes.into_iter().enumerate() {
        let size = x.size(axis) as i64;
        let step = steps[index];
        let [start, end] = [starts[index], ends[index]].map(|bound| if bound < 0 { bound + size } else { bound });
        let (start, span) = match step {
            _ if size == 0 => (0, 0),
            1.. => (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size)),
            _ => (start.clamp(0, size - 1), start.clamp(0, size - 1) - end.clamp(-1, size - 1)),
        };
        x = x.strided(axis, start as usize, (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize, step)?;
    }
    one(x)
}

fn pad<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut x = c.input(0)?;
    let mode = c.choice("mode")?;
    let pads = c.input_or_ints("pads", 1)?.ok_or_else(|| missing_attribute("pads"))?;
    let padded_axes = axes(&c.input_or_ints("axes", 3)?.unwrap_or_else(|| (0..x.ndim() as i64).collect()), x.ndim())?;
    if pads.len() != 2 * padded_axes.len() || pads.iter().any(|pad| pad.unsigned_abs() > 1 << shape::POSITION_BITS) {
        return Err(Mistake::argument(format!("the pads are not two sizes for each of {} axes", padded_axes.len())));
    }
    let value = match c.optional_input_like(2, x)?.filter(|value| value.numel() > 0) {
        Some(value) => value.reshape_to(&[])?,
        None => c.graph.literal(Value::Float(c.float_or("value", 0.0)?), x.dtype(), &[])?,
    };
    for (index, &axis) in padded_axes.iter().enumerate() {
        let size = x.size(axis) as i64;
        let before = pads[index];
        let after = pads[padded_axes.len() + index];
        let total = size + before + after;
        let kept = size + before.min(0) + after.min(0);
        if total < 0 || (mode != "constant" && kept < 1 && total != kept) {
            return Err(Mistake::shape(format!("enough of axis {axis} for pads of {before} and {after}"), &x.dims()?));
        }
        // A negative pad crops, and cropping comes before padding.
        let cropped = x.strided(axis, (-before).max(0) as usize, kept.max(0) as usize, 1)?;
        let before = before.clamp(0, total);
        let [before, after] = [before, total - before - kept.max(0)].map(|amount| amount as usize);
        x = match mode {
            _ if total == kept => cropped,
            "constant" => cropped.pad(axis, before, after, value),
            "edge" => cropped.padded(axis, before, after, PadMode::Replicate)?,
            "wrap" => cropped.padded(axis, before, after, PadMode::Circular)?,
            _ => cropped.padded(axis, before, after, PadMode::Reflect)?,
        };
    }
    one(x)
}
