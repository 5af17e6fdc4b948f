//! TensorFlow's `TensorProto`.

use std::path::Path;

use prost::encoding::{WireType, encode_key, encode_varint};

use super::onnx_tensor::Stored;
use super::wire::{Field, MAX_BYTES, fields, refusal, values};
use crate::base::{DType, Error, HostTensor, ProtoFault, Result, memory, shape, zeroed_bytes};
use crate::graph::Port;

const DTYPE: u32 = 1;
const SHAPE: u32 = 2;
const CONTENT: u32 = 4;
const DIMENSION: u32 = 2;
const SIZE: u32 = 1;
/// TensorFlow's types count from 1 to this.
const LAST_TYPE: i32 = 33;

/// A type's number, the field of its listed values, and how each of those is written.
fn layout(dtype: DType) -> (i32, u32, WireType) {
    match dtype {
        DType::F32 => (1, 5, WireType::ThirtyTwoBit),
        DType::F64 => (2, 6, WireType::SixtyFourBit),
        DType::I32 => (3, 7, WireType::Varint),
        DType::U8 => (4, 7, WireType::Varint),
        DType::I64 => (9, 10, WireType::Varint),
        DType::Bool => (10, 11, WireType::Varint),
        DType::BF16 => (14, 13, WireType::Varint),
        DType::F16 => (19, 13, WireType::Varint),
    }
}

/// Appends the sizes of a shape, but no more than show that it has too many.
fn sizes(shape: &[u8], all: &mut Vec<i64>) -> Result<()> {
    fields(shape, |tag, field| {
        let ((DIMENSION, Field::Bytes(dimension)), mut size) = ((tag, field), 0) else { return Ok(()) };
        fields(dimension, |tag, field| {
            if let (SIZE, Field::Number(WireType::Varint, own)) = (tag, field) {
                size = own as i64;
            }
            Ok(())
        })?;
        all.extend((all.len() <= shape::MAX_RANK).then_some(size));
        Ok(())
    })
}

fn put_length(tag: u32, len: usize, message: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, message);
    encode_varint(len as u64, message);
}

/// The message of a tensor. With no `content`, it decodes as zeros.
pub(crate) fn encode(dtype: DType, shape: &[usize], content: &[u8]) -> Result<Vec<u8>> {
    let mut message = Vec::new();
    let mut dimensions = Vec::new();
    for &size in shape {
        let mut dimension = Vec::new();
        if size > 0 {
            prost::encoding::uint64::encode(SIZE, &(size as u64), &mut dimension);
        }
        prost::encoding::bytes::encode(DIMENSION, &dimension, &mut dimensions);
    }
    prost::encoding::int32::encode(DTYPE, &layout(dtype).0, &mut message);
    prost::encoding::bytes::encode(SHAPE, &dimensions, &mut message);
    if !content.is_empty() {
        put_length(CONTENT, content.len(), &mut message);
    }
    if message.len() + content.len() > MAX_BYTES {
        return Err(refusal(ProtoFault::TooLarge, format!("{dtype}{shape:?} passes protobuf's limit of 2 GiB")));
    }
    memory::reserve(&mut message, content.len())?;
    message.extend_from_slice(content);
    Ok(message)
}

/// Reads a file with TensorFlow's message, or with ONNX's of the same name. That has its type where this has a shape.
pub(super) fn read(path: &Path) -> Result<HostTensor> {
    let message = super::read_file(path, MAX_BYTES)?;
    let mut is_onnx = false;
    let decoded = fields(&message, |tag, field| {
        is_onnx |= matches!((tag, field), (SHAPE, Field::Number(WireType::Varint, _)));
        Ok(())
    });
    decoded
        .and_then(
            |()| if is_onnx { Stored::new(&message)?.decode() } else { HostTensor::from_proto(&message, MAX_BYTES) },
        )
        .map_err(|error| Error::InvalidFile { path: path.to_owned(), reason: error.to_string() })
}

