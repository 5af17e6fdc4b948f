//! Locations in users' source code.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;

/// A string that is cheap to clone: a literal, or text that was read from a file.
#[derive(Clone, Debug)]
pub(crate) enum Label {
    Static(&'static str),
    Shared(Arc<str>),
}

impl Deref for Label {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Static(text) => text,
            Self::Shared(text) => text,
        }
    }
}

impl PartialEq for Label {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

/// A file and line in the caller's source code, or in a `.rfn` file.
#[derive(Clone, Debug)]
pub struct Site(SiteKind);

/// Each variant is one pointer, which keeps `Error` small.
#[derive(Clone, Debug)]
enum SiteKind {
    Rust(&'static Location<'static>),
    Loaded(Arc<(Arc<str>, u32)>),
}

impl Site {
    pub(crate) fn new(file: Arc<str>, line: u32) -> Self {
        Self(SiteKind::Loaded(Arc::new((file, line))))
    }

    #[track_caller]
    pub(crate) fn caller() -> Self {
        Location::caller().into()
    }

    /// The caller's location, or `None` if it lies in `nn` or `optim`. That happens when a layer or an optimizer is
    /// called through `dyn`, which loses `#[track_caller]`.
    #[track_caller]
    pub(crate) fn users_call() -> Option<&'static Location<'static>> {
        let caller = Location::caller();
        let root = &file!()[..file!().len() - "base/site.rs".len()];
        let is_library_file =
            |path: &str| path.split(['/', '\\']).next().is_some_and(|module| ["nn", "optim"].contains(&module));
        (!caller.file().strip_prefix(root).is_some_and(is_library_file)).then_some(caller)
    }

    /// The source file, as the compiler named it.
    pub fn file(&self) -> &str {
        match &self.0 {
            SiteKind::Rust(location) => location.file(),
            SiteKind::Loaded(file_and_line) => &file_and_line.0,
        }
    }

    /// The line, counted from 1.
    pub fn line(&self) -> u32 {
        match &self.0 {
            SiteKind::Rust(location) => location.line(),
            SiteKind::Loaded(file_and_line) => file_and_line.1,
        }
    }
}

impl From<&'static Location<'static>> for Site {
    fn from(location: &'static Location<'static>) -> Self {
        Self(SiteKind::Rust(location))
    }
}

impl PartialEq for Site {
    fn eq(&self, other: &Self) -> bool {
        (self.line(), self.file()) == (other.line(), other.file())
    }
}

impl Eq for Site {}

impl Hash for Site {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.line(), self.file()).hash(state);
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", Printable(self.file()), self.line())
    }
}

/// Prints text with its control characters escaped, so that a file cannot inject escape sequences into a terminal.
pub(crate) struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| {
            if character.is_control() { write!(f, "{}", character.escape_debug()) } else { write!(f, "{character}") }
        })
    }
}
