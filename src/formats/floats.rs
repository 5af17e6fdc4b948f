//! Converts arrays between float types, including the 8-bit ones that only files hold.
//!
//! The arrays are bytes at any alignment. They pass through a block of `f32` that stays in the cache.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::Dtype;

use crate::base::{DType, Value};

const BLOCK: usize = 2048;

/// An 8-bit float type. `f32` holds each of its values exactly.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Float8 {
    E4M3,
    E5M2,
    E4M3Fnuz,
    E5M2Fnuz,
    E8M0,
}

impl Float8 {
    pub fn of(dtype: Dtype) -> Option<Self> {
        let known = [
            (Dtype::F8_E4M3, Self::E4M3),
            (Dtype::F8_E5M2, Self::E5M2),
            (Dtype::F8_E4M3FNUZ, Self::E4M3Fnuz),
            (Dtype::F8_E5M2FNUZ, Self::E5M2Fnuz),
            (Dtype::F8_E8M0, Self::E8M0),
        ];
        known.into_iter().find(|&(theirs, _)| theirs == dtype).map(|(_, ours)| ours)
    }

    fn value(self, bits: u8) -> f32 {
        let finite = |mantissa_bits: u8, bias: i32| {
            let exponent = i32::from((bits & 0x7f) >> mantissa_bits);
            let mantissa = bits & ((1 << mantissa_bits) - 1) | u8::from(exponent > 0) << mantissa_bits;
            let magnitude = libm::ldexpf(mantissa.into(), exponent.max(1) - bias - i32::from(mantissa_bits));
            if bits < 0x80 { magnitude } else { -magnitude }
        };
        match (self, bits) {
            (Self::E4M3, 0x7f | 0xff) | (Self::E4M3Fnuz | Self::E5M2Fnuz, 0x80) | (Self::E8M0, 0xff) => f32::NAN,
            (Self::E4M3, _) => finite(3, 7),
            (Self::E4M3Fnuz, _) => finite(3, 8),
            (Self::E5M2Fnuz, _) => finite(2, 16),
            (Self::E5M2, _) => f16::from_bits(u16::from(bits) << 8).to_f32(),
            (Self::E8M0, _) => libm::ldexpf(1.0, i32::from(bits) - 127),
        }
    }

    /// Converts each byte of `from` to an element of `dtype` in `to`.
    pub fn convert(self, from: &[u8], dtype: DType, to: &mut [u8]) -> Result<(), Overflow> {
        let table: [f32; 256] = std::array::from_fn(|bits| self.value(bits as u8));
        let mut wide = [0.0; BLOCK];
        from.chunks(BLOCK).zip(to.chunks_mut(BLOCK * dtype.size())).try_for_each(|(from, to)| {
            wide.iter_mut().zip(from).for_each(|(slot, &bits)| *slot = table[usize::from(bits)]);
            narrow(&wide[..from.len()], dtype, to)
        })
    }
}

/// A finite value that a float type cannot hold.
pub(crate) struct Overflow(f64, DType);

impl fmt::Display for Overflow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it holds {:?}, which overflows {}", self.0, self.1)
    }
}

/// Converts the elements of `from` to those of `to`, which has room for as many, as the cast op does. A float that
/// overflows another float type becomes infinite, and the first is reported once all are converted.
pub(crate) fn convert(from_dtype: DType, from: &[u8], to_dtype: DType, to: &mut [u8]) -> Result<(), Overflow> {
    if from_dtype == to_dtype {
        to.copy_from_slice(from);
        return Ok(());
    }
    if !from_dtype.is_float() || !to_dtype.is_float() {
        let pairs = from.chunks_exact(from_dtype.size()).zip(to.chunks_exact_mut(to_dtype.size()));
        pairs.for_each(|(element, slot)| Value::read(from_dtype, element).write(to_dtype, slot));
        return Ok(());
    }
    let mut result = Ok(());
    let mut wide = [0.0; BLOCK];
    let blocks = from.chunks(BLOCK * from_dtype.size()).zip(to.chunks_mut(BLOCK * to_dtype.size()));
    for (from, to) in blocks {
        let wide = &mut wide[..from.len() / from_dtype.size()];
        match from_dtype {
            DType::F32 => bytemuck::cast_slice_mut(wide).copy_from_slice(from),
            DType::BF16 => aligned::<bf16>(from)[..wide.len()].convert_to_f32_slice(wide),
            DType::F16 => aligned::<f16>(from)[..wide.len()].convert_to_f32_slice(wide),
            DType::F64 => {
                let doubles = &aligned::<f64>(from)[..wide.len()];
                wide.iter_mut().zip(doubles).for_each(|(slot, &double)| *slot = double as f32);
                result = result.and(expect_no_overflow(doubles, wide, f64::is_finite, f32::is_finite, to_dtype));
            }
            DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("only floats are converted"),
        }
        result = result.and(narrow(wide, to_dtype, to));
    }
    result
}

/// A block that starts with the elements in `bytes`.
fn aligned<T: bytemuck::Pod>(bytes: &[u8]) -> [T; BLOCK] {
    let mut block = [T::zeroed(); BLOCK];
    bytemuck::cast_slice_mut(&mut block)[..bytes.len()].copy_from_slice(bytes);
    block
}

/// Writes at most a block of values as `dtype`.
fn narrow(wide: &[f32], dtype: DType, to: &mut [u8]) -> Result<(), Overflow> {
    match dtype {
        DType::F32 => to.copy_from_slice(bytemuck::cast_slice(wide)),
        DType::F64 => {
            to.as_chunks_mut().0.iter_mut().zip(wide).for_each(|(slot, &x)| *slot = f64::from(x).to_le_bytes());
        }
        DType::BF16 => narrow_to_half(wide, bf16::is_finite, dtype, to)?,
        DType::F16 => narrow_to_half(wide, f16::is_finite, dtype, to)?,
        DType::I32 | DType::I64 | DType::U8 | DType::Bool => unreachable!("only floats are converted"),
    }
    Ok(())
}

fn narrow_to_half<T: bytemuck::Pod>(
    wide: &[f32],
    is_finite: impl Fn(T) -> bool,
    dtype: DType,
    to: &mut [u8],
) -> Result<(), Overflow>
where
    [T]: HalfFloatSliceExt,
{
    let halves = &mut [T::zeroed(); BLOCK][..wide.len()];
    halves.convert_from_f32_slice(wide);
    to.copy_from_slice(bytemuck::cast_slice(halves));
    expect_no_overflow(wide, halves, f32::is_finite, is_finite, dtype)
}

fn expect_no_overflow<A: Copy + Into<f64>, B: Copy>(
    before: &[A],
    after: &[B],
    was_finite: impl Fn(A) -> bool,
    is_finite: impl Fn(B) -> bool,
    dtype: DType,
) -> Result<(), Overflow> {
    // A loop with no early exit is vectorised.
    if after.iter().fold(true, |all, &value| all & is_finite(value)) {
        return Ok(());
    }
    let overflowed = before.iter().zip(after).find(|&(&old, &new)| was_finite(old) && !is_finite(new));
    overflowed.map_or(Ok(()), |(&old, _)| Err(Overflow(old.into(), dtype)))
}
