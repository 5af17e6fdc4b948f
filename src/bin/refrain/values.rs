//! The tensors, numbers and sizes that a command line gives a graph or a model.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::Path;

use refrain::{Error, HostTensor};

use crate::file_kind::FileKind;
use crate::{CommandError, CommandResult, short_list, user_message};

#[derive(clap::Args)]
pub struct ValueArgs {
    /// An input or scalar from a .npy, .npz, .pb (TensorProto) or safetensors file, where FILE:KEY picks an array. One more
    /// leading axis holds a batch for each step. A .npz or safetensors FILE alone supplies all that it has keys for
    #[arg(long, value_name = "NAME=FILE")]
    feed: Vec<String>,
    /// A scalar's value at every step
    #[arg(long, value_name = "NAME=NUMBER", value_parser = parse_number)]
    set: Vec<(String, HostTensor)>,
    /// A size that an .onnx file leaves open, such as batch=32, unless a feed has it
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_size)]
    pub dim: Vec<(String, usize)>,
}

/// A tensor that the command line gives for an input or a scalar.
#[derive(Clone)]
pub struct NamedTensor {
    pub name: String,
    pub tensor: HostTensor,
    /// `None` for a number on the command line.
    pub file: Option<String>,
}

fn parse_number(text: &str) -> Result<(String, HostTensor), &'static str> {
    let (name, number) = text.rsplit_once('=').ok_or("expected NAME=NUMBER")?;
    let number = number.trim();
    // A number too large for `f64` parses as infinity. Only a spelled-out `inf` or `nan` may be non-finite.
    let is_in_range = |x: &f64| x.is_finite() || !number.contains(|digit: char| digit.is_ascii_digit());
    let tensor = match (number.parse::<i64>(), number.parse::<bool>(), number.parse().ok().filter(is_in_range)) {
        (Ok(integer), ..) => HostTensor::new(&[integer], []).ok(),
        (_, Ok(flag), _) => HostTensor::new(&[flag], []).ok(),
        (.., float) => float.and_then(|float| HostTensor::new(&[float], []).ok()),
    };
    Ok((name.to_owned(), tensor.ok_or("expected a number such as 0.01, or true or false")?))
}

fn parse_size(text: &str) -> Result<(String, usize), &'static str> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=SIZE")?;
    Ok((name.to_owned(), size.trim().parse().map_err(|_| "expected a whole number such as 32")?))
}

impl ValueArgs {
    /// Reads the tensors of `--feed` and `--set`. `accepted` holds each name that may be given, with its description.
    pub fn read(&self, accepted: &[(String, String)]) -> CommandResult<Vec<NamedTensor>> {
        let mut given = read_feeds(&self.feed, accepted, "--feed")?;
        for (name, tensor) in self.set.iter().cloned() {
            if !accepted.iter().any(|(own, _)| *own == name) {
                return Err(unknown(&name, accepted));
            }
            given.push(NamedTensor { name, tensor, file: None });
        }
        expect_distinct(given)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        feed_files(&self.feed)
    }
}

/// Reads the tensors of each `NAME=FILE` or `FILE` that was given to `flag`.
pub fn read_feeds(arguments: &[String], accepted: &[(String, String)], flag: &str) -> CommandResult<Vec<NamedTensor>> {
    let accepted_names: HashSet<_> = accepted.iter().map(|(name, _)| name.as_str()).collect();
    let mut given = Vec::new();
    for argument in arguments {
        // Names and paths may both contain a `=`, so the graph's names decide where to split.
        let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
        let is_one_tensor = matches!(FileKind::of(argument), FileKind::Npy | FileKind::Proto)
            || TensorFile::new(Path::new(argument)).key.is_some();
        match (splits.find(|(name, _)| accepted_names.contains(name)), argument.split_once('=')) {
            (Some((name, path)), _) => given.push(TensorFile::new(Path::new(path)).load(name)?),
            (None, Some((name, _))) if !Path::new(argument).exists() => return Err(unknown(name, accepted)),
            (None, _) if is_one_tensor => {
                let names = descriptions(accepted);
                return Err(CommandError::Misuse(format!("write {flag} NAME={argument}, with one of {names}")));
            }
            (None, _) => {
                let tensors = HostTensor::load_some(argument, |key| accepted_names.contains(key))?;
                if tensors.is_empty() {
                    return Err(CommandError::Failed(format!(
                        "{argument} has no key among {}; {flag} NAME={argument}:KEY takes another",
                        descriptions(accepted)
                    )));
                }
                let named = |(name, tensor)| NamedTensor { name, tensor, file: Some(argument.clone()) };
                given.extend(tensors.into_iter().map(named));
            }
        }
    }
    expect_distinct(given)
}

