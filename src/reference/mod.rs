//! A naive interpreter of the unfused graph, against which every back end is tested.
//!
//! Each op is computed in `f64` or `i64`, element by element, and then rounded to its type. The
//! compiler folds constants with it too.

use rayon::prelude::*;

use crate::base::shape::{self, Lanes};
use crate::base::{Value, random};
use crate::graph::{Binary, Custom, Node, Op, Port, View, scalar};

mod attention;
mod bounded;
#[cfg(test)]
mod launch;
mod products;

pub(crate) use bounded::Bounded;
#[cfg(test)]
pub(crate) use launch::Interpreter;

/// More than the compiler ever folds, so planning starts no thread.
const PARALLEL_WORK: usize = 1 << 15;

/// An operand's node, and its elements in row-major order.
pub(crate) type Argument<'a> = (&'a Node, &'a [Value]);

/// The elements of `node`, which must not be an input, a scalar or a variable.
pub(crate) fn evaluate(node: &Node, operands: &[Argument<'_>]) -> Vec<Value> {
    evaluate_as(node.count(), node, operands)
}

/// The same on this thread, for any op but a product or an attention.
pub(crate) fn evaluate_alone(node: &Node, operands: &[Argument<'_>]) -> Vec<Value> {
    evaluate_as(0, node, operands)
}

fn evaluate_as(work: usize, node: &Node, operands: &[Argument<'_>]) -> Vec<Value> {
    let each = |element: &(dyn Fn(usize) -> Value + Sync)| tabulate(node.count(), work, element);
    let at = |operand: usize, position: usize| operands[operand].1[position];
    let zero = Value::zero(node.dtype);
    let add = |a, b| scalar::binary(Binary::Add, a, b);
    let floats = |numbers: Vec<f64>| numbers.into_iter().map(Value::Float).collect();
    let exact = match &node.op {
        Op::Input(_) | Op::Scalar(_) | Op::Read(_) => unreachable!("the caller supplies values from outside"),
        Op::Collective(_) => unreachable!("the reference is one rank, which has none"),
        Op::Constant(values) => values.values().collect(),
        Op::Literal(value) => each(&|_| *value),
        Op::Iota => each(&|i| Value::Int(i as i64)),
        Op::Uniform { stream } => each(&|i| {
            let bits =
                random::bits(at(0, 0).int() as u64, at(1, 0).int() as u64, random::first_place(*stream) + i as u64);
            Value::Float(random::fraction(bits, random::precision(node.dtype)))
        }),
        Op::Detach | Op::WithGrad | Op::Cast => each(&|i| at(0, i)),
        Op::Unary(op) => each(&|i| scalar::unary(*op, at(0, i))),
        Op::Binary(op) => each(&|i| scalar::binary(*op, at(0, i), at(1, i))),
        Op::Compare(op) => each(&|i| scalar::compare(*op, at(0, i), at(1, i))),
        Op::Select => each(&|i| if at(0, i).is_true() { at(1, i) } else { at(2, i) }),
        Op::Gate => operands[if at(0, 0).is_true() { 1 } else { 2 }].1.to_vec(),
        Op::View(View::Reshape) => operands[0].1.to_vec(),
        Op::View(view) => {
            let positions = viewed(view, &node.shape, &operands[0].0.shape);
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
        Op::Cumsum { axis } => {
            let lanes = Lanes::along(&node.shape, *axis);
            let mut sums = operands[0].1.to_vec();
            for (point, step) in elements(lanes).filter(|&(_, step)| step > 0) {
                let here = lanes.position(point, step);
                sums[here] = add(sums[here - lanes.inner], sums[here]);
            }
            sums
        }
        Op::Argsort { axis, descending } => {
            let all = Lanes::along(&operands[0].0.shape, *axis);
            let kept = Lanes::along(&node.shape, *axis);
            let mut positions = each(&|_| zero);
            for point in 0..all.points() {
                let key = |step| at(0, all.position(point, step));
                let mut order = Vec::from_iter(0..all.len);
                order.sort_by(
                    |&a, &b| if *descending { scalar::order(key(b), key(a)) } else { scalar::order(key(a), key(b)) },
                );
                (0..kept.len).for_each(|step| positions[kept.position(point, step)] = Value::Int(order[step] as i64));
            }
            positions
        }
        Op::Gather { axis } => {
            let mut picked = each(&|_| zero);
            for (near, far, _) in indexed(node, operands[0].0, operands[1], *axis) {
                picked[near] = at(0, far);
            }
            picked
        }
        Op::ScatterAdd { axis } => {
            let mut sums = each(&|_| zero);
            for (near, far, is_inside) in indexed(operands[0].0, node, operands[1], *axis) {
                sums[far] = if is_inside { add(sums[far], at(0, near)) } else { sums[far] };
            }
            sums
        }
        Op::SliceScatter { axis } => {
            let all = Lanes::along(&node.shape, *axis);
            let part = Lanes::along(&operands[1].0.shape, *axis);
            let mut values = operands[0].1.to_vec();
            let start = at(2, 0).int().clamp(0, (all.len - part.len) as i64);
            for (point, step) in elements(part) {
                values[all.position(point, start as usize + step)] = at(1, part.position(point, step));
            }
            values
        }
        Op::Custom { op, part } => custom(op, *part, operands),
        Op::Matmul(_) => floats(products::matmul(operands[0], operands[1])),
        Op::Epilogue(op) => floats(products::epilogue(op, operands)),
        Op::Conv(op) => floats(products::conv(op, node, [operands[0], operands[1]])),
        Op::Attention(op) => {
            let results = attention::evaluate(op, node, operands, attention::Errors::default());
            results.into_iter().map(|(value, _)| Value::Float(value)).collect()
        }
    };
    each(&|i| exact[i].cast(node.dtype))
}

/// One output of a user's op, by its CPU version. If that fails, the values are NaN or 0.
fn custom(op: &Custom, part: usize, operands: &[Argument<'_>]) -> Vec<Value> {
    let aligned = |port: &Port| vec![0_u64; port.bytes().div_ceil(8)];
    let mut inputs: Vec<_> = op.inputs.iter().map(aligned).collect();
    let mut outputs: Vec<_> = op.outputs.iter().map(aligned).collect();
    let given = inputs.iter_mut().zip(operands).map(|(words, (node, values))| {
        let bytes = &mut bytemuck::cast_slice_mut(words)[..values.len() * node.dtype.size()];
        bytes.chunks_exact_mut(node.dtype.size()).zip(*values).for_each(|(slot, value)| value.write(node.dtype, slot));
        &*bytes
    });
    let results =
        outputs.iter_mut().zip(&op.outputs).map(|(words, port)| &mut bytemuck::cast_slice_mut(words)[..port.bytes()]);
    let has_run = op.run(given, results).is_ok();
    let port = &op.outputs[part];
    let elements = bytemuck::cast_slice(&outputs[part])[..port.bytes()].chunks_exact(port.dtype.size());
    elements.map(|bytes| if has_run { Value::read(port.dtype, bytes) } else { Value::Float(f64::NAN) }).collect()
}

/// `count` results, on all cores if that is much `work`.
fn tabulate<T: Send>(count: usize, work: usize, result: impl Fn(usize) -> T + Send + Sync) -> Vec<T> {
    if work < PARALLEL_WORK {
        (0..count).map(result).collect()
    } else {
        (0..count).into_par_iter().map(result).collect()
    }
}

fn elements(lanes: Lanes) -> impl Iterator<Item = (usize, usize)> {
    (0..lanes.points()).flat_map(move |point| (0..lanes.len).map(move |step| (point, step)))
}

/// Pairs each position of `near` with the position of `far` that its clamped index names, and says
/// whether the index was in range.
fn indexed(near: &Node, far: &Node, (node, indices): Argument<'_>, axis: usize) -> Vec<(usize, usize, bool)> {
    let near = Lanes::along(&near.shape, axis);
    let far = Lanes::along(&far.shape, axis);
    let pairs = elements(near).filter(|_| far.len > 0).map(|(point, step)| {
        let here = near.position(point, step);
        let index = indices[if node.shape.len() == 1 { step } else { here }].int();
        (here, far.position(point, index.clamp(0, far.len as i64 - 1) as usize), (0..far.len as i64).contains(&index))
    });
    pairs.collect()
}

/// For each element of a view that is no reshape, its position in the operand.
fn viewed(view: &View, result: &[usize], operand: &[usize]) -> Vec<usize> {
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
