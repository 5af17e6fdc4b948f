//! Atomic file replacement: whenever the process or the machine stops, the file is either the old one or the new one.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use crate::base::{Error, Result};

/// Linux's own limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;
/// A longer name leaves no room for the additions that make it a temporary one.
const MAX_NAME_BYTES: usize = 100;

/// Writes a file as [`Engine::save`](crate::Engine::save) does: atomically, through any link, and with the old file's
/// owner and permissions. After an error the old file is still there.
pub fn write_file(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
    let path = path.as_ref();
    replace_file(path, |file| file.write_all(bytes.as_ref()).map_err(|error| Error::io("write", path, &error)))
}

/// Checks that a save to `path` would not be refused, which is worth knowing before a long run. Returns the absolute
/// path that it would write, with every link followed.
pub fn check_writable(path: impl AsRef<Path>) -> Result<PathBuf> {
    let path = path.as_ref();
    let checked = ReplacedFile::of(path).and_then(|replaced| {
        tempfile::tempfile_in(&replaced.folder).map_err(|error| io::Error::from(error.kind()))?;
        Ok(replaced.folder.canonicalize()?.join(replaced.name))
    });
    checked.map_err(|error| Error::io("write", path, &error))
}

/// Lets `fill` write a temporary file beside `path`, syncs that, and renames it to `path`.
pub(crate) fn replace_file(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let failed = |error: io::Error| Error::io("write", path, &error);
    let replaced = ReplacedFile::of(path).map_err(failed)?;
    let (mut file, partial) = replaced.create_partial().map_err(failed)?;
    let prepared = replaced.old.iter().try_for_each(|old| copy_access(old, &file));
    let written = prepared.map_err(failed).and_then(|()| fill(&mut file));
    let target = replaced.folder.join(&replaced.name);
    if let Err(error) =
        written.and_then(|()| file.sync_all().and_then(|()| fs::rename(&partial, target)).map_err(failed))
    {
        _ = fs::remove_file(&partial);
        return Err(error);
    }
    // Syncing the folder makes the rename durable. One that may not be listed cannot be opened for that, and the new
    // file is in place either way, so this is no error.
    if let Ok(Err(error)) = File::open(&replaced.folder).map(|folder| folder.sync_all()) {
        tracing::warn!("{} is saved, but a power failure may bring the old file back: {error}", path.display());
    }
    Ok(())
}

/// The file that a path leads to, which need not exist.
struct ReplacedFile {
    folder: PathBuf,
    name: OsString,
    old: Option<Metadata>,
}

impl ReplacedFile {
    /// Fails unless the file is absent, or is a regular one that may be written.
    fn of(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let mut target = path.to_owned();
        for _ in 0..MAX_LINKS {
            let Ok(link) = target.read_link() else { break };
            target = folder_of(&target).join(link);
        }
        let is_directory =
            old.as_ref().is_some_and(Metadata::is_dir) || target.to_string_lossy().ends_with(std::path::is_separator);
        let Some(name) = target.file_name().filter(|_| !is_directory) else {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is a directory"));
        };
        let folder = folder_of(&target);
        match &old {
            Some(old) if !old.is_file() => {
                return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
            }
            // A rename needs no right to the file itself, and root has every right, so both are checked here.
            Some(old) if old.permissions().readonly() => {
                let subject = if target == path { "it".to_owned() } else { format!("its target {}", target.display()) };
                return Err(io::Error::new(ErrorKind::PermissionDenied, format!("{subject} is read-only")));
            }
            Some(_) => drop(OpenOptions::new().write(true).open(path)?),
            None if !folder.exists() => return Err(io::Error::new(ErrorKind::NotFound, "its folder does not exist")),
            None => {}
        }
        Ok(Self { folder: folder.to_owned(), name: name.to_owned(), old })
    }

    /// Creates the temporary file. It is `.<name>.partial` if that can be had, so that a killed process leaves one
    /// stray file, which the next save removes. A lock tells a file that is being written from a stray one.
    fn create_partial(&self) -> io::Result<(File, PathBuf)> {
        let create = |path: &Path| File::create_new(path);
        let name = partial_name(&self.name);
        let path = self.folder.join(&name);
        remove_stray(&path);
        if let Ok(file) = create(&path) {
            // Some network file systems have no locks. No writer removes a file there.
            if file.lock().is_err() || is_still_at(&file, &path) {
                return Ok((file, path));
            }
        }
        let unique = tempfile::Builder::new().prefix(&name).make_in(&self.folder, create);
        Ok(unique.map_err(|error| io::Error::from(error.kind()))?.keep()?)
    }
}

/// The folder that holds `path`, which is `.` for a bare name.
pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn partial_name(name: &OsStr) -> OsString {
    if name.len() <= MAX_NAME_BYTES {
        return [".".as_ref(), name, ".partial".as_ref()].into_iter().collect();
    }
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    format!(".{:016x}.partial", hasher.finish()).into()
}

/// Removes the file at `path`, if that is allowed and no writer holds its lock.
fn remove_stray(path: &Path) {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    // NFS locks only a file that is open for writing.
    let opened = options.clone().write(true).open(path).or_else(|_| options.read(true).open(path));
    if let Ok(file) = opened
        && file.try_lock().is_ok()
        && is_still_at(&file, path)
    {
        _ = fs::remove_file(path);
    }
}

/// Gives `file` the permissions of the file that it replaces, and as much of its ownership as this user may give away.
fn copy_access(old: &Metadata, file: &File) -> io::Result<()> {
    #[cfg(unix)]
    {
        _ = fchown(file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(file, None, Some(old.gid())));
    }
    file.set_permissions(old.permissions())
}

/// Whether `path` still names `file`. Another writer may have renamed or removed it before we had the lock.
#[cfg(unix)]
fn is_still_at(file: &File, path: &Path) -> bool {
    let identity = |found: io::Result<Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    identity(file.metadata()).is_some_and(|opened| identity(fs::metadata(path)) == Some(opened))
}

#[cfg(not(unix))]
fn is_still_at(_: &File, path: &Path) -> bool {
    path.exists()
}
