//! The `crop-filters` pass: takes from a convolution the work that a small image leaves idle.
//!
//! | Rule | Applies when |
//! |---|---|
//! | `crop-filter` | The outer rows or columns of a filter meet only padding, as on an image of one pixel, or with a large dilation |
//! | `conv-as-linear` | A filter covers the whole image, and so has one position |

use std::ops::Range;

use super::RuleLog;
use super::rewriter::{RewriteRule, Rewriter};
use crate::base::{DType, Value, shape};
use crate::compile::Machine;
use crate::graph::{Coarse, Conv, ConvPart, Dag, Matmul, Node, NodeId, Op, Trace, View};

const RULES: &[RewriteRule] = &[("crop-filter", crop_filter), ("conv-as-linear", conv_as_linear)];

pub(in crate::compile) fn crop_filters(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let dag = &trace.dag;
    let mut convs = dag.ids().filter_map(|id| SizedConv::of(dag, &dag[id], &dag.operands(id)));
    convs
        .any(|conv| conv.cropped().is_some() || conv.is_linear())
        .then(|| Rewriter::new(trace, machine, log).with_rules(RULES).rebuild(trace, |_, _| None))
}

struct SizedConv {
    op: Conv,
    input: [usize; 4],
    weight: [usize; 4],
    output: [usize; 4],
}

impl SizedConv {
    fn of(dag: &Dag, node: &Node, operands: &[NodeId]) -> Option<Self> {
        let Op::Coarse(Coarse::Conv(op)) = node.op else { return None };
        let [input, weight, output] = op.sizes(node, [&dag[operands[0]], &dag[operands[1]]]);
        Some(Self { op, input, weight, output })
    }

    /// A spatial axis (0 for the height) along which the filter can be cut, the part that stays, and the same convolution with it.
    fn cropped(&self) -> Option<(usize, Range<usize>, Conv)> {
        (0..2).find_map(|axis| {
            let Conv { stride, padding, dilation, .. } = self.op;
            let [image, filter, output] = [self.input, self.weight, self.output].map(|sizes| sizes[2 + axis]);
            let before = padding[axis].saturating_sub((output - 1) * stride[axis]) / dilation[axis];
            let after = filter.saturating_sub((image + padding[axis]).div_ceil(dilation[axis]));
            // Padding is the same on both sides, so an uneven cut may change the size of the output.
            [[before, after], [before.min(after); 2]].into_iter().find_map(|[before, after]| {
                let mut op = self.op;
                op.padding[axis] -= before * dilation[axis];
                let kept = before..filter - after;
                (kept.len() < filter && op.output_size(axis, image, kept.len()) == Some(output))
                    .then_some((axis, kept, op))
            })
        })
    }

    fn is_linear(&self) -> bool {
        self.op.groups == 1 && self.op.padding == [0; 2] && self.input[2..] == self.weight[2..]
    }
}

fn crop_filter(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let conv = SizedConv::of(&rewriter.dag, node, operands)?;
    let (axis, kept, op) = conv.cropped()?;
    let axis = 2 + axis;
    let mut weight = conv.weight;
    weight[axis] = kept.len();
    if op.part == ConvPart::Weight {
        let operands = [
            rewriter.like(node, Op::Literal(Value::zero(node.dtype)), &[]),
            rewriter.declare(node, op.into(), node.dtype, &weight, operands),
            rewriter.declare(node, Op::Literal(Value::Int(kept.start as i64)), DType::I64, &[], &[]),
        ];
        return Some(rewriter.like(node, Op::SliceScatter { axis }, &operands));
    }
    let mut operands = operands.to_vec();
    let filters = &mut operands[usize::from(op.part == ConvPart::Output)];
    *filters = rewriter.view(node, View::Slice { axis, start: kept.start, step: 1 }, &weight, *filters);
    Some(rewriter.like(node, op.into(), &operands))
}

fn conv_as_linear(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let SizedConv { op, .. } = SizedConv::of(&rewriter.dag, node, operands).filter(SizedConv::is_linear)?;
    let matrices = [operands[0], operands[1]].map(|x| {
        let sizes = &rewriter.dag[x].shape;
        rewriter.reshape(node, &[sizes[0], shape::count(&sizes[1..])], x)
    });
    let result = as_matmul(rewriter, node, op, matrices);
    Some(rewriter.reshape(node, &node.shape, result))
}

/// A convolution whose operands are matrices: the images with a row for each window, and the weight with one for each filter.
pub(super) fn as_matmul(rewriter: &mut Rewriter<'_>, at: &Node, op: Conv, [first, second]: [NodeId; 2]) -> NodeId {
    let operands = match op.part {
        ConvPart::Input => [second, first],
        ConvPart::Weight => [rewriter.permute(at, &[1, 0], second), first],
        ConvPart::Output => [first, rewriter.permute(at, &[1, 0], second)],
    };
    rewriter.apply(at, Matmul { precision: op.precision }, &operands)
}
