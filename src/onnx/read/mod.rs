//! Parses the protobuf messages of an ONNX file, within limits, and collects every unsupported feature that it uses.

mod subgraph;

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use prost::encoding::WireType;

use self::subgraph::OpenSubgraph;
use super::external::ExternalDataReader;
use super::file::{Attribute, ExporterKind, Initializer, InitializerRole, OnnxFile, OnnxNode, OnnxValueId};
use super::{Input, Size, idioms, ops, provenance};
use crate::base::{Error, HostTensor, Printable, Result, Site, shape};
use crate::formats::onnx_tensor::{self, OnnxTensor, string_entry};
use crate::formats::read_file;
use crate::formats::wire::{self, WireField, malformed};

const MAX_NODES: usize = 1 << 17;
const MAX_VALUES: usize = 1 << 19;
const MAX_NAME_BYTES: usize = 4096;
/// The memory budget for everything but the elements of tensors. A field is charged [`FIELD_BYTES`], and text and lists
/// are also charged for their contents.
const MAX_STRUCTURE_BYTES: usize = 256 << 20;
const FIELD_BYTES: usize = 48;
/// The most unsupported features that an error lists.
const MAX_MISSING: usize = 1000;

pub(super) fn read(path: &Path) -> Result<OnnxFile> {
    let bytes = read_file(path, wire::MAX_BYTES)?;
    let budget = ParseBudget(Cell::new(0));
    let mut reader = ModelReader {
        file: OnnxFile::new(path),
        budget: &budget,
        external_data: ExternalDataReader::new(path),
        ids: HashMap::new(),
        subgraphs: Vec::new(),
        sequences: HashMap::new(),
        node_count: 0,
        subgraph_count: 0,
        exporter_kinds: HashMap::new(),
        missing: BTreeMap::new(),
    };
    reader.model(&bytes).map_err(|error| match error {
        Error::InvalidProto { .. } if bytes.starts_with(b"version https://git-lfs") => {
            reader.file.invalid("it is a Git LFS pointer; fetch the model with `git lfs pull`")
        }
        Error::InvalidProto { reason, .. } => reader.file.invalid(format!("it is no whole ONNX model: {reason}")),
        other => other,
    })?;
    (0..idioms::replace(&mut reader.file))
        .try_for_each(|_| reader.note_unsupported("the operator NonZero".to_owned()))?;
    if reader.missing.is_empty() {
        return Ok(reader.file);
    }
    let missing = reader.missing.into_iter().map(|(what, count)| match count {
        1 => what,
        _ => format!("{what} ({count} times)"),
    });
    Err(Error::Unsupported { path: path.to_owned(), missing: missing.collect() })
}

/// The bytes that have been charged against [`MAX_STRUCTURE_BYTES`]. Its methods read fields and charge for them.
struct ParseBudget(Cell<usize>);

struct ModelReader<'b> {
    file: OnnxFile,
    budget: &'b ParseBudget,
    external_data: ExternalDataReader,
    ids: HashMap<Arc<str>, OnnxValueId>,
    /// The subgraphs that are being read, from the outside in.
    subgraphs: Vec<OpenSubgraph>,
    /// The elements of each sequence that a `SequenceConstruct` makes.
    sequences: HashMap<OnnxValueId, Vec<OnnxValueId>>,
    node_count: usize,
    subgraph_count: usize,
    exporter_kinds: HashMap<OnnxValueId, ExporterKind>,
    missing: BTreeMap<String, usize>,
}

impl ParseBudget {
    fn spend(&self, bytes: usize) -> Result<()> {
        if self.0.replace(self.0.get() + bytes) + bytes > MAX_STRUCTURE_BYTES {
            return Err(malformed(format!("its structure passes the limit of {} MiB", MAX_STRUCTURE_BYTES >> 20)));
        }
        Ok(())
    }

