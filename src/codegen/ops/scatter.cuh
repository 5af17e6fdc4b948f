// Scatters, described here for a sum; FOLD may be another. None uses an atomic, so the order of every sum is fixed.
// `Args` is `ScatterArgs` or `SortedScatterArgs`.
constexpr u32 COLUMNS = 128;
// Up to this many indices, the two levels of a sorted scatter keep every sum short.
constexpr u64 MAX_SHORT_LEN = 1 << 16;

// Each lane has its own indices, and one thread adds its values in order. With COMPENSATED, it uses Kahan's
// summation, as the CPU does.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE, bool COMPENSATED, class Args>
INLINE void scatter_lanes(const Args& args) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (lane >= OUTER * INNER) return;
  const T* values = args.values.template as<T>() + lane_start<LEN, INNER>(lane);
  const i64* indices = args.indices.template as<i64>() + lane_start<LEN, INNER>(lane);
  T* sums = args.result.template as<T>() + lane_start<SIZE, INNER>(lane);
  if constexpr (COMPENSATED) {
    T* excesses = args.scratch.template as<T>() + lane_start<SIZE, INNER>(lane);
    for (u64 row = 0; row < SIZE; ++row) sums[row * INNER] = excesses[row * INNER] = 0;
    for (u64 step = 0; step < LEN; ++step) {
      const u64 row = indices[step * INNER];
      if (row >= SIZE) continue;
      const T before = sums[row * INNER], term = values[step * INNER] - excesses[row * INNER];
      const T sum = before + term, excess = sum - before - term;
      sums[row * INNER] = sum, excesses[row * INNER] = isfinite(excess) ? excess : 0;
    }
  } else {
    for (u64 row = 0; row < SIZE; ++row) sums[row * INNER] = identity<T, FOLD>();
    for (u64 step = 0; step < LEN; ++step) {
      const u64 row = indices[step * INNER];
      if (row < SIZE) sums[row * INNER] = fold<FOLD>(sums[row * INNER], values[step * INNER]);
    }
  }
}

// All lanes share the indices. A block owns COLUMNS of one row of the result; its warps search the
// indices for that row 32 at a time, and then add up their partial sums.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE, class Args>
INLINE void scatter_rows(const Args& args) {
  constexpr u64 CHUNKS = (INNER + COLUMNS - 1) / COLUMNS;
  const u64 first = blockIdx.x % CHUNKS * COLUMNS, row = blockIdx.x / CHUNKS % SIZE, outer = blockIdx.x / CHUNKS / SIZE;
  const T* values = args.values.template as<T>() + outer * LEN * INNER + first;
  const i64* indices = args.indices.template as<i64>();
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  T sums[COLUMNS / 32];
  for (T& sum : sums) sum = identity<T, FOLD>();
  for (u64 base = warp * 32; base < LEN; base += THREADS) {
    u32 hits = __ballot_sync(~0u, base + lane < LEN && indices[base + lane] == row);
    for (; hits != 0; hits &= hits - 1) {
      const T* found = values + (base + __ffs(hits) - 1) * INNER;
#pragma unroll
      for (u32 k = 0; k < COLUMNS / 32; ++k) {
        if (first + k * 32 + lane < INNER) sums[k] = fold<FOLD>(sums[k], found[k * 32 + lane]);
      }
    }
  }
  __shared__ T partial[WARPS][COLUMNS];
#pragma unroll
  for (u32 k = 0; k < COLUMNS / 32; ++k) partial[warp][k * 32 + lane] = sums[k];
  __syncthreads();
  if (threadIdx.x >= COLUMNS || first + threadIdx.x >= INNER) return;
  T total = identity<T, FOLD>();
  for (u32 each = 0; each < WARPS; ++each) total = fold<FOLD>(total, partial[each][threadIdx.x]);
  args.result.template as<T>()[(outer * SIZE + row) * INNER + first + threadIdx.x] = total;
}

template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE, class Args> INLINE void scatter_fill(const Args& args) {
#pragma unroll
  for (u32 j = 0; j < 4; ++j) {
    const u64 id = ((u64)blockIdx.x * 4 + j) * THREADS + threadIdx.x;
    if (id < OUTER * SIZE * INNER) args.result.template as<T>()[id] = identity<T, FOLD>();
  }
}

// No index repeats within a lane.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE, bool SHARED, class Args>
INLINE void scatter_unique(const Args& args) {
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (id >= OUTER * LEN * INNER) return;
  const u64 row = args.indices.template as<i64>()[SHARED ? id / INNER % LEN : id];
  const T value = fold<FOLD>(identity<T, FOLD>(), args.values.template as<T>()[id]);
  if (row < SIZE) args.result.template as<T>()[(id / INNER / LEN * SIZE + row) * INNER + id % INNER] = value;
}

