//! Counter-based random bits (Philox 4x32-10). `codegen/prelude.cuh` computes the same bits.

use sha2::{Digest, Sha256};

use super::DType;
use super::shape::POSITION_BITS;

/// The most random ops in one graph. Each has its own stream, whose number takes the bits of a 64-bit counter that an
/// element's position leaves free.
pub(crate) const MAX_STREAMS: u32 = 1 << (64 - POSITION_BITS);

#[inline(always)]
fn philox(mut key: [u32; 2], mut counter: [u32; 4]) -> [u32; 4] {
    for _ in 0..10 {
        let low = u64::from(counter[0]) * 0xD251_1F53;
        let high = u64::from(counter[2]) * 0xCD9E_8D57;
        counter = [
            (high >> 32) as u32 ^ counter[1] ^ key[0],
            high as u32,
            (low >> 32) as u32 ^ counter[3] ^ key[1],
            low as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// 64 random bits for one element. `position` identifies the op and the element, and `draw_count` the launch.
#[inline(always)]
pub(crate) fn bits(seed: u64, draw_count: u64, position: u64) -> u64 {
    let counter = [position as u32, (position >> 32) as u32, draw_count as u32, (draw_count >> 32) as u32];
    let words = philox([seed as u32, (seed >> 32) as u32], counter);
    u64::from(words[0]) << 32 | u64::from(words[1])
}

/// Attention dropout draws a 13-bit integer, a "digit", for each score and compares it with a threshold. The dropout
/// probability is therefore a multiple of `1 / DIGITS`.
pub(crate) const DIGITS: i64 = 1 << DIGIT_BITS;
pub(crate) const DIGIT_BITS: u32 = 13;

/// The dropout digit of the score at `[query, key]` in the `head`-th score matrix, whose shape is `sizes`.
///
/// A 2 x 2 block of scores that are 8 rows and 8 columns apart shares one Philox call: on tensor cores one thread holds
/// all four, whether or not the matrix is transposed. `bits` gives the bits at a position in the op's stream.
#[inline(always)]
pub(crate) fn score_digit(bits: impl Fn(u64) -> u64, head: usize, sizes: [usize; 2], [query, key]: [usize; 2]) -> i64 {
    let [block_rows, block_columns] = sizes.map(|size| size.div_ceil(16) * 8);
    let block_index = |at: usize| at / 16 * 8 + at % 8;
    let digit = query / 8 % 2 * 2 + key / 8 % 2;
    (bits(((head * block_rows + block_index(query)) * block_columns + block_index(key)) as u64) >> (51 - 13 * digit))
        as i64
        % DIGITS
}

/// A 64-bit hash of a name. Initial values and checkpoints depend on it, so it must never change.
pub(crate) fn name_bits(name: &str) -> u64 {
    Sha256::digest(name).iter().take(8).fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The `position` to pass to [`bits`] for the first element of the random op with this stream.
pub(crate) fn first_place(stream: u32) -> u64 {
    u64::from(stream) << POSITION_BITS
}

/// The width of a float type's significand. A uniform value with that many random bits is exact, and so never rounds up
/// to 1.
pub(crate) fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => 53,
        DType::F16 => 11,
        DType::BF16 => 8,
        DType::F32 | DType::I32 | DType::I64 | DType::U8 | DType::Bool => 24,
    }
}

/// The top `precision` bits as a fraction in `[0, 1)`.
#[inline(always)]
pub(crate) fn fraction(bits: u64, precision: u32) -> f64 {
    (bits >> (64 - precision)) as i64 as f64 / (1_u64 << precision) as f64
}

/// Which elements of a random tensor share one draw of the generator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    None,
    /// Four neighbours take [`NEIGHBOUR_BITS`] each, from the lowest on.
    Neighbours,
    /// The last two axes are queries and keys, and each element is its [`score_digit`] over [`DIGITS`]. Dropout by these
    /// numbers drops the same weights whether or not attention is fused.
    Scores,
}

/// The packed values that share one draw.
pub(crate) const PACKED: usize = 4;
pub(crate) const NEIGHBOUR_BITS: u32 = 16;

/// Whether a dropout rate is far enough from 0 and 1 for the few bits of a packed value.
pub(crate) fn is_worth_packing(p: f64) -> bool {
    p.min(1.0 - p) >= 1.0 / 256.0
}

/// The `precision` bits from `shift` on, as a fraction in `[0, 1)`.
#[inline(always)]
pub(crate) fn packed_fraction(bits: u64, shift: u64, precision: u32) -> f32 {
    f32::from(bits.wrapping_shr(shift as u32) as u16 & u16::MAX >> (16 - precision)) / (1 << precision) as f32
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(super::philox([0; 2], [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(super::philox([!0; 2], [!0; 4]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
