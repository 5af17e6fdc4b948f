//! Checkpoints, as safetensors files.
//!
//! - `save`: writes an engine's variables
//! - `load`: reads them in place, and keeps tensors whose variables do not exist yet
//! - `options`: filtering, renaming and converting, for both

mod load;
mod options;
mod save;

pub(super) use load::PendingTensors;
pub use options::{LoadOptions, SaveOptions};

use std::borrow::Cow;

use crate::base::{DType, Value};

/// Converts floats to another type. The error says which value would overflow.
fn convert(bytes: &[u8], from: DType, to: DType) -> Result<Cow<'_, [u8]>, String> {
    if from == to {
        return Ok(bytes.into());
    }
    let mut converted = vec![0; bytes.len() / from.size() * to.size()];
    for (element, slot) in bytes.chunks_exact(from.size()).zip(converted.chunks_exact_mut(to.size())) {
        let value = Value::read(from, element);
        value.fit(to).ok_or_else(|| format!("it holds {value}, which overflows {to}"))?.write(to, slot);
    }
    Ok(converted.into())
}
