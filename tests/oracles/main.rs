//! Compares Refrain with recorded results of other systems.
//!
//! The cases are read from `REFRAIN_ORACLES`, by default `../shared/oracles`. A kind whose folder is
//! absent is skipped. Each kind's module describes its files.

mod model_average;
#[path = "../../examples/models/mod.rs"]
mod models;
#[path = "../api/multi_rank.rs"]
mod multi_rank;
mod onnx;
mod tensor_proto;
mod training;

use std::io::Write;
use std::path::PathBuf;

/// Says what was left out, past the test harness's capture of output.
fn skip(what: &str) {
    std::io::stderr().write_all(format!("skipped: {what}\n").as_bytes()).unwrap();
}

/// The files of one kind that have this extension.
fn cases(kind: &str, extension: &str) -> Vec<PathBuf> {
    let folder = PathBuf::from(std::env::var_os("REFRAIN_ORACLES").unwrap_or("../shared/oracles".into())).join(kind);
    if !folder.is_dir() {
        skip(&format!("the {kind} oracles, since {} is absent", folder.display()));
        return Vec::new();
    }
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|own| own == extension));
    files.sort();
    assert!(!files.is_empty(), "{} holds no cases", folder.display());
    files
}

trait Real: refrain::Element + Into<f64> + std::ops::Div<Output = Self> {
    fn of(value: f64) -> Self;
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }
}
