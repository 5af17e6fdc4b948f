//! The shape rule of each op: the type and shape of its result, given its operands.
//!
//! Recording, the `.rfn` reader and the compiler's rewrites all make nodes through this one rule, and kernels rely on
//! nothing else to stay within their buffers. A coarse op's rule is in its own file.

use super::{Dag, Node, NodeId, Op, Reduce, Unary, View};
use crate::base::random::Packing;
use crate::base::{DType, Shape, shape};

/// The element type and the shape of a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TensorType {
    pub dtype: DType,
    pub shape: Shape,
}

impl TensorType {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The same type, with another size on one axis.
    pub fn resized(mut self, axis: usize, size: usize) -> Inferred {
        *self.shape.get_mut(axis).ok_or(Misfit::Operands)? = size;
        Ok(self)
    }
}

/// Why shape inference failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
    /// The operands do not fit the op, or give another type than the declared one.
    Operands,
    /// The operands leave the result open, as for a reshape, and no type was declared.
    Undeclared,
}

pub(crate) type Inferred = Result<TensorType, Misfit>;

/// The result type that the caller declared, if any.
#[derive(Clone, Copy)]
pub(crate) struct Declared<'a>(Option<&'a TensorType>);

impl<'a> Declared<'a> {
    pub fn get(self) -> Result<&'a TensorType, Misfit> {
        self.0.ok_or(Misfit::Undeclared)
    }

    pub fn size(self, axis: usize) -> Result<usize, Misfit> {
        self.get()?.shape.get(axis).copied().ok_or(Misfit::Operands)
    }
}

pub(crate) fn require(condition: bool) -> Result<(), Misfit> {
    if condition { Ok(()) } else { Err(Misfit::Operands) }
}

/// The operands, if there are `N` of them.
pub(crate) fn exactly<'a, const N: usize>(operands: &[&'a Node]) -> Result<[&'a Node; N], Misfit> {
    operands.try_into().map_err(|_| Misfit::Operands)
}

/// Sums, sorts and scatters take only these types. Recording widens the others first.
pub(crate) fn is_wide_number(dtype: DType) -> bool {
    dtype == dtype.wide() && dtype != DType::Bool
}

/// Whether `indices` has an index for each element of `gathered`, or one list along `axis` that all lanes share.
pub(crate) fn indices_fit(indices: &Node, gathered: &[usize], axis: usize) -> bool {
    indices.is(DType::I64, gathered) || gathered.get(axis).is_some_and(|&size| indices.is(DType::I64, &[size]))
}

impl Op {
    /// The type of the result. If one is `declared`, the result has to have it.
    pub fn result_type(&self, operands: &[&Node], declared: Option<&TensorType>) -> Inferred {
        let result = self.infer(operands, Declared(declared))?;
        require(declared.is_none_or(|declared| *declared == result))?;
        Ok(result)
    }

    fn infer(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let like = |node: &Node, fits: bool| require(fits).map(|()| node.tensor_type());
        let same = |a: &Node, b: &Node| a.is(b.dtype, &b.shape);
        let as_declared = |fits: &dyn Fn(&TensorType) -> bool| {
            let result = declared.get()?;
            require(shape::is_legal(&result.shape) && fits(result)).map(|()| result.clone())
        };
        match (self, operands) {
            (Self::Input(_) | Self::Read(_), []) => as_declared(&|_| true),
            (Self::Scalar(_), []) => as_declared(&|result| result.shape.is_empty()),
            (Self::Constant(values), []) => {
                as_declared(&|result| values.dtype() == result.dtype && values.len() == shape::count(&result.shape))
            }
            (Self::Literal(value), []) => {
                as_declared(&|result| value.cast(result.dtype) == *value || value.float().is_nan())
            }
            (Self::Iota, []) => as_declared(&|result| result.dtype == DType::I64),
            (Self::Uniform { packing, .. }, [seed, counter]) => {
                let has_bits =
                    |dtype: DType| if *packing == Packing::None { dtype.is_float() } else { dtype == DType::F32 };
                let has_axes = |rank: usize| *packing != Packing::Scores || rank >= 2;
                as_declared(&|result| {
                    has_bits(result.dtype)
                        && has_axes(result.shape.len())
                        && seed.is(DType::I64, &[])
                        && same(seed, counter)
                })
            }
            (Self::Detach | Self::Materialize, [x]) | (Self::WithGrad, [x, ..]) => Ok(x.tensor_type()),
            (Self::Cast, [x]) => Ok(TensorType::new(declared.get()?.dtype, &x.shape)),
            (Self::Unary(op), [x]) => like(x, op.accepts(x.dtype)),
            (Self::Binary(op), [a, b]) => like(a, same(a, b) && op.accepts(a.dtype)),
            (Self::Compare(_), [a, b]) => {
                require(same(a, b) && a.dtype != DType::Bool)?;
                Ok(TensorType::new(DType::Bool, &a.shape))
            }
            (Self::Select, [mask, a, b]) => like(a, same(a, b) && mask.is(DType::Bool, &a.shape)),
            (Self::Gate, [condition, a, b]) => like(a, same(a, b) && condition.is(DType::Bool, &[])),
            (Self::View(View::Reshape), [x]) => {
                as_declared(&|result| result.dtype == x.dtype && shape::count(&result.shape) == x.count())
            }
            (Self::View(View::Broadcast), [x]) => as_declared(&|result| {
                let repeats = x.shape.iter().zip(&result.shape).all(|(from, to)| from == to || *from == 1);
                result.dtype == x.dtype && result.shape.len() == x.shape.len() && repeats
            }),
            (Self::View(View::Permute(order)), [x]) => {
                let rank = x.shape.len();
                require(order.len() == rank && (0..rank).all(|axis| order.contains(&axis)))?;
                Ok(TensorType { dtype: x.dtype, shape: order.iter().map(|&axis| x.shape[axis]).collect() })
            }
            (&Self::View(View::Slice { axis, start, step }), [x]) => {
                let len = declared.size(axis)?;
                let result = x.tensor_type().resized(axis, len)?;
                require(slice_fits(x.shape[axis], start, step, len)).map(|()| result)
            }
            (&Self::Concat { axis }, [first, ..]) => {
                let sizes = operands.iter().map(|part| size_along(part, first, axis));
                let total = sizes.into_iter().try_fold(0_usize, |total, size| Ok(total.saturating_add(size?)))?;
                first.tensor_type().resized(axis, total)
            }
            (Self::Reduce { kind, axes }, [x]) => {
                let reduced = x.shape.get(axes.clone()).ok_or(Misfit::Operands)?;
                require(match kind {
                    Reduce::Sum => is_wide_number(x.dtype),
                    Reduce::Max | Reduce::Min => x.dtype != DType::Bool && !reduced.contains(&0),
                })?;
                axes.clone().try_fold(x.tensor_type(), |result, axis| result.resized(axis, 1))
            }
            (&Self::Gather { axis }, [data, indices]) => {
                let count = indices.shape.get(if indices.shape.len() == 1 { 0 } else { axis });
                let result = data.tensor_type().resized(axis, *count.ok_or(Misfit::Operands)?)?;
                require(indices_fit(indices, &result.shape, axis)).map(|()| result)
            }
            (&Self::SliceScatter { axis }, [base, values, start]) => {
                let fits = size_along(values, base, axis)? <= base.shape[axis];
                like(base, fits && (start.is(DType::I64, &[]) || (axis > 0 && start.is(DType::I64, &base.shape[..1]))))
            }
            (Self::Coarse(op), _) => op.result_type(operands, declared),
            _ => Err(Misfit::Operands),
        }
    }

