use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{LoadOptions, convert};
use crate::base::{Error, Result, shape};
use crate::formats::safetensors::{Entry, Reader};
use crate::graph::{DRAWS, Port, SEED};
use crate::runtime::Engine;

/// The tensors of a loaded checkpoint that no variable has claimed yet.
#[derive(Clone)]
pub(in crate::runtime) struct Held {
    path: PathBuf,
    options: LoadOptions,
    entries: BTreeMap<String, Arc<Entry>>,
    /// Whether the file has to supply parameters, and whether other state. Once it has been checked
    /// against a model, later graphs may bring variables of their own.
    owes_params: bool,
    owes_state: bool,
}

impl Held {
    /// The bytes for a variable, or `None` if it keeps its own value.
    pub fn value_of(&self, port: &Port, is_param: bool) -> Result<Option<Cow<'_, [u8]>>> {
        let Some(key) = self.options.keys.of(&port.name) else { return Ok(None) };
        let mismatch =
            |reason: String| Error::CheckpointMismatch { path: self.path.clone(), name: port.name.clone(), reason };
        let Some(entry) = self.entries.get(&key) else {
            if !(if is_param { self.owes_params } else { self.owes_state }) {
                return Ok(None);
            }
            let similar = self.entries.keys().find(|other| other.ends_with(&key) || key.ends_with(*other));
            let hint = similar.map_or(String::new(), |other| format!(", but has {other:?}"));
            return Err(mismatch(format!(
                "it has no key {key:?}{hint}; see `only`, `rename` and `allow_missing` of `LoadOptions`"
            )));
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
            let hint = if are_floats { "; `LoadOptions::convert_floats` converts it" } else { "" };
            return Err(mismatch(format!("the file has {dtype}, and the variable {}{hint}", port.dtype)));
        }
        convert(&entry.bytes, dtype, port.dtype).map(Some).map_err(mismatch)
    }

    /// What is left once these variables have taken their values.
    pub fn without<'a>(&self, names: impl Iterator<Item = &'a str>) -> Option<Arc<Self>> {
        let mut rest = self.clone();
        for name in names {
            self.options.keys.of(name).map(|key| rest.entries.remove(&key));
            if ![SEED, DRAWS].contains(&name) {
                (rest.owes_params, rest.owes_state) = (false, false);
            }
        }
        (rest.owes_params || !rest.entries.is_empty()).then(|| Arc::new(rest))
    }

    /// The tensors whose variables' names are known.
    pub fn unclaimed(&self) -> impl Iterator<Item = (Port, &[u8])> {
        let named =
            self.entries.iter().filter(|(_, entry)| !self.options.keys.are_renamed() && shape::is_legal(&entry.shape));
        named.filter_map(|(key, entry)| {
            Some((
                Port { name: key.clone(), dtype: entry.dtype.clone().ok()?, shape: entry.shape[..].into() },
                &entry.bytes[..],
            ))
        })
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
    /// So a checkpoint may be loaded before any capture. A later load replaces what is held.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path, &LoadOptions::new())
    }

    /// [`load`](Self::load) for some variables, from other keys, or from another float type.
    pub fn load_with(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        self.ensure_alive()?;
        // A capture on another thread must not make its variables between our look and our writes.
        let _builds = self.0.builds.lock();
        let mut queue = self.settled()?;
        let reader = Reader::open(path.as_ref())?;
        let wanted =
            reader.tensors.iter().filter(|(key, _)| options.keys.are_renamed() || options.keys.of(key).is_some());
        let held = Held {
            path: path.as_ref().to_owned(),
            options: options.clone(),
            entries: wanted
                .map(|(key, info)| Ok((key.clone(), Arc::new(reader.read(info)?))))
                .collect::<Result<_>>()?,
            owes_params: !options.allows_missing && reader.is_complete != Some(false),
            owes_state: !options.allows_missing && reader.is_complete == Some(true),
        };
        let mut values = Vec::new();
        for stored in queue.variables.all() {
            values.extend(held.value_of(&stored.port, stored.is_param)?.map(|bytes| (stored.port.name.clone(), bytes)));
        }
        // A partial file owes no variable. But if it fits none of a model's, its keys are wrong.
        if values.is_empty()
            && !options.allows_missing
            && let Some(stored) = queue.variables.all().find(|stored| stored.is_param)
        {
            Held { owes_params: true, ..held.clone() }.value_of(&stored.port, true)?;
        }
        values.iter().try_for_each(|(name, bytes)| self.store(&mut queue, name, bytes))?;
        queue.variables.held = held.without(queue.variables.all().map(|stored| stored.port.name.as_str()));
        Ok(())
    }
}
