//! NumPy's `.npz` files: zip archives with a `.npy` file for each array, stored or deflated.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use flate2::read::DeflateDecoder;
use rawzip::{CompressionMethod, FileReader, ZipArchive, ZipArchiveEntryWayfinder};

use super::{TENSOR_FORMATS, npy};
use crate::base::{Error, HostTensor, Result, memory};

/// What a zip archive starts with, if it has members and if it has none.
pub(super) const MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
const MAX_MEMBERS: usize = 1 << 20;
/// Deflate cannot expand its input more than this.
const MAX_EXPANSION: u64 = 1032;

pub(super) struct NpzReader<'a> {
    path: &'a Path,
    archive: ZipArchive<FileReader>,
    /// The `.npy` members, by their names without that ending.
    arrays: BTreeMap<String, NpzMember>,
}

struct NpzMember {
    place: ZipArchiveEntryWayfinder,
    method: CompressionMethod,
}

impl<'a> NpzReader<'a> {
    /// Reads the archive's directory, and checks that the file can hold what that lists.
    pub fn open(path: &'a Path) -> Result<Self> {
        let invalid = |reason: String| Error::InvalidFile { path: path.to_owned(), reason };
        let damaged = |error| {
            let what = "a zip archive, such as a .npz or `torch.save` file,";
            invalid(format!("it is {what} that is cut short or damaged: {error}. {TENSOR_FORMATS}"))
        };
        let file = super::open_regular(path)?;
        let mut unclaimed = file.metadata().map_err(|error| Error::io("read", path, &error))?.len();
        let mut buffer = vec![0; 4 * rawzip::RECOMMENDED_BUFFER_SIZE];
        let archive = ZipArchive::from_file(file, &mut buffer).map_err(damaged)?;
        let mut arrays = BTreeMap::new();
        let mut has_others = false;
        let mut entries = archive.entries(&mut buffer);
        while let Some(entry) = entries.next_entry().map_err(damaged)? {
            let name = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
            let Some(key) = name.strip_suffix(".npy") else {
                has_others = true;
                continue;
            };
            let packed = entry.compressed_size_hint();
            // A zip bomb lists the same bytes many times.
            unclaimed = unclaimed
                .checked_sub(packed)
                .ok_or_else(|| invalid("its arrays overlap, or claim more bytes than it has".to_owned()))?;
            let size = entry.uncompressed_size_hint();
            if size > packed.saturating_mul(MAX_EXPANSION) {
                return Err(invalid(format!("{key:?} claims {size} bytes, which {packed} cannot unpack to")));
            }
            if arrays.len() == MAX_MEMBERS {
                return Err(invalid(format!("it passes the limit of {MAX_MEMBERS} arrays")));
            }
            let member = NpzMember { place: entry.wayfinder(), method: entry.compression_method() };
            if arrays.insert(key.to_owned(), member).is_some() {
                return Err(invalid(format!("it has two arrays named {key:?}")));
            }
        }
        if arrays.is_empty() && has_others {
            let advice = "convert a `torch.save` file with `safetensors.torch.save_file`";
            return Err(invalid(format!("it is a zip archive with no .npy member, so no .npz file; {advice}")));
        }
        Ok(Self { path, archive, arrays })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.arrays.keys().map(String::as_str)
    }

    /// Reads the arrays of some [`keys`](Self::keys), if all of them together fit into memory.
    pub fn read(&self, keys: &[&str]) -> Result<Vec<HostTensor>> {
        let sizes = keys.iter().map(|&key| self.arrays[key].place.uncompressed_size_hint());
        memory::expect(sizes.fold(0, u64::saturating_add).try_into().unwrap_or(usize::MAX))?;
        keys.iter().map(|key| self.read_array(key)).collect()
    }

    fn read_array(&self, key: &str) -> Result<HostTensor> {
        let invalid =
            |reason| Error::InvalidFile { path: self.path.to_owned(), reason: format!("in {key:?}, {reason}") };
        let damaged = |error: &dyn std::error::Error| invalid(format!("the bytes are damaged or encrypted: {error}"));
        let NpzMember { place, method } = self.arrays[key];
        let entry = self.archive.get_entry(place).map_err(|error| damaged(&error))?;
        let unpacked: Box<dyn Read> = match method {
            CompressionMethod::STORE => Box::new(entry.reader()),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(entry.reader())),
            other => return Err(invalid(format!("the compression is {other}, and not NumPy's deflate"))),
        };
        let mut reader = entry.verifying_reader(unpacked);
        let tensor = npy::read_from(&mut reader, place.uncompressed_size_hint(), &invalid, &|error| damaged(&error))?;
        // The checksum is compared at the end.
        match reader.read(&mut [0]).map_err(|error| damaged(&error))? {
            0 => Ok(tensor),
            _ => Err(invalid("there are more bytes than the archive lists".to_owned())),
        }
    }
}
