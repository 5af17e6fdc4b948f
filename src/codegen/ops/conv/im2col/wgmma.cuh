// One step of the implicit GEMM on the tensor cores of sm_90, for bf16 and f16. Four warps issue each matmul together, and it
// runs asynchronously until they wait for it.

// With enough stages, one step's matmuls may still run while the next one's are issued.
constexpr u32 PENDING = STAGES > 3;

// Where a thread's pair of neighbouring sums lies in the tile.
INLINE u32 row_of(u32 pair) { return threadIdx.x / 32 * 16 + pair % 2 * 8 + threadIdx.x % 32 / 4; }
INLINE u32 column_of(u32 pair) { return pair / 2 * 8 + threadIdx.x % 4 * 2; }

// The matrix descriptor of 16 terms of an operand, from `16 * k` on. In units of 16 bytes it holds the address, the
// distance between panels and the distance between groups of 8 lines; its top bits name the swizzle.
INLINE u64 describe(u32 panel, u32 k, bool has_contiguous_depth) {
  const u32 start = (panel + k * (has_contiguous_depth ? 32 : 16 * LINE_BYTES)) / 16 % (1 << 14);
  return (u64)(1 << 30 | 8 * LINE_BYTES / 16) << 32 | (start + (PANEL_BYTES / 16 << 16));
}

// Keeps the compiler from moving work on these registers past the volatile instructions on either side.
INLINE void pin(Sums& sums) { EACH(e, COLUMNS / 2) asm volatile("" : "+f"(sums.at[e]) :: "memory"); }

INLINE void start_step(Sums& sums, u32 stage) {
  const u32 left = shared_address() + stage + __shfl_sync(~0u, threadIdx.x / 128, 0) * PANEL_BYTES, right = shared_address() + stage + LEFT_BYTES;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  EACH(k, STEP / 16) wgmma(sums, describe(left, k, PASS != WEIGHT), describe(right, k, PASS == OUTPUT), true);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void finish_step(Sums&, u32) { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }
INLINE void finish_all() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
// Makes a thread's copies visible to the tensor cores.
INLINE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
