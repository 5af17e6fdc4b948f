//! Pools. What Refrain's own cannot do is done one axis at a time.

use super::Slot::Data;
use super::reduce::limit;
use super::window::{Windows, aligned};
use super::{Call, Operator, Outputs, one, op};
use crate::base::shape;
use crate::graph::{Mistake, Pooling, Recorded, Tensor};
use crate::onnx::call::absent;

pub(super) const OPERATORS: &[Operator] = &[
    op(
        "MaxPool",
        &[Data],
        &["auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order", "strides"],
        max,
    ),
    op(
        "AveragePool",
        &[Data],
        &["auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"],
        mean,
    ),
    op("GlobalAveragePool", &[Data], &[], |c| match c.floats(0)? {
        x if x.ndim() < 2 => Err(Mistake::shape("a batch and channels", &x.dims()?)),
        x => one(x.mean_keepdim(Vec::from_iter(2..x.ndim()))),
    }),
];

/// The windows, and Refrain's own pool if that has the same ones.
fn windows(c: &Call<'_, '_>) -> Recorded<(Vec<Windows>, Option<Pooling>)> {
    let (dtype, dims) = c.kind(0)?;
    let axes = Windows::of(c, &dims, c.ints("kernel_shape")?.ok_or_else(|| absent("kernel_shape"))?)?;
    let each = |setting: fn(&Windows) -> i64| axes.iter().map(setting).collect();
    let is_plain = |axis: &Windows| axis.before == axis.after && 2 * axis.before <= axis.taps as i64;
    let own = Pooling {
        dilation: each(|axis| axis.dilation),
        ceil_mode: c.flag("ceil_mode", false)? && c.word("auto_pad")? == "NOTSET",
        counts_padding: c.flag("count_include_pad", false)?,
        ..Pooling::new(axes.len(), each(|axis| axis.taps as i64), each(|axis| axis.stride), each(|axis| axis.before))
    };
    let fits = dtype.is_float() && axes.len() <= 2 && axes.iter().all(is_plain);
    Ok((axes, fits.then_some(own)))
}

fn mean<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (axes, own) = windows(c)?;
    if let Some(own) = own {
        return one(own.mean(c.input(0)?)?);
    }
    one(c.input(0)?.widened(|x| {
        (2..).zip(axes).try_fold(x, |x, (axis, windows)| {
            let counted = match c.flag("count_include_pad", false)? {
                true => windows.positions(c.graph).lt(windows.size + windows.after),
                false => windows.inside(c.graph),
            };
            Ok(windows.unfold(x, axis)?.sum(axis + 1) / aligned(counted.sum(1).cast(x.dtype()), x, axis))
        })
    })?)
}

fn max<'g>(c: &Call<'_, 'g>) -> Outputs<'g> {
    let (axes, own) = windows(c)?;
    let mut x = c.input(0)?;
    let graph = c.graph;
    if let Some(own) = own.filter(|_| !c.node.gives(1)) {
        return one(own.max(x)?);
    }
    let mut places = places(x, c.flag("storage_order", false)?)?;
    let least = graph.literal(limit(x.dtype(), false), x.dtype(), &[])?;
    // From the last axis to the first, so that the first of equal maxima wins.
    for (axis, windows) in axes.into_iter().enumerate().rev().map(|(place, windows)| (2 + place, windows)) {
        // A tap in the padding repeats the window's first real one.
        let inside = windows.inside(graph);
        let positions = windows.positions(graph);
        let positions = inside.if_else(positions, inside.if_else(positions, windows.size).amin_keepdim(1));
        let all = windows.take(x, axis, positions)?;
        let chosen = all.argmax_keepdim(axis + 1);
        places = windows.take(places, axis, positions)?.pick(axis + 1, chosen)?.squeeze(axis + 1);
        x = aligned(inside.any(1), x, axis).if_else(all.pick(axis + 1, chosen)?.squeeze(axis + 1), least);
    }
    Ok(vec![x, places])
}

/// Each element's position in all of `x`. The axes of a plane may count in the opposite order.
fn places(x: Tensor<'_>, is_column_major: bool) -> Recorded<Tensor<'_>> {
    let mut dims = x.dims()?;
    let mut order = Vec::from_iter(0..x.ndim());
    if is_column_major {
        dims[2..].reverse();
        order[2..].reverse();
    }
    Ok(x.graph().arange(shape::count(&dims)).reshape_to(&dims)?.permute(order))
}
