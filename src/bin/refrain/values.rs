//! The tensors, numbers and sizes that a command line gives a graph or a model.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use refrain::{Error, HostTensor};

use crate::{Failure, Outcome, listed, message, output};

#[derive(clap::Args)]
pub struct Values {
    /// An input or scalar from a .npy, .pb (TensorProto) or safetensors file. One more leading axis holds a batch for each
    /// step. A safetensors FILE alone supplies all that it has keys for
    #[arg(long, value_name = "NAME=FILE")]
    feed: Vec<String>,
    /// A scalar's value at every step
    #[arg(long, value_name = "NAME=NUMBER", value_parser = setting)]
    set: Vec<(String, HostTensor)>,
    /// A size that an .onnx file leaves open, such as batch=32, unless a feed has it
    #[arg(long, value_name = "NAME=SIZE", value_parser = size)]
    pub dim: Vec<(String, usize)>,
}

/// The values for one name.
#[derive(Clone)]
pub struct Given {
    pub name: String,
    pub tensor: HostTensor,
    /// `None` for a number on the command line.
    pub file: Option<String>,
}

fn setting(text: &str) -> Result<(String, HostTensor), &'static str> {
    let (name, number) = text.rsplit_once('=').ok_or("expected NAME=NUMBER")?;
    let number = number.trim();
    // A float too large for `f64` would be taken for infinity.
    let is_meant = |x: &f64| x.is_finite() || !number.contains(|digit: char| digit.is_ascii_digit());
    let tensor = match (number.parse::<i64>(), number.parse::<bool>(), number.parse().ok().filter(is_meant)) {
        (Ok(whole), ..) => HostTensor::new(&[whole], []).ok(),
        (_, Ok(flag), _) => HostTensor::new(&[flag], []).ok(),
        (.., float) => float.and_then(|float| HostTensor::new(&[float], []).ok()),
    };
    Ok((name.to_owned(), tensor.ok_or("expected a number such as 0.01, or true or false")?))
}

fn size(text: &str) -> Result<(String, usize), &'static str> {
    let (name, size) = text.rsplit_once('=').ok_or("expected NAME=SIZE")?;
    Ok((name.to_owned(), size.trim().parse().map_err(|_| "expected a whole number such as 32")?))
}

impl Values {
    /// Reads the files. `takes` holds each name that may be given, with its description.
    pub fn read(&self, takes: &[(String, String)]) -> Outcome<Vec<Given>> {
        let known: HashSet<_> = takes.iter().map(|(name, _)| name.as_str()).collect();
        let all = || listed(takes.iter().map(|(_, description)| description));
        let mut given = Vec::new();
        let unknown = |name: &str| {
            let near =
                takes.iter().map(|(own, _)| own).find(|own| strsim::damerau_levenshtein(name, own) <= name.len() / 3);
            let hint = near.map_or(String::new(), |near| format!("; did you mean {near:?}?"));
            Failure::Misuse(format!("the graph takes no {name:?}, only {}{hint}", all()))
        };
        for argument in &self.feed {
            // Names and paths may both hold a `=`, so the graph decides where the name ends.
            let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
            let (path, tensors) = match (splits.find(|(name, _)| known.contains(name)), argument.split_once('=')) {
                (Some((name, path)), _) => (path, BTreeMap::from([(name.to_owned(), HostTensor::load(path, name)?)])),
                (None, Some((name, _))) if !Path::new(argument).exists() => return Err(unknown(name)),
                (None, _) if ["npy", "pb"].iter().any(|own| output::has_extension(Path::new(argument), own)) => {
                    return Err(Failure::Misuse(format!("write --feed NAME={argument}, with one of {}", all())));
                }
                (None, _) => (argument.as_str(), HostTensor::load_some(argument, |key| known.contains(key))?),
            };
            if tensors.is_empty() {
                return Err(Failure::Failed(format!("{path} has no key among {}", all())));
            }
            given.extend(tensors.into_iter().map(|(name, tensor)| Given { name, tensor, file: Some(path.to_owned()) }));
        }
        for (name, tensor) in self.set.iter().cloned() {
            if !known.contains(&*name) {
                return Err(unknown(&name));
            }
            given.push(Given { name, tensor, file: None });
        }
        let mut seen = HashSet::new();
        match given.iter().find(|own| !seen.insert(&own.name)) {
            Some(Given { name, .. }) => Err(Failure::Misuse(format!("{name:?} is given twice"))),
            None => Ok(given),
        }
    }

    /// The files that are read. Whatever follows a `=` in a feed may be one.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let each =
            self.feed.iter().map(|feed| feed.match_indices('=').map(|(end, _)| &feed[end + 1..]).chain([&**feed]));
        each.flatten().map(Path::new)
    }
}

impl Given {
    /// An error about these values, with where they came from.
    pub fn blame(&self, error: Error) -> Failure {
        match &self.file {
            Some(file) => Failure::Failed(format!("{file}: {}", message(&error))),
            None => Failure::Misuse(message(&error)),
        }
    }
}
