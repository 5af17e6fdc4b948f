//! Stable sorts that are quick to compile.
//!
//! Each call of a slice's own `sort_by` compiles a whole sort for its closure, and the crate has dozens of calls. These
//! share one sort, of positions. Where each comparison counts, as in a kernel, use the slice's own.

use std::cmp::Ordering;

use smallvec::SmallVec;

pub(crate) trait SharedSort<T> {
    /// As `sort_by`.
    fn order_by(&mut self, compare: impl Fn(&T, &T) -> Ordering);

    /// As `sort_by_key`.
    fn order_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        self.order_by(|a, b| key(a).cmp(&key(b)));
    }
}

impl<T> SharedSort<T> for [T] {
    fn order_by(&mut self, compare: impl Fn(&T, &T) -> Ordering) {
        let mut sources = sorted_positions(self.len(), &|a, b| compare(&self[a], &self[b]));
        // It follows each cycle of the permutation once. A place that is done becomes its own source.
        for start in 0..self.len() {
            let mut place = start;
            while sources[place] != start {
                self.swap(place, sources[place]);
                place = std::mem::replace(&mut sources[place], place);
            }
            sources[place] = place;
        }
    }
}

/// As `collect` into a B-tree, which would compile a sort for each type of element.
pub(crate) fn inserted<T, Tree: Default + Extend<T>>(items: impl IntoIterator<Item = T>) -> Tree {
    let mut tree = Tree::default();
    tree.extend(items);
    tree
}

#[inline(never)]
fn sorted_positions(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> SmallVec<[usize; 8]> {
    let mut positions = SmallVec::from_iter(0..len);
    positions.sort_by(|&a, &b| compare(a, b));
    positions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_stable_sort() {
        let mut random = fastrand::Rng::with_seed(0);
        for len in 0..100 {
            let mut found = Vec::from_iter((0..len).map(|position| (random.u8(..10), position)));
            let mut expected = found.clone();
            expected.sort_by_key(|pair| pair.0);
            found.order_by_key(|pair| pair.0);
            assert_eq!(found, expected);
        }
    }
}
