// A matmul without tensor cores, for any sizes, layouts and epilogue. `P` describes it; see `plain_gemm.rs`.
//
// A block computes SIDE x SIDE results, and each of its SPREAD x SPREAD threads EACH x EACH of them.
constexpr u32 SPREAD = 16, EACH = 4, SIDE = SPREAD * EACH, DEPTH = 16, THREADS = SPREAD * SPREAD;

// Loads DEPTH steps of SIDE lines, which are rows of the left operand or columns of the right one. Zeros pad the edges.
template <class P, u64 LINE_STRIDE, u64 STEP_STRIDE>
INLINE void load_tile(typename P::Wide (&tile)[DEPTH][SIDE + 1], const typename P::T* matrix, u64 first_line, u64 lines, u64 first_step, u64 steps) {
  for (u32 i = threadIdx.x; i < DEPTH * SIDE; i += THREADS) {
    // Neighbouring threads read neighbouring elements.
    const u32 line = STEP_STRIDE == 1 ? i / DEPTH : i % SIDE;
    const u32 step = STEP_STRIDE == 1 ? i % DEPTH : i / SIDE;
    const bool is_inside = first_line + line < lines && first_step + step < steps;
    tile[step][line] = is_inside ? P::widen(matrix[(first_line + line) * LINE_STRIDE + (first_step + step) * STEP_STRIDE]) : 0;
  }
}

// The matmul that a row of tiles belongs to, and its share of that.
struct Part { u64 batch, first_row, end_row, first_step, end_step; };

template <class P> INLINE Part part_of(const GemmArgs& args, u64 number) {
  constexpr u64 ROW_TILES = (P::M + SIDE - 1) / SIDE;
  Part part = {number / ROW_TILES, number % ROW_TILES * SIDE, P::M, 0, P::K};
  u64 start = 0, end = 0;
  for (u64 group = 0; group < P::BATCH && (P::GROUPS_OF_ROWS || P::GROUPS_OF_TERMS); ++group, start = end) {
    end = min(max(args.ends.as<i64>()[group], (i64)start), (i64)(P::GROUPS_OF_ROWS ? P::M : P::K));
    if (P::GROUPS_OF_TERMS && group == part.batch) return {group, part.first_row, P::M, start, end};
    if (P::GROUPS_OF_ROWS && start + number * SIDE < end) return {group, start + number * SIDE, end, 0, P::K};
    number -= (end - start + SIDE - 1) / SIDE;
  }
  // The rows after the last group have no terms.
  return P::GROUPS_OF_ROWS ? Part{0, start + number * SIDE, P::M, 0, 0} : part;
}

template <class P> INLINE void plain_gemm(const GemmArgs& args) {
  typedef typename P::T T;
  typedef typename P::Wide Wide;
  constexpr u64 DOWN = P::GROUPS_OF_ROWS ? P::M / SIDE + P::BATCH + 1 : P::BATCH * ((P::M + SIDE - 1) / SIDE);
  constexpr u64 COLUMN_TILES = (P::N + SIDE - 1) / SIDE;
  __shared__ Wide left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];
  const u32 own_row = threadIdx.x / SPREAD, own_column = threadIdx.x % SPREAD;

  for (u64 tile = blockIdx.x; tile < DOWN * COLUMN_TILES; tile += gridDim.x) {
    const Part part = part_of<P>(args, tile / COLUMN_TILES);
    const u64 batch = part.batch, first_row = part.first_row, first_column = tile % COLUMN_TILES * SIDE;
    Wide sums[EACH][EACH] = {}, row_sums[EACH] = {};
    for (u64 first_step = part.first_step; first_step < part.end_step; first_step += DEPTH) {
      load_tile<P, P::LEFT_LINE, P::LEFT_STEP>(left, args.left.as<T>() + batch * P::LEFT_BATCH, first_row, part.end_row, first_step, part.end_step);
      load_tile<P, P::RIGHT_LINE, P::RIGHT_STEP>(right, args.right.as<T>() + batch * P::RIGHT_BATCH, first_column, P::N, first_step, part.end_step);
      __syncthreads();
#pragma unroll
      for (u32 step = 0; step < DEPTH; ++step) {
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) {
          const Wide factor = left[step][own_row + i * SPREAD];
          if (P::ROW_SUMS) row_sums[i] += factor;
#pragma unroll
          for (u32 j = 0; j < EACH; ++j) sums[i][j] = fma(factor, right[step][own_column + j * SPREAD], sums[i][j]);
        }
      }
      __syncthreads();
    }

#pragma unroll
    for (u32 i = 0; i < EACH; ++i) {
#pragma unroll
      for (u32 j = 0; j < EACH; ++j) {
        const u64 row = first_row + own_row + i * SPREAD, column = first_column + own_column + j * SPREAD;
        if (row >= part.end_row || column >= P::N) continue;
        const u64 at = ((P::GROUPS_OF_ROWS ? 0 : batch * P::M) + row) * P::N + column;
        Wide sum = sums[i][j];
        if (P::BIAS) sum += P::widen(args.bias.as<T>()[column]);
        if (P::ADDEND) sum += P::widen(args.addend.as<T>()[at]);
        if (P::GELU && P::KEEPS_SUM) args.second_result.as<T>()[at] = P::narrow(sum);
        if (P::GELU) sum = sum / (1 + exp(-P::GELU_SCALE * (sum + P::GELU_CUBIC * sum * sum * sum)));
        if (P::WIDE_RESULT) args.result.as<typename P::Wide>()[at] = sum;
        else args.result.as<T>()[at] = P::narrow(sum);
        if (P::ROW_SUMS && column == 0) args.second_result.as<T>()[row] = P::narrow(row_sums[i]);
      }
    }
  }
}
