//! The parsed form of an ONNX file.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Input;
use super::ops::{InputUse, Operator};
use crate::base::{Error, HostTensor, Site};

/// A value, which is a tensor or a sequence that nodes pass by name, as an index into [`OnnxFile::names`].
pub(super) type OnnxValueId = usize;

pub(super) struct OnnxFile {
    pub path: PathBuf,
    /// The source location that dumps show for the model's variables and inputs.
    pub site: Site,
    /// The opset version of the standard domain.
    pub opset: i64,
    pub names: Vec<Arc<str>>,
    /// The graph's inputs, except those that have an initializer.
    pub inputs: Vec<(OnnxValueId, Input)>,
    pub initializers: Vec<Initializer>,
    /// After `order::sort_and_prune`, only the nodes that an output depends on, in topological order. The nodes
    /// of subgraphs are among them.
    pub nodes: Vec<OnnxNode>,
    pub outputs: Vec<OnnxValueId>,
    /// For each value, whether its elements decide a shape, or else only choose branches.
    pub decides_shapes: Vec<bool>,
    /// The first of those two, for which they have to be known at import.
    pub has_to_be_known: Vec<bool>,
    /// The PyTorch parameters that the nodes' metadata names as their arguments before the export.
    pub noted_parameters: HashSet<String>,
    /// Whether the file names PyTorch as its producer.
    pub is_from_pytorch: bool,
    /// Every name that a parameter had in PyTorch, whether or not an initializer has it.
    pub declared_parameters: Vec<String>,
}

pub(super) struct Initializer {
    pub value: OnnxValueId,
    pub tensor: HostTensor,
    pub exporter_kind: Option<ExporterKind>,
    pub role: InitializerRole,
}

/// What an initializer was in PyTorch, according to the exporter's metadata.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ExporterKind {
    Parameter,
    /// A persistent buffer, which is part of the `state_dict`.
    Buffer,
    /// A constant or a non-persistent buffer, which is not part of the `state_dict`.
    Constant,
}

/// What an initializer becomes in a graph.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InitializerRole {
    /// A constant, not a variable.
    Constant,
    Param,
    /// A batch norm's running statistic: state that training updates.
    RunningStat,
    /// State that never changes, but is saved in checkpoints.
    State,
    /// A variable that is left out of checkpoints.
    Data,
}

pub(super) struct OnnxNode {
    /// The node's position in the file, counted from 1.
    pub number: usize,
    pub name: String,
    pub operator: &'static Operator,
    /// `None` is an omitted optional input, and likewise in `outputs`.
    pub inputs: Vec<Option<OnnxValueId>>,
    pub outputs: Vec<Option<OnnxValueId>>,
    pub attributes: Vec<(&'static str, Attribute)>,
    /// The number of the innermost branch or loop body around the node, or 0.
    pub subgraph: usize,
    /// The path of the PyTorch module that the node came from.
    pub scope: String,
    pub site: Site,
    pub gradient_stop: Option<GradientStop>,
    /// Whether the file names PyTorch as its producer.
    pub is_from_pytorch: bool,
    /// Whether the node came from the `forward` of a `torch.autograd.Function`.
    pub is_in_autograd_function: bool,
    /// What the node did in PyTorch, and what the exporter has made of that, if the two differ.
    pub lost_option: Option<&'static str>,
}

/// Where PyTorch passes no gradient through a node. ONNX itself has no way to say so.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum GradientStop {
    /// The node was a `detach`.
    All,
    /// The node was an embedding with this `padding_idx`.
    Row(i64),
}

pub(super) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(HostTensor),
    Graph(Subgraph),
    /// An attribute type that no supported operator takes.
    Other,
}

/// Its nodes are among the file's.
#[derive(Default)]
pub(super) struct Subgraph {
    pub number: usize,
    /// The inputs of a loop's body.
    pub arguments: Vec<OnnxValueId>,
    pub outputs: Vec<OnnxValueId>,
    /// The shape of each output and each of its sizes, where the file declares them.
    pub shapes: Vec<Option<Vec<Option<i64>>>>,
}

impl OnnxFile {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            // Only the file's name, since its folder would make dumps differ between machines.
            site: Site::new(path.file_name().unwrap_or_default().to_string_lossy().into(), 0),
            opset: 0,
            names: Vec::new(),
            inputs: Vec::new(),
            initializers: Vec::new(),
            nodes: Vec::new(),
            outputs: Vec::new(),
            decides_shapes: Vec::new(),
            has_to_be_known: Vec::new(),
            noted_parameters: HashSet::new(),
            is_from_pytorch: false,
            declared_parameters: Vec::new(),
        }
    }

    /// For each value, the value that it is a copy of in another shape or type, or else itself. The nodes have to be
    /// sorted.
    pub fn originals(&self) -> Vec<OnnxValueId> {
        let mut originals = Vec::from_iter(0..self.names.len());
        for node in self.nodes.iter().filter(|node| node.operator.input_use(0) == Some(InputUse::Copied)) {
            if let (&[Some(from), ..], &[Some(to)]) = (&node.inputs[..], &node.outputs[..]) {
                originals[to] = originals[from];
            }
        }
        originals
    }

    /// The tensors of the initializers and of the constant nodes.
    pub fn stored_tensors(&self) -> HashMap<OnnxValueId, &HostTensor> {
        let stored = self.initializers.iter().map(|initializer| (initializer.value, &initializer.tensor));
        stored.chain(self.nodes.iter().filter_map(|node| (*node.outputs.first()?).zip(node.constant()))).collect()
    }

    pub fn invalid(&self, reason: impl Into<String>) -> Error {
        Error::InvalidFile { path: self.path.clone(), reason: reason.into() }
    }
}

impl OnnxNode {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| *key == name).map(|(_, attribute)| attribute)
    }

    /// The tensor that the node holds, if it is a constant.
    pub fn constant(&self) -> Option<&HostTensor> {
        match (self.operator.inputs, &self.attributes[..]) {
            ([], [(_, Attribute::Tensor(values))]) => Some(values),
            _ => None,
        }
    }

    /// The inputs that are given, each with its index.
    pub fn given_inputs(&self) -> impl Iterator<Item = (usize, OnnxValueId)> {
        self.inputs.iter().enumerate().filter_map(|(index, &value)| Some((index, value?)))
    }

    /// The values that have to be imported before the node.
    pub fn dependencies(&self) -> impl Iterator<Item = OnnxValueId> {
        self.inputs.iter().flatten().copied()
    }

    pub fn graph(&self, name: &str) -> Option<&Subgraph> {
        if let Some(Attribute::Graph(subgraph)) = self.attribute(name) { Some(subgraph) } else { None }
    }

    /// The inputs of a `Loop` or a `Scan` that are the first values of what it carries.
    pub fn first_states(&self) -> std::ops::Range<usize> {
        let arguments = self.graph("body").map_or(0, |body| body.arguments.len());
        match (self.operator.name, self.attribute("num_scan_inputs")) {
            ("Loop", _) => 2..arguments,
            (_, Some(&Attribute::Int(rows @ 1..))) => 0..arguments.saturating_sub(rows as usize),
            _ => 0..0,
        }
    }

    /// Whether the node asks for the optional output at `index`.
    pub fn has_output(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(Option::is_some)
    }

    /// How error messages name the node.
    pub fn title(&self) -> String {
        match &*self.name {
            "" => format!("ONNX node {} ({})", self.number, self.operator.name),
            name => format!("ONNX node {name:?} ({})", self.operator.name),
        }
    }
}
