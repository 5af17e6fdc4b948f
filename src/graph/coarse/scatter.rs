//! Scatter-add, the transpose of a gather. `ops/index.rs` composes the public methods from it.

use super::{Backprop, CoarseOp, Cost};
use crate::base::Value;
use crate::graph::infer::{Declared, Inferred, exactly, indices_fit, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated, lookups};
use crate::graph::{Binary, Node, Recorded, Setting, SettingReader, Tensor, scalar};

/// Adds values into zeros, at indices along `axis`. An index out of range adds nothing.
///
/// Operands: the values, and indices that have their shape, or one axis that all lanes share. The result's size on
/// `axis` is declared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterAdd {
    pub axis: usize,
}

impl Tensor<'_> {
    /// A [`ScatterAdd`] into an axis of `size`, by indices that are already checked.
    pub(in crate::graph) fn scatter_add_zeros(self, axis: usize, indices: Self, size: usize) -> Recorded<Self> {
        let mut shape = self.dims()?;
        shape[axis] = size;
        let sums =
            self.in_accumulator_type(|x| x.graph().push(ScatterAdd { axis }, x.dtype(), &shape, &[x, indices]))?;
        Ok(sums.cast(self.dtype()))
    }
}

impl CoarseOp for ScatterAdd {
    fn name(&self) -> &'static str {
        "scatter_add"
    }

    fn signature(&self) -> &'static str {
        "takes f32, f64 or i64 values, and i64 indices that have one axis or their shape"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let size = declared.size(self.axis)?;
        let [values, indices] = exactly(operands)?;
        require(is_wide_number(values.dtype) && indices_fit(indices, &values.shape, self.axis))?;
        values.tensor_type().resized(self.axis, size)
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops(operands[0].count() as u128)
    }

    fn words() -> Vec<&'static str> {
        vec!["scatter_add"]
    }

    fn read<R: SettingReader>(_: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { axis: settings.axis()? })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        vec![("axis", Setting::Integer(self.axis))]
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        node.gradient.gather_unchecked(self.axis, node.operands[1]).map(Some)
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let (node, values) = operands[0];
        let mut sums = vec![Value::zero(result.dtype); result.count()];
        for lookup in lookups(node, result, operands[1], self.axis).into_iter().filter(|lookup| lookup.is_in_range) {
            sums[lookup.indexed] = scalar::binary(Binary::Add, sums[lookup.indexed], values[lookup.dense]);
        }
        sums
    }

    fn error_model(&self, operands: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Sum { terms: operands[0].0.shape[self.axis] }
    }
}
