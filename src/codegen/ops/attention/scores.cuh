// From a strip of dot products to weights: the scale, the masks, the exponential and dropout.
//
// With FOLDED, scores stay unscaled, and one multiply-add both scales a score and subtracts its row's maximum. That needs
// a positive scale, and no additive mask, whose huge values would make that subtraction lose all precision.

constexpr W LOG2_E = 1.4426950408889634;

INLINE W minus_infinity() { return __uint_as_float(0xff800000u); }

// A level is a row's maximum in the units in which it is subtracted: with FOLDED, those of `exp2`.
INLINE W level_of(W max_score) { return FOLDED ? max_score * LOG2_E : max_score; }
INLINE W exp_of_levels(W difference) {
  return FOLDED ? fast_exp2(difference) : ACCURATE ? exp(difference) : fast_exp2(difference * LOG2_E);
}
INLINE W exp_of_score(W score, W level) {
  return exp_of_levels(FOLDED ? fma(score, SCALE * LOG2_E, -level) : score - level);
}

// Where a warp's strip lies among the scores. Its rows are queries and its columns keys, or with BY_KEY the reverse.
template <bool BY_KEY> struct ScoreTile {
  static constexpr Index HEIGHT = BY_KEY ? KEYS : QUERIES, LENGTH = BY_KEY ? QUERIES : KEYS;
  u32 batch, head;
  Index first_row, first_column;

  // Whether the warp has nothing to add here, and may skip this step. With WGMMA, all warps multiply together.
  METHOD bool is_idle() const {
    if (WGMMA) return false;
    if (HEIGHT % ROWS != 0 && first_row >= HEIGHT) return true;
    return CAUSAL && (BY_KEY ? first_row >= first_column + (Index)STEP : first_column >= first_row + 16);
  }

  // Turns dot products into scores. Rows beyond the tensor are left with any value, since they are never stored.
  METHOD void score(const AttentionArgs& args, const StripSpans<BY_KEY>& spans, Strip<STEP>& scores) const {
    const Index row = first_row + lane_row(), column = first_column + lane_column();
    if (MASKED && spans.need_mask()) {
      constexpr u64 DOWN = MASK_STRIDES[BY_KEY ? 3 : 2], ACROSS = MASK_STRIDES[BY_KEY ? 2 : 3];
      constexpr u64 PER_BATCH = MASK_STRIDES[0], PER_HEAD = MASK_STRIDES[1];
      const Mask* mask = args.mask.as<Mask>() + batch * PER_BATCH + head * PER_HEAD + column * ACROSS;
      EACH(e, STEP / 2) {
        const Mask* entries = mask + min(row + (Index)(8 * half_of(e)), HEIGHT - 1) * DOWN;
        const bool inside = LENGTH % STEP == 0 || (Index)column_of(e) < LENGTH - column;
        const Mask entry = inside && spans.at[half_of(e)].is_masked ? entries[column_of(e) * ACROSS] : !ADDITIVE;
        W& score = scores.at[e];
        if (ADDITIVE) score = fma(score, SCALE, (W)entry);
        else score = entry == 0 ? minus_infinity() : FOLDED ? score : score * SCALE;
      }
    } else if (!FOLDED) {
      EACH(e, STEP / 2) scores.at[e] *= SCALE;
    }
    if (spans.cut(first_column)) {
      EACH(e, STEP / 2) {
        const Span<BY_KEY>& span = spans.at[half_of(e)];
        if ((Index)column_of(e) < span.first - column || (Index)column_of(e) >= span.end - column) scores.at[e] = minus_infinity();
      }
    }
    const bool ragged = LENGTH % STEP != 0 && first_column + (Index)STEP > LENGTH;
    const bool diagonal = BY_KEY ? first_row + 15 > first_column : first_column + (Index)STEP - 1 > first_row;
    if (ragged || (CAUSAL && diagonal)) {
      EACH(e, STEP / 2) {
        const Index own = row + 8 * half_of(e) - column, other = column_of(e);
        const bool outside = LENGTH % STEP != 0 && other >= LENGTH - column;
        if (outside || (CAUSAL && (BY_KEY ? own > other : other > own))) scores.at[e] = minus_infinity();
      }
    }
  }
};

// A score is kept if its 13 random bits reach the threshold, and is then multiplied by `keep_scale`.
struct Dropout {
  i64 seed = 0, counter = 0;
  u64 stream_start = 0;
  u32 threshold = 0;
  W keep_scale = 1;

  METHOD Dropout(const AttentionArgs& args) {
    if (!DROPOUT) return;
    seed = *args.seed.as<i64>(), counter = *args.counter.as<i64>(), stream_start = args.stream_start;
    threshold = min(max(*args.threshold.as<i64>(), 0ll), 8192ll);
    keep_scale = threshold < 8192 ? (W)8192 / (W)(8192 - threshold) : 0;
  }

  // Bit `e` says whether element `e` of the strip is kept. One Philox call serves two queries by two keys, each 8
  // apart, which the same thread holds whether the rows are queries or keys.
  template <bool BY_KEY> METHOD u64 kept(const ScoreTile<BY_KEY>& score_tile) const {
    if (!DROPOUT) return ~0ull;
    constexpr u64 QUERY_PLACES = (QUERIES + 15) / 16 * 8, KEY_PLACES = (KEYS + 15) / 16 * 8;
    constexpr u64 DOWN = BY_KEY ? 1 : KEY_PLACES, ACROSS = BY_KEY ? KEY_PLACES : 1;
    const u64 start = stream_start + ((u64)score_tile.batch * HEADS + score_tile.head) * QUERY_PLACES * KEY_PLACES +
                      (score_tile.first_row / 2 + lane_row()) * DOWN +
                      (score_tile.first_column / 16 * 8 + lane_column()) * ACROSS;
    u64 kept = 0;
#pragma unroll 1
    for (u32 n = 0; n < (STEP + 15) / 16; ++n) {
      u32 eight = 0;
      EACH(next, 2) {
        const u64 bits = random_bits(seed, counter, start + (8 * n + next) * ACROSS);
        EACH(half, 2) EACH(side, 2) {
          const u32 digit = bits >> (51 - 13 * (BY_KEY ? 2 * side + half : 2 * half + side)) & 8191;
          if (digit >= threshold) eight |= 1 << (4 * side + 2 * half + next);
        }
      }
      kept |= (u64)eight << 8 * n;
    }
    return STEP == 8 ? kept >> score_tile.first_column % 16 / 2 : kept;
  }
};

// A query's softmax statistics and delta, for the backward passes. A query beyond the tensor has no weight.
struct Query {
  W level, inv, delta;

  template <bool DELTA> INLINE Query load(const AttentionArgs& args, u32 batch, u32 head, Index query) {
    if (query >= QUERIES) return {};
    const u64 index = ((u64)batch * HEADS + head) * QUERIES + query;
    const W* statistics = args.statistics.as<W>() + 2 * index;
    return {statistics[0], statistics[1], DELTA ? args.delta.as<W>()[index] : 0};
  }

  // Turns the maximum, as loaded, into a level.
  METHOD Query prepared() const { return {FOLDED ? level_of(level) - __log2f(inv) : level, inv, delta}; }

  METHOD W weight(W score) const { return FOLDED ? exp_of_score(score, level) : exp_of_score(score, level) * inv; }

  // The gradient of a score, from the dot product of its value with the gradient of the output.
  METHOD W d_score(W weight, W dot, bool kept, W keep_scale) const {
    return weight * (DROPOUT ? fma(dot, kept ? keep_scale : 0, -delta) : dot - delta);
  }
};
