//! The open files of one load, and which of their tensors fits a variable.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::LoadOptions;
use crate::base::{Error, Result, zeroed_bytes};
use crate::formats::safetensors::{ReadError, SafetensorsReader, StoredTensor};
use crate::formats::shards::Shards;
use crate::graph::{Port, TiedNames, is_reserved};

/// A variable that a load may fill.
#[derive(Clone, Copy)]
pub(in crate::runtime) struct LoadTarget<'a> {
    pub port: &'a Port,
    pub aliases: &'a TiedNames,
    pub is_param: bool,
}

impl LoadTarget<'_> {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.port.name].into_iter().chain(&self.aliases.certain).map(String::as_str)
    }
}

/// A key of a checkpoint that no variable has taken.
#[derive(Clone)]
pub(super) struct HeldKey {
    pub tensor: StoredTensor,
    /// Which of the load's paths supplies it.
    path_number: usize,
    /// The same for all the keys that this path says are one tied weight.
    tie: String,
    /// The variable that has taken this weight under another key.
    pub taken_by: Option<String>,
}

/// What a checkpoint has for a variable.
pub(super) enum Supply<'a> {
    /// One tensor, or one for each of the variable's names.
    Tensors(Vec<&'a StoredTensor>),
    /// A tensor of this other shape, which the options skip.
    Skipped(&'a [usize]),
}

#[derive(Clone)]
pub(super) struct LoadSource {
    /// The first of the paths that were given.
    pub path: PathBuf,
    pub options: LoadOptions,
    pub keys: BTreeMap<String, HeldKey>,
    /// Whether it has to supply every parameter, all other state, and at least one variable. All three are cleared once
    /// it has been checked against a model, since later graphs may add variables of their own.
    pub requires_params: bool,
    pub requires_state: bool,
    pub requires_any: bool,
    /// Whether a later load has read the same path or replaced some of its keys, so that it need not match anything.
    pub is_superseded: bool,
}

impl LoadSource {
    /// Also returns the keys that more than one of `paths` holds. The last supplies them.
    pub fn open(paths: &[&Path], options: &LoadOptions) -> Result<(Self, BTreeSet<String>)> {
        let mut keys = BTreeMap::new();
        let mut repeated = BTreeSet::new();
        let mut files: Vec<Arc<SafetensorsReader>> = Vec::new();
        for (path_number, path) in paths.iter().enumerate() {
            let shards = Shards::open(path)?;
            let mut own = BTreeMap::new();
            for (key, number) in shards.file_of {
                let tensor = StoredTensor::new(&shards.files[number], &key);
                own.insert(key.clone(), HeldKey { tensor, path_number, tie: key, taken_by: None });
            }
            for (alias, key) in shards.files.iter().flat_map(|file| &file.aliases) {
                if let Some(kept) = own.get(key).cloned() {
                    let tie = kept.tie.clone();
                    own.entry(alias.clone()).or_insert(kept).tie = tie;
                }
            }
            for (key, held) in own {
                if keys.insert(key.clone(), held).is_some() {
                    repeated.insert(key);
                }
            }
            files.extend(shards.files);
        }
        let source = Self {
            path: paths[0].to_owned(),
            options: options.clone(),
            keys,
            requires_params: !options.allows_missing && files.iter().any(|file| file.is_complete != Some(false)),
            requires_state: !options.allows_missing && files.iter().any(|file| file.is_complete == Some(true)),
            requires_any: true,
            is_superseded: false,
        };
        Ok((source, repeated))
    }

    /// The keys that a variable may have, or none if `only` excludes it.
    pub fn keys_of(&self, target: LoadTarget<'_>) -> Vec<String> {
        let mut keys = self.options.keys.keys_of(target.names());
        if !keys.is_empty() {
            let latest = self.latest_path(&keys);
            let possible = target.aliases.possible.iter().map(|name| self.options.keys.key_of(name));
            let fits = |key: &String| {
                let later = self.keys.get(key).filter(|held| Some(held.path_number) > latest);
                later.is_some_and(|held| *held.tensor.shape() == target.port.shape[..])
            };
            if let Ok([only]) = <[_; 1]>::try_from(Vec::from_iter(possible.filter(fits))) {
                keys.push(only);
            }
        }
        keys
    }

    /// The number of the last path that has any of `keys`.
    fn latest_path(&self, keys: &[String]) -> Option<usize> {
        keys.iter().filter_map(|key| Some(self.keys.get(key)?.path_number)).max()
    }

    pub fn requires(&self, target: LoadTarget<'_>) -> bool {
        let is_required = if target.is_param { self.requires_params } else { self.requires_state };
        is_required && !self.keys_of(target).is_empty()
    }

    /// Whether it has a key for any of the user's variables.
    pub fn matches_any(&self, targets: &[LoadTarget<'_>]) -> bool {
        let own = targets.iter().filter(|target| !is_reserved(&target.port.name));
        own.flat_map(|&target| self.keys_of(target)).any(|key| self.keys.contains_key(&key))
    }

    /// Finds a variable's tensor in the last path that has any of its names, and checks its shape and type.
    pub fn supply(&self, target: LoadTarget<'_>) -> Result<Option<Supply<'_>>> {
        let port = target.port;
        let keys = self.keys_of(target);
        let latest = self.latest_path(&keys);
        let held = keys.iter().filter_map(|key| self.keys.get(key)).filter(|held| Some(held.path_number) == latest);
        let mut tensors: Vec<_> = held.map(|held| &held.tensor).collect();
        tensors.dedup_by(|later, earlier| later.key == earlier.key);
        for tensor in &tensors {
            let refused = |reason, advice| Err(mismatch(tensor.path(), port, reason, advice));
            if *tensor.shape() != port.shape[..] {
                if self.options.skips_mismatched {
                    return Ok(Some(Supply::Skipped(tensor.shape())));
                }
                let reason = format!("the file has shape {:?}, and the variable {:?}", tensor.shape(), port.shape);
                return refused(reason, Some("`LoadOptions::skip_mismatched` leaves the variable as it is"));
            }
            let are_floats = tensor.is_float() && port.dtype.is_float();
            if tensor.dtype() != Some(port.dtype) && !(are_floats && self.options.converts_floats) {
                let reason = format!("the file has {}, and the variable {}", tensor.dtype_name(), port.dtype);
                return refused(reason, are_floats.then_some("`LoadOptions::convert_floats` converts it"));
            }
        }
        Ok((!tensors.is_empty()).then_some(Supply::Tensors(tensors)))
    }

    /// The key of the factors that an 8-bit float tensor has to be multiplied by, if the file has them.
    pub fn scale_of(&self, tensor: &StoredTensor) -> Option<String> {
        let key = tensor.is_float8().then_some(&tensor.key)?;
        let layer = key.strip_suffix("weight");
        let of_layer = layer.into_iter().flat_map(|layer| [format!("{layer}scale_weight"), format!("{layer}scale")]);
        let of_tensor = ["_scale", "_scale_inv"].map(|suffix| format!("{key}{suffix}"));
        of_tensor.into_iter().chain(of_layer).find(|scale| self.keys.contains_key(scale))
    }

    /// Gives up the keys of `targets`, and returns them together with the other keys of the same tied weights.
    pub fn hand_over(&mut self, targets: &[LoadTarget<'_>]) -> Vec<String> {
        if self.matches_any(targets) || targets.iter().any(|target| target.is_param) {
            self.requires_any = false;
            self.requires_params = false;
            self.requires_state = false;
        }
        let mut used = Vec::new();
        let mut takers = HashMap::new();
        for &target in targets {
            for key in self.keys_of(target) {
                let Some(held) = self.keys.remove(&key) else { continue };
                takers.entry((held.path_number, held.tie)).or_insert(&target.port.name);
                used.push(key);
            }
        }
        for (key, held) in &mut self.keys {
            if let Some(&taker) = takers.get(&(held.path_number, held.tie.clone())) {
                held.taken_by.get_or_insert_with(|| taker.clone());
                used.push(key.clone());
            }
        }
        if !self.requires_any {
            self.keys.retain(|key, held| held.taken_by.is_some() || self.options.keys.may_select(key));
        }
        used
    }
}

/// Fills `bytes` with a variable's elements from `first` on. The tensors for its several names have to agree.
pub(super) fn read_value(tensors: &[&StoredTensor], port: &Port, first: usize, bytes: &mut [u8]) -> Result<()> {
    const COMPARED_BYTES: usize = 1 << 20;
    let read = |tensor: &StoredTensor, offset: usize, bytes: &mut [u8]| {
        tensor.read(first + offset / port.dtype.size(), port.dtype, bytes).map_err(|error| match error {
            ReadError::Overflow(overflow) => mismatch(tensor.path(), port, overflow.to_string(), None),
            ReadError::File(error) => error,
        })
    };
    read(tensors[0], 0, bytes)?;
    for other in &tensors[1..] {
        let mut buffer = zeroed_bytes(bytes.len().min(COMPARED_BYTES))?;
        for (number, expected) in bytes.chunks(COMPARED_BYTES).enumerate() {
            let found = &mut buffer[..expected.len()];
            read(other, number * COMPARED_BYTES, found)?;
            if found != expected {
                let [first, second] = [&tensors[0].key, &other.key];
                let reason =
                    format!("{first:?} and {second:?} differ in the file, but are one tied weight in the model");
                return Err(mismatch(other.path(), port, reason, None));
            }
        }
    }
    Ok(())
}

pub(super) fn mismatch(path: &Path, port: &Port, reason: String, advice: Option<&str>) -> Error {
    let name = port.name.clone();
    Error::CheckpointMismatch { path: path.to_owned(), name, reason, advice: advice.map(str::to_owned) }
}
