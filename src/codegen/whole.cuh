// Running sums, sorts and scatters over an OUTER x LEN x INNER tensor, along its middle axis. None uses
// an atomic, so the order of every sum is fixed.
namespace whole {
constexpr u32 THREADS = 256, WARPS = THREADS / 32, COLUMNS = 128;

template <u64 LEN, u64 INNER> INLINE u64 lane_start(u64 lane) { return lane / INNER * LEN * INNER + lane % INNER; }

template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void cumsum_by_thread(const u64* at) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (lane >= OUTER * INNER) return;
  const T* from = (const T*)at[0] + lane_start<LEN, INNER>(lane);
  T* __restrict__ to = (T*)at[1] + lane_start<LEN, INNER>(lane);
  T sum = 0;
  for (u64 step = 0; step < LEN; ++step) to[step * INNER] = sum = add(sum, from[step * INNER]);
}

template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void cumsum_by_block(const u64* at) {
  const T* from = (const T*)at[0] + lane_start<LEN, INNER>(blockIdx.x);
  T* __restrict__ to = (T*)at[1] + lane_start<LEN, INNER>(blockIdx.x);
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __shared__ T totals[WARPS];
  T carried = 0;
  for (u64 first = 0; first < LEN; first += THREADS) {
    const u64 step = first + threadIdx.x;
    T sum = step < LEN ? from[step * INNER] : 0;
    for (u32 back = 1; back < 32; back *= 2) {
      const T earlier = __shfl_up_sync(~0u, sum, back);
      if (lane >= back) sum = add(earlier, sum);
    }
    if (lane == 31) totals[warp] = sum;
    __syncthreads();
    for (u32 each = 0; each < WARPS; ++each) {
      if (each == warp && step < LEN) to[step * INNER] = add(carried, sum);
      carried = add(carried, totals[each]);
    }
    __syncthreads();
  }
}

INLINE constexpr u64 least(u64 a, u64 b) { return a < b ? a : b; }
template <class T> INLINE bool is_less(T a, T b) { return a < b || (b != b && a == a); }

// Merges sorted runs of FROM positions into runs of TO, of which the first KEPT are stored. A thread
// owns one position, and finds its rank by a binary search of each other run. Ties go to the earlier run.
template <class T, u64 OUTER, u64 LEN, u64 INNER, u64 FROM, u64 TO, u64 KEPT, bool DESCENDING>
INLINE void sort_pass(const u64* at) {
  constexpr u64 RUNS = (LEN + FROM - 1) / FROM, MERGED = (TO + FROM - 1) / FROM;
  constexpr u64 IN = least(KEPT, FROM), OUT = least(KEPT, TO);
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x;
  const u64 slot = id / INNER % (RUNS * IN), lane = id / INNER / (RUNS * IN) * INNER + id % INNER;
  const u64 run = slot / IN, first = run / MERGED * MERGED;
  if (id >= OUTER * RUNS * IN * INNER || run * FROM + slot % IN >= LEN) return;
  const T* keys = (const T*)at[0] + lane_start<LEN, INNER>(lane);
  // Keys that an untaken `when` block has left stale are still in some order, so every slot is filled.
  const auto position = [&](u64 slot) -> u64 {
    if constexpr (FROM == 1) return slot;
    else return ((const i64*)at[2])[lane_start<RUNS * IN, INNER>(lane) + slot * INNER];
  };
  const T own = keys[position(slot) * INNER];
  u64 rank = slot % IN;
  for (u64 other = first; other < least(first + MERGED, RUNS) && rank < OUT; ++other) {
    u64 low = 0, high = other == run ? 0 : least(IN, LEN - other * FROM);
    while (low < high) {
      const u64 middle = (low + high) / 2;
      const T key = keys[position(other * IN + middle) * INNER];
      const T a = DESCENDING ? own : key, b = DESCENDING ? key : own;
      if (other < run ? !is_less(b, a) : is_less(a, b)) low = middle + 1; else high = middle;
    }
    rank += low;
  }
  i64* result = (i64*)at[1] + lane_start<(LEN + TO - 1) / TO * OUT, INNER>(lane);
  if (rank < OUT) result[(run / MERGED * OUT + rank) * INNER] = position(slot);
}

// Each lane has its own indices, and one thread adds its values in order.
template <class T, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE> INLINE void scatter_add_lanes(const u64* at) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (lane >= OUTER * INNER) return;
  const T* values = (const T*)at[0] + lane_start<LEN, INNER>(lane);
  const i64* indices = (const i64*)at[1] + lane_start<LEN, INNER>(lane);
  T* sums = (T*)at[2] + lane_start<SIZE, INNER>(lane);
  for (u64 row = 0; row < SIZE; ++row) sums[row * INNER] = 0;
  for (u64 step = 0; step < LEN; ++step) {
    const u64 row = indices[step * INNER];
    if (row < SIZE) sums[row * INNER] = add(sums[row * INNER], values[step * INNER]);
  }
}

