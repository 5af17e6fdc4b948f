//! Finds the safetensors files of a checkpoint that is given as a file, as an index of shards, or as a folder.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::parts::PartsIndex;
use super::safetensors::SafetensorsReader;
use super::{folder_of, has_extension, read_file};
use crate::base::{Error, Result, SharedSort, inserted};

const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// As much as the header of one file may have.
const MAX_INDEX_BYTES: usize = 100_000_000;
/// A checkpoint of at most this size is read at once. Its files need not stay open, and may then be overwritten sooner
/// than their time stamps would show.
const MAX_BUFFERED_BYTES: u64 = 8 << 20;

/// The open files of a checkpoint.
pub(crate) struct Shards {
    pub files: Vec<Arc<SafetensorsReader>>,
    /// The number of the file that supplies each key.
    pub file_of: BTreeMap<String, usize>,
}

/// What Hugging Face's `save_pretrained` writes beside its shards.
#[derive(serde::Deserialize)]
struct ShardIndex {
    /// The name of the file that holds each key.
    weight_map: BTreeMap<String, String>,
}

impl Shards {
    pub fn open(path: &Path) -> Result<Self> {
        if PartsIndex::is_in(path) {
            let joined = PartsIndex::open(path)?;
            let file_of = inserted(joined.tensors.keys().map(|key| (key.clone(), 0)));
            Ok(Self { files: vec![Arc::new(joined)], file_of })
        } else if path.is_dir() {
            Self::of_folder(path)
        } else if has_extension(path, "json") {
            // A safetensors file may have any name.
            Self::of_files(path, &[path.to_owned()], &BTreeMap::new()).or_else(|_| Self::of_index(path))
        } else {
            Self::of_files(path, &[path.to_owned()], &BTreeMap::new())
        }
    }

    fn of_folder(folder: &Path) -> Result<Self> {
        let failed = |error| Error::io("read", folder, &error);
        let entries = folder.read_dir().map_err(failed)?.map(|entry| entry.map(|entry| entry.path()));
        let mut paths = entries.collect::<Result<Vec<_>, _>>().map_err(failed)?;
        paths.retain(|path| !name_of(path).starts_with('.'));
        if paths.iter().any(|path| PartsIndex::is_part(&name_of(path))) {
            return Err(invalid(folder, "it holds parts of a first save that has not been finished".to_owned()));
        }
        paths.order_by(Ord::cmp);
        let indexes: Vec<_> = paths.iter().filter(|path| name_of(path).ends_with(INDEX_SUFFIX)).collect();
        let ambiguous = |first: &Path, second: &Path| {
            invalid(
                folder,
                format!("it holds both {:?} and {:?}; name the one to load", name_of(first), name_of(second)),
            )
        };
        match indexes[..] {
            [] => {}
            [index] => {
                let shards = Self::of_index(index)?;
                let whole = folder.join(name_of(index).trim_end_matches(".index.json"));
                let is_rival = whole.exists() && shards.files.iter().all(|file| file.path != whole);
                return if is_rival { Err(ambiguous(&whole, index)) } else { Ok(shards) };
            }
            [first, second, ..] => return Err(ambiguous(first, second)),
        }
        let files: Vec<_> = paths.iter().filter(|path| has_extension(path, "safetensors")).cloned().collect();
        if files.is_empty() {
            let pickle = paths.iter().find(|path| ["bin", "pt", "pth"].iter().any(|known| has_extension(path, known)));
            let hint = pickle.map(|path| format!("; convert {:?} with `safetensors.torch.save_file`", name_of(path)));
            return Err(invalid(folder, format!("the folder holds no .safetensors file{}", hint.unwrap_or_default())));
        }
        if let Some(absent) = files.iter().find_map(|file| absent_sibling(file)) {
            return Err(invalid(folder, format!("the shard {absent:?} is missing")));
        }
        Self::of_files(folder, &files, &BTreeMap::new())
    }

    fn of_index(path: &Path) -> Result<Self> {
        let ShardIndex { weight_map } = serde_json::from_slice(&read_file(path, MAX_INDEX_BYTES)?)
            .map_err(|error| invalid(path, format!("it is no JSON index of safetensors shards: {error}")))?;
        let mut names = Vec::from_iter(weight_map.values());
        names.order_by(Ord::cmp);
        names.dedup();
        let mut files = Vec::new();
        for name in &names {
            if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(invalid(path, format!("the shard {name:?} is not inside the index's folder")));
            }
            files.push(folder_of(path).join(name));
        }
        let listed = weight_map.iter().map(|(key, name)| (key.clone(), names.partition_point(|other| *other < name)));
        Self::of_files(path, &files, &inserted(listed))
    }

    /// Opens `paths`. A key may be in only one of them, unless `listed` says which one supplies it.
    fn of_files(checkpoint: &Path, paths: &[PathBuf], listed: &BTreeMap<String, usize>) -> Result<Self> {
        let sizes = paths.iter().map(|path| path.metadata().map_or(0, |metadata| metadata.len()));
        let is_small = sizes.fold(0, u64::saturating_add) <= MAX_BUFFERED_BYTES;
        let mut shards = Self { files: Vec::new(), file_of: listed.clone() };
        for (number, path) in paths.iter().enumerate() {
            let file = SafetensorsReader::open(path)?;
            for key in file.tensors.keys().filter(|key| !listed.contains_key(*key)) {
                if let Some(other) = shards.file_of.insert(key.clone(), number) {
                    let [first, second] = [&paths[other], path].map(|path| name_of(path));
                    return Err(invalid(checkpoint, format!("the key {key:?} is in both {first:?} and {second:?}")));
                }
            }
            shards.files.push(Arc::new(if is_small { file.buffered()? } else { file }));
        }
        if let Some((key, &number)) =
            listed.iter().find(|&(key, &number)| !shards.files[number].tensors.contains_key(key))
        {
            let shard = name_of(&paths[number]);
            return Err(invalid(checkpoint, format!("it lists {key:?} in {shard:?}, which has no such key")));
        }
        Ok(shards)
    }
}

/// For a file such as `model-00001-of-00004.safetensors`, the first of the four that does not exist.
fn absent_sibling(shard: &Path) -> Option<String> {
    let name = name_of(shard);
    let (start, end) = name.rsplit_once("-of-")?;
    let (stem, digits) = start.rsplit_once('-').filter(|(_, digits)| digits.parse::<u32>().is_ok())?;
    let count: u32 = end.split('.').next()?.parse().ok()?;
    let sibling = |number: u32| format!("{stem}-{number:0width$}-of-{end}", width = digits.len());
    let exists = |name: &String| shard.with_file_name(name).exists();
    // Some programs count from 0.
    let first = u32::from(!exists(&sibling(0)));
    (0..count).map(|offset| sibling(first + offset)).find(|name| !exists(name))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn invalid(path: &Path, reason: String) -> Error {
    Error::InvalidCheckpoint { path: path.to_owned(), reason }
}
