//! Writes Graphviz's DOT. Every label is quoted and escaped, so a user's text cannot become markup.

use std::fmt::Write;

use super::report::Report;
use super::text;

/// Graphviz refuses a string of more than 16 KiB, and a node that is too wide to draw.
const LINE_CHARACTERS: usize = 160;

/// A quoted label of left-aligned lines.
fn quoted(lines: &[String]) -> String {
    // `&` would start an HTML entity.
    let escape = |line: &String| {
        text::shortened(line, LINE_CHARACTERS).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;") + "\\l"
    };
    format!("\"{}\"", lines.iter().map(escape).collect::<String>())
}

pub(super) fn render(report: &Report) -> String {
    let mut dot = format!("digraph refrain_{} {{\n", report.stage);
    dot += "  node [shape=box, style=\"filled,rounded\", fontname=\"monospace\", fontsize=10];\n";
    for node in &report.nodes {
        let colour = match node.pass {
            "input" => "#e3f2e1",
            "backward" => "#fdeede",
            "effect" => "#f1e4f5",
            _ => "#e4edfa",
        };
        let is_critical = node.launch.as_ref().is_some_and(|launch| launch.critical);
        let mut lines: Vec<_> = match node.launch {
            Some(_) => [vec![format!("#{} {}", node.id, node.title)], text::calls(&node.calls)].concat(),
            None => {
                [node.title.clone()].into_iter().chain(node.calls.iter().map(|call| call.label_with_site())).collect()
            }
        };
        lines.extend(node.given.map(|given| format!("({given})")));
        lines.extend(node.launch.as_ref().and_then(|launch| launch.time).map(|time| format!("{:.1} us", time.time_us)));
        _ = writeln!(
            dot,
            "  n{} [label={}, fillcolor=\"{colour}\"{}];",
            node.id,
            quoted(&lines),
            if is_critical { ", penwidth=2" } else { "" }
        );
        for edge in &node.after {
            let tooltip = node
                .launch
                .as_ref()
                .map_or(String::new(), |_| format!(" [tooltip={}]", quoted(std::slice::from_ref(&edge.reason))));
            _ = writeln!(dot, "  n{} -> n{}{tooltip};", edge.from, node.id);
        }
    }
    dot + "}\n"
}
