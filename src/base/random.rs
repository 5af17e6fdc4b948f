//! Counter-based random bits (Philox 4x32-10). `codegen/prelude.cuh` computes the same bits.

use sha2::{Digest, Sha256};

use super::DType;
use super::shape::POSITION_BITS;

/// How many random ops one graph may hold: the bits that a position leaves free.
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

/// Random bits for one element. `place` tells elements and ops apart, and `draw` launches.
#[inline(always)]
pub(crate) fn bits(seed: u64, draw: u64, place: u64) -> u64 {
    let counter = [place as u32, (place >> 32) as u32, draw as u32, (draw >> 32) as u32];
    let words = philox([seed as u32, (seed >> 32) as u32], counter);
    u64::from(words[0]) << 32 | u64::from(words[1])
}

/// Dropout in attention compares whole numbers below this, so its probability is a multiple of `1 / DIGITS`.
pub(crate) const DIGITS: i64 = 1 << 13;

/// The random digit of the score of `query` and `key` in the `head`-th matrix of `[queries, keys]`.
///
/// Four scores that are 8 apart share one call of the generator: on tensor cores one thread holds them, whether
/// or not the matrix is transposed. `bits` gives the bits at a place of the op's stream.
#[inline(always)]
pub(crate) fn score_digit(bits: impl Fn(u64) -> u64, head: usize, sizes: [usize; 2], [query, key]: [usize; 2]) -> i64 {
    let [down, across] = sizes.map(|size| size.div_ceil(16) * 8);
    let halved = |at: usize| at / 16 * 8 + at % 8;
    let digit = query / 8 % 2 * 2 + key / 8 % 2;
    (bits(((head * down + halved(query)) * across + halved(key)) as u64) >> (51 - 13 * digit)) as i64 % DIGITS
}

/// 64 bits that stand for a name. First values and checkpoints depend on them, so they never change.
pub(crate) fn name_bits(name: &str) -> u64 {
    Sha256::digest(name).iter().take(8).fold(0, |word, &byte| word << 8 | u64::from(byte))
}

/// The place of a random op's first element.
pub(crate) fn first_place(stream: u32) -> u64 {
    u64::from(stream) << POSITION_BITS
}

/// How many random bits a float holds exactly, so that a uniform value never rounds up to 1.
pub(crate) fn precision(dtype: DType) -> u32 {
    match dtype {
        DType::F64 => 53,
        DType::F16 => 11,
        DType::BF16 => 8,
        _ => 24,
    }
}

/// The top `precision` bits as a fraction in `[0, 1)`.
#[inline(always)]
pub(crate) fn fraction(bits: u64, precision: u32) -> f64 {
    (bits >> (64 - precision)) as i64 as f64 / (1_u64 << precision) as f64
}

#[cfg(test)]
mod tests {
    #[test]
    fn philox_gives_the_published_answers() {
        assert_eq!(super::philox([0; 2], [0; 4]), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        assert_eq!(super::philox([!0; 2], [!0; 4]), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
    }
}
