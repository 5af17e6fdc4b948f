//! Cuts a kernel's points and steps into tiles.

use std::ops::Range;

use super::registers::CHUNK;
use crate::base::shape::Lanes;
use crate::compile::{POINT, Reach, STEP, gcd};

/// The elements of a tile, unless one lane is longer. A few registers of them fit the first cache.
const TILE: usize = 1024;
/// A map with this few passes gains little from the first cache, and more from starting its loads and stores seldom.
const FEW_PASSES: usize = 3;
const LONG_TILE: usize = 4 * TILE;
/// The fewest points in a tile that holds whole columns, whose rows should fill several cache lines.
const COLUMNS: usize = 64;
/// A shorter tile spends more time between its instructions than in them.
const SHORTEST: usize = 128;
/// A column kernel gets narrower tiles until it has this many, so that threads can share it.
const COLUMN_TILES: usize = 4;

/// A range of each counter.
pub(super) type Tile = [Range<usize>; 2];

/// The counter that is innermost among the elements of `reach`.
pub(super) fn innermost(lanes: Lanes, reach: Reach) -> usize {
    if reach == Reach::Element && lanes.inner == 1 { STEP } else { POINT }
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub lanes: Lanes,
    /// No tile holds points on both sides of a multiple of this.
    group: usize,
    /// The most points and steps of a tile.
    pub points: usize,
    pub steps: usize,
}

impl Tiling {
    /// `periods` are those at which accesses jump as the points go by. A tile that lies between two jumps reads its
    /// operands where they are. A kernel that `streams` takes its lanes a few steps at a time. `passes` is the
    /// number of loops that compute on a tile.
    pub fn new(lanes: Lanes, periods: impl Iterator<Item = usize>, streams: bool, passes: usize) -> Self {
        let all = lanes.points();
        let (group, longest) = match lanes {
            Lanes { len: 1, .. } => {
                let period = periods.filter(|&period| period >= SHORTEST).fold(all as i64, |a, b| gcd(a, b as i64));
                // Only whole chunks are read in place.
                let shortest = if period % CHUNK as i64 == 0 { SHORTEST } else { TILE / 2 };
                (
                    if period >= shortest as i64 { period as usize } else { all },
                    if passes <= FEW_PASSES { LONG_TILE } else { TILE },
                )
            }
            Lanes { len, inner: 1, .. } => {
                let fitting = (TILE / len).max(1);
                let whole = CHUNK / gcd(len as i64, CHUNK as i64) as usize;
                let points = if fitting >= whole { fitting - fitting % whole } else { fitting };
                return Self { lanes, group: all, points: points.min(all), steps: len };
            }
            Lanes { len, inner, .. } => {
                let longest =
                    if streams { (all / COLUMN_TILES).clamp(SHORTEST, TILE) } else { COLUMNS.max(TILE / len) };
                (if inner * len >= SHORTEST && inner >= 8 { inner } else { all }, longest)
            }
        };
        let points = group.div_ceil(group.div_ceil(longest)).next_multiple_of(CHUNK).min(group);
        Self { lanes, group, points, steps: if streams { (TILE / points).clamp(1, lanes.len) } else { lanes.len } }
    }

    /// The number of ranges of points.
    pub fn count(&self) -> usize {
        self.lanes.points() / self.group * self.group.div_ceil(self.points)
    }

    /// The ranges of points with these numbers.
    pub fn ranges(self, numbers: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let in_group = self.group.div_ceil(self.points);
        let mut group = numbers.start / in_group * self.group;
        let mut at = numbers.start % in_group * self.points;
        numbers.map(move |_| {
            let end = self.group.min(at + self.points);
            let points = group + at..group + end;
            (group, at) = if end == self.group { (group + end, 0) } else { (group, end) };
            points
        })
    }

    /// The most elements of a value.
    pub fn capacity(&self, reach: Reach) -> usize {
        match reach {
            Reach::Uniform => 1,
            Reach::Point => self.points,
            Reach::Element => self.points * self.steps,
        }
    }
}
