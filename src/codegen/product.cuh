// A small TF32 product on tensor cores. A block owns a tile of the result, and its warps take turns at slices of 16
// along k, which they load straight from memory. Their sums meet in shared memory, in a fixed order.
namespace product {
INLINE u32 to_tf32(float x) { u32 bits; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x)); return bits; }

// An operand has LINES rows or columns, each of DEPTH elements, which are contiguous if ALONG. `mma` does not care which
// lines and which k a thread holds, so it takes neighbours of both: R lines from `line`, and 4 elements from `k`.
template <u32 LINES, u32 DEPTH, u64 PITCH, bool ALONG, bool ALIGNED> struct Operand {
  template <int R> INLINE void load(u32 (&to)[R][4], const float* __restrict__ from, u32 line, u32 k) {
    constexpr int FAST = ALONG ? 4 : R, SLOW = ALONG ? R : 4;
    constexpr u32 EXTENT = ALONG ? DEPTH : LINES, COUNT = ALONG ? LINES : DEPTH;
    constexpr int RUN = ALIGNED && PITCH % FAST == 0 && EXTENT % FAST == 0 ? FAST : 1;
#pragma unroll
    for (int slow = 0; slow < SLOW; ++slow) {
#pragma unroll
      for (int fast = 0; fast < FAST; fast += RUN) {
        const u32 outer = (ALONG ? line : k) + slow, inner = (ALONG ? k : line) + fast;
        // A branch around a load would keep it from overlapping with the others.
        const bool inside = outer < COUNT && inner < EXTENT;
        const Run<float, RUN> run = *(const Run<float, RUN>*)&from[inside ? outer * PITCH + inner : 0];
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          to[ALONG ? slow : fast + j][ALONG ? fast + j : slow] = to_tf32(inside ? run.at[j] : 0);
        }
      }
    }
  }
};

// The tile has 8 R rows and as many columns.
template <class Left, class Right, u32 M, u32 N, u32 K, int R, u32 WARPS, bool BIAS, bool ADDEND>
INLINE void multiply(const u64* at) {
  constexpr u32 SIDE = 8 * R, ACROSS = (N + SIDE - 1) / SIDE, TURNS = (K + 16 * WARPS - 1) / (16 * WARPS);
  const u32 top = blockIdx.x / ACROSS * SIDE, left = blockIdx.x % ACROSS * SIDE;
  const u32 warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  float sums[R / 2][R][4] = {};
#pragma unroll 4
  for (u32 turn = 0; turn < TURNS; ++turn) {
    const u32 k = (turn * WARPS + warp) * 16 + 4 * member;
    u32 a[R][4], b[R][4];
    Left::load(a, (const float*)at[0], top + R * group, k);
    Right::load(b, (const float*)at[1], left + R * group, k);
#pragma unroll
    for (int each = 0; each < R * R; ++each) {
      const int j = each / (R * R / 2) * 2, row = each / R % (R / 2) * 2, column = each % R;
      float(&c)[4] = sums[row / 2][column];
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[row][j]), "r"(a[row + 1][j]), "r"(a[row][j + 1]), "r"(a[row + 1][j + 1]), "r"(b[column][j]),
            "r"(b[column][j + 1]));
    }
  }
  __shared__ float shares[WARPS][SIDE][SIDE + 1];
#pragma unroll
  for (int each = 0; each < 2 * R * R; ++each) {
    const int pair = each / (4 * R), column = each / 4 % R, part = each % 4;
    shares[warp][R * group + 2 * pair + part / 2][R * (2 * member + part % 2) + column] = sums[pair][column][part];
  }
  __syncthreads();
#pragma unroll 4
  for (u32 each = threadIdx.x; each < SIDE * SIDE; each += 32 * WARPS) {
    const u32 row = top + each / SIDE, column = left + each % SIDE;
    if (row >= M || column >= N) continue;
    float sum = BIAS ? __ldg((const float*)at[4] + column) : 0;
    if (ADDEND) sum += __ldg((const float*)at[5] + row * N + column);
#pragma unroll
    for (u32 other = 0; other < WARPS; ++other) sum += shares[other][each / SIDE][each % SIDE];
    ((float*)at[2])[row * N + column] = sum;
  }
}
}  // namespace product
