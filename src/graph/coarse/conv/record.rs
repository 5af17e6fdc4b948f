//! The methods that record a convolution. One over a single axis is recorded with a height of 1.

use super::{Conv, ConvPart, MAX_SPACING};
use crate::base::{Dims, Shape};
use crate::graph::{Mistake, Operand, Recorded, Tensor, Term};

/// A setting for both spatial axes, from one that is `given` for the last `rank`. A height that is not there gets `min`.
pub(crate) fn per_axis(name: &str, given: &[i64], rank: usize, min: usize) -> Recorded<[usize; 2]> {
    if ![1, rank].contains(&given.len()) {
        return Err(Mistake::argument(format!(
            "the {name} {given:?} is neither one number nor one for each of {rank} axes"
        )));
    }
    if given.iter().any(|number| !(min as i64..=MAX_SPACING as i64).contains(number)) {
        return Err(Mistake::argument(format!("the {name} {given:?} is outside {min}..={MAX_SPACING}")));
    }
    Ok([if rank == 2 { given[0] as usize } else { min }, given[given.len() - 1] as usize])
}

/// The settings of a convolution as the user gave them, before they are checked.
#[derive(Clone, Debug)]
pub(crate) struct ConvOptions {
    /// 1 or 2.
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
        let axes = if rank == 1 { "length" } else { "height, width" };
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
        let op = Conv {
            part: ConvPart::Output,
            precision: graph.precision().of_matmuls(),
            stride: per_axis("stride", &self.stride, rank, 1)?,
            padding: per_axis("padding", &self.padding, rank, 0)?,
            dilation: per_axis("dilation", &self.dilation, rank, 1)?,
            groups,
        };
        let [x, w] = [x, w].map(|operand| if rank == 1 { operand.unsqueeze(2) } else { operand });
        let result = match &self.output_padding {
            Some(extra) => transposed(op, x, w, per_axis("output padding", extra, rank, 0)?)?,
            None => {
                if (0..2).any(|axis| op.output_size(axis, x.size(2 + axis), w.size(2 + axis)).is_none()) {
                    return Err(Mistake::shape(format!("room for a kernel of {:?}", &filters[2..]), &given)
                        .advise("add padding, or use a smaller kernel or dilation"));
                }
                graph.apply(op, &[x, w])?
            }
        };
        Ok(if rank == 1 { result.squeeze(2) } else { result })
    }
}

/// A transposed convolution: the data gradient of `op`, with `x` as the gradient of its output.
fn transposed<'g>(op: Conv, mut x: Tensor<'g>, w: Tensor<'g>, extra: [usize; 2]) -> Recorded<Tensor<'g>> {
    let mut shape = Shape::from_slice(&[x.size(0), w.size(1).saturating_mul(op.groups)]);
    for axis in 0..2 {
        let stride = op.stride[axis];
        let dilation = op.dilation[axis];
        let extra = extra[axis];
        if extra >= stride.max(dilation) {
            return Err(Mistake::argument(format!(
                "the output padding {extra} is not less than the stride or the dilation"
            )));
        }
        let reached =
            x.size(2 + axis).checked_sub(1).map(|last| last * stride + (w.size(2 + axis) - 1) * dilation + 1 + extra);
        let Some(size @ 1..) = reached.and_then(|reached| reached.checked_sub(2 * op.padding[axis])) else {
            return Err(Mistake::shape("an input that leaves some output", &x.dims()?).advise("use less padding"));
        };
        shape.push(size);
        // A result that is longer by a whole stride has more filter positions than `x` has.
        x = x.pad(2 + axis, 0, extra / stride, 0);
    }
    x.graph().push(Conv { part: ConvPart::Input, ..op }, x.dtype(), &shape, &[w, x])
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
    }
}
