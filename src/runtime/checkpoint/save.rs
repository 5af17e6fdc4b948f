//! Saves an engine's variables.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;

use super::SaveOptions;
use crate::base::{DType, Error, Result, SharedSort, Site, shape, zeroed_bytes};
use crate::formats::safetensors::{self, ReadError, StoredTensor};
use crate::formats::{floats, replace_file};
use crate::graph::Port;
use crate::runtime::Engine;
use crate::runtime::variables::{StoredVariable, Variables};

#[derive(Clone)]
enum SaveSource {
    Variable(StoredVariable),
    Pending(StoredTensor),
}

/// A tensor that a save may write, once for each of its names.
struct SaveCandidate {
    port: Port,
    aliases: Vec<String>,
    source: SaveSource,
}

/// The variables, and the loaded tensors that no variable has claimed yet, which would otherwise be lost.
fn candidates(variables: &Variables) -> Vec<SaveCandidate> {
    let mut aliases = variables.aliases.clone();
    let declared: HashSet<_> = variables.aliases.values().flat_map(|aliases| &aliases.certain).collect();
    let mut held_tensors = Vec::new();
    for (key, held) in variables.pending.unclaimed() {
        if variables.contains(key) || declared.contains(key) {
            continue;
        }
        let tensor = &held.tensor;
        let dtype = tensor.dtype().or(tensor.is_float8().then_some(DType::F32));
        match (&held.taken_by, dtype.filter(|_| shape::is_legal(tensor.shape()))) {
            (Some(variable), _) => aliases.entry(variable.clone()).or_default().certain.push(key.clone()),
            (None, Some(dtype)) => match tensor.expect_unchanged() {
                Ok(()) => held_tensors.push(SaveCandidate {
                    port: Port { name: key.clone(), dtype, shape: tensor.shape().into() },
                    aliases: Vec::new(),
                    source: SaveSource::Pending(tensor.clone()),
                }),
                // The variables matter more than a tensor that nothing has used.
                Err(error) => tracing::warn!("the unused tensor {key:?} is not saved: {error}"),
            },
            (None, None) => {}
        }
    }
    let own = variables.saved().map(|stored| SaveCandidate {
        port: stored.port.clone(),
        aliases: aliases.remove(&stored.port.name).unwrap_or_default().certain,
        source: SaveSource::Variable(stored.clone()),
    });
    own.chain(held_tensors).collect()
}

impl Engine {
    /// Writes every variable to a safetensors file, after every launch so far: weights, optimizer
    /// state, counters and the generator. Only [`data`](crate::Graph::data) is left out.
    ///
    /// The file is replaced atomically and synced. If the save fails or the process dies, the old
    /// file is still whole. A read-only file is refused.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &SaveOptions::new())
    }

    /// [`save`](Self::save) for some variables, under other keys, or as another float type.
    #[track_caller]
    pub fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()> {
        let path = path.as_ref();
        let at = Site::caller();
        let refused = |reason: String| Error::InvalidArgument {
            what: format!("saving {}", path.display()),
            reason,
            at: at.clone(),
        };
        if let Some(dtype) = options.float.filter(|dtype| !dtype.is_float()) {
            return Err(refused(format!("{dtype} is not a float type")));
        }
        let mut queue = self.drained_queue()?;
        let mut tensors = Vec::<(Port, SaveSource)>::new();
        let mut keys = HashSet::new();
        let mut tied = Vec::new();
        let mut is_complete = true;
        for SaveCandidate { port, aliases, source } in candidates(&queue.variables) {
            let names = [&port.name].into_iter().chain(&aliases).map(String::as_str);
            let mut own_keys = options.keys.keys_of(names).into_iter();
            let Some(key) = own_keys.next() else {
                is_complete = false;
                continue;
            };
            if key == safetensors::METADATA_KEY || !keys.insert(key.clone()) {
                return Err(refused(format!("variable {:?} would get the key {key:?}, which is taken", port.name)));
            }
            let dtype = options.float.filter(|_| port.dtype.is_float()).unwrap_or(port.dtype);
            tied.extend(own_keys.map(|alias| (alias, tensors.len())));
            tensors.push((Port { name: key, dtype, shape: port.shape }, source));
        }
        // A tied weight is written under each of its names, so that every reader finds the one that it wants.
        let mut aliases = BTreeMap::new();
        for (alias, number) in tied {
            if alias != safetensors::METADATA_KEY && keys.insert(alias.clone()) {
                let (port, source) = tensors[number].clone();
                aliases.insert(alias.clone(), port.name.clone());
                tensors.push((Port { name: alias, ..port }, source));
            }
        }
        if tensors.is_empty() {
            return Err(refused("`only` accepts no variable".to_owned()));
        }
        // Larger element types first, so that every tensor is aligned for readers that map the file.
        tensors.order_by_key(|(port, ..)| (Reverse(port.dtype.size()), port.name.clone()));

        let failed = |error| Error::io("write", path, &error);
        replace_file(path, |file| {
            let header = safetensors::header(tensors.iter().map(|(port, ..)| port), Some(is_complete), &aliases);
            header.and_then(|header| file.write_all(&header)).map_err(failed)?;
            tensors.iter().try_for_each(|(port, source)| {
                let overflowed = |overflow| refused(format!("{:?}: {overflow}", port.name));
                let bytes = match source {
                    SaveSource::Variable(stored) if stored.port.dtype == port.dtype => {
                        self.read_stored(&mut queue, stored)?
                    }
                    SaveSource::Variable(stored) => {
                        let own = self.read_stored(&mut queue, stored)?;
                        let mut bytes = zeroed_bytes(port.bytes())?;
                        floats::convert(stored.port.dtype, &own, port.dtype, &mut bytes).map_err(overflowed)?;
                        bytes
                    }
                    SaveSource::Pending(tensor) => {
                        let mut bytes = zeroed_bytes(port.bytes())?;
                        tensor.read(0, port.dtype, &mut bytes).map_err(|error| match error {
                            ReadError::Overflow(overflow) => overflowed(overflow),
                            ReadError::File(error) => error,
                        })?;
                        bytes
                    }
                };
                file.write_all(&bytes).map_err(failed)
            })
        })
    }
}
