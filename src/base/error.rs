//! Every way in which a call can fail.

use std::path::{Path, PathBuf};

use super::shape::{MAX_RANK, POSITION_BITS};
use super::site::Printable;
use super::{DType, Site};

/// The result of a call into Refrain.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
///
/// In the variants, `what` is the call or name that was misused, `at` is the caller's line,
/// `advice` says what to do, and `launch` is the [number](crate::Run::number) of a launch on its engine.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the message of each variant shows what its fields mean")]
pub enum Error {
    /// A tensor or slice has the wrong shape or length.
    #[error("{what}: expected {expected}, found shape {found:?}{} (at {at})", advice_suffix(advice))]
    #[non_exhaustive]
    ShapeMismatch { what: String, expected: String, found: Vec<usize>, advice: Option<String>, at: Site },

    /// A tensor or slice has the wrong element type.
    #[error("{what}: expected {expected}, found {found}{} (at {at})", advice_suffix(advice))]
    #[non_exhaustive]
    DTypeMismatch { what: String, expected: String, found: DType, advice: Option<String>, at: Site },

    /// An argument is outside what the call accepts.
    #[error("{what}: {reason} (at {at})")]
    #[non_exhaustive]
    InvalidArgument { what: String, reason: String, at: Site },

    /// A maximum or minimum was taken over zero elements.
    #[error("{what}: there is no largest or smallest of zero elements (at {at})")]
    #[non_exhaustive]
    EmptyReduction { what: String, at: Site },

    /// A shape has too many elements or axes.
    #[error("{what}: shape {shape:?} is beyond the limit of 2^{POSITION_BITS} elements and {MAX_RANK} axes (at {at})")]
    #[non_exhaustive]
    SizeOverflow { what: String, shape: Vec<usize>, at: Site },

    /// An op was given tensors of two graphs.
    #[error("{what}: an operand belongs to another graph; graphs share variables by name, not tensors (at {at})")]
    #[non_exhaustive]
    ForeignTensor { what: String, at: Site },

