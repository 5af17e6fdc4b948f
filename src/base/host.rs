//! Typed values in ordinary host memory.

use std::fmt;
use std::sync::Arc;

use super::memory::{collected, reserve, zeroed_bytes};
use super::{DType, Element, Error, IntoShape, Result, Shape, Site, Value, shape};

/// An immutable tensor in host memory, whose element type is known only at run time. Clones share the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HostTensor {
    dtype: DType,
    shape: Shape,
    bytes: Arc<Vec<u8>>,
}

impl HostTensor {
    /// A copy of these values, which are in row-major order.
    #[track_caller]
    pub fn new<T: Element>(values: &[T], shape: impl IntoShape) -> Result<Self> {
        let shape = shape.into_shape();
        let what = "HostTensor".to_owned();
        let at = Site::caller();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what, shape, at });
        }
        if shape::count(&shape) != values.len() {
            let expected = format!("{} values for shape {shape:?}", shape::count(&shape));
            return Err(Error::ShapeMismatch { what, expected, found: vec![values.len()], advice: None, at });
        }
        Ok(Self::from_bytes(T::DTYPE, &shape, collected(bytes_of(values).iter().copied())?))
    }

    /// Joins tensors of one type and shape along a new first axis.
    #[track_caller]
    pub fn stack(parts: &[Self]) -> Result<Self> {
        let what = "stack".to_owned();
        let at = Site::caller();
        let Some(first) = parts
            .first()
            .filter(|first| parts.iter().all(|part| (part.dtype, &part.shape) == (first.dtype, &first.shape)))
        else {
            return Err(Error::InvalidArgument {
                what,
                reason: "it takes one or more tensors of one type and shape".to_owned(),
                at,
            });
        };
        let shape = [&[parts.len()], first.shape()].concat();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what, shape, at });
        }
        let part_bytes = first.bytes.len();
        let mut bytes = zeroed_bytes(parts.len() * first.bytes.len())?;
        parts
            .iter()
            .enumerate()
            .for_each(|(i, part)| bytes[i * part_bytes..][..part_bytes].copy_from_slice(&part.bytes));
        Ok(Self::from_bytes(first.dtype, &shape, bytes))
    }

    /// Joins tensors of one type along `axis`. Their other sizes have to be equal.
    #[track_caller]
    pub fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        fn around(part: &HostTensor, axis: usize) -> Option<(DType, &[usize], &[usize])> {
            Some((part.dtype, part.shape.get(..axis)?, part.shape[axis..].get(1..)?))
        }
        let first = parts.first().and_then(|first| around(first, axis));
        let Some((dtype, before, after)) = first.filter(|_| parts.iter().all(|part| around(part, axis) == first))
        else {
            let reason = format!("it takes one or more tensors of one type, whose shapes differ only in axis {axis}");
            return Err(Error::argument("concat", reason));
        };
        let size = parts.iter().map(|part| part.shape[axis]).fold(0, usize::saturating_add);
        let shape = [before, &[size], after].concat();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what: "concat".to_owned(), shape, at: Site::caller() });
        }
        let mut bytes = Vec::new();
        reserve(&mut bytes, shape::count(&shape) * dtype.size())?;
        let slices = if shape.contains(&0) { 0 } else { shape::count(before) };
        for slice in 0..slices {
            for part in parts {
                let len = part.bytes.len() / slices;
                bytes.extend_from_slice(&part.bytes[slice * len..][..len]);
            }
        }
        Ok(Self::from_bytes(dtype, &shape, bytes))
    }

    /// Gathers `rows` along the first axis, in that order, as for a shuffled batch.
    #[track_caller]
    pub fn take(&self, rows: &[usize]) -> Result<Self> {
        let Some((&row_count, row_shape)) = self.shape.split_first() else {
            return Err(Error::argument("take", format!("{self} has no axis")));
        };
        if let Some(row) = rows.iter().find(|&&row| row >= row_count) {
            return Err(Error::argument("take", format!("{self} has no row {row}")));
        }
        let shape = [&[rows.len()], row_shape].concat();
        if !shape::is_legal(&shape) {
            return Err(Error::SizeOverflow { what: "take".to_owned(), shape, at: Site::caller() });
        }
        let row_bytes = shape::count(row_shape) * self.dtype.size();
        let mut bytes = zeroed_bytes(rows.len() * row_bytes)?;
        for (i, row) in rows.iter().enumerate() {
            bytes[i * row_bytes..][..row_bytes].copy_from_slice(&self.bytes[row * row_bytes..][..row_bytes]);
        }
        Ok(Self::from_bytes(self.dtype, &shape, bytes))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements in row-major order, [converted](Self::convert) to `T`.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        values_of(&self.convert(T::DTYPE)?.bytes)
    }

    /// Converts to another element type, rounding if that is a float type. It is an error if a finite value overflows,
    /// or if an integer type cannot hold a value exactly.
    #[track_caller]
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let mut bytes = zeroed_bytes(self.len() * dtype.size())?;
        for (position, (value, slot)) in self.values().zip(bytes.chunks_exact_mut(dtype.size())).enumerate() {
            let Some(value) = value.fit(dtype) else {
                let reason = format!("{value} at position {position} does not fit {dtype}");
                return Err(Error::InvalidArgument { what: format!("converting {self}"), reason, at: Site::caller() });
            };
            value.write(dtype, slot);
        }
        Ok(Self::from_bytes(dtype, &self.shape, bytes))
    }

    /// A 1-D copy of `values`.
    pub(crate) fn flat<T: Element>(values: &[T]) -> Self {
        Self::from_bytes(T::DTYPE, &[values.len()], bytes_of(values).into())
    }

    /// `bytes` must fill the shape exactly. For booleans, any nonzero byte becomes 1.
    pub(crate) fn from_bytes(dtype: DType, shape: &[usize], mut bytes: Vec<u8>) -> Self {
        debug_assert_eq!(bytes.len(), shape::count(shape) * dtype.size());
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte != 0).into());
        }
        Self { dtype, shape: shape.into(), bytes: bytes.into() }
    }

    /// The same bytes under another shape with the same number of elements.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Self {
        debug_assert_eq!(shape::count(shape), self.len());
        Self { shape: shape.into(), ..self.clone() }
    }

    /// A 1-D tensor of `values`, each cast to `dtype`.
    pub(crate) fn collect(dtype: DType, values: impl ExactSizeIterator<Item = Value>) -> Self {
        let count = values.len();
        let mut bytes = vec![0; values.len() * dtype.size()];
        for (slot, value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
            value.write(dtype, slot);
        }
        Self::from_bytes(dtype, &[count], bytes)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = Value> {
        self.bytes.chunks_exact(self.dtype.size()).map(|bytes| Value::read(self.dtype, bytes))
    }
}

