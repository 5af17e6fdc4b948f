//! Which convolutions take their channels last, and the form that each then has.

use std::collections::HashSet;

use super::{Channels, Layouts, Rewriter};
use crate::base::shape::Lanes;
use crate::base::{DType, Value};
use crate::compile::rewrite::crop_filters::as_matmul;
use crate::compile::{ConvKernel, ConvMethod, DepthwiseTiling, GpuSpec, Machine, VECTOR_BYTES};
use crate::graph::{Coarse, Compare, Conv, ConvLayout, ConvPart, Dag, Node, NodeId, Op, View};

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// A matmul with a row for each pixel.
    Pointwise,
    /// A matmul with a row for each window. The windows tile an image of too few channels for the other kernels.
    Patches,
    Conv(ConvLayout),
}

/// The form of a convolution with its channels last, unless it is better left as it is.
fn form(conv: &ConvKernel, gpu: GpuSpec) -> Option<Form> {
    let op = conv.op;
    let is_tiled = op.groups == 1
        && op.padding == [0; 2]
        && op.dilation == [1; 2]
        && op.stride == conv.weight[2..]
        && (0..2).all(|axis| conv.input[2 + axis].is_multiple_of(op.stride[axis]));
    match () {
        _ if conv.dtype == DType::F64 => None,
        _ if is_tiled && op.stride == [1; 2] => Some(Form::Pointwise),
        _ if op.groups > 1 && DepthwiseTiling::choose(conv).is_some() => Some(Form::Conv(ConvLayout::Depthwise)),
        _ if !conv.has_tensor_cores(gpu) || (op.groups > 1 && conv.method == ConvMethod::Direct) => None,
        _ if is_tiled && conv.input[1] != aligned(conv.input[1], conv.dtype) => Some(Form::Patches),
        _ => Some(Form::Conv(ConvLayout::ChannelsLast)),
    }
}

fn aligned(channels: usize, dtype: DType) -> usize {
    channels.next_multiple_of(VECTOR_BYTES / dtype.size())
}

/// Whether a convolution gains enough from the other layout to pay for the transposes at the ends of its net.
fn is_slow(conv: &ConvKernel, gpu: GpuSpec) -> bool {
    match (form(conv, gpu), conv.method) {
        (None | Some(Form::Pointwise), _) | (_, ConvMethod::Mma(_)) => false,
        (Some(form), ConvMethod::Library) if conv.dtype.size() == 2 || form == Form::Conv(ConvLayout::Depthwise) => {
            true
        }
        _ => !conv.is_small(gpu),
    }
}

/// The channels of the inputs and outputs of all convolutions, if any is slow as it is. The others then follow it, since a
/// change of layout between two would cost a pass over memory.
pub(super) fn images(dag: &Dag, gpu: GpuSpec) -> Option<HashSet<Channels>> {
    let convs = Vec::from_iter(dag.ids().filter_map(|id| {
        let Op::Coarse(Coarse::Conv(op)) = dag[id].op else { return None };
        Some(ConvKernel::new(op, &dag[id], [0, 1].map(|side| &dag[dag.operands(id)[side]]), Machine::Gpu(gpu)))
    }));
    let images = convs.iter().flat_map(|conv| [conv.input, conv.output]).map(Channels::of_image);
    convs.iter().any(|conv| is_slow(conv, gpu)).then(|| images.collect())
}

impl Layouts {
    /// What stands for a convolution, unless it keeps its layout.
    pub(super) fn conv(
        &mut self,
        rewriter: &mut Rewriter<'_>,
        node: &Node,
        op: Conv,
        operands: [NodeId; 2],
    ) -> Option<NodeId> {
        let conv = ConvKernel::new(op, node, operands.map(|x| &rewriter.dag[x]), rewriter.machine);
        let tensors = op.part.arrange(None, operands.map(Some));
        Some(match form(&conv, rewriter.machine.gpu()?)? {
            Form::Conv(layout) => self.permuted_conv(rewriter, node, &conv, tensors, layout),
            form => self.matmul(rewriter, node, &conv, tensors, form),
        })
    }

    /// An image as `[batch, height, width, channels]`.
    fn image(&mut self, rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, sizes: [usize; 4]) -> NodeId {
        let stored = self.stored(rewriter, at, x, Channels::of_image(sizes), 0);
        rewriter.reshape(at, &[sizes[0], sizes[2], sizes[3], sizes[1]], stored)
    }

