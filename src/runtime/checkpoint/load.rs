//! Loads a checkpoint into an engine's variables, in place.

use std::path::Path;

use super::source::{LoadSource, LoadTarget, read_value};
use super::{LoadOptions, LoadReport, PendingTensors};
use crate::base::{Error, Result, zeroed_bytes};
use crate::graph::{Role, TiedNames};
use crate::runtime::Engine;
use crate::runtime::variables::StoredVariable;

impl Engine {
    /// Gives the variables their values from a checkpoint, in place and after every launch so far. Steps need no
    /// rebuild. `path` is a safetensors file, the JSON index of its shards, a folder that holds either, or a folder of
    /// [parts](Self::save_in_parts).
    ///
    /// Everything is checked before anything changes. Shapes and types must match. A file that `save`
    /// wrote must hold every variable, a foreign one such as PyTorch's every parameter, and one that
    /// was saved with [`only`](crate::SaveOptions::only) at least one.
    ///
    /// Tensors that match no variable yet are held, and checked by the capture that declares theirs.
    /// So a checkpoint may be loaded before any capture. Several loads add up, and the latest wins.
    /// A held tensor stays in its file, which may be replaced or deleted, but not changed in place.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.load_with(path, &LoadOptions::new())
    }

    /// [`load`](Self::load) for some variables, from other keys, or from another float type.
    pub fn load_with(&self, path: impl AsRef<Path>, options: &LoadOptions) -> Result<()> {
        self.load_files(&[path], options).map(drop)
    }

    /// [`load_with`](Self::load_with) for several paths, which are checked together as one checkpoint. The last path
    /// that has a key supplies it. Returns the [report](Self::load_report) so far.
    #[track_caller]
    pub fn load_files(&self, paths: &[impl AsRef<Path>], options: &LoadOptions) -> Result<LoadReport> {
        if paths.is_empty() {
            return Err(Error::argument("load_files", "it takes one or more paths"));
        }
        self.load_paths(&paths.iter().map(AsRef::as_ref).collect::<Vec<_>>(), options)
    }

    /// What the latest load has and has not filled. Each later capture adds its new variables, so ask after the
    /// capture if the load came first. Loads that wait for the same capture share one report.
    pub fn load_report(&self) -> Result<LoadReport> {
        Ok(self.queue()?.variables.pending.report.clone())
    }

    fn load_paths(&self, paths: &[&Path], options: &LoadOptions) -> Result<LoadReport> {
        self.ensure_alive()?;
        // A capture on another thread must not create variables between our listing them and writing them.
        let _builds = self.0.builds.lock();
        let mut queue = self.drained_queue()?;
        let (source, repeated) = LoadSource::open(paths, options)?;
        // A complete checkpoint that Refrain saved supersedes all earlier loads.
        let supersedes = source.requires_state && options.keys.selects_all();
        let report = LoadReport::new(&source, repeated);
        let opened = PendingTensors::new(source, report);

        let stored: Vec<_> = queue.variables.saved().cloned().collect();
        let aliases = queue.variables.aliases.clone();
        let no_aliases = TiedNames::default();
        let wholes = Vec::from_iter(stored.iter().map(StoredVariable::whole));
        let targets = Vec::from_iter(stored.iter().zip(&wholes).map(|(stored, port)| LoadTarget {
            port,
            aliases: aliases.get(&stored.port.name).unwrap_or(&no_aliases),
            is_param: stored.role == Role::Param,
        }));
        let remaining = opened.remaining_after(&targets)?;
        let mut values = Vec::new();
        for (&target, stored) in targets.iter().zip(&stored) {
            values.extend(opened.tensors_of(target)?.map(|tensors| (target.port, stored, tensors)));
        }

        // Every value is read twice, so that one that overflows or cannot be read is found before the first write.
        let own_bytes = |stored: &StoredVariable| stored.without_padding().port.bytes();
        let mut buffer = zeroed_bytes(values.iter().map(|(_, stored, _)| own_bytes(stored)).max().unwrap_or(0))?;
        for (port, stored, tensors) in &values {
            read_value(tensors, port, stored.elements().start, &mut buffer[..own_bytes(stored)])?;
        }
        for (port, stored, tensors) in &values {
            let bytes = &mut buffer[..own_bytes(stored)];
            read_value(tensors, port, stored.elements().start, bytes).map_err(|error| {
                let cause = format!("it failed during the load, so only some variables have its values: {error}");
                Error::io("read", tensors[0].path(), &std::io::Error::other(cause))
            })?;
            self.write_stored(&mut queue, stored, bytes)?;
        }
        if supersedes {
            queue.variables.pending = PendingTensors::default();
        }
        queue.variables.pending.extend(remaining);
        Ok(queue.variables.pending.report.clone())
    }
}
