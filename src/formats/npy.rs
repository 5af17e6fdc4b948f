//! NumPy's `.npy` files: a header that is a Python dictionary, and then the elements.
//!
//! The header is read by a flat scan, since a malicious one could overflow the stack of a recursive parser of Python
//! literals.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::base::{DType, Error, HostTensor, Result, Shape, shape, zeroed_bytes};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own default limit is 10,000.
const MAX_HEADER_BYTES: usize = 1 << 16;

struct NpyHeader {
    /// NumPy's kind code: `f`, `i`, `u` or `b`.
    kind: u8,
    /// The size of an element in bytes.
    width: usize,
    is_big_endian: bool,
    is_fortran: bool,
    shape: Shape,
}

/// Reads a regular file that starts with [`MAGIC`]. Integer types that Refrain lacks become `i64`.
pub(super) fn read(path: &Path) -> Result<HostTensor> {
    let failed = |error: io::Error| Error::io("read", path, &error);
    let invalid = |reason| Error::InvalidFile { path: path.to_owned(), reason };
    let mut file = File::open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    read_from(&mut file, len, &invalid, &failed)
}

/// [`read`] for a source that has `left` bytes.
pub(super) fn read_from(
    file: &mut dyn Read,
    mut left: u64,
    invalid: &dyn Fn(String) -> Error,
    failed: &dyn Fn(io::Error) -> Error,
) -> Result<HostTensor> {
    let mut take = |bytes: usize, part: &str| {
        left = left
            .checked_sub(bytes as u64)
            .ok_or_else(|| invalid(format!("it is cut short: {part} needs {bytes} bytes, and {left} are left")))?;
        let mut buffer = zeroed_bytes(bytes)?;
        file.read_exact(&mut buffer).map(|()| buffer).map_err(failed)
    };
    let start = take(MAGIC.len() + 2, "its version")?;
    if !start.starts_with(MAGIC) {
        return Err(invalid("it does not start as a .npy file does".to_owned()));
    }
    let length = match start[MAGIC.len()] {
        1 => take(2, "its header")?,
        2 | 3 => take(4, "its header")?,
        version => return Err(invalid(format!("it has version {version} of the .npy format, and 1 to 3 are known"))),
    };
    let length = length.iter().rev().fold(0, |length, &byte| length << 8 | usize::from(byte));
    if length > MAX_HEADER_BYTES {
        return Err(invalid(format!("its header has {length} bytes, beyond the limit of {MAX_HEADER_BYTES}")));
    }
    let header = NpyHeader::parse(&String::from_utf8_lossy(&take(length, "its header")?)).map_err(invalid)?;
    let bytes = take(shape::count(&header.shape) * header.width, &format!("the shape {:?}", header.shape))?;
    if left > 0 {
        return Err(invalid(format!("{left} bytes follow its array; save one array in each file")));
    }
    header.to_tensor(bytes)?.map_err(invalid)
}

impl NpyHeader {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.replace('"', "'");
        let field = |key: &str| {
            let mut found = text
                .split(&format!("'{key}'"))
                .skip(1)
                .filter_map(|rest| rest.trim_start().strip_prefix(':'))
                .collect::<Vec<_>>()
                .into_iter();
            found
                .next()
                .filter(|_| found.len() == 0)
                .map(str::trim_start)
                .ok_or(format!("its header must give {key:?} once"))
        };
        let Some((descr, _)) = field("descr")?.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
            return Err("it holds records with named fields; save one plain array of numbers".to_owned());
        };
        let (order, kind, width) = match *descr.as_bytes() {
            [order @ (b'<' | b'>' | b'|' | b'='), kind, width] => (order, kind, usize::from(width.wrapping_sub(b'0'))),
            _ => (0, 0, 0),
        };
        if !matches!((kind, width), (b'f', 2 | 4 | 8) | (b'i' | b'u', 1 | 2 | 4 | 8) | (b'b', 1)) {
            let descr: String = descr.chars().take(20).collect();
            return Err(format!(
                "its elements are {descr:?}, not floats, integers or booleans; convert them with `astype`"
            ));
        }
        if width > 1 && !b"<>".contains(&order) {
            return Err(format!("its type {descr:?} does not say in which order the bytes are"));
        }
        let is_fortran = match field("fortran_order")? {
            rest if rest.starts_with("True") => true,
            rest if rest.starts_with("False") => false,
            _ => return Err("its \"fortran_order\" is neither True nor False".to_owned()),
        };
        let sizes =
            field("shape")?.strip_prefix('(').and_then(|rest| rest.split_once(')')).map(|(sizes, _)| sizes.trim());
        // Python 2 wrote `3L`.
        let sizes = sizes.and_then(|sizes| {
            sizes.split_terminator(',').map(|size| size.trim().trim_end_matches('L').parse().ok()).collect()
        });
        let shape: Shape = sizes.ok_or("its shape is not a flat tuple of sizes")?;
        if !shape::is_legal(&shape) {
            return Err(format!(
                "its shape is beyond the limit of 2^{} elements and {} axes",
                shape::POSITION_BITS,
                shape::MAX_RANK
            ));
        }
        Ok(Self { kind, width, is_big_endian: order == b'>', is_fortran, shape })
    }

    /// Converts the elements to little-endian, row-major order and a supported type. The outer error is out of memory,
    /// and the inner one says what is wrong with the file.
    fn to_tensor(&self, mut bytes: Vec<u8>) -> Result<Result<HostTensor, String>> {
        let Self { kind, width, ref shape, .. } = *self;
        if self.is_big_endian {
            bytes.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        if self.is_fortran && !bytes.is_empty() {
            let mut row_major = zeroed_bytes(bytes.len())?;
            let strides = shape::strides(shape);
            for (position, element) in bytes.chunks_exact(width).enumerate() {
                let (_, target) =
                    shape.iter().zip(&strides).fold((position, 0), |(remaining, target), (size, stride)| {
                        (remaining / size, target + remaining % size * stride)
                    });
                row_major[target * width..][..width].copy_from_slice(element);
            }
            bytes = row_major;
        }
        let dtype = match (kind, width) {
            (b'f', 2) => DType::F16,
            (b'f', 4) => DType::F32,
            (b'f', _) => DType::F64,
            (b'b', _) => DType::Bool,
            (b'u', 1) => DType::U8,
            (b'i', 4) => DType::I32,
            (b'i', 8) => DType::I64,
            _ => {
                return Ok(super::widen_to_i64(&bytes, width, kind == b'i')?
                    .map(|wide| HostTensor::from_bytes(DType::I64, shape, wide)));
            }
        };
        Ok(Ok(HostTensor::from_bytes(dtype, shape, bytes)))
    }
}
