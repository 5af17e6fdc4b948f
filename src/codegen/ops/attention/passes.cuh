// The passes of attention, in the manner of FlashAttention. In each, a block owns ROWS queries or keys of one
// head, 16 for each warp, and loops over the keys or queries, STEP at a time. No two blocks write the same element, so
// every sum has a fixed order.
//
// They are written in terms of two matmuls, which may be asynchronous:
// - `dots(sums, own, warp, tile)` sets `sums` to the dot products of the warp's own rows with the rows of the tile;
// - `add_weighted(sums, weights, tile)` adds to `sums` the rows of the tile, weighted.
// `wait_matmuls<PENDING>(sums)` waits for all but the latest PENDING matmuls, after which `sums` can be read.

// Shared memory from byte START on for the two tiles of a step, which `fetch(step, first, second)` starts to fill. With
// PREFETCH it is double-buffered: each step is fetched during the one before.
template <class First, class Second, u32 START> struct TileStream {
  static constexpr u32 SPLIT = Tile<First, STEP>::BYTES, STAGE = SPLIT + Tile<Second, STEP>::BYTES;
  static constexpr u32 STAGES = PREFETCH ? 2 : 1, END = START + STAGES * STAGE;
  static_assert(END <= SHARED_BYTES);
  Index steps;

  INLINE Tile<First, STEP> first(Index step) { return {START + (u32)step % STAGES * STAGE}; }
  INLINE Tile<Second, STEP> second(Index step) { return {first(step).start + SPLIT}; }

  template <class Fetch> METHOD void request(Index step, Fetch fetch) const {
    if (step < steps) fetch(step, first(step), second(step));
  }

  // Starts the first prefetch. With HELD, it also waits for the block's own rows and moves them to registers.
  template <class Fetch, class... Owns> METHOD void begin(Fetch fetch, u32 warp, Owns&... owns) const {
    if (PREFETCH) request(0, fetch);
    if constexpr (HELD) {
      await_copies();
      (owns.hold(warp), ...);
    }
  }

  // Waits for the tiles of `step`, and for whatever `land` adds to shared memory once they have been requested.
  template <class Fetch, class Land> METHOD void advance(Index step, Fetch fetch, Land land) const {
    if (!PREFETCH) {
      __syncthreads();
      request(step, fetch);
    }
    land();
    await_copies();
    if (PREFETCH && !WGMMA) request(step + 1, fetch);
  }

  // Called after the first matmuls of a step. If they are asynchronous, issuing the next fetch now overlaps with them.
  template <class Fetch> METHOD void meanwhile(Index step, Fetch fetch) const {
    if (PREFETCH && WGMMA) request(step + 1, fetch);
  }
};

