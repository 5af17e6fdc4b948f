//! A recording, as `python/refrain/_program.py` writes it. It holds no addresses, so equal steps have equal texts.
//!
//! Only that package of the same version writes one, so the numbers by which its parts refer to each other are trusted.

use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value as Json};

use crate::base::{DType, Label, Site};
use crate::graph::{Origin, Phase};

#[derive(Deserialize)]
pub(super) struct AtenProgram {
    pub buffers: Vec<AtenBuffer>,
    pub views: Vec<StridedView>,
    /// The first is the function itself.
    pub places: Vec<SourcePlace>,
    pub calls: Vec<RecordedCall>,
    /// A name, a view, and where it goes.
    pub results: Vec<(String, usize, ResultUse)>,
    /// A program that only looks at values leaves the variables as they are.
    pub commits: bool,
    /// The number of ranks if it has collectives, and else 1.
    pub ranks: usize,
    /// A hash of its collectives, by which ranks notice that they disagree.
    pub signature: u64,
}

/// A storage of PyTorch's, or a part of one that no view of another part overlaps.
#[derive(Deserialize)]
pub(super) struct AtenBuffer {
    pub kind: BufferKind,
    pub name: String,
    #[serde(deserialize_with = "dtype")]
    pub dtype: DType,
    /// Its axes, in the order in which they lie in memory.
    pub shape: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BufferKind {
    Temporary,
    /// The user's memory on the step's device, which is updated in place.
    Param,
    State,
    /// Copied in at each call: from the step's device, from the host, or from a host tensor that the user has promised to
    /// leave alone, by `non_blocking`.
    Input,
    HostInput,
    NonBlockingInput,
    /// A Python number, or a host tensor of one element.
    Scalar,
}

/// Where a result goes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ResultUse {
    /// A new tensor on the step's device.
    New,
    /// A tensor there, which keeps its values if the launch fails.
    InPlace,
    /// A host tensor, in a step on a GPU.
    Host,
    Number,
    /// The host tensor that gave the scalar with this number.
    Scalar(usize),
}

/// A tensor: elements of a buffer, as in `as_strided`.
#[derive(Deserialize)]
pub(super) struct StridedView {
    pub buffer: usize,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// The user's line and module, and the settings that held there.
#[derive(Deserialize)]
pub(super) struct SourcePlace {
    file: String,
    line: u32,
    module: String,
    is_backward: bool,
    /// The round of recomputation, under `torch.utils.checkpoint`.
    pub round: u32,
    pub tf32: bool,
}

#[derive(Deserialize)]
pub(super) struct RecordedCall {
    /// ATen's name, without an overload or the `_` of an in-place op.
    pub op: String,
    /// Its name in dumps and errors. In the backward pass, that of the op whose gradient it is part of.
    pub label: String,
    /// By the names in the op's schema. `call.rs` reads them.
    pub args: Map<String, Json>,
    /// The view that each result is written to, if there is one.
    pub results: Vec<Option<usize>>,
    pub place: usize,
}

fn dtype_named(name: &str) -> Option<DType> {
    DType::ALL.into_iter().find(|dtype| dtype.to_string() == name)
}

fn dtype<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DType, D::Error> {
    dtype_named(<&str>::deserialize(deserializer)?).ok_or_else(|| serde::de::Error::custom("unknown element type"))
}

impl AtenProgram {
    pub fn origin(&self, place: usize, label: &str) -> Origin {
        let SourcePlace { file, line, module, is_backward, round, .. } = &self.places[place];
        let phase = match (is_backward, round) {
            (true, _) => Phase::Backward,
            (false, 0) => Phase::Forward,
            (false, _) => Phase::Recomputed,
        };
        let call = Label::Shared(label.into());
        Origin { call, scope: Arc::from(&**module), site: Site::new(Arc::from(&**file), *line), phase }
    }

    pub fn inputs(&self) -> impl Iterator<Item = BufferKind> {
        let kinds = self.buffers.iter().map(|buffer| buffer.kind);
        kinds.filter(|kind| matches!(kind, BufferKind::Input | BufferKind::HostInput | BufferKind::NonBlockingInput))
    }
}
