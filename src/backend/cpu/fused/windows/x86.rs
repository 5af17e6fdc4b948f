//! Puts a row together from its windows. Each window overwrites the words whose picks reach it, so the last of those wins.

use std::arch::x86_64::*;

use super::Windows;
use crate::backend::cpu::simd::{InstructionSet, piece_mut};

/// It takes the windows, the address that their starts count from, and the row. The windows have to be readable.
type RowGatherer = unsafe fn(&Windows<'_>, *const u32, &mut [u32]);

/// The usual numbers of windows have loops that are unrolled. A `COUNT` of 0 stands for any other.
pub(super) fn row_gatherer(set: InstructionSet, count: usize) -> RowGatherer {
    let by_count: [RowGatherer; 5] = match set {
        InstructionSet::Avx2 => [avx2::<0>, avx2::<1>, avx2::<2>, avx2::<3>, avx2::<4>],
        InstructionSet::Avx512 => [avx512::<0>, avx512::<1>, avx512::<2>, avx512::<3>, avx512::<4>],
    };
    *by_count.get(count).unwrap_or(&by_count[0])
}

/// Sets each vector of `row` to what `assemble` makes of its picks and its windows' starts.
#[inline(always)]
fn for_each_vector<const WIDTH: usize, const COUNT: usize>(
    windows: &Windows<'_>,
    row: &mut [u32],
    assemble: impl Fn([u8; WIDTH], &[u32]) -> [u32; WIDTH],
) {
    let last = row.len() - WIDTH;
    let count = if COUNT > 0 { COUNT } else { windows.count };
    for (vector, &picks) in windows.picks.as_chunks().0.iter().enumerate() {
        *piece_mut(row, last.min(vector * WIDTH)) = assemble(picks, &windows.starts[vector * WIDTH / 2..][..count]);
    }
}

#[target_feature(enable = "avx2")]
unsafe fn avx2<const COUNT: usize>(windows: &Windows<'_>, from: *const u32, row: &mut [u32]) {
    for_each_vector::<8, COUNT>(windows, row, |picks, starts| {
        let picks = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(picks)));
        let mut words = _mm256_setzero_si256();
        for (number, &start) in starts.iter().enumerate() {
            // SAFETY: see `RowGatherer`.
            let window = unsafe { _mm256_loadu_si256(from.add(start as usize).cast()) };
            let picked = _mm256_permutevar8x32_epi32(window, picks);
            let is_reached = _mm256_cmpgt_epi32(picks, _mm256_set1_epi32(8 * number as i32 - 1));
            words = if number == 0 { picked } else { _mm256_blendv_epi8(words, picked, is_reached) };
        }
        bytemuck::cast(words)
    });
}

#[target_feature(enable = "avx512f")]
unsafe fn avx512<const COUNT: usize>(windows: &Windows<'_>, from: *const u32, row: &mut [u32]) {
    for_each_vector::<16, COUNT>(windows, row, |picks, starts| {
        let picks = _mm512_cvtepu8_epi32(bytemuck::cast(picks));
        let mut words = _mm512_setzero_si512();
        for (number, &start) in starts.iter().enumerate() {
            // SAFETY: see `RowGatherer`.
            let window = unsafe { _mm512_loadu_si512(from.add(start as usize).cast()) };
            let is_reached = _mm512_cmpge_epu32_mask(picks, _mm512_set1_epi32(16 * number as i32));
            words = _mm512_mask_permutexvar_epi32(words, is_reached, picks, window);
        }
        bytemuck::cast(words)
    });
}
