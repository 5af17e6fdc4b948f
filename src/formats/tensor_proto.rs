//! TensorFlow's `TensorProto`.

use std::path::Path;

use prost::encoding::{WireType, encode_key, encode_varint};

use super::onnx_tensor::OnnxTensor;
use super::wire::{MAX_BYTES, WireField, for_each_field, for_each_value, proto_error};
use crate::base::{DType, Error, HostTensor, ProtoFault, Result, memory, shape, zeroed_bytes};
use crate::graph::Port;

const DTYPE: u32 = 1;
const SHAPE: u32 = 2;
const CONTENT: u32 = 4;
const DIMENSION: u32 = 2;
const SIZE: u32 = 1;
/// TensorFlow numbers its element types from 1 to this.
const LAST_TYPE: i32 = 33;

/// TensorFlow's number for `dtype`, the tag of the repeated field that lists its values, and that field's wire type.
fn encoding_of(dtype: DType) -> (i32, u32, WireType) {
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

/// Appends the sizes of a `TensorShapeProto` to `dims`, up to `MAX_RANK + 1` of them, which is enough to reject it.
fn append_dims(shape: &[u8], dims: &mut Vec<i64>) -> Result<()> {
    for_each_field(shape, |tag, field| {
        let WireField::Bytes(dimension) = field else { return Ok(()) };
        if tag != DIMENSION {
            return Ok(());
        }
        let mut size = 0;
        for_each_field(dimension, |tag, field| {
            if let (SIZE, WireField::Number(WireType::Varint, value)) = (tag, field) {
                size = value as i64;
            }
            Ok(())
        })?;
        dims.extend((dims.len() <= shape::MAX_RANK).then_some(size));
        Ok(())
    })
}

fn encode_length_prefix(tag: u32, len: usize, message: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, message);
    encode_varint(len as u64, message);
}

/// Encodes a `TensorProto`. With empty `content`, it decodes as zeros.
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
    prost::encoding::int32::encode(DTYPE, &encoding_of(dtype).0, &mut message);
    prost::encoding::bytes::encode(SHAPE, &dimensions, &mut message);
    if !content.is_empty() {
        encode_length_prefix(CONTENT, content.len(), &mut message);
    }
    if message.len() + content.len() > MAX_BYTES {
        return Err(proto_error(ProtoFault::TooLarge, format!("{dtype}{shape:?} passes protobuf's limit of 2 GiB")));
    }
    memory::reserve(&mut message, content.len())?;
    message.extend_from_slice(content);
    Ok(message)
}

/// Reads a file that holds TensorFlow's or ONNX's `TensorProto`. Field 2 tells them apart: it is a number (the type) in
/// ONNX's, and a message (the shape) in TensorFlow's.
pub(super) fn read(path: &Path) -> Result<HostTensor> {
    let message = super::read_file(path, MAX_BYTES)?;
    let mut is_onnx = false;
    let decoded = for_each_field(&message, |tag, field| {
        is_onnx |= matches!((tag, field), (SHAPE, WireField::Number(WireType::Varint, _)));
        Ok(())
    });
    decoded
        .and_then(|()| {
            if is_onnx { OnnxTensor::new(&message)?.decode() } else { HostTensor::from_proto(&message, MAX_BYTES) }
        })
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
    /// Encodes the tensor, to the same bytes as TensorFlow's `serialize_tensor`. A message holds less than 2 GiB.
    pub fn to_proto(&self) -> Result<Vec<u8>> {
        encode(self.dtype(), self.shape(), self.bytes())
    }

    /// Decodes a `TensorProto` as TensorFlow's `parse_tensor` does. A few bytes can stand for any number of elements, so
    /// a tensor of more than `limit` bytes is refused before it takes any memory.
    pub fn from_proto(message: &[u8], limit: usize) -> Result<Self> {
        let mut code = 0;
        let mut dims = Vec::new();
        let mut content = &[][..];
        for_each_field(message, |tag, field| {
            match (tag, field) {
                (DTYPE, WireField::Number(WireType::Varint, value)) => code = value as i32,
                (SHAPE, WireField::Bytes(shape)) => append_dims(shape, &mut dims)?,
                (CONTENT, WireField::Bytes(bytes)) => content = bytes,
                _ => {}
            }
            // Every list of values has to be well formed, even one for another element type.
            let encoding = DType::ALL.map(encoding_of).into_iter().find(|&(_, values_tag, _)| values_tag == tag);
            encoding.map_or(Ok(()), |(.., wire)| for_each_value(field, wire, drop))
        })?;
        let dtype = DType::ALL.into_iter().find(|&dtype| encoding_of(dtype).0 == code).ok_or_else(|| match code {
            1..=LAST_TYPE => {
                proto_error(ProtoFault::UnsupportedDType, format!("TensorFlow's type {code} is not one of Refrain's"))
            }
            _ => proto_error(ProtoFault::InvalidDType, format!("{code} is no type of TensorFlow's")),
        })?;
        let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
        let Some(shape) = shape.filter(|shape| shape::is_legal(shape)) else {
            let bits = shape::POSITION_BITS;
            let axes = shape::MAX_RANK;
            let reason = format!("the shape {dims:?} has a negative size, or passes 2^{bits} elements or {axes} axes");
            return Err(proto_error(ProtoFault::InvalidShape, reason));
        };
        let width = dtype.size();
        let len = shape::count(&shape) * dtype.size();
        if len > 0 && ![0, len].contains(&content.len()) {
            let reason = format!("{dtype}{shape:?} takes {len} bytes, and the content has {}", content.len());
            return Err(proto_error(ProtoFault::ContentSize, reason));
        }
        if len > limit {
            return Err(proto_error(
                ProtoFault::TooLarge,
                format!("{dtype}{shape:?} passes the limit of {limit} bytes"),
            ));
        }
        let mut bytes = zeroed_bytes(len)?;
        if content.len() == len {
            if dtype == DType::Bool
                && let Some(position) = content.iter().position(|&byte| byte > 1)
            {
                return Err(proto_error(
                    ProtoFault::InvalidBool,
                    format!("the boolean at position {position} is neither 0 nor 1"),
                ));
            }
            bytes.copy_from_slice(content);
            return Ok(Self::from_bytes(dtype, &shape, bytes));
        }
        let (_, values_tag, wire) = encoding_of(dtype);
        let mut slots = bytes.chunks_exact_mut(width);
        let mut last = 0;
        let mut store = |value: u64| {
            last = if dtype == DType::Bool { (value != 0).into() } else { value };
            slots.next().into_iter().for_each(|slot| slot.copy_from_slice(&last.to_le_bytes()[..width]));
        };
        for_each_field(
            message,
            |tag, field| if tag == values_tag { for_each_value(field, wire, &mut store) } else { Ok(()) },
        )?;
        // As in TensorFlow, the last listed value fills the remaining elements.
        if last != 0 {
            slots.for_each(|slot| slot.copy_from_slice(&last.to_le_bytes()[..width]));
        }
        Ok(Self::from_bytes(dtype, &shape, bytes))
    }
}
