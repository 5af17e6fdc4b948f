//! A naive interpreter of the unfused graph, against which every back end is tested.
//!
//! Each op is computed in `f64` or `i64`, element by element, and then rounded to its type. The
//! compiler folds constants with it too. A coarse op has its reference in its own file, under `graph/coarse/`.

use crate::base::random::{DIGITS, NEIGHBOUR_BITS, PACKED, Packing};
use crate::base::shape::{self, Lanes};
use crate::base::{Shape, Value, random};
use crate::graph::naive::{Evaluated, lookups, tabulate, with_slice_replaced};
use crate::graph::{Coarse, Node, Op, View, scalar};

mod bounded;
#[cfg(test)]
mod launch;
mod loops;

pub(crate) use bounded::Bounded;
#[cfg(test)]
pub(crate) use launch::Interpreter;

/// The elements of `node`, which must not be an input, a scalar or a variable.
pub(crate) fn evaluate(node: &Node, operands: &[Evaluated<'_>]) -> Vec<Value> {
    evaluate_with_work(node.count(), node, operands)
}

/// One element of an elementwise op.
pub(crate) fn evaluate_element(node: &Node, operands: &[Value]) -> Value {
    let single = Node { shape: Shape::new(), ..node.clone() };
    evaluate(&single, &Vec::from_iter(operands.iter().map(|value| (&single, std::slice::from_ref(value)))))[0]
}

/// [`evaluate`] on the calling thread only, for any op but a matmul or an attention.
pub(crate) fn evaluate_serially(node: &Node, operands: &[Evaluated<'_>]) -> Vec<Value> {
    evaluate_with_work(0, node, operands)
}

/// `work` decides whether the elements are computed in parallel.
fn evaluate_with_work(work: usize, node: &Node, operands: &[Evaluated<'_>]) -> Vec<Value> {
    let each = |element: &(dyn Fn(usize) -> Value + Sync)| tabulate(node.count(), work, element);
    let at = |operand: usize, position: usize| operands[operand].1[position];
    let zero = Value::zero(node.dtype);
    let exact = match &node.op {
        Op::Input(_) | Op::Scalar(_) | Op::Read(_) => unreachable!("the caller supplies values from outside"),
        Op::Constant(values) => values.values().collect(),
        Op::Literal(value) => each(&|_| *value),
        Op::Iota => each(&|i| Value::Int(i as i64)),
        Op::Uniform { stream, packing } => each(&|i| {
            let [seed, counter] = [0, 1].map(|operand| at(operand, 0).int() as u64);
            let bits = |place: u64| random::bits(seed, counter, random::first_place(*stream) + place);
            Value::Float(match packing {
                Packing::None => random::fraction(bits(i as u64), random::precision(node.dtype)),
                Packing::Neighbours => {
                    let shift = (i % PACKED) as u64 * u64::from(NEIGHBOUR_BITS);
                    random::packed_fraction(bits((i / PACKED) as u64), shift, NEIGHBOUR_BITS).into()
                }
                Packing::Scores => {
                    let sides @ [queries, keys] = *node.shape.last_chunk().expect("scores are matrices");
                    random::score_digit(bits, i / (queries * keys), sides, [i / keys % queries, i % keys]) as f64
                        / DIGITS as f64
                }
            })
        }),
        Op::Detach | Op::Materialize | Op::WithGrad | Op::Cast => each(&|i| at(0, i)),
        Op::Unary(op) => each(&|i| scalar::unary(*op, at(0, i))),
        Op::Binary(op) => each(&|i| scalar::binary(*op, at(0, i), at(1, i))),
        Op::Compare(op) => each(&|i| scalar::compare(*op, at(0, i), at(1, i))),
        Op::Select => each(&|i| if at(0, i).is_true() { at(1, i) } else { at(2, i) }),
        Op::Gate => operands[if at(0, 0).is_true() { 1 } else { 2 }].1.to_vec(),
        Op::View(View::Reshape) => operands[0].1.to_vec(),
        Op::View(view) => {
            let positions = view_positions(view, &node.shape, &operands[0].0.shape);
            each(&|i| at(0, positions[i]))
        }
        Op::Concat { axis } => {
            let outer = Lanes::along(&node.shape, *axis).outer;
            let rows = (0..outer).flat_map(|row| {
                operands.iter().map(move |(_, part)| &part[row * part.len() / outer..][..part.len() / outer])
            });
            rows.flatten().copied().collect()
        }
        Op::Reduce { kind, axes } => {
            let lanes = Lanes::across(&operands[0].0.shape, axes.clone());
            each(&|point| {
                let lane = (0..lanes.len).map(|step| at(0, lanes.position(point, step)));
                lane.fold(kind.identity(node.dtype.wide()), |a, b| scalar::binary(kind.combine(), a, b))
            })
        }
        Op::Gather { axis } => {
            let mut gathered = each(&|_| zero);
            for lookup in lookups(node, operands[0].0, operands[1], *axis) {
                gathered[lookup.dense] = at(0, lookup.indexed);
            }
            gathered
        }
        Op::SliceScatter { axis } => with_slice_replaced(operands[0], operands[1], operands[2].1, *axis),
        Op::Coarse(Coarse::Loop(part)) => loops::exit_of(part, operands),
        Op::Coarse(op) => op.evaluate(operands, node),
    };
    each(&|i| exact[i].cast(node.dtype))
}

/// For each element of a view other than a reshape, its position in the operand.
fn view_positions(view: &View, result: &[usize], operand: &[usize]) -> Vec<usize> {
    if result.contains(&0) {
        return Vec::new();
    }
    let strides = shape::strides(operand);
    let offset = |axis: usize, i: usize| match *view {
        View::Permute(ref order) => i * strides[order[axis]],
        View::Slice { axis: sliced, start, step } if axis == sliced => {
            (start as i64 + i as i64 * step) as usize * strides[axis]
        }
        _ => i % operand[axis] * strides[axis],
    };
    result.iter().enumerate().fold(vec![0], |outer, (axis, &size)| {
        let offsets: Vec<_> = (0..size).map(|i| offset(axis, i)).collect();
        outer.iter().flat_map(|start| offsets.iter().map(move |offset| start + offset)).collect()
    })
}
