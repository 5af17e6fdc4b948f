//! The `simplify` pass: dead code, common subexpressions, constant folding and algebraic identities.
//!
//! Its rules are exact, and the same for every machine. Every later pass that rebuilds the graph applies them too.
//! Afterwards the only empty nodes are literals, and none of those is an operand.

use std::iter::successors;

use super::RuleLog;
use super::rewriter::{RewriteRule, Rewriter};
use crate::base::{DType, HostTensor, Value};
use crate::compile::Machine;
use crate::compile::ops::strides::unreshaped;
use crate::graph::{Binary, Coarse, Compare, Node, NodeId, Op, Reduce, Trace, Unary, View};
use crate::reference;

/// Ops on constants are folded if no tensor in them has more elements than this.
const MAX_FOLDED_ELEMENTS: usize = 4096;
/// The most views that a cast moves beneath.
const MAX_VIEWS_OVER_CAST: usize = 6;

/// The first that applies to a node is taken.
pub(super) const RULES: &[RewriteRule] = &[
    ("gradient-marker", gradient_marker),
    ("empty-tensor", empty_tensor),
    ("uniform-constant", uniform_constant),
    ("fold-literals", fold_literals),
    ("fold-constants", fold_constants),
    ("no-op", no_op),
    ("neutral-element", neutral_element),
    ("double-negation", double_negation),
    ("cast-round-trip", cast_round_trip),
    ("decided-select", decided_select),
    ("sum-of-one-hot", sum_of_one_hot),
    ("merge-views", merge_views),
    ("cast-before-views", cast_before_views),
    ("add-before-slices", add_before_slices),
    ("collective-before-permute", collective_before_permute),
];

pub(in crate::compile) fn simplify(trace: &Trace, machine: Machine, log: &mut RuleLog) -> Option<Trace> {
    Some(Rewriter::new(trace, machine, log).rebuild(trace, |_, _| None))
}

fn literal(node: &Node) -> Option<Value> {
    if let Op::Literal(value) = node.op { Some(value) } else { None }
}

/// `detach` and `with_grad` only steer differentiation, which is over.
fn gradient_marker(_: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    matches!(node.op, Op::Detach | Op::WithGrad).then(|| operands[0])
}

/// An empty result is a literal, and so is a sum, a matmul or a lookup over nothing.
fn empty_tensor(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let zero = Op::Literal(Value::zero(node.dtype));
    let filled: Vec<_> = operands.iter().copied().filter(|&id| rewriter.dag[id].count() > 0).collect();
    match node.op {
        _ if node.count() == 0 => (node.op != zero).then(|| rewriter.like(node, zero, &[])),
        _ if filled.len() == operands.len() => None,
        Op::Concat { .. } => Some(rewriter.like(node, node.op.clone(), &filled)),
        Op::SliceScatter { .. } => Some(operands[0]),
        Op::Coarse(Coarse::Loop(_)) => None,
        _ => Some(rewriter.like(node, zero, &[])),
    }
}

/// A constant whose elements are all equal is a literal, which needs no memory.
fn uniform_constant(rewriter: &mut Rewriter<'_>, node: &Node, _: &[NodeId]) -> Option<NodeId> {
    let Op::Constant(values) = &node.op else { return None };
    let first = values.values().next()?;
    values.values().all(|value| value == first).then(|| rewriter.like(node, Op::Literal(first), &[]))
}

/// A view of a literal, or an elementwise op on literals, is a literal of any size.
fn fold_literals(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    if !node.op.is_elementwise() && !matches!(node.op, Op::View(_)) {
        return None;
    }
    let values: Vec<_> = operands.iter().map(|&id| literal(&rewriter.dag[id])).collect::<Option<_>>()?;
    let value = if node.op.is_elementwise() { reference::evaluate_element(node, &values) } else { values[0] };
    Some(rewriter.like(node, Op::Literal(value), &[]))
}

/// An op on small constants is a constant, which the reference interpreter computes.
fn fold_constants(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let is_small = |node: &Node| node.count() <= MAX_FOLDED_ELEMENTS;
    let nodes = operands.iter().map(|&id| &rewriter.dag[id]);
    let folds = !operands.is_empty()
        && nodes.clone().all(|operand| matches!(operand.op, Op::Literal(_) | Op::Constant(_)) && is_small(operand))
        && is_small(node)
        && node.op.coarse().is_none_or(|op| op.is_foldable());
    if !folds {
        return None;
    }
    let values: Vec<_> = nodes.clone().map(|operand| reference::evaluate(operand, &[])).collect();
    let arguments: Vec<_> = nodes.zip(values.iter().map(Vec::as_slice)).collect();
    let result = HostTensor::collect(node.dtype, reference::evaluate(node, &arguments).into_iter());
    Some(rewriter.like(node, Op::Constant(result), &[]))
}

