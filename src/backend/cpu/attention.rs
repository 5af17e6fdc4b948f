//! Attention in tiles of scores, which stay in the cache. A task owns some rows of a result, and goes through the
//! tiles that add to them.

use std::ops::Range;

use pulp::Simd;

use super::math::fold;
use super::product::{COLUMN_UNIT, Grid, Multiply, Real, Triangle};
use super::scratch::Scratch;
use super::team::Team;
use crate::base::random::{self, DIGITS};
use crate::compile::{Attend, AttendPass, Rows};

/// The queries and the keys of a tile.
const SIDE: usize = 128;
/// The scores of a row are worked on in multiples of this, which are whole vectors.
const GRAIN: usize = COLUMN_UNIT;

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
    let pass = Pass { attend, args };
    let by_keys = attend.pass == AttendPass::Keys;
    let (heads, len) = if by_keys { (attend.kv_heads, attend.keys) } else { (attend.heads, attend.queries) };
    let tiles = len.div_ceil(SIDE);
    team.for_each(attend.batch * heads * tiles, |task| {
        let batch = task / tiles / heads;
        let head = task / tiles % heads;
        let first = task % tiles * SIDE;
        let scratch = Scratch::<T>::new(2 * SIDE.min(attend.queries) * SIDE.min(attend.keys));
        pulp::Arch::new().dispatch(Task { pass: &pass, batch, head, own: first..len.min(first + SIDE), scratch });
    });
}

/// Only [`attend`] makes one, and passes its contract on.
struct Task<'a, T> {
    pass: &'a Pass<'a>,
    batch: usize,
    head: usize,
    own: Range<usize>,
    scratch: Scratch<T>,
}

