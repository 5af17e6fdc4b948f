// The barriers of a persistent loop, and the addresses of a trip's buffers.
// A block arrives at a barrier, goes on with what does not depend on it, and then waits.
namespace loop {
// A release waits for the block's stores to arrive. After a `__syncthreads`, one warp can do that for all. It is the last warp,
// which is the least likely to have prefetches to start.
INLINE bool is_in_last_warp() { return threadIdx.x / 32 == blockDim.x / 32 - 1; }

struct ClusterBarrier {
  METHOD void arrive() {
    __syncthreads();
    if (is_in_last_warp()) asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    else asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }
  METHOD void wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }
};

// The counter starts at zero and only rises, so no block has to reset it.
template <u32 BLOCKS> struct CounterBarrier {
  u64 counter;
  u32 goal = 0;
  METHOD void arrive() {
    goal += BLOCKS;
    __syncthreads();
    if (threadIdx.x == blockDim.x - 1) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
  }
  METHOD void wait() {
    if (threadIdx.x == blockDim.x - 33) {
      u32 count;
      do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
      while ((int)(count - goal) < 0);
    }
    __syncthreads();
  }
};

extern __shared__ Vec<u8, 16> on_chip[];

// `trip` counts from 0 in either direction. These are the places of `TripPlace`.
template <class Count, Count TRIPS, bool REVERSED> struct Places {
  INLINE i64 number(Count trip) { return REVERSED ? (i64)TRIPS - 1 - (i64)trip : (i64)trip; }
  INLINE u8* row(Count trip, u8* all, u64 bytes, u8* slot) { return trip < TRIPS ? all + number(trip) * bytes : slot; }
  // Brings the block's share of these bytes of a later row into the L2 cache.
  template <u64 BYTES, u32 BLOCKS> INLINE void fetch(Count trip, u8* start, u64 row_bytes) {
    constexpr u64 LINE = 128, SHARE = (BYTES + LINE * BLOCKS - 1) / (LINE * BLOCKS) * LINE;
    const u64 end = trip < TRIPS ? min(BYTES, (blockIdx.x + 1) * SHARE) : 0;
#pragma unroll 1
    for (u64 at = blockIdx.x * SHARE + threadIdx.x * LINE; at < end; at += blockDim.x * LINE) {
      prefetch_line(start + number(trip) * row_bytes + at);
    }
  }
  // The carry that `trip` starts with.
  INLINE u8* carry(Count trip, u8* first, u8* last, u8* slot) { return trip == 0 ? first : trip == TRIPS ? last : slot; }
};
}  // namespace loop
