//! Matrix products.

use crate::base::{DType, shape};
use crate::graph::{Mistake, Op, Operand, Precision, Recorded, Tensor, Term};

impl<'g> Tensor<'g> {
    /// The matrix product over the last two axes; the others broadcast. As in PyTorch, a vector is a
    /// row on the left and a column on the right.
    #[track_caller]
    #[doc(alias("mm", "bmm"))]
    pub fn matmul(self, other: impl Operand<'g>) -> Self {
        let graph = self.graph();
        graph.call("matmul", || {
            let other = Term::of(other).natural(graph)?.for_product();
            if self.product_dtype() != self.dtype() {
                return Ok(self.for_product().matmul(other));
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
            let precision = graph.precision().of_products();
            match (&left[..], &right[..]) {
                (_, [_]) => Ok(self.matmul(other.unsqueeze(1)).squeeze(-1)),
                ([rows @ .., _], &[_, n]) => {
                    let flat = self.reshape_to(&[shape::count(rows), depth])?;
                    flat.product(other, precision)?.reshape_to(&[rows, &[n]].concat())
                }
                ([_], _) => Ok(self.unsqueeze(0).matmul(other).squeeze(-2)),
                _ => {
                    let (own_batch, own) = left.split_at(left.len() - 2);
                    let (other_batch, its) = right.split_at(right.len() - 2);
                    let batch = shape::broadcast(own_batch, other_batch).ok_or_else(mismatch)?;
                    self.expand_to(&[&batch, own].concat())?
                        .product(other.expand_to(&[&batch, its].concat())?, precision)
                }
            }
        })
    }

    /// The type in which a product takes this tensor, under the current precision.
    pub(crate) fn product_dtype(self) -> DType {
        self.graph().precision().narrow().filter(|_| self.dtype().wide() == DType::F32).unwrap_or(self.dtype())
    }

    pub(crate) fn for_product(self) -> Self {
        self.cast(self.product_dtype())
    }

    /// The product of operands with equal batch axes.
    pub(in crate::graph) fn product(self, other: Self, precision: Precision) -> Recorded<Self> {
        if !self.dtype().is_float() {
            return Ok((self.unsqueeze(-1) * other.unsqueeze(-3)).sum(-2).cast(self.dtype()));
        }
        let mut shape = self.dims()?;
        shape.pop();
        shape.extend(other.dims()?.pop());
        self.derive(Op::Matmul(precision), &shape, &[self, other])
    }
}
