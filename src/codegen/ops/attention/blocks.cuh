// Which rows each block owns. The blocks with the most work under a causal mask come first. Heads go one by one, so
// that each stays in the L2 cache, but the last INTERLEAVED heads alternate, so that no long block starts near the end.
constexpr u32 QUERY_TILES = (QUERIES + ROWS - 1) / ROWS, KEY_TILES = (KEYS + ROWS - 1) / ROWS;

// A block's head, among OWNERS for each item of the batch, and its rank among the BLOCKS of that head.
template <u32 OWNERS, u32 BLOCKS> struct BlockPlace {
  u32 batch, head, rank;

  METHOD BlockPlace() {
    constexpr u32 EARLY = BATCH * OWNERS - INTERLEAVED;
    const int late = blockIdx.x - EARLY * BLOCKS;
    const u32 owner = late < 0 ? blockIdx.x / BLOCKS : EARLY + late % INTERLEAVED;
    batch = owner / OWNERS, head = owner % OWNERS, rank = late < 0 ? blockIdx.x % BLOCKS : late / INTERLEAVED;
  }
};

struct BlockRows {
  u32 batch, head;
  Index first;

  INLINE BlockRows of_queries(u32 batch, u32 head, u32 rank) { return {batch, head, (Index)(QUERY_TILES - 1 - rank) * (Index)ROWS}; }
  INLINE BlockRows of_keys(u32 batch, u32 head, u32 rank) { return {batch, head, (Index)rank * (Index)ROWS}; }

  // Writes the strips of all warps to these rows of a result, through a tile at byte START, so that the stores are
  // coalesced. Every warp must be done with that memory.
  template <class Target, u32 START = 0>
  METHOD void write(const AttentionArgs& args, u32 warp, const Strip<Target::WIDTH>& strip, const W (&factors)[2]) const {
    static_assert(START + Tile<Target, ROWS>::BYTES <= SHARED_BYTES);
    const Tile<Target, ROWS> tile = {START};
    tile.put(warp, strip, factors);
    __syncthreads();
    tile.store(args, batch, head, first);
  }

  // Sums the columns of the tile that `write` has left, which has 16-bit elements. A warp takes 8 columns at a time.
  template <class Target, u32 START = 0> METHOD void write_sums(float* sums, u32 warp) const {
    static_assert(!(SUMS_DQ || SUMS_DK || SUMS_DV) || ROWS == SUMMED_ROWS);
    const Tile<Target, ROWS> tile = {START};
    sums += ((u64)batch * Target::LENGTH + first) / ROWS * Target::STRIDE + head * Target::PER_HEAD;
    EACH(turn, (Target::WIDTH / 8 + WARPS - 1) / WARPS) {
      const u32 left = 8 * (turn * WARPS + warp), column = left + lane_column();
      if (left >= Target::SIZE) break;
      float own[2] = {};
      EACH(down, ROWS / 8) {
        const auto pair = tile.template read<2>(8 * down + lane_row(), column);
        EACH(j, 2) own[j] += widen(pair.at[j]);
      }
      EACH(j, 2) {
        EACH(level, 3) own[j] += __shfl_xor_sync(~0u, own[j], 4 << level);
        if (lane_row() == 0 && column + j < Target::SIZE) sums[column + j] = own[j];
      }
    }
  }
};
