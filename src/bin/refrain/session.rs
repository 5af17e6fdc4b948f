//! What the commands that replay a graph share: its file, its values, and an engine.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};

use refrain::inspect::Feeds;
use refrain::{Device, Engine, Graph, HostTensor, Number, Port};

use crate::{Failure, Outcome};

#[derive(clap::Args)]
pub struct Session {
    /// A .rfn file
    pub graph: PathBuf,
    /// An input or scalar from a .npy, .pb (TensorProto) or safetensors file. One more leading axis holds a batch for each
    /// step. A safetensors FILE alone supplies all that it has keys for
    #[arg(long, value_name = "NAME=FILE")]
    feed: Vec<String>,
    /// A scalar's value at every step
    #[arg(long, value_name = "NAME=NUMBER", value_parser = setting)]
    set: Vec<(String, Number)>,
    /// Start from this checkpoint
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Decides the first weights and the random values; a checkpoint's own takes its place
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn setting(text: &str) -> Result<(String, Number), &'static str> {
    let (name, number) = text.rsplit_once('=').ok_or("expected NAME=NUMBER")?;
    let number = number.trim();
    // A float too large for `f64` would be taken for infinity.
    let float =
        number.parse::<f64>().ok().filter(|x| x.is_finite() || !number.contains(|digit: char| digit.is_ascii_digit()));
    let exact = number.parse::<i64>().map(Number::from).or(number.parse::<bool>().map(Number::from));
    Ok((
        name.to_owned(),
        exact.ok().or(float.map(Number::from)).ok_or("expected a number such as 0.01, or true or false")?,
    ))
}

impl Session {
    /// The graph with its values. What the command line leaves out is made up if `makes_up`, or else is misuse.
    pub fn graph(&self, makes_up: bool) -> Outcome<(Graph, Feeds)> {
        let graph = Graph::load(&self.graph)?;
        let (mut feeds, ports, mut given) =
            (Feeds::new(&graph)?, [graph.inputs(), graph.scalars()].concat(), HashSet::new());
        let known: HashSet<_> = ports.iter().map(Port::name).collect();
        let mut claim = |name: &str| match given.insert(name.to_owned()) {
            true => Ok(()),
            false => Err(Failure::Misuse(format!("{name:?} is given twice"))),
        };
        for argument in &self.feed {
            // Names and paths may both hold a `=`, so the graph decides where the name ends.
            let mut splits = argument.rmatch_indices('=').map(|(end, _)| (&argument[..end], &argument[end + 1..]));
            let (path, tensors) = match (splits.find(|(name, _)| known.contains(name)), argument.split_once('=')) {
                (Some((name, path)), _) => (path, BTreeMap::from([(name.to_owned(), HostTensor::load(path, name)?)])),
                (None, Some((name, _))) if !Path::new(argument).exists() => {
                    return Err(Failure::Misuse(format!("the graph takes no {name:?}, only {}", names(ports.iter()))));
                }
                (None, _) => (argument.as_str(), HostTensor::load_some(argument, |key| known.contains(key))?),
            };
            if tensors.is_empty() {
                return Err(Failure::Failed(format!("{path} has no key among {}", names(ports.iter()))));
            }
            for (name, tensor) in tensors {
                claim(&name)?;
                feeds
                    .feed(&name, &tensor)
                    .map_err(|error| Failure::Failed(format!("{path}: {}", crate::message(&error))))?;
            }
        }
        for (name, number) in &self.set {
            claim(name)?;
            feeds.set(name, *number).map_err(|error| Failure::Misuse(crate::message(&error)))?;
        }
        if feeds.missing().next().is_some() {
            let missing = names(feeds.missing());
            if !makes_up {
                return Err(Failure::Misuse(format!(
                    "the graph also needs {missing}; give them with --feed NAME=FILE or --set NAME=NUMBER"
                )));
            }
            _ = writeln!(
                std::io::stderr(),
                "note: using made-up values for {missing}; --feed and --set give real ones"
            );
            feeds.make_up()?;
        }
        Ok((graph, feeds))
    }

    /// The files that are read. Whatever follows a `=` in a feed may be one.
    pub fn files(&self, with_checkpoint: bool) -> Vec<&Path> {
        let feeds = self
            .feed
            .iter()
            .flat_map(|feed| feed.match_indices('=').map(|(end, _)| &feed[end + 1..]).chain([feed.as_str()]));
        feeds.map(Path::new).chain([&*self.graph]).chain(self.load.as_deref().filter(|_| with_checkpoint)).collect()
    }

    /// An engine on the device that REFRAIN_DEVICE names, or else the best one.
    pub fn engine(&self) -> Outcome<Engine> {
        let engine = Engine::new(Device::best()?)?;
        engine.seed(self.seed)?;
        self.load.iter().try_for_each(|path| engine.load(path))?;
        Ok(engine)
    }
}

pub fn names<'a>(mut ports: impl Iterator<Item = &'a Port>) -> String {
    let first: Vec<_> =
        ports.by_ref().take(8).map(|port| format!("{:?} ({}{:?})", port.name(), port.dtype(), port.shape())).collect();
    first.join(", ")
        + &Some(ports.count()).filter(|&more| more > 0).map_or(String::new(), |more| format!(" and {more} more"))
}
