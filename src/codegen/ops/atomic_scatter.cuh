// A scatter by atomics on integers, whose order changes no bit. Its launches clear, measure, accumulate and finish.
//
// A sum of floats is taken in fixed point. Each element of the result has its own scale, from the largest of its terms,
// which the measuring launch finds. Other scatters need no such launch.

// The bits of a fixed-point term, which leave room for the sum of LEN.
INLINE constexpr int term_bits(u64 len) { return len <= 1 ? 62 : term_bits((len + 1) / 2) - 1; }
INLINE double power_of_two(int exponent) { return __longlong_as_double((i64)(exponent + 1023) << 52); }

// The values as unsigned integers, whose sum or maximum starts from 0. `range` is the largest exponent among the terms.
template <class T, u32 FOLD, u64 LEN> struct Encoding {
  INLINE u64 encode(i64 value, u32) { return FOLD == MAX ? value ^ 1ull << 63 : value; }
  INLINE i64 decode(u64 total, u32) { return encode(total, 0); }
};
template <u64 LEN> struct Encoding<float, MAX, LEN> {
  INLINE u64 encode(float value, u32) {
    const u32 bits = value != value ? 0x7fffffff : __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }
  INLINE float decode(u64 total, u32) {
    return total == 0 ? lowest(0.0f) : __uint_as_float(total >> 31 ? total ^ 1u << 31 : ~total);
  }
};
// If a term is not finite, only such terms matter. The two halves of the sum then count those of each sign, and NaN as both.
template <u64 LEN> struct Encoding<float, SUM, LEN> {
  static constexpr u32 NOT_FINITE = 255;
  INLINE u64 encode(float value, u32 range) {
    if (range == NOT_FINITE) return isfinite(value) ? 0 : (u64)!(value < 0) << 32 | !(value > 0);
    return __double2ll_rn(value * power_of_two(term_bits(LEN) + 126 - (int)range));
  }
  INLINE float decode(u64 total, u32 range) {
    if (range == NOT_FINITE) return (total >> 32 ? -lowest(0.0f) : 0) + ((u32)total ? lowest(0.0f) : 0);
    return (i64)total * power_of_two((int)range - 126 - term_bits(LEN));
  }
};

// Blocks take turns among REPLICAS copies of the accumulators, so that fewer atomics meet at one address.
template <class T, u32 FOLD, u64 OUTER, u64 LEN, u64 INNER, u64 SIZE, u64 SHARED, u64 REPLICAS, u64 MEASURES> struct Atomic {
  typedef Encoding<T, FOLD, LEN> Code;
  static constexpr u64 RESULTS = OUTER * SIZE * INNER, NOWHERE = ~0ull;

  INLINE u64 thread() { return (u64)blockIdx.x * THREADS + threadIdx.x; }
  INLINE u64* totals(const ScatterArgs& args) { return args.scratch.as<u64>(); }
  INLINE u32* ranges(const ScatterArgs& args) { return (u32*)(totals(args) + REPLICAS * RESULTS); }

  // Where the thread's value goes.
  INLINE u64 place(const ScatterArgs& args) {
    const u64 id = thread();
    if (id >= OUTER * LEN * INNER) return NOWHERE;
    const u64 row = args.indices.as<i64>()[SHARED ? id / INNER % LEN : id];
    return row < SIZE ? (id / INNER / LEN * SIZE + row) * INNER + id % INNER : NOWHERE;
  }
  INLINE T value(const ScatterArgs& args) { return args.values.as<T>()[smaller(thread(), OUTER * LEN * INNER - 1)]; }

  // Folds the terms of a warp's threads that have one place, pair by pair. Returns whether this thread holds the total.
  template <u32 BY, class U> INLINE bool join_in_warp(u64 place, U& term) {
    if constexpr (INNER >= 32) return place != NOWHERE;
    const u32 lane = threadIdx.x % 32;
    const u32 peers = RESULTS < ~0u ? __match_any_sync(~0u, (u32)place) : __match_any_sync(~0u, place);
    const u32 earlier = __popc(peers & ((1u << lane) - 1));
    u32 later = peers >> lane >> 1 << lane << 1;
    for (u32 rank = earlier; __any_sync(~0u, later != 0); rank /= 2) {
      const U next = __shfl_sync(~0u, term, __ffs(later) - 1);
      if (later != 0) term = BY == MAX ? max(term, next) : term + next;
      later &= ~__ballot_sync(~0u, rank % 2);
    }
    return earlier == 0 && place != NOWHERE;
  }

  INLINE void clear(const ScatterArgs& args) {
    if (thread() < REPLICAS * RESULTS) totals(args)[thread()] = 0;
    if (MEASURES && thread() < RESULTS) ranges(args)[thread()] = 0;
  }

  INLINE void measure(const ScatterArgs& args) {
    u32 range = __float_as_uint(value(args)) >> 23 & 255;
    const u64 to = place(args);
    // Among many terms, few raise the range. A load finds that out, and does not queue as an atomic does.
    if (join_in_warp<MAX>(to, range) && (LEN < 8 * SIZE || __ldcg(ranges(args) + to) < range)) atomicMax(ranges(args) + to, range);
  }

  INLINE void accumulate(const ScatterArgs& args) {
    const T own = value(args);
    const u64 to = place(args);
    u64 term = Code::encode(own, MEASURES && to != NOWHERE ? ranges(args)[to] : 0);
    if (!join_in_warp<FOLD>(to, term)) return;
    u64* total = totals(args) + blockIdx.x % REPLICAS * RESULTS + to;
    if (FOLD == MAX) atomicMax(total, term); else atomicAdd(total, term);
  }

  INLINE void finish(const ScatterArgs& args) {
    if (thread() >= RESULTS) return;
    u64 total = 0;
#pragma unroll
    for (u64 replica = 0; replica < REPLICAS; ++replica) {
      const u64 part = totals(args)[replica * RESULTS + thread()];
      total = FOLD == MAX ? max(total, part) : total + part;
    }
    args.result.as<T>()[thread()] = Code::decode(total, MEASURES ? ranges(args)[thread()] : 0);
  }
};

template <class T, u32 FOLD, u64... SIZES> INLINE void scatter_clear(const ScatterArgs& args) { Atomic<T, FOLD, SIZES...>::clear(args); }
template <class T, u32 FOLD, u64... SIZES> INLINE void scatter_measure(const ScatterArgs& args) { Atomic<T, FOLD, SIZES...>::measure(args); }
template <class T, u32 FOLD, u64... SIZES> INLINE void scatter_accumulate(const ScatterArgs& args) { Atomic<T, FOLD, SIZES...>::accumulate(args); }
template <class T, u32 FOLD, u64... SIZES> INLINE void scatter_finish(const ScatterArgs& args) { Atomic<T, FOLD, SIZES...>::finish(args); }
