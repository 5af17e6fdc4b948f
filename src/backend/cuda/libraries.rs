//! Finds NVIDIA's libraries: under `CUDA_HOME`, on the system path, and in pip's and conda's packages.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::base::{Error, Result};

/// The first CUDA whose kernels may take more than 4 KiB of arguments.
const MIN_VERSION: Version = Version { major: 12, minor: 1 };
/// The newest major version whose interfaces are known.
pub(super) const NEWEST_MAJOR: u32 = 13;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Declares a table of a library's functions. It owns the library, so they stay callable.
macro_rules! functions {
    ($table:ident { $($name:ident($($arg:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case, reason = "the fields have the names of the C functions")]
        struct $table {
            $($name: unsafe extern "C" fn($($arg),*) -> $result,)*
            _library: libloading::Library,
        }

        impl $table {
            fn load(library: libloading::Library) -> std::result::Result<Self, String> {
                // SAFETY: the signatures are those of the library's header.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(|_| concat!("no ", stringify!($name)))?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

pub(super) use functions;

/// A library to load, and the packages that provide it.
pub(super) struct LibrarySpec {
    /// The file name up to `.so`.
    pub stem: &'static str,
    /// A library that this one opens by bare name, and that therefore has to be loaded first, from the same directory.
    pub companion: Option<&'static str>,
    /// The pip package. If the name ends in `-cu`, CUDA's major version is appended.
    pub pip: &'static str,
    pub conda: &'static str,
}

impl LibrarySpec {
    /// Opens the first library that `accept` takes, and that works with a driver of CUDA version `major`. Cubins are
    /// compatible across minor versions, so the library's minor version may be ahead of the driver's.
    pub fn open<T>(
        &self,
        major: u32,
        env_var: impl Fn(&str) -> Option<OsString>,
        accept: impl Fn(Library) -> std::result::Result<(T, Version), String>,
    ) -> Result<T> {
        let major = major.min(NEWEST_MAJOR);
        let mut tried = Vec::new();
        let mut mismatch = None;
        for directory in directories(&env_var) {
            let files = match &directory {
                Some(directory) => files_named(directory, self.stem),
                None => [".13", ".12", "", ".14", ".11", ".2"]
                    .iter()
                    .map(|end| format!("{}.so{end}", self.stem).into())
                    .collect(),
            };
            if let (Some(directory), []) = (&directory, &files[..]) {
                tried.push(format!("{}: not there", directory.display()));
            }
            for file in files {
                let companion_files =
                    directory.iter().zip(self.companion).flat_map(|(directory, stem)| files_named(directory, stem));
                // SAFETY: loading runs the initialisers of a library that the user installed for this.
                let load = |file: &Path| unsafe { Library::new(file) };
                let companions: Vec<_> = companion_files.flat_map(|file| load(&file)).collect();
                match load(&file).map_err(|error| load_error_text(&error)).and_then(&accept) {
                    Ok((loaded, version)) if version >= MIN_VERSION && version.major <= major => {
                        tracing::debug!(file = %file.display(), %version, "loaded");
                        std::mem::forget(companions);
                        return Ok(loaded);
                    }
                    Ok((_, version)) => _ = mismatch.get_or_insert((file, version)),
                    Err(reason) => tried.push(format!("{}: {reason}", file.display())),
                }
            }
        }
        let pip = match major {
            _ if self.pip.ends_with("-cu") => format!("{}{major}", self.pip),
            12 => format!("{}-cu12", self.pip),
            _ => format!("'{}=={major}.*'", self.pip),
        };
        let install = format!(
            "install it with `pip install {pip}` or `conda install -c conda-forge {}`, or set CUDA_HOME",
            self.conda
        );
        Err(match mismatch {
            Some((file, version)) => Error::VersionMismatch {
                library: file.display().to_string(),
                found: version.to_string(),
                needed: format!("a version from {MIN_VERSION} to {major}.x ({install})"),
            },
            None => Error::LibraryNotFound { name: self.stem.to_owned(), tried, install },
        })
    }
}

fn load_error_text(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// Where to look, in order. `None` stands for the system's own search path.
fn directories(env_var: &impl Fn(&str) -> Option<OsString>) -> Vec<Option<PathBuf>> {
    let env_path = |name: &str| env_var(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let toolkit_dirs = |root: PathBuf| {
        let targets = entries(&root.join("targets"), "").into_iter().map(|target| target.join("lib"));
        let cupti = Some(root.join("extras/CUPTI/lib64")).filter(|lib| lib.is_dir());
        [root.join("lib64"), root.join("lib")].into_iter().chain(targets).chain(cupti).map(Some).collect::<Vec<_>>()
    };
    let mut found: Vec<_> =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env_path).flat_map(toolkit_dirs).collect();
    found.push(None);
    found.extend(env_path("CONDA_PREFIX").into_iter().flat_map(toolkit_dirs));

    // Each Python keeps pip's packages under its prefix, which is the parent of its `bin`.
    let path = env_var("PATH").unwrap_or_default();
    let on_path =
        std::env::split_paths(&path).filter(|bin| bin.is_absolute()).filter_map(|bin| bin.parent().map(Path::to_owned));
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env_path)
        .chain(on_path)
        .chain(env_path("HOME").map(|home| home.join(".local")));
    let pythons = prefixes.flat_map(|prefix| entries(&prefix.join("lib"), "python"));
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    let python_path = env_var("PYTHONPATH").unwrap_or_default();
    let sites = std::env::split_paths(&python_path).filter(|site| site.is_absolute()).chain(sites);
    found.extend(
        sites
            .flat_map(|site| entries(&site.join("nvidia"), ""))
            .map(|package| package.join("lib"))
            .filter(|lib| lib.is_dir())
            .map(Some),
    );
    found.extend(toolkit_dirs("/usr/local/cuda".into()));

    let mut seen = std::collections::HashSet::new();
    found.retain(|directory| seen.insert(directory.clone()));
    found
}

/// The entries of a directory whose names start with `prefix`, newest version first.
fn entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = directory.read_dir().into_iter().flatten().flatten();
    let mut found: Vec<_> =
        all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect();
    found.sort_by(|a, b| b.cmp(a));
    found
}

fn files_named(directory: &Path, stem: &str) -> Vec<PathBuf> {
    entries(directory, &format!("{stem}.so"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: LibrarySpec =
        LibrarySpec { stem: "librefrain_mock", companion: None, pip: "nvidia-mock", conda: "mock" };

    /// Builds a library that only knows its version, at `path` under `root`.
    fn install(root: &Path, path: &str, major: u32, minor: u32) {
        let source = root.join("mock.c");
        let library = root.join(path);
        std::fs::create_dir_all(library.parent().unwrap()).unwrap();
        std::fs::write(&source, format!("unsigned version(void) {{ return {}; }}", 100 * major + minor)).unwrap();
        let built = std::process::Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, source]).status();
        assert!(built.unwrap().success());
    }

    fn open(env_var: &str, value: &Path, driver: u32) -> Result<String> {
        functions!(Mock { version() -> u32; });
        SPEC.open(
            driver,
            |name| (name == env_var).then(|| value.into()),
            |library| {
                // SAFETY: the mock's function takes nothing.
                let number = Mock::load(library).map(|mock| unsafe { (mock.version)() })?;
                let version = Version { major: number / 100, minor: number % 100 };
                Ok((version.to_string(), version))
            },
        )
    }

    #[test]
    fn versioned_names_are_found_in_toolkits_and_in_pip_and_conda_packages() {
        for (env_var, value, path) in [
            ("CUDA_HOME", "", "lib64/librefrain_mock.so.12"),
            ("CUDA_HOME", "", "extras/CUPTI/lib64/librefrain_mock.so.12"),
            ("CONDA_PREFIX", "", "targets/x86_64-linux/lib/librefrain_mock.so.12.9.41"),
            ("VIRTUAL_ENV", "", "lib/python3.12/site-packages/nvidia/cuda_mock/lib/librefrain_mock.so.12"),
            ("PATH", "bin", "lib/python3.11/dist-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
        ] {
            let root = tempfile::tempdir().unwrap();
            install(root.path(), path, 12, 9);
            assert_eq!(open(env_var, &root.path().join(value), 12).unwrap(), "12.9", "{env_var}");
        }
    }

    #[test]
    fn a_version_that_the_driver_cannot_run_is_passed_over_or_named() {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), "lib/librefrain_mock.so.13", 13, 1);
        assert!(
            matches!(open("CUDA_HOME", root.path(), 12), Err(Error::VersionMismatch { found, .. }) if found == "13.1")
        );
        install(root.path(), "lib/librefrain_mock.so.12", 12, 4);
        assert_eq!(open("CUDA_HOME", root.path(), 12).unwrap(), "12.4");
        assert_eq!(open("CUDA_HOME", root.path(), 13).unwrap(), "13.1");
    }

    #[test]
    fn a_missing_library_says_what_was_tried_and_how_to_install_it() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("lib")).unwrap();
        std::fs::write(root.path().join("lib/librefrain_mock.so.13"), "not a library").unwrap();
        let error = open("CUDA_HOME", root.path(), 13).unwrap_err();
        assert!(matches!(error, Error::LibraryNotFound { .. }));
        for part in [
            "pip install 'nvidia-mock==13.*'",
            "lib64: not there",
            "lib/librefrain_mock.so.13: ",
            "librefrain_mock.so.12: ",
        ] {
            assert!(error.to_string().contains(part), "{part} is not in {error}");
        }
    }
}
