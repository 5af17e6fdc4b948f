//! Compiled kernels on disk. An entry is the SHA-256 of a cubin, followed by the cubin.
//!
//! The cache only saves time: if an entry is damaged, or cannot be read or written, the kernel is compiled again.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Once;

use etcetera::BaseStrategy;
use sha2::{Digest, Sha256};

use crate::base::SharedSort;

/// Beyond this size, the oldest entries are removed until the cache is at most half as large.
const MAX_CACHE_BYTES: u64 = 512 << 20;
const EXTENSION: &str = "cubin-entry";

pub(super) struct Cache {
    directory: Option<PathBuf>,
}

impl Cache {
    /// The directory in `REFRAIN_CACHE`, or `refrain` in the user's cache directory.
    pub fn open() -> Self {
        let chosen = std::env::var_os("REFRAIN_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from);
        Self { directory: chosen.or_else(|| Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("refrain"))) }
    }

    /// The file name of an entry. `parts` must include everything that affects the cubin.
    pub fn key(parts: &[&str]) -> String {
        let digest = parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part).chain_update([0]));
        format!("{:x}.{EXTENSION}", digest.finalize())
    }

    pub fn load(&self, key: &str) -> Option<Vec<u8>> {
        let entry = std::fs::read(self.directory.as_ref()?.join(key)).ok()?;
        let (digest, cubin) = entry.split_at_checked(Sha256::output_size())?;
        (Sha256::digest(cubin)[..] == *digest).then(|| cubin.to_vec())
    }

    pub fn store(&self, key: &str, cubin: &[u8]) {
        static PRUNED: Once = Once::new();
        let Some(directory) = &self.directory else { return };
        PRUNED.call_once(|| prune(directory, MAX_CACHE_BYTES));
        let write = || -> std::io::Result<()> {
            std::fs::create_dir_all(directory)?;
            let mut file = tempfile::NamedTempFile::new_in(directory)?;
            file.write_all(&[&Sha256::digest(cubin)[..], cubin].concat())?;
            file.persist(directory.join(key))?;
            Ok(())
        };
        if let Err(error) = write() {
            tracing::warn!(directory = %directory.display(), %error, "a kernel was not cached");
        }
    }
}

fn prune(directory: &Path, limit: u64) {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let ours = paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION));
    let mut entries: Vec<_> =
        ours.filter_map(|path| path.metadata().ok().map(|file| (file.modified().ok(), file.len(), path))).collect();
    let mut total: u64 = entries.iter().map(|(_, bytes, _)| bytes).sum();
    if total <= limit {
        return;
    }
    entries.order_by(Ord::cmp);
    for (_, bytes, path) in entries {
        if total > limit / 2 && std::fs::remove_file(path).is_ok() {
            total -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache { directory: Some(directory.path().join("new")) };
        let key = Cache::key(&["a", "b"]);
        assert_ne!(key, Cache::key(&["ab", ""]));
        assert_eq!(cache.load(&key), None);
        cache.store(&key, b"a cubin");
        assert_eq!(cache.load(&key).unwrap(), b"a cubin");

        let path = directory.path().join("new").join(&key);
        let whole = std::fs::read(&path).unwrap();
        for len in 0..whole.len() {
            std::fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(cache.load(&key), None);
        }
    }

    #[test]
    fn pruning_removes_only_entries() {
        let directory = tempfile::tempdir().unwrap();
        let cache = Cache { directory: Some(directory.path().into()) };
        std::fs::write(directory.path().join("notes.cubin"), [0; 1000]).unwrap();
        (0..10).for_each(|i| cache.store(&Cache::key(&[&i.to_string()]), &[0; 68]));
        prune(directory.path(), 1000);
        assert_eq!(directory.path().read_dir().unwrap().count(), 11);
        prune(directory.path(), 800);
        assert_eq!(directory.path().read_dir().unwrap().count(), 5);
        assert!(directory.path().join("notes.cubin").exists());
    }
}
