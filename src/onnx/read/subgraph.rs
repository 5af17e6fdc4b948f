//! The only subgraphs, and the reader's only recursion: the branches of an `If`, and the body of a `SequenceMap`.
//!
//! Their nodes and initializers join the model's own, and their outputs become inputs of their node. So no later stage
//! sees any nesting.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::{FIELD_BYTES, ModelReader};
use crate::base::Result;
use crate::formats::onnx_tensor::OnnxTensor;
use crate::formats::wire::malformed;
use crate::onnx::file::{Attribute, OnnxNode, OnnxValueId};
use crate::onnx::ops;

/// The most subgraphs that may lie inside one another.
const MAX_NESTING: usize = 32;

pub(super) struct OpenSubgraph {
    /// For a branch: the condition of its `If`, and the value that chooses it.
    pub condition: Option<(OnnxValueId, bool)>,
    /// The values that it defines, which only it and the subgraphs inside it can name.
    pub ids: HashMap<Arc<str>, OnnxValueId>,
}

impl ModelReader<'_> {
    /// Reads a node's subgraph: a branch once, and a body once for each element. Returns all the outputs.
    pub(super) fn unroll(&mut self, node: &OnnxNode, key: &str, graph: &[u8]) -> Result<Vec<OnnxValueId>> {
        let input = if let [Some(input)] = node.inputs[..] { Some(input) } else { None };
        if key != "body" {
            let condition = input.ok_or_else(|| self.file.invalid(format!("{} needs one condition", node.title())))?;
            return self.subgraph(graph, Some((condition, key == ops::BRANCHES[0])), None);
        }
        let Some(elements) = input.and_then(|input| self.sequences.get(&input)).filter(|_| node.outputs.len() == 1)
        else {
            let what = "SequenceMap, other than from one SequenceConstruct to one sequence";
            return self.note_unsupported(what.to_owned()).map(|()| Vec::new());
        };
        let mut outputs = Vec::new();
        for element in elements.clone() {
            // Each repetition holds its own copy of the body's tensors.
            self.budget.spend(FIELD_BYTES + graph.len())?;
            let [output] = self.subgraph(graph, None, Some(element))?[..] else {
                return Err(self.file.invalid(format!("{} has no body with one output", node.title())));
            };
            outputs.push(output);
        }
        Ok(outputs)
    }

    /// Makes the outputs of a node's subgraphs its inputs.
    pub(super) fn connect_subgraphs(&mut self, node: &mut OnnxNode) -> Result<()> {
        let keys = match (node.operator.name, &node.outputs[..]) {
            ("If", _) => ops::BRANCHES,
            ("SequenceMap", _) => {
                node.inputs.clear();
                &["body"]
            }
            ("SequenceConstruct", &[Some(sequence)]) => {
                self.sequences.insert(sequence, node.inputs.iter().flatten().copied().collect());
                &[]
            }
            _ => &[],
        };
        for &key in keys {
            match node.attribute(key) {
                Some(Attribute::Graph(outputs)) if key == "body" || outputs.len() == node.outputs.len() => {
                    node.inputs.extend(outputs.clone().into_iter().map(Some));
                }
                _ => return Err(self.file.invalid(format!("{} has no {key} with as many outputs", node.title()))),
            }
        }
        Ok(())
    }

    /// The `GraphProto` in an attribute, with `argument` as its input, if it has one. Returns its outputs.
    fn subgraph(
        &mut self,
        message: &[u8],
        condition: Option<(OnnxValueId, bool)>,
        mut argument: Option<OnnxValueId>,
    ) -> Result<Vec<OnnxValueId>> {
        let budget = self.budget;
        if self.subgraphs.len() == MAX_NESTING {
            return Err(self.file.invalid(format!("it passes the limit of {MAX_NESTING} nested subgraphs")));
        }
        let mut ids = HashMap::new();
        let mut define = |name| self.new_value(budget.name(name)?).map(|(name, id)| _ = ids.insert(name, id));
        budget.for_each_bytes(message, 1, |node| budget.for_each_bytes(node, 2, &mut define))?;
        budget.for_each_bytes(message, 5, |initializer| define(OnnxTensor::new(initializer)?.name))?;
        budget.for_each_bytes(message, 11, |info| {
            if let Entry::Vacant(input) = ids.entry(budget.text(info, 1)?.into()) {
                input.insert(argument.take().ok_or_else(|| malformed("a subgraph has too many inputs"))?);
            }
            Ok(())
        })?;
        self.subgraphs.push(OpenSubgraph { condition, ids });
        let outputs = self.graph(message);
        self.subgraphs.pop();
        outputs
    }
}
