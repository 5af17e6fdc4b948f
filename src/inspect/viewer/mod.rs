//! The viewer: one HTML file that needs no network.

use super::report::Report;

/// The page up to its data. No user text is written into the markup: the script reads it all from the JSON.
const PAGE_START: &str =
    concat!(include_str!("head.html"), "<style>\n", include_str!("style.css"), "</style>\n", include_str!("body.html"));

/// The files share one scope, and each uses only those before it.
const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("text.js"),
    include_str!("gradients.js"),
    include_str!("step.js"),
    include_str!("search.js"),
    include_str!("fold.js"),
    include_str!("layout.js"),
    include_str!("surface.js"),
    include_str!("graph.js"),
    include_str!("charts.js"),
    include_str!("widgets.js"),
    include_str!("source.js"),
    include_str!("lists.js"),
    include_str!("overview.js"),
    include_str!("panel.js"),
    include_str!("table.js"),
    include_str!("address.js"),
    include_str!("main.js"),
);

pub(super) fn render(report: &Report) -> String {
    // Inside a script element, only `<` can end the data early.
    let data = super::json(report).replace('<', "\\u003c");
    format!(
        "{PAGE_START}<script type=\"application/json\" id=\"report\">{data}</script>\n<script>\n{SCRIPT}</script>\n"
    )
}
