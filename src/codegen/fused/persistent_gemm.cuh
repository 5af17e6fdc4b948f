// A GEMM of 16-bit floats for sm_90, whose blocks stay on the GPU and take one tile of the result after another.
//
// | Warps            | Role                                                                                       |
// |------------------|--------------------------------------------------------------------------------------------|
// | The first 6 or 8 | Run the epilogue on the last tile, each on WARP_ROWS by 64 results in shared memory        |
// | One              | Loads the operands by TMA, into a ring of stages                                           |
// | The last 8       | Multiply by `wgmma`, 64 rows for each four warps, and put the rounded results there        |
//
// So the tensor cores go on with the next tile while an epilogue computes and waits for memory. Tiles of 256 columns
// measure no faster. Clusters gain only under a load that lasts, where power limits the clock.
//
// `P` has the sizes, `Tile` is one of `persistent_tiles.cuh`, and `wgmma` is defined for `Strip<P::COLUMNS>`.

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Narrow elements as whole words. Those of a `Vec` would each be moved into a register at once, which waits for their load.
template <class T, int N> struct Packed {
  Vec<u32, sizeof(T) * N / 4> words;
  METHOD T at(u32 j) const { return words.at[j * sizeof(T) / 4] >> j * sizeof(T) % 4 * 8 & (1u << 8 * sizeof(T)) - 1; }
};

// An `mbarrier`. A wait names the parity of the phase that has to be complete.
struct Barrier {
  u32 address;
  METHOD void init(u32 arrivals) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals)); }
  // A warp arrives once at this barrier in each of so many BLOCKS of its cluster.
  template <u32 BLOCKS = 1> METHOD void arrive_as_warp() const {
    __syncwarp();
    if (BLOCKS == 1) {
      if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address) : "memory");
    } else if (threadIdx.x % 32 < BLOCKS) {
      asm volatile("{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [to]; }"
                   :: "r"(address), "r"(threadIdx.x % 32) : "memory");
    }
  }
  METHOD void expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }
  METHOD void wait(u32 parity) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 :: "r"(address), "r"(parity) : "memory");
  }
};

// Copies a box of a matrix, or of one in a STACK, to the shared memory of so many BLOCKS. What lies outside the matrix is zero.
template <bool STACK, u32 BLOCKS> INLINE void load_box(u32 to, const TensorMap& map, u32 inner, u32 outer, u32 matrix, Barrier loaded) {
  if (BLOCKS > 1) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 :: "r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(loaded.address), "h"((u16)((1 << BLOCKS) - 1)) : "memory");
  } else if (STACK) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(matrix), "r"(loaded.address) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 :: "r"(to), "l"(&map), "r"(inner), "r"(outer), "r"(loaded.address) : "memory");
  }
}

// One stage of an operand: LINES rows of the left one or columns of the right one, by DEPTH terms, in the swizzle of 128
// bytes. Unless its terms are contiguous, it is a row of panels of 64 lines.
template <u32 LINES, bool K_CONTIGUOUS, bool STACK = false, u32 BLOCKS = 1> struct Operand {
  static constexpr u32 BYTES = 2 * LINES * DEPTH, PANEL_BYTES = 2 * 64 * DEPTH;

  INLINE void load(u32 to, const TensorMap& map, u32 matrix, u32 line, u32 k, Barrier loaded) {
    if (K_CONTIGUOUS) load_box<STACK, BLOCKS>(to, map, k, line, matrix, loaded);
    else EACH(panel, LINES / 64) load_box<STACK, BLOCKS>(to + panel * PANEL_BYTES, map, line + 64 * panel, k, matrix, loaded);
  }

  // The matrix descriptor for 16 terms from `k` on. In units of 16 bytes it holds the address, the distance between
  // panels and that between groups of 8 rows of a box.
  INLINE u64 describe(u32 start, u32 line, u32 k) {
    const u32 address = start / 16 % (1 << 14) + (128 * line + (K_CONTIGUOUS ? 2 : 128) * k) / 16;
    return (u64)(1 << 30 | 1024 / 16) << 32 | (address + (PANEL_BYTES / 16 << 16));
  }
};

