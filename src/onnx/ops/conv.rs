//! Convolutions.

use super::InputUse::{Data, Weight};
use super::window::{AUTO_PAD, AxisWindows, align_to_axis, setting};
use super::{NodeContext, Operator, Outputs, one, op};
use crate::base::shape;
use crate::graph::{ConvOptions, Mistake, Recorded, Tensor};

pub(super) const OPERATORS: &[Operator] = &[
    op("Conv", &[Data, Weight, Weight], &["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"], conv)
        .product()
        .with_choices(AUTO_PAD),
    op(
        "ConvTranspose",
        &[Data, Weight, Weight],
        &["auto_pad", "dilations", "group", "kernel_shape", "output_padding", "output_shape", "pads", "strides"],
        conv_transpose,
    )
    .product()
    .with_choices(AUTO_PAD),
];

fn kernel(c: &NodeContext<'_, '_>) -> Recorded<Vec<i64>> {
    let dims = c.dtype_and_shape(1)?.1;
    let kernel: Vec<_> = dims.iter().skip(2).map(|&size| size as i64).collect();
    if c.ints("kernel_shape")?.is_some_and(|stated| *stated != kernel) {
        return Err(Mistake::shape("a weight that ends in the kernel_shape", &dims));
    }
    Ok(kernel)
}

fn groups(c: &NodeContext<'_, '_>) -> Recorded<usize> {
    Ok(c.int("group")?.unwrap_or(1).max(0) as usize)
}

fn with_bias<'g>(c: &NodeContext<'_, 'g>, result: Tensor<'g>) -> Outputs<'g> {
    one(match c.optional_input_like(2, c.input(0)?)? {
        Some(bias) => result + align_to_axis(bias.reshape_to(&[result.size(1)])?.cast(result.dtype()), result, 1),
        None => result,
    })
}

fn conv<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let mut x = c.float_input(0)?;
    let axes = AxisWindows::of(c, &x.dims()?, &kernel(c)?)?;
    let per_axis = |setting: fn(&AxisWindows) -> i64| axes.iter().map(setting).collect::<Vec<_>>();
    let symmetric = per_axis(|axis| axis.before.min(axis.after));
    for (index, axis) in axes.iter().enumerate() {
        x = x.pad(2 + index, (axis.before - symmetric[index]) as usize, (axis.after - symmetric[index]) as usize, 0);
    }
    let options = ConvOptions::new(
        axes.len(),
        per_axis(|axis| axis.stride),
        symmetric,
        per_axis(|axis| axis.dilation),
        groups(c)?,
    );
    with_bias(c, options.apply(x, c.float_input(1)?)?)
}

fn conv_transpose<'g>(c: &NodeContext<'_, 'g>) -> Outputs<'g> {
    let x = c.float_input(0)?;
    let dims = x.dims()?;
    let kernel = AxisWindows::checked_kernel(&dims, &kernel(c)?)?;
    let rank = kernel.len();
    let pads = setting(c, "pads", 2 * rank, 0)?;
    let strides = setting(c, "strides", rank, 1)?;
    let dilations = setting(c, "dilations", rank, 1)?;
    let output_padding = setting(c, "output_padding", rank, 0)?;
    let auto_pad = c.choice("auto_pad")?;
    // Some writers put the batch and the channels first.
    let stated = c.ints("output_shape")?.map(|sizes| if sizes.len() == rank + 2 { &sizes[2..] } else { sizes });
    if stated.is_some_and(|sizes| {
        sizes.len() != rank || sizes.iter().any(|size| !(1..=1 << shape::POSITION_BITS).contains(size))
    }) {
        return Err(Mistake::argument(format!("the output_shape is not a size for each of {rank} axes")));
    }

    let mut padding = Vec::new();
    let mut extra = Vec::new();
    let mut kept = Vec::new();
    for i in 0..rank {
        let input = dims[2 + i] as i64;
        // The size without any padding.
        let full = (input - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1;
        let wanted = stated.map(|sizes| sizes[i]).or(auto_pad.starts_with("SAME").then_some(input * strides[i]));
        let (before, size) = match wanted {
            Some(size) => {
                let total = (full + output_padding[i] - size).max(0);
                (if auto_pad == "SAME_UPPER" { total / 2 } else { total - total / 2 }, size)
            }
            None if auto_pad == "VALID" => (0, full + output_padding[i]),
            None => (pads[i], full + output_padding[i] - pads[i] - pads[rank + i]),
        };
        if size < 1 {
            return Err(Mistake::shape("an input that leaves some output", &dims).advise("use less padding"));
        }
        // The convolution crops as much as its symmetric padding can, and a slice does the rest.
        let after = full - before - size;
        let symmetric = before.min(after + strides[i] - 1).max(0);
        padding.push(symmetric);
        extra.push((symmetric - after).clamp(0, strides[i] - 1));
        kept.push(((before - symmetric) as usize, size as usize));
    }
    let options = ConvOptions::new(rank, strides, padding, dilations, groups(c)?).transposed(extra);
    let mut result = options.apply(x, c.float_input(1)?)?;
    for (axis, (start, size)) in (2..).zip(kept) {
        result = result.pad(axis, 0, (start + size).saturating_sub(result.size(axis)), 0).narrow(axis, start, size);
    }
    with_bias(c, result)
}
