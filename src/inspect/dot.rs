//! Writes Graphviz's DOT. Every label is a quoted string, in which a user's text stays text.

pub(super) struct Dot(Vec<String>);

impl Dot {
    pub fn new() -> Self {
        Self(vec![r#"  node [shape=box, style="filled,rounded", fontname="monospace", fontsize=10];"#.to_owned()])
    }

    /// `id` is letters and digits. The lines are set flush left.
    pub fn node(&mut self, id: &str, lines: &[String], colour: &str) {
        // `&` would start an HTML entity.
        let escape = |line: &String| line.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;") + "\\l";
        self.0.push(format!(
            "  {id} [label=\"{}\", fillcolor=\"{colour}\"];",
            lines.iter().map(escape).collect::<String>()
        ));
    }

    pub fn edge(&mut self, from: &str, to: &str) {
        self.0.push(format!("  {from} -> {to};"));
    }

    pub fn finish(self, name: &str) -> String {
        format!("digraph {name} {{\n{}\n}}\n", self.0.join("\n"))
    }
}

pub(super) const OUTSIDE: &str = "#e3f2e1";
pub(super) const FORWARD: &str = "#e4edfa";
pub(super) const BACKWARD: &str = "#fdeede";
pub(super) const EFFECT: &str = "#f1e4f5";