/// The type and the shape, such as `f32[2, 3]`.
impl fmt::Display for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

/// The type, the shape and the values in row-major order, such as `f32[2] [0.5, 1.0]`. Of more than 32 values, only the
/// first and the last 8 are shown. A precision, as in `{:.2?}`, applies to each float.
impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 32;
        const EDGE: usize = 8;
        let len = self.len();
        let hidden = if len > MAX_SHOWN { EDGE..len - EDGE } else { len..len };
        write!(f, "{self} [")?;
        for position in (0..hidden.start).chain(hidden.end..len) {
            if position > 0 {
                f.write_str(if position == hidden.end { ", .., " } else { ", " })?;
            }
            let value = Value::read(self.dtype, &self.bytes[position * self.dtype.size()..][..self.dtype.size()]);
            match self.dtype {
                DType::F64 => fmt::Debug::fmt(&value.float(), f),
                DType::F32 | DType::BF16 | DType::F16 => fmt::Debug::fmt(&(value.float() as f32), f),
                DType::I32 | DType::I64 | DType::U8 => fmt::Debug::fmt(&value.int(), f),
                DType::Bool => fmt::Debug::fmt(&value.is_true(), f),
            }?;
        }
        f.write_str("]")
    }
}

pub(crate) fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    bytemuck::cast_slice(values)
}

pub(crate) fn values_of<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    collected(bytes.chunks_exact(size_of::<T>()).map(T::from_bytes))
}
