//! What a file shows of how its model behaves in training.

use std::collections::{BTreeSet, HashSet};

use super::file::{Attribute, OnnxFile, OnnxNode, OnnxValueId};
use super::ops::{InputUse, TrainingSwitch};
use crate::base::inserted;

/// Whether any node acts as in training when no mode is set. One that an input of the model switches does not count.
pub(super) fn is_in_training_mode(file: &OnnxFile) -> bool {
    let originals = file.originals();
    let constants = file.stored_tensors();
    let is_set = |value: &OnnxValueId| {
        constants.get(&originals[*value]).is_some_and(|flag| flag.values().any(|value| value.is_true()))
    };
    file.nodes.iter().any(|node| match node.operator.training_switch {
        Some(TrainingSwitch::Attribute(name)) => matches!(node.attribute(name), Some(Attribute::Int(1..))),
        Some(TrainingSwitch::Input(index)) => node.inputs.get(index).into_iter().flatten().any(is_set),
        Some(TrainingSwitch::Always) => true,
        None => false,
    })
}

/// The ways in which training differs from PyTorch's.
pub(super) fn warnings(file: &OnnxFile, is_frozen: impl Fn(OnnxValueId) -> bool) -> Vec<String> {
    let originals = file.originals();
    let stored: HashSet<_> = file.initializers.iter().map(|initializer| initializer.value).collect();
    // ONNX's momentum is the share of the old statistic that is kept.
    let has_momentum = |node: &OnnxNode, momentum: f32| {
        matches!(node.attribute("momentum"), Some(&Attribute::Float(found)) if found == momentum)
            && node.given_inputs().any(|(index, value)| {
                node.operator.input_use(index) == Some(InputUse::RunningStat)
                    && stored.contains(&originals[value])
                    && !is_frozen(value)
            })
    };
    let advice = "PyTorch writes that for `momentum=None`, so export the model with a momentum such as 0.1";
    let warnings = [
        describe(file, |node| has_momentum(node, 1.0))
            .map(|nodes| format!("the running statistics never move in {nodes}, whose momentum is 1; {advice}")),
        describe(file, |node| has_momentum(node, 0.0)).map(|nodes| {
            format!("the running statistics are those of the last batch in {nodes}, whose momentum is 0; {advice}")
        }),
        describe(file, |node| node.is_in_autograd_function && !node.inputs.is_empty()).map(|nodes| {
            format!(
                "an `autograd.Function` seems to have made {nodes}; the file lacks its `backward`, so training takes \
                the gradient of its `forward`"
            )
        }),
    ];
    let lost_options: BTreeSet<_> = inserted(file.nodes.iter().filter_map(|node| node.lost_option));
    let lost = lost_options.into_iter().map(|option| {
        describe(file, |node| node.lost_option == Some(option))
            .map(|nodes| format!("in {nodes}, PyTorch's exporter has written {option}"))
    });
    warnings.into_iter().chain(lost).flatten().collect()
}

/// Names the first node that matches, and counts the others.
fn describe(file: &OnnxFile, matches: impl Fn(&OnnxNode) -> bool) -> Option<String> {
    let mut nodes = file.nodes.iter().filter(|node| matches(node));
    let first = nodes.next()?;
    let others = Some(nodes.count()).filter(|&count| count > 0).map(|count| format!(" and {count} more"));
    Some(format!("{} at {}{}", first.title(), first.site, others.unwrap_or_default()))
}
