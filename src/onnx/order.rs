//! Puts the nodes in an order in which they can run, and drops those that no output needs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use super::file::{File, Mark};
use crate::base::Result;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Nowhere,
    Outside,
    Node(usize),
}

fn sources(file: &File) -> Result<Vec<Source>> {
    let mut sources = vec![Source::Nowhere; file.names.len()];
    let given = file.inputs.iter().map(|&(value, _)| value).chain(file.initializers.iter().map(|own| own.value));
    let made = file
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(place, node)| node.outputs.iter().flatten().map(move |&value| (value, Source::Node(place))));
    for (value, source) in given.map(|value| (value, Source::Outside)).chain(made) {
        if std::mem::replace(&mut sources[value], source) != Source::Nowhere {
            return Err(file.invalid(format!("the tensor {:?} is defined twice", file.names[value])));
        }
    }
    match file.outputs.iter().find(|&&value| sources[value] == Source::Nowhere) {
        Some(&value) => Err(file.invalid(format!("nothing defines the output {:?}", file.names[value]))),
        None if file.outputs.is_empty() => Err(file.invalid("its graph has no outputs")),
        None => Ok(sources),
    }
}

/// The file's own order is kept wherever it works.
pub(super) fn order(file: &mut File) -> Result<()> {
    let sources = sources(file)?;
    let count = file.nodes.len();
    let mut waits = vec![0_usize; count];
    let mut users = vec![Vec::new(); count];
    for (place, node) in file.nodes.iter().enumerate() {
        for &value in node.inputs.iter().flatten() {
            match sources[value] {
                Source::Nowhere => {
                    return Err(file.invalid(format!(
                        "nothing defines {:?}, which {} uses",
                        file.names[value],
                        node.title()
                    )));
                }
                Source::Outside => {}
                Source::Node(maker) => {
                    waits[place] += 1;
                    users[maker].push(place);
                }
            }
        }
    }
    let mut ready: BinaryHeap<_> = (0..count).filter(|&place| waits[place] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(place)) = ready.pop() {
        order.push(place);
        for &user in &users[place] {
            waits[user] -= 1;
            ready.extend((waits[user] == 0).then_some(Reverse(user)));
        }
    }
    // A node that still waits does so for another such node, so going back from it comes round to one on a cycle.
    let waited_for = |&place: &usize| {
        file.nodes[place].inputs.iter().flatten().find_map(|&value| match sources[value] {
            Source::Node(maker) if waits[maker] > 0 => Some(maker),
            _ => None,
        })
    };
    let mut seen = HashSet::new();
    if let Some(place) =
        std::iter::successors(waits.iter().position(|&waits| waits > 0), waited_for).find(|&place| !seen.insert(place))
    {
        return Err(file.invalid(format!("its graph has a cycle through {}", file.nodes[place].title())));
    }

    skip_copies_of_buffers(file, &order);
    let mut is_used = vec![false; file.names.len()];
    file.outputs.retain(|&value| !std::mem::replace(&mut is_used[value], true));
    let mut nodes: Vec<_> = std::mem::take(&mut file.nodes).into_iter().map(Some).collect();
    for node in order.into_iter().rev().filter_map(|place| nodes[place].take()) {
        if node.outputs.iter().flatten().any(|&value| is_used[value]) {
            node.inputs.iter().flatten().for_each(|&value| is_used[value] = true);
            file.nodes.push(node);
        }
    }
    file.nodes.reverse();
    Ok(())
}

/// PyTorch hands a batch norm that is called again an `Identity` of its statistics, and it has to update those themselves.
fn skip_copies_of_buffers(file: &mut File, order: &[usize]) {
    let buffers = file.initializers.iter().filter(|own| own.mark == Some(Mark::Buffer));
    let mut originals: HashMap<_, _> = buffers.map(|own| (own.value, own.value)).collect();
    for &place in order {
        let node = &mut file.nodes[place];
        node.inputs.iter_mut().flatten().for_each(|value| *value = *originals.get(value).unwrap_or(value));
        if let ("Identity", &[Some(from)], &[Some(to)]) = (node.operator.name, &node.inputs[..], &node.outputs[..])
            && originals.contains_key(&from)
        {
            originals.insert(to, from);
        }
    }
}
