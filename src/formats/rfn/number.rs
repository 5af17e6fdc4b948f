//! Elements as text. Every bit pattern has a form that reads back as itself.

use std::num::IntErrorKind;

use crate::base::{DType, Value};

/// The bits of the NaN that is written as plain `nan`.
fn plain_nan(dtype: DType) -> u64 {
    match dtype {
        DType::F64 => 0x7ff8 << 48,
        DType::F32 => 0x7fc0_0000,
        DType::BF16 => 0x7fc0,
        DType::F16 => 0x7e00,
        DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("only floats have a NaN"),
    }
}

/// The shortest text for one element.
pub(super) fn print(dtype: DType, bytes: &[u8]) -> String {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match Value::read(dtype, bytes) {
        Value::Float(x) if x.is_nan() && bits == plain_nan(dtype) => "nan".to_owned(),
        Value::Float(x) if x.is_nan() => format!("nan.{bits:x}"),
        Value::Float(x) if dtype == DType::F64 => format!("{x:?}"),
        Value::Float(x) => format!("{:?}", x as f32),
        Value::Int(x) if dtype == DType::Bool => (x != 0).to_string(),
        Value::Int(x) => x.to_string(),
    }
}

pub(super) fn print_value(dtype: DType, value: Value) -> String {
    let bytes = &mut [0; 8][..dtype.size()];
    value.write(dtype, bytes);
    print(dtype, bytes)
}

/// Parses one element into `bytes`, or says why `text` is invalid.
pub(super) fn parse(dtype: DType, text: &str, bytes: &mut [u8]) -> Result<(), String> {
    let out_of_range = || format!("this does not fit {dtype}");
    let value = match text {
        "true" | "false" if dtype == DType::Bool => Value::Int((text == "true").into()),
        _ if dtype == DType::Bool => return Err("expected `true` or `false`".to_owned()),
        _ if !dtype.is_float() => {
            Value::Int(text.parse().map_err(|error: std::num::ParseIntError| match error.kind() {
                IntErrorKind::PosOverflow | IntErrorKind::NegOverflow => out_of_range(),
                _ => format!("expected a whole number, since the type is {dtype}"),
            })?)
        }
        _ if text.starts_with("nan") => {
            let given = text.strip_prefix("nan.").and_then(|digits| u64::from_str_radix(digits, 16).ok());
            let bits = if text == "nan" { plain_nan(dtype) } else { given.unwrap_or(0) }.to_le_bytes();
            let (own, rest) = bits.split_at(bytes.len());
            bytes.copy_from_slice(own);
            let is_nan = Value::read(dtype, bytes).float().is_nan() && rest.iter().all(|&byte| byte == 0);
            return if is_nan { Ok(()) } else { Err(format!("these are not the bits of a NaN of type {dtype}")) };
        }
        _ => {
            // An `f32` by way of `f64` would round twice, and so would a 16-bit float by way of `f32`.
            let parsed = if dtype == DType::F32 { text.parse::<f32>().map(f64::from) } else { text.parse() };
            match parsed.map_err(|_| "expected a number".to_owned())? {
                x if x.is_infinite() && text.contains(|character: char| character.is_ascii_digit()) => {
                    return Err(out_of_range());
                }
                x => Value::Float(x),
            }
        }
    };
    value.fit(dtype).map(|value| value.write(dtype, bytes)).ok_or_else(out_of_range)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_float_reads_back_with_its_bits() {
        let mut random = fastrand::Rng::with_seed(0);
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            // Each value of the top 16 bits, which hold the sign and the exponent.
            for (top, rest) in (0..=u16::MAX).flat_map(|top| [(top, 0), (top, random.u64(..) >> 16)]) {
                let bits = (u64::from(top) << 48 | rest).to_le_bytes();
                let own = &bits[8 - dtype.size()..];
                let mut read = vec![0; dtype.size()];
                parse(dtype, &print(dtype, own), &mut read).unwrap();
                assert_eq!(read, own, "{dtype} {}", print(dtype, own));
            }
        }
    }
}
