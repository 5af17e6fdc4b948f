//! The methods that record a convolution.
//!
//! The op has two axes. One over a single axis is recorded with a height of 1. One over more has its first axis unfolded:
//! the windows join the batch, and the kernel's elements join the channels.

use super::{Conv, ConvLayout, ConvPart, MAX_SPACING};
use crate::base::Dims;
use crate::graph::{Mistake, Operand, Recorded, Taps, Tensor, Term};

/// A setting for each of `rank` spatial axes.
pub(crate) fn per_axis(name: &str, given: &[i64], rank: usize, min: usize) -> Recorded<Vec<usize>> {
    if ![1, rank].contains(&given.len()) {
        return Err(Mistake::argument(format!(
            "the {name} {given:?} is neither one number nor one for each of {rank} axes"
        )));
    }
    if given.iter().any(|number| !(min as i64..=MAX_SPACING as i64).contains(number)) {
        return Err(Mistake::argument(format!("the {name} {given:?} is outside {min}..={MAX_SPACING}")));
    }
    Ok((0..rank).map(|axis| given[axis % given.len()] as usize).collect())
}

/// The settings of a convolution as the user gave them, before they are checked.
#[derive(Clone, Debug)]
pub(crate) struct ConvOptions {
    /// The number of spatial axes.
    pub rank: usize,
    pub stride: Vec<i64>,
    pub padding: Vec<i64>,
    pub dilation: Vec<i64>,
    pub groups: usize,
    /// Only a transposed convolution has it.
    pub output_padding: Option<Vec<i64>>,
}

impl ConvOptions {
    pub fn new(rank: usize, stride: impl Dims, padding: impl Dims, dilation: impl Dims, groups: usize) -> Self {
        let stride = stride.to_vec_i64();
        let padding = padding.to_vec_i64();
        let dilation = dilation.to_vec_i64();
        Self { rank, stride, padding, dilation, groups, output_padding: None }
    }

    pub fn transposed(self, output_padding: impl Dims) -> Self {
        Self { output_padding: Some(output_padding.to_vec_i64()), ..self }
    }

    pub fn apply<'g>(&self, input: Tensor<'g>, weight: Tensor<'g>) -> Recorded<Tensor<'g>> {
        let graph = input.graph();
        let rank = self.rank;
        let groups = self.groups;
        let x = input.expect_float()?.autocast();
        let w = graph.own(weight)?.autocast();
        if w.dtype() != x.dtype() {
            return Err(Mistake::dtype(format!("{}, the type of the input", x.dtype()), w.dtype()));
        }
        let given = x.dims()?;
        let filters = w.dims()?;
        let axes = ["length", "height, width", "depth, height, width"].get(rank - 1).unwrap_or(&"..");
        if given.len() == rank + 1 {
            return Ok(self.apply(x.unsqueeze(0), w)?.squeeze(0));
        }
        if given.len() != rank + 2 {
            return Err(
                Mistake::shape(format!("`[batch, channels, {axes}]`"), &given).advise("`unsqueeze` or `reshape` it")
            );
        }
        if filters.len() != rank + 2 || filters[2..].contains(&0) {
            return Err(Mistake::shape(format!("a weight of two channel axes and a kernel's {axes}"), &filters));
        }
        if groups == 0 || !filters[0].is_multiple_of(groups) {
            return Err(Mistake::argument(format!(
                "{groups} groups do not divide the weight's {} filters",
                filters[0]
            )));
        }
        let channels = if self.output_padding.is_some() { filters[0] } else { filters[1].saturating_mul(groups) };
        if given[1] != channels {
            return Err(Mistake::shape(format!("{channels} channels on axis 1, for a weight of {filters:?}"), &given)
                .advise("channels come before the other axes, so `permute` an image that has them last"));
        }
        let stride = per_axis("stride", &self.stride, rank, 1)?;
        let padding = per_axis("padding", &self.padding, rank, 0)?;
        let dilation = per_axis("dilation", &self.dilation, rank, 1)?;
        let extra = self.output_padding.as_ref().map(|extra| per_axis("output padding", extra, rank, 0)).transpose()?;
        let mut axes = Vec::new();
        for i in 0..rank {
            let span = (filters[2 + i] - 1) * dilation[i] + 1;
            let result = match &extra {
                None => (given[2 + i] + 2 * padding[i]).checked_sub(span).map(|last| last / stride[i] + 1).ok_or_else(
                    || {
                        Mistake::shape(format!("room for a kernel of {:?}", &filters[2..]), &given)
                            .advise("add padding, or use a smaller kernel or dilation")
                    },
                )?,
                Some(extra) if extra[i] >= stride[i].max(dilation[i]) => {
                    return Err(Mistake::argument(format!(
                        "the output padding {} is not less than the stride or the dilation",
                        extra[i]
                    )));
                }
                Some(extra) => {
                    let reached = given[2 + i].checked_sub(1).map_or(0, |last| last * stride[i] + span + extra[i]);
                    let Some(size @ 1..) = reached.checked_sub(2 * padding[i]) else {
                        return Err(
                            Mistake::shape("an input that leaves some output", &given).advise("use less padding")
                        );
                    };
                    size
                }
            };
            let extra = extra.as_ref().map(|extra| extra[i]);
            axes.push(ConvAxis { stride: stride[i], padding: padding[i], dilation: dilation[i], extra, result });
        }
        convolve(x, w, &axes, groups)
    }
}

/// The checked settings of one spatial axis.
#[derive(Clone, Copy)]
struct ConvAxis {
    stride: usize,
    padding: usize,
    dilation: usize,
    /// The output padding, if the convolution is transposed.
    extra: Option<usize>,
    /// The size of the result.
    result: usize,
}