    /// A tensor of a `when` block or of a loop's body was used after it.
    #[error(
        "{what}: an operand comes from {made}, inside a `when` block or a loop that has ended; `set` a variable in the block and \
         `get` it after, or choose with `if_else` (at {at})"
    )]
    #[non_exhaustive]
    EscapedTensor { what: String, made: Site, at: Site },

    /// A gradient was requested with respect to something that the tensor does not depend on.
    #[error("{what}: the tensor does not depend on {wrt}; `detach` and `set` cut the dependence (at {at})")]
    #[non_exhaustive]
    NoGradient { what: String, wrt: String, at: Site },

    /// One name was given to two different things.
    #[error("the name {name:?} {reason} (at {at})")]
    #[non_exhaustive]
    NameConflict { name: String, reason: String, at: Site },

    /// A layer that trains and evaluates differently was recorded outside `Graph::with_mode`.
    #[error("{what}: record it inside `graph.with_mode(Mode::Train, ..)` or `Mode::Eval` (at {at})")]
    #[non_exhaustive]
    ModeNotSet { what: String, at: Site },

    /// No input, scalar, output or variable has this name.
    #[error("there is no {kind} named {name:?}; {hint} (at {at})")]
    #[non_exhaustive]
    UnknownName { kind: &'static str, name: String, hint: String, at: Site },

    /// An input was not fed since the last replay.
    #[error("input {name:?} was not fed; call `feed` before every replay, since each one uses its inputs up (at {at})")]
    #[non_exhaustive]
    InputNotSet { name: String, at: Site },

    /// A scalar was never set.
    #[error("scalar {name:?} has no value; call `set` before the first replay (at {at})")]
    #[non_exhaustive]
    ScalarNotSet { name: String, at: Site },

    /// A launch met an index outside `0..bound`, and changed nothing.
    #[error("launch {launch} changed nothing: index {index} at position {position} is outside 0..{bound} in {node}")]
    #[non_exhaustive]
    IndexOutOfRange { node: String, position: usize, index: i64, bound: usize, launch: u64 },

    /// A launch met a size that is more than the graph has room for, and changed nothing.
    #[error("launch {launch} changed nothing: the size {size} is past the capacity of {capacity} in {node}")]
    #[non_exhaustive]
    CapacityExceeded { node: String, size: i64, capacity: usize, launch: u64 },

    /// A launch failed `Graph::require_finite`, and changed nothing.
    #[error("launch {launch} changed nothing: the value at position {position} is NaN or infinite in {node}")]
    #[non_exhaustive]
    NotFinite { node: String, position: usize, launch: u64 },

    /// A launch divided an integer by zero, and changed nothing.
    #[error("launch {launch} changed nothing: the integer divisor at position {position} is zero in {node}")]
    #[non_exhaustive]
    DivisionByZero { node: String, position: usize, launch: u64 },

    /// A launch failed `Graph::require`, and changed nothing.
    #[error("launch {launch} changed nothing: {} ({node})", Printable(message))]
    #[non_exhaustive]
    RequirementFailed { node: String, message: String, launch: u64 },

    /// An output was read whose `when` block was not taken.
    #[error("launch {launch} has no output {name:?}, since its `when` block was not taken")]
    #[non_exhaustive]
    DeadOutput { name: String, launch: u64 },

    /// A file could not be read or written. A failed save leaves the old file as it was.
    #[error("cannot {action} {}: {reason}", path.display())]
    #[non_exhaustive]
    Io { action: &'static str, path: PathBuf, kind: std::io::ErrorKind, reason: String },

    /// A checkpoint is not a complete, valid safetensors file. Nothing was changed.
    #[error("{} is not a valid checkpoint: {reason}", path.display())]
    #[non_exhaustive]
    InvalidCheckpoint { path: PathBuf, reason: String },

    /// A graph, model or tensor file cannot be used.
    #[error("cannot use {}: {reason}", path.display())]
    #[non_exhaustive]
    InvalidFile { path: PathBuf, reason: String },

    /// An ONNX model uses unsupported features. `missing` lists every such operator, attribute and type.
    #[error("{} needs what Refrain lacks:\n  {}", path.display(), missing.join("\n  "))]
    #[non_exhaustive]
    Unsupported { path: PathBuf, missing: Vec<String> },

    /// Bytes could not be decoded as a `TensorProto`, or a tensor is too large to encode as one.
    #[error("invalid TensorProto: {reason}")]
    #[non_exhaustive]
    InvalidProto { kind: ProtoFault, reason: String },

    /// A start-up setting has a bad value. `name` is its environment variable, flag or method.
    #[error("{name} cannot be {value:?}: {reason}")]
    #[non_exhaustive]
    InvalidSetting { name: String, value: String, reason: String },

    /// A line of `.rfn` text is wrong. Lines and columns count from 1, and `excerpt` shows the line with a caret.
    #[error("{}:{line}:{column}: {reason}\n{excerpt}", path.display())]
    #[non_exhaustive]
    Syntax { path: PathBuf, line: usize, column: usize, reason: String, excerpt: String },

    /// A checkpoint does not match the engine's variables. Nothing was changed. `advice` is set if some
    /// [`LoadOptions`](crate::LoadOptions) would make the load succeed.
    #[error("{} does not fit variable {name:?}: {reason}{}", path.display(), advice_suffix(advice))]
    #[non_exhaustive]
    CheckpointMismatch { path: PathBuf, name: String, reason: String, advice: Option<String> },

    /// A launch changed nothing, since it was queued behind launch `failed`. A step also reports its own failed launch
    /// this way, if another call has already returned the `cause`.
    #[error("launch {launch} was lost to an earlier failure: {cause}")]
    #[non_exhaustive]
    Discarded { launch: u64, failed: u64, cause: Box<Error> },

    /// A launch or a `capture` timed out waiting for another rank, which has died or stalled. The launch changed
    /// nothing, and the communicator has ended. If NCCL has noticed the loss before the timeout, `cause` has its words.
    #[error(
        "no answer from another rank{}; restart all ranks from the last checkpoint",
        cause.as_ref().map_or_else(|| format!(" within {timeout:?}"), |cause| format!(": {cause}"))
    )]
    #[non_exhaustive]
    CollectiveTimeout { timeout: std::time::Duration, cause: Option<String> },

    /// A launch changed nothing, since it failed on another rank. That rank's error gives the cause.
    #[error("launch {launch} changed nothing: it failed on another rank, whose error says why")]
    #[non_exhaustive]
    RankFailed { launch: u64 },

    /// The ranks have captured different graphs, or replayed different steps.
    #[error("the ranks disagree: {reason}")]
    #[non_exhaustive]
    RankMismatch { reason: String },

    /// Steps with collectives can no longer be captured or replayed. Everything else still works, including `read` and
    /// `save`.
    #[error("the communicator has ended: {cause}")]
    #[non_exhaustive]
    CommunicatorEnded { cause: Box<Error> },

    /// Memory ran out. All figures are in bytes. The engine stays usable. For a step that does not fit, `largest` has the
    /// names and the sizes of its largest buffers.
    #[error("out of memory: {needed} bytes are needed and {available} are available{}", list_buffers(largest))]
    #[non_exhaustive]
    OutOfMemory { needed: usize, available: usize, largest: Vec<(String, usize)> },

    /// The device that was asked for does not exist.
    #[error("no device {name:?}: {reason}")]
    #[non_exhaustive]
    DeviceNotFound { name: String, reason: String },

    /// There is no working NVIDIA driver.
    #[error("no NVIDIA driver: {reason}; install the driver, or set REFRAIN_DEVICE=cpu")]
    #[non_exhaustive]
    DriverNotFound { reason: String },

    /// An NVIDIA library could not be loaded.
    #[error("{name} was not found; {install}. Tried:\n  {}", tried.join("\n  "))]
    #[non_exhaustive]
    LibraryNotFound { name: String, tried: Vec<String>, install: String },

    /// The driver or a library has a version that Refrain cannot use.
    #[error("{library} has version {found}, but {needed} is needed")]
    #[non_exhaustive]
    VersionMismatch { library: String, found: String, needed: String },

    /// Other CUDA code in the process invalidated a stream capture while a step was being built. Trying again is safe.
    #[error("other CUDA code in this process interrupted the build; call `capture` again")]
    CaptureInvalidated,

    /// A call that has to run at once was given a stream that is being captured.
    #[error("{what}: the stream is being captured; add a step to that capture with `record_into` (at {at})")]
    #[non_exhaustive]
    CaptureInProgress { what: String, at: Site },

    /// The driver or a library refused a call. The engine stays usable.
    #[error("{call} failed: {reason}")]
    #[non_exhaustive]
    Backend { call: String, reason: String },

    /// The device faulted, its worker panicked, or the process forked. The engine is unusable.
    #[error("the device is lost: {reason}")]
    #[non_exhaustive]
    DeviceLost { reason: String },
}

