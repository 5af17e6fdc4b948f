//! Cuts a kernel's points, and the steps of their lanes, into tiles.

use std::ops::Range;

use super::registers::CHUNK;
use crate::base::gcd;
use crate::base::shape::Lanes;
use crate::compile::{LoopLevel, POINT, STEP};

/// The elements of a tile, unless one lane is longer. A few registers of this size fit the L1 cache.
const TILE_LEN: usize = 1024;
/// A row kernel also has instructions for its points, which need more than a few rows to pay.
const ROW_TILE_LEN: usize = 2 * TILE_LEN;
/// An elementwise kernel with this few compute loops gains little from L1, and more from fewer, longer loads and stores.
const FEW_LOOPS: usize = 3;
const LONG_TILE_LEN: usize = 4 * TILE_LEN;
/// The fewest points in a tile that holds whole columns, so that each of its rows fills several cache lines.
const MIN_COLUMNS: usize = 64;
/// A shorter tile spends more time between its instructions than in them.
const MIN_TILE_LEN: usize = 128;
/// A streaming kernel gets narrower tiles until it has this many, so that threads can share it.
const MIN_STREAMING_TILES: usize = 4;

/// A tile: its range of each loop counter, indexed by [`POINT`] and [`STEP`].
pub(super) type TileRanges = [Range<usize>; 2];

/// The loop counter that varies fastest in a register of this level.
pub(super) fn inner_counter(lanes: Lanes, level: LoopLevel) -> usize {
    if level == LoopLevel::Element && lanes.inner == 1 { STEP } else { POINT }
}

#[derive(Clone, Copy)]
pub(super) struct KernelTiling {
    pub lanes: Lanes,
    /// The points come in groups of this many, and no tile crosses from one group into the next.
    group_len: usize,
    /// The most points and steps of a tile.
    pub points: usize,
    pub steps: usize,
}

impl KernelTiling {
    /// Each of `periods` is the number of points between the jumps of a load's or a store's index. A tile that lies between
    /// two jumps can read its operands in place. A streaming kernel takes its lanes a few steps at a time. `compute_loops`
    /// is the number of arithmetic loops over a tile.
    pub fn new(lanes: Lanes, periods: &[usize], is_streaming: bool, compute_loops: usize) -> Self {
        let all_points = lanes.points();
        let group_len;
        let max_points;
        match lanes {
            // An elementwise kernel.
            Lanes { len: 1, .. } => {
                let long_periods = periods.iter().copied().filter(|&period| period >= MIN_TILE_LEN);
                let period = long_periods.fold(all_points, gcd);
                // Only whole chunks are read in place.
                let min_period = if period.is_multiple_of(CHUNK) { MIN_TILE_LEN } else { TILE_LEN / 2 };
                group_len = if period >= min_period { period } else { all_points };
                max_points = if compute_loops <= FEW_LOOPS { LONG_TILE_LEN } else { TILE_LEN };
            }
            // A row kernel. If enough rows fit, a tile is a whole number of chunks.
            Lanes { len, inner: 1, .. } => {
                let max_rows = (ROW_TILE_LEN / len).max(if len <= ROW_TILE_LEN { 2 } else { 1 });
                let row_multiple = CHUNK / gcd(len, CHUNK);
                let rows = if max_rows >= row_multiple { max_rows - max_rows % row_multiple } else { max_rows };
                return Self { lanes, group_len: all_points, points: rows.min(all_points), steps: len };
            }
            // A column kernel.
            Lanes { len, inner, .. } => {
                group_len = if inner * len >= MIN_TILE_LEN && inner >= 8 { inner } else { all_points };
                max_points = if is_streaming {
                    (all_points / MIN_STREAMING_TILES).clamp(MIN_TILE_LEN, TILE_LEN)
                } else {
                    MIN_COLUMNS.max(TILE_LEN / len)
                };
            }
        }
        let tiles_per_group = group_len.div_ceil(max_points);
        let points = group_len.div_ceil(tiles_per_group).next_multiple_of(CHUNK).min(group_len);
        let steps = if is_streaming { (ROW_TILE_LEN / points).clamp(1, lanes.len) } else { lanes.len };
        Self { lanes, group_len, points, steps }
    }

    /// The number of tiles along the points.
    pub fn count(&self) -> usize {
        self.lanes.points() / self.group_len * self.group_len.div_ceil(self.points)
    }

    /// What the prologue computes. In a row kernel it would be the same in every row, so one row stands for all.
    pub fn prologue_tile(&self) -> TileRanges {
        [0..if self.lanes.len > 1 && self.lanes.inner == 1 { 1 } else { self.points }, 0..self.steps]
    }

    /// The points of each tile whose index is in `tiles`.
    pub fn point_ranges(self, tiles: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let tiles_per_group = self.group_len.div_ceil(self.points);
        let mut group_start = tiles.start / tiles_per_group * self.group_len;
        let mut offset = tiles.start % tiles_per_group * self.points;
        tiles.map(move |_| {
            let end = self.group_len.min(offset + self.points);
            let points = group_start + offset..group_start + end;
            offset = end;
            if end == self.group_len {
                group_start += self.group_len;
                offset = 0;
            }
            points
        })
    }

    /// Whether this is a column kernel in which a group's last tile has fewer points than the others.
    pub fn has_narrower_tiles(&self) -> bool {
        self.lanes.inner > 1 && !self.group_len.is_multiple_of(self.points)
    }

    /// Whether no tile has values of `counter` on both sides of a multiple of `period`. A period of 0 has none.
    pub fn avoids_jumps(&self, counter: usize, period: usize) -> bool {
        let all_points = self.lanes.points();
        if counter == STEP {
            return period >= self.lanes.len || period.is_multiple_of(self.steps);
        }
        // The JIT asks before the length of a map's tiles is final, so there only the groups count.
        let is_on_a_grid = self.lanes.len > 1 && self.group_len == all_points && period.is_multiple_of(self.points);
        period >= all_points || period.is_multiple_of(self.group_len) || is_on_a_grid
    }

    /// The most elements that a value of this level has in a tile.
    pub fn capacity(&self, level: LoopLevel) -> usize {
        match level {
            LoopLevel::Uniform => 1,
            LoopLevel::Point => self.points,
            LoopLevel::Element => self.points * self.steps,
        }
    }
}
