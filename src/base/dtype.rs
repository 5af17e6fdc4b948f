//! The element types of tensors, and the Rust types that stand for them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// bfloat16: the range of `f32` with 8 bits of precision.
    BF16,
    /// IEEE half precision.
    F16,
    /// A signed 32-bit integer. Arithmetic wraps.
    I32,
    /// A signed 64-bit integer. Arithmetic wraps.
    I64,
    /// An unsigned byte. Arithmetic wraps.
    U8,
    /// True or false, stored as one byte.
    Bool,
}

impl DType {
    pub(crate) const ALL: [Self; 8] =
        [Self::F32, Self::F64, Self::BF16, Self::F16, Self::I32, Self::I64, Self::U8, Self::Bool];

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether this is one of the four floating-point types.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::BF16 | Self::F16)
    }

    /// Whether this is `I32`, `I64` or `U8`.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64 | Self::U8)
    }

    /// The wide type: arithmetic on this type is computed in it, and the result is then rounded or wrapped back.
    pub(crate) const fn wide(self) -> Self {
        match self {
            Self::F32 | Self::BF16 | Self::F16 => Self::F32,
            Self::I32 | Self::I64 | Self::U8 => Self::I64,
            Self::F64 | Self::Bool => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::Bool => "bool",
        })
    }
}

pub(crate) mod sealed {
    pub trait ElementBytes: bytemuck::NoUninit + bytemuck::CheckedBitPattern {
        /// Reads one element from a slice of exactly its size, at any alignment.
        fn from_bytes(bytes: &[u8]) -> Self;
    }
}

/// A Rust type that tensors can hold. It is implemented for the eight types of [`DType`] only.
pub trait Element: sealed::ElementBytes + Copy + Send + Sync + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::ElementBytes for $rust {
            fn from_bytes(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(bytes)
            }
        }

        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, bf16 => BF16, f16 => F16, i32 => I32, i64 => I64, u8 => U8);

impl sealed::ElementBytes for bool {
    fn from_bytes(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}
