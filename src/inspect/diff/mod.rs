//! What changed between two graphs, or between their plans.

mod graph;
mod plan;

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;

use super::Stage;
use crate::base::Result;
use crate::compile::{self, Target};
use crate::graph::Graph;

/// The settings of a comparison. It ignores the names and the order of values, and source lines.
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

/// The changes that a [`Diff`] found, grouped by scope. It displays as a readable report.
#[derive(Clone, Debug)]
pub struct Difference(DiffReport);

#[derive(Clone, Debug, Serialize)]
struct DiffReport {
    /// The figures of the plan's summary that have changed.
    figures: Vec<SummaryChange>,
    /// Whether two plans have the same launches, so that `scopes` lists changes to the ops instead.
    only_ops: bool,
    scopes: Vec<ScopeChanges>,
}

#[derive(Clone, Debug, Serialize)]
struct SummaryChange {
    name: &'static str,
    old: usize,
    new: usize,
}

#[derive(Clone, Debug, Serialize)]
struct ScopeChanges {
    scope: String,
    changes: Vec<Change>,
}

/// A statement or a launch that was removed (only `old`), added (only `new`) or changed (both).
#[derive(Clone, Debug, Serialize)]
struct Change {
    old: Option<ChangeSide>,
    new: Option<ChangeSide>,
}

#[derive(Clone, Debug, Serialize)]
struct ChangeSide {
    text: String,
    /// The call and the source line that the statement or launch comes from.
    origin: String,
}

impl Diff {
    /// Compares the ops at [`Stage::Graph`] and [`Stage::Simplified`]. At any other stage it compares the launches of the
    /// plans, which are for `sm_90` by default.
    pub fn new(stage: Stage) -> Self {
        Self { stage, target: Target::Sm(90) }
    }

    /// Sets the device that the plans are made for.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// What has changed from `old` to `new`, or the first mistake in either recording.
    pub fn between(&self, old: &Graph, new: &Graph) -> Result<Difference> {
        let mut traces = [old.trace()?, new.trace()?];
        if self.stage == Stage::Simplified {
            for trace in &mut traces {
                *trace =
                    compile::simplified(&std::mem::take(trace).for_rank(0, 1)?, self.target.into(), &mut |_, _| {});
            }
        }
        let compares_plans = !matches!(self.stage, Stage::Graph | Stage::Simplified);
        let (figures, mut changes) =
            if compares_plans { plan::changes(&traces, self.target) } else { (Vec::new(), graph::changes(&traces)) };
        // Launches can be the same and yet be given other operands or constants.
        let only_ops = compares_plans && figures.is_empty() && changes.is_empty();
        if only_ops {
            changes = graph::changes(&traces);
        }
        let mut scopes = Vec::<ScopeChanges>::new();
        let mut scope_indices = HashMap::new();
        for (scope, change) in changes {
            let index = *scope_indices.entry(scope).or_insert_with_key(|scope| {
                scopes.push(ScopeChanges { scope: scope.clone(), changes: Vec::new() });
                scopes.len() - 1
            });
            scopes[index].changes.push(change);
        }
        Ok(Difference(DiffReport { figures, only_ops: only_ops && !scopes.is_empty(), scopes }))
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
        self.0.figures.iter().try_for_each(|SummaryChange { name, old, new }| writeln!(f, "{name}: {old} -> {new}"))?;
        for ScopeChanges { scope, changes } in &self.0.scopes {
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
                if let Some(ChangeSide { origin, .. }) =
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
