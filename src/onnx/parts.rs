//! Finds the values that decide shapes, and what each initializer becomes.

use std::collections::HashSet;

use super::file::{File, Initializer, Mark, Part};
use super::ops::Slot;
use crate::base::{DType, HostTensor};

/// How the nodes use a value.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    /// Only as a running statistic, at this place among a node's inputs.
    Statistic(usize),
    /// Only in ways that take no gradient.
    Setting,
    Data,
}

pub(super) fn assign(file: &mut File) {
    let mut decides = vec![false; file.names.len()];
    let mut uses = vec![Use::None; file.names.len()];
    for node in file.nodes.iter().rev() {
        let is_deciding = node.outputs.iter().flatten().any(|&value| decides[value]);
        for (place, value) in node.inputs.iter().enumerate().filter_map(|(place, &value)| Some((place, value?))) {
            let slot = node.operator.slot(place);
            decides[value] |= slot == Some(Slot::Known) || (is_deciding && slot != Some(Slot::Kind));
            uses[value] = match (uses[value], slot) {
                (before, Some(Slot::Kind)) => before,
                (Use::Data, _) | (_, Some(Slot::Data | Slot::Many) | None) => Use::Data,
                (before, Some(Slot::Statistic)) if [Use::None, Use::Statistic(place)].contains(&before) => {
                    Use::Statistic(place)
                }
                _ => Use::Setting,
            };
        }
    }
    let is_marked = file.initializers.iter().any(|initializer| initializer.mark.is_some());
    for initializer in &mut file.initializers {
        initializer.part = part(initializer, decides[initializer.value], uses[initializer.value], is_marked);
    }
    file.inputs.iter_mut().for_each(|(value, input)| input.decides_shapes = decides[*value]);
    file.decides_shapes = decides;
}

/// PyTorch's exporters leave a weight that they have computed without a mark, or call it `onnx::..`. Of equal weights they
/// keep one, which the nodes' notes give away, or an `Identity` of it.
pub(super) fn has_folded_weights(file: &File) -> bool {
    let marked = file.initializers.iter().filter(|own| own.mark == Some(Mark::Parameter)).count();
    let is_marked = !file.noted_parameters.is_empty() || marked > 0;
    let copies =
        file.nodes.iter().filter(|node| node.operator.name == "Identity" && node.name.starts_with("Identity_"));
    let copied: HashSet<_> = copies.flat_map(|node| node.inputs.iter().flatten()).collect();
    let is_folded = |own: &Initializer| {
        is_marked && own.mark.is_none() || file.names[own.value].starts_with("onnx::") || copied.contains(&own.value)
    };
    file.noted_parameters.len() > marked
        || file.initializers.iter().filter(|own| own.part == Part::Param).any(is_folded)
}

/// In a file with PyTorch's marks, a checkpoint is to hold just the `state_dict`.
fn part(Initializer { tensor, mark, .. }: &Initializer, decides_shapes: bool, used: Use, is_marked: bool) -> Part {
    let is_fixed = decides_shapes || !tensor.dtype().is_float();
    match (mark, used) {
        (Some(Mark::Parameter | Mark::Buffer), _) if is_fixed => Part::State,
        _ if is_fixed => Part::Constant,
        (_, Use::Statistic(_)) => Part::Statistic,
        (Some(Mark::Parameter), _) => Part::Param,
        (Some(Mark::Buffer), _) => Part::State,
        (Some(Mark::Constant), _) => Part::Data,
        // The exporter's optimizer leaves folded weights without a mark, and the literals of the program too.
        (None, _) if used == Use::Setting || (is_marked && tensor.len() <= 1) || is_mask(tensor) => {
            if is_marked {
                Part::Data
            } else {
                Part::State
            }
        }
        (None, _) => Part::Param,
    }
}

/// Whether it has an infinity, or the extreme number that stands for one. No optimizer could train that.
fn is_mask(tensor: &HostTensor) -> bool {
    let extreme = match tensor.dtype() {
        DType::F16 => half::f16::MAX.into(),
        _ => f64::from(half::bf16::MAX),
    };
    tensor.values().any(|value| value.float().abs() >= extreme)
}
