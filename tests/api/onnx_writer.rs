//! Writes ONNX files for the tests.

use std::path::{Path, PathBuf};

use refrain::onnx::Model;

pub const FLOAT: i64 = 1;
pub const INT64: i64 = 7;

/// A protobuf message, which grows by one field at a time.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

pub fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 128 {
        bytes.push(value as u8 | 128);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    pub fn number(mut self, field: u64, value: i64) -> Self {
        self.0.extend([varint(field << 3), varint(value as u64)].concat());
        self
    }

    pub fn bytes(mut self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend([varint(field << 3 | 2), varint(bytes.as_ref().len() as u64)].concat());
        self.0.extend(bytes.as_ref());
        self
    }

    /// Adds a key with its value.
    pub fn entry(self, field: u64, key: &str, value: &str) -> Self {
        self.bytes(field, Self::default().bytes(1, key).bytes(2, value))
    }

    /// Adds an integer attribute to a node.
    pub fn int(self, name: &str, value: i64) -> Self {
        self.bytes(5, Self::default().bytes(1, name).number(3, value).number(20, 2))
    }

    /// Adds a float attribute to a node.
    pub fn float(self, name: &str, value: f32) -> Self {
        let mut attribute = Self::default().bytes(1, name).number(20, 1);
        attribute.0.extend([&[2 << 3 | 5][..], &value.to_le_bytes()].concat());
        self.bytes(5, attribute)
    }

    /// Adds a list of integers as an attribute to a node.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        self.bytes(
            5,
            values.iter().fold(Self::default().bytes(1, name), |list, &value| list.number(8, value)).number(20, 7),
        )
    }

    /// Adds a text attribute to a node.
    pub fn text(self, name: &str, value: &str) -> Self {
        self.bytes(5, Self::default().bytes(1, name).bytes(4, value).number(20, 3))
    }

    /// Adds a graph as an attribute to a node.
    pub fn subgraph(self, name: &str, graph: Self) -> Self {
        self.bytes(5, Self::default().bytes(1, name).bytes(6, graph).number(20, 5))
    }

    /// Adds a node to a graph.
    pub fn node(self, node: Self) -> Self {
        self.bytes(1, node)
    }

    /// Adds nodes without attributes to a graph, as [`node`] reads them.
    pub fn nodes(self, lines: &str) -> Self {
        lines.split(';').fold(self, |graph, line| graph.node(node(line)))
    }

    /// Adds an input to a graph. Each of the sizes is a number or a name.
    pub fn input(self, name: &str, dtype: i64, sizes: &str) -> Self {
        let shape = sizes.split_whitespace().fold(Self::default(), |shape, size| {
            shape.bytes(1, size.parse().map_or(Self::default().bytes(2, size), |size| Self::default().number(1, size)))
        });
        let kind = Self::default().bytes(1, Self::default().number(1, dtype).bytes(2, shape));
        self.bytes(11, Self::default().bytes(1, name).bytes(2, kind))
    }

    pub fn output(self, name: &str) -> Self {
        self.bytes(12, Self::default().bytes(1, name))
    }

    /// Adds a float initializer to a graph.
    pub fn floats(self, name: &str, shape: &[i64], values: &[f32]) -> Self {
        self.bytes(5, tensor(name, FLOAT, shape).bytes(9, bytemuck::cast_slice(values)))
    }

    pub fn integers(self, name: &str, shape: &[i64], values: &[i64]) -> Self {
        self.bytes(5, tensor(name, INT64, shape).bytes(9, bytemuck::cast_slice(values)))
    }

    /// The file of a graph.
    pub fn model(&self) -> Vec<u8> {
        Self::default().number(1, 10).bytes(8, Self::default().number(2, 20)).bytes(7, self).0
    }

    pub fn save(&self, folder: impl AsRef<Path>, name: &str) -> PathBuf {
        std::fs::write(folder.as_ref().join(name), self.model()).unwrap();
        folder.as_ref().join(name)
    }

    pub fn load(&self) -> refrain::Result<Model> {
        Model::load(self.save(tempfile::tempdir().unwrap().path(), "model.onnx"))
    }
}

pub fn graph() -> Message {
    Message::default()
}

/// A node such as `y = Add a b`. An input `_` is left out.
pub fn node(line: &str) -> Message {
    let (outputs, call) = line.split_once('=').unwrap();
    let mut words = call.split_whitespace();
    let node = Message::default().bytes(4, words.next().unwrap());
    outputs
        .split_whitespace()
        .fold(words.fold(node, |node, input| node.bytes(1, if input == "_" { "" } else { input })), |node, name| {
            node.bytes(2, name)
        })
}

/// A tensor without its elements.
pub fn tensor(name: &str, dtype: i64, shape: &[i64]) -> Message {
    shape.iter().fold(Message::default(), |tensor, &size| tensor.number(1, size)).number(2, dtype).bytes(8, name)
}

/// From 2 features to 3 classes, through a batch norm and a dropout.
pub fn classifier(batch: &str) -> Message {
    let waves = |count: usize, step: f32| Vec::from_iter((0..count).map(|i| (i as f32 * step).sin() / 2.0));
    graph()
        .input("x", FLOAT, &format!("{batch} 2"))
        .floats("body.weight", &[2, 16], &waves(32, 1.3))
        .floats("norm.weight", &[16], &[1.0; 16])
        .floats("norm.bias", &[16], &[0.0; 16])
        .floats("norm.running_mean", &[16], &[0.0; 16])
        .floats("norm.running_var", &[16], &[1.0; 16])
        .floats("rate", &[], &[0.125])
        .floats("head.weight", &[16, 3], &waves(48, 0.7))
        .floats("head.bias", &[3], &[0.0; 3])
        .nodes("a = MatMul x body.weight; b = BatchNormalization a norm.weight norm.bias norm.running_mean norm.running_var")
        .nodes("c = Relu b; d = Dropout c rate; logits = Gemm d head.weight head.bias")
        .output("logits")
}

/// From 2 features to 1, through a layer norm and a GELU that are spelled out, with their constants as initializers.
pub fn converted() -> Message {
    let constants = [("eps", 1e-12), ("two", 2.0), ("half", 0.5), ("one", 1.0), ("root", std::f32::consts::SQRT_2)];
    constants
        .into_iter()
        .fold(graph().input("x", FLOAT, "n 2"), |file, (name, value)| file.floats(name, &[], &[value]))
        .floats("first", &[2, 3], &[0.5, -1.0, 0.25, 2.0, -0.5, 1.0])
        .floats("second", &[3, 1], &[0.5, -0.25, 1.0])
        .floats("offset", &[1], &[0.125])
        .integers("last", &[1], &[-1])
        .nodes("a = MatMul x first; mean = ReduceMean a last; d = Sub a mean; s = Pow d two; v = ReduceMean s last")
        .nodes("e = Add v eps; r = Sqrt e; n = Div d r; q = Div n root; f = Erf q; p = Add f one; h = Mul n half")
        .nodes("g = Mul h p; o = MatMul g second; y = Add o offset")
        .output("y")
}
