//! Running sums.

use super::{Backprop, CoarseOp, Cost};
use crate::base::shape::Lanes;
use crate::base::{Dim, Value};
use crate::graph::infer::{Declared, Inferred, exactly, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated, elements};
use crate::graph::scalar::CompensatedSum;
use crate::graph::{Binary, Node, Recorded, Setting, SettingReader, Tensor, scalar};

/// The most roundings in a running sum, however long it is. A GPU has these within one block's scan, and what a back end
/// carries along the lane is more exact than the type.
const MAX_ROUNDINGS: usize = 20;

/// The running sum of its one operand along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cumsum {
    pub axis: usize,
}

impl Tensor<'_> {
    /// Running sums along `axis`. Integers and booleans give `i64`. The error does not grow with the length.
    #[track_caller]
    pub fn cumsum(self, axis: impl Dim) -> Self {
        self.graph().call("cumsum", || {
            let op = Cumsum { axis: self.axis(axis)? };
            self.in_accumulator_type(|x| x.graph().apply(op, &[x]))
        })
    }
}

impl CoarseOp for Cumsum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn signature(&self) -> &'static str {
        "takes one f32, f64 or i64 operand, and keeps its type and shape"
    }

    fn result_type(&self, operands: &[&Node], _: Declared<'_>) -> Inferred {
        let [x] = exactly(operands)?;
        require(self.axis < x.shape.len() && is_wide_number(x.dtype))?;
        Ok(x.tensor_type())
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        Cost::of_moving(operands, results).with_flops(operands[0].count() as u128)
    }

    fn words() -> Vec<&'static str> {
        vec!["cumsum"]
    }

    fn read<R: SettingReader>(_: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { axis: settings.axis()? })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        vec![("axis", Setting::Integer(self.axis))]
    }

    fn gradient<'g>(&self, node: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        Ok(Some(node.gradient.flip(self.axis).cumsum(self.axis).flip(self.axis)))
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let lanes = Lanes::along(&result.shape, self.axis);
        let mut sums = operands[0].1.to_vec();
        let mut running = CompensatedSum::default();
        for (point, step) in elements(lanes) {
            let position = lanes.position(point, step);
            if step == 0 {
                running = CompensatedSum::default();
            }
            sums[position] = match sums[position] {
                Value::Float(term) => Value::Float(running.add(term)),
                term if step == 0 => term,
                term => scalar::binary(Binary::Add, sums[position - lanes.inner], term),
            };
        }
        sums
    }

    fn error_model(&self, _: &[Evaluated<'_>], result: &Node, _: bool) -> ErrorModel {
        ErrorModel::Sum { terms: result.shape[self.axis].min(MAX_ROUNDINGS) }
    }
}
