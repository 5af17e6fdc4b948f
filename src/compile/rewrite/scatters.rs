//! The rules of the `lower` pass for scatters.
//!
//! | Rule | Makes |
//! |---|---|
//! | `scatter-as-compare` | Comparisons that fuse, from a scatter of very few values |
//! | `compact-scatter` | A scatter into one row for each index, and a gather from that, which fuses with the users |
//! | `flatten-scatter` | One list of indices, where each lane has its own and sorting is fastest |
//! | `sort-scatter` | A sort of the indices and a [`SortedScatter`]. Scatters by the same indices then share the sort |

use super::rewriter::Rewriter;
use crate::base::shape::{self, Lanes};
use crate::base::{DType, Value};
use crate::compile::ops::ScatterMethod;
use crate::compile::ops::strides::unreshaped;
use crate::graph::{
    Argsort, Binary, Coarse, Compare, Fold, Node, NodeId, Op, Reduce, Role, Scatter, SortedScatter, View,
};

/// A scatter of up to this many values a lane becomes comparisons, which fuse.
const MAX_COMPARED_INDICES: usize = 4;
/// Up to here an `f32` holds each integer, and sorts in half the bytes.
const MAX_FLOAT_INDEX: usize = 1 << 24;

fn as_scatter(node: &Node, operands: &[NodeId]) -> Option<(Scatter, NodeId, NodeId)> {
    let (&Op::Coarse(Coarse::Scatter(op)), &[values, indices]) = (&node.op, operands) else { return None };
    Some((op, values, indices))
}

fn sorts(rewriter: &Rewriter<'_>, node: &Node, op: Scatter, operands: [NodeId; 2]) -> bool {
    ScatterMethod::choose(&rewriter.dag, op, operands, node.shape[op.axis], rewriter.machine) == ScatterMethod::Sorted
}

/// A scatter of very few values becomes a reduction of `select(index == position, value, identity)`.
pub(super) fn scatter_as_compare(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (Scatter { axis, fold }, values, indices) = as_scatter(node, operands)?;
    let kind = match fold {
        Fold::Sum => Reduce::Sum,
        Fold::Max => Reduce::Max,
        Fold::Prod => return None,
    };
    let Lanes { outer, len, inner } = Lanes::along(&rewriter.dag[values].shape, axis);
    let size = node.shape[axis];
    let pairs = [outer, len, size, inner];
    if len > MAX_COMPARED_INDICES || !shape::is_legal(&pairs) {
        return None;
    }
    let positions = rewriter.declare(node, Op::Iota, DType::I64, &[size], &[]);
    let value_shape = [outer, len, 1, inner];
    let index_shape = if rewriter.dag[indices].shape.len() == 1 { [1, len, 1, 1] } else { value_shape };
    let mut for_each_pair = |x: NodeId, shape: [usize; 4]| {
        let aligned = rewriter.reshape(node, &shape, x);
        rewriter.view(node, View::Broadcast, &pairs, aligned)
    };
    let values = for_each_pair(values, value_shape);
    let indices = for_each_pair(indices, index_shape);
    let positions = for_each_pair(positions, [1, 1, size, 1]);
    let hits = rewriter.apply(node, Op::Compare(Compare::Eq), &[indices, positions]);
    let identity = rewriter.declare(node, Op::Literal(kind.identity(node.dtype)), node.dtype, &pairs, &[]);
    let terms = rewriter.apply(node, Op::Select, &[hits, values, identity]);
    let folded = rewriter.apply(node, Op::Reduce { kind, axes: 1..2 }, &[terms]);
    Some(rewriter.reshape(node, &node.shape, folded))
}

/// Most rows of a large table's gradient are zero. Each of the others gets the place of the last index that names it.
pub(super) fn compact_scatter(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (op @ Scatter { axis, fold }, values, indices) = as_scatter(node, operands)?;
    let value_shape = rewriter.dag[values].shape.clone();
    let lanes @ Lanes { outer, len, inner } = Lanes::along(&value_shape, axis);
    let size = node.shape[axis];
    if rewriter.dag[indices].count() != len || !rewriter.machine.gpu()?.compacts_scatter(lanes, size, node.dtype) {
        return None;
    }
    let indices = rewriter.reshape(node, &[len], indices);
    let positions = rewriter.declare(node, Op::Iota, DType::I64, &[len], &[]);
    let last = Scatter { axis: 0, fold: Fold::Max };
    let places = rewriter.declare(node, last.into(), DType::I64, &[size], &[positions, indices]);
    let own_places = rewriter.apply(node, Op::Gather { axis: 0 }, &[places, indices]);
    let own_places = if_inside(rewriter, node, indices, size, own_places);
    let compact = rewriter.declare(node, op.into(), node.dtype, &value_shape, &[values, own_places]);

    let shape = [outer, size, inner];
    let compact = rewriter.reshape(node, &[outer, len, inner], compact);
    let rows = rewriter.apply(node, Op::Gather { axis: 1 }, &[compact, places]);
    let nowhere = rewriter.declare(node, Op::Literal(Value::Int(-1)), DType::I64, &[size], &[]);
    let is_named = rewriter.apply(node, Op::Compare(Compare::Lt), &[nowhere, places]);
    let is_named = rewriter.reshape(node, &[1, size, 1], is_named);
    let is_named = rewriter.view(node, View::Broadcast, &shape, is_named);
    let identity = rewriter.declare(node, Op::Literal(fold.identity(node.dtype)), node.dtype, &shape, &[]);
    let result = rewriter.apply(node, Op::Select, &[is_named, rows, identity]);
    Some(rewriter.reshape(node, &node.shape, result))
}

