// Scatters, described here for a sum; FOLD may be another. None uses an atomic, so the order of every sum is fixed.
// `Args` is `ScatterArgs` or `ScatterChunksArgs`.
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
    T* excesses = args.excesses.template as<T>() + lane_start<SIZE, INNER>(lane);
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

// Adds the rows `at(first)` to `at(end - 1)` of a column of vectors, WIDTH apart, in order.
template <u64 WIDTH, class Sum, class T, int VECTOR, class At>
INLINE void add_rows(Sum (&sum)[VECTOR], const Vec<T, VECTOR>* column, u64 first, u64 end, At at) {
#pragma unroll 8
  for (u64 step = first; step < end; ++step) {
    const Vec<T, VECTOR> term = column[at(step) * WIDTH];
#pragma unroll
    for (u32 j = 0; j < VECTOR; ++j) sum[j].include(term.at[j]);
  }
}

template <class T, u32 FOLD, bool LONG, int VECTOR> INLINE Vec<T, VECTOR> totals(const Running<T, FOLD, LONG> (&sum)[VECTOR]) {
  Vec<T, VECTOR> all;
#pragma unroll
  for (u32 j = 0; j < VECTOR; ++j) all.at[j] = sum[j].total();
  return all;
}

// The first step of a scatter whose indices are sorted: `order` is their argsort. A row has WIDTH vectors of VECTOR
// values. It finds where each row starts in that order, and adds up each CHUNK of the order that belongs to a single
// row.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 WIDTH, u64 SIZE, u64 CHUNK, int VECTOR, class Args>
INLINE void scatter_chunks(const Args& args) {
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x;
  const i64* indices = args.indices.template as<i64>();
  const u64* order = args.order.template as<u64>();
  if (id <= SIZE) {
    u64 low = 0, high = LEN;
    while (low < high) {
      const u64 middle = (low + high) / 2;
      if (indices[order[middle]] < (i64)id) low = middle + 1; else high = middle;
    }
    args.row_starts.template as<u64>()[id] = low;
  }
  if constexpr (LEN >= CHUNK) {
    const u64 first = id / WIDTH % (LEN / CHUNK) * CHUNK, outer = id / WIDTH / (LEN / CHUNK);
    if (outer >= OUTER || indices[order[first]] != indices[order[first + CHUNK - 1]]) return;
    Running<T, FOLD, (LEN > MAX_SHORT_LEN)> sum[VECTOR];
    const auto* column = args.values.template as<Vec<T, VECTOR>>() + outer * LEN * WIDTH + id % WIDTH;
    add_rows<WIDTH>(sum, column, first, first + CHUNK, [&](u64 step) { return order[step]; });
    args.chunk_sums.template as<Vec<T, VECTOR>>()[id] = totals(sum);
  }
}

// A thread owns a vector of the result. It adds the sums of its row's whole chunks, and the values before and after them.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 WIDTH, u64 SIZE, u64 CHUNK, int VECTOR, class Args>
INLINE void scatter_sorted(const Args& args) {
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x, row = id / WIDTH % SIZE, outer = id / WIDTH / SIZE;
  if (outer >= OUTER) return;
  const u64 first = args.row_starts.template as<u64>()[row], end = args.row_starts.template as<u64>()[row + 1];
  const u64 head = smaller((first + CHUNK - 1) / CHUNK * CHUNK, end), tail = head + (end - head) / CHUNK * CHUNK;
  const auto* values = args.values.template as<Vec<T, VECTOR>>() + outer * LEN * WIDTH + id % WIDTH;
  const auto* chunks = args.chunk_sums.template as<Vec<T, VECTOR>>() + outer * (LEN / CHUNK) * WIDTH + id % WIDTH;
  const auto ordered = [&](u64 step) { return args.order.template as<u64>()[step]; };
  Running<T, FOLD, (LEN > MAX_SHORT_LEN)> sum[VECTOR];
  add_rows<WIDTH>(sum, values, first, head, ordered);
  add_rows<WIDTH>(sum, chunks, head / CHUNK, tail / CHUNK, [](u64 chunk) { return chunk; });
  add_rows<WIDTH>(sum, values, tail, end, ordered);
  args.result.template as<Vec<T, VECTOR>>()[id] = totals(sum);
}
