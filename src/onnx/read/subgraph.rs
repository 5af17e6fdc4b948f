//! The reader's only recursion: the branches of an `If`, and the body of a `Loop`, a `Scan` or a `SequenceMap`.
//!
//! Their nodes and initializers join the model's own, and their outputs become inputs of their node. So only the importer
//! sees any nesting.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::{FIELD_BYTES, ModelReader};
use crate::base::Result;
use crate::formats::onnx_tensor::OnnxTensor;
use crate::formats::wire::malformed;
use crate::onnx::file::{OnnxNode, OnnxValueId, Subgraph};
use crate::onnx::ops;

/// The most subgraphs that may lie inside one another.
const MAX_NESTING: usize = 32;

pub(super) struct OpenSubgraph {
    number: usize,
    /// The values that it defines, which only it and the subgraphs inside it can name.
    pub ids: HashMap<Arc<str>, OnnxValueId>,
}

impl ModelReader<'_> {
    pub(super) fn innermost_subgraph(&self) -> usize {
        self.subgraphs.last().map_or(0, |subgraph| subgraph.number)
    }

    /// Reads a node's subgraph. That of a `SequenceMap` is repeated for each element, as a part of the graph around it.
    pub(super) fn graph_attribute(&mut self, node: &OnnxNode, graph: &[u8]) -> Result<Subgraph> {
        if node.operator.name != "SequenceMap" {
            self.subgraph_count += 1;
            return self.subgraph(graph, self.subgraph_count, None);
        }
        let input = if let [Some(input)] = node.inputs[..] { Some(input) } else { None };
        let Some(elements) = input.and_then(|input| self.sequences.get(&input)).filter(|_| node.outputs.len() == 1)
        else {
            let what = "SequenceMap, other than from one SequenceConstruct to one sequence";
            return self.note_unsupported(what.to_owned()).map(|()| Subgraph::default());
        };
        let mut outputs = Vec::new();
        for element in elements.clone() {
            // Each repetition holds its own copy of the body's tensors.
            self.budget.spend(FIELD_BYTES + graph.len())?;
            let body = self.subgraph(graph, self.innermost_subgraph(), Some(element))?;
            let (&[output], []) = (&body.outputs[..], &body.arguments[..]) else {
                return Err(self.file.invalid(format!("{} has no body with one input and one output", node.title())));
            };
            outputs.push(output);
        }
        Ok(Subgraph { outputs, ..Subgraph::default() })
    }

    /// Checks that a node's subgraphs fit it, and makes their outputs its inputs.
    pub(super) fn connect_subgraphs(&mut self, node: &mut OnnxNode) -> Result<()> {
        let keys = match (node.operator.name, &node.outputs[..]) {
            ("If", _) if !matches!(node.inputs[..], [Some(_)]) => {
                return Err(self.file.invalid(format!("{} needs one condition", node.title())));
            }
            ("If", _) => ops::BRANCHES,
            // An older one has other inputs, and is refused as unsupported.
            ("Scan", _) if self.file.opset >= 9 => &["body"],
            ("Loop", _) => {
                node.inputs.resize(node.inputs.len().max(2), None);
                &["body"]
            }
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
        let (given, wanted) = (node.inputs.len(), node.outputs.len());
        for &key in keys {
            let fits =
                |subgraph: &&Subgraph| match (node.operator.name, subgraph.arguments.len(), subgraph.outputs.len()) {
                    ("If", _, outputs) => outputs == wanted,
                    // The first output is the next condition.
                    ("Loop", arguments, outputs) => arguments == given && outputs > wanted.max(given - 2),
                    ("Scan", arguments, outputs) => arguments == given && outputs >= wanted,
                    _ => true,
                };
            let Some(subgraph) = node.graph(key).filter(fits) else {
                let what = if key == "body" { "inputs and outputs" } else { "outputs" };
                return Err(self.file.invalid(format!("{} has no {key} with as many {what}", node.title())));
            };
            if node.operator.name == "If" && !subgraph.arguments.is_empty() {
                return Err(malformed("a subgraph has too many inputs"));
            }
            node.inputs.extend(subgraph.outputs.clone().into_iter().map(Some));
        }
        Ok(())
    }

    /// The `GraphProto` in an attribute. If there is an `element`, its first input stands for that.
    fn subgraph(&mut self, message: &[u8], number: usize, mut element: Option<OnnxValueId>) -> Result<Subgraph> {
        let budget = self.budget;
        if self.subgraphs.len() == MAX_NESTING {
            return Err(self.file.invalid(format!("it passes the limit of {MAX_NESTING} nested subgraphs")));
        }
        let mut ids = HashMap::new();
        let mut define = |name| self.new_value(budget.name(name)?).map(|(name, id)| _ = ids.insert(name, id));
        budget.for_each_bytes(message, 1, |node| budget.for_each_bytes(node, 2, &mut define))?;
        budget.for_each_bytes(message, 5, |initializer| define(OnnxTensor::new(initializer)?.name))?;
        let mut arguments = Vec::new();
        budget.for_each_bytes(message, 11, |info| {
            let name = budget.text(info, 1)?;
            if let Entry::Vacant(input) = ids.entry(name.into()) {
                let argument = element.is_none().then(|| self.new_value(name)).transpose()?.map(|(_, id)| id);
                input.insert(element.take().or(argument).expect("it is one of the two"));
                arguments.extend(argument);
            }
            Ok(())
        })?;
        let mut shapes = Vec::new();
        budget.for_each_bytes(message, 12, |info| self.declared_shape(info).map(|shape| shapes.push(shape)))?;
        self.subgraphs.push(OpenSubgraph { number, ids });
        let outputs = self.graph(message);
        self.subgraphs.pop();
        Ok(Subgraph { number, arguments, outputs: outputs?, shapes })
    }

    /// That of a `ValueInfoProto`.
    fn declared_shape(&self, info: &[u8]) -> Result<Option<Vec<Option<i64>>>> {
        let budget = self.budget;
        let tensor_type = budget.last_bytes(budget.last_bytes(info, 2)?.unwrap_or_default(), 1)?.unwrap_or_default();
        let Some(shape) = budget.last_bytes(tensor_type, 2)? else { return Ok(None) };
        let mut sizes = Vec::new();
        budget.for_each_bytes(shape, 1, |axis| budget.last_int(axis, 1).map(|size| sizes.push(size)))?;
        Ok(Some(sizes))
    }
}