impl ConvAxis {
    /// The map from an axis of `size` to the elements of its `windows`, one window after another.
    fn unfolding(self, size: usize, windows: usize, kernel: usize) -> Recorded<Taps> {
        Taps::copying(size, windows.saturating_mul(kernel), &|element| {
            let padded = element / kernel * self.stride + element % kernel * self.dilation;
            padded.checked_sub(self.padding).filter(|&position| position < size)
        })
    }
}

fn convolve<'g>(x: Tensor<'g>, w: Tensor<'g>, axes: &[ConvAxis], groups: usize) -> Recorded<Tensor<'g>> {
    match *axes {
        [width] => {
            let height = ConvAxis { stride: 1, padding: 0, dilation: 1, extra: width.extra.and(Some(0)), result: 1 };
            Ok(convolve_2d(x.unsqueeze(2), w.unsqueeze(2), [height, width], groups)?.squeeze(2))
        }
        [height, width] => convolve_2d(x, w, [height, width], groups),
        _ => convolve_unfolded(x, w, axes, groups),
    }
}

fn convolve_2d<'g>(mut x: Tensor<'g>, w: Tensor<'g>, axes: [ConvAxis; 2], groups: usize) -> Recorded<Tensor<'g>> {
    let graph = x.graph();
    let op = Conv {
        part: ConvPart::Output,
        layout: ConvLayout::ChannelsFirst,
        precision: graph.precision().of_matmuls(),
        stride: axes.map(|axis| axis.stride),
        padding: axes.map(|axis| axis.padding),
        dilation: axes.map(|axis| axis.dilation),
        groups,
    };
    for (number, axis) in (2..).zip(axes) {
        let Some(extra) = axis.extra else { return graph.apply(op, &[x, w]) };
        // A result that is longer by a whole stride has more filter positions than `x` has.
        x = x.pad(number, 0, extra / axis.stride, 0);
    }
    // A transposed convolution is the data gradient, with `x` as the gradient of the output.
    let shape = [x.size(0), w.size(1).saturating_mul(groups), axes[0].result, axes[1].result];
    graph.push(Conv { part: ConvPart::Input, ..op }, x.dtype(), &shape, &[w, x])
}

/// Convolves over one axis fewer. The unfolded tensor is larger by the kernel's size on that axis, over the stride.
fn convolve_unfolded<'g>(x: Tensor<'g>, w: Tensor<'g>, axes: &[ConvAxis], groups: usize) -> Recorded<Tensor<'g>> {
    let first = axes[0];
    let dims = x.dims()?;
    let filters = w.dims()?;
    let kernel = filters[2];
    let merged = w.reshape_to(&[&[filters[0], filters[1] * kernel], &filters[3..]].concat())?;
    // For each window and channel, the smaller convolution takes `taken` planes, and gives `given`.
    let (windows, [taken, given], x) = match first.extra {
        None => (first.result, [kernel, 1], first.unfolding(dims[2], first.result, kernel)?.apply(x, 2)?),
        Some(_) => (dims[2], [1, kernel], x),
    };
    let planes = [&[dims[0].saturating_mul(windows), dims[1].saturating_mul(taken)], &dims[3..]].concat();
    let planes = x.unflatten(2, (windows, taken)).transpose(1, 2).reshape_to(&planes)?;
    let result = convolve(planes, merged, &axes[1..], groups)?;
    let sizes = result.dims()?;
    let channels = sizes[1] / given;
    let result = result.reshape_to(&[&[dims[0], windows, channels, given], &sizes[2..]].concat())?.transpose(1, 2);
    let result = result.reshape_to(&[&[dims[0], channels, windows * given], &sizes[2..]].concat())?;
    match first.extra {
        None => Ok(result),
        Some(_) => first.unfolding(first.result, windows, kernel)?.transposed().apply(result, 2),
    }
}

macro_rules! convolutions {
    ($($rank:literal $axes:literal $plain:ident $transposed:ident;)*) => {$(
        #[doc = concat!("Correlates `[batch, inputs, ", $axes, "]` with a `weight` of `[outputs, inputs / groups, ", $axes, "]`.")]
        ///
        /// The batch axis may be missing. Each setting is one number, or one for each axis. Padding is with zeros.
        #[track_caller]
        pub fn $plain(self, weight: impl Operand<'g>, stride: impl Dims, padding: impl Dims, dilation: impl Dims, groups: usize) -> Self {
            let graph = self.graph();
            let settings = ConvOptions::new($rank, stride, padding, dilation, groups);
            graph.call(stringify!($plain), || settings.apply(self, Term::of(weight).to_tensor(graph)?))
        }

        #[doc = concat!("The transpose of [`", stringify!($plain), "`](Self::", stringify!($plain), "), with a `weight` of `[inputs, outputs / groups, ", $axes, "]`.")]
        ///
        /// `output_padding` lengthens the result at its end. The settings are in PyTorch's order.
        #[track_caller]
        pub fn $transposed(
            self,
            weight: impl Operand<'g>,
            stride: impl Dims,
            padding: impl Dims,
            output_padding: impl Dims,
            groups: usize,
            dilation: impl Dims,
        ) -> Self {
            let graph = self.graph();
            let settings = ConvOptions::new($rank, stride, padding, dilation, groups).transposed(output_padding);
            graph.call(stringify!($transposed), || settings.apply(self, Term::of(weight).to_tensor(graph)?))
        }
    )*};
}

impl<'g> Tensor<'g> {
    convolutions! {
        1 "length" conv1d conv_transpose1d;
        2 "height, width" conv2d conv_transpose2d;
        3 "depth, height, width" conv3d conv_transpose3d;
    }
}
