//! Saves an engine's variables.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use super::{SaveOptions, convert};
use crate::base::{DType, Error, Result, Site};
use crate::formats::{replace_file, safetensors};
use crate::graph::Port;
use crate::runtime::Engine;
use crate::runtime::variables::StoredVariable;

enum SaveSource<'a> {
    Variable(&'a StoredVariable),
    Pending(&'a [u8]),
}

impl Engine {
    /// Writes every variable to a safetensors file, after every launch so far: weights, optimizer
    /// state, counters and the generator. Only [`data`](crate::Graph::data) is left out.
    ///
    /// The file is replaced atomically and synced. If the save fails or the process dies, the old
    /// file is still whole.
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
        let variables: Vec<_> = queue.variables.saved().cloned().collect();
        let pending = queue.variables.pending.clone();

        // Loaded tensors that no variable has claimed yet are saved too, or they would be lost.
        let unclaimed = pending.unclaimed().filter(|(port, _)| queue.variables.get(&port.name).is_err());
        let candidates = (variables.iter().map(|stored| (stored.port.clone(), SaveSource::Variable(stored))))
            .chain(unclaimed.map(|(port, bytes)| (port, SaveSource::Pending(bytes))));
        let mut tensors = Vec::<(Port, DType, SaveSource)>::new();
        let mut keys = HashSet::new();
        let mut is_complete = true;
        for (port, source) in candidates {
            let Some(key) = options.keys.key_of(&port.name) else {
                is_complete = false;
                continue;
            };
            if key == safetensors::METADATA_KEY || !keys.insert(key.clone()) {
                return Err(refused(format!("variable {:?} would get the key {key:?}, which is taken", port.name)));
            }
            let dtype = options.float.filter(|_| port.dtype.is_float()).unwrap_or(port.dtype);
            tensors.push((Port { name: key, dtype, shape: port.shape }, port.dtype, source));
        }
        if tensors.is_empty() {
            return Err(refused("`only` accepts no variable".to_owned()));
        }
        // Larger element types first, so that every tensor is aligned for readers that map the file.
        tensors.sort_by_key(|(port, ..)| (Reverse(port.dtype.size()), port.name.clone()));

        let failed = |error| Error::io("write", path, &error);
        replace_file(path, |file| {
            let header = safetensors::header(tensors.iter().map(|(port, ..)| port), is_complete);
            header.and_then(|header| file.write_all(&header)).map_err(failed)?;
            tensors.iter().try_for_each(|(port, dtype, source)| {
                let bytes: Cow<[u8]> = match source {
                    SaveSource::Variable(stored) => self.read_stored(&mut queue, stored)?.into(),
                    SaveSource::Pending(bytes) => (*bytes).into(),
                };
                let converted = convert(&bytes, *dtype, port.dtype)
                    .map_err(|reason| refused(format!("{:?}: {reason}", port.name)))?;
                file.write_all(&converted).map_err(failed)
            })
        })
    }
}
