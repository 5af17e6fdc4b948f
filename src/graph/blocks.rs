//! Settings that apply while a closure records: scope, mode and precision.

use std::panic::Location;
use std::sync::Arc;

use smallvec::SmallVec;

use super::conditional::OpenWhen;
use super::loops::OpenLoop;
use super::{Graph, Mistake, NodeId, Origin, Phase, Recorded, Round};
use crate::base::{DType, Site};

/// Whether layers such as [`Dropout`](crate::nn::Dropout) train or evaluate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Layers behave as in training.
    Train,
    /// Layers behave as in evaluation.
    Eval,
}

/// The precision of matmuls, convolutions and attention. The backward pass of such an op has the precision of its
/// forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// In the operands' own type.
    #[default]
    Strict,
    /// On a GPU, `f32` operands may be rounded to 11 significant bits, for the tensor cores. Sums
    /// stay in `f32`. The CPU computes as under `Strict`.
    Tf32,
    /// Mixed precision. A matmul, convolution or attention rounds its operands to `bf16`, accumulates in `f32`, and
    /// gives `bf16`, as under PyTorch's `autocast`; `f64` stays as it is. Parameters, their gradients and an
    /// optimizer's state keep their types, and layers accept both `f32` and 16-bit inputs.
    ///
    /// The engine keeps a rounded copy of each `f32` weight, which the optimizer's kernel writes too.
    Bf16,
    /// [`Bf16`](Self::Bf16) with `f16`, whose small gradients need a [`LossScale`](crate::optim::LossScale).
    F16,
}

impl Precision {
    /// The type that a mixed precision rounds to.
    pub(crate) fn narrow(self) -> Option<DType> {
        match self {
            Self::Strict | Self::Tf32 => None,
            Self::Bf16 => Some(DType::BF16),
            Self::F16 => Some(DType::F16),
        }
    }

    /// The precision to store in a node. Mixed precision is not stored, since the operands' types already show it.
    pub(crate) fn of_matmuls(self) -> Self {
        if self == Self::Tf32 { self } else { Self::Strict }
    }
}

#[derive(Clone, Default)]
pub(super) struct BlockContext {
    pub scope: Arc<str>,
    pub mode: Option<Mode>,
    pub precision: Precision,
    pub phase: Phase,
    pub round: Round,
    /// The user's line that made the innermost call to a layer through `dyn`.
    pub dyn_caller: Option<&'static Location<'static>>,
    /// The open `when` blocks, outermost first.
    pub blocks: SmallVec<[OpenWhen; 2]>,
    /// The open loops, outermost first.
    pub loops: Vec<OpenLoop>,
    /// What a file says that a random op adds to the seed.
    pub salt: Option<NodeId>,
}

impl BlockContext {
    /// The numbers of the open `when` blocks and loops.
    pub fn open_blocks(&self) -> impl Iterator<Item = u32> {
        self.blocks.iter().map(|block| block.number).chain(self.loops.iter().map(|open| open.number))
    }

    /// The number of the one that was opened last, or 0.
    pub fn innermost_block(&self) -> u32 {
        self.open_blocks().max().unwrap_or(0)
    }

    /// The path of a scope called `name` inside the current one.
    pub fn scope_with(&self, name: &str) -> Arc<str> {
        match (&*self.scope, name) {
            (_, "") => self.scope.clone(),
            ("", _) => name.into(),
            (outer, _) => format!("{outer}/{name}").into(),
        }
    }
}

/// Restores a graph's settings when a block ends, even if it panics.
struct RestoreOnDrop<'g> {
    graph: &'g Graph,
    context: BlockContext,
    origin: Option<Origin>,
}

impl Drop for RestoreOnDrop<'_> {
    fn drop(&mut self) {
        let mut state = self.graph.state.borrow_mut();
        state.context = std::mem::take(&mut self.context);
        state.origin = self.origin.take();
    }
}

impl Graph {
    /// Labels the nodes that `body` records, for dumps and errors. Scopes nest, and never rename
    /// variables.
    pub fn scope<R>(&self, name: impl AsRef<str>, body: impl FnOnce() -> R) -> R {
        let name = name.as_ref();
        self.block(|context, _| context.scope = context.scope_with(name), body)
    }

    /// Records `body` for training or for evaluation.
    pub fn with_mode<R>(&self, mode: Mode, body: impl FnOnce() -> R) -> R {
        self.block(|context, _| context.mode = Some(mode), body)
    }

    /// Records the matmuls, convolutions and attention of `body` with this precision.
    #[doc(alias = "autocast")]
    pub fn with_precision<R>(&self, precision: Precision, body: impl FnOnce() -> R) -> R {
        self.block(|context, _| context.precision = precision, body)
    }

    /// The mode of the innermost [`with_mode`](Self::with_mode), for layers that depend on it.
    pub fn mode(&self) -> Option<Mode> {
        self.state.borrow().context.mode
    }

    /// The precision of the innermost [`with_precision`](Self::with_precision).
    pub fn precision(&self) -> Precision {
        self.state.borrow().context.precision
    }

    /// Whether the mode is `Train`. It is a mistake if no mode is set.
    pub(crate) fn is_training(&self) -> Recorded<bool> {
        Ok(self.mode().ok_or(Mistake::ModeNotSet)? == Mode::Train)
    }

    /// Remembers the caller's line for a layer that `body` calls through `dyn`, where `#[track_caller]` loses it.
    #[track_caller]
    pub(crate) fn with_dyn_caller<R>(&self, body: impl FnOnce() -> R) -> R {
        let caller = Site::users_call();
        self.block(|context, _| context.dyn_caller = caller, body)
    }

    pub(crate) fn with_origin<R>(&self, origin: Origin, body: impl FnOnce() -> R) -> R {
        self.block(|_, current| *current = Some(origin), body)
    }

    /// Records `body` with this origin, in this round of recomputation.
    pub(crate) fn with_provenance<R>(&self, origin: Origin, round: Round, body: impl FnOnce() -> R) -> R {
        self.block(|context, _| context.round = round, || self.with_origin(origin, body))
    }

    /// Runs `body` with the settings that `change` makes, and restores the earlier ones afterwards.
    pub(super) fn block<R>(
        &self,
        change: impl FnOnce(&mut BlockContext, &mut Option<Origin>),
        body: impl FnOnce() -> R,
    ) -> R {
        let _restore = {
            let state = &mut *self.state.borrow_mut();
            let restore = RestoreOnDrop { graph: self, context: state.context.clone(), origin: state.origin.clone() };
            change(&mut state.context, &mut state.origin);
            restore
        };
        body()
    }
}