impl Port {
    /// The `TensorProto` of an output that is dead, since its `when` block was not taken. It has only the type and the
    /// shape, and decodes as zeros.
    pub fn to_dead_proto(&self) -> Vec<u8> {
        encode(self.dtype, &self.shape, &[]).expect("a type and a shape are short")
    }
}

impl HostTensor {
    /// The bytes that TensorFlow's `serialize_tensor` gives for this tensor. A message holds less than 2 GiB.
    pub fn to_proto(&self) -> Result<Vec<u8>> {
        encode(self.dtype(), self.shape(), self.bytes())
    }

    /// Decodes a `TensorProto` as TensorFlow's `parse_tensor` does. A few bytes can stand for any number of elements, so
    /// a tensor of more than `limit` bytes is refused before it takes any memory.
    pub fn from_proto(message: &[u8], limit: usize) -> Result<Self> {
        let mut code = 0;
        let mut listed = Vec::new();
        let mut content = &[][..];
        fields(message, |tag, field| {
            match (tag, field) {
                (DTYPE, Field::Number(WireType::Varint, own)) => code = own as i32,
                (SHAPE, Field::Bytes(shape)) => sizes(shape, &mut listed)?,
                (CONTENT, Field::Bytes(own)) => content = own,
                _ => {}
            }
            let list = DType::ALL.map(layout).into_iter().find(|&(_, own, _)| own == tag);
            list.map_or(Ok(()), |(.., wire)| values(field, wire, drop))
        })?;
        let dtype = DType::ALL.into_iter().find(|&dtype| layout(dtype).0 == code).ok_or_else(|| match code {
            1..=LAST_TYPE => {
                refusal(ProtoFault::UnsupportedDType, format!("TensorFlow's type {code} is not one of Refrain's"))
            }
            _ => refusal(ProtoFault::InvalidDType, format!("{code} is no type of TensorFlow's")),
        })?;
        let shape: Option<Vec<usize>> = listed.iter().map(|&size| size.try_into().ok()).collect();
        let Some(shape) = shape.filter(|shape| shape::is_legal(shape)) else {
            let bits = shape::POSITION_BITS;
            let axes = shape::MAX_RANK;
            let reason =
                format!("the shape {listed:?} has a negative size, or passes 2^{bits} elements or {axes} axes");
            return Err(refusal(ProtoFault::InvalidShape, reason));
        };
        let width = dtype.size();
        let len = shape::count(&shape) * dtype.size();
        if len > 0 && ![0, len].contains(&content.len()) {
            let reason = format!("{dtype}{shape:?} takes {len} bytes, and the content has {}", content.len());
            return Err(refusal(ProtoFault::ContentSize, reason));
        }
        if len > limit {
            return Err(refusal(ProtoFault::TooLarge, format!("{dtype}{shape:?} passes the limit of {limit} bytes")));
        }
        let mut bytes = zeroed_bytes(len)?;
        if content.len() == len {
            if dtype == DType::Bool
                && let Some(position) = content.iter().position(|&byte| byte > 1)
            {
                return Err(refusal(
                    ProtoFault::InvalidBool,
                    format!("the boolean at position {position} is neither 0 nor 1"),
                ));
            }
            bytes.copy_from_slice(content);
            return Ok(Self::from_bytes(dtype, &shape, bytes));
        }
        let (_, list, wire) = layout(dtype);
        let mut slots = bytes.chunks_exact_mut(width);
        let mut last = 0;
        let mut store = |value: u64| {
            last = if dtype == DType::Bool { (value != 0).into() } else { value };
            slots.next().into_iter().for_each(|slot| slot.copy_from_slice(&last.to_le_bytes()[..width]));
        };
        fields(message, |tag, field| if tag == list { values(field, wire, &mut store) } else { Ok(()) })?;
        if last != 0 {
            slots.for_each(|slot| slot.copy_from_slice(&last.to_le_bytes()[..width]));
        }
        Ok(Self::from_bytes(dtype, &shape, bytes))
    }
}
