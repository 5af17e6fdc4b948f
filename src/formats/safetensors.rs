//! Checkpoints as safetensors files: a length, a JSON header, and the tensors' bytes.
//!
//! Tensors are streamed one at a time. The header is checked against the file's real size before any memory is
//! allocated for the sizes that it claims.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use crate::base::{DType, Error, Result, zeroed_bytes};
use crate::graph::Port;

const _: () = assert!(cfg!(target_endian = "little"), "safetensors files are little-endian, and are read as they are");

/// The version of Refrain's checkpoint conventions. Every later Refrain has to read every earlier version.
const VERSION: u32 = 1;
const VERSION_KEY: &str = "refrain.version";
/// Whether the file holds all variables of the engine that saved it.
const COMPLETE_KEY: &str = "refrain.complete";
/// The header key that the format reserves for metadata. No tensor can have this name.
pub(crate) const METADATA_KEY: &str = "__metadata__";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::BF16, Dtype::BF16),
    (DType::F16, Dtype::F16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// The length prefix and the JSON header of a file whose tensors follow in the order of `ports`. The bytes are
/// deterministic.
pub(crate) fn header<'a>(ports: impl Iterator<Item = &'a Port>, is_complete: bool) -> io::Result<Vec<u8>> {
    // Hugging Face's loaders ask for a `format`.
    let metadata = json!({ "format": "pt", COMPLETE_KEY: is_complete.to_string(), VERSION_KEY: VERSION.to_string() });
    let mut entries = BTreeMap::from([(METADATA_KEY, metadata)]);
    let mut end = 0;
    for port in ports {
        let dtype = DTYPES.iter().find(|(ours, _)| *ours == port.dtype).map(|(_, theirs)| theirs);
        entries.insert(
            &port.name,
            json!({ "data_offsets": [end, end + port.bytes()], "dtype": dtype, "shape": port.shape[..] }),
        );
        end += port.bytes();
    }
    let mut text = serde_json::to_vec(&entries)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() as u64 > MAX_HEADER_BYTES {
        return Err(io::Error::other(format!("its header would pass the format's limit of {MAX_HEADER_BYTES} bytes")));
    }
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

/// A tensor that was read from a file.
pub(crate) struct Entry {
    /// The error is the name of an unsupported type.
    pub dtype: Result<DType, String>,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub(crate) struct SafetensorsReader {
    path: PathBuf,
    file: File,
    data_start: u64,
    pub tensors: BTreeMap<String, TensorInfo>,
    /// `None` if Refrain did not write the file.
    pub is_complete: Option<bool>,
}

impl SafetensorsReader {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error: io::Error| Error::io("read", path, &error);
        let invalid = |reason: String| Error::InvalidCheckpoint { path: path.to_owned(), reason };
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(invalid("it is not a regular file".to_owned()));
        }
        let mut file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        let mut start = [0; 8];
        if size < 8 {
            return Err(invalid(format!("it has only {size} bytes")));
        }
        file.read_exact(&mut start).map_err(failed)?;
        let header_bytes = u64::from_le_bytes(start);
        if header_bytes > MAX_HEADER_BYTES.min(size - 8) {
            return Err(invalid(match &start {
                [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
                    "it looks like a `torch.save` file; convert it with `safetensors.torch.save_file`".to_owned()
                }
                b"version " => "it looks like a Git LFS pointer; fetch the file with `git lfs pull`".to_owned(),
                _ => format!(
                    "it claims a header of {header_bytes} bytes in {size}, so it is cut short or no safetensors file"
                ),
            }));
        }
        let mut text = zeroed_bytes(header_bytes as usize)?;
        file.read_exact(&mut text).map_err(failed)?;
        let header: Metadata =
            serde_json::from_slice(&text).map_err(|error| invalid(format!("its header is wrong: {error}")))?;
        let claimed = header.data_len() as u64;
        let present = size - 8 - header_bytes;
        if claimed != present {
            let verdict = if claimed > present { "is cut short" } else { "has stray bytes" };
            return Err(invalid(format!(
                "it {verdict}: its header claims {claimed} bytes of tensors, and {present} follow"
            )));
        }

        let metadata_value = |key: &str| header.metadata().as_ref().and_then(|notes| notes.get(key));
        if let Some(version) = metadata_value(VERSION_KEY)
            .filter(|version| !version.parse().is_ok_and(|number| (1..=VERSION).contains(&number)))
        {
            let library = format!("the checkpoint {}", path.display());
            let needed = format!("at most {VERSION}, or a newer Refrain,");
            return Err(Error::VersionMismatch { library, found: format!("{version:?}"), needed });
        }
        let is_complete = metadata_value(VERSION_KEY)
            .map(|_| metadata_value(COMPLETE_KEY).is_none_or(|complete| complete != "false"));
        let tensors = header.tensors().into_iter().map(|(key, info)| (key, info.clone())).collect();
        Ok(Self { path: path.to_owned(), file, data_start: 8 + header_bytes, tensors, is_complete })
    }

    pub fn read(&self, info: &TensorInfo) -> Result<Entry> {
        let (start, end) = info.data_offsets;
        let mut file = &self.file;
        let mut bytes = zeroed_bytes(end - start)?;
        let read = file.seek(SeekFrom::Start(self.data_start + start as u64)).and_then(|_| file.read_exact(&mut bytes));
        read.map_err(|error| Error::io("read", &self.path, &error))?;
        if info.dtype == Dtype::BOOL {
            bytes.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
        }
        let dtype = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype).map(|&(ours, _)| ours);
        Ok(Entry { dtype: dtype.ok_or_else(|| info.dtype.to_string()), shape: info.shape.clone(), bytes })
    }
}
