//! Indented source text.

use std::fmt::{Arguments, Write};

#[derive(Default)]
pub(super) struct Text {
    text: String,
    depth: usize,
}

macro_rules! emit {
    ($text:expr, $($format:tt)*) => { $text.line(format_args!($($format)*)) };
}

pub(super) use emit;

impl Text {
    pub fn line(&mut self, line: Arguments<'_>) {
        writeln!(self.text, "{:indent$}{line}", "", indent = 2 * self.depth).expect("a string takes any text");
    }

    /// Writes `head { body }`.
    pub fn block(&mut self, head: Arguments<'_>, body: impl FnOnce(&mut Self)) {
        emit!(self, "{head} {{");
        self.depth += 1;
        body(self);
        self.depth -= 1;
        emit!(self, "}}");
    }

    /// Writes `body`, under `condition` if there is one.
    pub fn guarded(&mut self, condition: Option<&str>, body: impl FnOnce(&mut Self)) {
        match condition {
            Some(condition) => self.block(format_args!("if ({condition})"), body),
            None => body(self),
        }
    }

    pub fn into_string(self) -> String {
        self.text
    }
}
