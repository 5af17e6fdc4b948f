// Cumulative sums (scans) along each lane.

// One thread scans each lane.
template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void cumsum_by_thread(const CumsumArgs& args) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (lane >= OUTER * INNER) return;
  const T* from = args.input.as<T>() + lane_start<LEN, INNER>(lane);
  T* __restrict__ to = args.output.as<T>() + lane_start<LEN, INNER>(lane);
  RunningSum<T, (LEN > 16)> sum;
  for (u64 step = 0; step < LEN; ++step) {
    sum.include(from[step * INNER]);
    to[step * INNER] = sum.total();
  }
}

// One block scans each lane, THREADS elements at a time: a scan within each warp, and then over the warps' totals.
template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void cumsum_by_block(const CumsumArgs& args) {
  const T* from = args.input.as<T>() + lane_start<LEN, INNER>(blockIdx.x);
  T* __restrict__ to = args.output.as<T>() + lane_start<LEN, INNER>(blockIdx.x);
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __shared__ T totals[WARPS];
  RunningSum<T> carried;
  for (u64 first = 0; first < LEN; first += THREADS) {
    const u64 step = first + threadIdx.x;
    T sum = step < LEN ? from[step * INNER] : 0;
    for (u32 back = 1; back < 32; back *= 2) {
      const T earlier = __shfl_up_sync(~0u, sum, back);
      if (lane >= back) sum = add(earlier, sum);
    }
    if (lane == 31) totals[warp] = sum;
    __syncthreads();
    T earlier = 0;
    for (u32 each = 0; each < WARPS; ++each) {
      if (each == warp) sum = add(earlier, sum);
      earlier = add(earlier, totals[each]);
    }
    RunningSum<T> own = carried;
    own.include(sum);
    if (step < LEN) to[step * INNER] = own.total();
    carried.include(earlier);
    __syncthreads();
  }
}