    /// `tensors` are the input, the weight and the output, without the one that is the result.
    fn matmul(
        &mut self,
        rewriter: &mut Rewriter<'_>,
        node: &Node,
        conv: &ConvKernel,
        [x, w, y]: [Option<NodeId>; 3],
        form: Form,
    ) -> NodeId {
        rewriter.log.fired("conv-as-matmul", node);
        let [batch, filters, height, width] = conv.output;
        let [_, channels, down, across] = conv.weight;
        let pixels = batch * height * width;
        let x = x.map(|x| match form {
            Form::Pointwise => self.image(rewriter, node, x, conv.input),
            _ => {
                let patches = rewriter.reshape(node, &[batch, channels, height, down, width, across], x);
                rewriter.permute(node, &[0, 2, 4, 1, 3, 5], patches)
            }
        });
        let y = y.map(|y| self.image(rewriter, node, y, conv.output));
        let matrices = [(x, [pixels, conv.depth()]), (w, [filters, conv.depth()]), (y, [pixels, filters])];
        let given =
            Vec::from_iter(matrices.into_iter().filter_map(|(x, sides)| Some(rewriter.reshape(node, &sides, x?))));
        let mut result = as_matmul(rewriter, node, conv.op, [given[0], given[1]]);
        match (conv.op.part, form) {
            (ConvPart::Output, _) => return self.recorded(rewriter, node, result, Channels::of_image(conv.output)),
            (ConvPart::Input, Form::Pointwise) => {
                return self.recorded(rewriter, node, result, Channels::of_image(conv.input));
            }
            (ConvPart::Input, _) => {
                result = rewriter.reshape(node, &[batch, height, width, channels, down, across], result);
                result = rewriter.permute(node, &[0, 3, 1, 4, 2, 5], result);
            }
            (ConvPart::Weight, _) => {}
        }
        rewriter.reshape(node, &node.shape, result)
    }

    fn permuted_conv(
        &mut self,
        rewriter: &mut Rewriter<'_>,
        node: &Node,
        conv: &ConvKernel,
        tensors: [Option<NodeId>; 3],
        layout: ConvLayout,
    ) -> NodeId {
        let sizes = [conv.input, conv.weight, conv.output];
        let groups = conv.op.groups;
        let mut padded = sizes;
        if layout == ConvLayout::ChannelsLast {
            for (tensor, axis, groups) in [(0, 1, groups), (1, 0, groups), (1, 1, 1), (2, 1, groups)] {
                padded[tensor][axis] = groups * aligned(sizes[tensor][axis] / groups, conv.dtype);
            }
        }
        if padded != sizes {
            rewriter.log.fired("pad-channels", node);
        }
        let orders = layout.orders();
        let stored_shape = |sizes: &[[usize; 4]; 3], tensor: usize| orders[tensor].map(|axis| sizes[tensor][axis]);
        let with_sizes = |rewriter: &mut Rewriter<'_>, x, sizes, tensor| {
            let grouped_axis = if tensor == ConvPart::Weight as usize { 0 } else { 3 };
            stored_shape(sizes, tensor).into_iter().enumerate().fold(x, |x, (axis, size)| {
                resized(rewriter, node, x, axis, if axis == grouped_axis { groups } else { 1 }, size)
            })
        };
        let operands = Vec::from_iter(ConvPart::ALL.into_iter().zip(tensors).filter_map(|(part, x)| {
            let tensor = part as usize;
            let stored = match part {
                ConvPart::Weight => rewriter.permute(node, &orders[tensor], x?),
                ConvPart::Input | ConvPart::Output => self.image(rewriter, node, x?, sizes[tensor]),
            };
            Some(with_sizes(rewriter, stored, &padded, tensor))
        }));
        let tensor = conv.op.part as usize;
        let op = Conv { layout, ..conv.op };
        let result = rewriter.declare(node, op.into(), node.dtype, &stored_shape(&padded, tensor), &operands);
        let result = with_sizes(rewriter, result, &sizes, tensor);
        if op.part != ConvPart::Weight {
            return self.recorded(rewriter, node, result, Channels::of_image(sizes[tensor]));
        }
        let [_, inverse, _] = layout.unpermuted([[0, 1, 2, 3]; 3]);
        rewriter.permute(node, &inverse, result)
    }
}

/// Gives `axis` this size, by cutting each of its `groups` or by padding it with zeros.
///
/// A concat would write the zeros with a kernel of its own, element by element.
fn resized(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, axis: usize, groups: usize, size: usize) -> NodeId {
    let Node { dtype, mut shape, .. } = rewriter.dag[x].clone();
    let Lanes { outer, len, inner } = Lanes::along(&shape, axis);
    if len == size {
        return x;
    }
    shape[axis] = size;
    let [given, wanted] = [len, size].map(|len| [outer * groups, len / groups, inner]);
    let x = rewriter.reshape(at, &given, x);
    let result = if size < len {
        rewriter.view(at, View::Slice { axis: 1, start: 0, step: 1 }, &wanted, x)
    } else {
        let [positions, end] = [Op::Iota, Op::Literal(Value::Int(given[1] as i64))]
            .map(|op| rewriter.declare(at, op, DType::I64, &wanted[1..2], &[]));
        let is_inside = rewriter.apply(at, Op::Compare(Compare::Lt), &[positions, end]);
        let is_inside = rewriter.reshape(at, &[1, wanted[1], 1], is_inside);
        let operands = [
            rewriter.view(at, View::Broadcast, &wanted, is_inside),
            rewriter.apply(at, Op::Gather { axis: 1 }, &[x, positions]),
            rewriter.declare(at, Op::Literal(Value::zero(dtype)), dtype, &wanted, &[]),
        ];
        rewriter.apply(at, Op::Select, &operands)
    };
    rewriter.reshape(at, &shape, result)
}
