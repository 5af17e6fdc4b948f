// The tile matmuls of `passes.cuh` on the tensor cores of one warp, for bf16, f16 and tf32.

// The k extent of one instruction.
constexpr u32 DEPTH = 2 * CHUNK;

// Multiplies a fragment by 8 columns, and adds the result to four accumulators.
INLINE void mma(float* sums, const Fragment& left, u32 right0, u32 right1) {
  asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right0), "r"(right1));
}

// Loads four blocks of 8 rows by 16 bytes. Lanes `8 * i` and on give the offsets of the rows of block `i`.
template <bool TRANSPOSED> INLINE Fragment load_blocks(u32 offset) {
  const u32 address = (u32)__cvta_generic_to_shared(memory) + offset;
  Fragment f;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
    if (sizeof(T) == 4) EACH(i, 4) f.at[i] = to_tf32(__uint_as_float(f.at[i]));
  }
  return f;
}

// With HELD, each warp keeps its share of the block's own rows in registers.
template <class Source> struct OwnRows {
  Tile<Source, ROWS> tile;
  Fragment held[Source::WIDTH / DEPTH];

  METHOD Fragment load(u32 warp, u32 k) const {
    return load_blocks<false>(tile.offset(warp * 16 + lane_index() % 16, k * DEPTH + lane_index() / 16 * CHUNK));
  }
  METHOD void hold(u32 warp) { EACH(k, Source::WIDTH / DEPTH) held[k] = load(warp, k); }
};

template <class Left, class Right>
INLINE void dots(Strip<STEP>& sums, const OwnRows<Left>& own, u32 warp, Tile<Right, STEP> tile) {
  sums = {};
  const u32 lane = lane_index(), row = lane / 16 * 8 + lane % 8, column = lane / 8 % 2 * CHUNK;
  EACH(k, Left::WIDTH / DEPTH) {
    const Fragment left = HELD ? own.held[k] : own.load(warp, k);
    EACH(n, STEP / 16) {
      const Fragment right = load_blocks<false>(tile.offset(16 * n + row, k * DEPTH + column));
      EACH(i, 2) mma(sums.at + 8 * n + 4 * i, left, right.at[2 * i], right.at[2 * i + 1]);
    }
  }
}

template <class Right> INLINE void add_weighted(Strip<Right::WIDTH>& sums, const Strip<STEP>& weights, Tile<Right, STEP> tile) {
  EACH(k, STEP / DEPTH) {
    if constexpr (sizeof(T) == 2) {
      const Fragment left = narrow_fragment(weights, k);
      EACH(n, Right::WIDTH / 16) {
        const u32 lane = lane_index();
        const Fragment right = load_blocks<true>(tile.offset(16 * k + lane % 16, 16 * n + lane / 16 * 8));
        EACH(i, 2) mma(sums.at + 8 * n + 4 * i, left, right.at[2 * i], right.at[2 * i + 1]);
      }
    } else {
      // The instruction gives a thread terms t and t + 4 of each sum, and the strip gives it columns 2t and 2t + 1.
      // Reading the tile's rows in the same order makes the two agree.
      const W* four = weights.at + 4 * k;
      const Fragment left = {to_tf32(four[0]), to_tf32(four[2]), to_tf32(four[1]), to_tf32(four[3])};
      EACH(n, Right::WIDTH / 8) {
        u32 right[2];
        EACH(i, 2) right[i] = to_tf32(tile.template read<1>(8 * k + lane_column() + i, 8 * n + lane_row()).at[0]);
        mma(sums.at + 4 * n, left, right[0], right[1]);
      }
    }
  }
}

template <u32 PENDING, u32 N> INLINE void wait_matmuls(Strip<N>&) {}
