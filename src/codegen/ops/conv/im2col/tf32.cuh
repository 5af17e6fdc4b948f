// One step of the implicit GEMM by `mma.sync`, in TF32. `wgmma` would neither round nor transpose its operands. A warp has 32
// rows and half of the columns.
constexpr u32 PENDING = 0;

INLINE u32 first_row() { return threadIdx.x / 64 * 32 + threadIdx.x % 32 / 4; }
INLINE u32 first_column() { return threadIdx.x / 32 % 2 * (COLUMNS / 2); }
// Where a thread's pair of neighbouring sums lies in the tile.
INLINE u32 row_of(u32 pair) { return first_row() + pair % 4 * 8; }
INLINE u32 column_of(u32 pair) { return first_column() + pair / 4 * 8 + threadIdx.x % 4 * 2; }

// Term `k` of row or column `i` of an operand.
INLINE u32 element(u32 operand, u32 i, u32 k, bool has_contiguous_depth) {
  const u32 line = has_contiguous_depth ? i : k, word = has_contiguous_depth ? k : i % STEP;
  const u32 panel = has_contiguous_depth ? operand : operand + i / STEP * PANEL_BYTES;
  return to_tf32(*(const float*)(memory + panel + chunk_offset(line, word / CHUNK, has_contiguous_depth) + word % CHUNK * 4));
}

// The work is done in `finish_step`, after the next copies have started.
INLINE void start_step(Sums&, u32) {}

INLINE void finish_step(Sums& sums, u32 stage) {
  EACH(eighth, STEP / 8) {
    const u32 k = 8 * eighth + threadIdx.x % 4;
    u32 left[2][4];
    EACH(i, 8) left[i / 4][i % 4] = element(stage, first_row() + i / 4 * 16 + i % 2 * 8, k + i / 2 % 2 * 4, PASS != WEIGHT);
    EACH(n, COLUMNS / 16) {
      u32 right[2];
      EACH(i, 2) right[i] = element(stage + LEFT_BYTES, first_column() + 8 * n + threadIdx.x % 32 / 4, k + 4 * i, PASS == OUTPUT);
      EACH(m, 2) mma(*(float(*)[4])(sums.at + 8 * n + 4 * m), left[m], right[0], right[1]);
    }
  }
}

INLINE void pin(Sums&) {}
INLINE void finish_all() {}
INLINE void publish_copies() {}
