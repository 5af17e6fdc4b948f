//! ONNX's `TensorProto`. Unlike TensorFlow's, it stores every element, so a tensor's memory is bounded by the size of
//! its message.

use prost::encoding::WireType;

use super::wire::{WireField, for_each_field, for_each_value, proto_error};
use crate::base::{DType, HostTensor, ProtoFault, Result, shape, zeroed_bytes};

const DIMS: u32 = 1;
const DATA_TYPE: u32 = 2;
const NAME: u32 = 8;
const RAW_DATA: u32 = 9;
const EXTERNAL_DATA: u32 = 13;
const DATA_LOCATION: u32 = 14;

/// ONNX's number for `dtype`, the tag of the repeated field that lists its values, and that field's wire type.
fn encoding_of(dtype: DType) -> (i64, u32, WireType) {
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

/// The element type for ONNX's number `data_type`. The error names an unsupported type.
pub(crate) fn dtype(data_type: i64) -> Result<DType, String> {
    DType::ALL.into_iter().find(|&dtype| encoding_of(dtype).0 == data_type).ok_or_else(|| {
        let name = match data_type {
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
            _ => return format!("the element type number {data_type}"),
        };
        format!("the element type {name}")
    })
}

/// The key and the value of a `StringStringEntryProto`.
pub(crate) fn string_entry(message: &[u8]) -> Result<[&[u8]; 2]> {
    let mut pair = [&[][..]; 2];
    for_each_field(message, |tag, field| {
        if let (1 | 2, WireField::Bytes(text)) = (tag, field) {
            pair[tag as usize - 1] = text;
        }
        Ok(())
    })?;
    Ok(pair)
}

/// Where a tensor's elements lie in an external file. The fields are unparsed text from the message.
#[derive(Clone, Copy, Default)]
pub(crate) struct ExternalData<'a> {
    pub location: &'a [u8],
    pub offset: Option<&'a [u8]>,
    pub length: Option<&'a [u8]>,
}

/// A `TensorProto` whose header is parsed, and whose elements are not yet decoded.
pub(crate) struct OnnxTensor<'a> {
    pub name: &'a [u8],
    pub data_type: i64,
    pub shape: Vec<usize>,
    pub external: Option<ExternalData<'a>>,
    raw: Option<&'a [u8]>,
    message: &'a [u8],
}

impl<'a> OnnxTensor<'a> {
    pub fn new(message: &'a [u8]) -> Result<Self> {
        let mut tensor = Self { name: &[], data_type: 0, shape: Vec::new(), external: None, raw: None, message };
        let mut sizes = Vec::new();
        let mut external = ExternalData::default();
        let mut is_external = false;
        for_each_field(message, |tag, field| {
            match (tag, field) {
                (DIMS, _) => for_each_value(field, WireType::Varint, |size| {
                    sizes.extend((sizes.len() <= shape::MAX_RANK).then_some(size as i64));
                })?,
                (DATA_TYPE, WireField::Number(_, data_type)) => tensor.data_type = data_type as i64,
                (NAME, WireField::Bytes(name)) => tensor.name = name,
                (RAW_DATA, WireField::Bytes(raw)) => tensor.raw = Some(raw),
                (DATA_LOCATION, WireField::Number(_, location)) => is_external = location == 1,
                (EXTERNAL_DATA, WireField::Bytes(pair)) => match string_entry(pair)? {
                    [b"location", text] => external.location = text,
                    [b"offset", text] => external.offset = Some(text),
                    [b"length", text] => external.length = Some(text),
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
            proto_error(ProtoFault::InvalidShape, reason)
        })?;
        Ok(Self { shape, external: is_external.then_some(external), ..tensor })
    }

    /// Decodes the elements that are stored inline, in `raw_data` or in the repeated field for their type.
    pub fn decode(&self) -> Result<HostTensor> {
        let dtype = dtype(self.data_type)
            .map_err(|name| proto_error(ProtoFault::UnsupportedDType, format!("{name} is not one of Refrain's")))?;
        let (_, values_tag, wire) = encoding_of(dtype);
        let shape = &self.shape;
        let width = dtype.size();
        let for_each_listed = |visit: &mut dyn FnMut(u64)| {
            for_each_field(self.message, |tag, field| {
                if tag == values_tag { for_each_value(field, wire, &mut *visit) } else { Ok(()) }
            })
        };
        let len = shape::count(shape) * width;
        let mut found_bytes = 0;
        match self.raw {
            Some(raw) => found_bytes = raw.len(),
            None => for_each_listed(&mut |_| found_bytes += width)?,
        }
        if found_bytes != len {
            let reason = format!("{dtype}{shape:?} takes {len} bytes, and the message has {found_bytes}");
            return Err(proto_error(ProtoFault::ContentSize, reason));
        }
        let mut bytes = zeroed_bytes(len)?;
        if let Some(raw) = self.raw {
            bytes.copy_from_slice(raw);
        } else {
            let mut slots = bytes.chunks_exact_mut(width);
            for_each_listed(&mut |value| {
                slots.next().into_iter().for_each(|slot| slot.copy_from_slice(&value.to_le_bytes()[..width]))
            })?;
        }
        Ok(HostTensor::from_bytes(dtype, shape, bytes))
    }
}