template <class P, class Tile> struct PersistentGemm {
  static constexpr u32 COLUMNS = P::COLUMNS, STAGES = P::STAGES, PANELS = COLUMNS / 64;
  static constexpr u32 MATMUL_WARPS = P::MATMUL_WARPS, EPILOGUE_WARPS = P::EPILOGUE_WARPS, LOADING_WARP = P::WARPS - MATMUL_WARPS - 1;
  typedef Operand<ROWS, P::LEFT_K_CONTIGUOUS> Left;
  typedef Operand<COLUMNS, P::RIGHT_K_CONTIGUOUS, Tile::HAS_STACK, P::CLUSTER> Right;
  static constexpr u32 STAGE_BYTES = Left::BYTES + Right::BYTES;
  // The rows of the results in shared memory are padded against bank conflicts.
  static constexpr u32 PITCH = 2 * COLUMNS + 16, RESULTS = STAGES * STAGE_BYTES, BARRIERS = RESULTS + ROWS * PITCH;

  INLINE u8* memory() {
    extern __shared__ __align__(1024) u8 gemm_memory[];
    return gemm_memory;
  }
  INLINE Barrier barrier(u32 number) { return {shared_address(memory()) + BARRIERS + 8 * number}; }
  INLINE Barrier loaded(u32 stage) { return barrier(stage); }
  INLINE Barrier multiplied(u32 stage) { return barrier(STAGES + stage); }
  // For the upper and the lower half of the results.
  INLINE Barrier stored(u32 half) { return barrier(2 * STAGES + half); }
  INLINE Barrier finished(u32 half) { return barrier(2 * STAGES + 2 + half); }

  // What a thread of the epilogue takes of a tile: 8 neighbouring results in each of its rows, which are 4 apart.
  struct Share {
    Tile tile;
    INLINE u32 half() { return threadIdx.x / (16 * EPILOGUE_WARPS); }
    INLINE u32 row_in_tile() { return threadIdx.x / (32 * PANELS) * P::WARP_ROWS + threadIdx.x % 32 / 8; }
    INLINE u32 column_in_tile() { return threadIdx.x / 32 % PANELS * 64 + threadIdx.x % 8 * 8; }
    METHOD u32 first_row() const { return tile.row() + row_in_tile(); }
    METHOD u32 first_column() const { return tile.column() + column_in_tile(); }
    METHOD void wait() const { stored(half()).wait(tile.parity); }
    METHOD void release() const { finished(half()).arrive_as_warp(); }
    // The first of its results in a row. It may read the rest of that row of the tile too.
    METHOD const u16* results(u32 step) const {
      return (const u16*)(memory() + RESULTS + (row_in_tile() + 4 * step) * PITCH) + column_in_tile();
    }
    // From each thread's sums of its own rows to those of the warp's.
    METHOD void add_rows(Vec<float, 8>& sums) const {
      EACH(j, 8) EACH(level, 2) sums.at[j] += __shfl_xor_sync(~0u, sums.at[j], 8 << level);
    }
  };

  struct Stage {
    u32 number = 0, parity = 0;
    METHOD void advance() { if (++number == STAGES) number = 0, parity ^= 1; }
    METHOD u32 start() const { return shared_address(memory()) + number * STAGE_BYTES; }
  };

  INLINE u32 steps(const Tile& tile) { return max((tile.terms() + DEPTH - 1) / DEPTH, 1u); }

  // Clears a stage from term `kept` on, in both operands, since 0 times an infinity is not 0. Each term is 128 bytes of each panel.
  INLINE void clear_tail(Stage stage, u32 kept) {
    Vec<u32, 4>* pieces = (Vec<u32, 4>*)(memory() + stage.number * STAGE_BYTES);
    for (u32 piece = threadIdx.x % (32 * MATMUL_WARPS); piece < STAGE_BYTES / 16; piece += 32 * MATMUL_WARPS) {
      if (piece / 8 % DEPTH >= kept) pieces[piece] = {};
    }
    asm volatile("fence.proxy.async;\nbar.sync 1, %0;" :: "n"(32 * MATMUL_WARPS) : "memory");
  }

  INLINE void load(Tile tile, const TensorMap& left, const TensorMap& right) {
    Stage stage;
    for (; tile.exists(); tile.advance()) {
      const u32 line = tile.left_line(), column = tile.column();
      for (u32 step = 0; step < steps(tile); ++step, stage.advance()) {
        multiplied(stage.number).wait(stage.parity ^ 1);
        loaded(stage.number).expect(STAGE_BYTES);
        const u32 term = tile.first_term() + step * DEPTH;
        Left::load(stage.start(), left, 0, line, term, loaded(stage.number));
        // The blocks of a cluster take turns to load the right operand for all.
        if (step % P::CLUSTER != Tile::rank()) continue;
        Right::load(stage.start() + Left::BYTES, right, tile.right_matrix(), column, term, loaded(stage.number));
      }
    }
    // A block has to outlive the last arrivals from the others.
    if (P::CLUSTER > 1) EACH(each, STAGES) multiplied(stage.number).wait(stage.parity ^ 1), stage.advance();
  }

  INLINE void multiply(Tile tile, u32 warp) {
    const u32 lane = threadIdx.x % 32, half = warp / 4;
    Strip<COLUMNS> sums;
    for (Stage stage; tile.exists(); tile.advance()) {
      // The shuffle shows the assembler that a warp stays together, without which it would wait for each `wgmma`.
      const u32 count = Tile::HAS_STACK || Tile::HAS_TAIL ? __shfl_sync(~0u, steps(tile), 0) : steps(tile);
      const u32 terms = Tile::HAS_TAIL ? __shfl_sync(~0u, tile.terms(), 0) : 0;
      u32 last_stage = 0;
#pragma unroll 1
      for (u32 step = 0; step < count; ++step, last_stage = stage.number, stage.advance()) {
        loaded(stage.number).wait(stage.parity);
        if (Tile::HAS_TAIL && (step + 1) * DEPTH > terms) clear_tail(stage, terms - step * DEPTH);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        EACH(k, DEPTH / 16) {
          const u64 right = Right::describe(stage.start() + Left::BYTES, 0, 16 * k);
          wgmma(sums, Left::describe(stage.start(), 64 * half, 16 * k), right, step + k > 0);
        }
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (step > 0) multiplied(last_stage).template arrive_as_warp<P::CLUSTER>();
      }
      finished(half).wait(tile.parity ^ 1);
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      EACH(e, COLUMNS / 2) asm volatile("" : "+f"(sums.at[e]) :: "memory");
      multiplied(last_stage).template arrive_as_warp<P::CLUSTER>();

      const u32 to = shared_address(memory()) + RESULTS + (16 * warp + lane % 16) * PITCH + lane / 16 * 16;
      EACH(square, COLUMNS / 16) {
        u32 pairs[4];
        EACH(i, 4) pairs[i] = to_16_bit_pair<P::BF16>(sums.at[8 * square + 2 * i], sums.at[8 * square + 2 * i + 1]);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(to + 32 * square), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
      }
      stored(half).arrive_as_warp();
    }
  }

  // `epilogue(share)` goes through the tiles. It has the results of each from `share.wait()` until `share.release()`.
  template <class F> INLINE void run(const TensorMap& left, const TensorMap& right, const i64* ends, F epilogue) {
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
      asm volatile("prefetch.tensormap [%0];\nprefetch.tensormap [%1];" :: "l"(&left), "l"(&right));
      EACH(stage, STAGES) loaded(stage).init(1), multiplied(stage).init(MATMUL_WARPS * P::CLUSTER);
      EACH(half, 2) stored(half).init(MATMUL_WARPS / 2), finished(half).init(EPILOGUE_WARPS / 2);
      asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async;" ::: "memory");
    }
    if (P::CLUSTER == 1) __syncthreads();
    else asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
    pdl_wait();
    if (warp > LOADING_WARP) {
      multiply(Tile(ends), warp - LOADING_WARP - 1);
    } else if (warp == LOADING_WARP) {
      if (threadIdx.x % 32 == 0) load(Tile(ends), left, right);
    } else if (warp < EPILOGUE_WARPS) {
      epilogue(Share{Tile(ends)});
    }
  }
};