impl<T: Real> pulp::WithSimd for Task<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { pass, batch, head, own, mut scratch } = self;
        let half = scratch.len() / 2;
        let (weights, of_scores) = scratch.split_at_mut(half);
        // SAFETY: see the type, and no other task has these rows.
        unsafe {
            match pass.attend.pass {
                AttendPass::Forward => pass.forward::<S, T>(batch, head, own, weights),
                _ => pass.backward::<S, T>(batch, head, own, [weights, of_scores]),
            }
        }
    }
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
        let own = [tile.batch, tile.queries.start, tile.head];
        let shared = [tile.batch, tile.keys.start, tile.head / (heads / kv_heads)];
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

    /// How many of a query's scores in a tile are worked on. The rest are hidden, and hold anything.
    #[inline(always)]
    fn live(&self, tile: &Tile, query: usize) -> usize {
        let seen = if self.attend.causal { (query + 1).saturating_sub(tile.keys.start) } else { SIDE };
        seen.next_multiple_of(GRAIN).min(tile.keys.len())
    }

    /// `triangle`, if the tile's own diagonal is the edge of what queries see.
    fn triangle(&self, tile: &Tile, triangle: Triangle) -> Option<Triangle> {
        (self.attend.causal && tile.queries.start == tile.keys.start).then_some(triangle)
    }

    /// The rows of a result from `first`, if it is wanted.
    fn result<T>(&self, result: usize, first: [usize; 3]) -> Option<Grid<T>> {
        Some(self.rows(11 + result, self.attend.results[result]?, first))
    }

    #[inline(always)]
    unsafe fn scores<T: Real>(&self, tile: &Tile, scores: &mut [T]) {
        let ([q, k, _], _) = self.operands(tile);
        let width = tile.keys.len();
        let hidden = T::from_f32(f32::NEG_INFINITY);
        let sizes = [tile.queries.len(), width, self.attend.key_size];
        let scale = T::from_value(self.attend.scale);
        // SAFETY: the tile lies within the operands and the mask.
        unsafe {
            Multiply::new([Grid::of(scores, width), q, k.t()], sizes)
                .times(scale)
                .within(self.triangle(tile, Triangle::LowerResult))
                .run();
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
                    let seen = (query + 1).saturating_sub(tile.keys.start);
                    let live = self.live(tile, query);
                    if let Some(last) = row[..live].last_chunk_mut::<GRAIN>().filter(|_| seen < live) {
                        let seen = (seen + GRAIN - live) as u32;
                        *last = std::array::from_fn(|i| if (i as u32) < seen { last[i] } else { hidden });
                    } else {
                        row[seen.min(live)..live].fill(hidden);
                    }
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
        let head = tile.batch * self.attend.heads + tile.head;
        let sizes = [self.attend.queries, self.attend.keys];
        let scale = T::from_f64(DIGITS as f64 / (DIGITS as f64 - least as f64));
        for (query, row) in tile.queries.clone().zip(elements.chunks_exact_mut(tile.keys.len())) {
            for (key, element) in tile.keys.clone().zip(row) {
                let is_kept = random::score_digit(bits, head, sizes, [query, key]) >= least;
                *element = *element * if is_kept { scale } else { T::from_i64(0) };
            }
        }
    }

    #[inline(always)]
    unsafe fn forward<S: Simd, T: Real>(&self, batch: usize, head: usize, queries: Range<usize>, scores: &mut [T]) {
        let size = self.attend.value_size;
        let zero = T::from_i64(0);
        let hidden = T::from_f32(f32::NEG_INFINITY);
        let shift = |peak: T| if peak == hidden { zero } else { peak };
        // For each query, the largest score so far, and the sum of the exponentials of the scores less that.
        let mut peaks = [hidden; SIDE];
        let mut totals = [zero; SIDE];
        let mut factors = [zero; SIDE];
        let result = self.result::<T>(0, [batch, queries.start, head]);
        let count = queries.len();
        // SAFETY: the task owns these rows of the result and of the statistics, and the tiles lie within the operands.
        unsafe {
            // Each step goes through all rows, so that one row's chain of dependent ops overlaps the next one's.
            for keys in tiles(self.seen_keys(&queries)) {
                let width = keys.len();
                let tile = Tile { batch, head, queries: queries.clone(), keys };
                self.scores(&tile, scores);
                for (number, row) in scores.chunks_exact(width).take(count).enumerate() {
                    let highest = fold(&row[..self.live(&tile, queries.start + number)], hidden, T::larger);
                    let higher = peaks[number].larger(highest);
                    (factors[number], peaks[number]) = (peaks[number] - shift(higher), higher);
                }
                for factor in &mut factors[..count] {
                    *factor = factor.exponential::<S>();
                }
                for (number, row) in scores.chunks_exact_mut(width).take(count).enumerate() {
                    let (live, rest) = row.split_at_mut(self.live(&tile, queries.start + number));
                    let less = shift(peaks[number]);
                    for score in live {
                        *score = (*score - less).exponential::<S>();
                    }
                    rest.fill(zero);
                }
                for (number, row) in scores.chunks_exact(width).take(count).enumerate() {
                    totals[number] = totals[number] * factors[number] + fold(row, zero, T::plus);
                }
                if let Some(result) = result {
                    let adds = tile.keys.start > 0;
                    if adds {
                        scale_rows(result, size, &factors[..count]);
                    }
                    self.drop_out(&tile, scores);
                    let grids = [result, Grid::of(scores, width), self.operands(&tile).0[2]];
                    Multiply::new(grids, [count, size, width])
                        .adding(adds)
                        .within(self.triangle(&tile, Triangle::LowerLeft))
                        .run();
                }
            }
            for (factor, &total) in factors[..count].iter_mut().zip(&totals) {
                *factor = if total == zero { zero } else { T::ONE / total };
            }
            if let Some(result) = result {
                scale_rows(result, size, &factors[..count]);
            }
            if self.attend.statistics {
                let statistics = (self.args[8] as *mut [T; 2]).add(self.number(batch, head, queries.start));
                (0..count).for_each(|number| statistics.add(number).write([shift(peaks[number]), factors[number]]));
            }
        }
    }

    /// Fills in a tile's weights after dropout, and the gradient of its scores.
    #[inline(always)]
    unsafe fn gradients<S: Simd, T: Real>(&self, tile: &Tile, weights: &mut [T], of_scores: &mut [T]) {
        let ([.., v], gradient) = self.operands(tile);
        let width = tile.keys.len();
        let grids = [Grid::of(of_scores, width), gradient.expect("a backward pass has it"), v.t()];
        // SAFETY: the tile lies within the operands, the statistics and the row products.
        unsafe {
            self.scores(tile, weights);
            Multiply::new(grids, [tile.queries.len(), width, self.attend.value_size])
                .within(self.triangle(tile, Triangle::LowerResult))
                .run();
            self.drop_out(tile, of_scores);
            let rows = weights.chunks_exact_mut(width).zip(of_scores.chunks_exact_mut(width));
            for (query, (weights, of_scores)) in tile.queries.clone().zip(rows) {
                let number = self.number(tile.batch, tile.head, query);
                let [peak, inverse] = *(self.args[8] as *const [T; 2]).add(number);
                let product = *(self.args[10] as *const T).add(number);
                let live = self.live(tile, query);
                weights[live..].fill(T::from_i64(0));
                of_scores[live..].fill(T::from_i64(0));
                for (weight, of_score) in weights[..live].iter_mut().zip(of_scores) {
                    *weight = (*weight - peak).exponential::<S>() * inverse;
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
    unsafe fn backward<S: Simd, T: Real>(
        &self,
        batch: usize,
        head: usize,
        own: Range<usize>,
        [weights, of_scores]: [&mut [T]; 2],
    ) {
        let Attend { pass, heads, kv_heads, queries, key_size, value_size, causal, .. } = *self.attend;
        let first = [batch, own.start, head];
        let group = heads / kv_heads;
        let scale = T::from_value(self.attend.scale);
        let (own_heads, others) = match pass {
            AttendPass::Keys => (head * group..(head + 1) * group, if causal { own.start } else { 0 }..queries),
            _ => (head..head + 1, self.seen_keys(&own)),
        };
        let all = own_heads.flat_map(|head| tiles(others.clone()).map(move |other| (head, other)));
        let results = [0, 1].map(|result| self.result::<T>(result, first));
        // SAFETY: the task owns these rows of the results, and the tiles lie within the operands.
        unsafe {
            if others.is_empty() {
                for (result, size) in results.into_iter().zip([key_size, value_size]) {
                    let rows =
                        result.into_iter().flat_map(|grid| (0..own.len()).map(move |row| row_of(grid, row, size)));
                    rows.for_each(|row| row.fill(T::from_i64(0)));
                }
            }
            for (number, (head, other)) in all.enumerate() {
                let (queries, keys) =
                    if pass == AttendPass::Keys { (other, own.clone()) } else { (own.clone(), other) };
                let tile = Tile { batch, head, queries, keys };
                self.gradients::<S, T>(&tile, weights, of_scores);
                let ([q, k, _], gradient) = self.operands(&tile);
                let height = tile.queries.len();
                let width = tile.keys.len();
                let weights = Grid::of(weights, width);
                let of_scores = Grid::of(of_scores, width);
                let triangle = self
                    .triangle(&tile, if pass == AttendPass::Keys { Triangle::UpperLeft } else { Triangle::LowerLeft });
                let terms = match pass {
                    AttendPass::Keys => [
                        results[0].map(|dk| ([dk, of_scores.t(), q], [width, key_size, height], scale)),
                        results[1]
                            .zip(gradient)
                            .map(|(dv, rows)| ([dv, weights.t(), rows], [width, value_size, height], T::ONE)),
                    ],
                    _ => [results[0].map(|dq| ([dq, of_scores, k], [height, key_size, width], scale)), None],
                };
                terms.into_iter().flatten().for_each(|(grids, sizes, factor)| {
                    Multiply::new(grids, sizes).times(factor).adding(number > 0).within(triangle).run()
                });
            }
        }
    }
}

/// # Safety
/// As for [`row_of`], with a row for each factor.
#[inline(always)]
unsafe fn scale_rows<T: Real>(grid: Grid<T>, size: usize, factors: &[T]) {
    for (row, &factor) in factors.iter().enumerate() {
        // SAFETY: passed on from the caller.
        for element in unsafe { row_of(grid, row, size) } {
            *element = *element * factor;
        }
    }
}

/// # Safety
/// The row exists, and nothing else touches it while the slice lives.
unsafe fn row_of<'a, T>(grid: Grid<T>, row: usize, size: usize) -> &'a mut [T] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts_mut(grid.0.add(row * grid.1[0]), size) }
}