// A sum of vectors of VECTOR values that SHARING neighbouring threads take together.
template <class T, u32 FOLD, bool LONG, u32 SHARING, int VECTOR> struct SharedSum {
  Running<T, FOLD, LONG> sum[VECTOR];

  // Adds the rows `at(first)` to `at(end - 1)` of a column of vectors, which lie WIDTH apart. They are about TERMS.
  template <u64 WIDTH, u64 TERMS, class At> METHOD void add(const Vec<T, VECTOR>* column, u64 first, u64 end, At at) {
    constexpr u32 BATCH = TERMS < 4 * SHARING ? 2 : TERMS < 16 * SHARING || VECTOR > 1 ? 4 : 8;
    // The loads of a batch are in flight together.
    for (u64 step = first + threadIdx.x % SHARING; step < end; step += BATCH * SHARING) {
      u64 rows[BATCH];
      Vec<T, VECTOR> terms[BATCH];
#pragma unroll
      for (u32 k = 0; k < BATCH; ++k) rows[k] = step + k * SHARING < end ? at(step + k * SHARING) : 0;
#pragma unroll
      for (u32 k = 0; k < BATCH; ++k) {
        if (step + k * SHARING < end) terms[k] = column[rows[k] * WIDTH];
      }
#pragma unroll
      for (u32 k = 0; k < BATCH * VECTOR; ++k) {
        if (step + k / VECTOR * SHARING < end) sum[k % VECTOR].include(terms[k / VECTOR].at[k % VECTOR]);
      }
    }
  }

  // Each thread of the warp has to call it.
  METHOD void store(Vec<T, VECTOR>* to, bool is_wanted) const {
    Vec<T, VECTOR> all;
#pragma unroll
    for (u32 j = 0; j < VECTOR; ++j) {
      all.at[j] = sum[j].total();
#pragma unroll
      for (u32 mask = 1; mask < SHARING; mask *= 2) all.at[j] = fold<FOLD>(all.at[j], __shfl_xor_sync(~0u, all.at[j], mask));
    }
    if (is_wanted && threadIdx.x % SHARING == 0) *to = all;
  }
};

// The row of the source that holds a value. It is clamped, as in a gather.
template <u64 ROWS, class Args> INLINE u64 source_row(const Args& args, u64 step) {
  const i64 row = args.rows.template as<i64>()[step];
  return row < 0 ? 0 : smaller(row, ROWS - 1);
}

// The first launch of a sorted scatter. A row has WIDTH vectors. It finds where each row starts among the indices, and
// adds up each CHUNK of the values that belongs to a single row.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 WIDTH, u64 ROWS, u64 SIZE, u64 CHUNK, u32 SHARING, int VECTOR, class Args>
INLINE void scatter_chunks(const Args& args) {
  const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
  const i64* indices = args.indices.template as<i64>();
  if (thread <= SIZE) {
    u64 low = 0, high = LEN;
    while (low < high) {
      const u64 middle = (low + high) / 2;
      if (indices[middle] < (i64)thread) low = middle + 1; else high = middle;
    }
    args.row_starts.template as<u64>()[thread] = low;
  }
  if constexpr (LEN >= CHUNK) {
    const u64 id = thread / SHARING, first = id / WIDTH % (LEN / CHUNK) * CHUNK, outer = id / WIDTH / (LEN / CHUNK);
    const bool is_wanted = outer < OUTER && indices[first] == indices[first + CHUNK - 1];
    SharedSum<T, FOLD, (LEN > MAX_SHORT_LEN), SHARING, VECTOR> sum;
    const auto* column = args.source.template as<Vec<T, VECTOR>>() + outer * ROWS * WIDTH + id % WIDTH;
    if (is_wanted) sum.template add<WIDTH, CHUNK>(column, first, first + CHUNK, [&](u64 step) { return source_row<ROWS>(args, step); });
    sum.store(args.chunk_sums.template as<Vec<T, VECTOR>>() + id, is_wanted);
  }
}

// The second launch. For a vector of the result, it adds its row's whole chunks, and the values before and after them.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 WIDTH, u64 ROWS, u64 SIZE, u64 CHUNK, u32 SHARING, int VECTOR, class Args>
INLINE void scatter_sorted(const Args& args) {
  const u64 id = ((u64)blockIdx.x * THREADS + threadIdx.x) / SHARING, row = id / WIDTH % SIZE, outer = id / WIDTH / SIZE;
  SharedSum<T, FOLD, (LEN > MAX_SHORT_LEN), SHARING, VECTOR> sum;
  if (outer < OUTER) {
    // Indices that an untaken `when` block has left stale are in no order.
    const u64 end = args.row_starts.template as<u64>()[row + 1], first = smaller(args.row_starts.template as<u64>()[row], end);
    const u64 head = smaller((first + CHUNK - 1) / CHUNK * CHUNK, end), tail = head + (end - head) / CHUNK * CHUNK;
    const auto* values = args.source.template as<Vec<T, VECTOR>>() + outer * ROWS * WIDTH + id % WIDTH;
    const auto* chunks = args.chunk_sums.template as<Vec<T, VECTOR>>() + outer * (LEN / CHUNK) * WIDTH + id % WIDTH;
    const auto looked_up = [&](u64 step) { return source_row<ROWS>(args, step); };
    sum.template add<WIDTH, LEN / SIZE>(values, first, head, looked_up);
    sum.template add<WIDTH, LEN / SIZE / CHUNK>(chunks, head / CHUNK, tail / CHUNK, [](u64 chunk) { return chunk; });
    sum.template add<WIDTH, LEN / SIZE>(values, tail, end, looked_up);
  }
  sum.store(args.result.template as<Vec<T, VECTOR>>() + id, outer < OUTER);
}
