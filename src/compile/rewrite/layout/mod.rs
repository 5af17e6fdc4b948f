//! The `layout` pass: on a GPU, stores images with their channels last (NHWC), which is how tensor cores take them.
//!
//! `convs.rs` gives each convolution a result in that layout. Every op that uses such a tensor is then redone on the stored
//! form, so norms, activations, pools and their gradients stay in it. An op that cannot be redone, an output or an update takes
//! the tensor through a permute, which fuses like any view. Inputs, variables and outputs therefore keep their layout.
//!
//! On any machine, the same goes for logits that a model transposes because PyTorch's losses want the classes second. Their softmax then reads rows.
//!
//! | Rule | Does |
//! |---|---|
//! | `channels-last` | Redoes an op on the stored form |
//! | `conv-as-matmul` | Turns a 1 x 1 convolution or a patch embedding into a matmul |
//! | `pad-channels` | Pads the channels of a convolution to a multiple of 16 bytes |

mod convs;
mod parts;

use std::collections::{HashMap, HashSet};
use std::iter::successors;

use self::parts::{Channels, Parts};
use super::RuleLog;
use super::rewriter::Rewriter;
use crate::base::shape::Lanes;
use crate::compile::{Assignment, Machine};
use crate::graph::{Binary, Coarse, Dag, Node, NodeId, Op, Reduce, Trace, Unary, View};

/// The most ops that are redone to compute an operand with its channels last, before a permute does it.
const MAX_DEPTH: usize = 8;

/// All ids are those of the new DAG, where a node in the recorded layout stands for each old one.
struct Layouts {
    /// The channels of every convolution's input and output, and the classes of transposed logits.
    images: HashSet<Channels>,
    /// The nodes that are only views of a stored form.
    moved: HashMap<NodeId, Channels>,
    stored: HashMap<(NodeId, Channels), NodeId>,
}

pub(in crate::compile) fn layout(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    let of_convs = machine.gpu().and_then(|gpu| convs::images(&trace.dag, gpu));
    let moves_convs = of_convs.is_some();
    let mut images = of_convs.unwrap_or_default();
    images.extend(trace.dag.ids().filter_map(|id| transposed_classes(&trace.dag, id)));
    (!images.is_empty()).then_some(())?;
    let mut layouts = Layouts { images, moved: HashMap::new(), stored: HashMap::new() };
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |rewriter, id| {
        let node = &trace.dag[id];
        let operands = Vec::from_iter(trace.dag.operands(id).into_iter().map(|x| rewriter.new_id(x)));
        let result = match node.op {
            Op::Coarse(Coarse::Conv(op)) if moves_convs => layouts.conv(rewriter, node, op, [operands[0], operands[1]]),
            _ => layouts
                .redo(rewriter, node, &operands)
                .map(|(x, channels)| layouts.recorded(rewriter, node, x, channels)),
        };
        result.inspect(|_| rewriter.log.fired("channels-last", node))
    }))
}

/// If `max` starts a softmax: its axis, if that is the last one of a tensor that has been permuted.
fn transposed_classes(dag: &Dag, max: NodeId) -> Option<Channels> {
    matches!(dag[max].op, Op::Reduce { kind: Reduce::Max, .. }).then_some(())?;
    let is_exp = |x: NodeId| dag[x].op == Op::Unary(Unary::Exp);
    dag.users(dag.operand(max)).find(|&x| dag[x].op == Op::Binary(Binary::Sub) && dag.users(x).any(is_exp))?;
    let Lanes { len: count, inner, .. } = Assignment::realized(max).lanes(dag);
    let mut sources = successors(Some(dag.operand(max)), |&x| dag.operands(x).first().copied());
    let permute = sources.find(|&x| !matches!(dag[x].op, Op::Cast | Op::View(View::Reshape)))?;
    last_axis_moved(dag, &dag[permute].op, &dag.operands(permute))
        .filter(|&channels| channels == Channels { count, inner } && channels.are_moved())
}

/// If `op` is a permute that moves only the last axis of its operand, where that ends up.
fn last_axis_moved(dag: &Dag, op: &Op, operands: &[NodeId]) -> Option<Channels> {
    let (Op::View(View::Permute(order)), &[x]) = (op, operands) else { return None };
    let sizes = &dag[x].shape;
    let count = *sizes.iter().rfind(|&&size| size > 1)?;
    let (result, _, order) = Parts::new(sizes, Channels { count, inner: 1 })?.permuted(order);
    result.channels().filter(|_| order.is_sorted())
}

