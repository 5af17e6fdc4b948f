//! Files. Nothing here knows about a device.

mod atomic;
pub(crate) mod safetensors;

pub(crate) use atomic::replace_file;