/// A cast, a view, a reduction or a concat that leaves its one operand as it is.
fn no_op(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let &[x] = operands else { return None };
    let changes_nothing = match &node.op {
        Op::View(View::Permute(order)) => order.is_sorted(),
        Op::View(View::Reshape | View::Broadcast | View::Slice { step: 1, .. })
        | Op::Cast
        | Op::Reduce { .. }
        | Op::Concat { .. } => rewriter.dag[x].is(node.dtype, &node.shape),
        _ => false,
    };
    changes_nothing.then_some(x)
}

/// `x * 1`, `x / 1`, `x - 0`, `x + -0`, `x & true` and `x | false` are `x`. Adding 0 is not: it turns -0 into 0.
fn neutral_element(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let is = |id: NodeId, number: i64| literal(&rewriter.dag[id]) == Some(Value::Int(number).cast(node.dtype));
    let is_minus_zero = |id: NodeId| literal(&rewriter.dag[id]) == Some(Value::Float(-0.0));
    match (&node.op, operands) {
        (Op::Binary(Binary::Add), &[x, zero] | &[zero, x]) if is_minus_zero(zero) => Some(x),
        (Op::Binary(Binary::Mul | Binary::Div | Binary::And), &[x, one]) if is(one, 1) => Some(x),
        (Op::Binary(Binary::Mul | Binary::And), &[one, x]) if is(one, 1) => Some(x),
        (Op::Binary(Binary::Sub | Binary::Or), &[x, zero]) if is(zero, 0) => Some(x),
        _ => None,
    }
}

/// `-(-x)` and `!(!x)` are `x`.
fn double_negation(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Unary(Unary::Neg | Unary::Not), &[x]) = (&node.op, operands) else { return None };
    (rewriter.dag[x].op == node.op).then(|| rewriter.dag.operand(x))
}

/// A float that is cast to a larger float type and back is unchanged.
fn cast_round_trip(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let (Op::Cast, &[x]) = (&node.op, operands) else { return None };
    let is_widened = node.dtype.is_float() && dag[x].dtype.is_float() && dag[x].dtype.size() > node.dtype.size();
    (is_widened && dag[x].op == Op::Cast).then(|| dag.operand(x)).filter(|&source| dag[source].dtype == node.dtype)
}

/// A select or a gate whose condition is a literal, or whose two sides are the same.
fn decided_select(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Select | Op::Gate, &[condition, a, b]) = (&node.op, operands) else { return None };
    if a == b {
        return Some(a);
    }
    literal(&rewriter.dag[condition]).map(|condition| if condition.is_true() { a } else { b })
}

/// `sum(select(label == position, value, 0))` along the positions is `value`, if the label is one of them. PyTorch's gradient
/// of `cross_entropy` takes this sum, which would cost a pass over the logits.
fn sum_of_one_hot(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Reduce { kind: Reduce::Sum, axes }, &[terms]) = (&node.op, operands) else { return None };
    let dag = &rewriter.dag;
    let axis = Some(axes.start).filter(|_| axes.len() == 1)?;
    let len = dag[terms].shape[axis];
    let source = |&x: &NodeId| matches!(dag[x].op, Op::Cast | Op::View(View::Reshape)).then(|| dag.operand(x));
    let mut casts = Vec::from_iter(successors(Some(terms), source));
    let select = casts.pop().filter(|&x| dag[x].shape.get(..=axis) == dag[terms].shape.get(..=axis))?;
    let (Op::Select, &[is_label, value, otherwise]) = (&dag[select].op, &dag.operands(select)[..]) else { return None };
    let (Op::Compare(Compare::Eq), &[a, b]) = (&dag[is_label].op, &dag.operands(is_label)[..]) else { return None };
    let unbroadcast = |x: NodeId| if dag[x].op == Op::View(View::Broadcast) { dag.operand(x) } else { x };
    let is_uniform = |x: NodeId| literal(&dag[x]).is_some() || dag[unbroadcast(x)].shape[axis] == 1;
    let is_position = |x: NodeId| {
        let aligned = unbroadcast(x);
        dag[unreshaped(dag, aligned)].op == Op::Iota && dag[aligned].count() == len && dag[aligned].shape[axis] == len
    };
    let (label, _) = [(a, b), (b, a)].into_iter().find(|&(label, other)| is_uniform(label) && is_position(other))?;
    if !is_uniform(value) || literal(&dag[otherwise]).is_none_or(Value::is_true) || dag[label].dtype != DType::I64 {
        return None;
    }

    let mut shape = dag[select].shape.clone();
    shape[axis] = 1;
    let [label, value] =
        [label, value].map(|x| rewriter.view(node, View::Slice { axis, start: 0, step: 1 }, &shape, x));
    let value = casts.into_iter().rev().fold(value, |value, cast| rewriter.cast(node, rewriter.dag[cast].dtype, value));
    let [before_first, end, zero] = [(-1, DType::I64), (len as i64, DType::I64), (0, node.dtype)]
        .map(|(number, dtype)| rewriter.declare(node, Op::Literal(Value::Int(number).cast(dtype)), dtype, &shape, &[]));
    let bounds =
        [[before_first, label], [label, end]].map(|pair| rewriter.apply(node, Op::Compare(Compare::Lt), &pair));
    let is_inside = rewriter.apply(node, Op::Binary(Binary::And), &bounds);
    // As in the sum, adding a zero turns -0 into 0.
    let value = rewriter.apply(node, Op::Binary(Binary::Add), &[value, zero]);
    let sum = rewriter.apply(node, Op::Select, &[is_inside, value, zero]);
    Some(rewriter.reshape(node, &node.shape, sum))
}

