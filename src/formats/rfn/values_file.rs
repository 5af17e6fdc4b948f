//! Long lists of values in a safetensors file beside a `.rfn` file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Write;
use std::path::{Component, Path};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::syntax::{Parsed, Token};
use crate::base::{DType, Error, HostTensor, Result, zeroed_bytes};
use crate::formats::replace_file;
use crate::formats::safetensors::{self, METADATA_KEY, ReadError, SafetensorsReader, StoredTensor};
use crate::graph::{Init, NodeId, Op, Port, Trace};

/// The longest list of values that stays in the text.
pub(super) const SHORT_ELEMENTS: usize = 1024;

/// What a list of values belongs to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum ValuesOwner {
    Variable(usize),
    Constant(NodeId),
}

/// The file that is to be written.
pub(super) struct ValuesFile {
    /// It holds a hash of the contents. So saving a graph again never changes the file that its old text names.
    name: String,
    header: Vec<u8>,
    tensors: Vec<HostTensor>,
    keys: HashMap<ValuesOwner, String>,
}

impl ValuesFile {
    /// The file for the graph at `path`.
    pub fn new(trace: &Trace, path: &Path) -> Result<Self> {
        let variables = trace.variables.iter().enumerate().filter_map(|(number, variable)| match &variable.init {
            Init::Values(values) => Some((ValuesOwner::Variable(number), variable.port.clone(), values)),
            _ => None,
        });
        let constants = trace.dag.ids().filter_map(|id| {
            let node = &trace.dag[id];
            let Op::Constant(values) = &node.op else { return None };
            let port = Port { name: format!("constant.{}", id.index()), dtype: node.dtype, shape: node.shape.clone() };
            Some((ValuesOwner::Constant(id), port, values))
        });
        let mut taken = HashSet::from([METADATA_KEY.to_owned()]);
        let (mut ports, mut tensors, mut keys) = (Vec::new(), Vec::new(), HashMap::new());
        for (owner, mut port, values) in variables.chain(constants).filter(|(.., values)| values.len() > SHORT_ELEMENTS)
        {
            while !taken.insert(port.name.clone()) {
                port.name.push('_');
            }
            keys.insert(owner, port.name.clone());
            tensors.push(in_type(values, port.dtype));
            ports.push(port);
        }
        let header = safetensors::header(ports.iter(), None, &BTreeMap::new());
        let header = header.map_err(|error| Error::io("write", path, &error))?;
        let contents = [&header[..]].into_iter().chain(tensors.iter().map(HostTensor::bytes));
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        Ok(Self { name: format!("{stem}.{:016x}.safetensors", short_hash(contents)), header, tensors, keys })
    }

    /// The settings of a statement that takes its values from the file, unless they are too few for that.
    pub fn settings(&self, owner: ValuesOwner) -> Option<String> {
        self.keys.get(&owner).map(|key| format!(" file={:?} key={key:?}", self.name))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        if self.tensors.is_empty() {
            return Ok(());
        }
        let path = folder.join(&self.name);
        let mut contents = [&self.header[..]].into_iter().chain(self.tensors.iter().map(HostTensor::bytes));
        replace_file(&path, |file| {
            contents.try_for_each(|bytes| file.write_all(bytes)).map_err(|error| Error::io("write", &path, &error))
        })
    }
}

pub(super) fn in_type(values: &HostTensor, dtype: DType) -> HostTensor {
    if values.dtype() == dtype { values.clone() } else { HostTensor::collect(dtype, values.values()) }
}

/// The first 64 bits of the SHA-256 of `parts`, one after another.
pub(super) fn short_hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let digest = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    digest[..8].iter().fold(0, |all, &byte| all << 8 | u64::from(byte))
}

/// The files that a graph's statements name, each opened once.
pub(super) struct ValuesReader<'a> {
    /// That of the graph's file. Text that is parsed has none.
    folder: Option<&'a Path>,
    files: HashMap<String, Arc<SafetensorsReader>>,
    /// The files and keys that have been read. Each counts once, so a graph takes no more memory than its files hold.
    read: HashMap<(String, String, DType), HostTensor>,
}

impl<'a> ValuesReader<'a> {
    pub fn new(folder: Option<&'a Path>) -> Self {
        Self { folder, files: HashMap::new(), read: HashMap::new() }
    }

    /// The elements that the settings `file=` and `key=` name.
    pub fn read(&mut self, file: Token<'_>, key: Token<'_>, dtype: DType, shape: &[usize]) -> Parsed<HostTensor> {
        let (name, wanted) = (file.string()?, key.string()?);
        let reader = self.open(file, &name)?;
        if !reader.tensors.contains_key(&wanted) {
            return Err(key.error(format!("{name:?} has no such tensor")));
        }
        let stored = StoredTensor::new(&reader, &wanted);
        if stored.shape() != shape || !(stored.dtype() == Some(dtype) || stored.is_float() && dtype.is_float()) {
            let found = format!("{}{:?}", stored.dtype_name(), stored.shape());
            return Err(key.error(format!("it is {found} in the file, and not {dtype}{shape:?}")));
        }
        let identity = (name, wanted, dtype);
        if let Some(values) = self.read.get(&identity) {
            return Ok(values.clone());
        }
        let count = shape.iter().product();
        let mut bytes = zeroed_bytes(count * dtype.size()).map_err(|error| key.error(error.to_string()))?;
        stored.read(0, dtype, &mut bytes).map_err(|error| match error {
            ReadError::File(error) => file.error(error.to_string()),
            ReadError::Overflow(_) => key.error(format!("one of its values is too large for {dtype}")),
        })?;
        Ok(self.read.entry(identity).or_insert(HostTensor::from_bytes(dtype, &[count], bytes)).clone())
    }

    fn open(&mut self, token: Token<'_>, name: &str) -> Parsed<Arc<SafetensorsReader>> {
        if let Some(reader) = self.files.get(name) {
            return Ok(reader.clone());
        }
        let folder =
            self.folder.ok_or_else(|| token.error("only a graph that is loaded from a file has files beside it"))?;
        if !matches!(Vec::from_iter(Path::new(name).components())[..], [Component::Normal(_)]) {
            return Err(token.error("expected the name of a file in the graph's own folder"));
        }
        let reader = SafetensorsReader::open(&folder.join(name)).map_err(|error| token.error(error.to_string()))?;
        Ok(self.files.entry(name.to_owned()).or_insert(Arc::new(reader)).clone())
    }
}
