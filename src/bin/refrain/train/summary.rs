//! Tells the user which of a model's tensors train, and which stay as they are.

use refrain::Port;
use refrain::onnx::Model;

use super::epochs::TrainingGraphs;
use crate::{note, short_list};

pub struct Summary {
    /// The number of elements in the trained weights.
    pub param_count: usize,
    lines: Vec<String>,
}

impl Summary {
    /// `frozen` has the prefixes of `--freeze`.
    pub fn new(model: &Model, graphs: &TrainingGraphs, frozen: &[String]) -> Self {
        let len = |port: &Port| port.shape().iter().product::<usize>();
        let (trained, others): (Vec<_>, Vec<_>) =
            model.variables().into_iter().partition(|port| graphs.trained.contains(port.name()));
        let (numbers, tensors): (Vec<_>, Vec<_>) = trained.iter().partition(|port| len(port) == 1);
        let constants = model.constants();
        let is_frozen = |name: &&str| frozen.iter().any(|prefix| name.starts_with(prefix));
        let lines = [
            line("trained weights", tensors.into_iter().map(Port::name), ""),
            line("trained single numbers", numbers.into_iter().map(Port::name), "; --freeze NAME holds one"),
            line("held as constants", constants.iter().map(Port::name), "; --unfreeze NAME trains one"),
            line("held by --freeze", others.iter().map(Port::name).filter(is_frozen), ""),
            line("held, since the loss has no gradient for them", graphs.unreached.iter().map(String::as_str), ""),
        ];
        Self { param_count: trained.iter().map(len).sum(), lines: lines.into_iter().flatten().collect() }
    }

    pub fn print(&self) {
        self.lines.iter().for_each(note);
    }
}

/// `None` if there are no names.
fn line<'a>(title: &str, names: impl Iterator<Item = &'a str>, advice: &str) -> Option<String> {
    let list = short_list(names.map(|name| format!("{name:?}")));
    (!list.is_empty()).then(|| format!("{title}: {list}{advice}"))
}