/// Two reshapes or two broadcasts are one, and a permute cancels its inverse. Other pairs of permutes stay apart, so
/// that a matmul and its gradient share one copy of the inner one.
fn merge_views(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::View(outer), &[x]) = (&node.op, operands) else { return None };
    let Op::View(inner) = &rewriter.dag[x].op else { return None };
    let source = rewriter.dag.operand(x);
    match (outer, inner) {
        (View::Reshape, View::Reshape) | (View::Broadcast, View::Broadcast) => {
            Some(rewriter.like(node, node.op.clone(), &[source]))
        }
        (View::Permute(outer), View::Permute(inner)) => {
            outer.iter().map(|&axis| inner[axis]).is_sorted().then_some(source)
        }
        _ => None,
    }
}

/// `narrow(view(x))` is `view(narrow(x))`. A GEMM can then take the view through strides, and `x` is stored narrow.
/// More than the viewed elements are cast only for a variable, which gets a rounded copy.
fn cast_before_views(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Op::Cast, DType::BF16 | DType::F16 | DType::U8, &[x]) = (&node.op, node.dtype, operands) else {
        return None;
    };
    let dag = &rewriter.dag;
    let mut views: Vec<_> = dag.through_views(x).take(MAX_VIEWS_OVER_CAST + 1).collect();
    let source = views.pop().filter(|&source| source != x && !matches!(dag[source].op, Op::View(_)))?;
    if dag[source].count() > node.count() && !matches!(dag[source].op, Op::Read(_)) {
        return None;
    }
    let cast = rewriter.cast(node, node.dtype, source);
    Some(views.into_iter().rev().fold(cast, |inner, view| {
        let Node { op, shape, .. } = rewriter.dag[view].clone();
        rewriter.declare(node, op, node.dtype, &shape, &[inner])
    }))
}

/// The sum of one slice of two tensors of different lengths is that slice of their sum. The gradients of concats that grow from
/// one another, as in a DenseNet, then take one addition for each concat, and not one for each of its operands.
fn add_before_slices(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let dag = &rewriter.dag;
    let (Op::Binary(Binary::Add), &[a, b]) = (&node.op, operands) else { return None };
    let slice @ Op::View(View::Slice { axis, step: 1, .. }) = dag[a].op.clone() else { return None };
    let sources = (dag[b].op == slice).then(|| [a, b].map(|x| dag.operand(x)))?;
    let [first, second] = sources.map(|x| dag[x].shape[axis]);
    let mut shape = node.shape.clone();
    shape[axis] = first.min(second);
    // A wide read would keep a loop's `slice_scatter`s from writing in place.
    let is_filled = sources.iter().any(|&x| matches!(dag[x].op, Op::SliceScatter { .. }));
    (first != second && shape != node.shape && !is_filled).then_some(())?;
    let terms = sources.map(|x| rewriter.view(node, View::Slice { axis, start: 0, step: 1 }, &shape, x));
    let sum = rewriter.declare(node, node.op.clone(), node.dtype, &shape, &terms);
    Some(rewriter.like(node, slice, &[sum]))
}

/// `all_reduce(permute(x))` is `permute(all_reduce(x))`, which saves a copy of a transposed gradient.
fn collective_before_permute(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (&Op::Coarse(Coarse::Collective(op)), &[x]) = (&node.op, operands) else { return None };
    let permute @ Op::View(View::Permute(_)) = rewriter.dag[x].op.clone() else { return None };
    let source = rewriter.dag.operand(x);
    if !op.keeps_shape() || matches!(rewriter.dag[source].op, Op::View(View::Permute(_))) {
        return None;
    }
    let collective = rewriter.apply(node, op, &[source]);
    Some(rewriter.like(node, permute, &[collective]))
}
