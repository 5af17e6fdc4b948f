//! Where the commands write, and in which format.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use refrain::inspect::Format;

use crate::{CommandError, CommandResult};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FormatName {
    Text,
    Dot,
    Json,
    Html,
}

pub fn has_extension(file: &Path, extension: &str) -> bool {
    file.extension().is_some_and(|found| found.eq_ignore_ascii_case(extension))
}

/// The format that `--format` names, or else that of the file's extension, or else `default`.
pub fn format(named: Option<FormatName>, file: Option<&Path>, default: Format) -> Format {
    let extension = file.and_then(Path::extension).map(|extension| extension.to_string_lossy().to_lowercase());
    match (named, extension.as_deref()) {
        (Some(FormatName::Text), _) | (None, Some("txt")) => Format::Text,
        (Some(FormatName::Dot), _) | (None, Some("dot" | "gv")) => Format::Dot,
        (Some(FormatName::Json), _) | (None, Some("json")) => Format::Json,
        (Some(FormatName::Html), _) | (None, Some("html" | "htm")) => Format::Html,
        (None, _) => default,
    }
}

/// The file's name without its folder, which would make dumps differ between machines.
pub fn title(graph: &Path) -> String {
    graph.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Checks the output `files` before a long run: each must be writable, and none may overwrite another or one of
/// `inputs`.
pub fn expect_writable(files: &[&Option<PathBuf>], inputs: &[&Path]) -> CommandResult {
    let mut used_paths: Vec<_> = inputs.iter().flat_map(|path| path.canonicalize()).collect();
    for file in files.iter().copied().flatten() {
        let failed = |reason: &dyn Display| CommandError::Failed(format!("cannot write {}: {reason}", file.display()));
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let target = match file.canonicalize() {
            Ok(target) if target.is_dir() => return Err(failed(&"it is a directory")),
            Ok(target) => target,
            Err(_) => {
                let folder = tempfile::tempfile_in(folder).and_then(|_| folder.canonicalize());
                let explain = |error: std::io::Error| match error.kind() {
                    std::io::ErrorKind::NotFound => failed(&"its folder does not exist"),
                    other => failed(&other),
                };
                folder.map_err(explain)?.join(file.file_name().unwrap_or_default())
            }
        };
        if used_paths.contains(&target) {
            return Err(CommandError::Misuse(format!(
                "{} is named twice, and one would replace the other",
                file.display()
            )));
        }
        used_paths.push(target);
    }
    Ok(())
}

/// Writes to `file`, or else to `out`. An existing regular file is replaced atomically.
pub fn write(file: Option<&Path>, bytes: impl AsRef<[u8]>, out: &mut impl Write) -> CommandResult {
    let bytes = bytes.as_ref();
    let Some(file) = file else { return Ok(out.write_all(bytes)?) };
    let replace = || -> std::io::Result<()> {
        let Some(old) = file.metadata().ok().filter(|old| old.is_file()) else { return std::fs::write(file, bytes) };
        let target = file.canonicalize()?;
        let mut new = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
        new.write_all(bytes)?;
        new.as_file().set_permissions(old.permissions())?;
        Ok(new.persist(target).map(drop)?)
    };
    replace().map_err(|error| CommandError::Failed(format!("cannot write {}: {error}", file.display())))
}
