//! Convolution over two axes, and its two gradients.

mod layout;
mod record;

pub(crate) use self::layout::ConvLayout;
pub(crate) use self::record::{ConvOptions, per_axis};
use super::{Backprop, CoarseOp, Cost};
use crate::base::Value;
use crate::base::shape::count;
use crate::graph::infer::{Declared, Inferred, Misfit, exactly, require};
use crate::graph::naive::{ErrorModel, Evaluated, floats};
use crate::graph::{Node, Precision, Recorded, Setting, SettingReader, Tensor, TensorType};

/// The largest stride, padding or dilation. Sums and products of these and of sizes then fit 64 bits.
pub(crate) const MAX_SPACING: usize = 1 << 20;

/// One of the three derivatives of `sum(output * correlate(input, weight))`: the forward convolution, the data
/// gradient or the weight gradient. The gradient of each is one of the other two.
///
/// The operands are the two of the input, the weight and the output that are not the result, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Conv {
    pub part: ConvPart,
    pub layout: ConvLayout,
    pub precision: Precision,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// Which of the three tensors is the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ConvPart {
    /// The data gradient, which is also a transposed convolution.
    Input,
    /// The weight gradient.
    Weight,
    /// The forward convolution.
    Output,
}

impl ConvPart {
    pub const ALL: [Self; 3] = [Self::Input, Self::Weight, Self::Output];

    fn name(self) -> &'static str {
        match self {
            Self::Input => "conv_transpose",
            Self::Weight => "conv_weight",
            Self::Output => "conv",
        }
    }

    /// Puts a node's result and operands in the order input, weight, output.
    pub fn arrange<T>(self, result: T, [first, second]: [T; 2]) -> [T; 3] {
        match self {
            Self::Input => [result, first, second],
            Self::Weight => [first, result, second],
            Self::Output => [first, second, result],
        }
    }
}

impl Conv {
    /// The size of the output on one spatial axis, unless the filter is too large for the input.
    pub fn output_size(&self, axis: usize, input: usize, filter: usize) -> Option<usize> {
        let span = filter.checked_sub(1)? * self.dilation[axis] + 1;
        Some((input + 2 * self.padding[axis]).checked_sub(span)? / self.stride[axis] + 1)
    }

    /// The sizes of the input, the weight and the output of an admitted node, with their axes in PyTorch's order.
    pub fn sizes(&self, result: &Node, operands: [&Node; 2]) -> [[usize; 4]; 3] {
        let nodes = self.part.arrange(result, operands);
        self.layout.unpermuted(nodes.map(|node| node.dims().expect("the node was admitted")))
    }

    /// The shape of the forward convolution's result.
    fn output_shape(&self, input: &[usize], weight: &[usize]) -> Option<[usize; 4]> {
        let [input, weight, _] = self.layout.unpermuted([input.try_into().ok()?, weight.try_into().ok()?, [0; 4]]);
        let [batch, channels, height, width] = input;
        let [filters, group_channels, filter_height, filter_width] = weight;
        let fits = self.stride.iter().chain(&self.dilation).all(|step| (1..=MAX_SPACING).contains(step))
            && self.padding.iter().all(|&margin| margin <= MAX_SPACING)
            && self.groups > 0
            && group_channels.checked_mul(self.groups) == Some(channels)
            && filters.is_multiple_of(self.groups);
        fits.then_some(())?;
        let output =
            [batch, filters, self.output_size(0, height, filter_height)?, self.output_size(1, width, filter_width)?];
        Some(self.layout.orders()[2].map(|axis| output[axis]))
    }
}