/// `new_indices` where `indices` are below `size`. Elsewhere it gives an index that a scatter skips, as it would have.
fn if_inside(rewriter: &mut Rewriter<'_>, at: &Node, indices: NodeId, size: usize, new_indices: NodeId) -> NodeId {
    let shape = rewriter.dag[indices].shape.clone();
    let [outside, end] =
        [-1, size as i64].map(|number| rewriter.declare(at, Op::Literal(Value::Int(number)), DType::I64, &shape, &[]));
    let bounds = [[outside, indices], [indices, end]].map(|pair| rewriter.apply(at, Op::Compare(Compare::Lt), &pair));
    let is_inside = rewriter.apply(at, Op::Binary(Binary::And), &bounds);
    rewriter.apply(at, Op::Select, &[is_inside, new_indices, outside])
}

/// Each index becomes the position of its element in the whole result.
pub(super) fn flatten_scatter(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (op @ Scatter { axis, fold }, values, indices) = as_scatter(node, operands)?;
    let lanes @ Lanes { outer, len, inner } = Lanes::along(&rewriter.dag[values].shape, axis);
    let size = node.shape[axis];
    let is_shared = rewriter.dag[indices].count() == len;
    if is_shared || !sorts(rewriter, node, op, [values, indices]) {
        return None;
    }
    let shape = [outer, len, inner];
    let indices = rewriter.reshape(node, &shape, indices);
    let [row, block] = [inner as i64, (size * inner) as i64]
        .map(|number| rewriter.declare(node, Op::Literal(Value::Int(number)), DType::I64, &shape, &[]));
    let [block_number, column] = [[outer, 1, 1], [1, 1, inner]].map(|aligned| {
        let positions = rewriter.declare(node, Op::Iota, DType::I64, &[shape::count(&aligned)], &[]);
        let positions = rewriter.reshape(node, &aligned, positions);
        rewriter.view(node, View::Broadcast, &shape, positions)
    });
    let mut binary = |op, a, b| rewriter.apply(node, Op::Binary(op), &[a, b]);
    let terms = [binary(Binary::Mul, block_number, block), binary(Binary::Mul, indices, row), column];
    let position = terms.into_iter().reduce(|a, b| binary(Binary::Add, a, b))?;
    let position = if_inside(rewriter, node, indices, size, position);
    let flat = [values, position].map(|x| rewriter.reshape(node, &[lanes.elements()], x));
    let scattered = rewriter.declare(node, Scatter { axis: 0, fold }.into(), node.dtype, &[node.count()], &flat);
    Some(rewriter.reshape(node, &node.shape, scattered))
}

pub(super) fn sort_scatter(rewriter: &mut Rewriter<'_>, node: &Node, operands: &[NodeId]) -> Option<NodeId> {
    let (op @ Scatter { axis, fold }, values, indices) = as_scatter(node, operands)?;
    let lanes @ Lanes { outer, len, inner } = Lanes::along(&rewriter.dag[values].shape, axis);
    let size = node.shape[axis];
    if rewriter.dag[indices].count() != len || !sorts(rewriter, node, op, [values, indices]) {
        return None;
    }
    let indices = rewriter.reshape(node, &[len], indices);
    // Rounding keeps an index that is out of range on its side of all that are not.
    let keys = if size <= MAX_FLOAT_INDEX { rewriter.cast(node, DType::F32, indices) } else { indices };
    let order = rewriter.apply(node, Argsort { axis: 0, descending: false }, &[keys]);
    let (source, rows) =
        looked_up(rewriter, node, values, lanes).map_or((values, None), |(source, rows)| (source, Some(rows)));
    let mut in_order = |list| rewriter.apply(node, Op::Gather { axis: 0 }, &[list, order]);
    let lists = [rows.map_or(order, &mut in_order), in_order(indices)];
    let source = rewriter.reshape(node, &[outer, rewriter.dag[source].count() / lanes.points(), inner], source);
    let operands = [source, lists[0], lists[1]];
    let scattered = rewriter.declare(node, SortedScatter(fold).into(), node.dtype, &[outer, size, inner], &operands);
    Some(rewriter.reshape(node, &node.shape, scattered))
}

/// If `values` are rows from a gather, and the scatter had better read them where they are: their source, and their list.
fn looked_up(rewriter: &mut Rewriter<'_>, at: &Node, values: NodeId, lanes: Lanes) -> Option<(NodeId, NodeId)> {
    let dag = &rewriter.dag;
    let values = unreshaped(dag, values);
    let is_cast = dag[values].op == Op::Cast;
    let gather = if is_cast { unreshaped(dag, dag.operand(values)) } else { values };
    let (&Op::Gather { axis }, &[source, rows]) = (&dag[gather].op, &dag.operands(gather)[..]) else { return None };
    let is_in_memory = match dag[unreshaped(dag, source)].op {
        Op::Read(variable) if rewriter.trace.variables[variable].role == Role::Table => return None,
        Op::Read(_) | Op::Coarse(_) => !is_cast,
        _ => false,
    };
    let fits = Lanes::along(&dag[gather].shape, axis) == lanes && *dag[rows].shape == [lanes.len];
    let pays = is_in_memory || dag[source].count() <= dag[gather].count();
    (fits && pays && dag[gather].round == at.round).then(|| (rewriter.cast(at, at.dtype, source), rows))
}
