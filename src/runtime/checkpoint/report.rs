//! `LoadReport`: what a load has and has not done.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::options::Keys;
use super::source::{LoadSource, LoadTarget};
use crate::base::inserted;
use crate::graph::is_reserved;

/// How many names a line of the report's text shows.
const MAX_SHOWN: usize = 8;

/// Which variables a load has filled, and what did not match. Each list is in order of name.
///
/// `Display` gives a line for each list that is not empty. See [`Engine::load_report`](crate::Engine::load_report).
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    pub(super) loaded: BTreeSet<String>,
    missing: BTreeSet<String>,
    missing_state: BTreeSet<String>,
    pub(super) unused: BTreeSet<String>,
    /// The shape in the file, and that of the variable.
    pub(super) mismatched: BTreeMap<String, [Vec<usize>; 2]>,
    repeated: BTreeSet<String>,
    /// The variables that each load has asked for.
    selections: Vec<Keys>,
}

impl LoadReport {
    /// The variables that have their values from the checkpoint.
    pub fn loaded(&self) -> Vec<&str> {
        listed(&self.loaded)
    }

    /// The parameters that the checkpoint lacks. Those that [`only`](crate::LoadOptions::only) excludes are not listed.
    pub fn missing(&self) -> Vec<&str> {
        listed(&self.missing)
    }

    /// The other variables that the checkpoint lacks, such as running statistics and an optimizer's moments.
    pub fn missing_state(&self) -> Vec<&str> {
        listed(&self.missing_state)
    }

    /// The keys that no variable has taken.
    pub fn unused(&self) -> Vec<&str> {
        listed(&self.unused)
    }

    /// The variables that [`skip_mismatched`](crate::LoadOptions::skip_mismatched) has left as they were.
    pub fn mismatched(&self) -> Vec<&str> {
        listed(self.mismatched.keys())
    }

    /// The keys that are in more than one of the paths. The last path supplies them.
    pub fn repeated(&self) -> Vec<&str> {
        listed(&self.repeated)
    }

    /// The report of a load that has met no variable yet.
    pub(super) fn new(source: &LoadSource, repeated: BTreeSet<String>) -> Self {
        let stored = source.keys.iter().filter(|(key, held)| **key == held.tensor.key && !is_reserved(key));
        let unused = inserted(stored.map(|(key, _)| key.clone()));
        let repeated = inserted(repeated.into_iter().filter(|key| !is_reserved(key)));
        Self { unused, repeated, selections: vec![source.options.keys.clone()], ..Self::default() }
    }

    /// Notes the variables for which no load has a key.
    pub(super) fn note_missing(&mut self, lacking: &[LoadTarget<'_>]) {
        for target in lacking.iter().filter(|target| !is_reserved(&target.port.name)) {
            if self.selections.iter().any(|keys| !keys.keys_of(target.names()).is_empty()) {
                let list = if target.is_param { &mut self.missing } else { &mut self.missing_state };
                list.insert(target.port.name.clone());
            }
        }
    }

    /// Takes in the report of a load that waits for the same capture.
    pub(super) fn add_earlier(&mut self, earlier: Self, is_same_path: bool) {
        if !is_same_path {
            self.repeated.extend(&self.unused & &earlier.unused);
        }
        self.repeated.extend(earlier.repeated);
        self.unused.extend(earlier.unused);
        self.selections.extend(earlier.selections);
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    names.into_iter().map(String::as_str).collect()
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |names: &BTreeSet<String>| names.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>();
        let shapes = self.mismatched.iter().map(|(name, [stored, own])| format!("{name:?} ({stored:?}, not {own:?})"));
        let lists = [
            ("missing parameters, which keep their values", quoted(&self.missing)),
            ("missing state, which keeps its values", quoted(&self.missing_state)),
            ("mismatched shapes, which are skipped", shapes.collect()),
            ("unused keys", quoted(&self.unused)),
            ("repeated keys, of which the last is loaded", quoted(&self.repeated)),
        ];
        write!(f, "loaded {} variable{}", self.loaded.len(), if self.loaded.len() == 1 { "" } else { "s" })?;
        for (title, items) in lists.iter().filter(|(_, items)| !items.is_empty()) {
            write!(f, "\n{title}: {}", items[..items.len().min(MAX_SHOWN)].join(", "))?;
            if items.len() > MAX_SHOWN {
                write!(f, " and {} more", items.len() - MAX_SHOWN)?;
            }
        }
        Ok(())
    }
}
