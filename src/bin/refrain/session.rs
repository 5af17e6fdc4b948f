//! What the commands that replay a graph share: its file, its values, and an engine.

use std::path::{Path, PathBuf};

use refrain::inspect::Feeds;
use refrain::{Device, Engine, Graph};

use crate::values::Values;
use crate::{Failure, Outcome, describe, listed, note, source};

#[derive(clap::Args)]
pub struct Session {
    /// A .rfn or .onnx file
    pub graph: PathBuf,
    #[command(flatten)]
    values: Values,
    /// Start from this checkpoint
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,
    /// Decides the first weights and the random values; a checkpoint's own takes its place
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Session {
    /// The graph with its values. What the command line leaves out is made up if `makes_up`, or else is misuse.
    pub fn graph(&self, makes_up: bool) -> Outcome<(Graph, Feeds)> {
        let ([graph], given) = source::graphs([&self.graph], &self.values)?;
        let mut feeds = Feeds::new(&graph)?;
        given.iter().try_for_each(|own| feeds.feed(&own.name, &own.tensor).map_err(|error| own.blame(error)))?;
        if feeds.missing().next().is_some() {
            let missing = listed(feeds.missing().map(describe));
            if !makes_up {
                return Err(Failure::Misuse(format!(
                    "the graph also needs {missing}; give them with --feed NAME=FILE or --set NAME=NUMBER"
                )));
            }
            note(format!("using made-up values for {missing}; --feed and --set give real ones"));
            feeds.make_up()?;
        }
        Ok((graph, feeds))
    }

    /// The files that are read.
    pub fn files(&self, with_checkpoint: bool) -> Vec<&Path> {
        self.values.files().chain([&*self.graph]).chain(self.load.as_deref().filter(|_| with_checkpoint)).collect()
    }

    /// An engine on the device that REFRAIN_DEVICE names, or else the best one.
    pub fn engine(&self) -> Outcome<Engine> {
        let engine = Engine::new(Device::best()?)?;
        engine.seed(self.seed)?;
        self.load.iter().try_for_each(|path| engine.load(path))?;
        Ok(engine)
    }
}
