//! A text as a list of tokens, one for each character, and batches of windows over it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// Fills the last held-out batch.
pub const PADDING: i64 = -1;

/// Tokens take eight bytes a character, so a larger text would not fit many machines.
const MAX_BYTES: u64 = 256 << 20;

pub struct Corpus {
    name: String,
    /// The distinct characters, in order. A token is an index into this list.
    alphabet: Vec<char>,
    tokens: Vec<i64>,
}

impl Corpus {
    /// Reads `file`, or else this crate's sources. Line ends become `\n`.
    pub fn load(file: Option<&Path>, context: usize) -> Result<Self, String> {
        let name = file.map_or("Refrain's sources".to_owned(), |file| file.display().to_string());
        let text = file.map_or_else(crate_sources, read_text).map_err(|error| format!("{name}: {error}"))?;
        Self::new(name, &text, context)
    }

    pub fn new(name: String, text: &str, context: usize) -> Result<Self, String> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let alphabet: Vec<char> = text.chars().collect::<BTreeSet<_>>().into_iter().collect();
        let token_ids: HashMap<char, i64> = alphabet.iter().copied().zip(0..).collect();
        let tokens: Vec<_> = text.chars().map(|character| token_ids[&character]).collect();
        // Nine tenths must hold one window, and the last tenth one character to predict.
        let needed = (context + 1).saturating_mul(10).div_ceil(9).max(20);
        if tokens.len() < needed {
            return Err(format!(
                "{name} has {} characters; a --context of {context} needs at least {needed}",
                tokens.len()
            ));
        }
        Ok(Self { name, alphabet, tokens })
    }

    pub fn vocab(&self) -> usize {
        self.alphabet.len()
    }

    /// The first nine tenths.
    pub fn training(&self) -> &[i64] {
        &self.tokens[..self.tokens.len() - self.tokens.len() / 10]
    }

    /// Control characters are shown escaped, so that a sample cannot drive the terminal.
    pub fn decode(&self, tokens: &[i64]) -> String {
        let show = |character: char| match character {
            '\n' | '\t' => character.to_string(),
            _ if character.is_control() => character.escape_default().to_string(),
            _ => character.to_string(),
        };
        tokens.iter().map(|&token| show(self.alphabet[token as usize])).collect()
    }

    /// Endless batches of windows of `context + 1` tokens, at random offsets.
    pub fn training_batches(&self, batch: usize, context: usize, seed: u64) -> impl Iterator<Item = Vec<i64>> {
        let tokens = self.training();
        let mut random = fastrand::Rng::with_seed(seed);
        std::iter::repeat_with(move || {
            (0..batch).flat_map(|_| &tokens[random.usize(..tokens.len() - context)..][..=context]).copied().collect()
        })
    }

    /// Batches of windows that cover the last tenth once, each with its number of labels.
    pub fn held_out_batches(&self, batch: usize, context: usize) -> impl Iterator<Item = (Vec<i64>, usize)> {
        let tokens = &self.tokens[self.training().len()..];
        let labels = tokens.len() - 1;
        (0..labels).step_by(batch * context).map(move |first| {
            let positions = (0..batch).flat_map(|row| first + row * context..=first + (row + 1) * context);
            (
                positions.map(|position| tokens.get(position).copied().unwrap_or(PADDING)).collect(),
                (labels - first).min(batch * context),
            )
        })
    }
}

impl fmt::Display for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} characters, {} distinct", self.name, self.tokens.len(), self.vocab())
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    decode_text(&bytes).map_err(io::Error::other)
}

/// UTF-8, or UTF-16 if a byte-order mark says so.
pub fn decode_text(bytes: &[u8]) -> Result<String, &'static str> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err("it holds NUL bytes, so it is binary or in another encoding; save it as UTF-8");
    }
    if is_damaged {
        eprintln!("warning: some bytes are not {}, and are read as \u{fffd}; save the text as UTF-8", encoding.name());
    }
    Ok(text.into_owned())
}

/// Every Rust file under `src`, in order of path.
fn crate_sources() -> io::Result<String> {
    let built_from = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut pending = vec![if built_from.is_dir() { built_from } else { PathBuf::from("src") }];
    let mut files = BTreeSet::new();
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.insert(path);
        }
    }
    if files.is_empty() {
        return Err(io::Error::other("they are not here; name a text file, or run this in the checkout"));
    }
    files.iter().map(|file| read_text(file)).collect()
}
