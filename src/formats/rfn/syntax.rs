//! Tokenizes and parses one line of a `.rfn` file. The grammar has no nesting, so nothing here recurses.

use std::ops::Range;

use unicode_width::UnicodeWidthStr;

use crate::base::shape::MAX_RANK;
use crate::base::{DType, Error, Shape};

/// How many characters on either side of an error are shown.
const SHOWN: usize = 60;

/// An error at a byte range of one line.
pub(super) struct SyntaxError {
    pub span: Range<usize>,
    pub reason: String,
}

pub(super) type Parsed<T> = Result<T, SyntaxError>;

impl SyntaxError {
    pub fn into_error(self, file: &str, number: usize, line: &str) -> Error {
        let plain = |character: char| match character {
            '\t' => ' ',
            _ if character.escape_debug().len() > 2 || character.is_control() => '\u{fffd}',
            _ => character,
        };
        let (before, rest) = line.split_at(self.span.start);
        let column = before.chars().count();
        let mut shown: String = before.chars().skip(column.saturating_sub(SHOWN)).map(plain).collect();
        let marked: String = line[self.span].chars().take(SHOWN).map(plain).collect();
        let caret = " ".repeat(shown.width()) + &"^".repeat(marked.width().max(1));
        shown.extend(rest.chars().take(SHOWN).map(plain));
        let excerpt = format!("{number} | {}\n{} | {caret}", shown.trim_end(), " ".repeat(number.to_string().len()));
        // The excerpt cannot show a control character, so the reason names it.
        let reason = match rest.chars().next().filter(|first| first.is_control() && !first.is_whitespace()) {
            Some('\u{1b}') => {
                format!("{}, but here is an escape character, as in a terminal's colour codes", self.reason)
            }
            Some(control) => format!("{}, but here is the control character {control:?}", self.reason),
            None => self.reason,
        };
        Error::Syntax { path: file.into(), line: number, column: column + 1, reason, excerpt }
    }
}

/// Whether a character may appear in the name of a value.
pub(super) fn is_name_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_.".contains(character)
}

/// A token, with its byte offset in the line.
#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    start: usize,
}

impl<'a> Token<'a> {
    pub fn error(self, reason: impl Into<String>) -> SyntaxError {
        SyntaxError { span: self.start..self.start + self.text.len(), reason: reason.into() }
    }

    /// The error for an op's keyword that lacks a required setting.
    pub fn missing_setting(self, key: &str) -> SyntaxError {
        self.error(format!("`{}` needs `{key}=..`", self.text))
    }

    /// The name in `%name`.
    pub fn name(self) -> Option<&'a str> {
        self.text.strip_prefix('%')
    }

    pub fn integer<T: std::str::FromStr>(self) -> Parsed<T> {
        self.text.parse().map_err(|_| self.error("expected a whole number, within its range"))
    }

    /// The text between quotes, with Rust's escapes.
    pub fn string(self) -> Parsed<String> {
        let inside = self.text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        let mut rest = inside.ok_or_else(|| self.error("expected text in straight double quotes"))?;
        let mut string = String::new();
        while let Some((plain, escaped)) = rest.split_once('\\') {
            let simple = escaped.chars().next().and_then(|letter| "nrt0\\\"'".find(letter));
            let coded = || {
                let (digits, after) = escaped.strip_prefix("u{")?.split_once('}')?;
                Some((char::from_u32(u32::from_str_radix(digits, 16).ok()?)?, after))
            };
            let found = simple.map(|place| (b"\n\r\t\0\\\"'"[place].into(), &escaped[1..])).or_else(coded);
            let (character, after) =
                found.ok_or_else(|| self.error(r#"the escapes are \n, \r, \t, \0, \\, \" and \u{..}"#))?;
            string.extend(plain.chars().chain([character]));
            rest = after;
        }
        Ok(string + rest)
    }

    /// Calls `visit` on each item of `[a, b, ..]`.
    pub fn each(self, mut visit: impl FnMut(Self) -> Parsed<()>) -> Parsed<()> {
        let mut cursor = LineCursor { rest: self.text, offset: self.start };
        cursor.expect("[")?;
        while !cursor.eat("]") {
            visit(cursor.token("a number")?)?;
            if !cursor.eat(",") {
                return cursor
                    .expect("]")
                    .map_err(|error| SyntaxError { reason: "expected `,` or `]`".to_owned(), ..error });
            }
        }
        Ok(())
    }

    /// A list with at most one integer for each axis that a tensor can have.
    pub fn integers<T: std::str::FromStr>(self) -> Parsed<Vec<T>> {
        let mut integers = Vec::new();
        self.each(|item| match integers.len() {
            MAX_RANK => Err(item.error(format!("a tensor has at most {MAX_RANK} axes"))),
            _ => item.integer().map(|integer| integers.push(integer)),
        })?;
        Ok(integers)
    }
}

pub(super) struct LineCursor<'a> {
    rest: &'a str,
    offset: usize,
}

impl<'a> LineCursor<'a> {
    pub fn new(line: &'a str) -> Self {
        Self { rest: line, offset: 0 }
    }