// All lanes share the indices. A block owns COLUMNS of one row of the result; its warps search the
// indices for that row 32 at a time, and then add up their shares.
template <class T, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE> INLINE void scatter_add_rows(const u64* at) {
  constexpr u64 CHUNKS = (INNER + COLUMNS - 1) / COLUMNS;
  const u64 first = blockIdx.x % CHUNKS * COLUMNS, row = blockIdx.x / CHUNKS % SIZE, outer = blockIdx.x / CHUNKS / SIZE;
  const T* values = (const T*)at[0] + outer * LEN * INNER + first;
  const i64* indices = (const i64*)at[1];
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  T sums[COLUMNS / 32] = {};
  for (u64 base = warp * 32; base < LEN; base += THREADS) {
    u32 hits = __ballot_sync(~0u, base + lane < LEN && indices[base + lane] == row);
    for (; hits != 0; hits &= hits - 1) {
      const T* found = values + (base + __ffs(hits) - 1) * INNER;
#pragma unroll
      for (u32 k = 0; k < COLUMNS / 32; ++k) {
        if (first + k * 32 + lane < INNER) sums[k] = add(sums[k], found[k * 32 + lane]);
      }
    }
  }
  __shared__ T shares[WARPS][COLUMNS];
#pragma unroll
  for (u32 k = 0; k < COLUMNS / 32; ++k) shares[warp][k * 32 + lane] = sums[k];
  __syncthreads();
  if (threadIdx.x >= COLUMNS || first + threadIdx.x >= INNER) return;
  T total = 0;
  for (u32 each = 0; each < WARPS; ++each) total = add(total, shares[each][threadIdx.x]);
  ((T*)at[2])[(outer * SIZE + row) * INNER + first + threadIdx.x] = total;
}

// Adds the rows `at(first)` to `at(end - 1)` of a column of runs, WIDTH apart, in order.
template <u64 WIDTH, class T, int RUN, class At>
INLINE void add_rows(Run<T, RUN>& sum, const Run<T, RUN>* column, u64 first, u64 end, At at) {
#pragma unroll 8
  for (u64 step = first; step < end; ++step) {
    const Run<T, RUN> term = column[at(step) * WIDTH];
#pragma unroll
    for (u32 j = 0; j < RUN; ++j) sum.at[j] = add(sum.at[j], term.at[j]);
  }
}

// The first step of a scatter whose indices have been put in `order`. A row has WIDTH runs of RUN values. It
// finds where each row starts in that order, and adds up each CHUNK of the order that belongs to a single row.
template <class T, u64 OUTER, u64 LEN, u64 WIDTH, u64 SIZE, u64 CHUNK, int RUN> INLINE void scatter_chunks(const u64* at) {
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x;
  const i64* indices = (const i64*)at[1];
  const u64* order = (const u64*)at[2];
  if (id <= SIZE) {
    u64 low = 0, high = LEN;
    while (low < high) {
      const u64 middle = (low + high) / 2;
      if (indices[order[middle]] < (i64)id) low = middle + 1; else high = middle;
    }
    ((u64*)at[3])[id] = low;
  }
  if constexpr (LEN >= CHUNK) {
    const u64 first = id / WIDTH % (LEN / CHUNK) * CHUNK, outer = id / WIDTH / (LEN / CHUNK);
    if (outer >= OUTER || indices[order[first]] != indices[order[first + CHUNK - 1]]) return;
    Run<T, RUN> sum = {};
    const auto* column = (const Run<T, RUN>*)at[0] + outer * LEN * WIDTH + id % WIDTH;
    add_rows<WIDTH>(sum, column, first, first + CHUNK, [&](u64 step) { return order[step]; });
    ((Run<T, RUN>*)at[4])[id] = sum;
  }
}

// A thread owns a run of the result. It adds the sums of its row's whole chunks, and the values before and after them.
template <class T, u64 OUTER, u64 LEN, u64 WIDTH, u64 SIZE, u64 CHUNK, int RUN> INLINE void scatter_add_sorted(const u64* at) {
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x, row = id / WIDTH % SIZE, outer = id / WIDTH / SIZE;
  if (outer >= OUTER) return;
  const u64 first = ((const u64*)at[4])[row], end = ((const u64*)at[4])[row + 1];
  const u64 head = least((first + CHUNK - 1) / CHUNK * CHUNK, end), tail = head + (end - head) / CHUNK * CHUNK;
  const auto* values = (const Run<T, RUN>*)at[0] + outer * LEN * WIDTH + id % WIDTH;
  const auto* chunks = (const Run<T, RUN>*)at[5] + outer * (LEN / CHUNK) * WIDTH + id % WIDTH;
  const auto ordered = [&](u64 step) { return ((const u64*)at[3])[step]; };
  Run<T, RUN> sum = {};
  add_rows<WIDTH>(sum, values, first, head, ordered);
  add_rows<WIDTH>(sum, chunks, head / CHUNK, tail / CHUNK, [](u64 chunk) { return chunk; });
  add_rows<WIDTH>(sum, values, tail, end, ordered);
  ((Run<T, RUN>*)at[2])[id] = sum;
}
}  // namespace whole
