//! What the commands that replay a graph share: its file, its values, and an engine.

use std::path::{Path, PathBuf};

use refrain::inspect::Feeds;
use refrain::onnx::Model;
use refrain::{Device, Engine, Graph, LoadOptions};

use crate::load::LoadArgs;
use crate::values::{NamedTensor, ValueArgs};
use crate::{CommandError, CommandResult, describe, note, short_list, source};

#[derive(clap::Args)]
pub struct SessionArgs {
    /// A .rfn or .onnx file
    pub graph: PathBuf,
    #[command(flatten)]
    pub values: ValueArgs,
    #[command(flatten)]
    pub weights: LoadArgs,
    /// Decides the first weights and the random values; a checkpoint's own takes its place
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl SessionArgs {
    /// The graph and its feeds. A value that the command line leaves out is generated if `make_up_missing`, and is
    /// otherwise a usage error.
    pub fn graph(&self, make_up_missing: bool) -> CommandResult<(Graph, Feeds)> {
        self.graph_with(make_up_missing, |model| model)
    }

    /// [`graph`](Self::graph), with an ONNX model passed through `prepare` before it is recorded.
    pub fn graph_with(&self, make_up_missing: bool, prepare: impl Fn(Model) -> Model) -> CommandResult<(Graph, Feeds)> {
        let ([graph], given) = source::graphs_with([&self.graph], &self.values, prepare)?;
        let feeds = feeds_of(&graph, &given, make_up_missing)?;
        Ok((graph, feeds))
    }

    /// The input files, which no output may overwrite.
    pub fn files(&self, with_checkpoint: bool) -> Vec<PathBuf> {
        let weights = if with_checkpoint { self.weights.files() } else { Vec::new() };
        self.values.files().chain([&*self.graph]).map(Path::to_owned).chain(weights).collect()
    }

    /// An engine for `graph`, on the device that REFRAIN_DEVICE names, or else the best one.
    pub fn engine(&self, graph: &Graph) -> CommandResult<Engine> {
        let engine = Engine::new(Device::best()?)?;
        engine.seed(self.seed)?;
        self.weights.load(&engine, graph, LoadOptions::new())?;
        Ok(engine)
    }
}

/// The `given` values as feeds of `graph`. `make_up_missing` is as for [`SessionArgs::graph`].
pub fn feeds_of(graph: &Graph, given: &[NamedTensor], make_up_missing: bool) -> CommandResult<Feeds> {
    let mut feeds = Feeds::new(graph)?;
    for value in given {
        feeds.feed(&value.name, &value.tensor).map_err(|error| value.error_in_source(error))?;
    }
    if feeds.missing().next().is_some() {
        let missing = short_list(feeds.missing().map(describe));
        if !make_up_missing {
            return Err(CommandError::Misuse(format!(
                "the graph also needs {missing}; give them with --feed NAME=FILE or --set NAME=NUMBER"
            )));
        }
        note(format!("using made-up values for {missing}; --feed and --set give real ones"));
        feeds.make_up()?;
    }
    Ok(feeds)
}
