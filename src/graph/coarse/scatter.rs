//! Scatters, of which the sum is the transpose of a gather. `ops/scatter.rs` composes the public methods from them.

use super::{Backprop, CoarseOp, Cost, Fold};
use crate::base::{DType, Value};
use crate::graph::infer::{Declared, Inferred, exactly, indices_fit, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated, Spacing, lookups};
use crate::graph::{Node, Recorded, Setting, SettingReader, Tensor};

/// Folds values into the places that indices name along `axis`. A place that none names gets the fold's identity, and a
/// value whose index is out of range is dropped.
///
/// Operands: the values, and indices that have their shape, or one axis that all lanes share. The result's size on
/// `axis` is declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter {
    pub axis: usize,
    pub fold: Fold,
}

impl Scatter {
    pub fn name_of(fold: Fold) -> &'static str {
        ["scatter_add", "scatter_mul", "scatter_max"][fold as usize]
    }
}

impl Tensor<'_> {
    /// A [`Scatter`] into an axis of `size`, by indices that are already checked.
    pub(crate) fn scatter_fold(self, fold: Fold, axis: usize, indices: Self, size: usize) -> Recorded<Self> {
        let mut shape = self.dims()?;
        shape[axis] = size;
        let folded = self.in_accumulator_type(|x| match x.numel() {
            0 if fold != Fold::Sum => x.graph().literal(fold.identity(x.dtype()), x.dtype(), &shape),
            _ => x.graph().push(Scatter { axis, fold }, x.dtype(), &shape, &[x, indices]),
        })?;
        Ok(folded.cast(self.dtype()))
    }

    pub(crate) fn scatter_add_zeros(self, axis: usize, indices: Self, size: usize) -> Recorded<Self> {
        self.scatter_fold(Fold::Sum, axis, indices, size)
    }
}

impl CoarseOp for Scatter {
    fn name(&self) -> &'static str {
        Self::name_of(self.fold)
    }

    fn signature(&self) -> &'static str {
        match self.fold {
            Fold::Sum => "takes f32, f64 or i64 values, and i64 indices that have one axis or their shape",
            _ => "takes at least one f32, f64 or i64 value, and i64 indices that have one axis or the values' shape",
        }
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let size = declared.size(self.axis)?;
        let [values, indices] = exactly(operands)?;
        require(is_wide_number(values.dtype) && indices_fit(indices, &values.shape, self.axis))?;
        // The compiler takes an op on nothing for zeros.
        require(self.fold == Fold::Sum || values.count() > 0)?;
        values.tensor_type().resized(self.axis, size)
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops(operands[0].count() as u128)
    }

    fn words() -> Vec<&'static str> {
        Fold::ALL.map(Self::name_of).into()
    }

    fn read<R: SettingReader>(word: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { axis: settings.axis()?, fold: Fold::ALL[word] })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        vec![("axis", Setting::Integer(self.axis))]
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        let Backprop { operands, result, gradient } = node;
        let values = operands[0];
        let gathered = |x: Tensor<'g>| x.gather_unchecked(self.axis, operands[1]);
        let scattered = |x: Tensor<'g>, fold| x.scatter_fold(fold, self.axis, operands[1], result.size(self.axis));
        let count = |mask: Tensor<'g>| scattered(mask.cast(values.dtype()), Fold::Sum);
        Ok(Some(match self.fold {
            Fold::Sum => gathered(gradient)?,
            // Equal maxima share the gradient.
            Fold::Max => {
                let is_maximum = values.eq(gathered(result)?);
                is_maximum.if_else(gathered(gradient / count(is_maximum)?.clamp_min(1))?, 0)
            }
            // The product of the other values is 0 if one of them is, and otherwise a quotient with no zero in it.
            Fold::Prod => {
                let is_zero = values.eq(0);
                let factors = is_zero.if_else(1, values);
                let others = gathered(gradient * scattered(factors, Fold::Prod)?)? / factors;
                gathered(count(is_zero)?)?.gt(is_zero.cast(DType::I64)).if_else(0, others)
            }
        }))
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let (node, values) = operands[0];
        let mut folded = vec![self.fold.identity(result.dtype); result.count()];
        for lookup in lookups(node, result, operands[1], self.axis).into_iter().filter(|lookup| lookup.is_in_range) {
            folded[lookup.indexed] = self.fold.apply(folded[lookup.indexed], values[lookup.dense]);
        }
        folded
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, _: bool) -> ErrorModel {
        let terms = operands[0].0.shape[self.axis];
        match self.fold {
            Fold::Sum => ErrorModel::Sum { terms },
            Fold::Max => ErrorModel::Exact,
            Fold::Prod => {
                let relative = terms as f64 * Spacing::of(result.dtype).epsilon;
                ErrorModel::Bounds(self.evaluate(operands, result).iter().map(|x| relative * x.float().abs()).collect())
            }
        }
    }
}
