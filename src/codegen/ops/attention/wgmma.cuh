// The tile matmuls of `passes.cuh` on the tensor cores of sm_90, for bf16 and f16. Four warps issue each together,
// and it runs asynchronously until they wait for it. `codegen/mma.rs` writes `wgmma` for each width in use.

static_assert(WARPS == 4 && PREFETCH && !HELD);

// A block's own rows stay in shared memory. They cannot be held in registers, because ptxas 13.0 overwrites a left
// operand that has to last from one iteration of a loop to the next.
template <class Source> struct OwnRows { Tile<Source, ROWS> tile; };

// Keeps the compiler from moving work on these registers past the volatile instructions on either side.
template <u32 N> INLINE void pin(Strip<N>& strip) { EACH(e, N / 2) asm volatile("" : "+f"(strip.at[e]) :: "memory"); }
INLINE void pin(Fragment& f) { EACH(i, 4) asm volatile("" : "+r"(f.at[i]) :: "memory"); }

INLINE void begin_matmul() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_matmul() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The matrix descriptor of a tile from `row`, a multiple of 8, and `column` on. In units of 16 bytes it holds the
// address, the distance between panels and the distance between groups of 8 rows; its top bits name the swizzle.
template <class Source, u32 HEIGHT> INLINE u64 describe(Tile<Source, HEIGHT> tile, u32 row, u32 column) {
  constexpr u32 PITCH = Tile<Source, HEIGHT>::PITCH, SWIZZLE = PITCH == 128 ? 1 : PITCH == 64 ? 2 : 3;
  const u32 start = (u32)__cvta_generic_to_shared(memory) / 16 % (1 << 14) + tile.start / 16;
  const u32 within = Tile<Source, HEIGHT>{0}.offset(row, column) / 16;
  return (u64)(SWIZZLE << 30 | 8 * PITCH / 16) << 32 | (start + within + (HEIGHT * PITCH / 16 << 16));
}

template <class Left, class Right>
INLINE void dots(Strip<STEP>& sums, const OwnRows<Left>& own, u32, Tile<Right, STEP> tile) {
  begin_matmul();
  EACH(k, Left::WIDTH / 16) wgmma(sums, describe(own.tile, 0, 16 * k), describe(tile, 0, 16 * k), k > 0);
  end_matmul();
}

template <class Right> INLINE void add_weighted(Strip<Right::WIDTH>& sums, const Strip<STEP>& weights, Tile<Right, STEP> tile) {
  Fragment left[STEP / 16];
  EACH(k, STEP / 16) pin(left[k] = narrow_fragment(weights, k));
  pin(sums);
  begin_matmul();
  EACH(k, STEP / 16) wgmma(sums, left[k], describe(tile, 16 * k, 0), true);
  end_matmul();
}

template <u32 PENDING, u32 N> INLINE void wait_matmuls(Strip<N>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
  pin(sums);
}
