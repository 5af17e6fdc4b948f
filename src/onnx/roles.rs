//! Gives each initializer its role: constant, parameter, state or data.

use std::collections::HashSet;

use super::constants::ConstantFinder;
use super::file::{ExporterKind, Initializer, InitializerRole, OnnxFile};
use super::ops::InputUse;
use crate::base::{DType, HostTensor};

/// How the nodes use a value.
#[derive(Clone, Copy, PartialEq)]
enum ValueUse {
    None,
    /// Only as a running statistic, and always at this input index.
    RunningStat(usize),
    /// Only in ways that take no gradient.
    NoGradient,
    /// As the slope of an activation, at least once.
    Slope,
    Data,
}

pub(super) fn assign(file: &mut OnnxFile) {
    let mut uses = vec![ValueUse::None; file.names.len()];
    for node in file.nodes.iter().rev() {
        for (index, value) in node.given_inputs() {
            let input_use = node.operator.input_use(index);
            uses[value] = match (uses[value], input_use) {
                (before, Some(InputUse::TypeOnly)) => before,
                (ValueUse::Slope, _) | (_, Some(InputUse::Slope)) => ValueUse::Slope,
                (ValueUse::Data, _) => ValueUse::Data,
                (before, Some(InputUse::RunningStat))
                    if [ValueUse::None, ValueUse::RunningStat(index)].contains(&before) =>
                {
                    ValueUse::RunningStat(index)
                }
                (_, Some(InputUse::NoGradient | InputUse::RunningStat | InputUse::DecidesShape)) => {
                    ValueUse::NoGradient
                }
                _ => ValueUse::Data,
            };
        }
    }
    let has_exporter_kinds = file.initializers.iter().any(|initializer| initializer.exporter_kind.is_some());
    let constant_finder = ConstantFinder::new(file);
    for initializer in &mut file.initializers {
        initializer.role =
            role_of(initializer, file.decides_shapes[initializer.value], uses[initializer.value], has_exporter_kinds);
        // Such a constant is state, so that checkpoints have the same keys whether it is trained or held.
        if (initializer.role, initializer.exporter_kind) == (InitializerRole::Param, None)
            && constant_finder.is_constant(&file.names[initializer.value], initializer)
        {
            initializer.role = InitializerRole::State;
        }
    }
}

/// PyTorch's exporters give a weight that they have computed no [`ExporterKind`], or name it `onnx::..`. They also
/// merge equal weights, which shows as a parameter in the nodes' metadata that has no initializer, or as an `Identity`
/// of the weight that was kept.
pub(super) fn has_folded_weights(file: &OnnxFile) -> bool {
    let parameter_count = file
        .initializers
        .iter()
        .filter(|initializer| initializer.exporter_kind == Some(ExporterKind::Parameter))
        .count();
    let has_exporter_kinds = !file.noted_parameters.is_empty() || parameter_count > 0;
    let copies = file.nodes.iter().filter(|node| node.operator.is_identity && node.name.starts_with("Identity_"));
    let copied: HashSet<_> = copies.flat_map(|node| node.inputs.iter().flatten()).collect();
    let is_folded = |initializer: &Initializer| {
        has_exporter_kinds && initializer.exporter_kind.is_none()
            || file.names[initializer.value].starts_with("onnx::")
            || copied.contains(&initializer.value)
    };
    file.noted_parameters.len() > parameter_count
        || file.initializers.iter().filter(|initializer| initializer.role == InitializerRole::Param).any(is_folded)
}

/// If the file has PyTorch's metadata, the roles are chosen so that a checkpoint holds exactly the `state_dict`.
fn role_of(
    Initializer { tensor, exporter_kind, .. }: &Initializer,
    decides_shapes: bool,
    value_use: ValueUse,
    has_exporter_kinds: bool,
) -> InitializerRole {
    let is_untrainable = decides_shapes || !tensor.dtype().is_float();
    match (exporter_kind, value_use) {
        (Some(ExporterKind::Parameter | ExporterKind::Buffer), _) if is_untrainable => InitializerRole::State,
        _ if is_untrainable => InitializerRole::Constant,
        (_, ValueUse::RunningStat(_)) => InitializerRole::RunningStat,
        (Some(ExporterKind::Parameter), _) => InitializerRole::Param,
        (Some(ExporterKind::Buffer), _) => InitializerRole::State,
        (Some(ExporterKind::Constant), _) => InitializerRole::Data,
        (None, ValueUse::Slope) => InitializerRole::Param,
        // Neither the weights that the exporter's optimizer has folded nor the program's literals have a kind, so they
        // are told apart by their use, size and values.
        (None, _)
            if value_use == ValueUse::NoGradient || (has_exporter_kinds && tensor.len() <= 1) || is_mask(tensor) =>
        {
            if has_exporter_kinds {
                InitializerRole::Data
            } else {
                InitializerRole::State
            }
        }
        (None, _) => InitializerRole::Param,
    }
}

/// Whether `tensor` holds an infinity, or the extreme finite value that stands for one, as an attention mask does. No
/// optimizer could train it.
fn is_mask(tensor: &HostTensor) -> bool {
    let extreme = match tensor.dtype() {
        DType::F16 => half::f16::MAX.into(),
        DType::F32 | DType::F64 | DType::BF16 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => {
            f64::from(half::bf16::MAX)
        }
    };
    tensor.values().any(|value| value.float().abs() >= extreme)
}
