//! The `edges` pass: derives the edges between launches from the bytes that they touch.
//!
//! A launch waits for the last writer of what it reads or writes, and for the readers of what it
//! writes. Whatever reads the latch waits for every check, and a collective for the one before it. Edges that others
//! imply are dropped.
//!
//! Hundreds of overlapping slices of one buffer, as an unrolled loop takes, would make that quadratic. Such bytes are
//! tracked more coarsely, which only ever adds edges.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;
use std::ops::Range;

use crate::compile::Launch;

/// How many launches back ancestry is known. An edge from further back is kept even if it is
/// implied, which costs little, and keeps planning linear in the number of launches.
pub(in crate::compile) const WINDOW: usize = 2048;
const WORDS: usize = WINDOW / 64;
/// Beyond this many launches with checks, only the first commit gets an edge from each.
const MAX_CHECKERS: usize = 16;
/// The most ranges that a read visits one by one, and the most readers of a range that is still split.
const MAX_TRACKED: usize = 256;

/// For each launch, which of the [`WINDOW`] launches before it are its ancestors.
/// Bit `d` stands for the launch `d + 1` places earlier.
pub(in crate::compile) struct Ancestry(Vec<[u64; WORDS]>);

impl Ancestry {
    pub fn precedes(&self, earlier: usize, later: usize) -> bool {
        let bit = (later - earlier).wrapping_sub(1);
        bit < WINDOW && self.0[later][bit / 64] >> (bit % 64) & 1 == 1
    }

    fn add_edge(&mut self, earlier: usize, later: usize) {
        let distance = later - earlier;
        if distance > WINDOW {
            return;
        }
        let inherited = self.0[earlier];
        let bits = &mut self.0[later];
        bits[(distance - 1) / 64] |= 1 << ((distance - 1) % 64);
        let mut carry = 0;
        for (word, from) in bits.iter_mut().skip(distance / 64).zip(inherited) {
            let shifted = u128::from(from) << (distance % 64);
            *word |= shifted as u64 | carry;
            carry = (shifted >> 64) as u64;
        }
    }
}

#[derive(Clone, Default)]
struct LastAccess {
    writer: Option<usize>,
    readers: Vec<usize>,
}

/// Who last touched the bytes of one space. An entry reaches from its key to the next key.
#[derive(Default)]
struct AccessHistory(BTreeMap<usize, LastAccess>);

impl AccessHistory {
    fn touch(&mut self, bytes: Range<usize>, launch: usize, written: bool, waits: &mut BTreeSet<usize>) {
        if bytes.is_empty() {
            return;
        }
        let bytes = self.cut(bytes.start).start..self.cut(bytes.end).end;
        if written {
            for (_, access) in self.0.extract_if(bytes.clone(), |_, _| true) {
                waits.extend(access.writer.into_iter().chain(access.readers));
            }
            self.0.insert(bytes.start, LastAccess { writer: Some(launch), readers: Vec::new() });
        } else if self.0.range(bytes.clone()).nth(MAX_TRACKED).is_some() {
            self.read_as_one(bytes, launch, waits);
        } else {
            for (_, access) in self.0.range_mut(bytes) {
                waits.extend(access.writer);
                access.readers.push(launch);
            }
        }
    }

    /// Starts an entry at `offset`, unless that would copy a long list of readers. It gives the nearest boundaries on
    /// either side, which are both `offset` after a cut.
    fn cut(&mut self, offset: usize) -> Range<usize> {
        match self.0.range(..=offset).next_back() {
            Some((&start, _)) if start == offset => {}
            Some((&start, access)) if access.readers.len() > MAX_TRACKED => {
                let (&end, _) = self.0.range(offset..).next().expect("bytes that were read have an end");
                return start..end;
            }
            covering => _ = self.0.insert(offset, covering.map(|(_, access)| access.clone()).unwrap_or_default()),
        }
        offset..offset
    }

    /// Reads many entries, and joins them. If they have several writers, `launch` waits for all, and so can stand for them.
    fn read_as_one(&mut self, bytes: Range<usize>, launch: usize, waits: &mut BTreeSet<usize>) {
        let mut writers = BTreeSet::new();
        let mut readers = BTreeSet::from([launch]);
        for (_, access) in self.0.extract_if(bytes.clone(), |_, _| true) {
            writers.extend(access.writer);
            readers.extend(access.readers);
        }
        let writer = if writers.len() > 1 { Some(launch) } else { writers.first().copied() };
        waits.extend(writers);
        self.0.insert(bytes.start, LastAccess { writer, readers: readers.into_iter().collect() });
    }
}

pub(in crate::compile) struct Dependencies {
    /// For each launch, the launches that it has to wait for directly.
    pub after: Vec<Vec<usize>>,
    pub ancestry: Ancestry,
}

impl Dependencies {
    /// Before memory is placed these are only the true dependencies. Afterwards they include those from reusing bytes.
    pub fn of<S: Copy + Eq + Hash>(launches: &[Launch<S>]) -> Self {
        let mut histories: HashMap<S, AccessHistory> = HashMap::new();
        let mut ancestry = Ancestry(vec![[0; WORDS]; launches.len()]);
        let mut checkers = Vec::new();
        let mut last_collective = None;
        let mut edges = Vec::with_capacity(launches.len());
        for (number, launch) in launches.iter().enumerate() {
            let mut waits = BTreeSet::new();
            for region in launch.regions() {
                histories.entry(region.space).or_default().touch(
                    region.bytes.clone(),
                    number,
                    region.written,
                    &mut waits,
                );
            }
            if launch.reads_latch() {
                waits.extend(&checkers);
            }
            // Further commits wait for this one, or many checks times many commits would make as many edges.
            if launch.work.commits() && checkers.len() > MAX_CHECKERS {
                checkers = vec![number];
            }
            checkers.extend(launch.may_set_latch().then_some(number));
            if launch.work.bucket().is_some() {
                waits.extend(last_collective.replace(number));
            }
            waits.remove(&number);

            let mut direct = Vec::new();
            for earlier in waits.into_iter().rev() {
                if !ancestry.precedes(earlier, number) {
                    ancestry.add_edge(earlier, number);
                    direct.push(earlier);
                }
            }
            direct.reverse();
            edges.push(direct);
        }
        Self { after: edges, ancestry }
    }
}

pub(in crate::compile) fn add_edges(launches: &mut [Launch]) {
    let edges = Dependencies::of(launches).after;
    launches.iter_mut().zip(edges).for_each(|(launch, after)| launch.after = after);
}
