//! Attention in the style of FlashAttention: the scores exist only as tiles that stay in the cache. A task owns some rows
//! of a result, and loops over the tiles that contribute to them.

use std::ops::Range;

use pulp::Simd;

use super::gemm::{COLUMN_UNIT, CpuGemm, MatrixPtr, SimdFloat, Triangle};
use crate::backend::cpu::math::reduce_row;
use crate::backend::cpu::scratch::Scratch;
use crate::backend::cpu::simd::{self, fill};
use crate::backend::cpu::team::Team;
use crate::base::random::{self, DIGITS};
use crate::compile::{AttentionArgs, AttentionKernel, AttentionPass, HeadsLayout};

/// The most queries and the most keys of a tile.
const TILE_SIDE: usize = 128;
/// A row of scores is processed in multiples of this many keys, which are whole vectors.
const KEY_UNIT: usize = COLUMN_UNIT;

struct ScoreTile {
    batch: usize,
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

/// See [`AttentionOperands::spans`](crate::graph::AttentionOperands::spans).
struct RowSpan {
    columns: Range<usize>,
    is_masked: bool,
}

/// One launch. Its unsafe methods rely on the safety contract of [`run`].
struct AttentionLaunch<'a> {
    kernel: &'a AttentionKernel,
    args: AttentionArgs<usize>,
}

/// # Safety
/// As in [`ops`](crate::backend::cpu::ops).
pub(super) unsafe fn run<T: SimdFloat>(team: &Team, kernel: &AttentionKernel, args: AttentionArgs<usize>) {
    if kernel.pass == AttentionPass::Both {
        let passes = [AttentionPass::Queries, AttentionPass::Keys].map(|pass| AttentionKernel { pass, ..*kernel });
        // SAFETY: passed on from the caller.
        return passes.iter().for_each(|pass| unsafe { run::<T>(team, pass, args) });
    }
    let launch = AttentionLaunch { kernel, args };
    let owns_keys = kernel.pass == AttentionPass::Keys;
    let heads = if owns_keys { kernel.kv_heads } else { kernel.heads };
    let result_rows = if owns_keys { kernel.keys } else { kernel.queries };
    let tiles = result_rows.div_ceil(TILE_SIDE);
    let items = if let AttentionPass::Mask { items } = kernel.pass { items } else { 1 };
    team.for_each(kernel.batch / items * heads * tiles, |task| {
        let batch = task / tiles / heads * items;
        let head = task / tiles % heads;
        let first_row = task % tiles * TILE_SIDE;
        let rows = first_row..result_rows.min(first_row + TILE_SIDE);
        let scratch = Scratch::<T>::new(2 * TILE_SIDE.min(kernel.queries) * TILE_SIDE.min(kernel.keys));
        simd::dispatch(AttentionTask { launch: &launch, batch, head, rows, scratch });
    });
}

/// Only [`run`] makes one, and passes its safety contract on.
struct AttentionTask<'a, T> {
    launch: &'a AttentionLaunch<'a>,
    batch: usize,
    head: usize,
    /// The queries whose results the task writes, or the keys in [`AttentionPass::Keys`].
    rows: Range<usize>,
    /// Room for two tiles.
    scratch: Scratch<T>,
}

impl<T: SimdFloat> pulp::WithSimd for AttentionTask<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { launch, batch, head, rows, mut scratch } = self;
        let half = scratch.len() / 2;
        let (probs, score_grads) = scratch.split_at_mut(half);
        // SAFETY: see the type, and no other task has these rows.
        unsafe {
            match launch.kernel.pass {
                AttentionPass::Forward => launch.forward::<S, T>(batch, head, rows, probs),
                _ => launch.backward::<S, T>(batch, head, rows, [probs, score_grads]),
            }
        }
    }
}

fn tile_ranges(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(TILE_SIDE).map(move |first| first..range.end.min(first + TILE_SIDE))
}

