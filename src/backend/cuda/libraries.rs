//! Loads NVIDIA's libraries: of each, the first on the search path that suits the driver and the GPU.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::search_path::{directories, entries};
use crate::base::{Error, Result};

/// The first CUDA whose kernels may take more than 4 KiB of arguments.
const MIN_VERSION: Version = Version { major: 12, minor: 1 };
/// The newest major version whose interfaces are known.
pub(super) const NEWEST_MAJOR: u32 = 13;
/// The first compute capability after Volta. CUDA 13 and cuDNN 9.11 support none before it.
pub(super) const TURING: u32 = 75;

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
            #[cfg(test)]
            #[allow(dead_code, reason = "not every library has a mock")]
            const NAMES: &[&str] = &[$(stringify!($name)),*];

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

/// Why a file is passed over.
pub(super) enum Rejection {
    /// It is not the library, or not a usable one.
    Unusable(String),
    /// This version of it has no code for the GPU.
    LacksGpu { version: Version, capability: u32, remedy: String },
}

impl From<String> for Rejection {
    fn from(reason: String) -> Self {
        Self::Unusable(reason)
    }
}

/// The newest major version of CUDA that both a driver of version `major` and the GPU can use. A hint to install a library
/// must not name a later one.
pub(super) fn newest_usable_major(major: u32, capability: u32) -> u32 {
    if capability < TURING { major.min(12) } else { major }
}

impl LibrarySpec {
    /// pip's argument for the package of this major version of CUDA.
    pub fn pip_package(&self, major: u32) -> String {
        match major {
            _ if self.pip.ends_with("-cu") => format!("{}{major}", self.pip),
            12 => format!("{}-cu12", self.pip),
            _ => format!("'{}=={major}.*'", self.pip),
        }
    }

    /// The rejection of a `version` from CUDA 13 or later, for a Volta GPU.
    pub fn dropped_volta(&self, version: Version, capability: u32) -> Rejection {
        let remedy = format!(
            "CUDA 13 has dropped Volta, so install CUDA 12's with `pip install {}` or `conda install -c conda-forge {} \
             cuda-version=12`",
            self.pip_package(12),
            self.conda
        );
        Rejection::LacksGpu { version, capability, remedy }
    }

    /// Opens the first library that `accept` takes, and that works with a driver of CUDA version `major`. Cubins are
    /// compatible across minor versions, so the library's minor version may be ahead of the driver's.
    pub fn open<T>(
        &self,
        major: u32,
        env_var: impl Fn(&str) -> Option<OsString>,
        accept: impl Fn(Library) -> std::result::Result<(T, Version), Rejection>,
    ) -> Result<T> {
        let major = major.min(NEWEST_MAJOR);
        let mut tried = Vec::new();
        let mut mismatch = None;
        let mut lacks_gpu = None;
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
                match load(&file).map_err(|error| load_error_text(&error).into()).and_then(&accept) {
                    Ok((loaded, version)) if version >= MIN_VERSION && version.major <= major => {
                        tracing::debug!(file = %file.display(), %version, "loaded");
                        std::mem::forget(companions);
                        return Ok(loaded);
                    }
                    Ok((_, version)) => _ = mismatch.get_or_insert((file, version)),
                    Err(Rejection::Unusable(reason)) => tried.push(format!("{}: {reason}", file.display())),
                    Err(Rejection::LacksGpu { version, capability, remedy }) => {
                        lacks_gpu.get_or_insert_with(|| Error::VersionMismatch {
                            library: file.display().to_string(),
                            found: version.to_string(),
                            needed: format!("a version that supports the GPU, sm_{capability} ({remedy})"),
                        });
                    }
                }
            }
        }
        if let Some(error) = lacks_gpu {
            return Err(error);
        }
        let pip = self.pip_package(major);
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

fn files_named(directory: &Path, stem: &str) -> Vec<PathBuf> {
    entries(directory, &format!("{stem}.so"))
}

