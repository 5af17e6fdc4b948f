//! The type and shape rule of each op. Every node passes through it, from users and from passes.

use super::{Dag, Node, NodeId, Op, Port, Reduce, View};
use crate::base::{DType, shape};

impl Dag {
    /// Whether `node` is a well-formed result of these operands.
    ///
    /// `Tensor` turns a user's mistake into an error before it builds a node, so only a file can
    /// offer a wrong one. The compiler relies on nothing but these rules.
    pub fn admits(&self, node: &Node, operands: &[NodeId]) -> bool {
        if !shape::is_legal(&node.shape) {
            return false;
        }
        let operands: Vec<&Node> = operands.iter().map(|&id| &self[id]).collect();
        let dtype = node.dtype;
        let shape = node.shape.as_slice();
        let same = |other: &Node| other.dtype == dtype && *other.shape == *shape;
        let same_but = |other: &Node, axis: usize| {
            let rank = shape.len();
            other.dtype == dtype
                && other.shape.len() == rank
                && axis < rank
                && (0..rank).all(|each| each == axis || other.shape[each] == shape[each])
        };
        let indexes = |indices: &Node, picked: &[usize], axis: usize| {
            indices.dtype == DType::I64 && (*indices.shape == *picked || *indices.shape == [picked[axis]])
        };
        match (&node.op, operands.as_slice()) {
            (Op::Input(_) | Op::Read(_), []) => true,
            (Op::Scalar(_), []) => shape.is_empty(),
            (Op::Constant(values), []) => values.dtype() == dtype && values.len() == node.count(),
            (Op::Literal(value), []) => value.cast(dtype) == *value || value.float().is_nan(),
            (Op::Iota, []) => dtype == DType::I64,
            (Op::Uniform { .. }, [seed, draws]) => {
                dtype.is_float() && [seed, draws].iter().all(|part| part.dtype == DType::I64 && part.shape.is_empty())
            }
            (Op::Detach, [x]) | (Op::WithGrad, [x, ..]) => same(x),
            (Op::Cast, [x]) => x.shape == node.shape,
            (Op::Unary(op), [x]) => same(x) && op.accepts(dtype),
            (Op::Binary(op), [a, b]) => same(a) && same(b) && op.accepts(dtype),
            (Op::Compare(_), [a, b]) => {
                let comparable = a.dtype == b.dtype && a.dtype != DType::Bool;
                comparable && dtype == DType::Bool && a.shape == node.shape && b.shape == node.shape
            }
            (Op::Select, [mask, a, b]) => mask.dtype == DType::Bool && mask.shape == node.shape && same(a) && same(b),
            (Op::Gate, [condition, a, b]) => {
                condition.dtype == DType::Bool && condition.shape.is_empty() && same(a) && same(b)
            }
            (Op::View(view), [x]) => {
                x.dtype == dtype
                    && match view {
                        View::Reshape => x.count() == node.count(),
                        View::Permute(order) => {
                            let rank = x.shape.len();
                            let complete = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
                            complete && order.iter().map(|&axis| x.shape[axis]).eq(shape.iter().copied())
                        }
                        View::Broadcast => {
                            x.shape.len() == shape.len() && x.shape.iter().zip(shape).all(|(a, b)| a == b || *a == 1)
                        }
                        View::Slice { axis, start, step } => {
                            same_but(x, *axis) && {
                                let size = x.shape[*axis] as i128;
                                let len = shape[*axis] as i128;
                                let inside = |i: i128| (0..size).contains(&(*start as i128 + i * i128::from(*step)));
                                let is_tame = (1..=size.max(1)).contains(&i128::from(*step).abs());
                                is_tame && (len == 0 || inside(0) && inside(len - 1))
                            }
                        }
                    }
            }
            (Op::Concat { axis }, parts @ [_, ..]) => {
                parts.iter().all(|part| same_but(part, *axis))
                    && parts.iter().map(|part| part.shape[*axis] as u128).sum::<u128>() == shape[*axis] as u128
            }
            (Op::Reduce { kind, axes }, [x]) => {
                let kept = x.shape.iter().enumerate().map(|(axis, &size)| if axes.contains(&axis) { 1 } else { size });
                let fits = x.dtype == dtype && dtype != DType::Bool && kept.eq(shape.iter().copied());
                let is_defined =
                    |sizes: &[usize]| if *kind == Reduce::Sum { is_wide_number(dtype) } else { !sizes.contains(&0) };
                fits && x.shape.get(axes.clone()).is_some_and(is_defined)
            }
            (Op::Cumsum { axis }, [x]) => same(x) && *axis < shape.len() && is_wide_number(dtype),
            (Op::Argsort { axis, .. }, [x]) => {
                let positions = Node { dtype: DType::I64, ..Node::clone(x) };
                same_but(&positions, *axis) && shape[*axis] <= x.shape[*axis] && is_wide_number(x.dtype)
            }
            (Op::Gather { axis }, [data, indices]) => same_but(data, *axis) && indexes(indices, shape, *axis),
            (Op::ScatterAdd { axis }, [values, indices]) => {
                same_but(values, *axis) && indexes(indices, &values.shape, *axis) && is_wide_number(dtype)
            }
            (Op::Matmul(_), [a, b]) => match (a.shape.as_slice(), b.shape.as_slice(), shape) {
                ([left @ .., m, k], [right @ .., k2, n], [batch @ .., m2, n2]) => {
                    let types = dtype.is_float() && a.dtype == dtype && b.dtype == dtype;
                    types && left == batch && right == batch && (m, k, n) == (m2, k2, n2)
                }
                _ => false,
            },
            (Op::SliceScatter { axis }, [base, values, start]) => {
                let is_position = start.dtype == DType::I64 && start.shape.is_empty();
                same(base) && same_but(values, *axis) && values.shape[*axis] <= shape[*axis] && is_position
            }
            (Op::Attention(op), all) => op.result(all).is_some_and(|result| result.0 == dtype && result.1 == *shape),
            (Op::Conv(op), [a, b]) => {
                let types = dtype.is_float() && a.dtype == dtype && b.dtype == dtype;
                types && op.relates(op.part.arrange(shape, [&a.shape, &b.shape]))
            }
            (Op::Epilogue(op), all) => op.admits(node, all),
            (Op::Collective(op), [x]) => op.admits(node, x),
            (Op::Custom { op, part }, all) => {
                let fits = |(port, node): (&Port, &Node)| port.dtype == node.dtype && port.shape == node.shape;
                let ports = op.inputs.iter().chain(op.outputs.get(*part));
                ports.clone().count() == all.len() + 1 && ports.zip(all.iter().copied().chain([node])).all(fits)
            }
            _ => false,
        }
    }
}

/// The ops that have kernels of their own take only wide number types.
fn is_wide_number(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I64)
}