impl AttentionLaunch<'_> {
    /// One head of the tensor at `address`, with a row for each position from `position` on.
    fn head_matrix<T>(&self, address: usize, layout: HeadsLayout, [batch, position, head]: [usize; 3]) -> MatrixPtr<T> {
        let [batch_stride, leading_dim, head_stride] = layout.strides;
        let offset = batch * batch_stride + position * leading_dim + head * head_stride;
        MatrixPtr::from_address(address, offset, leading_dim)
    }

    /// A tile's rows of q, k and v, and of the output's gradient in a backward pass.
    fn operands<T>(&self, tile: &ScoreTile) -> ([MatrixPtr<T>; 3], Option<MatrixPtr<T>>) {
        let AttentionKernel { q, k, v, output_gradient, heads, kv_heads, .. } = *self.kernel;
        let first_query = [tile.batch, tile.queries.start, tile.head];
        let first_key = [tile.batch, tile.keys.start, tile.head / (heads / kv_heads)];
        (
            [
                self.head_matrix(self.args.q, q, first_query),
                self.head_matrix(self.args.k, k, first_key),
                self.head_matrix(self.args.v, v, first_key),
            ],
            output_gradient.map(|layout| self.head_matrix(self.args.output_gradient, layout, first_query)),
        )
    }

    /// The row-major index of a query in `[batch, heads, queries]`.
    fn query_index(&self, batch: usize, head: usize, query: usize) -> usize {
        (batch * self.kernel.heads + head) * self.kernel.queries + query
    }

    /// The keys that any of these queries sees, or in [`AttentionPass::Keys`] the reverse. They start at a tile's edge.
    unsafe fn visible(&self, batch: usize, rows: &Range<usize>) -> Range<usize> {
        let AttentionKernel { pass, causal, queries, keys, .. } = *self.kernel;
        // SAFETY: these rows exist.
        let spans = rows.clone().map(|row| unsafe { self.span(batch, row) }.columns).filter(|span| !span.is_empty());
        let all = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let start = all.start / TILE_SIDE * TILE_SIDE;
        match (pass, causal) {
            (AttentionPass::Keys, true) => start.max(rows.start)..all.end.min(queries),
            (AttentionPass::Keys, false) => start..all.end.min(queries),
            (_, true) => start..all.end.min(keys).min(rows.end),
            (_, false) => start..all.end.min(keys),
        }
    }

    #[inline(always)]
    unsafe fn span(&self, batch: usize, row: usize) -> RowSpan {
        let Some([per_batch, per_row, per_number]) = self.kernel.spans else {
            return RowSpan { columns: 0..usize::MAX, is_masked: self.kernel.mask.is_some() };
        };
        let start = batch * per_batch + row * per_row;
        // SAFETY: the row exists, and has a third number if there is a mask.
        let number = |i: usize| unsafe { *(self.args.spans as *const i32).add(start + i * per_number) }.max(0) as usize;
        RowSpan { columns: number(0)..number(1), is_masked: self.kernel.mask.is_some() && number(2) != 0 }
    }

    /// Applies the spans and the mask to a tile of scores.
    #[inline(always)]
    unsafe fn apply_masks<T: SimdFloat>(&self, tile: &ScoreTile, scores: &mut [T]) {
        let hidden = T::from_f32(f32::NEG_INFINITY);
        let width = tile.keys.len();
        let [per_batch, per_head, per_query, per_key] = self.kernel.mask.map_or([0; 4], |mask| mask.strides);
        let is_additive = self.kernel.mask.is_some_and(|mask| mask.additive);
        // A span lies along a row of the tile or down a column, with these steps in the tile and in the mask.
        let (rows, columns, [down, across], [mask_down, mask_across]) =
            if self.kernel.pass == AttentionPass::Keys && self.kernel.spans.is_some() {
                (&tile.keys, &tile.queries, [1, width], [per_key, per_query])
            } else {
                (&tile.queries, &tile.keys, [width, 1], [per_query, per_key])
            };
        for row in rows.clone() {
            // SAFETY: the tile lies within the spans.
            let span = unsafe { self.span(tile.batch, row) };
            let place = |column: usize| (row - rows.start) * down + (column - columns.start) * across;
            let first = span.columns.start.clamp(columns.start, columns.end);
            let end = span.columns.end.clamp(first, columns.end);
            (columns.start..first).chain(end..columns.end).for_each(|column| scores[place(column)] = hidden);
            if !span.is_masked {
                continue;
            }
            for column in first..end {
                let offset = tile.batch * per_batch + tile.head * per_head + row * mask_down + column * mask_across;
                let score = &mut scores[place(column)];
                // SAFETY: the tile lies within the mask.
                *score = unsafe {
                    match is_additive {
                        true => *score + *(self.args.mask as *const T).add(offset),
                        false if *(self.args.mask as *const u8).add(offset) == 0 => hidden,
                        false => *score,
                    }
                };
            }
        }
    }

    /// How many of a query's scores in a tile are computed. The others are causally masked, and hold garbage.
    #[inline(always)]
    fn computed_keys(&self, tile: &ScoreTile, query: usize) -> usize {
        let visible = if self.kernel.causal { (query + 1).saturating_sub(tile.keys.start) } else { TILE_SIDE };
        visible.next_multiple_of(KEY_UNIT).min(tile.keys.len())
    }

    /// Returns `triangle` for a tile on the diagonal of a causal mask.
    fn if_on_diagonal(&self, tile: &ScoreTile, triangle: Triangle) -> Option<Triangle> {
        (self.kernel.causal && tile.queries.start == tile.keys.start).then_some(triangle)
    }

    /// A result from the row `first_row` on, if the launch writes that result.
    fn result<T>(&self, result: usize, first_row: [usize; 3]) -> Option<MatrixPtr<T>> {
        let address = [self.args.result, self.args.key_gradient, self.args.value_gradient][result];
        Some(self.head_matrix(address, self.kernel.results[result]?, first_row))
    }

    /// Computes a tile of `scale * q * k^T`, and applies the masks.
    #[inline(always)]
    unsafe fn scores<T: SimdFloat>(&self, tile: &ScoreTile, scores: &mut [T]) {
        let ([q, k, _], _) = self.operands(tile);
        let width = tile.keys.len();
        let masked = T::from_f32(f32::NEG_INFINITY);
        let sizes = [tile.queries.len(), width, self.kernel.key_size];
        let scale = T::from_value(self.kernel.scale);
        // SAFETY: the tile lies within the operands and the mask.
        unsafe {
            CpuGemm::new([MatrixPtr::from_slice(scores, width), q, k.t()], sizes)
                .alpha(scale)
                .triangle(self.if_on_diagonal(tile, Triangle::LowerResult))
                .run();
            if self.kernel.mask.is_some() || self.kernel.spans.is_some() {
                self.apply_masks(tile, scores);
            }
            for (query, row) in tile.queries.clone().zip(scores.chunks_exact_mut(width)) {
                if self.kernel.causal {
                    let visible = (query + 1).saturating_sub(tile.keys.start);
                    let computed = self.computed_keys(tile, query);
                    // The masked scores are all in the last unit, where a select on whole vectors can set them.
                    if let Some(last) = row[..computed].last_chunk_mut::<KEY_UNIT>().filter(|_| visible < computed) {
                        let visible = (visible + KEY_UNIT - computed) as u32;
                        let mut scores = *last;
                        for (i, score) in scores.iter_mut().enumerate() {
                            *score = std::hint::select_unpredictable((i as u32) < visible, *score, masked);
                        }
                        *last = scores;
                    } else {
                        fill(&mut row[visible.min(computed)..computed], masked);
                    }
                }
            }
        }
    }

    /// Multiplies a tile by its dropout mask, scaled by `1 / (1 - p)`.
    #[inline(always)]
    unsafe fn apply_dropout<T: SimdFloat>(&self, tile: &ScoreTile, elements: &mut [T]) {
        if !self.kernel.dropout {
            return;
        }
        // SAFETY: with dropout, these arguments each point at one `i64`.
        let [seed, counter, threshold] =
            [self.args.seed, self.args.counter, self.args.threshold].map(|at| unsafe { *(at as *const i64) });
        let bits = |offset| random::bits(seed as u64, counter as u64, self.args.stream_start as u64 + offset);
        let head = tile.batch * self.kernel.heads + tile.head;
        let sizes = [self.kernel.queries, self.kernel.keys];
        let scale = T::from_f64(DIGITS as f64 / (DIGITS as f64 - threshold as f64));
        for (query, row) in tile.queries.clone().zip(elements.chunks_exact_mut(tile.keys.len())) {
            for (i, element) in row.iter_mut().enumerate() {
                let is_kept = random::score_digit(bits, head, sizes, [query, tile.keys.start + i]) >= threshold;
                *element = *element * if is_kept { scale } else { T::from_i64(0) };
            }
        }
    }

    /// The output and the softmax statistics of some queries, by an online softmax.
    #[inline(always)]
    unsafe fn forward<S: Simd, T: SimdFloat>(
        &self,
        batch: usize,
        head: usize,
        queries: Range<usize>,
        scores: &mut [T],
    ) {
        let value_size = self.kernel.value_size;
        let zero = T::from_i64(0);
        let masked = T::from_f32(f32::NEG_INFINITY);
        // What is subtracted from a row's scores. A fully masked row would get NaN from its own maximum.
        let shift = |row_max: T| if row_max == masked { zero } else { row_max };
        // For each query, the largest score so far, and the sum of `exp(score - row_max)`.
        let mut row_max = [masked; TILE_SIDE];
        let mut row_sum = [zero; TILE_SIDE];
        // What each row is multiplied by: the correction for a new maximum, and in the end `1 / row_sum`.
        let mut rescale = [zero; TILE_SIDE];
        let output = self.result::<T>(0, [batch, queries.start, head]);
        let height = queries.len();
        // SAFETY: the task owns these rows of the output and of the statistics, and the tiles lie within the operands.
        unsafe {
            let visible = self.visible(batch, &queries);
            if let Some(output) = output.filter(|_| visible.is_empty()) {
                (0..height).for_each(|row| fill(row_mut(output, row, value_size), zero));
            }
            // Each stage is its own loop over the rows, so that one row's dependent ops overlap with the next row's.
            for keys in tile_ranges(visible.clone()) {
                let width = keys.len();
                let tile = ScoreTile { batch, head, queries: queries.clone(), keys };
                self.scores(&tile, scores);
                for (i, row) in scores.chunks_exact(width).take(height).enumerate() {
                    let tile_max = reduce_row(&row[..self.computed_keys(&tile, queries.start + i)], masked, T::maximum);
                    let new_max = row_max[i].maximum(tile_max);
                    rescale[i] = row_max[i] - shift(new_max);
                    row_max[i] = new_max;
                }
                for factor in &mut rescale[..height] {
                    *factor = factor.exp::<S>();
                }
                for (i, row) in scores.chunks_exact_mut(width).take(height).enumerate() {
                    let (computed, skipped) = row.split_at_mut(self.computed_keys(&tile, queries.start + i));
                    let shift = shift(row_max[i]);
                    for score in computed {
                        *score = (*score - shift).exp::<S>();
                    }
                    fill(skipped, zero);
                }
                for (i, row) in scores.chunks_exact(width).take(height).enumerate() {
                    row_sum[i] = row_sum[i] * rescale[i] + reduce_row(row, zero, T::plus);
                }
                if let Some(output) = output {
                    let accumulates = tile.keys.start > visible.start;
                    if accumulates {
                        scale_rows(output, value_size, &rescale[..height]);
                    }
                    self.apply_dropout(&tile, scores);
                    let ([.., v], _) = self.operands(&tile);
                    CpuGemm::new([output, MatrixPtr::from_slice(scores, width), v], [height, value_size, width])
                        .accumulate(accumulates)
                        .triangle(self.if_on_diagonal(&tile, Triangle::LowerLeft))
                        .run();
                }
            }
            for (factor, &sum) in rescale[..height].iter_mut().zip(&row_sum) {
                *factor = if sum == zero { zero } else { T::ONE / sum };
            }
            if let Some(output) = output {
                scale_rows(output, value_size, &rescale[..height]);
            }
            if self.kernel.statistics {
                let statistics =
                    (self.args.statistics as *mut [T; 2]).add(self.query_index(batch, head, queries.start));
                (0..height).for_each(|i| statistics.add(i).write([shift(row_max[i]), rescale[i]]));
            }
        }
    }

    /// Recomputes a tile's softmax probabilities, and computes the gradient of its scores. In the pass for the keys, which
    /// alone uses the probabilities afterwards, it applies dropout to them.
    #[inline(always)]
    unsafe fn tile_gradients<S: Simd, T: SimdFloat>(&self, tile: &ScoreTile, probs: &mut [T], score_grads: &mut [T]) {
        let ([.., v], output_grad) = self.operands(tile);
        let width = tile.keys.len();
        let output_grad = output_grad.expect("a backward pass has the output's gradient");
        let matrices = [MatrixPtr::from_slice(score_grads, width), output_grad, v.t()];
        // SAFETY: the tile lies within the operands, the statistics and the rows' dot products.
        unsafe {
            self.scores(tile, probs);
            CpuGemm::new(matrices, [tile.queries.len(), width, self.kernel.value_size])
                .triangle(self.if_on_diagonal(tile, Triangle::LowerResult))
                .run();
            self.apply_dropout(tile, score_grads);
            let rows = probs.chunks_exact_mut(width).zip(score_grads.chunks_exact_mut(width));
            for (query, (probs, score_grads)) in tile.queries.clone().zip(rows) {
                let index = self.query_index(tile.batch, tile.head, query);
                let [row_max, inverse_sum] = *(self.args.statistics as *const [T; 2]).add(index);
                // The dot product of the query's output and that output's gradient.
                let delta = *(self.args.delta as *const T).add(index);
                let computed = self.computed_keys(tile, query);
                fill(&mut probs[computed..], T::from_i64(0));
                fill(&mut score_grads[computed..], T::from_i64(0));
                let probs = &mut probs[..computed];
                let grads = &mut score_grads[..computed];
                for key in 0..computed {
                    probs[key] = (probs[key] - row_max).exp::<S>() * inverse_sum;
                    grads[key] = probs[key] * (grads[key] - delta);
                }
            }
            if self.kernel.pass == AttentionPass::Keys {
                self.apply_dropout(tile, probs);
            }
        }
    }

    /// Adds a tile's gradients of the scores to the mask's gradient, or sets that for the first of its items.
    unsafe fn add_to_mask<T: SimdFloat>(&self, tile: &ScoreTile, items: usize, score_grads: &[T]) {
        let first = self.query_index(tile.batch / items, tile.head, tile.queries.start) * self.kernel.keys;
        let result = MatrixPtr::<T>::from_address(self.args.result, first + tile.keys.start, self.kernel.keys);
        for (row, terms) in score_grads.chunks(tile.keys.len()).take(tile.queries.len()).enumerate() {
            // SAFETY: the task owns these rows of the result.
            for (sum, &term) in unsafe { row_mut(result, row, terms.len()) }.iter_mut().zip(terms) {
                *sum = if tile.batch.is_multiple_of(items) { term } else { *sum + term };
            }
        }
    }

    /// The gradients of one head's queries `rows`, or of their rows of the mask, or of its keys and values `rows`.
    #[inline(always)]
    unsafe fn backward<S: Simd, T: SimdFloat>(
        &self,
        batch: usize,
        head: usize,
        rows: Range<usize>,
        [probs, score_grads]: [&mut [T]; 2],
    ) {
        let AttentionKernel { pass, heads, kv_heads, key_size, value_size, causal, .. } = *self.kernel;
        let owns_keys = pass == AttentionPass::Keys;
        let group_size = heads / kv_heads;
        let scale = T::from_value(self.kernel.scale);
        // A key's gradient sums over the queries that see it, in every head of its group. A query's sums over its keys.
        let query_heads = if owns_keys { head * group_size..(head + 1) * group_size } else { head..head + 1 };
        let (summed, items) = match pass {
            AttentionPass::Mask { items } => (0..self.kernel.keys, items),
            AttentionPass::Forward | AttentionPass::Queries | AttentionPass::Keys | AttentionPass::Both => {
                // SAFETY: the task's rows exist.
                (unsafe { self.visible(batch, &rows) }, 1)
            }
        };
        let matrices = query_heads.flat_map(|head| (batch..batch + items).map(move |batch| (batch, head)));
        let tiles = matrices.flat_map(|matrix| tile_ranges(summed.clone()).map(move |range| (matrix, range)));
        let result = |number| self.result::<T>(number, [batch, rows.start, head]);
        let results = if owns_keys { [result(1), result(2)] } else { [result(0), None] };
        // SAFETY: the task owns these rows of the results, and the tiles lie within the operands.
        unsafe {
            if summed.is_empty() {
                for (result, row_len) in results.into_iter().zip([key_size, value_size]) {
                    let Some(result) = result else { continue };
                    (0..rows.len()).for_each(|row| row_mut(result, row, row_len).fill(T::from_i64(0)));
                }
            }
            for (tile_index, ((batch, head), range)) in tiles.enumerate() {
                let tile = if owns_keys {
                    ScoreTile { batch, head, queries: range, keys: rows.clone() }
                } else {
                    ScoreTile { batch, head, queries: rows.clone(), keys: range }
                };
                if !causal || tile.keys.start < tile.queries.end {
                    self.tile_gradients::<S, T>(&tile, probs, score_grads);
                } else {
                    fill(probs, T::from_i64(0));
                    fill(score_grads, T::from_i64(0));
                }
                if matches!(pass, AttentionPass::Mask { .. }) {
                    self.add_to_mask(&tile, items, score_grads);
                    continue;
                }
                let ([q, k, _], output_grad) = self.operands(&tile);
                let height = tile.queries.len();
                let width = tile.keys.len();
                let probs = MatrixPtr::from_slice(probs, width);
                let score_grads = MatrixPtr::from_slice(score_grads, width);
                let triangle = if owns_keys { Triangle::UpperLeft } else { Triangle::LowerLeft };
                let triangle = self.if_on_diagonal(&tile, triangle);
                let add = |gemm: CpuGemm<T>| gemm.accumulate(tile_index > 0).triangle(triangle).run();
                if owns_keys {
                    if let Some(dk) = results[0] {
                        add(CpuGemm::new([dk, score_grads.t(), q], [width, key_size, height]).alpha(scale));
                    }
                    if let Some((dv, output_grad)) = results[1].zip(output_grad) {
                        add(CpuGemm::new([dv, probs.t(), output_grad], [width, value_size, height]));
                    }
                } else if let Some(dq) = results[0] {
                    add(CpuGemm::new([dq, score_grads, k], [height, key_size, width]).alpha(scale));
                }
            }
        }
    }
}

/// # Safety
/// As for [`row_mut`], with a row for each factor.
#[inline(always)]
unsafe fn scale_rows<T: SimdFloat>(matrix: MatrixPtr<T>, row_len: usize, factors: &[T]) {
    for (row, &factor) in factors.iter().enumerate() {
        // SAFETY: passed on from the caller.
        for element in unsafe { row_mut(matrix, row, row_len) } {
            *element = *element * factor;
        }
    }
}

/// # Safety
/// The matrix is row-major and has this row. Nothing else touches the row while the slice lives.
unsafe fn row_mut<'a, T>(matrix: MatrixPtr<T>, row: usize, row_len: usize) -> &'a mut [T] {
    // SAFETY: passed on from the caller.
    unsafe { std::slice::from_raw_parts_mut(matrix.element(row, 0), row_len) }
}