/// Builds a shared library at `path` under `root`. Of `functions`, those that `source` does not define do nothing.
#[cfg(test)]
pub(super) fn build_mock(root: &Path, path: &str, source: &str, functions: &[&str]) {
    let missing = functions.iter().filter(|name| !source.contains(&format!(" {name}(")));
    let stubs: String = missing.map(|name| format!("int {name}(void) {{ return 0; }}\n")).collect();
    let file = root.join("mock.c");
    let library = root.join(path);
    std::fs::create_dir_all(library.parent().unwrap()).unwrap();
    std::fs::write(&file, stubs + source).unwrap();
    let built = std::process::Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([library, file]).status();
    assert!(built.unwrap().success());
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPEC: LibrarySpec =
        LibrarySpec { stem: "librefrain_mock", companion: None, pip: "nvidia-mock", conda: "mock" };

    /// Builds a library that only knows its version, at `path` under `root`.
    fn install(root: &Path, path: &str, major: u32, minor: u32) {
        build_mock(root, path, &format!("unsigned version(void) {{ return {}; }}", 100 * major + minor), Mock::NAMES);
    }

    functions!(Mock { version() -> u32; });

    fn open(env_var: &str, value: &Path, driver: u32) -> Result<String> {
        open_with(|name| (name == env_var).then(|| value.into()), driver)
    }

    fn open_with(env_var: impl Fn(&str) -> Option<OsString>, driver: u32) -> Result<String> {
        SPEC.open(driver, env_var, |library| {
            // SAFETY: the mock's function takes nothing.
            let number = Mock::load(library).map(|mock| unsafe { (mock.version)() })?;
            let version = Version { major: number / 100, minor: number % 100 };
            Ok((version.to_string(), version))
        })
    }

    #[test]
    fn versioned_names_are_found_in_toolkits_and_in_pip_and_conda_packages() {
        for (env_var, value, path) in [
            ("CUDA_HOME", "", "lib64/librefrain_mock.so.12"),
            ("CUDA_HOME", "", "extras/CUPTI/lib64/librefrain_mock.so.12"),
            ("CONDA_PREFIX", "", "targets/x86_64-linux/lib/librefrain_mock.so.12.9.41"),
            ("VIRTUAL_ENV", "", "lib/python3.12/site-packages/nvidia/cuda_mock/lib/librefrain_mock.so.12"),
            ("PATH", "bin", "lib/python3.11/dist-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
            ("PATH", "bin", "lib64/python3.11/site-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
            ("PATH", "shims", "versions/3.12.4/lib/python3.12/site-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
            ("PATH", "shims", "installs/python/3.9/lib/python3.9/site-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
            ("PYTHONUSERBASE", "", "lib/python3.12/site-packages/nvidia/cu12/lib/librefrain_mock.so.12"),
        ] {
            let root = tempfile::tempdir().unwrap();
            install(root.path(), path, 12, 9);
            assert_eq!(open(env_var, &root.path().join(value), 12).unwrap(), "12.9", "{env_var}");
        }
    }

    #[test]
    fn the_python_that_pyenv_has_selected_comes_first() {
        let root = tempfile::tempdir().unwrap();
        for (python, minor) in [("3.1.5", 4), ("3.11.9", 5), ("project", 6)] {
            let path = format!("versions/{python}/lib/python3/site-packages/nvidia/cu12/lib/librefrain_mock.so.12");
            install(root.path(), &path, 12, minor);
        }
        for (selection, version) in [("3.1", "12.4"), ("3.11.9", "12.5"), ("system:project:3.1", "12.6")] {
            let env_var = |name: &str| match name {
                "PATH" => Some(root.path().join("shims").into()),
                _ => (name == "PYENV_VERSION").then(|| selection.into()),
            };
            assert_eq!(open_with(env_var, 12).unwrap(), version);
        }
    }

    #[test]
    fn a_link_on_the_path_leads_to_its_pythons_packages() {
        let root = tempfile::tempdir().unwrap();
        install(root.path(), "cpython/lib/python3.13/site-packages/nvidia/cu12/lib/librefrain_mock.so.12", 12, 9);
        let [python, link] = ["cpython/bin/python3.13", "bin/python3"].map(|path| root.path().join(path));
        [&python, &link].iter().for_each(|file| std::fs::create_dir(file.parent().unwrap()).unwrap());
        std::fs::write(&python, "").and_then(|()| std::os::unix::fs::symlink(&python, link)).unwrap();
        assert_eq!(open("PATH", &root.path().join("bin"), 12).unwrap(), "12.9");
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
