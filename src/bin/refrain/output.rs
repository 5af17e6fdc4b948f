//! Where the commands write, and in which format.

use std::io::Write;
use std::path::{Path, PathBuf};

use refrain::inspect::Format;

use crate::file_kind::FileKind;
use crate::{CommandError, CommandResult};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum FormatName {
    Text,
    Dot,
    Json,
    Html,
}

/// The format that `--format` names, or else that of the file's extension, or else `default`.
pub fn format(named: Option<FormatName>, file: Option<&Path>, default: Format) -> Format {
    match (named, file.map(FileKind::of)) {
        (Some(FormatName::Text), _) => Format::Text,
        (Some(FormatName::Dot), _) => Format::Dot,
        (Some(FormatName::Json), _) => Format::Json,
        (Some(FormatName::Html), _) => Format::Html,
        (None, Some(FileKind::Report(format))) => format,
        (None, _) => default,
    }
}

/// The file's name without its folder, which would make dumps differ between machines.
pub fn title(graph: &Path) -> String {
    graph.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Checks the output `files` before a long run: each must be writable, and none may overwrite another or one of
/// `inputs`.
pub fn expect_writable(files: &[&Option<PathBuf>], inputs: &[impl AsRef<Path>]) -> CommandResult {
    let mut used_paths: Vec<_> = inputs.iter().flat_map(|path| path.as_ref().canonicalize()).collect();
    for file in files.iter().copied().flatten() {
        let target =
            if is_stream(file) { file.canonicalize().unwrap_or(file.clone()) } else { refrain::check_writable(file)? };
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

/// Whether `file` is a pipe, a terminal or the like, which is written to and cannot be replaced.
fn is_stream(file: &Path) -> bool {
    file.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

/// Writes to `file`, or else to `out`. A regular file is replaced atomically.
pub fn write(file: Option<&Path>, bytes: impl AsRef<[u8]>, out: &mut impl Write) -> CommandResult {
    match file {
        None => Ok(out.write_all(bytes.as_ref())?),
        Some(file) if is_stream(file) => std::fs::write(file, bytes)
            .map_err(|error| CommandError::Failed(format!("cannot write {}: {error}", file.display()))),
        Some(file) => Ok(refrain::write_file(file, bytes)?),
    }
}
