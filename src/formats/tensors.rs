//! Host tensors in files.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use super::floats::Float8;
use super::npz::{self, NpzReader};
use super::safetensors::{self, SafetensorsReader, StoredTensor};
use super::{TENSOR_FORMATS, has_extension, npy, replace_file, tensor_proto};
use crate::base::{DType, Error, HostTensor, Result, SharedSort, shape, zeroed_bytes};
use crate::graph::Port;

impl HostTensor {
    /// Reads a `.npy` file, or the tensor `key` of a safetensors or `.npz` file. If that has only one tensor, any `key`
    /// will do. The format is detected from the contents. Integer types that Refrain lacks are read as `i64`, and 8-bit
    /// floats as `f32`.
    ///
    /// A `TensorProto` has no magic number, so a file is read as one if its name ends in `.pb`. It may be TensorFlow's
    /// or ONNX's.
    pub fn load(path: impl AsRef<Path>, key: &str) -> Result<Self> {
        let path = path.as_ref();
        if is_proto(path) {
            return tensor_proto::read(path);
        }
        if starts_with(path, &[npy::MAGIC])? {
            return npy::read(path);
        }
        if starts_with(path, &npz::MAGICS)? {
            let reader = NpzReader::open(path)?;
            return Ok(reader.read(&[choose_key(path, &Vec::from_iter(reader.keys()), key)?])?.remove(0));
        }
        let reader = open_safetensors(path)?;
        let key = reader.aliases.get(key).filter(|_| !reader.tensors.contains_key(key)).map_or(key, String::as_str);
        let key = choose_key(path, &Vec::from_iter(reader.tensors.keys().map(String::as_str)), key)?;
        read_tensor(path, &reader, key)
    }

    /// Reads every tensor of a safetensors or `.npz` file.
    pub fn load_all(path: impl AsRef<Path>) -> Result<BTreeMap<String, Self>> {
        Self::load_some(path, |_| true)
    }

    /// Reads the tensors of a safetensors or `.npz` file whose keys `accept` returns true for.
    pub fn load_some(path: impl AsRef<Path>, accept: impl Fn(&str) -> bool) -> Result<BTreeMap<String, Self>> {
        let path = path.as_ref();
        if is_proto(path) || starts_with(path, &[npy::MAGIC])? {
            return Err(invalid(path, "a .npy or .pb file does not name its tensor".to_owned()));
        }
        if starts_with(path, &npz::MAGICS)? {
            let reader = NpzReader::open(path)?;
            let keys = Vec::from_iter(reader.keys().filter(|key| accept(key)));
            return Ok(keys.iter().map(|&key| key.to_owned()).zip(reader.read(&keys)?).collect());
        }
        let reader = open_safetensors(path)?;
        reader
            .tensors
            .keys()
            .filter(|key| accept(key))
            .map(|key| Ok((key.clone(), read_tensor(path, &reader, key)?)))
            .collect()
    }

    /// Writes a safetensors file, which is replaced atomically. [`Engine::load`](crate::Engine::load) takes it as
    /// another program's file, which has to hold every parameter.
    pub fn save_all(path: impl AsRef<Path>, tensors: &BTreeMap<String, Self>) -> Result<()> {
        let path = path.as_ref();
        let mut tensors = Vec::from_iter(tensors);
        let failed = |error| Error::io("write", path, &error);
        if tensors.iter().any(|(key, _)| *key == safetensors::METADATA_KEY) {
            return Err(failed(std::io::Error::other(format!(
                "the key {:?} is the format's own",
                safetensors::METADATA_KEY
            ))));
        }
        // Larger element types come first, so that every tensor is aligned for readers that memory-map the file.
        tensors.order_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
        let port = |(key, tensor): &(&String, &Self)| Port {
            name: (*key).clone(),
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
        };
        let header = safetensors::header(tensors.iter().map(port).collect::<Vec<_>>().iter(), None, &BTreeMap::new())
            .map_err(failed)?;
        let mut parts = [&header[..]].into_iter().chain(tensors.iter().map(|(_, tensor)| tensor.bytes()));
        replace_file(path, |file| parts.try_for_each(|bytes| file.write_all(bytes)).map_err(failed))
    }
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::InvalidFile { path: path.to_owned(), reason }
}

fn is_proto(path: &Path) -> bool {
    has_extension(path, "pb")
}

/// `key` if it is among a file's `keys`, or else the only one of them.
fn choose_key<'a>(path: &Path, keys: &[&'a str], key: &str) -> Result<&'a str> {
    let found = keys.iter().copied().find(|&own| own == key || keys.len() == 1);
    found.ok_or_else(|| {
        invalid(path, format!("it has no tensor {key:?}; its keys start with {:?}", &keys[..keys.len().min(8)]))
    })
}

/// Whether the file starts with one of `magics`. The length of a safetensors header may look like a zip archive's.
fn starts_with(path: &Path, magics: &[&[u8]]) -> Result<bool> {
    let mut start = Vec::new();
    let read = super::open_regular(path)?.take(9).read_to_end(&mut start);
    read.map_err(|error| Error::io("read", path, &error))?;
    Ok(magics.iter().any(|magic| start.starts_with(magic)) && start.get(4..) != Some(b"\0\0\0\0{"))
}

fn open_safetensors(path: &Path) -> Result<Arc<SafetensorsReader>> {
    SafetensorsReader::open(path).map(Arc::new).map_err(|error| match error {
        Error::InvalidCheckpoint { reason, .. } => {
            invalid(path, format!("it is no .npy file; {reason}. {TENSOR_FORMATS}"))
        }
        other => other,
    })
}

fn read_tensor(path: &Path, reader: &Arc<SafetensorsReader>, key: &str) -> Result<HostTensor> {
    let tensor = StoredTensor::new(reader, key);
    let info = tensor.info();
    let refused = |reason| invalid(path, format!("in {key:?}, {reason}"));
    if !shape::is_legal(&info.shape) {
        return Err(refused(format!(
            "the shape passes 2^{} elements or {} axes",
            shape::POSITION_BITS,
            shape::MAX_RANK
        )));
    }
    let bytes = tensor.raw_bytes()?;
    let name = tensor.dtype_name();
    let (dtype, bytes) = match (tensor.dtype(), Float8::of(info.dtype)) {
        (Some(dtype), _) => (dtype, bytes),
        (None, Some(float8)) => {
            let mut wide = zeroed_bytes(bytes.len() * DType::F32.size())?;
            float8.convert(&bytes, DType::F32, &mut wide).map_err(|overflow| refused(overflow.to_string()))?;
            (DType::F32, wide)
        }
        (None, None) if name.starts_with(['I', 'U']) => {
            let wide = super::widen_to_i64(&bytes, info.dtype.bitsize() / 8, name.starts_with('I'))?;
            (DType::I64, wide.map_err(refused)?)
        }
        (None, None) => return Err(refused(format!("the type {name} is not one of Refrain's"))),
    };
    Ok(HostTensor::from_bytes(dtype, &info.shape, bytes))
}