/// Every path that [`read_feeds`] may read: a whole argument, or whatever follows any `=` in it.
pub fn feed_files(arguments: &[String]) -> impl Iterator<Item = &Path> {
    let candidates =
        arguments.iter().map(|feed| feed.match_indices('=').map(|(end, _)| &feed[end + 1..]).chain([&**feed]));
    candidates.flatten().map(|path| TensorFile::new(Path::new(path)).path)
}

fn descriptions(accepted: &[(String, String)]) -> String {
    short_list(accepted.iter().map(|(_, description)| description))
}

fn unknown(name: &str, accepted: &[(String, String)]) -> CommandError {
    let near = accepted.iter().find(|(other, _)| strsim::damerau_levenshtein(name, other) <= name.len() / 3);
    let hint = near.map_or(String::new(), |(near, _)| format!("; did you mean {near:?}?"));
    CommandError::Misuse(format!("the graph takes no {name:?}, only {}{hint}", descriptions(accepted)))
}

fn expect_distinct(given: Vec<NamedTensor>) -> CommandResult<Vec<NamedTensor>> {
    let mut seen = HashSet::new();
    match given.iter().find(|value| !seen.insert(&value.name)) {
        Some(NamedTensor { name, .. }) => Err(CommandError::Misuse(format!("{name:?} is given twice"))),
        None => Ok(given),
    }
}

/// `FILE` or `FILE:KEY`, for one tensor.
pub struct TensorFile<'a> {
    pub path: &'a Path,
    pub key: Option<&'a str>,
}

impl<'a> TensorFile<'a> {
    /// Paths and keys may both contain a `:`, so the longest path that exists decides where to split.
    pub fn new(argument: &'a Path) -> Self {
        let text = argument.to_str().filter(|_| !argument.exists()).unwrap_or_default();
        let mut splits = text.rmatch_indices(':').map(|(end, _)| (Path::new(&text[..end]), &text[end + 1..]));
        let split = splits.find(|(path, _)| path.is_file());
        Self { path: split.map_or(argument, |(path, _)| path), key: split.map(|(_, key)| key) }
    }

    /// The tensor under the key. Without one, it is that under `name`, or the file's only one.
    pub fn load(&self, name: &str) -> CommandResult<NamedTensor> {
        let file = self.path.display();
        let Some(key) = self.key else {
            let tensor = HostTensor::load(self.path, name).map_err(|error| match &error {
                Error::InvalidFile { reason, .. } if reason.starts_with("it has no tensor") => {
                    CommandError::Failed(format!("{error}; {file}:KEY picks one"))
                }
                _ => error.into(),
            })?;
            return Ok(NamedTensor { name: name.to_owned(), tensor, file: Some(file.to_string()) });
        };
        let keys = RefCell::new(Vec::new());
        let mut found = HostTensor::load_some(self.path, |own| {
            keys.borrow_mut().push(format!("{own:?}"));
            own == key
        })?;
        let tensor = found.remove(key).ok_or_else(|| {
            CommandError::Failed(format!("{file} has no key {key:?}, only {}", short_list(keys.borrow().iter())))
        })?;
        Ok(NamedTensor { name: name.to_owned(), tensor, file: Some(format!("{file}:{key}")) })
    }
}

impl NamedTensor {
    /// Attributes `error` to this tensor's file, or else to the command line.
    pub fn error_in_source(&self, error: Error) -> CommandError {
        match &self.file {
            Some(file) => CommandError::Failed(format!("{file}: {}", user_message(&error))),
            None => CommandError::Misuse(user_message(&error)),
        }
    }
}
