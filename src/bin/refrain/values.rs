//! The tensors, numbers and sizes that a command line gives a graph or a model.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use refrain::{Error, HostTensor};

use crate::file_kind::FileKind;
use crate::{CommandError, CommandResult, short_list, user_message};

#[derive(clap::Args)]
pub struct ValueArgs {
    /// An input or scalar from a .npy, .pb (TensorProto) or safetensors file. One more leading axis holds a batch for each
    /// step. A safetensors FILE alone supplies all that it has keys for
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
        let accepted_names: HashSet<_> = accepted.iter().map(|(name, _)| name.as_str()).collect();
        let descriptions = || short_list(accepted.iter().map(|(_, description)| description));
        let mut given = Vec::new();
        let unknown = |name: &str| {
            let near = accepted
                .iter()
                .map(|(other, _)| other)
                .find(|other| strsim::damerau_levenshtein(name, other) <= name.len() / 3);
            let hint = near.map_or(String::new(), |near| format!("; did you mean {near:?}?"));
            CommandError::Misuse(format!("the graph takes no {name:?}, only {}{hint}", descriptions()))
        };
        for argument in &self.feed {
            // Names and paths may both contain a `=`, so the graph's names decide where to split.
            let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
            let (path, tensors) =
                match (splits.find(|(name, _)| accepted_names.contains(name)), argument.split_once('=')) {
                    (Some((name, path)), _) => {
                        (path, BTreeMap::from([(name.to_owned(), HostTensor::load(path, name)?)]))
                    }
                    (None, Some((name, _))) if !Path::new(argument).exists() => return Err(unknown(name)),
                    (None, _) if matches!(FileKind::of(argument), FileKind::Npy | FileKind::Proto) => {
                        return Err(CommandError::Misuse(format!(
                            "write --feed NAME={argument}, with one of {}",
                            descriptions()
                        )));
                    }
                    (None, _) => {
                        (argument.as_str(), HostTensor::load_some(argument, |key| accepted_names.contains(key))?)
                    }
                };
            if tensors.is_empty() {
                return Err(CommandError::Failed(format!("{path} has no key among {}", descriptions())));
            }
            given.extend(tensors.into_iter().map(|(name, tensor)| NamedTensor {
                name,
                tensor,
                file: Some(path.to_owned()),
            }));
        }
        for (name, tensor) in self.set.iter().cloned() {
            if !accepted_names.contains(&*name) {
                return Err(unknown(&name));
            }
            given.push(NamedTensor { name, tensor, file: None });
        }
        let mut seen = HashSet::new();
        match given.iter().find(|value| !seen.insert(&value.name)) {
            Some(NamedTensor { name, .. }) => Err(CommandError::Misuse(format!("{name:?} is given twice"))),
            None => Ok(given),
        }
    }

    /// Every path that a `--feed` may read: the whole argument, or whatever follows any `=` in it.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let candidates =
            self.feed.iter().map(|feed| feed.match_indices('=').map(|(end, _)| &feed[end + 1..]).chain([&**feed]));
        candidates.flatten().map(Path::new)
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
