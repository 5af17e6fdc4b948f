//! Guards on words of memory, inside Python's objects and PyTorch's.
//!
//! A large model has thousands, all over the heap, and they have often left the cache during a long step. So they are
//! read in the order of their addresses, and with no branch on what is found, which lets many cache misses overlap.

use std::collections::BTreeMap;

/// How many pointers lead from a Python object to a word: 0, 1 for a `TensorImpl`, or 2 for what that points at. A word
/// may be readable only if all with a lesser depth hold.
const DEPTHS: usize = 3;
/// Spans are fetched this far ahead.
const SPANS_AHEAD: usize = 32;
const LINE: usize = 64;

#[derive(Default)]
pub struct WordGuards {
    /// For each depth, the value at each address.
    added: [BTreeMap<usize, u64>; DEPTHS],
    /// Two guards want different values of one word.
    conflicts: bool,
    layers: std::sync::OnceLock<[Layer; DEPTHS]>,
}

/// The words of one depth.
#[derive(Default)]
struct Layer {
    /// Those with no guarded neighbour, each with its address.
    singles: Vec<(usize, u64)>,
    /// Each address has this many of `words`, in order.
    spans: Vec<(usize, usize)>,
    words: Vec<u64>,
}

impl WordGuards {
    /// Guards `count` words as they are now.
    ///
    /// # Safety
    /// They stay readable for as long as all words of a lesser depth hold.
    pub unsafe fn add(&mut self, address: usize, count: usize, depth: usize) {
        self.layers.take();
        for address in (address..).step_by(size_of::<u64>()).take(count) {
            // SAFETY: passed on from the caller.
            let word = unsafe { read(address) };
            self.conflicts |= self.added[depth].insert(address, word).is_some_and(|earlier| earlier != word);
        }
    }

    pub fn hold(&self) -> bool {
        let layers = self.layers.get_or_init(|| self.added.each_ref().map(Layer::new));
        // SAFETY: a layer is read only if those before it hold.
        !self.conflicts && layers.iter().all(|layer| unsafe { layer.holds() })
    }
}

impl Layer {
    fn new(words: &BTreeMap<usize, u64>) -> Self {
        let mut layer = Self::default();
        let words = Vec::from_iter(words.iter().map(|(&address, &word)| (address, word)));
        for neighbours in words.chunk_by(|a, b| a.0 + size_of::<u64>() == b.0) {
            if let [single] = *neighbours {
                layer.singles.push(single);
            } else {
                layer.spans.push((neighbours[0].0, neighbours.len()));
                layer.words.extend(neighbours.iter().map(|&(_, word)| word));
            }
        }
        layer
    }

    /// # Safety
    /// Its words are readable.
    unsafe fn holds(&self) -> bool {
        // SAFETY: passed on from the caller.
        let differing_bits = |address: usize, word: u64| word ^ unsafe { read(address) };
        let mut differences =
            self.singles.iter().fold(0, |bits, &(address, word)| bits | differing_bits(address, word));
        let mut words = &self.words[..];
        for (number, &(start, count)) in self.spans.iter().enumerate() {
            self.spans.get(number + SPANS_AHEAD).into_iter().for_each(|&(start, count)| prefetch(start, count));
            for (position, &word) in words.split_off(..count).unwrap_or_default().iter().enumerate() {
                differences |= differing_bits(start + position * size_of::<u64>(), word);
            }
        }
        differences == 0
    }
}

/// # Safety
/// The word is readable.
pub unsafe fn read(address: usize) -> u64 {
    // SAFETY: passed on from the caller.
    unsafe { (address as *const u64).read() }
}

#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch(start: usize, count: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (start - start % LINE..start + count * size_of::<u64>()).step_by(LINE) {
        // SAFETY: a prefetch cannot fault.
        unsafe { std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line as *const i8) };
    }
}
