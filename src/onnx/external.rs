//! ONNX's external data: tensors whose elements lie in other files of the model's folder.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use crate::base::{DType, Error, HostTensor, Result, shape, zeroed_bytes};
use crate::formats::onnx_tensor::ExternalData;
use crate::formats::wire::malformed;
use crate::formats::{folder_of, open_regular};

/// Tensors may overlap in a file, but together they may take at most this many times its size.
const MAX_SHARING: u64 = 2;

pub(super) struct ExternalDataReader {
    /// The model's folder, as the caller named it.
    folder: PathBuf,
    /// Where external files may lie: `folder` with its symbolic links resolved, and the folder of the model file's own
    /// link target. For a model in Hugging Face's cache, also that cache's folders of blobs.
    allowed_folders: Vec<PathBuf>,
    /// How many bytes have been read from each file.
    bytes_read: HashMap<PathBuf, u64>,
}

impl ExternalDataReader {
    pub fn new(model: &Path) -> Self {
        let folder = folder_of(model);
        let resolved = folder.canonicalize().ok();
        let linked = model.canonicalize().ok().and_then(|model| model.parent().map(Path::to_owned));
        // A snapshot's links lead to `blobs/` in its repository's folder, or to `blobs/xx/` in the folder above that.
        let above = resolved.iter().flat_map(|resolved| resolved.ancestors().skip(1));
        let mut stores: Vec<_> = above.map(|ancestor| ancestor.join("blobs")).collect();
        let is_in_store = |linked: &PathBuf| stores.iter().any(|store| linked.starts_with(store));
        if linked == resolved || !linked.as_ref().is_some_and(is_in_store) {
            stores.clear();
        }
        Self {
            folder: folder.to_owned(),
            allowed_folders: resolved.into_iter().chain(linked).chain(stores).collect(),
            bytes_read: HashMap::new(),
        }
    }

    pub fn read(&mut self, external: ExternalData<'_>, dtype: DType, shape: &[usize]) -> Result<HostTensor> {
        let name = String::from_utf8_lossy(&external.location[..external.location.len().min(4096)]);
        let outside = || malformed(format!("the external file {name:?} is not inside the model's folder"));
        let failed = |error: std::io::Error| malformed(format!("the external file {name:?} cannot be read: {error}"));
        let number = |text: &[u8]| {
            let number = str::from_utf8(text).ok().and_then(|text| text.parse::<u64>().ok());
            number.ok_or_else(|| malformed("the offset or the length of its external data is no number"))
        };
        if !Path::new(&*name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let path = self.folder.join(&*name).canonicalize().map_err(failed)?;
        if !self.allowed_folders.iter().any(|allowed| path.starts_with(allowed)) {
            return Err(outside());
        }
        let mut file = open_regular(&path).map_err(|error| match error {
            Error::InvalidFile { .. } => malformed(format!("the external file {name:?} is not a regular file")),
            other => other,
        })?;
        let size = file.metadata().map_err(failed)?.len();
        let len = (shape::count(shape) * dtype.size()) as u64;
        let offset = external.offset.map_or(Ok(0), number)?;
        let stated_len = external.length.map_or(Ok(len), number)?;
        if stated_len != len {
            return Err(malformed(format!(
                "{dtype}{shape:?} takes {len} bytes, and its external data has {stated_len}"
            )));
        }
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(malformed(format!("{len} bytes from {offset} pass the end of {name:?}, which has {size}")));
        }
        let bytes_read = self.bytes_read.entry(path).or_default();
        *bytes_read += len;
        if *bytes_read > size.saturating_mul(MAX_SHARING) {
            return Err(malformed(format!("the tensors take more than {MAX_SHARING} times the bytes of {name:?}")));
        }
        let mut bytes = zeroed_bytes(len as usize)?;
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(failed)?;
        Ok(HostTensor::from_bytes(dtype, shape, bytes))
    }
}
