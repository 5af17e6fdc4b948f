//! Finds the other names of tied weights. PyTorch's exporters keep one initializer for each, under one of its names.

use std::collections::{BTreeSet, HashMap};

use super::file::{OnnxFile, OnnxValueId};
use crate::base::inserted;
use crate::graph::TiedNames;

/// With more dropped parameters than this, none is offered as a possible name.
const MAX_POSSIBLE_NAMES: usize = 64;

/// The aliases of each initializer that has any.
pub(super) fn find(file: &OnnxFile) -> HashMap<OnnxValueId, TiedNames> {
    let kept: BTreeSet<_> = file.initializers.iter().map(|initializer| initializer.value).collect();
    let mut dropped: BTreeSet<_> = inserted(file.declared_parameters.iter().map(String::as_str));
    kept.iter().for_each(|&value| _ = dropped.remove(&*file.names[value]));

    let mut ties = HashMap::<_, TiedNames>::new();
    for node in &file.nodes {
        for &value in node.inputs.iter().flatten().filter(|value| kept.contains(value)) {
            // A module that has lost its own parameter reads the one that was kept.
            let own = join(&node.scope.replace('/', "."), split(&file.names[value]).1);
            // The older exporter defines the dropped name as a copy.
            let is_copy = node.operator.name == "Identity" && node.name.starts_with("Identity_");
            let copy = node.outputs.iter().flatten().map(|&output| &*file.names[output]).find(|_| is_copy);
            let alias = dropped.take(&*own).or(copy.filter(|name| may_be_alias(name, &file.names[value])));
            if let Some(alias) = alias {
                ties.entry(value).or_default().certain.push(alias.to_owned());
            }
        }
    }

    // The rest are unused, or are tied in a module that does not read them. That is so for T5's `shared.weight`, which
    // is one more name of a tied weight, and for BERT's `cls.predictions.bias`, which belongs to the module's child.
    for &value in &kept {
        let (module, attribute) = split(&file.names[value]);
        let of_parent = dropped.get(&*join(split(module).0, attribute));
        let is_open = ties.contains_key(&value) && dropped.len() <= MAX_POSSIBLE_NAMES;
        let alike = dropped.iter().take_while(|_| is_open).filter(|name| split(name).1 == attribute);
        for name in alike.chain(of_parent.filter(|_| !is_open)) {
            ties.entry(value).or_default().possible.push((*name).to_owned());
        }
    }
    ties
}

/// Whether a copy of the parameter `source` is named as a parameter is. The exporter numbers other values, as in
/// `input.1`, but so does a `ParameterList` its parameters.
fn may_be_alias(name: &str, source: &str) -> bool {
    let is_numbered = |name: &str| split(name).1.bytes().all(|byte| byte.is_ascii_digit());
    name.contains('.') && !name.contains([':', '/']) && (!is_numbered(name) || is_numbered(source))
}

/// A parameter's module and attribute.
fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

fn join(module: &str, attribute: &str) -> String {
    if module.is_empty() { attribute.to_owned() } else { format!("{module}.{attribute}") }
}
