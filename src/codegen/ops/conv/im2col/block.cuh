// What a block of the implicit GEMM does: the loop over its steps, and the store of its tile.
constexpr u32 AHEAD = STAGES - 1 - PENDING;

template <class Operands> INLINE void multiply(Sums& sums, const Operands& operands, u32 split) {
  const u32 steps = (operands.depth() + STEP - 1) / STEP;
  const u32 first = (u64)steps * split / SPLITS, count = (u64)steps * (split + 1) / SPLITS - first;
  const auto fetch = [&](u32 i) {
    if (i < count) operands.fetch(shared_address() + i % STAGES * STAGE_BYTES, first + i);
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  pdl_wait();
#pragma unroll 1
  for (u32 i = 0; i < AHEAD; ++i) fetch(i);
  pin(sums);
#pragma unroll 1
  for (u32 i = 0; i < count; ++i) {
    asm volatile("cp.async.wait_group %0;" :: "n"(AHEAD - 1) : "memory");
    publish_copies();
    __syncthreads();
    start_step(sums, i % STAGES * STAGE_BYTES);
    fetch(i + AHEAD);
    finish_step(sums, i % STAGES * STAGE_BYTES);
  }
  finish_all();
  pin(sums);
}

// Where a row of the GEMM starts in the result, unless it lies outside.
INLINE bool place_of(u32 row, Tile tile, u32& place) {
  constexpr u32 PITCH = PASS == WEIGHT ? FILTER : G * ALL_COLUMNS;
  place = tile.group * (PASS == WEIGHT ? F * FILTER : ALL_COLUMNS);
  if (PHASES_Y * PHASES_X == 1) return place += row * PITCH, ALL_ROWS % ROWS == 0 || row < ALL_ROWS;
  const u32 y = row / GRID_W % GRID_H * SY + tile.phase_y, x = row % GRID_W * SX + tile.phase_x;
  place += ((row / (GRID_W * GRID_H) * H + y) * W + x) * PITCH;
  return row < ALL_ROWS && y < H && x < W;
}

INLINE void synchronize() {
  if constexpr (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The same place in the shared memory of another block of the cluster.
INLINE const void* of_rank(const void* own, u32 rank) {
#if __CUDA_ARCH__ >= 900
  if (CLUSTER > 1) return __cluster_map_shared_rank(own, rank);
#endif
  return own;
}

// The sums go through shared memory, so that a thread stores 16 bytes at once. The blocks of a cluster have the splits of one
// tile, and each adds up some of its rows from the shared memory of all. Without a cluster, each split is stored as floats.
INLINE void store(const ConvArgs& args, const Sums& sums, Tile tile) {
  constexpr u32 SIZE = SPLITS > 1 ? 4 : sizeof(T), PITCH = (COLUMNS + 8) * SIZE, PIECES = COLUMNS * SIZE / 16, SHARE = ROWS / CLUSTER;
  constexpr u64 RESULTS = G * (PASS == INPUT ? N * H * W * C : ALL_ROWS * ALL_COLUMNS);
  __syncthreads();
  EACH(pair, COLUMNS / 4) {
    u8* to = memory + row_of(pair) * PITCH + column_of(pair) * SIZE;
    if (SIZE == 4) *(Vec<float, 2>*)to = {sums.at[2 * pair], sums.at[2 * pair + 1]};
    else *(u32*)to = to_16_bit_pair<BF16>(sums.at[2 * pair], sums.at[2 * pair + 1]);
  }
  synchronize();
#pragma unroll 4
  for (u32 piece = threadIdx.x; piece < SHARE * PIECES; piece += THREADS) {
    const u32 row = tile.split % CLUSTER * SHARE + piece / PIECES, from = row * PITCH + piece % PIECES * 16;
    const u32 column = tile.column + piece % PIECES * (16 / SIZE);
    u32 place;
    if (!place_of(tile.row + row, tile, place) || (ALL_COLUMNS % COLUMNS != 0 && column >= ALL_COLUMNS)) continue;
    if (SPLITS == 1) {
      *(Vec<u32, 4>*)(args.result.as<T>() + (place + column)) = *(const Vec<u32, 4>*)(memory + from);
      continue;
    }
    Vec<float, 4> total = {};
    EACH(rank, CLUSTER) {
      const auto terms = *(const Vec<float, 4>*)of_rank(memory + from, rank);
      EACH(j, 4) total.at[j] += terms.at[j];
    }
    const u64 before = CLUSTER > 1 ? 0 : tile.split * RESULTS;
    if (CLUSTER == 1 || sizeof(T) == 4) *(Vec<float, 4>*)(args.result.as<float>() + (before + place + column)) = total;
    else *(Vec<u32, 2>*)(args.result.as<u16>() + (place + column)) = {to_16_bit_pair<BF16>(total.at[0], total.at[1]), to_16_bit_pair<BF16>(total.at[2], total.at[3])};
  }
  // A block's shared memory has to outlive the reads of the others.
  if (CLUSTER > 1) synchronize();
}

INLINE void convolve(const ConvArgs& args) {
  u32 number = blockIdx.x;
  const auto digit = [&](u32 count) {
    const u32 rest = number % count;
    return number /= count, rest;
  };
  Tile tile;
  const u32 rank = digit(CLUSTER);
  tile.column = digit((ALL_COLUMNS + COLUMNS - 1) / COLUMNS) * COLUMNS;
  tile.group = digit(G);
  tile.phase_x = digit(PHASES_X), tile.phase_y = digit(PHASES_Y);
  tile.row = digit((ALL_ROWS + ROWS - 1) / ROWS) * ROWS;
  tile.split = CLUSTER > 1 ? rank : digit(SPLITS);
  Sums sums = {};
  if constexpr (PASS == WEIGHT) multiply(sums, FilterOperands(args, tile), tile.split);
  else multiply(sums, PixelOperands(args, tile), tile.split);
  store(args, sums, tile);
}
