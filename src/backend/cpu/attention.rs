//! Attention in tiles of scores, which stay in the cache. A task owns some rows of a result, and goes through the
//! tiles that add to them.

use std::ops::Range;

use super::math::fold;
use super::product::{Grid, Multiply, Real};
use super::scratch::Scratch;
use super::team::Team;
use crate::base::random::{self, DIGITS};
use crate::compile::{Attend, AttendPass, Rows};

/// The queries and the keys of a tile.
const SIDE: usize = 128;

struct Tile {
    batch: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// One launch. Its unsafe methods rely on the contract of [`attend`].
struct Pass<'a> {
    attend: &'a Attend,
    /// As [`Work::Attention`](crate::compile::Work::Attention) lists them.
    args: [usize; 13],
}

/// # Safety
/// As in [`whole`](super::whole).
pub(super) unsafe fn attend<T: Real>(team: &Team, attend: &Attend, args: [usize; 13]) {
    let (pass, by_keys) = (Pass { attend, args }, attend.pass == AttendPass::Keys);
    let (heads, len) = if by_keys { (attend.kv_heads, attend.keys) } else { (attend.heads, attend.queries) };
    let tiles = len.div_ceil(SIDE);
    team.for_each(attend.batch * heads * tiles, |task| {
        let mut scratch = Scratch::<T>::new(2 * SIDE.min(attend.queries) * SIDE.min(attend.keys));
        let (batch, head, first) = (task / tiles / heads, task / tiles % heads, task % tiles * SIDE);
        let (own, half) = (first..len.min(first + SIDE), scratch.len() / 2);
        let (weights, of_scores) = scratch.split_at_mut(half);
        pulp::Arch::new().dispatch(
            #[inline(always)]
            // SAFETY: passed on from the caller, and no other task has these rows.
            || unsafe {
                match attend.pass {
                    AttendPass::Forward => pass.forward(batch, head, own, weights),
                    _ => pass.backward(batch, head, own, [weights, of_scores]),
                }
            },
        );
    });
}

fn tiles(all: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(SIDE).map(move |first| first..all.end.min(first + SIDE))
}

