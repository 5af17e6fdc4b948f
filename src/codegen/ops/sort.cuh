// One pass of a stable merge sort of each lane, which sorts positions by their keys.

// NaN is the largest.
template <class T> INLINE bool is_less(T a, T b) { return a < b || (b != b && a == a); }

// Merges sorted runs of FROM positions into runs of TO, of which the first KEPT are stored. A thread
// owns one position, and finds its rank by a binary search of each other run. Ties go to the earlier run.
template <class T, u64 OUTER, u64 LEN, u64 INNER, u64 FROM, u64 TO, u64 KEPT, bool DESCENDING>
INLINE void sort_pass(const SortArgs& args) {
  constexpr u64 RUNS = (LEN + FROM - 1) / FROM, MERGED = (TO + FROM - 1) / FROM;
  constexpr u64 IN = smaller(KEPT, FROM), OUT = smaller(KEPT, TO);
  const u64 id = (u64)blockIdx.x * THREADS + threadIdx.x;
  const u64 slot = id / INNER % (RUNS * IN), lane = id / INNER / (RUNS * IN) * INNER + id % INNER;
  const u64 run = slot / IN, first = run / MERGED * MERGED;
  if (id >= OUTER * RUNS * IN * INNER || run * FROM + slot % IN >= LEN) return;
  const T* keys = args.keys.as<T>() + lane_start<LEN, INNER>(lane);
  // Keys that an untaken `when` block has left stale are still in some order, so every slot is filled.
  const auto position = [&](u64 slot) -> u64 {
    if constexpr (FROM == 1) return slot;
    else return args.previous_order.as<i64>()[lane_start<RUNS * IN, INNER>(lane) + slot * INNER];
  };
  const T own = keys[position(slot) * INNER];
  u64 rank = slot % IN;
  for (u64 other = first; other < smaller(first + MERGED, RUNS) && rank < OUT; ++other) {
    u64 low = 0, high = other == run ? 0 : smaller(IN, LEN - other * FROM);
    while (low < high) {
      const u64 middle = (low + high) / 2;
      const T key = keys[position(other * IN + middle) * INNER];
      const T a = DESCENDING ? own : key, b = DESCENDING ? key : own;
      if (other < run ? !is_less(b, a) : is_less(a, b)) low = middle + 1; else high = middle;
    }
    rank += low;
  }
  i64* result = args.order.as<i64>() + lane_start<(LEN + TO - 1) / TO * OUT, INNER>(lane);
  if (rank < OUT) result[(run / MERGED * OUT + rank) * INNER] = position(slot);
}
