//! A scatter whose indices are in order, and which looks its values up itself. Only the compiler makes this op.

use super::{Backprop, CoarseOp, Cost, Fold, Scatter};
use crate::base::{DType, Value};
use crate::graph::infer::{Declared, Inferred, exactly, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated, lookups};
use crate::graph::{Node, Recorded, Setting, SettingReader, Tensor};

/// A [`Scatter`] along the middle one of three axes, of the values that a gather along that axis would give.
///
/// Operands: the source of the values, a list of rows to gather from it, and as many indices in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SortedScatter(pub Fold);

impl SortedScatter {
    /// Calls `then` with the plain scatter and its operands.
    fn plainly<R>(self, operands: &[Evaluated<'_>], then: impl FnOnce(Scatter, &[Evaluated<'_>]) -> R) -> R {
        let (source, elements) = operands[0];
        let mut gathered = source.clone();
        gathered.shape[1] = operands[1].0.count();
        let mut values = vec![Value::zero(source.dtype); gathered.count()];
        for lookup in lookups(&gathered, source, operands[1], 1) {
            values[lookup.dense] = elements[lookup.indexed];
        }
        then(Scatter { axis: 1, fold: self.0 }, &[(&gathered, &values), operands[2]])
    }
}

impl CoarseOp for SortedScatter {
    fn name(&self) -> &'static str {
        Scatter::name_of(self.0)
    }

    fn signature(&self) -> &'static str {
        "takes f32, f64 or i64 values with three axes, and two i64 lists of one length"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let [source, rows, indices] = exactly(operands)?;
        let [_, _, _] = source.dims()?;
        let lists_fit = [rows, indices].iter().all(|list| list.is(DType::I64, &[rows.count()]));
        require(is_wide_number(source.dtype) && source.count() > 0 && lists_fit)?;
        source.tensor_type().resized(1, declared.size(1)?)
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        let source = operands[0];
        let values = (source.count() / source.shape[1]) as u128 * operands[1].count() as u128;
        let bytes = (values * source.dtype.size() as u128).min(source.bytes() as u128);
        Cost::of_moving(&operands[1..], results) + Cost { bytes, flops: values }
    }

    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    fn read<R: SettingReader>(_: usize, _: &mut R) -> Result<Self, R::Error> {
        unreachable!("it has no words")
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        [("axis", Setting::Integer(1))].into_iter().chain(Setting::flag("sorted", true)).collect()
    }

    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        unreachable!("the compiler makes it after all gradients are taken")
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        self.plainly(operands, |scatter, operands| scatter.evaluate(operands, result))
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, tf32: bool) -> ErrorModel {
        self.plainly(operands, |scatter, operands| scatter.error_model(operands, result, tf32))
    }
}
