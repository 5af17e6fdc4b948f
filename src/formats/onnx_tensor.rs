//! ONNX's `TensorProto`. Unlike TensorFlow's it lists every element, so a message bounds the memory of its tensor.

use prost::encoding::WireType;

use super::wire::{Field, fields, refusal, values};
use crate::base::{DType, HostTensor, ProtoFault, Result, shape, zeroed_bytes};

const DIMS: u32 = 1;
const DATA_TYPE: u32 = 2;
const NAME: u32 = 8;
const RAW_DATA: u32 = 9;
const EXTERNAL_DATA: u32 = 13;
const DATA_LOCATION: u32 = 14;

/// A type's number, the field of its listed values, and how each of those is written.
fn layout(dtype: DType) -> (i64, u32, WireType) {
    match dtype {
        DType::F32 => (1, 4, WireType::ThirtyTwoBit),
        DType::U8 => (2, 5, WireType::Varint),
        DType::I32 => (6, 5, WireType::Varint),
        DType::I64 => (7, 7, WireType::Varint),
        DType::Bool => (9, 5, WireType::Varint),
        DType::F16 => (10, 5, WireType::Varint),
        DType::F64 => (11, 10, WireType::SixtyFourBit),
        DType::BF16 => (16, 5, WireType::Varint),
    }
}

/// The type with this number of ONNX's, or else what to call it.
pub(crate) fn dtype(code: i64) -> Result<DType, String> {
    DType::ALL.into_iter().find(|&dtype| layout(dtype).0 == code).ok_or_else(|| {
        let name = match code {
            3 => "int8",
            4 => "uint16",
            5 => "int16",
            8 => "string",
            12 => "uint32",
            13 => "uint64",
            14 => "complex64",
            15 => "complex128",
            17..=20 | 24 => "float8",
            21 => "uint4",
            22 => "int4",
            23 => "float4",
            _ => return format!("the element type number {code}"),
        };
        format!("the element type {name}")
    })
}

/// The key and the value of a `StringStringEntryProto`.
pub(crate) fn entry(message: &[u8]) -> Result<[&[u8]; 2]> {
    let mut pair = [&[][..]; 2];
    fields(message, |tag, field| {
        if let (1 | 2, Field::Bytes(text)) = (tag, field) {
            pair[tag as usize - 1] = text;
        }
        Ok(())
    })?;
    Ok(pair)
}

/// Where the elements are, if they are in another file. Each is text, as the message has it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Elsewhere<'a> {
    pub location: &'a [u8],
    pub offset: Option<&'a [u8]>,
    pub length: Option<&'a [u8]>,
}

/// A message whose elements have not been decoded.
pub(crate) struct Stored<'a> {
    pub name: &'a [u8],
    pub code: i64,
    pub shape: Vec<usize>,
    pub elsewhere: Option<Elsewhere<'a>>,
    raw: Option<&'a [u8]>,
    message: &'a [u8],
}

impl<'a> Stored<'a> {
    pub fn new(message: &'a [u8]) -> Result<Self> {
        let mut stored = Self { name: &[], code: 0, shape: Vec::new(), elsewhere: None, raw: None, message };
        let mut sizes = Vec::new();
        let mut elsewhere = Elsewhere::default();
        let mut is_elsewhere = false;
        fields(message, |tag, field| {
            match (tag, field) {
                (DIMS, _) => values(field, WireType::Varint, |size| {
                    sizes.extend((sizes.len() <= shape::MAX_RANK).then_some(size as i64));
                })?,
                (DATA_TYPE, Field::Number(_, code)) => stored.code = code as i64,
                (NAME, Field::Bytes(name)) => stored.name = name,
                (RAW_DATA, Field::Bytes(raw)) => stored.raw = Some(raw),
                (DATA_LOCATION, Field::Number(_, location)) => is_elsewhere = location == 1,
                (EXTERNAL_DATA, Field::Bytes(pair)) => match entry(pair)? {
                    [b"location", text] => elsewhere.location = text,
                    [b"offset", text] => elsewhere.offset = Some(text),
                    [b"length", text] => elsewhere.length = Some(text),
                    _ => {}
                },
                _ => {}
            }
            Ok(())
        })?;
        let shape: Option<Vec<usize>> = sizes.iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.filter(|shape| shape::is_legal(shape)).ok_or_else(|| {
            let bits = shape::POSITION_BITS;
            let axes = shape::MAX_RANK;
            let reason = format!("the shape {sizes:?} has a negative size, or passes 2^{bits} elements or {axes} axes");
            refusal(ProtoFault::InvalidShape, reason)
        })?;
        Ok(Self { shape, elsewhere: is_elsewhere.then_some(elsewhere), ..stored })
    }

    /// The elements that the message itself holds.
    pub fn decode(&self) -> Result<HostTensor> {
        let dtype = dtype(self.code)
            .map_err(|name| refusal(ProtoFault::UnsupportedDType, format!("{name} is not one of Refrain's")))?;
        let (_, list, wire) = layout(dtype);
        let shape = &self.shape;
        let width = dtype.size();
        let listed = |visit: &mut dyn FnMut(u64)| {
            fields(self.message, |tag, field| if tag == list { values(field, wire, &mut *visit) } else { Ok(()) })
        };
        let len = shape::count(shape) * width;
        let mut found = 0;
        match self.raw {
            Some(raw) => found = raw.len(),
            None => listed(&mut |_| found += width)?,
        }
        if found != len {
            let reason = format!("{dtype}{shape:?} takes {len} bytes, and the message has {found}");
            return Err(refusal(ProtoFault::ContentSize, reason));
        }
        let mut bytes = zeroed_bytes(len)?;
        if let Some(raw) = self.raw {
            bytes.copy_from_slice(raw);
        } else {
            let mut slots = bytes.chunks_exact_mut(width);
            listed(&mut |value| {
                slots.next().into_iter().for_each(|slot| slot.copy_from_slice(&value.to_le_bytes()[..width]))
            })?;
        }
        Ok(HostTensor::from_bytes(dtype, shape, bytes))
    }
}
