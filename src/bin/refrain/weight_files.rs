//! The files behind a path of `--load`, which outputs must not destroy.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::file_kind::FileKind;

pub struct WeightFiles {
    /// The path, its indexes and their shards, and all of a folder's safetensors files.
    pub all: Vec<PathBuf>,
    /// The indexes, and the shards if there are several. A whole checkpoint cannot take the place of one of these.
    pub parts: Vec<PathBuf>,
}

impl WeightFiles {
    /// What cannot be read is left out here, since the load reports it.
    pub fn of(path: &Path) -> Self {
        let entries = Vec::from_iter(path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        let ending_in = |suffix: &str| {
            let matches = |name: String| !name.starts_with('.') && name.to_lowercase().ends_with(suffix);
            Vec::from_iter(entries.iter().filter(|entry| matches(crate::output::title(entry))).cloned())
        };
        let in_folder = ending_in(".safetensors");
        let mut parts = ending_in(".safetensors.index.json");
        if is_numbered_shard(path) || listed_shards(path).is_some() {
            parts.push(path.to_owned());
        }
        let listed: BTreeSet<_> = parts.iter().filter_map(|index| listed_shards(index)).flatten().collect();
        let shards = if listed.is_empty() { in_folder.clone() } else { Vec::from_iter(listed) };
        let all = [&[path.to_owned()][..], &in_folder, &parts, &shards].concat();
        if shards.len() > 1 {
            parts.extend(shards);
        }
        Self { all, parts }
    }
}

/// The shards that `index` lists, or `None` if it is no index.
fn listed_shards(index: &Path) -> Option<Vec<PathBuf>> {
    if FileKind::of(index) != FileKind::Report(refrain::inspect::Format::Json) || !index.is_file() {
        return None;
    }
    let json: Value = serde_json::from_reader(std::io::BufReader::new(std::fs::File::open(index).ok()?)).ok()?;
    let names = json["weight_map"].as_object()?.values().filter_map(Value::as_str);
    Some(names.map(|name| index.with_file_name(name)).collect())
}

/// Whether `file` has a name such as `model-00001-of-00004.safetensors`.
fn is_numbered_shard(file: &Path) -> bool {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    stem.rsplit_once("-of-").is_some_and(|(_, count)| count.parse::<u32>().is_ok_and(|count| count > 1))
}
