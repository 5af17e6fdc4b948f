// Where rows live: tensors in global memory, tiles in shared memory and strips in registers.
constexpr u32 THREADS = WARPS * 32, ROWS = WARPS * 16, GROUP = HEADS / KV_HEADS;
// The elements in 16 bytes of a tile.
constexpr u32 CHUNK = 16 / sizeof(Stored);
// Whether tiles hold 16-bit elements as floats.
constexpr bool WIDENED = sizeof(Stored) != sizeof(T);

extern __shared__ __align__(1024) u8 memory[];

INLINE float widen(u16 x) { return BF16 ? from_bf16(x) : from_f16(x); }
INLINE u16 narrow(float x) { return BF16 ? to_bf16(x) : to_f16(x); }
INLINE u32 narrow_pair(float low, float high) { return to_16_bit_pair<BF16>(low, high); }

// The shuffle tells the compiler that the value is uniform across the warp.
INLINE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE u32 lane_index() { return threadIdx.x % 32; }

// A strip is 16 rows by N columns, spread over a warp like the accumulators of `mma`. Four neighbouring threads, a quad, share
// two rows that lie 8 apart. Element `e` of a thread is in row `lane_row() + 8 * half_of(e)` and in column
// `lane_column() + column_of(e)`.
template <u32 N> struct Strip { W at[N / 2]; };
INLINE u32 lane_row() { return lane_index() / 4; }
INLINE u32 lane_column() { return threadIdx.x % 4 * 2; }
INLINE constexpr u32 half_of(u32 e) { return e / 2 % 2; }
INLINE constexpr u32 column_of(u32 e) { return e / 4 * 8 + e % 2; }

// The tensor in the argument FIELD. With CHUNKED, each of its rows is made of whole, aligned pieces of 16 bytes.
template <auto FIELD, Index POSITIONS, u32 ELEMENTS, u64 BATCH_STRIDE, u64 ROW_STRIDE, u64 HEAD_STRIDE, bool CHUNKED>
struct Tensor {
  static constexpr Index LENGTH = POSITIONS;
  static constexpr u32 SIZE = ELEMENTS, WIDTH = (SIZE + ROW_MULTIPLE - 1) / ROW_MULTIPLE * ROW_MULTIPLE;
  static constexpr u64 STRIDE = ROW_STRIDE, PER_HEAD = HEAD_STRIDE;
  static constexpr bool VECTORS = CHUNKED && !WIDENED;
  INLINE T* rows(const AttentionArgs& args, u32 batch, u32 head) {
    return (T*)(args.*FIELD).address + batch * BATCH_STRIDE + head * HEAD_STRIDE;
  }
};

// Starts to copy 16 bytes into shared memory, or zeros unless `inside`.
INLINE void copy_chunk(u32 to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  start_copy_if((u32)__cvta_generic_to_shared(memory) + to, from, inside);
#else
  *(Vec<u32, 4>*)(memory + to) = inside ? *(const Vec<u32, 4>*)from : Vec<u32, 4>{};
#endif
}

