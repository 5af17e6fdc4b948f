//! Reads the messages of an ONNX file, within limits, and notes all that Refrain lacks for it.
//!
//! Nothing here recurses: a graph inside an attribute is never opened, since no operator takes one.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use prost::encoding::WireType;

use super::external::Folder;
use super::file::{Attribute, File, Initializer, Mark, Node, Part, ValueId};
use super::{Input, Size, ops, provenance};
use crate::base::{Error, HostTensor, Printable, Result, Site, shape};
use crate::formats::onnx_tensor::{self, Stored, entry};
use crate::formats::read_file;
use crate::formats::wire::{self, Field, malformed};

const MAX_NODES: usize = 1 << 17;
const MAX_VALUES: usize = 1 << 19;
const MAX_NAME_BYTES: usize = 4096;
/// For all but the elements of tensors. A field counts as [`FIELD_BYTES`], and text and lists as what they hold.
const MAX_STRUCTURE_BYTES: usize = 256 << 20;
const FIELD_BYTES: usize = 48;
/// How many missing things are listed.
const MAX_MISSING: usize = 1000;

pub(super) fn read(path: &Path) -> Result<File> {
    let bytes = read_file(path, wire::MAX_BYTES)?;
    let budget = Budget(Cell::new(0));
    let mut reader = Reader {
        file: File::new(path),
        budget: &budget,
        folder: Folder::of(path),
        ids: HashMap::new(),
        marks: HashMap::new(),
        missing: BTreeMap::new(),
    };
    reader.model(&bytes).map_err(|error| match error {
        Error::InvalidProto { .. } if bytes.starts_with(b"version https://git-lfs") => {
            reader.file.invalid("it is a Git LFS pointer; fetch the model with `git lfs pull`")
        }
        Error::InvalidProto { reason, .. } => reader.file.invalid(format!("it is no whole ONNX model: {reason}")),
        other => other,
    })?;
    if reader.missing.is_empty() {
        return Ok(reader.file);
    }
    let missing = reader.missing.into_iter().map(|(what, count)| match count {
        1 => what,
        _ => format!("{what} ({count} times)"),
    });
    Err(Error::Unsupported { path: path.to_owned(), missing: missing.collect() })
}

struct Budget(Cell<usize>);

struct Reader<'b> {
    file: File,
    budget: &'b Budget,
    folder: Folder,
    ids: HashMap<Arc<str>, ValueId>,
    marks: HashMap<ValueId, Mark>,
    missing: BTreeMap<String, usize>,
}

impl Budget {
    fn spend(&self, bytes: usize) -> Result<()> {
        if self.0.replace(self.0.get() + bytes) + bytes > MAX_STRUCTURE_BYTES {
            return Err(malformed(format!("its structure passes the limit of {} MiB", MAX_STRUCTURE_BYTES >> 20)));
        }
        Ok(())
    }

    fn fields<'a>(&self, message: &'a [u8], mut visit: impl FnMut(u32, Field<'a>) -> Result<()>) -> Result<()> {
        wire::fields(message, |tag, field| self.spend(FIELD_BYTES).and_then(|()| visit(tag, field)))
    }

    /// Passes `visit` each field with this number that holds text or a message.
    fn each<'a>(&self, message: &'a [u8], number: u32, mut visit: impl FnMut(&'a [u8]) -> Result<()>) -> Result<()> {
        wire::fields(message, |tag, field| match field {
            Field::Bytes(bytes) if tag == number => self.spend(FIELD_BYTES).and_then(|()| visit(bytes)),
            _ => Ok(()),
        })
    }