    fn for_each_field<'a>(
        &self,
        message: &'a [u8],
        mut visit: impl FnMut(u32, WireField<'a>) -> Result<()>,
    ) -> Result<()> {
        wire::for_each_field(message, |tag, field| self.spend(FIELD_BYTES).and_then(|()| visit(tag, field)))
    }

    /// Calls `visit` with each length-delimited field, such as text or a message, that has `wanted_tag`.
    fn for_each_bytes<'a>(
        &self,
        message: &'a [u8],
        wanted_tag: u32,
        mut visit: impl FnMut(&'a [u8]) -> Result<()>,
    ) -> Result<()> {
        wire::for_each_field(message, |tag, field| match field {
            WireField::Bytes(bytes) if tag == wanted_tag => self.spend(FIELD_BYTES).and_then(|()| visit(bytes)),
            _ => Ok(()),
        })
    }

    /// The last length-delimited field with `tag`. In protobuf, the last occurrence of a singular field wins.
    fn last_bytes<'a>(&self, message: &'a [u8], tag: u32) -> Result<Option<&'a [u8]>> {
        let mut last = None;
        self.for_each_bytes(message, tag, |bytes| Ok(_ = last.replace(bytes)))?;
        Ok(last)
    }

    fn last_int(&self, message: &[u8], wanted_tag: u32) -> Result<Option<i64>> {
        let mut last = None;
        self.for_each_field(message, |tag, field| {
            if let (true, WireField::Number(WireType::Varint, value)) = (tag == wanted_tag, field) {
                last = Some(value as i64);
            }
            Ok(())
        })?;
        Ok(last)
    }

    fn name<'a>(&self, bytes: &'a [u8]) -> Result<&'a str> {
        if bytes.len() > MAX_NAME_BYTES {
            return Err(malformed(format!("a name passes the limit of {MAX_NAME_BYTES} bytes")));
        }
        self.spend(bytes.len())?;
        str::from_utf8(bytes).map_err(|_| malformed("a name is not UTF-8"))
    }

    fn text<'a>(&self, message: &'a [u8], tag: u32) -> Result<&'a str> {
        self.name(self.last_bytes(message, tag)?.unwrap_or_default())
    }
}

fn is_standard(domain: &str) -> bool {
    ["", "ai.onnx"].contains(&domain)
}

