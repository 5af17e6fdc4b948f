// Which keys a query sees, or with BY_KEY which queries see a key, and so which tiles a block has to visit.

template <bool BY_KEY> struct Span {
  static constexpr Index HEIGHT = BY_KEY ? KEYS : QUERIES, LENGTH = BY_KEY ? QUERIES : KEYS;
  Index first = 0, end = LENGTH;
  // Whether the mask applies within the span.
  bool is_masked = MASKED;

  // A row beyond the tensor has the span of the last.
  INLINE Span load(const AttentionArgs& args, u32 batch, Index row) {
    if (!SPANNED) return {};
    const int* numbers = args.spans.as<int>() + batch * SPANS_PER_BATCH + min(row, HEIGHT - 1) * SPANS_PER_ROW;
    const auto clamped = [](Index number) { return min(max(number, (Index)0), LENGTH); };
    return {clamped(numbers[0]), clamped(numbers[SPANS_PER_NUMBER]), MASKED && numbers[2 * SPANS_PER_NUMBER] != 0};
  }
};

// The spans of a thread's two rows, in the strip that starts at `first_row`.
template <bool BY_KEY> struct StripSpans {
  Span<BY_KEY> at[2];

  METHOD StripSpans(const AttentionArgs& args, u32 batch, Index first_row) {
    EACH(half, 2) at[half] = Span<BY_KEY>::load(args, batch, first_row + lane_row() + 8 * half);
  }

  METHOD bool need_mask() const { return !SPANNED || __any_sync(~0u, at[0].is_masked || at[1].is_masked); }

  // Whether any of the warp's spans leaves out one of the STEP columns from `column` on.
  METHOD bool cut(Index column) const {
    return SPANNED && __any_sync(~0u, max(at[0].first, at[1].first) > column || min(at[0].end, at[1].end) < column + (Index)STEP);
  }
};

// The tiles of STEP columns in which any of a block's rows sees something. Each warp finds the same ones by itself.
template <bool BY_KEY> struct VisibleTiles {
  Index first, count;

  METHOD VisibleTiles(const AttentionArgs& args, u32 batch, Index first_row) {
    Index start = 0, end = Span<BY_KEY>::LENGTH;
    if constexpr (SPANNED) {
      start = end, end = 0;
      EACH(i, (ROWS + 31) / 32) {
        const auto span = Span<BY_KEY>::load(args, batch, first_row + (32 * i + lane_index()) % ROWS);
        if (span.first < span.end) start = min(start, span.first), end = max(end, span.end);
      }
      EACH(level, 5) {
        start = min(start, __shfl_xor_sync(~0u, start, 1 << level));
        end = max(end, __shfl_xor_sync(~0u, end, 1 << level));
      }
      start = __shfl_sync(~0u, start, 0), end = __shfl_sync(~0u, end, 0);
    }
    if (CAUSAL && BY_KEY) start = max(start, first_row);
    if (CAUSAL && !BY_KEY) end = min(end, min(QUERIES, first_row + (Index)ROWS));
    first = start / (Index)STEP;
    count = start < end ? (end + (Index)STEP - 1) / (Index)STEP - first : 0;
  }

  METHOD Index column(Index tile) const { return (first + tile) * (Index)STEP; }

  // Waits until every warp is done with shared memory. A block that took no step may still be loading its own rows.
  INLINE void finish() {
    if (SPANNED || (CAUSAL && BY_KEY && KEYS > QUERIES)) await_copies();
    else __syncthreads();
  }
};