    /// The last of them, which is the one that counts.
    fn last<'a>(&self, message: &'a [u8], number: u32) -> Result<Option<&'a [u8]>> {
        let mut last = None;
        self.each(message, number, |bytes| Ok(_ = last.replace(bytes)))?;
        Ok(last)
    }

    fn number(&self, message: &[u8], number: u32) -> Result<Option<i64>> {
        let mut last = None;
        self.fields(message, |tag, field| {
            if let (true, Field::Number(WireType::Varint, value)) = (tag == number, field) {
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

    fn text<'a>(&self, message: &'a [u8], number: u32) -> Result<&'a str> {
        self.name(self.last(message, number)?.unwrap_or_default())
    }
}

fn is_standard(domain: &str) -> bool {
    ["", "ai.onnx"].contains(&domain)
}

impl Reader<'_> {
    /// Notes something that Refrain lacks. Reading goes on, so that one error can list it all.
    fn lacks(&mut self, what: String) -> Result<()> {
        self.budget.spend(what.len())?;
        let is_listed = self.missing.len() < MAX_MISSING || self.missing.contains_key(&what);
        *self.missing.entry(if is_listed { what } else { "yet more".to_owned() }).or_default() += 1;
        Ok(())
    }

    fn id(&mut self, name: &str) -> Result<ValueId> {
        if let Some(&id) = self.ids.get(name) {
            return Ok(id);
        }
        if self.ids.len() == MAX_VALUES {
            return Err(self.file.invalid(format!("it passes the limit of {MAX_VALUES} named tensors")));
        }
        let name = Arc::<str>::from(name);
        self.ids.insert(name.clone(), self.file.names.len());
        self.file.names.push(name);
        Ok(self.ids.len() - 1)
    }

    /// A `ModelProto`.
    fn model(&mut self, message: &[u8]) -> Result<()> {
        let budget = self.budget;
        let mut opset = None;
        let version = budget.number(message, 1)?;
        let graph = budget.last(message, 7)?.ok_or_else(|| malformed("it has no graph"))?;
        budget.each(message, 8, |import| {
            if is_standard(budget.text(import, 1)?) {
                opset = budget.number(import, 2)?;
            }
            Ok(())
        })?;
        // Files from before version 3 name no opset.
        self.file.opset = opset.or(version.filter(|&version| version < 3).map(|_| 1)).unwrap_or(0);
        self.graph(graph)?;
        if self.file.opset < 1 && (self.missing.is_empty() || !self.file.nodes.is_empty()) {
            return Err(malformed("it names no opset"));
        }
        Ok(())
    }

    /// A `GraphProto`.
    fn graph(&mut self, message: &[u8]) -> Result<()> {
        let budget = self.budget;
        let mut count = 0;
        let mut initialized = HashSet::new();
        budget.fields(message, |tag, field| match (tag, field) {
            (1, Field::Bytes(_)) if count == MAX_NODES => {
                Err(self.file.invalid(format!("it passes the limit of {MAX_NODES} nodes")))
            }
            (1, Field::Bytes(node)) => {
                count += 1;
                self.node(count, node)
            }
            (11 | 13, Field::Bytes(info)) => self.mark(info),
            (12, Field::Bytes(info)) => self.id(budget.text(info, 1)?).map(|id| self.file.outputs.push(id)),
            (15, Field::Bytes(_)) => self.lacks("sparse initializers".to_owned()),
            _ => Ok(()),
        })?;
        budget.each(message, 5, |initializer| {
            let stored = Stored::new(initializer)?;
            let value = self.id(budget.name(stored.name)?)?;
            if !initialized.insert(value) {
                return Err(self.file.invalid(format!("two initializers are named {:?}", self.file.names[value])));
            }
            if let Some(tensor) = self.tensor(&stored)? {
                let mark = self.marks.get(&value).copied();
                self.file.initializers.push(Initializer { value, tensor, mark, part: Part::Constant });
            }
            Ok(())
        })?;
        budget.each(message, 11, |info| match self.id(budget.text(info, 1)?)? {
            value if initialized.contains(&value) => Ok(()),
            value => self.input(value, info),
        })
    }

    /// Takes what PyTorch's exporter has noted in a `ValueInfoProto`.
    fn mark(&mut self, info: &[u8]) -> Result<()> {
        let budget = self.budget;
        let mut notes = Vec::new();
        budget.each(info, 4, |pair| entry(pair).map(|pair| notes.push(pair)))?;
        if let Some(mark) = provenance::mark(&notes) {
            let value = self.id(budget.text(info, 1)?)?;
            self.marks.insert(value, mark);
        }
        Ok(())
    }

    /// The `ValueInfoProto` of an input.
    fn input(&mut self, value: ValueId, info: &[u8]) -> Result<()> {
        let budget = self.budget;
        let name = self.file.names[value].clone();
        let Some(kind) = budget.last(budget.last(info, 2)?.unwrap_or_default(), 1)? else {
            return self.lacks("an input that is no dense tensor".to_owned());
        };
        let dtype = match onnx_tensor::dtype(budget.number(kind, 1)?.unwrap_or(0)) {
            Ok(dtype) => dtype,
            Err(what) => return self.lacks(what),
        };
        let listed = budget.last(kind, 2)?;
        let mut sizes = Vec::new();
        budget.each(listed.unwrap_or_default(), 1, |axis| {
            if sizes.len() == shape::MAX_RANK {
                return Err(self.file.invalid(format!("input {name:?} passes the limit of {} axes", shape::MAX_RANK)));
            }
            sizes.push(match (budget.number(axis, 1)?.map(usize::try_from), budget.text(axis, 2)?) {
                (Some(Ok(size)), _) => Size::Fixed(size),
                (_, "" | "?") => Size::Named(budget.spend(name.len()).map(|()| format!("{name}:{}", sizes.len()))?),
                (_, symbol) => Size::Named(symbol.to_owned()),
            });
            Ok(())
        })?;
        let input = Input { name: name.to_string(), dtype, shape: listed.map(|_| sizes), decides_shapes: false };
        self.file.inputs.push((value, input));
        Ok(())
    }

    /// The elements of a tensor, unless its type is missing.
    fn tensor(&mut self, stored: &Stored<'_>) -> Result<Option<HostTensor>> {
        let read = match (onnx_tensor::dtype(stored.code), stored.elsewhere) {
            (Err(what), _) => return self.lacks(what).map(|()| None),
            (Ok(dtype), Some(place)) => self.folder.read(place, dtype, &stored.shape),
            (Ok(_), None) => stored.decode(),
        };
        read.map(Some).map_err(|error| match error {
            Error::InvalidProto { reason, .. } => {
                let name = String::from_utf8_lossy(&stored.name[..stored.name.len().min(MAX_NAME_BYTES)]);
                self.file.invalid(format!("in the tensor {name:?}, {reason}"))
            }
            other => other,
        })
    }

    /// A `NodeProto`.
    fn node(&mut self, number: usize, message: &[u8]) -> Result<()> {
        let budget = self.budget;
        let kind = budget.text(message, 4)?;
        let domain = budget.text(message, 7)?;
        let Some(operator) = ops::find(kind).filter(|_| is_standard(domain)) else {
            let owner = if is_standard(domain) { String::new() } else { format!(" of {}", Printable(domain)) };
            return self.lacks(format!("the operator {}{owner}", Printable(kind)));
        };
        let name = budget.text(message, 3)?;
        let mut links = [Vec::new(), Vec::new()];
        let mut notes = Vec::new();
        for (tag, links) in (1..).zip(&mut links) {
            budget.each(message, tag, |link| {
                let link = Some(budget.name(link)?).filter(|link| !link.is_empty());
                link.map(|link| self.id(link)).transpose().map(|link| links.push(link))
            })?;
        }
        budget.each(message, 9, |pair| entry(pair).map(|pair| notes.push(pair)))?;
        for parameter in provenance::parameters(&notes) {
            budget.spend(FIELD_BYTES + parameter.len())?;
            self.file.noted_parameters.insert(parameter.to_owned());
        }
        let [inputs, outputs] = links;
        let scope = provenance::scope(name, &notes);
        let site = provenance::site(&notes).unwrap_or_else(|| Site::new(self.file.site.file().into(), number as u32));
        let stop = provenance::stop(&notes);
        let mut node = Node {
            number,
            name: name.to_owned(),
            operator,
            inputs,
            outputs,
            attributes: Vec::new(),
            scope,
            site,
            stop,
        };
        budget.each(message, 5, |attribute| {
            let key = budget.text(attribute, 1)?;
            match operator.attributes.iter().find(|own| **own == key) {
                None => self.lacks(format!("the attribute {} of {kind}", Printable(key)))?,
                Some(_) if node.attribute(key).is_some() => {
                    return Err(self.file.invalid(format!("{} has the attribute {key} twice", node.title())));
                }
                Some(key) => node.attributes.push((key, self.attribute(attribute)?)),
            }
            Ok(())
        })?;
        ops::lacking(&node, self.file.opset).into_iter().try_for_each(|what| self.lacks(what))?;
        self.file.nodes.push(node);
        Ok(())
    }

    /// The value of an `AttributeProto`.
    fn attribute(&mut self, message: &[u8]) -> Result<Attribute> {
        let budget = self.budget;
        let mut held = None;
        budget.fields(message, |tag, _| {
            held = held.or((2..=8).contains(&tag).then(|| i64::from(tag) - 1));
            Ok(())
        })?;
        // The field of a kind has the next number. The oldest files give no kind.
        let kind = budget.number(message, 20)?.filter(|&kind| kind != 0).or(held);
        let listed = |wire: WireType| {
            let mut all = Vec::new();
            let tag = kind.unwrap_or(0) as u32 + 1;
            wire::fields(message, |own, field| match field {
                _ if own != tag => Ok(()),
                Field::Bytes(packed) => {
                    budget.spend(16 * packed.len())?;
                    wire::values(field, wire, |value| all.push(value))
                }
                Field::Number(..) => wire::values(field, wire, |value| all.push(value)),
            })?;
            Ok::<_, Error>(all)
        };
        let float = |bits: u64| f32::from_bits(bits as u32);
        Ok(match kind {
            Some(1) => Attribute::Float(listed(WireType::ThirtyTwoBit)?.pop().map_or(0.0, float)),
            Some(2) => Attribute::Int(listed(WireType::Varint)?.pop().unwrap_or(0) as i64),
            Some(3) => Attribute::Text(budget.text(message, 4)?.to_owned()),
            Some(4) => {
                let stored = Stored::new(budget.last(message, 5)?.unwrap_or_default())?;
                self.tensor(&stored)?.map_or(Attribute::Other, Attribute::Tensor)
            }
            Some(6) => Attribute::Floats(listed(WireType::ThirtyTwoBit)?.into_iter().map(float).collect()),
            Some(7) => Attribute::Ints(listed(WireType::Varint)?.into_iter().map(|value| value as i64).collect()),
            _ => Attribute::Other,
        })
    }
}