/// Why a `TensorProto` was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProtoFault {
    /// The bytes are not a complete protobuf message.
    Malformed,
    /// The element type is missing, or is not one that TensorFlow defines.
    InvalidDType,
    /// TensorFlow defines the element type, but Refrain does not support it.
    UnsupportedDType,
    /// A size is negative, or there are too many axes or elements.
    InvalidShape,
    /// The content does not fill the shape exactly.
    ContentSize,
    /// A boolean's byte is neither 0 nor 1.
    InvalidBool,
    /// The tensor has more bytes than the caller allowed.
    TooLarge,
}

fn list_buffers(largest: &[(String, usize)]) -> String {
    let buffers = Vec::from_iter(largest.iter().map(|(name, bytes)| format!("{name} ({bytes})")));
    if buffers.is_empty() { String::new() } else { format!("; the step's largest buffers are {}", buffers.join(", ")) }
}

impl Error {
    pub(crate) fn timed_out(timeout: std::time::Duration) -> Self {
        Self::CollectiveTimeout { timeout, cause: None }
    }

    pub(crate) fn out_of_memory(needed: usize, available: usize) -> Self {
        Self::OutOfMemory { needed, available, largest: Vec::new() }
    }

    /// The message without its trailing `(at file:line)`, for callers that show the location in another way.
    pub(crate) fn without_place(&self) -> String {
        let message = self.to_string();
        message.rsplit_once(" (at ").map_or(&*message, |(cause, _)| cause).to_owned()
    }

