//! Atomic file replacement: whenever the process or the machine stops, the file is either the old one or the new one.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::base::{Error, Result};

/// Lets `fill` write `.<name>.partial` beside `path`, syncs that, and renames it to `path`.
///
/// The temporary name is fixed, so a killed process leaves at most one stray file, which the next save reuses. A lock
/// on that file serializes concurrent writers.
pub(crate) fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let failed = |error: io::Error| Error::io("write", path, &error);
    // If `path` is a symbolic link, its target is replaced.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let old = fs::metadata(&target).ok();
    let Some(name) = target.file_name().filter(|_| old.as_ref().is_none_or(fs::Metadata::is_file)) else {
        return Err(failed(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file")));
    };
    let partial = target.with_file_name([".".as_ref(), name, ".partial".as_ref()].into_iter().collect::<OsString>());
    let mut file = open_locked(&partial).map_err(failed)?;

    // Keep the old permissions, plus the owner's write bit: a read-only stray file would block every later save.
    let permissions = old.map(|old| old.permissions());
    #[cfg(unix)]
    let permissions = permissions.map(|old| fs::Permissions::from_mode(old.mode() | 0o200));
    let prepared =
        file.set_len(0).and_then(|()| permissions.map_or(Ok(()), |permissions| file.set_permissions(permissions)));
    let written = prepared.map_err(failed).and_then(|()| fill(&mut file));
    if let Err(error) =
        written.and_then(|()| file.sync_all().and_then(|()| fs::rename(&partial, &target)).map_err(failed))
    {
        _ = fs::remove_file(&partial);
        return Err(error);
    }
    // The rename is durable only once the directory is synced.
    let directory =
        target.parent().filter(|parent| !parent.as_os_str().is_empty()).map_or(PathBuf::from("."), Path::to_owned);
    if cfg!(unix) { File::open(directory).and_then(|directory| directory.sync_all()).map_err(failed) } else { Ok(()) }
}

/// Opens and locks the file at `path`, and tries again if the previous holder of the lock has renamed it.
fn open_locked(path: &Path) -> io::Result<File> {
    loop {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = options.write(true).create(true).truncate(false).open(path)?;
        // Some network file systems have no locks. One writer at a time is still safe there.
        if file.lock().is_err() || is_still_at(&file, path)? {
            return Ok(file);
        }
    }
}

/// Whether `path` still names `file`. The writer whose lock we waited for may have renamed it.
#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    let opened = file.metadata()?;
    Ok(fs::metadata(path).is_ok_and(|current| (current.dev(), current.ino()) == (opened.dev(), opened.ino())))
}

#[cfg(not(unix))]
fn is_still_at(_: &File, path: &Path) -> io::Result<bool> {
    path.try_exists()
}
