//! Tells a model's constants from its weights, where the exporter has not marked them.
//!
//! Converters and simplifiers store both as initializers. The evidence is a tensor's values, its name, and the places
//! where nodes use it. Without any, a single number is a constant, and a larger tensor is a weight.

use std::collections::HashMap;

use super::file::{Initializer, OnnxFile, OnnxValueId};
use super::ops::InputUse;
use crate::base::HostTensor;

/// Words that name a weight. TensorFlow's variables come out of a `ReadVariableOp`.
const WEIGHT_WORDS: &[&str] = &[
    "b",
    "bias",
    "gain",
    "gamma",
    "kernel",
    "logit",
    "param",
    "readvariableop",
    "resource",
    "slope",
    "temperature",
    "variable",
    "w",
    "weight",
    "weights",
];
/// Words that name a weight if the tensor has an axis. Formulas use them for plain numbers too.
const SHAPED_WEIGHT_WORDS: &[&str] = &["alpha", "beta", "scale"];
/// Last words of the names of constants and of buffers.
const CONSTANT_WORDS: &[&str] = &["eps", "epsilon", "freq", "mask", "mean", "std", "var", "variance"];
/// An additive attention mask hides a position with this value, or a lower one.
const MASKED: f64 = -1e4;

/// How nodes use an initializer, directly or in another shape or type.
#[derive(Clone, Copy, Default)]
struct Usage {
    /// As the weight or the bias of a layer.
    is_in_layer: bool,
    is_term: bool,
    is_factor: bool,
    is_unconstrained: bool,
    /// In any way that a weight could be used in.
    is_data: bool,
}

pub(super) struct ConstantFinder {
    usages: Vec<Usage>,
    /// PyTorch's older exporter stores only parameters and buffers, under their keys in the `state_dict`. The newer
    /// one, whose nodes are named `node_..`, also stores literals under plain names.
    has_state_dict_names: bool,
}

impl ConstantFinder {
    pub fn new(file: &OnnxFile) -> Self {
        let originals = file.originals();
        let shapes: HashMap<OnnxValueId, _> =
            file.initializers.iter().map(|initializer| (initializer.value, initializer.tensor.shape())).collect();
        let mut usages = vec![Usage::default(); file.names.len()];
        // The results of layers with one output feature. A single number that is added to one is its bias.
        let mut has_one_feature = vec![false; file.names.len()];
        for node in &file.nodes {
            let inputs = || node.given_inputs().map(|(index, value)| (index, originals[value]));
            let is_after_one_feature = inputs().any(|(_, value)| has_one_feature[value]);
            let first_states = node.first_states();
            for (index, value) in inputs().filter(|(index, _)| !first_states.contains(index)) {
                let usage = &mut usages[value];
                match node.operator.input_use(index) {
                    Some(InputUse::Weight | InputUse::Slope) => usage.is_in_layer = true,
                    Some(InputUse::Term) if is_after_one_feature => usage.is_in_layer = true,
                    Some(InputUse::Term) => usage.is_term = true,
                    Some(InputUse::Factor) => usage.is_factor = true,
                    Some(InputUse::Unconstrained) => usage.is_unconstrained = true,
                    Some(InputUse::Data | InputUse::Variadic) => {}
                    _ => continue,
                }
                usage.is_data = true;
            }
            if node.operator.is_product && node.inputs.get(2).is_none_or(Option::is_none) {
                let mut weights = inputs().filter_map(|(_, value)| shapes.get(&value));
                let is_single = weights.any(|shape| matches!(shape, [_] | [_, 1] | [1, ..]));
                node.outputs.iter().flatten().for_each(|&value| has_one_feature[value] = is_single);
            }
        }
        file.outputs.iter().for_each(|&value| usages[originals[value]].is_data = true);
        let has_state_dict_names =
            file.is_from_pytorch && !file.nodes.iter().any(|node| node.name.starts_with("node_"));
        Self { usages, has_state_dict_names }
    }

    pub fn is_constant(&self, name: &str, Initializer { value, tensor, .. }: &Initializer) -> bool {
        let usage = self.usages[*value];
        if is_name_of_literal(name) {
            return true;
        }
        if usage.is_in_layer {
            return false;
        }
        if is_finite_mask(tensor) {
            return true;
        }
        let words = last_words(name);
        let has_any = |list: &[&str]| words.iter().any(|word| list.contains(&word.as_str()));
        // A `log_std` or a `log_var` is learned.
        if words.last().is_some_and(|word| CONSTANT_WORDS.contains(&word.as_str())) && !has_any(&["log"]) {
            return true;
        }
        if has_any(WEIGHT_WORDS) || (self.has_state_dict_names && is_state_dict_key(name)) {
            return false;
        }
        if tensor.len() > 1 {
            return !usage.is_data;
        }
        // Only a weight is worth storing while it changes nothing.
        let is_neutral = tensor.values().all(|value| {
            (usage.is_term && value.float() == 0.0) || (usage.is_factor && !usage.is_term && value.float() == 1.0)
        });
        let is_shaped_weight =
            !tensor.shape().is_empty() && usage.is_data && (is_neutral || has_any(SHAPED_WEIGHT_WORDS));
        !usage.is_unconstrained && !is_shaped_weight
    }
}

/// The words of a name's last part, in lower case: `running` and `var` for `bn.running_var`.
fn last_words(name: &str) -> Vec<String> {
    let part = name.rsplit(['/', '.']).find(|part| part.contains(char::is_alphabetic)).unwrap_or_default();
    part.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}

/// Whether a tool has named the tensor after a literal of the program: `/ln/Constant_1_output_0` from a simplified
/// PyTorch model, or `ln/add/y:0` and `ln/Const:0` from TensorFlow, or `ortshared_1_0_1_0` from onnxruntime's optimizer.
fn is_name_of_literal(name: &str) -> bool {
    let Some((_, last)) = name.rsplit_once('/') else { return name.starts_with("ortshared_") };
    match last.split_once(':') {
        Some((op, _)) => ["x", "y", "Const"].contains(&op.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit())),
        None => last.starts_with("Constant") && last.contains("_output_"),
    }
}

/// Whether the name is a path of Python attributes, unlike `onnx::Mul_7`, `/fc/Cast_output_0` and `123`.
fn is_state_dict_key(name: &str) -> bool {
    name.contains(char::is_alphabetic) && !name.contains(['/', ':'])
}

/// Whether `tensor` is an attention mask without infinities: zeros with very low values, or a matrix of zeros and ones.
fn is_finite_mask(tensor: &HostTensor) -> bool {
    let values = || tensor.values().map(|value| value.float());
    let is_zero_or =
        |is_set: fn(f64) -> bool| values().all(|value| value == 0.0 || is_set(value)) && values().any(is_set);
    let is_matrix = tensor.shape().iter().filter(|&&size| size > 1).count() > 1;
    is_zero_or(|value| value <= MASKED)
        || (is_matrix && is_zero_or(|value| value == 1.0) && values().any(|value| value == 0.0))
}
