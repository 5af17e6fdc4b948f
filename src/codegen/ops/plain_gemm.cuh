// A matmul without tensor cores, for any sizes, layouts and epilogue. `P` describes it; see `plain_gemm.rs`.
//
// A block computes SIDE x SIDE results, and each of its SPREAD x SPREAD threads EACH x EACH of them.
constexpr u32 SPREAD = 16, EACH = 4, SIDE = SPREAD * EACH, DEPTH = 16, THREADS = SPREAD * SPREAD;

// Loads DEPTH steps of SIDE lines, which are rows of the left operand or columns of the right one. Zeros pad the edges.
template <class P, u64 LINES, u64 LINE_STRIDE, u64 STEP_STRIDE>
INLINE void load_tile(typename P::Wide (&tile)[DEPTH][SIDE + 1], const typename P::T* matrix, u64 first_line, u64 first_step) {
  for (u32 i = threadIdx.x; i < DEPTH * SIDE; i += THREADS) {
    // Neighbouring threads read neighbouring elements.
    const u32 line = STEP_STRIDE == 1 ? i / DEPTH : i % SIDE;
    const u32 step = STEP_STRIDE == 1 ? i % DEPTH : i / SIDE;
    const bool is_inside = first_line + line < LINES && first_step + step < P::K;
    tile[step][line] = is_inside ? P::widen(matrix[(first_line + line) * LINE_STRIDE + (first_step + step) * STEP_STRIDE]) : 0;
  }
}

template <class P> INLINE void plain_gemm(const GemmArgs& args) {
  typedef typename P::T T;
  typedef typename P::Wide Wide;
  constexpr u64 ROW_TILES = (P::M + SIDE - 1) / SIDE, COLUMN_TILES = (P::N + SIDE - 1) / SIDE;
  __shared__ Wide left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];
  const u32 own_row = threadIdx.x / SPREAD, own_column = threadIdx.x % SPREAD;

  for (u64 tile = blockIdx.x; tile < P::BATCH * ROW_TILES * COLUMN_TILES; tile += gridDim.x) {
    const u64 batch = tile / (ROW_TILES * COLUMN_TILES);
    const u64 first_row = tile / COLUMN_TILES % ROW_TILES * SIDE, first_column = tile % COLUMN_TILES * SIDE;
    Wide sums[EACH][EACH] = {}, row_sums[EACH] = {};
    for (u64 first_step = 0; first_step < P::K; first_step += DEPTH) {
      load_tile<P, P::M, P::LEFT_LINE, P::LEFT_STEP>(left, args.left.as<T>() + batch * P::LEFT_BATCH, first_row, first_step);
      load_tile<P, P::N, P::RIGHT_LINE, P::RIGHT_STEP>(right, args.right.as<T>() + batch * P::RIGHT_BATCH, first_column, first_step);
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
        if (row >= P::M || column >= P::N) continue;
        const u64 at = (batch * P::M + row) * P::N + column;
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
