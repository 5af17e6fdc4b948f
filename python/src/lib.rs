//! `refrain._native`, which only the package beside it calls. `refrain/_native.pyi` documents it.
//!
//! The package passes raw addresses, and keeps the memory behind them alive. The `SAFETY` comments rely on that.

#[path = "../../src/bin/refrain/command.rs"]
mod command;
mod dict_watcher;
mod engine;
mod executable;
mod guards;
mod launcher;
mod leaves;
mod program;
mod words;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::{PyMemoryError, PyOSError};
use pyo3::prelude::*;
use refrain::{Error, for_python};

use self::command::*;

pyo3::import_exception!(refrain._errors, CaptureError);

/// An error from lowering, compiling or writing a graph.
fn capture_error(error: Error) -> PyErr {
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        Error::Io { .. } => PyOSError::new_err(error.to_string()),
        _ => CaptureError::new_err(error.to_string()),
    }
}

#[pyfunction]
fn lowered_ops() -> Vec<&'static str> {
    for_python::lowered_ops()
}

#[pyfunction]
fn prefer_libraries_in(directories: Vec<PathBuf>) {
    for_python::prefer_libraries_in(directories);
}

#[pyfunction]
fn run_command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| exit_code_of(args))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::engine::Engine;
    #[pymodule_export]
    use super::executable::Executable;
    #[pymodule_export]
    use super::guards::Guards;
    #[pymodule_export]
    use super::launcher::Launcher;
    #[pymodule_export]
    use super::leaves::Flattener;
    #[pymodule_export]
    use super::program::Program;
    #[pymodule_export]
    use super::{lowered_ops, prefer_libraries_in, run_command};
}