INLINE W quad_max(W x) {
  x = fmax(x, __shfl_xor_sync(~0u, x, 1));
  return fmax(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE W quad_sum(W x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// The online softmax of a thread's two rows. Weights are taken relative to `base`, which catches up with the largest
// score only once it is SLACK behind, so most steps need not rescale the sums.
struct Softmax {
  static constexpr W SLACK = ACCURATE ? 0 : 4;
  // `max_score` and `total` cover the thread's own columns; `base` is the same across its quad.
  W max_score[2] = {minus_infinity(), minus_infinity()}, base[2] = {minus_infinity(), minus_infinity()}, total[2] = {};

  INLINE W finite(W max_score) { return max_score == minus_infinity() ? 0 : max_score; }

  // Moves the base to the largest score, and gives the factor by which that shrinks the weights so far.
  METHOD W rescale(u32 half) {
    const W top = quad_max(max_score[half]), shrink = exp_of_levels(level_of(base[half]) - level_of(finite(top)));
    base[half] = top, total[half] *= shrink;
    return shrink;
  }

  // Turns scores into weights. `fmax` skips a NaN, which still reaches the total.
  template <u32 N> METHOD void to_weights(Strip<STEP>& scores, Strip<N>& sums) {
    W tops[4];
    EACH(e, STEP / 2) tops[e % 4] = e < 4 ? scores.at[e] : fmax(tops[e % 4], scores.at[e]);
    EACH(half, 2) max_score[half] = fmax(max_score[half], fmax(tops[2 * half], tops[2 * half + 1]) * (FOLDED ? SCALE : 1));
    if (__any_sync(~0u, max_score[0] > base[0] + SLACK || max_score[1] > base[1] + SLACK)) {
      const W shrink[2] = {rescale(0), rescale(1)};
      EACH(e, N / 2) sums.at[e] *= shrink[half_of(e)];
    }
    W parts[4];
    EACH(e, STEP / 2) {
      scores.at[e] = exp_of_score(scores.at[e], level_of(finite(base[half_of(e)])));
      parts[e % 4] = e < 4 ? scores.at[e] : parts[e % 4] + scores.at[e];
    }
    EACH(half, 2) total[half] += parts[2 * half] + parts[2 * half + 1];
  }
};

template <bool OUT, bool STATISTICS> INLINE void forward(const AttentionArgs& args) {
  const BlockPlace<HEADS, QUERY_TILES> place;
  const BlockRows share = BlockRows::of_queries(place.batch, place.head, place.rank);
  const u32 warp = warp_index();
  const Index first_row = share.first + warp * 16;
  const StripSpans<false> spans(args, share.batch, first_row);
  const VisibleTiles<false> tiles(args, share.batch, share.first);
  OwnRows<Q> q = {{0}};
  const TileStream<K, V, Tile<Q, ROWS>::BYTES> stream = {tiles.count};
  const auto fetch = [&](Index step, Tile<K, STEP> k, Tile<V, STEP> v) {
    k.fetch(args, share.batch, share.head / GROUP, tiles.column(step));
    v.fetch(args, share.batch, share.head / GROUP, tiles.column(step));
  };
  q.tile.fetch(args, share.batch, share.head, share.first);
  stream.begin(fetch, warp, q);
  const Dropout dropout(args);
  Softmax softmax;
  Strip<V::WIDTH> out = {};
#pragma unroll 1
  for (Index step = 0; step < stream.steps; ++step) {
    stream.advance(step, fetch, [] {});
    const ScoreTile<false> score_tile = {share.batch, share.head, first_row, tiles.column(step)};
    if (score_tile.is_idle()) continue;
    Strip<STEP> weights;
    dots(weights, q, warp, stream.first(step));
    stream.meanwhile(step, fetch);
    const u64 kept = dropout.kept(score_tile);
    wait_matmuls<0>(weights);
    score_tile.score(args, spans, weights);
    softmax.to_weights(weights, out);
    EACH(e, STEP / 2) if (!(kept >> e & 1)) weights.at[e] = 0;
    add_weighted(out, weights, stream.second(step));
    wait_matmuls<0>(out);
  }
  W factors[2];
  EACH(half, 2) {
    const W shrink = softmax.rescale(half), total = quad_sum(softmax.total[half]), inv = total == 0 ? 0 : 1 / total;
    factors[half] = shrink * inv * dropout.keep_scale;
    const Index query = first_row + lane_row() + 8 * half;
    if (STATISTICS && lane_column() == 0 && query < QUERIES) {
      W* statistics = args.statistics.as<W>() + 2 * (((u64)share.batch * HEADS + share.head) * QUERIES + query);
      statistics[0] = Softmax::finite(softmax.base[half]), statistics[1] = inv;
    }
  }
  tiles.finish();
  if constexpr (OUT) share.write<Out>(args, warp, out, factors);
}

template <class Target = DQuery, bool SUMS = SUMS_DQ> INLINE void queries(const AttentionArgs& args, BlockRows share) {
  const u32 warp = warp_index();
  const Index first_row = share.first + warp * 16;
  const StripSpans<false> spans(args, share.batch, first_row);
  const VisibleTiles<false> tiles(args, share.batch, share.first);
  OwnRows<Q> q = {{0}};
  OwnRows<DOut> d_out = {{Tile<Q, ROWS>::BYTES}};
  const TileStream<K, V, Tile<Q, ROWS>::BYTES + Tile<DOut, ROWS>::BYTES> stream = {tiles.count};
  const auto fetch = [&](Index step, Tile<K, STEP> k, Tile<V, STEP> v) {
    k.fetch(args, share.batch, share.head / GROUP, tiles.column(step));
    v.fetch(args, share.batch, share.head / GROUP, tiles.column(step));
  };
  q.tile.fetch(args, share.batch, share.head, share.first);
  d_out.tile.fetch(args, share.batch, share.head, share.first);
  Query rows[2];
  EACH(half, 2) rows[half] = Query::load<true>(args, share.batch, share.head, first_row + lane_row() + 8 * half);
  stream.begin(fetch, warp, q, d_out);
  EACH(half, 2) rows[half] = rows[half].prepared();
  const Dropout dropout(args);
  Strip<K::WIDTH> dq = {};
#pragma unroll 1
  for (Index step = 0; step < stream.steps; ++step) {
    stream.advance(step, fetch, [] {});
    const ScoreTile<false> score_tile = {share.batch, share.head, first_row, tiles.column(step)};
    if (score_tile.is_idle()) continue;
    Strip<STEP> weights, d_scores;
    dots(weights, q, warp, stream.first(step));
    dots(d_scores, d_out, warp, stream.second(step));
    stream.meanwhile(step, fetch);
    const u64 kept = dropout.kept(score_tile);
    wait_matmuls<1>(weights);
    score_tile.score(args, spans, weights);
    EACH(e, STEP / 2) weights.at[e] = rows[half_of(e)].weight(weights.at[e]);
    wait_matmuls<0>(d_scores);
    EACH(e, STEP / 2) d_scores.at[e] = rows[half_of(e)].d_score(weights.at[e], d_scores.at[e], kept >> e & 1, dropout.keep_scale);
    add_weighted(dq, d_scores, stream.first(step));
    wait_matmuls<0>(dq);
  }
  tiles.finish();
  share.write<Target>(args, warp, dq, {SCALE, SCALE});
  if constexpr (SUMS) share.write_sums<Target>(args.result_sums.as<float>(), warp);
}

// Here a block owns ROWS queries by STEP keys of one head, and loops over ITEMS of the batch.
template <u32 ITEMS> INLINE void mask_gradient(const AttentionArgs& args) {
  constexpr u32 ACROSS = (KEYS + STEP - 1) / STEP, DOWN = (QUERIES + ROWS - 1) / ROWS;
  const u32 warp = warp_index(), matrix = blockIdx.x / ACROSS / DOWN, head = matrix % HEADS;
  const Index first = (Index)(blockIdx.x / ACROSS % DOWN) * ROWS, first_key = (Index)(blockIdx.x % ACROSS) * STEP;
  const Index first_row = first + warp * 16;
  const TileStream<K, V, Tile<Q, ROWS>::BYTES + Tile<DOut, ROWS>::BYTES> stream = {1};
  const Dropout dropout(args);
  Strip<STEP> sums = {};
#pragma unroll 1
  for (u32 batch = matrix / HEADS * ITEMS; batch < (matrix / HEADS + 1) * ITEMS; ++batch) {
    OwnRows<Q> q = {{0}};
    OwnRows<DOut> d_out = {{Tile<Q, ROWS>::BYTES}};
    const auto fetch = [&](Index, Tile<K, STEP> k, Tile<V, STEP> v) {
      k.fetch(args, batch, head / GROUP, first_key);
      v.fetch(args, batch, head / GROUP, first_key);
    };
    __syncthreads();
    q.tile.fetch(args, batch, head, first);
    d_out.tile.fetch(args, batch, head, first);
    Query rows[2];
    EACH(half, 2) rows[half] = Query::load<true>(args, batch, head, first_row + lane_row() + 8 * half);
    stream.begin(fetch, warp, q, d_out);
    const StripSpans<false> spans(args, batch, first_row);
    const ScoreTile<false> score_tile = {batch, head, first_row, first_key};
    const u64 kept = dropout.kept(score_tile);
    stream.advance(0, fetch, [] {});
    if (score_tile.is_idle()) continue;
    Strip<STEP> weights, d_scores;
    dots(weights, q, warp, stream.first(0));
    dots(d_scores, d_out, warp, stream.second(0));
    EACH(half, 2) rows[half] = rows[half].prepared();
    wait_matmuls<1>(weights);
    score_tile.score(args, spans, weights);
    wait_matmuls<0>(d_scores);
    EACH(e, STEP / 2) {
      const Query& query = rows[half_of(e)];
      sums.at[e] += query.d_score(query.weight(weights.at[e]), d_scores.at[e], kept >> e & 1, dropout.keep_scale);
    }
  }
  EACH(e, STEP / 2) {
    const Index query = first_row + lane_row() + 8 * half_of(e), key = first_key + lane_column() + column_of(e);
    if (query < QUERIES && key < KEYS) args.result.as<W>()[((u64)matrix * QUERIES + query) * KEYS + key] = sums.at[e];
  }
}

// The queries of one step, in shared memory.
struct Queries {
  Vec<W, 2> level[STEP / 2], inv[STEP / 2], delta[STEP / 2];

  METHOD void set(u32 column, Query query) {
    const u32 pair = column / 2, next = column % 2;
    level[pair].at[next] = query.level, delta[pair].at[next] = query.delta;
    if (!FOLDED) inv[pair].at[next] = query.inv;
  }

  METHOD Query of(u32 e) const {
    const u32 pair = column_of(e) / 2 + lane_column() / 2;
    const Vec<W, 2> levels = level[pair], invs = FOLDED ? Vec<W, 2>{} : inv[pair], deltas = delta[pair];
    return {levels.at[e % 2], invs.at[e % 2], deltas.at[e % 2]};
  }
};

template <bool DK, bool DV> INLINE void keys(const AttentionArgs& args, BlockRows share) {
  const u32 warp = warp_index();
  const Index first_row = share.first + warp * 16;
  const StripSpans<true> spans(args, share.batch, first_row);
  const VisibleTiles<true> tiles(args, share.batch, share.first);
  OwnRows<K> k = {{0}};
  OwnRows<V> v = {{Tile<K, ROWS>::BYTES}};
  // The steps cycle through the query heads of the group. They run from the last query that sees one of these keys back
  // to the first, so that blocks which start together also read the same rows together.
  const auto head_of = [&](Index step) -> u32 { return share.head * GROUP + step % GROUP; };
  const auto query_of = [&](Index step) -> Index { return tiles.column(tiles.count - 1 - step / (Index)GROUP); };
  const TileStream<Q, DOut, Tile<K, ROWS>::BYTES + Tile<V, ROWS>::BYTES> stream = {tiles.count * (Index)GROUP};
  // The first STEP threads each load one query, through `next_query`.
  static_assert(STEP <= THREADS && stream.END + 2 * sizeof(Queries) <= SHARED_BYTES);
  Query next_query = {};
  const auto fetch = [&](Index step, Tile<Q, STEP> q, Tile<DOut, STEP> d_out) {
    q.fetch(args, share.batch, head_of(step), query_of(step));
    d_out.fetch(args, share.batch, head_of(step), query_of(step));
    if (threadIdx.x < STEP) next_query = Query::load<DK>(args, share.batch, head_of(step), query_of(step) + threadIdx.x);
  };
  k.tile.fetch(args, share.batch, share.head, share.first);
  v.tile.fetch(args, share.batch, share.head, share.first);
  stream.begin(fetch, warp, k, v);
  const Dropout dropout(args);
  Strip<K::WIDTH> dk = {};
  Strip<V::WIDTH> dv = {};
#pragma unroll 1
  for (Index step = 0; step < stream.steps; ++step) {
    Queries& queries = ((Queries*)(memory + stream.END))[step & 1];
    stream.advance(step, fetch, [&] { if (threadIdx.x < STEP) queries.set(threadIdx.x, next_query.prepared()); });
    const ScoreTile<true> score_tile = {share.batch, head_of(step), first_row, query_of(step)};
    if (score_tile.is_idle()) continue;
    Strip<STEP> weights, d_scores;
    dots(weights, k, warp, stream.first(step));
    if constexpr (DK) dots(d_scores, v, warp, stream.second(step));
    stream.meanwhile(step, fetch);
    const u64 kept = dropout.kept(score_tile);
    wait_matmuls<DK>(weights);
    score_tile.score(args, spans, weights);
    EACH(e, STEP / 2) weights.at[e] = queries.of(e).weight(weights.at[e]);
    if constexpr (DK) {
      wait_matmuls<0>(d_scores);
      EACH(e, STEP / 2) d_scores.at[e] = queries.of(e).d_score(weights.at[e], d_scores.at[e], kept >> e & 1, dropout.keep_scale);
      add_weighted(dk, d_scores, stream.first(step));
    }
    if constexpr (DV) {
      EACH(e, STEP / 2) if (!(kept >> e & 1)) weights.at[e] = 0;
      add_weighted(dv, weights, stream.second(step));
      wait_matmuls<0>(dv);
    }
    if constexpr (DK) wait_matmuls<0>(dk);
  }
  tiles.finish();
  if constexpr (DK) share.write<DKey>(args, warp, dk, {SCALE, SCALE});
  if constexpr (DV) share.write<DValue, Tile<K, ROWS>::BYTES>(args, warp, dv, {dropout.keep_scale, dropout.keep_scale});
  if constexpr (DK && SUMS_DK) share.write_sums<DKey>(args.key_sums.as<float>(), warp);
  if constexpr (DV && SUMS_DV) share.write_sums<DValue, Tile<K, ROWS>::BYTES>(args.value_sums.as<float>(), warp);
}

// If the accumulators of both of a key's gradients would spill, a block computes one after the other.
template <bool DK, bool DV> INLINE void keys_in_turn(const AttentionArgs& args, BlockRows share) {
  if constexpr (DK && DV && K::SIZE + V::SIZE > 1024 / sizeof(W)) {
    keys<true, false>(args, share);
    __syncthreads();
    keys<false, true>(args, share);
  } else {
    keys<DK, DV>(args, share);
  }
}

template <class Target = DQuery> INLINE void query_gradient(const AttentionArgs& args) {
  const BlockPlace<HEADS, QUERY_TILES> place;
  queries<Target>(args, BlockRows::of_queries(place.batch, place.head, place.rank));
}

template <bool DK, bool DV> INLINE void key_gradients(const AttentionArgs& args) {
  const BlockPlace<KV_HEADS, KEY_TILES> place;
  keys_in_turn<DK, DV>(args, BlockRows::of_keys(place.batch, place.head, place.rank));
}

// A tile of keys takes turns with one of each query head of its group, until one side has none left.
template <bool DK, bool DV> INLINE void all_gradients(const AttentionArgs& args) {
  constexpr u32 TURNS = QUERY_TILES < KEY_TILES ? QUERY_TILES : KEY_TILES, PAIRED = TURNS * (1 + GROUP);
  const BlockPlace<KV_HEADS, KEY_TILES + GROUP * QUERY_TILES> place;
  u32 tile = place.rank / (1 + GROUP), member = place.rank % (1 + GROUP);
  if (KEY_TILES > TURNS && place.rank >= PAIRED) tile = TURNS + place.rank - PAIRED, member = 0;
  if (QUERY_TILES > TURNS && place.rank >= PAIRED) tile = TURNS + (place.rank - PAIRED) / GROUP, member = 1 + (place.rank - PAIRED) % GROUP;
  if (member == 0) keys_in_turn<DK, DV>(args, BlockRows::of_keys(place.batch, place.head, tile));
  else queries(args, BlockRows::of_queries(place.batch, place.head * GROUP + member - 1, tile));
}
