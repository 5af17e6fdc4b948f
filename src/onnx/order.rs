//! Sorts the nodes topologically, and drops those that no output needs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use super::file::{Attribute, ExporterKind, OnnxFile};
use crate::base::Result;

#[derive(Clone, Copy, PartialEq)]
enum Producer {
    Undefined,
    InputOrInitializer,
    Node(usize),
}

/// What defines each value. It is an error if a value is defined twice, or an output not at all.
fn producers(file: &OnnxFile) -> Result<Vec<Producer>> {
    let mut producers = vec![Producer::Undefined; file.names.len()];
    let graph_inputs = file
        .inputs
        .iter()
        .map(|&(value, _)| value)
        .chain(file.initializers.iter().map(|initializer| initializer.value))
        .chain(file.nodes.iter().filter_map(|node| node.graph("body")).flat_map(|body| body.arguments.clone()));
    let node_outputs = file
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(index, node)| node.outputs.iter().flatten().map(move |&value| (value, Producer::Node(index))));
    for (value, producer) in graph_inputs.map(|value| (value, Producer::InputOrInitializer)).chain(node_outputs) {
        if std::mem::replace(&mut producers[value], producer) != Producer::Undefined {
            return Err(file.invalid(format!("the tensor {:?} is defined twice", file.names[value])));
        }
    }
    match file.outputs.iter().find(|&&value| producers[value] == Producer::Undefined) {
        Some(&value) => Err(file.invalid(format!("nothing defines the output {:?}", file.names[value]))),
        None if file.outputs.is_empty() => Err(file.invalid("its graph has no outputs")),
        None => Ok(producers),
    }
}

/// Kahn's algorithm, which keeps the file's order wherever that is valid.
pub(super) fn sort_and_prune(file: &mut OnnxFile) -> Result<()> {
    let producers = producers(file)?;
    let count = file.nodes.len();
    let mut pending_inputs = vec![0_usize; count];
    let mut users = vec![Vec::new(); count];
    for (index, node) in file.nodes.iter().enumerate() {
        for value in node.dependencies() {
            match producers[value] {
                Producer::Undefined => {
                    return Err(file.invalid(format!(
                        "nothing defines {:?}, which {} uses",
                        file.names[value],
                        node.title()
                    )));
                }
                Producer::InputOrInitializer => {}
                Producer::Node(producer_index) => {
                    pending_inputs[index] += 1;
                    users[producer_index].push(index);
                }
            }
        }
    }
    let mut ready: BinaryHeap<_> = (0..count).filter(|&index| pending_inputs[index] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &user in &users[index] {
            pending_inputs[user] -= 1;
            ready.extend((pending_inputs[user] == 0).then_some(Reverse(user)));
        }
    }
    // Every unsorted node has an unsorted producer, so following those producers leads to a node on a cycle.
    let pending_producer = |&index: &usize| {
        file.nodes[index].dependencies().find_map(|value| match producers[value] {
            Producer::Node(producer_index) if pending_inputs[producer_index] > 0 => Some(producer_index),
            _ => None,
        })
    };
    let mut seen = HashSet::new();
    if let Some(index) =
        std::iter::successors(pending_inputs.iter().position(|&pending_inputs| pending_inputs > 0), pending_producer)
            .find(|&index| !seen.insert(index))
    {
        return Err(file.invalid(format!("its graph has a cycle through {}", file.nodes[index].title())));
    }

    skip_copies_of_buffers(file, &order);
    let mut is_used = vec![false; file.names.len()];
    file.outputs.retain(|&value| !std::mem::replace(&mut is_used[value], true));
    let mut nodes: Vec<_> = std::mem::take(&mut file.nodes).into_iter().map(Some).collect();
    for node in order.into_iter().rev().filter_map(|index| nodes[index].take()) {
        if node.outputs.iter().flatten().any(|&value| is_used[value]) {
            node.inputs.iter().flatten().for_each(|&value| is_used[value] = true);
            file.nodes.push(node);
        }
    }
    file.nodes.reverse();
    Ok(())
}

/// Makes nodes read a buffer directly, and not through an `Identity`. PyTorch exports a second call of a batch norm
/// with an `Identity` of its running statistics, but that call has to update the originals.
fn skip_copies_of_buffers(file: &mut OnnxFile, order: &[usize]) {
    let buffers =
        file.initializers.iter().filter(|initializer| initializer.exporter_kind == Some(ExporterKind::Buffer));
    let mut originals: HashMap<_, _> = buffers.map(|initializer| (initializer.value, initializer.value)).collect();
    for &index in order {
        let node = &mut file.nodes[index];
        node.inputs.iter_mut().flatten().for_each(|value| *value = *originals.get(value).unwrap_or(value));
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Graph(subgraph) = attribute {
                subgraph.outputs.iter_mut().for_each(|value| *value = *originals.get(value).unwrap_or(value));
            }
        }
        if let (true, &[Some(from)], &[Some(to)]) = (node.operator.is_identity, &node.inputs[..], &node.outputs[..])
            && originals.contains_key(&from)
        {
            originals.insert(to, from);
        }
    }
}
