//! Pooling. A case that Refrain's own pools cannot express is computed one axis at a time.

use super::InputUse::Data;
use super::reduce::extreme_value;
use super::window::{AUTO_PAD, AxisWindows, align_to_axis};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::shape;
use crate::graph::{Mistake, Pooling, Recorded, Tensor};
use crate::onnx::call::missing_attribute;

pub(super) const OPERATORS: &[Operator] = &[
    op(
        "MaxPool",
        &[Data],
        &["auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order", "strides"],
        max,
    )
    .with_choices(AUTO_PAD),
    op(
        "AveragePool",
        &[Data],
        &["auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"],
        mean,
    )
    .with_choices(AUTO_PAD),
    op("GlobalAveragePool", &[Data], &[], |c| one(c.float_input(0)?.mean_keepdim(spatial_axes(c)?))),
    op("GlobalMaxPool", &[Data], &[], |c| one(c.input(0)?.amax_keepdim(spatial_axes(c)?))),
];

fn spatial_axes(c: &NodeContext<'_, '_>) -> Recorded<Vec<usize>> {
    match c.dtype_and_shape(0)?.1 {
        dims if dims.len() < 2 => Err(Mistake::shape("a batch and channels", &dims)),
        dims => Ok(Vec::from_iter(2..dims.len())),
    }
}

/// The windows along each axis, and the equivalent built-in pool if there is one.
fn windows(c: &NodeContext<'_, '_>) -> Recorded<(Vec<AxisWindows>, Option<Pooling>)> {
    let (dtype, dims) = c.dtype_and_shape(0)?;
    let axes = AxisWindows::of(c, &dims, c.ints("kernel_shape")?.ok_or_else(|| missing_attribute("kernel_shape"))?)?;
    let per_axis = |setting: fn(&AxisWindows) -> i64| axes.iter().map(setting).collect();
    let is_plain = |axis: &AxisWindows| axis.before == axis.after && 2 * axis.before <= axis.kernel_size as i64;
    let native = Pooling {
        dilation: per_axis(|axis| axis.dilation),
        ceil_mode: c.flag("ceil_mode", false)? && c.choice("auto_pad")? == "NOTSET",
        counts_padding: c.flag("count_include_pad", false)?,
        ..Pooling::new(
            axes.len(),
            per_axis(|axis| axis.kernel_size as i64),
            per_axis(|axis| axis.stride),
            per_axis(|axis| axis.before),
        )
    };
    let fits = dtype.is_float() && axes.len() <= 3 && axes.iter().all(is_plain);
    Ok((axes, fits.then_some(native)))
}

fn mean<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let (axes, native) = windows(c)?;
    if let Some(native) = native {
        return one(native.mean(c.input(0)?)?);
    }
    one(c.input(0)?.widened(|x| {
        (2..).zip(axes).try_fold(x, |x, (axis, windows)| {
            let counted = match c.flag("count_include_pad", false)? {
                true => windows.positions(c.graph).lt(windows.size + windows.after),
                false => windows.inside(c.graph),
            };
            Ok(windows.unfold(x, axis)?.sum(axis + 1) / align_to_axis(counted.sum(1).cast(x.dtype()), x, axis))
        })
    })?)
}

fn max<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let (axes, native) = windows(c)?;
    let mut x = c.input(0)?;
    let graph = c.graph;
    let is_column_major = c.flag("storage_order", false)?;
    if let Some(native) = native.filter(|_| !is_column_major || !c.node.has_output(1)) {
        let mut outputs = vec![native.max(x)?];
        if c.node.has_output(1) {
            let plane_starts = (2..x.ndim()).fold(indices(x, false)?, |indices, axis| indices.narrow(axis, 0, 1));
            outputs.push(plane_starts + native.argmax(x)?);
        }
        return Ok(outputs);
    }
    let mut indices = indices(x, is_column_major)?;
    let lowest = graph.literal(extreme_value(x.dtype(), false), x.dtype(), &[])?;
    // From the last axis to the first, so that the first of equal maxima wins.
    for (axis, windows) in axes.into_iter().enumerate().rev().map(|(index, windows)| (2 + index, windows)) {
        // A window element in the padding is replaced by the window's first element inside the input.
        let inside = windows.inside(graph);
        let positions = windows.positions(graph);
        let positions = inside.if_else(positions, inside.if_else(positions, windows.size).amin_keepdim(1));
        let window_elements = windows.take(x, axis, positions)?;
        let argmax = window_elements.argmax_keepdim(axis + 1);
        indices = windows.take(indices, axis, positions)?.gather_unchecked(axis + 1, argmax)?.squeeze(axis + 1);
        x = align_to_axis(inside.any(1), x, axis)
            .if_else(window_elements.gather_unchecked(axis + 1, argmax)?.squeeze(axis + 1), lowest);
    }
    Ok(vec![x, indices])
}

/// Each element's flat index in `x`, for the `Indices` output. With `is_column_major`, the spatial axes count in
/// reverse order.
fn indices(x: Tensor<'_>, is_column_major: bool) -> Recorded<Tensor<'_>> {
    let mut dims = x.dims()?;
    let mut order = Vec::from_iter(0..x.ndim());
    if is_column_major {
        dims[2..].reverse();
        order[2..].reverse();
    }
    Ok(x.graph().arange(shape::count(&dims)).reshape_to(&dims)?.permute(order))
}