impl Pass<'_> {
    fn rows<T>(&self, arg: usize, rows: Rows, [batch, position, head]: [usize; 3]) -> Grid<T> {
        let [of_batch, pitch, of_head] = rows.strides;
        Grid::at(self.args[arg], batch * of_batch + position * pitch + head * of_head, pitch)
    }

    /// The rows of q, k, v and the gradient that a tile is made from.
    fn operands<T>(&self, tile: &Tile) -> ([Grid<T>; 3], Option<Grid<T>>) {
        let Attend { q, k, v, gradient, heads, kv_heads, .. } = *self.attend;
        let (own, shared) = (
            [tile.batch, tile.queries.start, tile.head],
            [tile.batch, tile.keys.start, tile.head / (heads / kv_heads)],
        );
        (
            [self.rows(0, q, own), self.rows(1, k, shared), self.rows(2, v, shared)],
            gradient.map(|rows| self.rows(9, rows, own)),
        )
    }

    /// The number of a query among `[batch, heads, queries]`.
    fn number(&self, batch: usize, head: usize, query: usize) -> usize {
        (batch * self.attend.heads + head) * self.attend.queries + query
    }

    fn seen_keys(&self, queries: &Range<usize>) -> Range<usize> {
        0..if self.attend.causal { queries.end.min(self.attend.keys) } else { self.attend.keys }
    }

    /// Clears `count` rows of a result from `first`, and returns them if it is wanted.
    unsafe fn cleared<T: Real>(&self, result: usize, first: [usize; 3], count: usize, size: usize) -> Option<Grid<T>> {
        let grid = self.rows(11 + result, self.attend.results[result]?, first);
        // SAFETY: the task owns these rows.
        (0..count).for_each(|row| unsafe { row_of(grid, row, size) }.fill(T::from_i64(0)));
        Some(grid)
    }

    #[inline(always)]
    unsafe fn scores<T: Real>(&self, tile: &Tile, scores: &mut [T]) {
        let (([q, k, _], _), width, hidden) = (self.operands(tile), tile.keys.len(), T::from_f32(f32::NEG_INFINITY));
        let (sizes, scale) = ([tile.queries.len(), width, self.attend.key_size], T::from_value(self.attend.scale));
        // SAFETY: the tile lies within the operands and the mask.
        unsafe {
            Multiply::new([Grid::of(scores, width), q, k.t()], sizes).times(scale).run();
            for (query, row) in tile.queries.clone().zip(scores.chunks_exact_mut(width)) {
                if let Some(mask) = self.attend.mask {
                    let start = tile.batch * mask.strides[0] + tile.head * mask.strides[1] + query * mask.strides[2];
                    for (key, score) in tile.keys.clone().zip(row.iter_mut()) {
                        let at = start + key * mask.strides[3];
                        *score = match mask.additive {
                            true => *score + *(self.args[3] as *const T).add(at),
                            false if *(self.args[3] as *const u8).add(at) == 0 => hidden,
                            false => *score,
                        };
                    }
                }
                if self.attend.causal {
                    row[(query + 1).saturating_sub(tile.keys.start).min(width)..].fill(hidden);
                }
            }
        }
    }

    /// Multiplies each element of a tile by its factor of dropout.
    #[inline(always)]
    unsafe fn drop_out<T: Real>(&self, tile: &Tile, elements: &mut [T]) {
        if !self.attend.dropout {
            return;
        }
        // SAFETY: with dropout, these arguments each point at one `i64`.
        let [seed, draws, least] = [4, 5, 6].map(|arg| unsafe { *(self.args[arg] as *const i64) });
        let bits = |place| random::bits(seed as u64, draws as u64, self.args[7] as u64 + place);
        let (head, sizes) = (tile.batch * self.attend.heads + tile.head, [self.attend.queries, self.attend.keys]);
        let scale = T::from_f64(DIGITS as f64 / (DIGITS as f64 - least as f64));
        for (query, row) in tile.queries.clone().zip(elements.chunks_exact_mut(tile.keys.len())) {
            for (key, element) in tile.keys.clone().zip(row) {
                let is_kept = random::score_digit(bits, head, sizes, [query, key]) >= least;
                *element = *element * if is_kept { scale } else { T::from_i64(0) };
            }
        }
    }

    #[inline(always)]
    unsafe fn forward<T: Real>(&self, batch: usize, head: usize, queries: Range<usize>, scores: &mut [T]) {
        let (size, zero, hidden) = (self.attend.value_size, T::from_i64(0), T::from_f32(f32::NEG_INFINITY));
        let shift = |peak: T| if peak == hidden { zero } else { peak };
        // For each query, the largest score so far, and the sum of the exponentials of the scores less that.
        let mut running = [(hidden, zero); SIDE];
        // SAFETY: the task owns these rows of the result and of the statistics, and the tiles lie within the operands.
        unsafe {
            let result = self.cleared::<T>(0, [batch, queries.start, head], queries.len(), size);
            let rescale = |row: usize, by: T| {
                result.iter().for_each(|&grid| row_of(grid, row, size).iter_mut().for_each(|x| *x = *x * by))
            };
            for keys in tiles(self.seen_keys(&queries)) {
                let (width, tile) = (keys.len(), Tile { batch, head, queries: queries.clone(), keys });
                self.scores(&tile, scores);
                for (number, (row, (peak, total))) in
                    scores.chunks_exact_mut(width).zip(&mut running[..queries.len()]).enumerate()
                {
                    let higher = peak.larger(fold(row, hidden, T::larger));
                    let (by, less) = ((*peak - shift(higher)).exponential(), shift(higher));
                    for score in row.iter_mut() {
                        *score = (*score - less).exponential();
                    }
                    (*peak, *total) = (higher, *total * by + fold(row, zero, T::plus));
                    rescale(number, by);
                }
                if let Some(result) = result {
                    self.drop_out(&tile, scores);
                    let grids = [result, Grid::of(scores, width), self.operands(&tile).0[2]];
                    Multiply::new(grids, [queries.len(), size, width]).adding(true).run();
                }
            }
            for (number, &(peak, total)) in running[..queries.len()].iter().enumerate() {
                let inverse = if total == zero { zero } else { T::ONE / total };
                rescale(number, inverse);
                if self.attend.statistics {
                    (self.args[8] as *mut [T; 2])
                        .add(self.number(batch, head, queries.start + number))
                        .write([shift(peak), inverse]);
                }
            }
        }
    }

    /// Fills in a tile's weights after dropout, and the gradient of its scores.
    #[inline(always)]
    unsafe fn gradients<T: Real>(&self, tile: &Tile, weights: &mut [T], of_scores: &mut [T]) {
        let (([.., v], gradient), width) = (self.operands(tile), tile.keys.len());
        let grids = [Grid::of(of_scores, width), gradient.expect("a backward pass has it"), v.t()];
        // SAFETY: the tile lies within the operands, the statistics and the row products.
        unsafe {
            self.scores(tile, weights);
            Multiply::new(grids, [tile.queries.len(), width, self.attend.value_size]).run();
            self.drop_out(tile, of_scores);
            let rows = weights.chunks_exact_mut(width).zip(of_scores.chunks_exact_mut(width));
            for (query, (weights, of_scores)) in tile.queries.clone().zip(rows) {
                let number = self.number(tile.batch, tile.head, query);
                let ([peak, inverse], product) =
                    (*(self.args[8] as *const [T; 2]).add(number), *(self.args[10] as *const T).add(number));
                for (weight, of_score) in weights.iter_mut().zip(of_scores) {
                    *weight = (*weight - peak).exponential() * inverse;
                    *of_score = *weight * (*of_score - product);
                }
            }
            if self.attend.pass == AttendPass::Keys {
                self.drop_out(tile, weights);
            }
        }
    }

    /// The gradients of the queries `own` of a head, or of those keys and values.
    #[inline(always)]
    unsafe fn backward<T: Real>(
        &self,
        batch: usize,
        head: usize,
        own: Range<usize>,
        [weights, of_scores]: [&mut [T]; 2],
    ) {
        let Attend { pass, heads, kv_heads, queries, key_size, value_size, causal, .. } = *self.attend;
        let (first, group, scale) = ([batch, own.start, head], heads / kv_heads, T::from_value(self.attend.scale));
        let all: Vec<_> = match pass {
            AttendPass::Keys => (head * group..(head + 1) * group)
                .flat_map(|head| tiles(if causal { own.start } else { 0 }..queries).map(move |queries| (head, queries)))
                .map(|(head, queries)| Tile { batch, head, queries, keys: own.clone() })
                .collect(),
            _ => tiles(self.seen_keys(&own)).map(|keys| Tile { batch, head, queries: own.clone(), keys }).collect(),
        };
        // SAFETY: the task owns these rows of the results, and the tiles lie within the operands.
        unsafe {
            let results =
                [(0, key_size), (1, value_size)].map(|(result, size)| self.cleared(result, first, own.len(), size));
            for tile in all {
                self.gradients(&tile, weights, of_scores);
                let (([q, k, _], gradient), (height, width)) =
                    (self.operands(&tile), (tile.queries.len(), tile.keys.len()));
                let (weights, of_scores) = (Grid::of(weights, width), Grid::of(of_scores, width));
                let terms = match pass {
                    AttendPass::Keys => [
                        results[0].map(|dk| ([dk, of_scores.t(), q], [width, key_size, height], scale)),
                        results[1]
                            .zip(gradient)
                            .map(|(dv, rows)| ([dv, weights.t(), rows], [width, value_size, height], T::ONE)),
                    ],
                    _ => [results[0].map(|dq| ([dq, of_scores, k], [height, key_size, width], scale)), None],
                };
                terms
                    .into_iter()
                    .flatten()
                    .for_each(|(grids, sizes, factor)| Multiply::new(grids, sizes).times(factor).adding(true).run());
            }
        }
    }
}

/// # Safety
/// The row exists, and nothing else touches it while the slice lives.
unsafe fn row_of<'a, T>(grid: Grid<T>, row: usize, size: usize) -> &'a mut [T] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts_mut(grid.0.add(row * grid.1[0]), size) }
}