    fn advance(&mut self, bytes: usize) -> Token<'a> {
        let (text, rest) = self.rest.split_at(bytes);
        self.rest = rest;
        self.offset += bytes;
        Token { text, start: self.offset - bytes }
    }

    /// Skips whitespace, and says whether nothing but a comment is left.
    pub fn is_at_end(&mut self) -> bool {
        self.advance(self.rest.len() - self.rest.trim_start().len());
        self.rest.is_empty() || self.rest.starts_with('#')
    }

    /// An error at the next character.
    pub fn error(&mut self, reason: impl Into<String>) -> SyntaxError {
        self.is_at_end();
        SyntaxError {
            span: self.offset..self.offset + self.rest.chars().next().map_or(0, char::len_utf8),
            reason: reason.into(),
        }
    }

    /// Consumes a punctuation mark or a whole word, if it comes next.
    pub fn eat(&mut self, text: &str) -> bool {
        let ends = |after: &str| !(text.ends_with(is_name_char) && after.starts_with(is_name_char));
        let is_next = !self.is_at_end() && self.rest.strip_prefix(text).is_some_and(ends);
        self.advance(if is_next { text.len() } else { 0 });
        is_next
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { Err(self.error(format!("expected `{text}`"))) }
    }

    pub fn finish(&mut self) -> Parsed<()> {
        if self.is_at_end() { Ok(()) } else { Err(self.error("expected the end of the line")) }
    }

    /// A word, a number, a `%name`, a string or a list.
    pub fn token(&mut self, wanted: &str) -> Parsed<Token<'a>> {
        self.is_at_end();
        let name_len = |text: &str, more: &str| {
            text.find(|character| !is_name_char(character) && !more.contains(character)).unwrap_or(text.len())
        };
        let len = match self.rest.as_bytes().first() {
            Some(b'"') => {
                let mut is_escaped = false;
                let closing = self.rest[1..].bytes().position(|byte| {
                    let was_escaped = std::mem::replace(&mut is_escaped, false);
                    is_escaped = byte == b'\\' && !was_escaped;
                    byte == b'"' && !was_escaped
                });
                2 + closing.ok_or_else(|| self.error("this text has no closing quote on its line"))?
            }
            Some(b'[') => match self.rest[1..].find(['[', ']']) {
                Some(end) if self.rest[1 + end..].starts_with(']') => 2 + end,
                Some(_) => return Err(self.error("lists do not nest; give all elements in one, in row-major order")),
                None => return Err(self.error("this list has no `]` on its line")),
            },
            Some(b'%') => Some(1 + name_len(&self.rest[1..], ""))
                .filter(|&len| len > 1)
                .ok_or_else(|| self.error("a name is ASCII letters, digits, `_` and `.`"))?,
            _ => name_len(self.rest, "+-"),
        };
        if len == 0 { Err(self.error(format!("expected {wanted}"))) } else { Ok(self.advance(len)) }
    }

    /// `f32[2, 3]`
    pub fn tensor_type(&mut self) -> Parsed<(DType, Shape)> {
        let word = self.token("a type, such as `f32[2, 3]`")?;
        let dtype = DType::ALL.into_iter().find(|dtype| dtype.to_string() == word.text);
        let dtype = dtype.ok_or_else(|| word.error("the types are f32, f64, bf16, f16, i32, i64, u8 and bool"))?;
        Ok((dtype, self.token("a shape, such as `[2, 3]` or `[]`")?.integers()?.into()))
    }

    /// `a, b, key=value key=value`, to the end of the line.
    pub fn arguments(&mut self) -> Parsed<StatementArgs<'a>> {
        // No statement has more, so a search among them is quick.
        const MAX_SETTINGS: usize = 8;
        let mut operands = Vec::new();
        let mut settings = Vec::<(Token, Token)>::new();
        let mut is_separated = true;
        while !self.is_at_end() {
            let token = self.token("an operand, or `key=value`")?;
            if self.eat("=") {
                if settings.len() == MAX_SETTINGS || settings.iter().any(|(key, _)| key.text == token.text) {
                    return Err(token.error("this setting is one too many"));
                }
                settings.push((token, self.token("a value")?));
            } else if !settings.is_empty() || !is_separated {
                return Err(token.error("expected `key=value`, or a comma before an operand"));
            } else {
                operands.push(token);
            }
            is_separated = self.eat(",");
        }
        Ok(StatementArgs { operands, settings })
    }
}

pub(super) struct StatementArgs<'a> {
    pub operands: Vec<Token<'a>>,
    settings: Vec<(Token<'a>, Token<'a>)>,
}

impl<'a> StatementArgs<'a> {
    /// Removes a setting, and returns its value.
    pub fn take(&mut self, key: &str) -> Option<Token<'a>> {
        let index = self.settings.iter().position(|(own, _)| own.text == key)?;
        Some(self.settings.remove(index).1)
    }

    /// Removes a setting that the op `keyword` requires.
    pub fn require(&mut self, keyword: Token<'_>, key: &str) -> Parsed<Token<'a>> {
        self.take(key).ok_or_else(|| keyword.missing_setting(key))
    }

    /// Checks that every setting has been taken.
    pub fn finish(self, keyword: Token<'_>) -> Parsed<()> {
        self.settings
            .first()
            .map_or(Ok(()), |(key, _)| Err(key.error(format!("this `{}` has no such setting", keyword.text))))
    }
}
