//! Attention over a cache whose new rows have not been written yet. Only the compiler makes this op.

use super::{AttentionOp, AttentionPart};
use crate::base::{DType, Value};
use crate::graph::coarse::{Backprop, CoarseOp, Cost};
use crate::graph::infer::{Declared, Inferred, Misfit, require};
use crate::graph::naive::{ErrorModel, Evaluated, with_slice_replaced};
use crate::graph::{Node, Recorded, Setting, SettingReader, Tensor};

/// The output of attention without dropout, with some of its keys and values replaced.
///
/// Operands: the new keys and the new values, of `[batch, rows, heads, size]`; an `i64[batch]` that says where they start, which is
/// clamped; and then those of the attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CachedAttention(pub AttentionOp);

impl CachedAttention {
    /// The operands in front of the attention's.
    pub const OWN_OPERANDS: usize = 3;

    /// Calls `then` with the operands of the plain attention that gives the same result.
    fn with_rows_written<T>(operands: &[Evaluated<'_>], then: impl FnOnce(&[Evaluated<'_>]) -> T) -> T {
        let &[new_k, new_v, (_, starts), q, k, v, ref rest @ ..] = operands else { unreachable!("it was admitted") };
        let [keys, values] = [(k, new_k), (v, new_v)].map(|(old, new)| with_slice_replaced(old, new, starts, 1));
        then(&[&[q, (k.0, &keys[..]), (v.0, &values[..])], rest].concat())
    }
}

impl CoarseOp for CachedAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

    fn signature(&self) -> &'static str {
        "takes new keys, new values and an i64[batch], and then the operands of attention"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let [new_k, new_v, starts, others @ ..] = operands else { return Err(Misfit::Operands) };
        let result = self.0.result_type(others, declared)?;
        let [batch, rows, ..] = new_k.dims::<4>()?;
        let fits = |new: &Node, old: &Node| new.is(old.dtype, &[batch, rows, old.shape[2], old.shape[3]]);
        require(self.0.part == AttentionPart::Output && self.0.stream.is_none())?;
        require(fits(new_k, others[1]) && fits(new_v, others[2]) && rows <= others[1].shape[1])?;
        require(batch == result.shape[0] && starts.is(DType::I64, &[batch]))?;
        Ok(result)
    }

    fn cost(&self, operands: &[&Node], results: &[&Node]) -> Cost {
        self.0.cost(&operands[Self::OWN_OPERANDS..], results)
    }

    fn words() -> Vec<&'static str> {
        Vec::new()
    }

    fn read<R: SettingReader>(_: usize, _: &mut R) -> Result<Self, R::Error> {
        unreachable!("it has no word")
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        self.0.settings()
    }

    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        unreachable!("gradients are taken before compiling")
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        Self::with_rows_written(operands, |operands| self.0.evaluate(operands, result))
    }

    fn error_model(&self, operands: &[Evaluated<'_>], result: &Node, tf32: bool) -> ErrorModel {
        Self::with_rows_written(operands, |operands| self.0.error_model(operands, result, tf32))
    }

    fn is_foldable(&self) -> bool {
        false
    }
}
