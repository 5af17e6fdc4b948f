//! The directories that may hold NVIDIA's libraries: toolkits, conda environments, and the packages of each Python.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::base::SharedSort;

static PREFERRED: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Puts `directories` before all others, so that a process uses only the libraries that its PyTorch has brought.
pub fn prefer_libraries_in(directories: Vec<PathBuf>) {
    _ = PREFERRED.set(directories);
}

/// Where to look, in order. `None` stands for the system's own search path.
pub(super) fn directories(env_var: &impl Fn(&str) -> Option<OsString>) -> Vec<Option<PathBuf>> {
    let env_path = |name: &str| env_var(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let env_paths = |name: &str| -> Vec<_> {
        std::env::split_paths(&env_var(name).unwrap_or_default()).filter(|path| path.is_absolute()).collect()
    };
    let mut found = Vec::from_iter(PREFERRED.get().into_iter().flatten().cloned().map(Some));
    found.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env_path).flat_map(toolkit));
    found.push(None);
    found.extend(env_path("CONDA_PREFIX").into_iter().flat_map(toolkit));

    let user_prefix = env_path("PYTHONUSERBASE").or_else(|| Some(env_path("HOME")?.join(".local")));
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env_path)
        .chain(env_paths("PATH").into_iter().flat_map(|bin| python_prefixes(&bin, env_var)))
        .chain(user_prefix);
    let pythons =
        prefixes.flat_map(|prefix| ["lib", "lib64"].map(|lib| entries(&prefix.join(lib), "python"))).flatten();
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    let packages = env_paths("PYTHONPATH").into_iter().chain(sites).flat_map(|site| entries(&site.join("nvidia"), ""));
    found.extend(packages.map(|package| package.join("lib")).filter(|lib| lib.is_dir()).map(Some));
    found.extend(toolkit("/usr/local/cuda".into()));

    let mut seen = HashSet::new();
    found.retain(|directory| seen.insert(directory.clone()));
    found
}

fn toolkit(root: PathBuf) -> Vec<Option<PathBuf>> {
    let targets = entries(&root.join("targets"), "").into_iter().map(|target| target.join("lib"));
    let cupti = Some(root.join("extras/CUPTI/lib64")).filter(|lib| lib.is_dir());
    [root.join("lib64"), root.join("lib")].into_iter().chain(targets).chain(cupti).map(Some).collect()
}

/// The prefixes of the Pythons that a directory on `PATH` may start. pip keeps its packages under a prefix.
fn python_prefixes(bin: &Path, env_var: &impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let Some(parent) = bin.parent() else { return Vec::new() };
    if bin.ends_with("shims") {
        return managed_pythons(parent, env_var);
    }
    // A link leads to a Python that is installed elsewhere, as uv's are.
    let linked = bin.join("python3").canonicalize().ok().and_then(|python| Some(python.parent()?.parent()?.to_owned()));
    [parent.to_owned()].into_iter().chain(linked).collect()
}

/// The Pythons of the version manager at `root`, whose shims are scripts that choose among them. Those that pyenv has
/// selected come first.
fn managed_pythons(root: &Path, env_var: &impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let working_directory = std::env::current_dir().unwrap_or_default();
    let mut files =
        working_directory.ancestors().map(|folder| folder.join(".python-version")).chain([root.join("version")]);
    let selection = env_var("PYENV_VERSION")
        .and_then(|names| names.into_string().ok())
        .filter(|names| !names.is_empty())
        .or_else(|| files.find_map(|file| std::fs::read_to_string(file).ok()))
        .unwrap_or_default();
    // pyenv's folder, and that of asdf and mise.
    let mut pythons = ["versions", "installs/python"].map(|folder| entries(&root.join(folder), "")).concat();
    pythons.order_by_key(|python| {
        let version = python.file_name().unwrap_or_default().to_string_lossy();
        // `3.12` selects `3.12.4` too.
        let is_named = |name| version.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        selection.split([':', ' ', '\r', '\n']).position(is_named).unwrap_or(usize::MAX)
    });
    pythons
}

/// The entries of a directory whose names start with `prefix`, in descending order, which puts CUDA 13 before 12.
pub(super) fn entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = directory.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect();
    found.order_by(|a, b| b.cmp(a));
    found
}
