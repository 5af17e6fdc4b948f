// The tile matmuls of `passes.cuh` in plain FMAs. Tiles hold the wide type W.

template <class Source> struct OwnRows { Tile<Source, ROWS> tile; };

template <class Left, class Right>
INLINE void dots(Strip<STEP>& sums, const OwnRows<Left>& own, u32 warp, Tile<Right, STEP> tile) {
  sums = {};
  const u32 row = warp * 16 + lane_row();
#pragma unroll 2
  for (u32 column = 0; column < Left::SIZE; column += CHUNK) {
    Vec<W, CHUNK> left[2];
    EACH(half, 2) left[half] = own.tile.template read<CHUNK>(row + 8 * half, column);
    EACH(n, STEP / 8) EACH(next, 2) {
      const Vec<W, CHUNK> right = tile.template read<CHUNK>(8 * n + lane_column() + next, column);
      EACH(half, 2) EACH(i, CHUNK) {
        W& sum = sums.at[4 * n + 2 * half + next];
        sum = fma(left[half].at[i], right.at[i], sum);
      }
    }
  }
}

template <class Right> INLINE void add_weighted(Strip<Right::WIDTH>& sums, const Strip<STEP>& weights, Tile<Right, STEP> tile) {
  // Each thread of a quad in turn broadcasts its weights to the others.
#pragma unroll 1
  for (u32 turn = 0; turn < 4; ++turn) {
    EACH(n, STEP / 8) EACH(next, 2) {
      W weight[2];
      EACH(half, 2) weight[half] = __shfl_sync(~0u, weights.at[4 * n + 2 * half + next], turn, 4);
      EACH(m, Right::WIDTH / 8) {
        const Vec<W, 2> right = tile.template read<2>(8 * n + 2 * turn + next, 8 * m + lane_column());
        EACH(e, 4) sums.at[4 * m + e] = fma(weight[half_of(e)], right.at[e % 2], sums.at[4 * m + e]);
      }
    }
  }
}

template <u32 PENDING, u32 N> INLINE void wait_matmuls(Strip<N>&) {}
