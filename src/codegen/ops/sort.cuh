// The passes of a merge sort of each lane, and of a radix select that may come before them.
//
// An item is a key's bits, changed so that they compare as an unsigned number, and then its position. So no two items are
// equal, and any way to sort them is stable. A block holds TILE items in shared memory, and runs a bitonic network on them.
constexpr u32 TILE_BITS = 11, TILE = 1 << TILE_BITS;

// NaN is the largest, and both zeros are equal.
INLINE u32 ordered_bits(float x) {
  const u32 bits = x != x ? 0x7fffffff : x == 0 ? 0 : __float_as_uint(x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE u64 ordered_bits(double x) {
  const u64 bits = x != x ? ~0ull >> 1 : x == 0 ? 0 : (u64)__double_as_longlong(x);
  return bits >> 63 ? ~bits : bits | 1ull << 63;
}
INLINE u64 ordered_bits(i64 x) { return (u64)x ^ 1ull << 63; }

template <u64 BYTES> struct Item;
template <> struct Item<8> {
  u64 bits;
  INLINE Item of(u64 key, u64 position) { return {key << 32 | (u32)position}; }
  METHOD u64 position() const { return (u32)bits; }
  // Its bytes, from the most significant on.
  METHOD u32 digit(u32 number) const { return bits >> (56 - 8 * number) & 255; }
  METHOD bool operator<(Item other) const { return bits < other.bits; }
};
template <> struct alignas(16) Item<16> {
  u64 key, place;
  INLINE Item of(u64 key, u64 position) { return {key, position}; }
  METHOD u64 position() const { return place; }
  METHOD u32 digit(u32 number) const { return (number < 8 ? key : place) >> (56 - number % 8 * 8) & 255; }
  METHOD bool operator<(Item other) const { return key < other.key || (key == other.key && place < other.place); }
};

// The padding keeps the threads of a warp on different banks.
template <class I> struct Tile {
  I items[TILE + TILE / 16];
  METHOD I& operator[](u32 slot) { return items[slot + slot / 16]; }
};

// The steps with the distances 2^BIT down to 1 of merging bitonic sequences. A sequence descends if its slots have the
// bit DESCENDS. A thread takes up to three steps on eight items in its registers.
template <u32 BIT, u32 DESCENDS, class I> INLINE void merge_bitonic(Tile<I>& tile) {
  constexpr u32 LAST = BIT / 3 * 3, LOW = LAST < TILE_BITS - 3 ? LAST : TILE_BITS - 3;
  const u32 first = threadIdx.x >> LOW << (LOW + 3) | (threadIdx.x & ((1 << LOW) - 1));
  I own[8];
#pragma unroll
  for (u32 j = 0; j < 8; ++j) own[j] = tile[first + (j << LOW)];
#pragma unroll
  for (int bit = BIT - LOW; bit >= (int)(LAST - LOW); --bit) {
#pragma unroll
    for (u32 j = 0; j < 8; ++j) {
      if (j >> bit & 1) continue;
      const I a = own[j], b = own[j | 1 << bit];
      const bool swaps = (b < a) != (((first + (j << LOW)) & DESCENDS) != 0);
      own[j] = swaps ? b : a, own[j | 1 << bit] = swaps ? a : b;
    }
  }
#pragma unroll
  for (u32 j = 0; j < 8; ++j) tile[first + (j << LOW)] = own[j];
  __syncthreads();
  if constexpr (LAST > 0) merge_bitonic<LAST - 1, DESCENDS>(tile);
}

// Sorts each RUN slots, a power of two, given sequences of 2^BIT.
template <u32 RUN, u32 BIT = 0, class I> INLINE void sort_runs(Tile<I>& tile) {
  if constexpr ((1 << BIT) < RUN) {
    merge_bitonic<BIT, (2 << BIT) % RUN>(tile);
    sort_runs<RUN, BIT + 1>(tile);
  }
}

// A lane comes as IN items, or as that many keys in the FIRST pass. Each GROUP of them gives its first RUN_OUT in order,
// which makes OUT in all. The LAST pass stores only their positions.
template <class T, u64 POINTS, u64 INNER, u64 IN, u64 GROUP, u64 RUN_OUT, u64 OUT, u64 BYTES, u64 DESCENDING, u64 FIRST, u64 LAST>
struct Pass {
  typedef Item<BYTES> I;
  static constexpr u64 GROUPS = (IN + GROUP - 1) / GROUP;

  INLINE I padding() { return I::of(~0ull, ~0ull); }
  INLINE I load(const SortArgs& args, u64 lane, u64 step) {
    if constexpr (FIRST != 0) {
      const u64 key = ordered_bits(args.keys.as<T>()[lane_start<IN, INNER>(lane) + step * INNER]);
      return I::of(DESCENDING ? ~key : key, step);
    } else {
      return args.previous.as<I>()[lane * IN + step];
    }
  }
  INLINE void store(const SortArgs& args, u64 lane, u64 step, I item) {
    if constexpr (LAST != 0) args.sorted.as<i64>()[lane_start<OUT, INNER>(lane) + step * INNER] = item.position();
    else args.sorted.as<I>()[lane * OUT + step] = item;
  }

  // Calls `visit` for a thread's share of the slots of a block that holds groups of RUN slots each.
  template <u32 RUN, class Visit> INLINE void for_slots(Visit visit) {
    constexpr u32 RUNS = TILE / RUN;
#pragma unroll
    for (u32 j = 0; j < TILE / THREADS; ++j) {
      // Neighbouring threads take neighbouring addresses: along a lane, or across the lanes.
      const u32 number = j * THREADS + threadIdx.x;
      const u32 run = INNER > 1 ? number % RUNS : number / RUN, step = INNER > 1 ? number / RUNS : number % RUN;
      const u64 each = (u64)blockIdx.x * RUNS + run, group = each / POINTS;
      const bool exists = group < GROUPS && step < GROUP && group * GROUP + step < IN;
      visit(run * RUN + step, exists, each % POINTS, group, step);
    }
  }

  // The groups are in no order, and a tile holds one or more.
  template <u32 RUN> INLINE void sort(const SortArgs& args) {
    __shared__ Tile<I> tile;
    for_slots<RUN>([&](u32 slot, bool exists, u64 lane, u64 group, u32 step) {
      tile[slot] = exists ? load(args, lane, group * GROUP + step) : padding();
    });
    __syncthreads();
    sort_runs<RUN>(tile);
    for_slots<RUN>([&](u32 slot, bool exists, u64 lane, u64 group, u32 step) {
      if (exists && step < RUN_OUT) store(args, lane, group * RUN_OUT + step, tile[slot]);
    });
  }

  // A block keeps the least RUN_OUT of a group. Digit by digit, it counts the items that are still undecided, takes those
  // below the digit at which it would have enough, and drops those above. Their order varies, but a sort follows.
  INLINE void select(const SortArgs& args) {
    constexpr u32 EACH = (GROUP + THREADS - 1) / THREADS;
    const u64 lane = blockIdx.x % POINTS, group = blockIdx.x / POINTS;
    const u32 count = smaller(GROUP, IN - group * GROUP), thread = threadIdx.x % 32;
    __shared__ Vec<u32, 4> counts[BYTES][64];
    __shared__ u32 stored;
    I own[EACH];
    u32 undecided = 0, taken = 0, wanted = smaller(RUN_OUT, count);
#pragma unroll
    for (u32 j = 0; j < EACH; ++j) {
      const u32 step = j * THREADS + threadIdx.x;
      own[j] = load(args, lane, group * GROUP + smaller(step, count - 1));
      undecided |= (step < count) << j;
    }
    for (u32 each = threadIdx.x; each < BYTES * 64; each += THREADS) counts[each / 64][each % 64] = {};
    if (threadIdx.x == 0) stored = 0;
    __syncthreads();
    for (u32 number = 0; number < BYTES; ++number) {
#pragma unroll
      for (u32 j = 0; j < EACH; ++j) {
        if (undecided >> j & 1) atomicAdd((u32*)counts[number] + own[j].digit(number), 1);
      }
      __syncthreads();
      // Each warp finds that digit by itself, with eight counts for each thread.
      const Vec<u32, 4> mine[] = {counts[number][2 * thread], counts[number][2 * thread + 1]};
      u32 total = 0;
#pragma unroll
      for (u32 k = 0; k < 8; ++k) total += mine[k / 4].at[k % 4];
      u32 below = total;
#pragma unroll
      for (u32 back = 1; back < 32; back *= 2) below += __shfl_up_sync(~0u, below, back) * (thread >= back);
      const u32 finder = __ffs(__ballot_sync(~0u, below >= wanted)) - 1;
      below -= total;
      u32 limit = 8 * thread;
#pragma unroll
      for (u32 k = 0; k < 7; ++k) {
        if (limit == 8 * thread + k && below + mine[k / 4].at[k % 4] < wanted) below += mine[k / 4].at[k % 4], ++limit;
      }
      limit = __shfl_sync(~0u, limit, finder), wanted -= __shfl_sync(~0u, below, finder);
      const bool is_done = ((u32*)counts[number])[limit] == wanted;
#pragma unroll
      for (u32 j = 0; j < EACH; ++j) {
        const u32 digit = own[j].digit(number);
        taken |= (digit < limit + is_done) << j & undecided;
        undecided &= ~((u32)(digit != limit) << j);
      }
      if (is_done) break;
    }
    u32 slot = taken == 0 ? 0 : atomicAdd(&stored, __popc(taken));
#pragma unroll
    for (u32 j = 0; j < EACH; ++j) {
      if (taken >> j & 1) store(args, lane, group * RUN_OUT + slot++, own[j]);
    }
  }

  // A group is two sorted runs. A block finds the part of each that belongs to its tile of the result, and merges those.
  INLINE void merge(const SortArgs& args) {
    constexpr u64 TILES = (RUN_OUT + TILE - 1) / TILE;
    const u64 lane = blockIdx.x % POINTS, group = blockIdx.x / POINTS / TILES, first = blockIdx.x / POINTS % TILES * TILE;
    const u64 start = group * GROUP, count = smaller(GROUP, IN - start), left = smaller(GROUP / 2, count), right = count - left;
    const u64 end = smaller(first + TILE, smaller(RUN_OUT, count));
    if (first >= end) return;
    __shared__ Tile<I> tile;
    __shared__ u64 from_left[2];
    // Two warps search for the two ends, 32 places at a time.
    if (threadIdx.x < 64) {
      const u64 taken = threadIdx.x < 32 ? first : end;
      u64 low = taken - smaller(taken, right), high = smaller(taken, left);
      while (low < high) {
        const u64 stride = (high - low + 31) / 32, place = low + threadIdx.x % 32 * stride;
        const bool is_taken = place < high && load(args, lane, start + place) < load(args, lane, start + left + taken - 1 - place);
        const u32 found = __popc(__ballot_sync(~0u, is_taken));
        high = smaller(high, low + found * stride);
        if (found > 0) low += (found - 1) * stride + 1;
      }
      if (threadIdx.x % 32 == 0) from_left[threadIdx.x / 32] = low;
    }
    __syncthreads();
    // The right part goes in backwards, which makes the tile bitonic.
#pragma unroll
    for (u32 j = 0; j < TILE / THREADS; ++j) {
      const u32 slot = j * THREADS + threadIdx.x;
      const u64 in_left = from_left[0] + slot, in_right = first - from_left[0] + (TILE - 1 - slot);
      const bool is_left = in_left < from_left[1];
      tile[slot] = is_left || in_right < end - from_left[1] ? load(args, lane, start + (is_left ? in_left : left + in_right)) : padding();
    }
    __syncthreads();
    merge_bitonic<TILE_BITS - 1, 0>(tile);
#pragma unroll
    for (u32 j = 0; j < TILE / THREADS; ++j) {
      const u32 slot = j * THREADS + threadIdx.x;
      if (first + slot < end) store(args, lane, group * RUN_OUT + first + slot, tile[slot]);
    }
  }
};

template <class T, u64 RUN, u64... SIZES> INLINE void sort_tiles(const SortArgs& args) { Pass<T, SIZES...>::template sort<RUN>(args); }
template <class T, u64... SIZES> INLINE void select_least(const SortArgs& args) { Pass<T, SIZES...>::select(args); }
template <class T, u64... SIZES> INLINE void merge_runs(const SortArgs& args) { Pass<T, SIZES...>::merge(args); }
