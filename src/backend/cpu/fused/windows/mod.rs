//! Gathers by permuting vectors, where a table names neighbouring elements, as those of a pool or a resize do.
//!
//! A *window* is a vector's worth of memory. Each vector of a row's result takes its words of 32 bits from a few windows,
//! which is several times as fast as moving them one by one, or as the machine's own gather.

#[cfg(target_arch = "x86_64")]
mod x86;

use super::super::simd::{InstructionSet, fill, piece};
use super::CpuArg;

/// A description is a register that holds the fields of [`Windows`]: `count`, `first` and `reach` as its header, and then
/// `picks` and `starts`.
const HEADER_LEN: usize = 3;
/// The most words of a vector.
const MAX_WORDS: usize = 16;

/// What is known of a table before the launch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TableShape {
    set: InstructionSet,
    len: usize,
    /// The words of an element.
    element_words: usize,
}

/// How each vector of a row is put together. The last vector overlaps the one before it.
pub(super) struct Windows<'a> {
    shape: TableShape,
    /// The windows of each vector.
    count: usize,
    /// All windows lie in `reach` words from this one on, which is counted from a row's base.
    first: i64,
    reach: usize,
    /// For each word of each vector, its place in that vector's windows, laid end to end.
    picks: &'a [u8],
    /// Each vector has room for half as many windows as words. They are counted from `first`.
    starts: &'a [u32],
}

impl TableShape {
    /// It is `None` unless the elements are whole words, and fill a vector.
    pub fn new(set: InstructionSet, len: usize, element_size: usize) -> Option<Self> {
        (element_size >= 4 && len >= set.vector_len()).then_some(Self { set, len, element_words: element_size / 4 })
    }

    fn words(self) -> usize {
        self.len * self.element_words
    }

    /// The first word of each vector.
    #[inline(always)]
    fn vectors(self) -> impl Iterator<Item = usize> {
        let width = self.set.vector_len();
        let last = self.words() - width;
        (0..self.words().div_ceil(width)).map(move |vector| last.min(vector * width))
    }

    fn pick_count(self) -> usize {
        self.words().next_multiple_of(self.set.vector_len())
    }

    /// The `i64`s that describe the windows. A register that holds the table has room for them.
    pub fn description_len(self) -> usize {
        HEADER_LEN + 3 * self.pick_count() / size_of::<i64>()
    }

    /// Describes the windows of `table`. If a vector needs too many, the description has none.
    #[inline(always)]
    pub fn find_windows(self, table: &[i64], description: &mut [i64]) {
        let width = self.set.vector_len();
        let (header, lists) = description.split_at_mut(HEADER_LEN);
        let (picks, starts) = bytemuck::cast_slice_mut::<_, u8>(lists).split_at_mut(self.pick_count());
        let starts = bytemuck::cast_slice_mut::<_, u32>(starts);
        let [least, most] = table.iter().fold([i64::MAX, i64::MIN], |[a, b], &entry| [a.min(entry), b.max(entry)]);
        header.fill(0);
        if most.abs_diff(least) >= 1 << 30 {
            return;
        }
        let shift = self.element_words / 2;
        let mut count = 0;
        let mut last_start = 0;
        for (vector, first) in self.vectors().enumerate() {
            // A word that has its window, or lies beyond the vector, is `u32::MAX`.
            let mut words = [u32::MAX; MAX_WORDS];
            for word in first..first + width {
                words[word - first] = ((((table[word >> shift] - least) as usize) << shift) + (word & shift)) as u32;
            }
            let mut own_picks = [0; MAX_WORDS];
            let own_starts = &mut starts[vector * width / 2..][..width / 2];
            fill(own_starts, 0);
            for window in 0.. {
                let start = words.iter().fold(u32::MAX, |start, &word| start.min(word));
                if start == u32::MAX {
                    break;
                }
                let Some(slot) = own_starts.get_mut(window) else { return };
                *slot = start;
                for i in 0..MAX_WORDS {
                    let is_inside = words[i] - start < width as u32;
                    own_picks[i] =
                        if is_inside { (window * width) as u8 + (words[i] - start) as u8 } else { own_picks[i] };
                    words[i] = if is_inside { u32::MAX } else { words[i] };
                }
                count = count.max(window + 1);
                last_start = last_start.max(start);
            }
            picks[vector * width..][..width].copy_from_slice(&own_picks[..width]);
        }
        let first = least.saturating_mul(self.element_words as i64);
        header.copy_from_slice(&[count as i64, first, i64::from(last_start) + width as i64]);
    }

    /// The windows that [`find_windows`](Self::find_windows) has described, if there are any.
    pub fn windows(self, description: &[i64]) -> Option<Windows<'_>> {
        let &[count, first, reach] = piece(description, 0);
        let (picks, starts) = bytemuck::cast_slice::<_, u8>(&description[HEADER_LEN..]).split_at(self.pick_count());
        let starts = bytemuck::cast_slice(starts);
        (count > 0).then_some(Windows {
            shape: self,
            count: count as usize,
            first,
            reach: reach as usize,
            picks,
            starts,
        })
    }
}

impl Windows<'_> {
    /// Gathers a row of `to` from each of `bases` plus `offset`. If a window would leave the
    /// buffer, it calls `skip` with the row's number instead.
    ///
    /// # Safety
    /// The whole buffer may be read, and its elements have the size that the shape was made for.
    #[cfg(target_arch = "x86_64")]
    pub unsafe fn gather(
        &self,
        buffer: CpuArg,
        bases: &[i64],
        offset: i64,
        to: &mut [u32],
        skip: &mut dyn FnMut(usize, &mut [u32]),
    ) {
        let gather_row = x86::row_gatherer(self.shape.set, self.count);
        let words = self.shape.words();
        for (number, base) in bases.iter().enumerate() {
            let row = &mut to[number * words..][..words];
            let first = (base + offset) * self.shape.element_words as i64 + self.first;
            if first >= 0 && 4 * (first as usize + self.reach) <= buffer.bytes {
                // SAFETY: the machine has the instruction set, and the windows lie in the buffer.
                unsafe { gather_row(self, (buffer.value as usize as *const u32).add(first as usize), row) }
            } else {
                skip(number, row);
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub unsafe fn gather(&self, _: CpuArg, _: &[i64], _: i64, _: &mut [u32], _: &mut dyn FnMut(usize, &mut [u32])) {
        unreachable!("only x86-64 has these instruction sets")
    }
}
