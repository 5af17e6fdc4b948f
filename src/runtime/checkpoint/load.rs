//! Loads a checkpoint into an engine's variables, in place.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{LoadOptions, convert};
use crate::base::{Error, Result, shape};
use crate::formats::safetensors::{Entry, SafetensorsReader};
use crate::graph::{DRAWS, Port, Role, SEED};
use crate::runtime::Engine;

/// The tensors of loaded checkpoints that no variable has claimed yet, the latest first.
#[derive(Clone, Default)]
pub(in crate::runtime) struct PendingTensors(Vec<LoadedCheckpoint>);

#[derive(Clone)]
struct LoadedCheckpoint {
    path: PathBuf,
    options: LoadOptions,
    entries: BTreeMap<String, Arc<Entry>>,
    /// Whether the file has to supply every parameter, all other state, and at least one variable. All three are
    /// cleared once the file has been checked against a model, since later graphs may add variables of their own.
    requires_params: bool,
    requires_state: bool,
    requires_any: bool,
}

/// A variable, and whether it is a parameter.
type LoadTarget<'a> = (&'a Port, bool);

impl PendingTensors {
    /// The bytes for a variable, or `None` if it keeps its own value.
    pub fn value_of(&self, (port, is_param): LoadTarget<'_>) -> Result<Option<Cow<'_, [u8]>>> {
        self.0.iter().find_map(|loaded| loaded.value_of(port, is_param).transpose()).transpose()
    }

    /// The tensors that are still pending once `variables` have taken theirs.
    pub fn remaining_after(&self, variables: &[LoadTarget<'_>]) -> Result<Self> {
        if let Some(latest) = self.0.first() {
            latest.expect_any(variables)?;
        }
        Ok(Self(self.0.iter().filter_map(|loaded| loaded.remaining_after(variables)).collect()))
    }

    /// Each pending tensor, named by its key in the file that it came from.
    pub fn unclaimed(&self) -> impl Iterator<Item = (Port, &[u8])> {
        let latest: BTreeMap<_, _> = self.0.iter().rev().flat_map(|loaded| &loaded.entries).collect();
        latest.into_iter().filter(|(_, entry)| shape::is_legal(&entry.shape)).filter_map(|(key, entry)| {
            Some((
                Port { name: key.clone(), dtype: entry.dtype.clone().ok()?, shape: entry.shape[..].into() },
                &entry.bytes[..],
            ))
        })
    }

    /// Adds the pending tensors of a later load. They replace earlier ones with the same key.
    fn push(&mut self, later: LoadedCheckpoint) {
        for earlier in &mut self.0 {
            if earlier.options.keys.same_naming(&later.options.keys) {
                earlier.entries.retain(|key, _| !later.entries.contains_key(key));
            }
        }
        self.0.retain(|earlier| !earlier.entries.is_empty());
        self.0.insert(0, later);
    }
}

impl LoadedCheckpoint {
    fn mismatch(&self, port: &Port, reason: String, advice: Option<&str>) -> Error {
        let path = self.path.clone();
        let name = port.name.clone();
        Error::CheckpointMismatch { path, name, reason, advice: advice.map(str::to_owned) }
    }

    /// The bytes for a variable, or `None` if it keeps its own value.
    fn value_of(&self, port: &Port, is_param: bool) -> Result<Option<Cow<'_, [u8]>>> {
        let Some(key) = self.options.keys.key_of(&port.name) else { return Ok(None) };
        let mismatch = |reason: String| self.mismatch(port, reason, None);
        let Some(entry) = self.entries.get(&key) else {
            if !(if is_param { self.requires_params } else { self.requires_state }) {
                return Ok(None);
            }
            let similar = self.entries.keys().find(|other| other.ends_with(&key) || key.ends_with(*other));
            let hint = similar.map_or(String::new(), |other| format!(", but has {other:?}"));
            let advice = "see `only`, `rename` and `allow_missing` of `LoadOptions`";
            return Err(self.mismatch(port, format!("it has no key {key:?}{hint}"), Some(advice)));
        };
        if entry.shape[..] != port.shape[..] {
            return Err(mismatch(format!("the file has shape {:?}, and the variable {:?}", entry.shape, port.shape)));
        }
        let dtype = entry
            .dtype
            .clone()
            .map_err(|name| mismatch(format!("the file has {name}, and the variable {}", port.dtype)))?;
        let are_floats = dtype.is_float() && port.dtype.is_float();
        if dtype != port.dtype && !(are_floats && self.options.converts_floats) {
            let advice = are_floats.then_some("`LoadOptions::convert_floats` converts it");
            return Err(self.mismatch(port, format!("the file has {dtype}, and the variable {}", port.dtype), advice));
        }
        convert(&entry.bytes, dtype, port.dtype).map(Some).map_err(mismatch)
    }

    fn supplies_any(&self, variables: &[LoadTarget<'_>]) -> bool {
        let names = variables.iter().map(|(port, _)| port.name.as_str()).filter(|name| ![SEED, DRAWS].contains(name));
        names.filter_map(|name| self.options.keys.key_of(name)).any(|key| self.entries.contains_key(&key))
    }

    /// Fails if the file matches none of a model's variables. Its keys are then wrong, even if it is allowed to lack
    /// some.
    fn expect_any(&self, variables: &[LoadTarget<'_>]) -> Result<()> {
        let Some((port, _)) = variables.iter().find(|(_, is_param)| *is_param && self.requires_any) else {
            return Ok(());
        };
        if self.supplies_any(variables) {
            return Ok(());
        }
        let keys: Vec<_> = self.entries.keys().take(4).collect();
        let found =
            if keys.is_empty() { "it has none of their keys".into() } else { format!("its keys start with {keys:?}") };
        let reason = format!("nothing in it is loaded into this or any other variable; {found}");
        Err(self.mismatch(port, reason, None))
    }

    fn remaining_after(&self, variables: &[LoadTarget<'_>]) -> Option<Self> {
        let mut remaining = self.clone();
        variables
            .iter()
            .filter_map(|(port, _)| self.options.keys.key_of(&port.name))
            .for_each(|key| _ = remaining.entries.remove(&key));
        if self.supplies_any(variables) || variables.iter().any(|&(_, is_param)| is_param) {
            remaining.requires_params = false;
            remaining.requires_state = false;
            remaining.requires_any = false;
        }
        (remaining.requires_any || !remaining.entries.is_empty()).then_some(remaining)
    }
}

impl Engine {
    /// Gives the variables their values from a safetensors file, in place and after every launch so
    /// far. Steps need no rebuild.
    ///
    /// Everything is checked before anything changes. Shapes and types must match. A file that `save`
    /// wrote must hold every variable, a foreign one such as PyTorch's every parameter, and one that
    /// was saved with [`only`](crate::SaveOptions::only) at least one.
    ///
    /// Tensors that match no variable yet are held, and checked by the capture that declares theirs.
    /// So a checkpoint may be loaded before any capture. Several loads add up, and the latest wins.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path, &LoadOptions::new())
    }

    /// [`load`](Self::load) for some variables, from other keys, or from another float type.
    pub fn load_with(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        self.ensure_alive()?;
        // A capture on another thread must not create variables between our listing them and writing them.
        let _builds = self.0.builds.lock();
        let mut queue = self.drained_queue()?;
        let reader = SafetensorsReader::open(path.as_ref())?;
        let selected =
            reader.tensors.iter().filter(|(key, _)| options.keys.are_renamed() || options.keys.key_of(key).is_some());
        let loaded = LoadedCheckpoint {
            path: path.as_ref().to_owned(),
            options: options.clone(),
            entries: selected
                .map(|(key, info)| Ok((key.clone(), Arc::new(reader.read(info)?))))
                .collect::<Result<_>>()?,
            requires_params: !options.allows_missing && reader.is_complete != Some(false),
            requires_state: !options.allows_missing && reader.is_complete == Some(true),
            requires_any: !options.allows_missing,
        };
        let stored: Vec<_> = queue.variables.saved().cloned().collect();
        let variables: Vec<_> = stored.iter().map(|stored| (&stored.port, stored.role == Role::Param)).collect();
        let values =
            variables.iter().map(|&(port, is_param)| loaded.value_of(port, is_param)).collect::<Result<Vec<_>>>()?;
        loaded.expect_any(&variables)?;
        for (stored, bytes) in stored.iter().zip(values) {
            bytes.map_or(Ok(()), |bytes| self.write_named(&mut queue, &stored.port.name, &bytes))?;
        }
        // A complete checkpoint that Refrain saved supersedes all earlier loads.
        if loaded.requires_state && options.keys.selects_all() {
            queue.variables.pending = PendingTensors::default();
        }
        loaded.remaining_after(&variables).into_iter().for_each(|remaining| queue.variables.pending.push(remaining));
        Ok(())
    }
}
