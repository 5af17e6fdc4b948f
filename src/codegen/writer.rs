//! Indented source text.

use std::fmt::{Arguments, Write};
use std::ops::Range;
use std::panic::Location;

#[derive(Default)]
pub(super) struct CodeWriter {
    text: String,
    depth: usize,
    generators: Vec<&'static str>,
    templates: Vec<Range<usize>>,
}

/// Writes one formatted line.
macro_rules! emit {
    ($code:expr, $($format:tt)*) => { $code.line(format_args!($($format)*)) };
}

pub(super) use emit;

impl CodeWriter {
    pub fn line(&mut self, line: Arguments<'_>) {
        writeln!(self.text, "{:indent$}{line}", "", indent = 2 * self.depth).expect("a string takes any text");
    }

    /// Writes the text of a `.cuh` file.
    pub fn include(&mut self, templates: &str) {
        let start = self.text.len();
        emit!(self, "{templates}");
        self.templates.push(start..self.text.len());
    }

    /// Writes `head { body }`.
    pub fn block(&mut self, head: Arguments<'_>, body: impl FnOnce(&mut Self)) {
        emit!(self, "{head} {{");
        self.depth += 1;
        body(self);
        self.depth -= 1;
        emit!(self, "}}");
    }

    /// Writes `body`, under an `if` unless there are no `conditions`.
    pub fn if_all(&mut self, conditions: &[String], body: impl FnOnce(&mut Self)) {
        if conditions.is_empty() {
            return body(self);
        }
        self.block(format_args!("if ({})", conditions.join(" && ")), body);
    }

    /// Notes the caller's file as one that wrote this text, for dumps to name.
    #[track_caller]
    pub fn note_generator(&mut self) {
        // A dependency's files have absolute paths.
        let file = Location::caller().file();
        let file = &file[file.rfind("src").unwrap_or(0)..];
        if !self.generators.contains(&file) {
            self.generators.push(file);
        }
    }

    /// The text, the files that wrote it, and the bytes of it that were [included](Self::include).
    pub fn finish(self) -> (String, Vec<&'static str>, Vec<Range<usize>>) {
        (self.text, self.generators, self.templates)
    }
}