impl CoarseOp for Conv {
    fn name(&self) -> &'static str {
        self.part.name()
    }

    fn signature(&self) -> &'static str {
        "takes two of an input, a weight and an output, in that order, and gives the third; they have one float type \
         and four axes, whose sizes fit the settings"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let [first, second] = exactly(operands)?;
        require(first.dtype.is_float() && second.dtype == first.dtype)?;
        if self.part == ConvPart::Output {
            let output = self.output_shape(&first.shape, &second.shape).ok_or(Misfit::Operands)?;
            return Ok(TensorType::new(first.dtype, &output));
        }
        // With a stride, several sizes of an input or a filter give the same output.
        let result = &declared.get()?.shape;
        let [input, weight, output] = self.part.arrange(result, [&first.shape, &second.shape]);
        require(self.output_shape(input, weight).is_some_and(|shape| shape == **output))?;
        Ok(TensorType::new(first.dtype, result))
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        let [_, weight, output] = self.sizes(results[0], [operands[0], operands[1]]);
        Cost::of_moving(operands, results).with_flops(2 * count(&output) as u128 * count(&weight[1..]) as u128)
    }

    fn words() -> Vec<&'static str> {
        ConvPart::ALL.map(ConvPart::name).into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self {
            part: ConvPart::ALL[word],
            layout: ConvLayout::ChannelsFirst,
            stride: settings.pair("stride")?.unwrap_or([1; 2]),
            padding: settings.pair("padding")?.unwrap_or([0; 2]),
            dilation: settings.pair("dilation")?.unwrap_or([1; 2]),
            groups: settings.integer("groups")?.unwrap_or(1),
            precision: settings.precision()?,
        })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        let pair = |key, pair, default| (pair != [default; 2]).then_some((key, Setting::Pair(pair)));
        let settings = [
            pair("stride", self.stride, 1),
            pair("padding", self.padding, 0),
            pair("dilation", self.dilation, 1),
            (self.groups != 1).then_some(("groups", Setting::Integer(self.groups))),
            self.layout.name().map(|name| ("layout", Setting::Word(name))),
            Setting::precision(self.precision),
        ];
        settings.into_iter().flatten().collect()
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
        // The operand's own part is computed from the other operand and the gradient, which stands for the result.
        let part = ConvPart::ALL.into_iter().filter(|&part| part != self.part).nth(position);
        let part = part.expect("it has two operands");
        let mut others = self.part.arrange(node.gradient, [node.operands[0], node.operands[1]]).to_vec();
        let operand = others.remove(part as usize);
        operand.graph().push(Self { part, ..*self }, operand.dtype(), &operand.dims()?, &others).map(Some)
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let [x, w, y] = self.part.arrange(&[][..], [operands[0].1, operands[1].1]);
        let sizes @ [input, weight, output] = self.sizes(result, [operands[0].0, operands[1].0]);
        let [in_x, in_w, in_y] = self.layout.strides(sizes);
        let at = |strides: &[usize; 4], [a, b, c, d]: [usize; 4]| {
            a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3]
        };
        let [.., height, width] = input;
        let [filters, group_channels, filter_height, filter_width] = weight;
        let [.., out_height, out_width] = output;
        let filter_elements = group_channels * filter_height * filter_width;
        let source = |axis: usize, out: usize, offset: usize, size: usize| {
            let padded = out * self.stride[axis] + offset * self.dilation[axis];
            padded.checked_sub(self.padding[axis]).filter(|&position| position < size)
        };
        let mut sums = vec![0.0; result.count()];
        for number in 0..count(&output) {
            let sample = number / (filters * out_height * out_width);
            let filter = number / (out_height * out_width) % filters;
            let (out_row, out_column) = (number / out_width % out_height, number % out_width);
            let at_y = at(&in_y, [sample, filter, out_row, out_column]);
            let first_channel = filter / (filters / self.groups) * group_channels;
            for element in 0..filter_elements {
                let channel = element / (filter_height * filter_width);
                let (down, across) = (element / filter_width % filter_height, element % filter_width);
                let pixel = source(0, out_row, down, height).zip(source(1, out_column, across, width));
                let at_x = pixel.map(|(row, column)| at(&in_x, [sample, first_channel + channel, row, column]));
                let at_w = at(&in_w, [filter, channel, down, across]);
                // Padding is a zero, so an infinity beside it gives NaN.
                let pixel = || at_x.map_or(0.0, |at| x[at].float());
                match (self.part, at_x) {
                    (ConvPart::Output, _) => sums[at_y] += pixel() * w[at_w].float(),
                    (ConvPart::Weight, _) => sums[at_w] += pixel() * y[at_y].float(),
                    (ConvPart::Input, Some(at_x)) => sums[at_x] += w[at_w].float() * y[at_y].float(),
                    (ConvPart::Input, None) => {}
                }
            }
        }
        floats(sums)
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, _: bool) -> ErrorModel {
        let [_, weight, output] = self.sizes(result, [operands[0].0, operands[1].0]);
        let depth = match self.part {
            ConvPart::Output => count(&weight[1..]),
            ConvPart::Input => weight[0] / self.groups * count(&weight[2..]),
            ConvPart::Weight => output[0] * count(&output[2..]),
        };
        ErrorModel::Dot { depth }
    }

    /// Its work grows with the square of its size.
    fn is_foldable(&self) -> bool {
        false
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}
