//! Recording the closed set of ops directly, as a file gives them. Nothing here trusts its arguments.

use super::trace::Borrowing;
use super::{
    CheckKind, Dag, Graph, LoopMarker, Misfit, Mistake, NodeId, Op, Origin, Recorded, Tensor, TensorType, outline,
    taken_flag,
};
use crate::base::{DType, HostTensor};

impl Graph {
    /// Adds a node, or says why the op's shape rule refuses it.
    pub(crate) fn try_push(
        &self,
        op: Op,
        declared: Option<&TensorType>,
        operands: &[Tensor<'_>],
    ) -> Recorded<Result<Tensor<'_>, Misfit>> {
        self.try_add_node(op, declared, &operands.iter().map(|operand| operand.id()).collect::<Recorded<Vec<_>>>()?)
    }

    /// A literal if all elements are equal, or else a constant that shares their bytes.
    pub(crate) fn host_constant(&self, values: &HostTensor) -> Recorded<Tensor<'_>> {
        let dtype = values.dtype();
        let shape = values.shape();
        match values.values().next().filter(|&first| values.values().all(|value| value == first)) {
            Some(value) => self.literal(value, dtype, shape),
            None => self.push(Op::Constant(values.reshaped(&[values.len()])), dtype, shape, &[]),
        }
    }

    /// Records `body` in a graph that has no mistake yet. If `body` makes one, the error names `subject`, and the
    /// result is `None`.
    pub(crate) fn attempt_about<T>(
        &self,
        origin: Origin,
        subject: impl FnOnce() -> String,
        body: impl FnOnce() -> Recorded<T>,
    ) -> Option<T> {
        let result = self.attempt_from(origin, body);
        let error = &mut self.state.borrow_mut().error;
        *error = error.take().map(|error| error.restated(subject()));
        result.filter(|_| error.is_none())
    }

    /// Says that the variables are another owner's; see [`Borrowing`].
    pub(crate) fn borrow_variables(&self, device_inputs: Vec<bool>) {
        self.state.borrow_mut().trace.borrowing = Some(Borrowing { device_inputs });
    }

    pub(crate) fn with_dag<R>(&self, look: impl FnOnce(&Dag) -> R) -> R {
        look(&self.state.borrow().trace.dag)
    }

    /// Records `body` so that its random ops add this `i64` to the seed, as those of a loop do.
    pub(crate) fn with_salt<R>(&self, salt: Option<NodeId>, body: impl FnOnce() -> R) -> R {
        self.block(|context, _| context.salt = salt, body)
    }

    /// A node whose markers make no loop, and why.
    pub(crate) fn loop_fault(&self) -> Option<(NodeId, &'static str)> {
        let has_loops = self.with_dag(|dag| dag.ids().any(|id| LoopMarker::of(&dag[id]).is_some()));
        outline(&has_loops.then(|| self.trace().ok())??).err()
    }

    /// How many nodes there are.
    pub(crate) fn node_count(&self) -> usize {
        self.state.borrow().trace.dag.len()
    }

    /// The message of a mistake in the current call, without its source line.
    pub(crate) fn describe(&self, mistake: Mistake) -> String {
        mistake.into_error(&self.origin()).map(|error| error.without_place()).unwrap_or_default()
    }

    /// Adds a check that fails wherever `failed` is true.
    pub(crate) fn try_check(&self, kind: CheckKind, failed: Tensor<'_>, witness: Option<Tensor<'_>>) -> Recorded<()> {
        let dims = failed.expect_mask()?.dims()?;
        if let Some(witness) = witness
            && (witness.dtype() != DType::I64 || witness.dims()? != dims)
        {
            return Err(Mistake::argument(format!("the index must be i64{dims:?}, as the mask is bool{dims:?}")));
        }
        self.fail_where(kind, failed, witness)
    }

    /// Marks the output `name` as present only in launches where `taken` is true.
    pub(crate) fn try_flag(&self, name: &str, taken: Tensor<'_>) -> Recorded<()> {
        match taken.expect_mask()?.dims()?[..] {
            [] => self.add_output(taken_flag(name), taken),
            ref found => Err(Mistake::shape("a single boolean", found)),
        }
    }
}
