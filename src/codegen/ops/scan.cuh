// Scans along each lane, or along each chunk of one. A thread takes a chunk, or a warp does, 32 elements at a time.
//
// If a lane has several chunks, a first launch stores the total of each, and the second starts from those before its own.

template <class T, u32 FOLD> struct Carried { typedef T Type; };
template <> struct Carried<float, PROD> { typedef double Type; };

// An algebra says what an element stands for, how such items join, and what state a scan carries.
template <class T, u32 FOLD> struct FoldAlgebra {
  typedef typename Carried<T, FOLD>::Type Item;
  INLINE Item none() { return identity<Item, FOLD>(); }
  INLINE Item load(const ScanArgs& args, u64 at, bool) { return args.input.as<T>()[at]; }
  INLINE Item join(Item earlier, Item later) { return fold<FOLD>(earlier, later); }
  INLINE Item of_thread(Item item, u32 thread) { return __shfl_sync(~0u, item, thread); }
  INLINE T result(Item total) { return total; }
  struct State : Running<Item, FOLD> {
    METHOD void include_element(Item item) { this->include(item); }
  };
};

// An item is some steps of a linear recurrence, as the map `h -> factor * h + term`. Such maps compose associatively.
template <class T> struct LinearAlgebra {
  struct Item { double factor, term; };
  INLINE Item none() { return {1, -0.0}; }
  INLINE Item load(const ScanArgs& args, u64 at, bool is_first) { return {is_first ? 1 : args.factors.as<T>()[at], args.input.as<T>()[at]}; }
  INLINE Item compose(Item earlier, Item later) { return {later.factor * earlier.factor, later.factor * earlier.term + later.term}; }
  // A state of 0 stays 0, even if the product of many factors has overflowed.
  INLINE Item join(Item earlier, Item later) {
    const Item both = compose(earlier, later);
    return {both.factor, earlier.term == 0 && isinf(later.factor) ? later.term : both.term};
  }
  INLINE Item of_thread(Item item, u32 thread) { return {__shfl_sync(~0u, item.factor, thread), __shfl_sync(~0u, item.term, thread)}; }
  INLINE T result(Item total) { return total.term; }
  struct State {
    Item so_far = none();
    METHOD void include(Item item) { so_far = join(so_far, item); }
    METHOD void include_element(Item item) { so_far = compose(so_far, item); }
    METHOD Item total() const { return so_far; }
  };
};

template <class T, class A, u64 OUTER, u64 LEN, u64 INNER, u64 CHUNK, u64 BY_WARP, u64 REVERSED, u64 ONLY_TOTALS> struct Scan {
  typedef typename A::Item Item;
  static constexpr u64 CHUNKS = (LEN + CHUNK - 1) / CHUNK;
  // A thread has this many loads in flight.
  static constexpr u32 WIDTH = BY_WARP ? 32 : 1, BATCH = smaller(8, (CHUNK + WIDTH - 1) / WIDTH);

  // Takes the items `first` to `end - 1` into `state`, and hands the running total at each to `use`.
  template <bool ARE_ELEMENTS, class Load, class Use> INLINE void scan(typename A::State& state, u64 first, u64 end, Load load, Use use) {
    const u32 thread = threadIdx.x % WIDTH;
    for (; first < end; first += BATCH * WIDTH) {
      Item items[BATCH];
#pragma unroll
      for (u32 j = 0; j < BATCH; ++j) items[j] = first + j * WIDTH + thread < end ? load(first + j * WIDTH + thread) : A::none();
#pragma unroll
      for (u32 j = 0; j < BATCH; ++j) {
#pragma unroll
        for (u32 back = 1; back < WIDTH; back *= 2) {
          const Item earlier = A::of_thread(items[j], thread - back);
          if (thread >= back) items[j] = A::join(earlier, items[j]);
        }
        typename A::State own = state;
        if (ARE_ELEMENTS && !BY_WARP) own.include_element(items[j]); else own.include(items[j]);
        if (first + j * WIDTH + thread < end) use(first + j * WIDTH + thread, own.total());
        if constexpr (BY_WARP != 0) state.include(A::of_thread(items[j], WIDTH - 1)); else state = own;
      }
    }
  }

  INLINE void run(const ScanArgs& args) {
    const u64 id = ((u64)blockIdx.x * THREADS + threadIdx.x) / WIDTH;
    if (id >= OUTER * CHUNKS * INNER) return;
    const u64 outer = id / INNER / CHUNKS, chunk = id / INNER % CHUNKS, column = id % INNER;
    const auto at = [&](u64 step) { return (outer * LEN + (REVERSED ? LEN - 1 - step : step)) * INNER + column; };
    typename A::State state;
    if constexpr (CHUNKS > 1 && !ONLY_TOTALS) {
      const Item* totals = args.totals.as<Item>() + outer * CHUNKS * INNER + column;
      scan<false>(state, 0, chunk, [&](u64 earlier) { return totals[earlier * INNER]; }, [](u64, Item) {});
    }
    const auto load = [&](u64 step) { return A::load(args, at(step), step == 0); };
    scan<true>(state, chunk * CHUNK, smaller((chunk + 1) * CHUNK, LEN), load, [&](u64 step, Item total) {
      if (!ONLY_TOTALS) args.output.as<T>()[at(step)] = A::result(total);
    });
    if (ONLY_TOTALS && threadIdx.x % WIDTH == 0) args.totals.as<Item>()[id] = state.total();
  }
};

template <class T, u32 FOLD, u64... SIZES> INLINE void scan_fold(const ScanArgs& args) { Scan<T, FoldAlgebra<T, FOLD>, SIZES...>::run(args); }
template <class T, u64... SIZES> INLINE void scan_linear(const ScanArgs& args) { Scan<T, LinearAlgebra<T>, SIZES...>::run(args); }
