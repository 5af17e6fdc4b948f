//! Finds the values whose elements decide a shape or a branch, and which the import therefore wants to know.

use super::file::{OnnxFile, OnnxNode, OnnxValueId};
use super::ops::{BRANCHES, InputUse};

/// For each value, and after those for each node, the vertices that it is computed from.
struct Dataflow(Vec<Vec<usize>>);

pub(super) fn find(file: &mut OnnxFile) {
    drop_true_conditions(file);
    let varies = varying_values(file);
    let mut required = Vec::new();
    let mut conditions = Vec::new();
    for node in &file.nodes {
        let sizes =
            node.given_inputs().filter(|&(index, _)| node.operator.input_use(index) == Some(InputUse::DecidesShape));
        required.extend(sizes.map(|(_, value)| value));
        match (node.operator.name, &node.inputs[..]) {
            ("If", &[Some(condition), ..]) if varies[condition] && !has_unlike_branches(node) => {
                conditions.push(condition)
            }
            ("If", &[Some(condition), ..]) => required.push(condition),
            _ => {}
        }
    }
    let sequences =
        file.nodes.iter().filter(|node| node.operator.gives_sequence).flat_map(|node| node.outputs.iter().flatten());
    let sequences = std::collections::HashSet::<_>::from_iter(sequences);
    for node in file.nodes.iter().filter(|node| node.operator.name == "Loop") {
        let carries_sequence = node.inputs[node.first_states()].iter().flatten().any(|first| sequences.contains(first));
        if carries_sequence || node.outputs.iter().skip(node.first_states().len()).any(Option::is_some) {
            required.extend(length_deciders(node));
        }
    }

    let sources = Dataflow::of(file, false);
    let [is_required, chooses] = [required, conditions].map(|seeds| sources.reach(seeds));
    let is_data = Dataflow::of(file, true).reach(file.outputs.clone());
    file.decides_shapes =
        (0..file.names.len()).map(|value| is_required[value] || (chooses[value] && !is_data[value])).collect();
    file.has_to_be_known = is_required;
    file.inputs.iter_mut().for_each(|(value, input)| input.decides_shapes = file.decides_shapes[*value]);
}

/// A `for` loop is exported with a condition that always holds. This leaves out the body's output for such a one.
fn drop_true_conditions(file: &mut OnnxFile) {
    let originals = file.originals();
    let stored = file.stored_tensors();
    let always_holds = |node: &OnnxNode| {
        let body = node.graph("body").filter(|_| node.operator.name == "Loop")?;
        let condition = originals[body.outputs[0]];
        let is_true =
            stored.get(&condition).is_some_and(|flag| flag.len() == 1 && flag.values().all(|x| x.float() == 1.0));
        (is_true || condition == body.arguments[1] || node.inputs[1].is_none()).then_some(body.arguments.len())
    };
    let positions = Vec::from_iter(file.nodes.iter().map(always_holds));
    for (node, position) in file.nodes.iter_mut().zip(positions) {
        position.into_iter().for_each(|position| node.inputs[position] = None);
    }
}

/// The inputs of a `Loop` that decide how many trips it makes.
fn length_deciders(node: &OnnxNode) -> impl Iterator<Item = OnnxValueId> {
    [0, 1, node.first_states().end].into_iter().filter_map(|index| node.inputs[index])
}

/// For each value, whether it depends on the elements of an input or of a body's argument.
fn varying_values(file: &OnnxFile) -> Vec<bool> {
    let mut varies = vec![false; file.names.len()];
    let arguments = file.nodes.iter().filter_map(|node| node.graph("body")).flat_map(|body| &body.arguments);
    file.inputs.iter().map(|(value, _)| value).chain(arguments).for_each(|&value| varies[value] = true);
    for node in &file.nodes {
        let any = computed_from(node).any(|(_, value)| varies[value]);
        node.outputs.iter().flatten().for_each(|&value| varies[value] = any);
    }
    varies
}

fn computed_from(node: &OnnxNode) -> impl Iterator<Item = (usize, OnnxValueId)> {
    node.given_inputs().filter(|&(index, _)| node.operator.input_use(index) != Some(InputUse::TypeOnly))
}

/// Whether the file declares that the branches of an `If` give different shapes.
fn has_unlike_branches(node: &OnnxNode) -> bool {
    let [first, second] = [0, 1].map(|branch| node.graph(BRANCHES[branch]).into_iter().flat_map(|own| &own.shapes));
    first.zip(second).filter_map(|(first, second)| first.as_ref().zip(second.as_ref())).any(|(first, second)| {
        first.len() != second.len() || first.iter().zip(second).any(|(a, b)| a.is_some() && b.is_some() && a != b)
    })
}

impl Dataflow {
    /// For `data`, an `If` is not computed from its condition. Otherwise each value of a `Loop` has its own sources.
    fn of(file: &OnnxFile, data: bool) -> Self {
        let mut sources = vec![Vec::new(); file.names.len()];
        for node in &file.nodes {
            let Some(body) = node.graph("body").filter(|_| node.operator.name == "Loop" && !data) else {
                let vertex = sources.len();
                let is_condition = |index| data && index == 0 && node.operator.name == "If";
                sources.push(computed_from(node).filter(|&(index, _)| !is_condition(index)).map(|(_, x)| x).collect());
                node.outputs.iter().flatten().for_each(|&value| sources[value].push(vertex));
                continue;
            };
            let states = node.first_states();
            let of_slot = |slot: usize| {
                let first = (slot < states.len()).then_some(states.start + slot);
                let own = first.into_iter().chain([states.end + 1 + slot]).filter_map(|index| node.inputs[index]);
                Vec::from_iter(own.chain(length_deciders(node)))
            };
            let outputs = node.outputs.iter().enumerate().filter_map(|(slot, &value)| Some((slot, value?)));
            for (slot, value) in outputs.chain(body.arguments[2..].iter().copied().enumerate()) {
                sources[value] = of_slot(slot);
            }
            sources[body.arguments[0]] = length_deciders(node).collect();
        }
        Self(sources)
    }

    fn reach(&self, mut pending: Vec<usize>) -> Vec<bool> {
        let mut is_reached = vec![false; self.0.len()];
        while let Some(vertex) = pending.pop() {
            if !std::mem::replace(&mut is_reached[vertex], true) {
                pending.extend(&self.0[vertex]);
            }
        }
        is_reached
    }
}