// Waits for the block's copies, and makes them visible to its threads and its tensor cores.
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  finish_copies();
#endif
  if constexpr (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// HEIGHT rows of a tensor in shared memory, with zeros beyond its length and size. To avoid bank conflicts,
// each row is padded by a chunk. For WGMMA the tile is instead cut into panels of PITCH bytes per row, within which the
// chunks are swizzled. Copies into several narrow panels are slow, so the last panel may be partly unused.
template <class Source, u32 HEIGHT> struct Tile {
  static constexpr u32 WIDTH = Source::WIDTH, ROW_BYTES = WIDTH * sizeof(Stored);
  static constexpr u32 PITCH = !WGMMA ? ROW_BYTES + 16 : ROW_BYTES > 64 ? 128 : ROW_BYTES;
  static constexpr u32 BYTES = (ROW_BYTES + PITCH - 1) / PITCH * HEIGHT * PITCH;
  u32 start;

  METHOD u32 offset(u32 row, u32 column) const {
    const u32 byte = column * sizeof(Stored);
    if (!WGMMA) return start + row * PITCH + byte;
    const u32 swizzle = row * PITCH / 128 % (PITCH / 16) * 16;
    return start + byte / PITCH * (HEIGHT * PITCH) + row * PITCH + (byte % PITCH ^ swizzle);
  }

  template <u32 N> METHOD Vec<Stored, N> read(u32 row, u32 column) const {
    return *(const Vec<Stored, N>*)(memory + offset(row, column));
  }

  // Divides the tile among the block's threads, and calls `visit(offset, element, inside)` for each piece. A piece is
  // a chunk where the tensor allows, and otherwise one element. `first`, a multiple of HEIGHT, is the top row.
  template <class Visit> METHOD void walk(const AttentionArgs& args, u32 batch, u32 head, Index first, Visit visit) const {
    T* rows = Source::rows(args, batch, head);
    const auto has = [&](u32 row, u32 column) {
      return (Source::LENGTH % HEIGHT == 0 || (Index)row < Source::LENGTH - first) &&
             (Source::SIZE == WIDTH || column < Source::SIZE);
    };
    if constexpr (Source::VECTORS) {
      // Neighbouring threads cover a row together, so that a warp touches few cache lines.
      constexpr u32 CHUNKS = WIDTH / CHUNK, ACROSS = CHUNKS > 8 ? 16 : CHUNKS > 4 ? 8 : CHUNKS, DOWN = THREADS / ACROSS;
      static_assert(THREADS % ACROSS == 0 && (!WGMMA || DOWN % 8 == 0), "a swizzle repeats after 8 rows");
      const u32 row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
      T* corner = rows + (row * Source::STRIDE + column) + first * Source::STRIDE;
      EACH(across, (CHUNKS + ACROSS - 1) / ACROSS) EACH(down, (HEIGHT + DOWN - 1) / DOWN) {
        const u32 below = down * DOWN, right = across * ACROSS * CHUNK;
        if (HEIGHT % DOWN != 0 && row + below >= HEIGHT) continue;
        if (CHUNKS % ACROSS != 0 && column + right >= WIDTH) continue;
        const u32 place = offset(row, column) + Tile{0}.offset(below, right);
        visit(place, corner + below * Source::STRIDE + right, has(row + below, column + right));
      }
    } else {
#pragma unroll 4
      for (u32 id = threadIdx.x; id < HEIGHT * WIDTH; id += THREADS) {
        const u32 row = id / WIDTH, column = id % WIDTH;
        visit(offset(row, column), rows + (first + row) * Source::STRIDE + column, has(row, column));
      }
    }
  }

  // Starts to load the rows from `first` on.
  METHOD void fetch(const AttentionArgs& args, u32 batch, u32 head, Index first) const {
    walk(args, batch, head, first, [](u32 place, const T* from, bool inside) {
      if constexpr (Source::VECTORS) copy_chunk(place, from, inside);
      else *(Stored*)(memory + place) = !inside ? 0 : WIDENED ? (Stored)widen(*from) : (Stored)*from;
    });
  }

  // Sets a warp's 16 rows to its strip, with each of a thread's two rows times its factor.
  METHOD void put(u32 warp, const Strip<WIDTH>& strip, const W (&factors)[2]) const {
    EACH(pair, WIDTH / 4) {
      const u32 e = 2 * pair, half = half_of(e);
      const W low = strip.at[e] * factors[half], high = strip.at[e + 1] * factors[half];
      u8* to = memory + offset(warp * 16 + lane_row() + 8 * half, lane_column() + column_of(e));
      if constexpr (sizeof(Stored) == 2) *(u32*)to = narrow_pair(low, high);
      else *(Vec<W, 2>*)to = {low, high};
    }
  }

  // Writes the rows from `first` on.
  METHOD void store(const AttentionArgs& args, u32 batch, u32 head, Index first) const {
    walk(args, batch, head, first, [](u32 place, T* to, bool inside) {
      if (!inside) return;
      if constexpr (Source::VECTORS) *(Vec<u32, 4>*)to = *(const Vec<u32, 4>*)(memory + place);
      else *to = WIDENED ? narrow(*(const Stored*)(memory + place)) : (T)*(const Stored*)(memory + place);
    });
  }
};
