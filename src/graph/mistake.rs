//! Mistakes made while recording, before they are tied to the user's call and line.

use super::Origin;
use crate::base::{DType, Error, Site, memory};

/// The result of recording something.
pub(crate) type Recorded<T> = Result<T, Mistake>;

#[derive(Debug)]
pub(crate) enum Mistake {
    /// An operand is the result of an earlier mistake, which is the one to report.
    Earlier,
    Shape {
        expected: String,
        found: Vec<usize>,
        advice: Option<String>,
    },
    DType {
        expected: String,
        found: DType,
        advice: Option<String>,
    },
    Argument(String),
    /// A form of an ONNX operator that its operands' values reveal, and that is not supported.
    Unsupported(String),
    EmptyReduction,
    SizeOverflow(Vec<usize>),
    /// An operand belongs to another graph.
    Foreign,
    /// An operand is used after its `when` block has ended. It holds the line that made the operand.
    Escaped(Site),
    NoGradient(String),
    Name {
        name: String,
        reason: String,
    },
    ModeNotSet,
    /// There was no memory for a copy of this many bytes.
    OutOfMemory(usize),
}

impl Mistake {
    pub fn shape(expected: impl Into<String>, found: &[usize]) -> Self {
        Self::Shape { expected: expected.into(), found: found.to_vec(), advice: None }
    }

    pub fn dtype(expected: impl ToString, found: DType) -> Self {
        Self::DType { expected: expected.to_string(), found, advice: Some("convert it with `cast`".to_owned()) }
    }

    /// Says what to do about a wrong shape or type.
    pub fn advise(mut self, text: impl Into<String>) -> Self {
        if let Self::Shape { advice, .. } | Self::DType { advice, .. } = &mut self {
            *advice = Some(text.into());
        }
        self
    }

    pub fn no_variables() -> Self {
        Self::argument("no variables are given; `params` finds only those that are declared before it, and not frozen")
    }

    pub fn argument(reason: impl Into<String>) -> Self {
        Self::Argument(reason.into())
    }

    pub fn name(name: &str, reason: impl Into<String>) -> Self {
        Self::Name { name: name.to_owned(), reason: reason.into() }
    }

    pub fn into_error(self, origin: &Origin) -> Option<Error> {
        let what = origin.label();
        let at = origin.site.clone();
        Some(match self {
            Self::Earlier => return None,
            Self::Shape { expected, found, advice } => Error::ShapeMismatch { what, expected, found, advice, at },
            Self::DType { expected, found, advice } => Error::DTypeMismatch { what, expected, found, advice, at },
            Self::Argument(reason) => Error::InvalidArgument { what, reason, at },
            Self::Unsupported(form) => Error::Unsupported { path: at.file().into(), missing: vec![form] },
            Self::EmptyReduction => Error::EmptyReduction { what, at },
            Self::SizeOverflow(shape) => Error::SizeOverflow { what, shape, at },
            Self::Foreign => Error::ForeignTensor { what, at },
            Self::Escaped(made) => Error::EscapedTensor { what, made, at },
            Self::NoGradient(wrt) => Error::NoGradient { what, wrt, at },
            Self::Name { name, reason } => Error::NameConflict { name, reason, at },
            Self::ModeNotSet => Error::ModeNotSet { what, at },
            Self::OutOfMemory(needed) => memory::exhausted(needed),
        })
    }
}
