// Scans along each lane. Each comes in two forms: one thread takes a lane, or one block does, THREADS elements at a time.

template <class T, u32 FOLD> struct Carried { typedef T Type; };
template <> struct Carried<float, PROD> { typedef double Type; };

template <class T, u64 OUTER, u64 LEN, u64 INNER, u32 FOLD> INLINE void fold_by_thread(const ScanArgs& args) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x;
  if (lane >= OUTER * INNER) return;
  const T* from = args.input.as<T>() + lane_start<LEN, INNER>(lane);
  T* __restrict__ to = args.output.as<T>() + lane_start<LEN, INNER>(lane);
  Running<typename Carried<T, FOLD>::Type, FOLD, (LEN > 16)> running;
  for (u64 step = 0; step < LEN; ++step) {
    running.include(from[step * INNER]);
    to[step * INNER] = running.total();
  }
}

// A scan within each warp, and then over the warps' totals.
template <class T, u64 OUTER, u64 LEN, u64 INNER, u32 FOLD> INLINE void fold_by_block(const ScanArgs& args) {
  typedef typename Carried<T, FOLD>::Type S;
  const T* from = args.input.as<T>() + lane_start<LEN, INNER>(blockIdx.x);
  T* __restrict__ to = args.output.as<T>() + lane_start<LEN, INNER>(blockIdx.x);
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __shared__ S totals[WARPS];
  Running<S, FOLD> carried;
  for (u64 first = 0; first < LEN; first += THREADS) {
    const u64 step = first + threadIdx.x;
    S value = step < LEN ? (S)from[step * INNER] : identity<S, FOLD>();
    for (u32 back = 1; back < 32; back *= 2) {
      const S earlier = __shfl_up_sync(~0u, value, back);
      if (lane >= back) value = fold<FOLD>(earlier, value);
    }
    if (lane == 31) totals[warp] = value;
    __syncthreads();
    S earlier = identity<S, FOLD>();
    for (u32 each = 0; each < WARPS; ++each) {
      if (each == warp) value = fold<FOLD>(earlier, value);
      earlier = fold<FOLD>(earlier, totals[each]);
    }
    Running<S, FOLD> own = carried;
    own.include(value);
    if (step < LEN) to[step * INNER] = own.total();
    carried.include(earlier);
    __syncthreads();
  }
}

template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void linear_by_thread(const ScanArgs& args) {
  const u64 lane = (u64)blockIdx.x * THREADS + threadIdx.x, start = lane_start<LEN, INNER>(lane);
  if (lane >= OUTER * INNER) return;
  const T *terms = args.input.as<T>() + start, *factors = args.factors.as<T>() + start;
  T* __restrict__ to = args.output.as<T>() + start;
  double state = 0;
  for (u64 step = 0; step < LEN; ++step) {
    state = step == 0 ? terms[0] : factors[step * INNER] * state + terms[step * INNER];
    to[step * INNER] = state;
  }
}

// Some steps of a linear recurrence, as the map `h -> factor * h + term`. Such maps compose associatively.
struct Affine {
  double factor, term;
  // A state of 0 stays 0, even if the product of many factors has overflowed.
  METHOD double of(double state) const { return state == 0 && isinf(factor) ? term : factor * state + term; }
  METHOD Affine after(Affine earlier) const { return {factor * earlier.factor, of(earlier.term)}; }
};

template <class T, u64 OUTER, u64 LEN, u64 INNER> INLINE void linear_by_block(const ScanArgs& args) {
  const u64 start = lane_start<LEN, INNER>(blockIdx.x);
  const T *terms = args.input.as<T>() + start, *factors = args.factors.as<T>() + start;
  T* __restrict__ to = args.output.as<T>() + start;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __shared__ Affine totals[WARPS];
  double carried = 0;
  for (u64 first = 0; first < LEN; first += THREADS) {
    const u64 step = first + threadIdx.x;
    Affine map = {1, 0};
    if (step < LEN) map = {step == 0 ? 1 : factors[step * INNER], terms[step * INNER]};
    for (u32 back = 1; back < 32; back *= 2) {
      const Affine earlier = {__shfl_up_sync(~0u, map.factor, back), __shfl_up_sync(~0u, map.term, back)};
      if (lane >= back) map = map.after(earlier);
    }
    if (lane == 31) totals[warp] = map;
    __syncthreads();
    for (u32 each = 0; each < WARPS; ++each) {
      if (each == warp && step < LEN) to[step * INNER] = first + warp == 0 ? map.term : map.of(carried);
      carried = first + each == 0 ? totals[0].term : totals[each].of(carried);
    }
    __syncthreads();
  }
}