    /// Describes the operands that the op takes in a `.rfn` file. In an error, the text follows the name of the op.
    pub fn signature(&self) -> &'static str {
        match self {
            Self::Input(_) | Self::Scalar(_) | Self::Read(_) | Self::Constant(_) | Self::Literal(_) => "takes nothing",
            Self::Iota | Self::Uniform { .. } => "takes nothing",
            Self::Detach | Self::Materialize | Self::WithGrad => "takes one operand, and keeps its type and shape",
            Self::Cast => "takes one operand, and keeps its shape",
            Self::Unary(Unary::Not) => "takes one bool, and keeps its shape",
            Self::Unary(op) if op.accepts(DType::I64) => "takes one number tensor, and keeps its type and shape",
            Self::Unary(_) => "takes one float tensor, and keeps its type and shape",
            Self::Binary(op) if op.accepts(DType::Bool) => "takes two bools that broadcast",
            Self::Binary(op) if op.accepts(DType::I64) => "takes two operands of one number type that broadcast",
            Self::Binary(_) => "takes two operands of one float type that broadcast",
            Self::Compare(_) => "takes two operands of one number type that broadcast, and gives bool",
            Self::Select => "takes a bool and two operands of one type, which all broadcast",
            Self::Gate => "takes a bool[] and two operands of one type that broadcast",
            Self::View(View::Reshape) => "takes one operand, and keeps its type and its number of elements",
            Self::View(View::Broadcast) => "takes one operand of the result's type, which broadcasts to its shape",
            Self::View(View::Permute(_)) => "takes one operand, and an order that lists each axis once",
            Self::View(View::Slice { .. }) => "takes one operand, changes only the size of `axis`, and stays within it",
            Self::Concat { .. } => "takes operands of one type, whose shapes differ only on `axis`",
            Self::Reduce { kind: Reduce::Sum, .. } => "takes one f32, f64 or i64 operand, and keeps `axes` with size 1",
            Self::Reduce { .. } => "takes one number tensor, and keeps `axes`, which are not empty, with size 1",
            Self::Gather { .. } => "takes data, and i64 indices that have one axis or the result's shape",
            Self::SliceScatter { .. } => {
                "takes a tensor, values that differ from it only by being shorter on `axis`, and an i64[], or one i64 for each index of axis 0"
            }
            Self::Coarse(op) => op.signature(),
        }
    }
}

/// The size of `node` on `axis`. Its type and its other sizes must equal those of `other`.
fn size_along(node: &Node, other: &Node, axis: usize) -> Result<usize, Misfit> {
    let size = *node.shape.get(axis).ok_or(Misfit::Operands)?;
    require(node.tensor_type() == other.tensor_type().resized(axis, size)?).map(|()| size)
}

/// Whether `len` elements, `step` apart from `start` on, lie within an axis of `size`.
fn slice_fits(size: usize, start: usize, step: i64, len: usize) -> bool {
    let size = size as i128;
    let is_inside = |element: usize| (0..size).contains(&(start as i128 + element as i128 * i128::from(step)));
    (1..=size.max(1)).contains(&i128::from(step).abs()) && (len == 0 || is_inside(0) && is_inside(len - 1))
}

impl Dag {
    /// The type that `op` gives these operands.
    pub fn result_type(&self, op: &Op, operands: &[NodeId], declared: Option<&TensorType>) -> Inferred {
        op.result_type(&self.nodes(operands), declared)
    }

    /// Whether `node` is a well-formed result of these operands.
    pub fn admits(&self, node: &Node, operands: &[NodeId]) -> bool {
        shape::is_legal(&node.shape) && self.result_type(&node.op, operands, Some(&node.tensor_type())).is_ok()
    }
}
