//! What a file's extension says that it holds.

use std::path::Path;

use refrain::inspect::Format;

#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Onnx,
    Npy,
    Npz,
    /// A `TensorProto`.
    Proto,
    /// A dump, a profile or the like.
    Report(Format),
    Other,
}

impl FileKind {
    pub fn of(file: impl AsRef<Path>) -> Self {
        match &*file.as_ref().extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "onnx" => Self::Onnx,
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "pb" => Self::Proto,
            "txt" => Self::Report(Format::Text),
            "dot" | "gv" => Self::Report(Format::Dot),
            "json" => Self::Report(Format::Json),
            "html" | "htm" => Self::Report(Format::Html),
            _ => Self::Other,
        }
    }
}
