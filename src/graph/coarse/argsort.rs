//! Sorting. Equal elements keep their order, and NaN counts as largest.

use super::{Backprop, CoarseOp};
use crate::base::shape::Lanes;
use crate::base::{DType, Dim, SharedSort, Value};
use crate::graph::infer::{Declared, Inferred, Misfit, exactly, is_wide_number, require};
use crate::graph::naive::{ErrorModel, Evaluated};
use crate::graph::{Mistake, Node, Recorded, Setting, SettingReader, Tensor, TensorType, scalar};

/// The positions that put each lane of its one operand in order. A result that is declared shorter on `axis` holds the
/// first of them, as for a top-k.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Argsort {
    pub axis: usize,
    pub descending: bool,
}

impl Tensor<'_> {
    /// The `i64` positions that put `axis` in ascending order. Equal elements keep their order, and
    /// NaN counts as largest.
    #[track_caller]
    pub fn argsort(self, axis: impl Dim) -> Self {
        self.graph().call("argsort", || self.first_positions(self.axis(axis)?, self.size(axis), false))
    }

    /// The elements in ascending order along `axis`, and their [`argsort`](Self::argsort). For descending
    /// order, take the [`topk`](Self::topk) of the whole axis.
    #[track_caller]
    pub fn sort(self, axis: impl Dim) -> (Self, Self) {
        let positions = self.graph().call("sort", || Ok(self.argsort(axis)));
        (self.graph().call("sort", || self.gather_unchecked(self.axis(axis)?, positions)), positions)
    }

    /// The `k` largest elements along `axis` in descending order, and their `i64` positions. Of equal
    /// elements the first comes first, and NaN counts as largest.
    #[track_caller]
    pub fn topk(self, k: usize, axis: impl Dim) -> (Self, Self) {
        let positions = self.graph().call("topk", || match (self.axis(axis)?, self.size(axis)) {
            (axis, size) if k > size => Err(Mistake::argument(format!("k is {k}, but axis {axis} has size {size}"))),
            // A reduction fuses with its neighbours, and a sort does not.
            (axis, _) if k == 1 => Ok(self.argmax_keepdim(axis)),
            (axis, _) => self.first_positions(axis, k, true),
        });
        (self.graph().call("topk", || self.gather_unchecked(self.axis(axis)?, positions)), positions)
    }

    fn first_positions(self, axis: usize, count: usize, descending: bool) -> Recorded<Self> {
        let mut shape = self.dims()?;
        shape[axis] = count;
        let keys = self.cast(if self.dtype().is_float() { self.dtype().wide() } else { DType::I64 });
        self.graph().push(Argsort { axis, descending }, DType::I64, &shape, &[keys])
    }
}

impl CoarseOp for Argsort {
    fn name(&self) -> &'static str {
        "argsort"
    }

    fn signature(&self) -> &'static str {
        "takes one f32, f64 or i64 operand, and gives i64 with at most its size on `axis`"
    }

    fn result_type(&self, operands: &[&Node], declared: Declared<'_>) -> Inferred {
        let [keys] = exactly(operands)?;
        let size = *keys.shape.get(self.axis).ok_or(Misfit::Operands)?;
        let kept = declared.size(self.axis).unwrap_or(size);
        require(kept <= size && is_wide_number(keys.dtype))?;
        TensorType::new(DType::I64, &keys.shape).resized(self.axis, kept)
    }

    fn words() -> Vec<&'static str> {
        vec!["argsort"]
    }

    fn read<R: SettingReader>(_: usize, settings: &mut R) -> Result<Self, R::Error> {
        Ok(Self { axis: settings.axis()?, descending: settings.flag("descending")? })
    }

    fn settings(&self) -> Vec<(&'static str, Setting)> {
        [("axis", Setting::Integer(self.axis))]
            .into_iter()
            .chain(Setting::flag("descending", self.descending))
            .collect()
    }

    fn gradient<'g>(&self, _: Backprop<'_, 'g>, _: usize) -> Recorded<Option<Tensor<'g>>> {
        Ok(None)
    }

    fn evaluate(&self, operands: &[Evaluated<'_>], result: &Node) -> Vec<Value> {
        let (node, keys) = operands[0];
        let lanes = Lanes::along(&node.shape, self.axis);
        let kept = Lanes::along(&result.shape, self.axis);
        let mut positions = vec![Value::Int(0); result.count()];
        for point in 0..lanes.points() {
            let compare = |a, b| scalar::order(keys[lanes.position(point, a)], keys[lanes.position(point, b)]);
            let mut order = Vec::from_iter(0..lanes.len);
            order.order_by(|&a, &b| if self.descending { compare(b, a) } else { compare(a, b) });
            (0..kept.len).for_each(|step| positions[kept.position(point, step)] = Value::Int(order[step] as i64));
        }
        positions
    }

    fn error_model(&self, _: &[Evaluated<'_>], _: &Node, _: bool) -> ErrorModel {
        ErrorModel::Exact
    }
}
