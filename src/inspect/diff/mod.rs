//! What changed between two graphs, or between their plans.

mod graph;
mod plan;

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;

use super::Stage;
use crate::base::Result;
use crate::compile::Target;
use crate::graph::Graph;

/// The settings of a comparison. The names and the order of values, and source lines, do not count.
///
/// ```
/// # use refrain::{DType, Graph, inspect::{Diff, Stage}};
/// let [old, new] = [0.5, 0.25].map(|scale| {
///     let g = Graph::new();
///     g.output("y", g.scope("head", || g.input("x", DType::F32, [4]) * scale).exp());
///     g
/// });
/// let difference = Diff::new(Stage::Graph).between(&old, &new)?;
/// assert_eq!(difference.scopes().collect::<Vec<_>>(), ["head"]);
/// # Ok::<(), refrain::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Diff {
    stage: Stage,
    target: Target,
}

/// What a [`Diff`] found, by scope. It prints as a report for people.
#[derive(Clone, Debug)]
pub struct Difference(Found);

#[derive(Clone, Debug, Serialize)]
struct Found {
    /// The figures of the plan's summary that have moved.
    figures: Vec<Figure>,
    /// Whether two plans have the same launches, so that the changes are those of the ops.
    only_ops: bool,
    scopes: Vec<Scope>,
}

#[derive(Clone, Debug, Serialize)]
struct Figure {
    name: &'static str,
    old: usize,
    new: usize,
}

#[derive(Clone, Debug, Serialize)]
struct Scope {
    scope: String,
    changes: Vec<Change>,
}

/// A statement or a launch that was removed, added, or else changed.
#[derive(Clone, Debug, Serialize)]
struct Change {
    old: Option<Side>,
    new: Option<Side>,
}

#[derive(Clone, Debug, Serialize)]
struct Side {
    text: String,
    /// The call and the line that it comes from.
    origin: String,
}

impl Diff {
    /// Compares the recorded ops, or for any later stage the launches of the plans for `sm_90`.
    pub fn new(stage: Stage) -> Self {
        Self { stage, target: Target::Sm(90) }
    }

    /// Sets the device that the plans are made for.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// What has changed from `old` to `new`, or the first mistake in either recording.
    pub fn between(&self, old: &Graph, new: &Graph) -> Result<Difference> {
        let traces = [old.trace()?, new.trace()?];
        let (figures, mut changes) = match self.stage {
            Stage::Graph => (Vec::new(), graph::changes(&traces)),
            Stage::Plan | Stage::Kernels => plan::changes(&traces, self.target),
        };
        // Launches can be the same and yet be given other operands or constants.
        let only_ops = self.stage != Stage::Graph && figures.is_empty() && changes.is_empty();
        if only_ops {
            changes = graph::changes(&traces);
        }
        let mut scopes = Vec::<Scope>::new();
        let mut places = HashMap::new();
        for (scope, change) in changes {
            let place = *places.entry(scope).or_insert_with_key(|scope| {
                scopes.push(Scope { scope: scope.clone(), changes: Vec::new() });
                scopes.len() - 1
            });
            scopes[place].changes.push(change);
        }
        Ok(Difference(Found { figures, only_ops: only_ops && !scopes.is_empty(), scopes }))
    }
}

impl Difference {
    /// Whether nothing has changed.
    pub fn is_empty(&self) -> bool {
        self.0.figures.is_empty() && self.0.scopes.is_empty()
    }

    /// The scopes in which something has changed, with their parts joined by `/`.
    pub fn scopes(&self) -> impl Iterator<Item = &str> {
        self.0.scopes.iter().map(|scope| scope.scope.as_str())
    }

    /// The difference as one line of JSON.
    pub fn to_json(&self) -> String {
        super::json(&self.0)
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return writeln!(f, "no difference");
        }
        if self.0.only_ops {
            writeln!(f, "the launches are the same, but the ops are not")?;
        }
        self.0.figures.iter().try_for_each(|Figure { name, old, new }| writeln!(f, "{name}: {old} -> {new}"))?;
        for Scope { scope, changes } in &self.0.scopes {
            let kinds = [("added", (false, true)), ("removed", (true, false)), ("changed", (true, true))];
            let counts = kinds.map(|(word, sides)| {
                (changes.iter().filter(|change| (change.old.is_some(), change.new.is_some()) == sides).count(), word)
            });
            let counts: Vec<_> =
                counts.iter().filter(|(count, _)| *count > 0).map(|(count, word)| format!("{count} {word}")).collect();
            let scope = if scope.is_empty() { "outside any scope".to_owned() } else { format!("in {scope:?}") };
            writeln!(f, "{scope}: {}", counts.join(", "))?;
            let mut last = None;
            for Change { old, new } in changes {
                if let Some(Side { origin, .. }) =
                    new.as_ref().or(old.as_ref()).filter(|side| last.replace(&side.origin) != Some(&side.origin))
                {
                    writeln!(f, "  @ {origin}")?;
                }
                old.iter().try_for_each(|side| writeln!(f, "  - {}", side.text))?;
                new.iter().try_for_each(|side| writeln!(f, "  + {}", side.text))?;
            }
        }
        Ok(())
    }
}
