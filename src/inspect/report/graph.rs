//! The report of a recording: a node for each statement.

use super::{Report, ReportEdge, ReportNode, UserCall, VERSION, pass, scope};
use crate::formats::rfn::{Fragment, Listing};

/// How much of a statement is shown. Only a list of values makes one longer.
const SHOWN_CHARACTERS: usize = 400;

impl Report {
    pub fn of_graph(listing: &Listing, source_lines: bool) -> Self {
        let nodes = listing.statements.iter().enumerate().map(|(id, statement)| {
            let operands = statement.rest.iter().filter_map(|fragment| match fragment {
                Fragment::Value(from) => Some(*from),
                Fragment::Text(_) => None,
            });
            // Separators and settings start with a space or a comma, so any other text is a literal operand.
            let is_literal = |text: &str| text.starts_with(|first: char| !" ,".contains(first));
            let has_literal =
                statement.rest.iter().any(|fragment| matches!(fragment, Fragment::Text(text) if is_literal(text)));
            ReportNode {
                id,
                kind: statement.word,
                title: crate::inspect::text::shortened(&listing.line(id), SHOWN_CHARACTERS),
                scope: scope(&statement.origin),
                pass: match (&statement.defines, &statement.port) {
                    (None, _) => "effect",
                    (_, Some(_)) => "input",
                    _ => pass(&statement.origin),
                },
                calls: vec![UserCall { ops: vec![statement.word], ..UserCall::new(&statement.origin, source_lines) }],
                after: (1..)
                    .zip(operands)
                    .map(|(position, from)| ReportEdge { from, reason: format!("value {position} of the line") })
                    .collect(),
                given: match statement.word {
                    "input" | "scalar" => Some("per launch"),
                    "fill" | "constant" => Some("constant"),
                    _ => has_literal.then_some("constant"),
                },
                launch: None,
            }
        });
        Self { version: VERSION, stage: "graph", nodes: nodes.collect(), ..Self::default() }
    }
}
