//! Matrix multiplication.

use super::{Backprop, CoarseOp, Cost};
use crate::base::{DType, Value, shape};
use crate::graph::infer::{Declared, Inferred, Misfit, exactly, require};
use crate::graph::naive::{ErrorModel, Evaluated, floats, tabulate};
use crate::graph::{Mistake, Node, Op, Operand, Precision, Recorded, Setting, SettingReader, Tensor, Term, View};

/// A matmul over the last two axes of two operands, whose other axes are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matmul {
    pub precision: Precision,
}

impl<'g> Tensor<'g> {
    /// Matrix multiplication over the last two axes; the others broadcast. As in PyTorch, a vector is a
    /// row on the left and a column on the right.
    #[track_caller]
    #[doc(alias("mm", "bmm"))]
    pub fn matmul(self, other: impl Operand<'g>) -> Self {
        let graph = self.graph();
        graph.call("matmul", || {
            let other = Term::of(other).to_tensor(graph)?.autocast();
            if self.autocast_dtype() != self.dtype() {
                return Ok(self.autocast().matmul(other));
            }
            let left = self.dims()?;
            let right = other.dims()?;
            if other.dtype() != self.dtype() {
                return Err(Mistake::dtype(format!("{}, the type of the left operand", self.dtype()), other.dtype()));
            }
            let Some(&depth) = left.last() else { return Err(Mistake::shape("at least one axis", &left)) };
            let mismatch = || Mistake::shape(format!("a right operand that fits a left one of shape {left:?}"), &right);
            if right.get(right.len().saturating_sub(2)) != Some(&depth) {
                return Err(mismatch().advise(match right.last() {
                    Some(&columns) if columns == depth => "transpose it with `t()`".to_owned(),
                    _ => format!("give it {depth} rows, one for each column of the left one"),
                }));
            }
            let precision = graph.precision().of_matmuls();
            match (&left[..], &right[..]) {
                (_, [_]) => Ok(self.matmul(other.unsqueeze(1)).squeeze(-1)),
                ([rows @ .., _], &[_, n]) => {
                    let flat = self.reshape_to(&[shape::count(rows), depth])?;
                    flat.batched_matmul(other, precision)?.reshape_to(&[rows, &[n]].concat())
                }
                ([_], _) => Ok(self.unsqueeze(0).matmul(other).squeeze(-2)),
                _ => {
                    let (left_batch, left_matrix) = left.split_at(left.len() - 2);
                    let (right_batch, right_matrix) = right.split_at(right.len() - 2);
                    let batch = shape::broadcast(left_batch, right_batch).ok_or_else(mismatch)?;
                    self.expand_to(&[&batch, left_matrix].concat())?
                        .batched_matmul(other.expand_to(&[&batch, right_matrix].concat())?, precision)
                }
            }
        })
    }

    /// The type in which a matmul takes this tensor, under the current precision.
    pub(crate) fn autocast_dtype(self) -> DType {
        self.graph().precision().narrow().filter(|_| self.dtype().wide() == DType::F32).unwrap_or(self.dtype())
    }

    pub(crate) fn autocast(self) -> Self {
        self.cast(self.autocast_dtype())
    }

    /// The matmul of operands with equal batch axes.
    fn batched_matmul(self, other: Self, precision: Precision) -> Recorded<Self> {
        if !self.dtype().is_float() {
            return Ok((self.unsqueeze(-1) * other.unsqueeze(-3)).sum(-2).cast(self.dtype()));
        }
        self.graph().apply(Matmul { precision }, &[self, other])
    }
}

impl CoarseOp for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn signature(&self) -> &'static str {
        "takes floats of one type, [.., m, k] and [.., k, n], with equal leading axes"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let [left, right] = exactly(operands)?;
        let [left_batch @ .., _, k] = &left.shape[..] else { return Err(Misfit::Operands) };
        let [right_batch @ .., depth, n] = &right.shape[..] else { return Err(Misfit::Operands) };
        require(left.dtype.is_float() && right.dtype == left.dtype && left_batch == right_batch && k == depth)?;
        left.tensor_type().resized(left.shape.len() - 1, *n)
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops(flops(operands[0], operands[1]))
    }

    fn words() -> Vec<&'static str> {
        vec!["matmul"]
    }

    fn read<R: SettingReader>(_: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { precision: settings.precision()? })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        Vec::from_iter(Setting::precision(self.precision))
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, position: usize) -> Recorded<Option<Tensor<'g>>> {
        let Backprop { operands, gradient, .. } = node;
        let [a, b] = if position == 0 { [gradient, operands[1].t()] } else { [operands[0].t(), gradient] };
        // The gradient of a transposed operand is computed transposed. The two transposes then cancel, and a weight's
        // gradient has the weight's own layout.
        Ok(Some(match is_transposed(operands[position])? {
            true => b.t().batched_matmul(a.t(), self.precision)?.t(),
            false => a.batched_matmul(b, self.precision)?,
        }))
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], _: &Node) -> Vec<Value> {
        floats(multiply(operands[0], operands[1]))
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, _: bool) -> ErrorModel {
        ErrorModel::Dot { depth: operands[0].0.shape[result.shape.len() - 1] }
    }

    fn precision(&self) -> Option<Precision> {
        Some(self.precision)
    }
}

/// Whether `x` is a transposed matrix, or a cast of one.
pub(super) fn is_transposed(x: Tensor<'_>) -> Recorded<bool> {
    let dag = &x.graph().state.borrow().trace.dag;
    let viewed = if dag[x.id()?].op == Op::Cast { dag.operand(x.id()?) } else { x.id()? };
    Ok(matches!(&dag[viewed].op, Op::View(View::Permute(order)) if order.last() != Some(&(order.len() - 1))))
}

pub(super) fn flops(left: &Node, right: &Node) -> u128 {
    2 * left.count() as u128 * right.shape[right.shape.len() - 1] as u128
}

/// The reference matmul, in `f64`.
pub(super) fn multiply((left, a): Evaluated<'_>, (right, b): Evaluated<'_>) -> Vec<f64> {
    let rank = left.shape.len();
    let m = left.shape[rank - 2];
    let k = left.shape[rank - 1];
    let n = right.shape[rank - 1];
    let rows = shape::count(&left.shape[..rank - 1]);
    let b: Vec<_> = b.iter().map(|value| value.float()).collect();
    let rows = tabulate(if n == 0 { 0 } else { rows }, (rows * n).max(b.len()), |row| {
        let mut sums = vec![0.0; n];
        for j in 0..k {
            let factor = a[row * k + j].float();
            sums.iter_mut().zip(&b[(row / m * k + j) * n..]).for_each(|(sum, term)| *sum += factor * term);
        }
        sums
    });
    rows.concat()
}
