//! Element types, shapes, errors and host values. Depends on nothing else in the crate.

mod dims;
mod draw;
mod dtype;
mod error;
mod host;
pub(crate) mod memory;
mod number;
pub(crate) mod random;
pub(crate) mod shape;
mod site;
mod sort;

pub use dims::{Bounds, Dim, Dims, IntoShape};
pub(crate) use draw::{Distribution, RandomFill, Truncation};
pub use dtype::{DType, Element};
pub use error::{Error, ProtoFault, Result};
pub(crate) use error::{nearest, panic_text};
pub use host::HostTensor;
pub(crate) use host::{bytes_of, values_of};
pub use memory::address_limit;
pub(crate) use memory::zeroed_bytes;
pub use number::Number;
pub(crate) use number::{Value, gcd};
pub(crate) use shape::Shape;
pub use site::Site;
pub(crate) use site::{Label, Printable};
pub(crate) use sort::{SharedSort, inserted};
