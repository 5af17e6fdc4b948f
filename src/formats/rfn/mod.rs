//! The `.rfn` text format. `docs/formats.md` describes it.
//!
//! Its vocabulary is its own: a later IR has to keep reading these words with these meanings.

mod build;
mod listing;
mod number;
mod syntax;
mod values_file;
mod vocabulary;

use std::borrow::Cow;
use std::io::Write;
use std::path::Path;

pub(crate) use listing::{Detail, Fragment, Listing, Statement};

use self::values_file::ValuesFile;
use super::atomic::folder_of;
use super::{check_writable, read_file, replace_file};
use crate::base::{Error, Result};
use crate::graph::Graph;

/// The version that is written. Every later Refrain has to read every earlier version.
const VERSION: u32 = 1;
const MAX_BYTES: usize = 256 << 20;

impl Graph {
    /// The graph that some `.rfn` text describes. An error shows the line at fault.
    ///
    /// ```
    /// # use refrain::{Device, Engine, Graph};
    /// let g = Graph::parse("rfn 1\n%x: f32[2] = input\n%y = mul %x, 0.5\noutput \"y\" = %y\nend")?;
    /// let mut step = Engine::new(Device::best()?)?.capture(&g)?;
    /// step.feed("x", &[1.0_f32, 2.0])?;
    /// assert_eq!(step.replay()?.vec::<f32>("y")?, [0.5, 1.0]);
    /// # Ok::<(), refrain::Error>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self> {
        build::graph("<text>", None, text)
    }

    /// Reads a `.rfn` file of at most 256 MiB, in UTF-8, or in UTF-16 with a byte-order mark.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.to_string_lossy();
        let bytes = read_file(path, MAX_BYTES)?;
        // The values lie beside the file itself, and not beside a link to it.
        let target = path.canonicalize().unwrap_or(path.to_owned());
        build::graph(&name, Some(folder_of(&target)), &decode(&name, &bytes)?)
    }

    /// Writes the graph as a `.rfn` file, with source lines. The file is replaced atomically. It holds
    /// the initial values of the variables; an engine's current ones go into a checkpoint.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_text(path.as_ref(), false)
    }

    /// [`save`](Self::save), with each list of more than 1,024 values in a safetensors file in the same folder, which
    /// [`load`](Self::load) reads too. The text then stays short for a model with pretrained weights.
    ///
    /// That file is named `<stem>.<hash of its contents>.safetensors`. One from an earlier save of other values stays.
    pub fn save_with_values_beside(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_text(path.as_ref(), true)
    }

    fn save_text(&self, path: &Path, has_values_beside: bool) -> Result<()> {
        let trace = self.trace()?;
        let values_file = has_values_beside.then(|| ValuesFile::new(&trace, path)).transpose()?;
        let listing = Listing::with_values_in(values_file.as_ref(), &trace, Detail::Whole);
        if let Some(custom) = listing.statements.iter().find(|statement| statement.word == "custom") {
            let reason = format!("a file cannot hold the code of a custom op: {}", custom.origin);
            return Err(Error::io("write", path, &std::io::Error::new(std::io::ErrorKind::Unsupported, reason)));
        }
        let text = listing.text(true);
        let has_long_header = !listing.statements.iter().all(|statement| build::has_short_header(&statement.origin));
        if text.len() > MAX_BYTES || text.lines().count() > build::MAX_LINES || has_long_header {
            let cause =
                if has_long_header { format!("a scope passes {} bytes", build::MAX_HEADER_BYTES) } else { too_large() };
            let reason = format!("{cause}, so the file could not be read again");
            return Err(Error::io("write", path, &std::io::Error::new(std::io::ErrorKind::FileTooLarge, reason)));
        }
        if let Some(values_file) = values_file {
            values_file.write(folder_of(&check_writable(path)?))?;
        }
        replace_file(path, |file| file.write_all(text.as_bytes()).map_err(|error| Error::io("write", path, &error)))
    }
}

fn too_large() -> String {
    format!("the text passes the limit of {} MiB or {} lines", MAX_BYTES >> 20, build::MAX_LINES)
}

fn decode<'a>(name: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>> {
    let invalid = |reason: String| Error::InvalidFile { path: name.into(), reason };
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if text.chars().take(8).any(|character| character == '\0') {
        return Err(invalid(
            "it is binary, UTF-32, or UTF-16 with no byte-order mark; save `.rfn` text as UTF-8".to_owned(),
        ));
    }
    if is_damaged {
        let line = 1 + text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count();
        return Err(invalid(format!(
            "line {line} is not {}, or is damaged; save a `.rfn` file as UTF-8",
            encoding.name()
        )));
    }
    Ok(text)
}
