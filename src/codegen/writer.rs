//! Indented source text.

use std::fmt::{Arguments, Write};

#[derive(Default)]
pub(super) struct CodeWriter {
    text: String,
    depth: usize,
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

    pub fn into_string(self) -> String {
        self.text
    }
}
