//! Tensors whose elements lie in other files of the model's folder.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use crate::base::{DType, Error, HostTensor, Result, shape, zeroed_bytes};
use crate::formats::onnx_tensor::Elsewhere;
use crate::formats::open_regular;
use crate::formats::wire::malformed;

/// Tensors may share bytes, but all together take at most this many times their file.
const MAX_SHARING: u64 = 2;

pub(super) struct Folder {
    given: PathBuf,
    /// That folder without links, and the one that the model really is in. They differ in a cache of linked files.
    real: Vec<PathBuf>,
    /// The bytes that were read of each file.
    taken: HashMap<PathBuf, u64>,
}

impl Folder {
    pub fn of(model: &Path) -> Self {
        let given = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let linked = model.canonicalize().ok().and_then(|model| model.parent().map(Path::to_owned));
        Self {
            given: given.to_owned(),
            real: given.canonicalize().into_iter().chain(linked).collect(),
            taken: HashMap::new(),
        }
    }

    pub fn read(&mut self, place: Elsewhere<'_>, dtype: DType, shape: &[usize]) -> Result<HostTensor> {
        let name = String::from_utf8_lossy(&place.location[..place.location.len().min(4096)]);
        let outside = || malformed(format!("the external file {name:?} is not inside the model's folder"));
        let failed = |error: std::io::Error| malformed(format!("the external file {name:?} cannot be read: {error}"));
        let number = |text: &[u8]| {
            let number = str::from_utf8(text).ok().and_then(|text| text.parse::<u64>().ok());
            number.ok_or_else(|| malformed("the offset or the length of its external data is no number"))
        };
        if !Path::new(&*name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let path = self.given.join(&*name).canonicalize().map_err(failed)?;
        if !self.real.iter().any(|folder| path.starts_with(folder)) {
            return Err(outside());
        }
        let mut file = open_regular(&path).map_err(|error| match error {
            Error::InvalidFile { .. } => malformed(format!("the external file {name:?} is not a regular file")),
            other => other,
        })?;
        let size = file.metadata().map_err(failed)?.len();
        let len = (shape::count(shape) * dtype.size()) as u64;
        let offset = place.offset.map_or(Ok(0), number)?;
        let stated = place.length.map_or(Ok(len), number)?;
        if stated != len {
            return Err(malformed(format!("{dtype}{shape:?} takes {len} bytes, and its external data has {stated}")));
        }
        if offset.checked_add(len).is_none_or(|end| end > size) {
            return Err(malformed(format!("{len} bytes from {offset} pass the end of {name:?}, which has {size}")));
        }
        let taken = self.taken.entry(path).or_default();
        *taken += len;
        if *taken > size.saturating_mul(MAX_SHARING) {
            return Err(malformed(format!("the tensors take more than {MAX_SHARING} times the bytes of {name:?}")));
        }
        let mut bytes = zeroed_bytes(len as usize)?;
        file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(failed)?;
        Ok(HostTensor::from_bytes(dtype, shape, bytes))
    }
}