impl ModelReader<'_> {
    /// Notes an unsupported feature. Reading goes on, so that one error can list all of them.
    fn note_unsupported(&mut self, what: String) -> Result<()> {
        self.budget.spend(what.len())?;
        let is_listed = self.missing.len() < MAX_MISSING || self.missing.contains_key(&what);
        *self.missing.entry(if is_listed { what } else { "yet more".to_owned() }).or_default() += 1;
        Ok(())
    }

    fn id(&mut self, name: &str) -> Result<OnnxValueId> {
        let local = self.subgraphs.iter().rev().find_map(|subgraph| subgraph.ids.get(name));
        if let Some(&id) = local.or_else(|| self.ids.get(name)) {
            return Ok(id);
        }
        let (name, id) = self.new_value(name)?;
        self.ids.insert(name, id);
        Ok(id)
    }

    fn new_value(&mut self, name: &str) -> Result<(Arc<str>, OnnxValueId)> {
        let id = self.file.names.len();
        if id == MAX_VALUES {
            return Err(self.file.invalid(format!("it passes the limit of {MAX_VALUES} named tensors")));
        }
        self.file.names.push(name.into());
        Ok((self.file.names[id].clone(), id))
    }

    /// A `ModelProto`.
    fn model(&mut self, message: &[u8]) -> Result<()> {
        let budget = self.budget;
        let mut opset = None;
        let version = budget.last_int(message, 1)?;
        let graph = budget.last_bytes(message, 7)?.ok_or_else(|| malformed("it has no graph"))?;
        budget.for_each_bytes(message, 8, |import| {
            if is_standard(budget.text(import, 1)?) {
                opset = budget.last_int(import, 2)?;
            }
            Ok(())
        })?;
        // Files from before IR version 3 name no opset.
        self.file.opset = opset.or(version.filter(|&version| version < 3).map(|_| 1)).unwrap_or(0);
        self.file.is_from_pytorch = budget.last_bytes(message, 2)? == Some(b"pytorch");
        self.file.outputs = self.graph(graph)?;
        // Subgraphs may reuse a name, but each variable needs its own. The outermost initializers come last.
        let mut taken = HashSet::new();
        for &Initializer { value, .. } in self.file.initializers.iter().rev() {
            while !taken.insert(self.file.names[value].clone()) {
                self.file.names[value] = format!("{}#{value}", self.file.names[value]).into();
            }
        }
        if self.file.opset < 1 && (self.missing.is_empty() || !self.file.nodes.is_empty()) {
            return Err(malformed("it names no opset"));
        }
        Ok(())
    }

    /// A `GraphProto`. Returns its outputs.
    fn graph(&mut self, message: &[u8]) -> Result<Vec<OnnxValueId>> {
        let budget = self.budget;
        let mut outputs = Vec::new();
        let mut initialized = HashSet::new();
        budget.for_each_field(message, |tag, field| match (tag, field) {
            (1, WireField::Bytes(_)) if self.node_count == MAX_NODES => {
                Err(self.file.invalid(format!("it passes the limit of {MAX_NODES} nodes")))
            }
            (1, WireField::Bytes(node)) => {
                self.node_count += 1;
                self.node(self.node_count, node)
            }
            (11 | 13, WireField::Bytes(info)) => self.read_exporter_kind(info),
            (12, WireField::Bytes(info)) => {
                let declared = budget.last_bytes(info, 2)?.unwrap_or_default();
                if self.subgraphs.is_empty() && budget.last_bytes(declared, 4)?.is_some() {
                    self.note_unsupported("an output that is a sequence".to_owned())?;
                }
                self.id(budget.text(info, 1)?).map(|id| outputs.push(id))
            }
            (15, WireField::Bytes(_)) => self.note_unsupported("sparse initializers".to_owned()),
            (16, WireField::Bytes(pair)) => {
                provenance::declared_parameters(&[string_entry(pair)?]).try_for_each(|name| {
                    budget.spend(FIELD_BYTES + name.len()).map(|()| self.file.declared_parameters.push(name.to_owned()))
                })
            }
            _ => Ok(()),
        })?;
        budget.for_each_bytes(message, 5, |initializer| {
            let proto = OnnxTensor::new(initializer)?;
            let value = self.id(budget.name(proto.name)?)?;
            if !initialized.insert(value) {
                return Err(self.file.invalid(format!("two initializers are named {:?}", self.file.names[value])));
            }
            if let Some(tensor) = self.tensor(&proto)? {
                let exporter_kind = self.exporter_kinds.get(&value).copied();
                self.file.initializers.push(Initializer {
                    value,
                    tensor,
                    exporter_kind,
                    role: InitializerRole::Constant,
                });
            }
            Ok(())
        })?;
        budget.for_each_bytes(message, 11, |info| match self.id(budget.text(info, 1)?)? {
            value if initialized.contains(&value) || !self.subgraphs.is_empty() => Ok(()),
            value => self.input(value, info),
        })?;
        Ok(outputs)
    }

    /// Reads the metadata that PyTorch's exporter has left in a `ValueInfoProto`.
    fn read_exporter_kind(&mut self, info: &[u8]) -> Result<()> {
        let budget = self.budget;
        let mut metadata = Vec::new();
        budget.for_each_bytes(info, 4, |pair| string_entry(pair).map(|pair| metadata.push(pair)))?;
        if let Some(exporter_kind) = provenance::exporter_kind(&metadata) {
            let value = self.id(budget.text(info, 1)?)?;
            self.exporter_kinds.insert(value, exporter_kind);
        }
        Ok(())
    }

    /// The `ValueInfoProto` of an input.
    fn input(&mut self, value: OnnxValueId, info: &[u8]) -> Result<()> {
        let budget = self.budget;
        let name = self.file.names[value].clone();
        let Some(tensor_type) = budget.last_bytes(budget.last_bytes(info, 2)?.unwrap_or_default(), 1)? else {
            return self.note_unsupported("an input that is no dense tensor".to_owned());
        };
        let dtype = match onnx_tensor::dtype(budget.last_int(tensor_type, 1)?.unwrap_or(0)) {
            Ok(dtype) => dtype,
            Err(what) => return self.note_unsupported(what),
        };
        let declared_shape = budget.last_bytes(tensor_type, 2)?;
        let mut sizes = Vec::new();
        budget.for_each_bytes(declared_shape.unwrap_or_default(), 1, |axis| {
            if sizes.len() == shape::MAX_RANK {
                return Err(self.file.invalid(format!("input {name:?} passes the limit of {} axes", shape::MAX_RANK)));
            }
            sizes.push(match (budget.last_int(axis, 1)?.map(usize::try_from), budget.text(axis, 2)?) {
                (Some(Ok(size)), _) => Size::Fixed(size),
                (_, "" | "?") => Size::Named(budget.spend(name.len()).map(|()| format!("{name}:{}", sizes.len()))?),
                (_, symbol) => Size::Named(symbol.to_owned()),
            });
            Ok(())
        })?;
        let input =
            Input { name: name.to_string(), dtype, shape: declared_shape.map(|_| sizes), decides_shapes: false };
        self.file.inputs.push((value, input));
        Ok(())
    }

    /// The elements of a tensor, or `None` if its type is unsupported.
    fn tensor(&mut self, proto: &OnnxTensor<'_>) -> Result<Option<HostTensor>> {
        let read = match (onnx_tensor::dtype(proto.data_type), proto.external) {
            (Err(what), _) => return self.note_unsupported(what).map(|()| None),
            (Ok(dtype), Some(external)) => self.external_data.read(external, dtype, &proto.shape),
            (Ok(_), None) => proto.decode(),
        };
        read.map(Some).map_err(|error| match error {
            Error::InvalidProto { reason, .. } => {
                let name = String::from_utf8_lossy(&proto.name[..proto.name.len().min(MAX_NAME_BYTES)]);
                self.file.invalid(format!("in the tensor {name:?}, {reason}"))
            }
            other => other,
        })
    }

    /// A `NodeProto`.
    fn node(&mut self, number: usize, message: &[u8]) -> Result<()> {
        let budget = self.budget;
        let op_type = budget.text(message, 4)?;
        let domain = budget.text(message, 7)?;
        let Some(operator) = ops::find(op_type).filter(|_| is_standard(domain)) else {
            let of_domain = if is_standard(domain) { String::new() } else { format!(" of {}", Printable(domain)) };
            return self.note_unsupported(format!("the operator {}{of_domain}", Printable(op_type)));
        };
        let name = budget.text(message, 3)?;
        let mut values = [Vec::new(), Vec::new()];
        let mut metadata = Vec::new();
        for (tag, values) in (1..).zip(&mut values) {
            budget.for_each_bytes(message, tag, |value| {
                let value = Some(budget.name(value)?).filter(|value| !value.is_empty());
                value.map(|value| self.id(value)).transpose().map(|value| values.push(value))
            })?;
        }
        budget.for_each_bytes(message, 9, |pair| string_entry(pair).map(|pair| metadata.push(pair)))?;
        for parameter in provenance::parameters(&metadata) {
            budget.spend(FIELD_BYTES + parameter.len())?;
            self.file.noted_parameters.insert(parameter.to_owned());
        }
        let [inputs, outputs] = values;
        let scope = provenance::scope(name, &metadata);
        let site =
            provenance::site(&metadata).unwrap_or_else(|| Site::new(self.file.site.file().into(), number as u32));
        let gradient_stop = provenance::gradient_stop(&metadata);
        let mut node = OnnxNode {
            number,
            name: name.to_owned(),
            operator,
            inputs,
            outputs,
            attributes: Vec::new(),
            subgraph: self.innermost_subgraph(),
            scope,
            site,
            gradient_stop,
            is_from_pytorch: self.file.is_from_pytorch,
            is_in_autograd_function: provenance::is_in_autograd_function(&metadata),
            lost_option: provenance::lost_option(op_type, &metadata),
        };
        budget.for_each_bytes(message, 5, |attribute| {
            let key = budget.text(attribute, 1)?;
            match operator.attributes.iter().find(|allowed| **allowed == key) {
                None => self.note_unsupported(format!("the attribute {} of {op_type}", Printable(key)))?,
                Some(_) if node.attribute(key).is_some() => {
                    return Err(self.file.invalid(format!("{} has the attribute {key} twice", node.title())));
                }
                Some(&key) if ops::BRANCHES.contains(&key) || key == "body" => {
                    let subgraph = self.graph_attribute(&node, budget.last_bytes(attribute, 6)?.unwrap_or_default())?;
                    node.attributes.push((key, Attribute::Graph(subgraph)));
                }
                Some(key) => node.attributes.push((key, self.attribute(attribute)?)),
            }
            Ok(())
        })?;
        self.connect_subgraphs(&mut node)?;
        ops::unsupported_features(&node, self.file.opset)
            .into_iter()
            .try_for_each(|what| self.note_unsupported(what))?;
        self.file.nodes.push(node);
        Ok(())
    }

    /// The value of an `AttributeProto`.
    fn attribute(&mut self, message: &[u8]) -> Result<Attribute> {
        let budget = self.budget;
        let mut inferred_type = None;
        budget.for_each_field(message, |tag, _| {
            inferred_type = inferred_type.or((2..=8).contains(&tag).then(|| i64::from(tag) - 1));
            Ok(())
        })?;
        // The value of attribute type `n` is in field `n + 1`. The oldest files give no type, so it is inferred from
        // the field.
        let attribute_type =
            budget.last_int(message, 20)?.filter(|&attribute_type| attribute_type != 0).or(inferred_type);
        let read_values = |wire: WireType| {
            let mut values = Vec::new();
            let tag = attribute_type.unwrap_or(0) as u32 + 1;
            wire::for_each_field(message, |field_tag, field| match field {
                _ if field_tag != tag => Ok(()),
                WireField::Bytes(packed) => {
                    budget.spend(16 * packed.len())?;
                    wire::for_each_value(field, wire, |value| values.push(value))
                }
                WireField::Number(..) => wire::for_each_value(field, wire, |value| values.push(value)),
            })?;
            Ok::<_, Error>(values)
        };
        let float = |bits: u64| f32::from_bits(bits as u32);
        Ok(match attribute_type {
            Some(1) => Attribute::Float(read_values(WireType::ThirtyTwoBit)?.pop().map_or(0.0, float)),
            Some(2) => Attribute::Int(read_values(WireType::Varint)?.pop().unwrap_or(0) as i64),
            Some(3) => Attribute::Text(budget.text(message, 4)?.to_owned()),
            Some(4) => {
                let proto = OnnxTensor::new(budget.last_bytes(message, 5)?.unwrap_or_default())?;
                self.tensor(&proto)?.map_or(Attribute::Other, Attribute::Tensor)
            }
            Some(6) => Attribute::Floats(read_values(WireType::ThirtyTwoBit)?.into_iter().map(float).collect()),
            Some(7) => Attribute::Ints(read_values(WireType::Varint)?.into_iter().map(|value| value as i64).collect()),
            Some(8) => {
                let mut texts = Vec::new();
                budget.for_each_bytes(message, 9, |text| budget.name(text).map(|text| texts.push(text.to_owned())))?;
                Attribute::Texts(texts)
            }
            _ => Attribute::Other,
        })
    }
}
