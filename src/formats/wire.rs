//! Walks protobuf messages in place, with prost's wire primitives.
//!
//! A derived decoder would collect every field before a limit could be checked, at up to eight times the size of its bytes.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::base::{Error, ProtoFault, Result};

/// Protobuf's own limit on a message.
pub(crate) const MAX_BYTES: usize = i32::MAX as usize;

pub(crate) fn refusal(kind: ProtoFault, reason: impl ToString) -> Error {
    Error::InvalidProto { kind, reason: reason.to_string() }
}

pub(crate) fn malformed(reason: impl ToString) -> Error {
    refusal(ProtoFault::Malformed, reason)
}

#[derive(Clone, Copy)]
pub(crate) enum Field<'a> {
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
pub(crate) fn fields<'a>(mut bytes: &'a [u8], mut visit: impl FnMut(u32, Field<'a>) -> Result<()>) -> Result<()> {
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
pub(crate) fn values(field: Field<'_>, wire: WireType, mut visit: impl FnMut(u64)) -> Result<()> {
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
