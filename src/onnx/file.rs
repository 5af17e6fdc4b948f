//! What is kept of an ONNX file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Input;
use super::ops::Operator;
use crate::base::{Error, HostTensor, Site};

/// The number of a name that nodes pass a tensor by.
pub(super) type ValueId = usize;

pub(super) struct File {
    pub path: PathBuf,
    /// Where in dumps the variables and inputs come from.
    pub site: Site,
    /// The version of the standard operators.
    pub opset: i64,
    pub names: Vec<Arc<str>>,
    /// Those that have no initializer.
    pub inputs: Vec<(ValueId, Input)>,
    pub initializers: Vec<Initializer>,
    /// Once they are ordered, only those that an output depends on, each after the nodes that it uses.
    pub nodes: Vec<Node>,
    pub outputs: Vec<ValueId>,
    /// For each value, whether its elements decide a shape.
    pub decides_shapes: Vec<bool>,
    /// The parameters that the nodes took before the export, as far as they say.
    pub noted_parameters: HashSet<String>,
}

pub(super) struct Initializer {
    pub value: ValueId,
    pub tensor: HostTensor,
    pub mark: Option<Mark>,
    pub part: Part,
}

/// What PyTorch's exporter says of an initializer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Parameter,
    /// One of the `state_dict`.
    Buffer,
    /// No part of the `state_dict`.
    Constant,
}

/// What an initializer becomes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    /// No variable.
    Constant,
    Param,
    /// State that training updates.
    Statistic,
    State,
    Data,
}

pub(super) struct Node {
    /// Its place in the file, from 1.
    pub number: usize,
    pub name: String,
    pub operator: &'static Operator,
    /// `None` stands for one that is left out.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: Vec<(&'static str, Attribute)>,
    /// The path of the module that it came from.
    pub scope: String,
    pub site: Site,
    pub stop: Option<Stop>,
}

/// Where PyTorch passes no gradient through a node. ONNX itself has no way to say so.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    /// It was a `detach`.
    All,
    /// It was an embedding with this `padding_idx`.
    Row(i64),
}

pub(super) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Tensor(HostTensor),
    /// A kind that no operator here takes.
    Other,
}

impl File {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            // The folder would make dumps differ between machines.
            site: Site::new(path.file_name().unwrap_or_default().to_string_lossy().into(), 0),
            opset: 0,
            names: Vec::new(),
            inputs: Vec::new(),
            initializers: Vec::new(),
            nodes: Vec::new(),
            outputs: Vec::new(),
            decides_shapes: Vec::new(),
            noted_parameters: HashSet::new(),
        }
    }

    pub fn invalid(&self, reason: impl Into<String>) -> Error {
        Error::InvalidFile { path: self.path.clone(), reason: reason.into() }
    }
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(own, _)| *own == name).map(|(_, attribute)| attribute)
    }

    /// Whether the output at this place has a name.
    pub fn gives(&self, place: usize) -> bool {
        self.outputs.get(place).is_some_and(Option::is_some)
    }

    /// What an error calls it.
    pub fn title(&self) -> String {
        match &*self.name {
            "" => format!("ONNX node {} ({})", self.number, self.operator.name),
            name => format!("ONNX node {name:?} ({})", self.operator.name),
        }
    }
}