    /// Rewords a recording error for a user who wrote no Rust, such as one who imports a model. `subject` replaces the
    /// name of the call, and advice that names Rust methods is dropped.
    pub(crate) fn restated(mut self, subject: String) -> Self {
        match &mut self {
            Self::ShapeMismatch { what, advice, .. } | Self::DTypeMismatch { what, advice, .. } => {
                *what = subject;
                *advice = None;
            }
            Self::InvalidArgument { what, .. }
            | Self::EmptyReduction { what, .. }
            | Self::SizeOverflow { what, .. } => {
                *what = subject;
            }
            _ => {}
        }
        self
    }

    /// The `reason` for a [`DeviceLost`](Self::DeviceLost) that this error causes, without nesting one in another.
    pub(crate) fn into_reason(self) -> String {
        if let Self::DeviceLost { reason } = self { reason } else { self.to_string() }
    }

    /// An [`Error::InvalidArgument`] at the caller's line.
    #[track_caller]
    pub(crate) fn argument(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::InvalidArgument { what: what.into(), reason: reason.into(), at: Site::caller() }
    }

    pub(crate) fn no_thread(error: impl ToString) -> Self {
        Self::Backend { call: "starting a thread".to_owned(), reason: error.to_string() }
    }

    pub(crate) fn io(action: &'static str, path: &Path, error: &std::io::Error) -> Self {
        Self::Io { action, path: path.to_owned(), kind: error.kind(), reason: error.to_string() }
    }

    /// An [`Error::UnknownName`] whose hint suggests the closest of `candidates`, or else lists some of them.
    pub(crate) fn unknown<'a>(
        kind: &'static str,
        name: &str,
        candidates: impl IntoIterator<Item = &'a str>,
        at: Site,
    ) -> Self {
        const MAX_SHOWN: usize = 12;
        let candidates: Vec<_> = candidates.into_iter().collect();
        let hint = match (nearest(name, candidates.iter().copied()), candidates.len()) {
            (Some(nearest), _) => format!("did you mean {nearest:?}?"),
            (None, 0) => "there are none".to_owned(),
            (None, 1..=MAX_SHOWN) => format!("use one of {candidates:?}"),
            (None, total) => format!("use one of {:?} and {} more", &candidates[..MAX_SHOWN], total - MAX_SHOWN),
        };
        Self::UnknownName { kind, name: name.to_owned(), hint, at }
    }
}

/// The message of a panic.
pub(crate) fn panic_text(payload: &(dyn std::any::Any + Send)) -> &str {
    payload
        .downcast_ref::<&str>()
        .copied()
        .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("")
}

fn advice_suffix(advice: &Option<String>) -> String {
    advice.as_ref().map_or(String::new(), |advice| format!("; {advice}"))
}

/// The candidate that `name` is most likely a typo of, by edit distance.
pub(crate) fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance takes quadratic time.
    const MAX_NAME_BYTES: usize = 256;
    let short = candidates.into_iter().filter(|other| other.len().max(name.len()) <= MAX_NAME_BYTES);
    let distances = short.map(|other| (strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase()), other));
    distances.filter(|&(distance, _)| 3 * distance <= name.len()).min().map(|(_, other)| other)
}