impl Layouts {
    /// The stored form of `node`, if an operand has its channels last and the op can keep them there.
    fn redo(&mut self, rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<(NodeId, Channels)> {
        let data = match node.op {
            Op::Gather { .. } => &operands[..1],
            Op::SliceScatter { .. } if matches!(rewriter.dag[operands[0]].op, Op::Literal(_)) => &operands[..2],
            Op::SliceScatter { .. } => &operands[..1],
            _ => operands,
        };
        let Some((first, channels)) = data.iter().find_map(|&x| Some((x, *self.moved.get(&x)?))) else {
            // A permute from NHWC to NCHW, as after a linear layer in a convolutional net, has its operand as its stored form.
            let channels = last_axis_moved(&rewriter.dag, &node.op, operands)?;
            return self.images.contains(&channels).then_some((operands[0], channels));
        };
        if node.op == Op::View(View::Reshape) {
            return Some((self.stored[&(first, channels)], channels));
        }
        if node.op.is_elementwise() {
            return Some((self.elementwise(rewriter, node, operands, channels, 0), channels));
        }
        let parts = Parts::new(&rewriter.dag[first].shape, channels)?;
        let mut stored = |rewriter: &mut Rewriter<'_>, x: NodeId| {
            let parts = parts.resized(&rewriter.dag[x].shape);
            let stored = self.stored(rewriter, node, x, parts.channels()?, 0);
            Some(rewriter.reshape(node, &parts.stored_shape(), stored))
        };
        let (op, operands) = match node.op {
            Op::View(View::Permute(ref order)) => {
                let (result, shape, order) = parts.permuted(order);
                let source = rewriter.reshape(node, &shape, self.stored[&(first, channels)]);
                return Some((rewriter.permute(node, &order, source), result.channels()?));
            }
            Op::Reduce { kind, ref axes } => {
                let ranges = [false, true].into_iter().filter_map(|is_channel| parts.stored_axes(axes, is_channel));
                let source = stored(rewriter, first)?;
                let result = ranges.fold(source, |x, axes| rewriter.apply(node, Op::Reduce { kind, axes }, &[x]));
                return Some((result, parts.resized(&node.shape).channels()?));
            }
            Op::View(View::Broadcast) => (node.op.clone(), vec![stored(rewriter, first)?]),
            Op::View(View::Slice { axis, start, step }) => {
                (Op::View(View::Slice { axis: parts.stored_axis(axis)?, start, step }), vec![stored(rewriter, first)?])
            }
            Op::Concat { axis } => {
                let op = Op::Concat { axis: parts.stored_axis(axis)? };
                (op, operands.iter().map(|&x| stored(rewriter, x)).collect::<Option<_>>()?)
            }
            Op::Gather { axis } => {
                let op = Op::Gather { axis: parts.stored_axis(axis)? };
                let is_shared = rewriter.dag[operands[1]].shape.len() == 1;
                (
                    op,
                    vec![
                        stored(rewriter, first)?,
                        if is_shared { operands[1] } else { stored(rewriter, operands[1])? },
                    ],
                )
            }
            Op::SliceScatter { axis } if rewriter.dag[operands[2]].shape.is_empty() => {
                let op = Op::SliceScatter { axis: parts.stored_axis(axis)? };
                (op, vec![stored(rewriter, operands[0])?, stored(rewriter, operands[1])?, operands[2]])
            }
            _ => return None,
        };
        let result = parts.resized(&node.shape);
        Some((rewriter.declare(node, op, node.dtype, &result.stored_shape(), &operands), result.channels()?))
    }

    fn elementwise(
        &mut self,
        rewriter: &mut Rewriter<'_>,
        node: &Node,
        operands: &[NodeId],
        channels: Channels,
        depth: usize,
    ) -> NodeId {
        let shape = Parts::new(&node.shape, channels).map_or([node.count()][..].into(), |parts| parts.stored_shape());
        let operands = Vec::from_iter(operands.iter().map(|&x| {
            let stored = self.stored(rewriter, node, x, channels, depth);
            rewriter.reshape(node, &shape, stored)
        }));
        rewriter.declare(node, node.op.clone(), node.dtype, &shape, &operands)
    }

    /// The elements of `x` with these channels last, in any shape.
    ///
    /// The permute goes beneath elementwise ops, so that what they store, such as a dropout's mask, has that layout too.
    fn stored(
        &mut self,
        rewriter: &mut Rewriter<'_>,
        at: &Node,
        x: NodeId,
        channels: Channels,
        depth: usize,
    ) -> NodeId {
        if !channels.are_moved() {
            return x;
        }
        if let Some(&stored) = self.stored.get(&(x, channels)) {
            return stored;
        }
        let node = rewriter.dag[x].clone();
        let operands = rewriter.dag.operands(x);
        let stored = match (&node.op, Parts::new(&node.shape, channels)) {
            (Op::View(View::Reshape), _) if !self.moved.contains_key(&x) => {
                self.stored(rewriter, at, operands[0], channels, depth)
            }
            (op, _) if op.is_elementwise() && depth < MAX_DEPTH => {
                self.elementwise(rewriter, &node, &operands, channels, depth + 1)
            }
            (Op::View(View::Broadcast), Some(parts)) => {
                let source = parts.resized(&rewriter.dag[operands[0]].shape);
                let mut stored = operands[0];
                if source.channels().is_none_or(Channels::are_moved) {
                    stored = rewriter.reshape(&node, &source.shape(), stored);
                    stored = rewriter.permute(&node, &source.stored_order(), stored);
                }
                let stored = rewriter.reshape(&node, &source.stored_shape(), stored);
                rewriter.view(&node, View::Broadcast, &parts.stored_shape(), stored)
            }
            _ => transposed(rewriter, at, x, [channels.count, channels.inner]),
        };
        self.stored.insert((x, channels), stored);
        stored
    }

    /// What stands for `node`, given its stored form.
    fn recorded(&mut self, rewriter: &mut Rewriter<'_>, node: &Node, stored: NodeId, channels: Channels) -> NodeId {
        if !channels.are_moved() {
            return rewriter.reshape(node, &node.shape, stored);
        }
        let view = transposed(rewriter, node, stored, [channels.inner, channels.count]);
        let view = rewriter.reshape(node, &node.shape, view);
        self.moved.insert(view, channels);
        self.stored.insert((view, channels), stored);
        view
    }
}

/// Transposes `x` as a batch of matrices of these sides.
fn transposed(rewriter: &mut Rewriter<'_>, at: &Node, x: NodeId, [rows, columns]: [usize; 2]) -> NodeId {
    let matrices = rewriter.reshape(at, &[rewriter.dag[x].count() / (rows * columns), rows, columns], x);
    rewriter.permute(at, &[0, 2, 1], matrices)
}
