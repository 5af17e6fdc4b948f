//! Walks protobuf messages in place, with prost's wire primitives.
//!
//! A generated decoder would collect every field before a limit could be checked, in up to eight times the memory of
//! the encoded message.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::base::{Error, ProtoFault, Result};

/// Protobuf's own limit on a message.
pub(crate) const MAX_BYTES: usize = i32::MAX as usize;

pub(crate) fn proto_error(kind: ProtoFault, reason: impl ToString) -> Error {
    Error::InvalidProto { kind, reason: reason.to_string() }
}

pub(crate) fn malformed(reason: impl ToString) -> Error {
    proto_error(ProtoFault::Malformed, reason)
}

#[derive(Clone, Copy)]
pub(crate) enum WireField<'a> {
    Number(WireType, u64),
    Bytes(&'a [u8]),
}

fn take_bytes<'a>(bytes: &mut &'a [u8], len: u64) -> Result<&'a [u8]> {
    let taken = usize::try_from(len).ok().and_then(|len| bytes.split_off(..len));
    taken.ok_or_else(|| malformed("a field is cut short"))
}

fn read_number(wire: WireType, bytes: &mut &[u8]) -> Result<u64> {
    let from_little_endian = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    match wire {
        WireType::ThirtyTwoBit => take_bytes(bytes, 4).map(from_little_endian),
        WireType::SixtyFourBit => take_bytes(bytes, 8).map(from_little_endian),
        _ => decode_varint(bytes).map_err(malformed),
    }
}

/// Calls `visit` with the tag and the value of each field of a message. Groups, which may nest 100 deep, are skipped.
pub(crate) fn for_each_field<'a>(
    bytes: &'a [u8],
    mut visit: impl FnMut(u32, WireField<'a>) -> Result<()>,
) -> Result<()> {
    visit_fields(bytes, &mut visit)
}

/// It is compiled once for all kinds of message.
fn visit_fields<'a>(mut bytes: &'a [u8], visit: &mut dyn FnMut(u32, WireField<'a>) -> Result<()>) -> Result<()> {
    while !bytes.is_empty() {
        match decode_key(&mut bytes).map_err(malformed)? {
            (tag, wire @ (WireType::StartGroup | WireType::EndGroup)) => {
                skip_field(wire, tag, &mut bytes, DecodeContext::default()).map_err(malformed)?;
            }
            (tag, WireType::LengthDelimited) => {
                let len = read_number(WireType::Varint, &mut bytes)?;
                visit(tag, WireField::Bytes(take_bytes(&mut bytes, len)?))?;
            }
            (tag, wire) => visit(tag, WireField::Number(wire, read_number(wire, &mut bytes)?))?,
        }
    }
    Ok(())
}

/// Calls `visit` with each value of a repeated numeric field, packed or not.
pub(crate) fn for_each_value(field: WireField<'_>, wire: WireType, mut visit: impl FnMut(u64)) -> Result<()> {
    match field {
        WireField::Number(found, value) if found == wire => visit(value),
        WireField::Number(..) => {}
        WireField::Bytes(mut packed) => {
            while !packed.is_empty() {
                visit(read_number(wire, &mut packed)?);
            }
        }
    }
    Ok(())
}
