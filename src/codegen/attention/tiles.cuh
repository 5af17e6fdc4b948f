// Where rows live: tensors in global memory, tiles in shared memory and strips in registers.
#define EACH(index, count) _Pragma("unroll") for (u32 index = 0; index < (count); ++index)
#define METHOD __device__ __forceinline__

constexpr u32 THREADS = WARPS * 32, ROWS = WARPS * 16, GROUP = HEADS / KV_HEADS;
// The elements in 16 bytes of a tile.
constexpr u32 CHUNK = 16 / sizeof(Stored);

extern __shared__ __align__(1024) u8 memory[];

template <class E, u32 N> struct alignas(N * sizeof(E)) Vector { E at[N]; };

INLINE W widen(T x) { return sizeof(T) > 2 ? (W)x : BF16 ? from_bf16(x) : from_f16(x); }
INLINE T narrow(W x) { return sizeof(T) > 2 ? (T)x : BF16 ? to_bf16(x) : to_f16(x); }
INLINE u32 narrow_pair(float low, float high) {
  u32 pair;
  if (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The shuffle tells the compiler that the whole warp agrees.
INLINE u32 warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
INLINE u32 lane_index() { return threadIdx.x % 32; }

// 16 rows by N columns, spread over a warp as tensor cores spread their sums. Four neighbouring threads, a quad, share
// two rows that lie 8 apart. Element `e` of a thread is in row `lane_row() + 8 * half_of(e)` and in column
// `lane_column() + column_of(e)`.
template <u32 N> struct Strip { W at[N / 2]; };
INLINE u32 lane_row() { return lane_index() / 4; }
INLINE u32 lane_column() { return threadIdx.x % 4 * 2; }
INLINE constexpr u32 half_of(u32 e) { return e / 2 % 2; }
INLINE constexpr u32 column_of(u32 e) { return e / 4 * 8 + e % 2; }

// The tensor in argument SLOT. With CHUNKED, each of its rows is made of whole, aligned pieces of 16 bytes.
template <u32 SLOT, Index POSITIONS, u32 ELEMENTS, u64 BATCH_STRIDE, u64 ROW_STRIDE, u64 HEAD_STRIDE, bool CHUNKED>
struct Tensor {
  static constexpr Index LENGTH = POSITIONS;
  static constexpr u32 SIZE = ELEMENTS, WIDTH = (SIZE + GRAIN - 1) / GRAIN * GRAIN;
  static constexpr u64 STRIDE = ROW_STRIDE;
  static constexpr bool VECTORS = CHUNKED && sizeof(Stored) == sizeof(T);
  INLINE T* rows(const u64* at, u32 batch, u32 head) {
    return (T*)at[SLOT] + batch * BATCH_STRIDE + head * HEAD_STRIDE;
  }
};

// Starts to copy 16 bytes into shared memory, or zeros unless `inside`.
INLINE void copy_chunk(u32 to, const void* from, bool inside) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"((u32)__cvta_generic_to_shared(memory) + to), "l"(from), "r"(inside ? 16 : 0) : "memory");
#else
  *(Vector<u32, 4>*)(memory + to) = inside ? *(const Vector<u32, 4>*)from : Vector<u32, 4>{};
#endif
}

INLINE void close_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Makes all but the latest PENDING groups of copies visible to the block.
template <u32 PENDING> INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
  if constexpr (SWIZZLED) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// HEIGHT rows of a tensor in shared memory, with zeros beyond its length and size. To spread a column over the banks,
// either each row is padded by a chunk, or the tile is cut into panels of PANEL bytes a row, whose chunks are permuted
// as `wgmma` expects.
template <class Source, u32 HEIGHT> struct Tile {
  static constexpr u32 WIDTH = Source::WIDTH, ROW_BYTES = WIDTH * sizeof(Stored);
  static constexpr u32 PANEL = ROW_BYTES % 128 == 0 ? 128 : ROW_BYTES % 64 == 0 ? 64 : 32;
  static constexpr u32 PITCH = SWIZZLED ? PANEL : ROW_BYTES + 16;
  static constexpr u32 BYTES = HEIGHT * (SWIZZLED ? ROW_BYTES : PITCH);
  u32 start;

  METHOD u32 offset(u32 row, u32 column) const {
    const u32 byte = column * sizeof(Stored);
    if (!SWIZZLED) return start + row * PITCH + byte;
    const u32 twist = row * PANEL / 128 % (PANEL / 16) * 16;
    return start + byte / PANEL * (HEIGHT * PANEL) + row * PANEL + (byte % PANEL ^ twist);
  }

  template <u32 N> METHOD Vector<Stored, N> read(u32 row, u32 column) const {
    return *(const Vector<Stored, N>*)(memory + offset(row, column));
  }

  // Starts to load the rows from `first` on, which is a multiple of HEIGHT.
  METHOD void fetch(const u64* at, u32 batch, u32 head, Index first) const {
    const T* rows = Source::rows(at, batch, head);
    const auto has_row = [&](u32 row) { return Source::LENGTH % HEIGHT == 0 || (Index)row < Source::LENGTH - first; };
    if constexpr (Source::VECTORS) {
      constexpr u32 ACROSS = PANEL / 16, DOWN = THREADS / ACROSS;
      const u32 row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
      const T* from = rows + (row * Source::STRIDE + column) + first * Source::STRIDE;
      EACH(down, (HEIGHT + DOWN - 1) / DOWN) EACH(panel, ROW_BYTES / PANEL) {
        const u32 below = down * DOWN, right = panel * ACROSS * CHUNK;
        if (HEIGHT % DOWN != 0 && row + below >= HEIGHT) continue;
        const bool inside = has_row(row + below) && (Source::SIZE == WIDTH || column + right < Source::SIZE);
        // A swizzle repeats after 8 rows, which divides DOWN.
        const u32 to = offset(row, column) + Tile{0}.offset(below, right);
        copy_chunk(to, from + below * Source::STRIDE + right, inside);
      }
    } else {
#pragma unroll 4
      for (u32 id = threadIdx.x; id < HEIGHT * WIDTH; id += THREADS) {
        const u32 row = id / WIDTH, column = id % WIDTH;
        const T x = has_row(row) && column < Source::SIZE ? rows[(first + row) * Source::STRIDE + column] : 0;
        *(Stored*)(memory + offset(row, column)) = sizeof(Stored) == sizeof(T) ? (Stored)x : (Stored)widen(x);
      }
    }
  }
};

// Writes a warp's strip to the rows from `first` on, each half times its factor.
template <class Target, u32 N>
INLINE void store(const u64* at, u32 batch, u32 head, Index first, const Strip<N>& strip, const W (&factors)[2]) {
  EACH(half, 2) {
    const Index row = first + lane_row() + 8 * half;
    const bool inside = Target::LENGTH % ROWS == 0 || row < Target::LENGTH;
    T* to = Target::rows(at, batch, head) + row * Target::STRIDE;
    const auto value = [&](u32 eight, u32 next) { return strip.at[eight * 4 + half * 2 + next] * factors[half]; };
    const auto has = [&](u32 column) { return inside && (Target::SIZE == N || column < Target::SIZE); };
    if constexpr (Target::VECTORS && sizeof(T) == 2) {
      // Neighbours trade pairs, so that a quad fills a whole sector of 32 bytes.
      const bool odd = threadIdx.x % 2;
      EACH(n, N / 16) {
        const u32 left = narrow_pair(value(2 * n, 0), value(2 * n, 1));
        const u32 right = narrow_pair(value(2 * n + 1, 0), value(2 * n + 1, 1));
        const u32 traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const u32 column = 16 * n + lane_column() + (odd ? 6 : 0);
        if (has(column)) *(Vector<u32, 2>*)(to + column) = {odd ? traded : left, odd ? right : traded};
      }
    } else {
      EACH(n, N / 8) {
        const u32 column = 8 * n + lane_column();
        const Vector<T, 2> pair = {narrow(value(n, 0)), narrow(value(n, 1))};
        if constexpr (Target::VECTORS) {
          if (has(column)) *(Vector<T, 2>*)(to + column) = pair;
        } else {
          EACH(next, 2) if (has(column + next)) to[column + next] = pair.at[next];
        }
      }
    }
  }
}
