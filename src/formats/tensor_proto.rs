//! TensorFlow's `TensorProto`.
//!
//! The message is walked in place with prost's wire primitives. A derived decoder would collect every field before
//! the limit could be checked, at up to eight times the size of its bytes.

use std::path::Path;

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

use crate::base::{DType, Error, HostTensor, ProtoFault, Result, shape, zeroed_bytes};
use crate::graph::Port;

/// Protobuf's own limit on a message, and ours on a file and the tensor in it.
const MAX_BYTES: usize = i32::MAX as usize;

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

fn refusal(kind: ProtoFault, reason: impl ToString) -> Error {
    Error::InvalidProto { kind, reason: reason.to_string() }
}

fn malformed(reason: impl ToString) -> Error {
    refusal(ProtoFault::Malformed, reason)
}

#[derive(Clone, Copy)]
enum Field<'a> {
    Number(WireType, u64),
    Bytes(&'a [u8]),
}

fn take<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    let taken = usize::try_from(len).ok().and_then(|len| bytes.split_off(..len));
    taken.ok_or_else(|| malformed("a field is cut short"))
}

fn number(wire: WireType, bytes: &mut &[u8]) -> Result<u64> {
    let little = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    match wire {
        WireType::ThirtyTwoBit => take(bytes, 4).map(little),
        WireType::SixtyFourBit => take(bytes, 8).map(little),
        _ => decode_varint(bytes).map_err(malformed),
    }
}

/// Passes `visit` each field of a message, with its number. Groups, which may nest 100 deep, are passed over.
fn fields<'a>(mut bytes: &'a [u8], mut visit: impl FnMut(u32, Field<'a>) -> Result<()>) -> Result<()> {
    while !bytes.is_empty() {
        match decode_key(&mut bytes).map_err(malformed)? {
            (tag, wire @ (WireType::StartGroup | WireType::EndGroup)) => {
                skip_field(wire, tag, &mut bytes, DecodeContext::default()).map_err(malformed)?;
            }
            (tag, WireType::LengthDelimited) => {
                let len = number(WireType::Varint, &mut bytes)?;
                visit(tag, Field::Bytes(take(&mut bytes, len)?))?;
            }
            (tag, wire) => visit(tag, Field::Number(wire, number(wire, &mut bytes)?))?,
        }
    }
    Ok(())
}

/// Passes `visit` each value of a field that lists them, packed or not.
fn values(field: Field<'_>, wire: WireType, mut visit: impl FnMut(u64)) -> Result<()> {
    match field {
        Field::Number(own, value) if own == wire => visit(value),
        Field::Number(..) => {}
        Field::Bytes(mut packed) => {
            while !packed.is_empty() {
                visit(number(wire, &mut packed)?);
            }
        }
    }
    Ok(())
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
    let (mut message, mut dimensions) = (Vec::new(), Vec::new());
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
    message.try_reserve_exact(content.len()).map_err(|_| Error::OutOfMemory { needed: content.len(), available: 0 })?;
    message.extend_from_slice(content);
    Ok(message)
}

pub(super) fn read(path: &Path) -> Result<HostTensor> {
    HostTensor::from_proto(&super::read_file(path, MAX_BYTES)?, MAX_BYTES)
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
        let (mut code, mut listed, mut content) = (0, Vec::new(), &[][..]);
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
            let (bits, axes) = (shape::POSITION_BITS, shape::MAX_RANK);
            let reason =
                format!("the shape {listed:?} has a negative size, or passes 2^{bits} elements or {axes} axes");
            return Err(refusal(ProtoFault::InvalidShape, reason));
        };
        let (width, len) = (dtype.size(), shape::count(&shape) * dtype.size());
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
        let ((_, list, wire), mut slots, mut last) = (layout(dtype), bytes.chunks_exact_mut(width), 0);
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
