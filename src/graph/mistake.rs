//! Mistakes made while recording, before they are tied to the user's call and line.

use super::Origin;
use crate::base::{DType, Error};

/// The result of a step of recording.
pub(crate) type Recorded<T> = Result<T, Mistake>;

#[derive(Debug)]
pub(crate) enum Mistake {
    /// An operand is the result of an earlier mistake, which is the one to report.
    Earlier,
    Shape {
        expected: String,
        found: Vec<usize>,
    },
    DType {
        expected: String,
        found: DType,
    },
    Argument(String),
    EmptyReduction,
    SizeOverflow(Vec<usize>),
    Foreign,
    Escaped,
    NoGradient(String),
    Name {
        name: String,
        reason: String,
    },
    ModeNotSet,
}

impl Mistake {
    pub fn shape(expected: impl Into<String>, found: &[usize]) -> Self {
        Self::Shape { expected: expected.into(), found: found.to_vec() }
    }

    pub fn dtype(expected: impl ToString, found: DType) -> Self {
        Self::DType { expected: expected.to_string(), found }
    }

    pub fn argument(reason: impl Into<String>) -> Self {
        Self::Argument(reason.into())
    }

    pub fn name(name: &str, reason: impl Into<String>) -> Self {
        Self::Name { name: name.to_owned(), reason: reason.into() }
    }

    pub fn into_error(self, origin: &Origin) -> Option<Error> {
        let (what, at) = (origin.label(), origin.site.clone());
        Some(match self {
            Self::Earlier => return None,
            Self::Shape { expected, found } => Error::ShapeMismatch { what, expected, found, at },
            Self::DType { expected, found } => Error::DTypeMismatch { what, expected, found, at },
            Self::Argument(reason) => Error::InvalidArgument { what, reason, at },
            Self::EmptyReduction => Error::EmptyReduction { what, at },
            Self::SizeOverflow(shape) => Error::SizeOverflow { what, shape, at },
            Self::Foreign => Error::ForeignTensor { what, at },
            Self::Escaped => Error::EscapedTensor { what, at },
            Self::NoGradient(wrt) => Error::NoGradient { what, wrt, at },
            Self::Name { name, reason } => Error::NameConflict { name, reason, at },
            Self::ModeNotSet => Error::ModeNotSet { what, at },
        })
    }
}
