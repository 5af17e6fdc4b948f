//! Single numbers: what users pass to `Step::set`, and what the engine computes with.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Rem;

use half::{bf16, f16};

use super::DType;
use super::dtype::sealed::ElementBytes;

/// The greatest common divisor.
pub(crate) fn gcd<T: Copy + Default + PartialEq + Rem<Output = T>>(a: T, b: T) -> T {
    if b == T::default() { a } else { gcd(b, a % b) }
}

/// One element of any type: floats as `f64`, integers and booleans as `i64`.
///
/// Two values are equal when their bits are, so NaN equals itself and the two zeros differ.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Value {
    Float(f64),
    Int(i64),
}

impl Value {
    pub fn zero(dtype: DType) -> Self {
        Self::Int(0).cast(dtype)
    }

    pub fn float(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Int(x) => x as f64,
        }
    }

    /// Truncates towards zero and saturates; NaN gives 0.
    pub fn int(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Int(x) => x,
        }
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }

    /// Converts as the cast op does. 16-bit floats round by way of `f32`, and narrow integers wrap.
    pub fn cast(self, dtype: DType) -> Self {
        let as_f32 = || match self {
            Self::Float(x) => x as f32,
            Self::Int(x) => x as f32,
        };
        match dtype {
            DType::F64 => Self::Float(self.float()),
            DType::F32 => Self::Float(as_f32().into()),
            DType::BF16 => Self::Float(bf16::from_f32(as_f32()).into()),
            DType::F16 => Self::Float(f16::from_f32(as_f32()).into()),
            DType::I64 => Self::Int(self.int()),
            DType::I32 => Self::Int((self.int() as i32).into()),
            DType::U8 => Self::Int((self.int() as u8).into()),
            DType::Bool => Self::Int(self.is_true().into()),
        }
    }

    /// Like `cast`, but a 16-bit float is rounded once. Literals, and numbers from the host, convert this way.
    pub fn rounded(self, dtype: DType) -> Self {
        if !matches!(dtype, DType::BF16 | DType::F16) {
            return self.cast(dtype);
        }
        let nearest = self.cast(DType::F32).float();
        let order = match self {
            Self::Float(x) => x.abs().partial_cmp(&nearest.abs()),
            Self::Int(x) => Some(u128::from(x.unsigned_abs()).cmp(&(nearest.abs() as u128))),
        };
        // Rounding to odd: of the two neighbours in `f32`, the odd one is never a tie between 16-bit floats.
        let bits = (nearest as f32).to_bits();
        let odd = match order {
            Some(Ordering::Less) => (bits - 1) | 1,
            Some(Ordering::Greater) => bits | 1,
            Some(Ordering::Equal) | None => bits,
        };
        Self::Float(f32::from_bits(odd).into()).cast(dtype)
    }

    /// Like `rounded`, but `None` if a finite value overflows a float type, or an integer type cannot hold the value
    /// exactly.
    pub fn fit(self, dtype: DType) -> Option<Self> {
        let cast = self.rounded(dtype);
        let fits = match self {
            _ if dtype.is_float() => cast.float().is_finite() || !self.float().is_finite(),
            Self::Int(x) => cast.int() == x,
            // 2^63 saturates to `i64::MAX`, which rounds back up to 2^63.
            Self::Float(x) => cast.float() == x && x < -(i64::MIN as f64),
        };
        fits.then_some(cast)
    }

    /// Reads one element of `dtype`.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        match dtype {
            DType::F32 => Self::Float(f32::from_bytes(bytes).into()),
            DType::F64 => Self::Float(f64::from_bytes(bytes)),
            DType::BF16 => Self::Float(bf16::from_bytes(bytes).into()),
            DType::F16 => Self::Float(f16::from_bytes(bytes).into()),
            DType::I32 => Self::Int(i32::from_bytes(bytes).into()),
            DType::I64 => Self::Int(i64::from_bytes(bytes)),
            DType::U8 => Self::Int(bytes[0].into()),
            DType::Bool => Self::Int((bytes[0] != 0).into()),
        }
    }

    /// Rounds to `dtype` and stores the result in `bytes`, which has that type's size.
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        let value = self.rounded(dtype);
        match dtype {
            DType::F32 => bytes.copy_from_slice(&(value.float() as f32).to_ne_bytes()),
            DType::F64 => bytes.copy_from_slice(&value.float().to_ne_bytes()),
            DType::BF16 => bytes.copy_from_slice(&bf16::from_f64(value.float()).to_ne_bytes()),
            DType::F16 => bytes.copy_from_slice(&f16::from_f64(value.float()).to_ne_bytes()),
            DType::I32 => bytes.copy_from_slice(&(value.int() as i32).to_ne_bytes()),
            DType::I64 => bytes.copy_from_slice(&value.int().to_ne_bytes()),
            DType::U8 | DType::Bool => bytes[0] = value.int() as u8,
        }
    }

    fn bits(self) -> (bool, u64) {
        match self {
            Self::Float(x) => (true, x.to_bits()),
            Self::Int(x) => (false, x as u64),
        }
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(x) => write!(f, "{x:?}"),
            Self::Int(x) => write!(f, "{x}"),
        }
    }
}

/// Any Rust number or `bool`, as [`Step::set`](crate::Step::set) takes it.
#[derive(Clone, Copy, Debug)]
pub struct Number(pub(crate) Value);

macro_rules! numbers {
    ($variant:ident: $($rust:ty),*) => {$(
        impl From<$rust> for Number {
            fn from(value: $rust) -> Self {
                Self(Value::$variant(value.into()))
            }
        }
    )*};
}

numbers!(Float: f32, f64, bf16, f16);
numbers!(Int: i8, i16, i32, i64, u8, u16, u32, bool);

impl From<u64> for Number {
    fn from(value: u64) -> Self {
        Self(i64::try_from(value).map_or(Value::Float(value as f64), Value::Int))
    }
}

impl From<usize> for Number {
    fn from(value: usize) -> Self {
        (value as u64).into()
    }
}

impl From<isize> for Number {
    fn from(value: isize) -> Self {
        (value as i64).into()
    }
}
