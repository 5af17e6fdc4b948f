//! Typed values in ordinary host memory.

use std::fmt;
use std::sync::Arc;

use super::{DType, Element, Error, Result, Value};

/// An immutable list of elements on the host. Clones share the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HostTensor {
    dtype: DType,
    bytes: Arc<[u8]>,
}

impl HostTensor {
    pub(crate) fn new<T: Element>(values: &[T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytes_of(values).into() }
    }

    /// Casts each value to `dtype`.
    pub(crate) fn collect(dtype: DType, values: impl ExactSizeIterator<Item = Value>) -> Self {
        let mut bytes = vec![0; values.len() * dtype.size()];
        for (slot, value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
            value.write(dtype, slot);
        }
        Self { dtype, bytes: bytes.into() }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = Value> {
        self.bytes.chunks_exact(self.dtype.size()).map(|bytes| Value::read(self.dtype, bytes))
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.len())
    }
}

pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

pub(crate) fn values_of<T: Element>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>()).map(T::from_bytes).collect()
}

/// Zeros, or an error where `vec!` would abort the process.
pub(crate) fn zeroed_bytes(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory { needed: len, available: 0 })
}
