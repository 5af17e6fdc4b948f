//! `--load` and the flags that go with it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use refrain::{Engine, Error, Graph, LoadOptions};

use crate::weight_files::WeightFiles;
use crate::{CommandError, CommandResult, note, short_list, user_message};

#[derive(clap::Args)]
pub struct LoadArgs {
    /// Start from these weights: a safetensors file, an index of shards, or a folder. Several are checked together, and
    /// floats are converted
    #[arg(long, value_name = "PATH")]
    load: Vec<PathBuf>,
    /// Keep the model's own values for the weights that --load lacks
    #[arg(long, requires = "load")]
    allow_missing: bool,
    /// Keep the model's own values for the weights that --load has in another shape
    #[arg(long, requires = "load")]
    skip_mismatched: bool,
    /// What the keys of --load start with and the variables do not, such as "module."
    #[arg(long, value_name = "PREFIX", requires = "load")]
    key_prefix: Option<String>,
    /// What the variables start with and the keys of --load do not
    #[arg(long, value_name = "PREFIX", requires = "load")]
    variable_prefix: Option<String>,
}

/// Each method of `LoadOptions` that an error's advice may name, and the same advice in flags. The first match counts.
const ADVICE: [(&str, &str); 3] = [
    ("allow_missing", "--allow-missing keeps the model's own values"),
    ("skip_mismatched", "--skip-mismatched keeps the model's own values"),
    ("rename", "give a prefix of the keys with --key-prefix, and one of the variables with --variable-prefix"),
];

impl LoadArgs {
    pub fn is_given(&self) -> bool {
        !self.load.is_empty()
    }

    /// The files that hold the weights.
    pub fn files(&self) -> Vec<PathBuf> {
        self.load.iter().flat_map(|path| WeightFiles::of(path).all).collect()
    }

    /// Fails if a checkpoint that is saved to `file` would replace only a part of the one that is loaded.
    pub fn expect_no_part(&self, file: &Path) -> CommandResult {
        let Ok(target) = file.canonicalize() else { return Ok(()) };
        let mut parts =
            self.load.iter().flat_map(|path| WeightFiles::of(path).parts).flat_map(|part| part.canonicalize());
        if parts.any(|part| part == target) {
            let file = file.display();
            return Err(CommandError::Misuse(format!("{file} is an index or a shard of --load; save to another file")));
        }
        Ok(())
    }

    /// Loads the weights for `graph`, if there are any. The flags are added to `options`.
    pub fn load(&self, engine: &Engine, graph: &Graph, mut options: LoadOptions) -> CommandResult {
        if !self.is_given() {
            return Ok(());
        }
        if self.allow_missing {
            options = options.allow_missing();
        }
        if self.skip_mismatched {
            options = options.skip_mismatched();
        }
        if self.key_prefix.is_some() || self.variable_prefix.is_some() {
            let added = self.key_prefix.clone().unwrap_or_default();
            let dropped = self.variable_prefix.clone().unwrap_or_default();
            let names = variable_names(graph);
            let taken: HashSet<_> =
                names.iter().filter_map(|name| Some(format!("{added}{}", name.strip_prefix(&dropped)?))).collect();
            options = options.rename(move |name| match name.strip_prefix(&dropped) {
                _ if name.starts_with("refrain.") => name.to_owned(),
                Some(rest) => format!("{added}{rest}"),
                // Its name is the key of another variable, so it gets a key that no file has, and counts as missing.
                None if taken.contains(name) => format!("{name} (outside --variable-prefix)"),
                None => name.to_owned(),
            });
        }
        engine.load_files(&self.load, &options.convert_floats())?;
        Ok(())
    }

    /// Prints what has been loaded. Call it once the graph is captured.
    pub fn report(&self, engine: &Engine) -> CommandResult {
        if !self.is_given() {
            return Ok(());
        }
        let report = engine.load_report()?;
        // The library lets a load wait while an engine has no parameter, but here no other graph will come.
        if report.loaded().is_empty() && report.mismatched().is_empty() && !report.unused().is_empty() {
            let keys = short_list(report.unused().iter().map(|key| format!("{key:?}")));
            return Err(CommandError::Failed(format!("no key of --load matches a variable; it has {keys}")));
        }
        report.to_string().lines().for_each(note);
        Ok(())
    }
}

/// Every name of each of a graph's variables.
pub fn variable_names(graph: &Graph) -> HashSet<String> {
    graph.variables().iter().map(|port| port.name().to_owned()).chain(graph.aliases()).collect()
}

/// An error whose advice on `LoadOptions`, if it has any, is given in flags.
pub fn with_flags(error: Error) -> CommandError {
    let advice = match &error {
        Error::CheckpointMismatch { advice: Some(advice), .. } => {
            ADVICE.iter().find(|(method, _)| advice.contains(method))
        }
        _ => None,
    };
    CommandError::Failed(user_message(&error) + &advice.map_or(String::new(), |(_, flags)| format!("; {flags}")))
}
