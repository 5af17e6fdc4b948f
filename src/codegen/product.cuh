// A small product on tensor cores. A block owns a tile of the result. Its warps load their operands straight from memory,
// and may take turns at slices of k. Their sums meet in shared memory, in a fixed order.
namespace product {
// Loads BYTES, or gives zeros. A branch or a select around a plain load would keep it from overlapping with others.
template <int BYTES> INLINE void fetch(u32* to, const void* from, u32 inside) {
#define FETCH(text, ...) asm volatile("{ .reg .pred p; setp.ne.u32 p, " text "; }" : __VA_ARGS__ : "r"(inside), "l"(from) : "memory")
#pragma unroll
  for (int word = 0; word < (BYTES + 3) / 4; ++word) to[word] = 0;
  if constexpr (BYTES == 2) FETCH("%1, 0; @p ld.global.u16 %0, [%2]", "+r"(to[0]));
  if constexpr (BYTES == 4) FETCH("%1, 0; @p ld.global.b32 %0, [%2]", "+r"(to[0]));
  if constexpr (BYTES == 8) FETCH("%2, 0; @p ld.global.v2.b32 {%0,%1}, [%3]", "+r"(to[0]), "+r"(to[1]));
  if constexpr (BYTES == 16) FETCH("%4, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%5]", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]));
#undef FETCH
}

// A thread's share of one slice of an operand. That has LINES rows or columns, each of DEPTH elements, which are contiguous
// if ALONG. `mma` does not care which lines and which k a thread holds, so it takes neighbours of both: R lines, and 16
// bytes of each. RUN of them are loaded at once. The flags say whether lines and k may lie outside.
template <class T, u32 LINES, u32 DEPTH, u64 PITCH, bool ALONG, int R, int RUN, bool PAST_LINES, bool PAST_DEPTH> struct Slice {
  static constexpr int SIZE = sizeof(T), FAST = ALONG ? 16 / SIZE : R, SLOW = ALONG ? R : 16 / SIZE;
  u32 words[SLOW][FAST * SIZE / 4];

  __device__ __forceinline__ void load(const T* from, u32 first_line, u32 first_k) {
    from += ALONG ? first_line * PITCH + first_k : first_k * PITCH + first_line;
#pragma unroll
    for (int slow = 0; slow < SLOW; ++slow) {
#pragma unroll
      for (int fast = 0; fast < FAST; fast += RUN) {
        const u32 line = first_line + (ALONG ? slow : fast), k = first_k + (ALONG ? fast : slow);
        const bool inside = (!PAST_LINES || line < LINES) && (!PAST_DEPTH || k < DEPTH);
        u32 *to = &words[slow][fast * SIZE / 4], high;
        const bool is_high = RUN * SIZE == 2 && fast % 2 == 1;
        fetch<RUN * SIZE>(is_high ? &high : to, from + (slow * PITCH + fast), inside);
        if (is_high) *to |= high << 16;
      }
    }
  }

  // One of the four registers that `mma` takes of a line.
  __device__ __forceinline__ u32 word(int line, int j) const {
    if constexpr (SIZE == 4) return to_tf32(__uint_as_float(ALONG ? words[line][j] : words[j][line]));
    else if constexpr (ALONG) return words[line][j];
    else return __byte_perm(words[2 * j][line / 2], words[2 * j + 1][line / 2], line % 2 ? 0x7632 : 0x5410);
  }
};

extern __shared__ Run<float, 4> room[];

// `P` holds the sizes. A warp owns 8 RM rows and 8 RN columns. The columns are the 16 rows of `mma`, so that a tile
// can be as flat as a small batch needs.
template <class P> struct Tile {
  static constexpr u32 ROWS = 8 * P::RM * P::WM, COLUMNS = 8 * P::RN * P::WN;
  static constexpr u32 DOWN = (P::M + ROWS - 1) / ROWS, ACROSS = (P::N + COLUMNS - 1) / COLUMNS;
  struct alignas(16) Shares { float at[P::WK][ROWS][COLUMNS + 4]; };

  INLINE Shares& shares() { return *(Shares*)room; }
  INLINE u32 block() { return blockIdx.x - P::FIRST; }
  INLINE u32 batch() { return P::BATCH == 1 ? 0 : block() / (DOWN * ACROSS); }
  INLINE u32 top() { return block() / ACROSS % DOWN * ROWS; }
  INLINE u32 left() { return block() % ACROSS * COLUMNS; }

  // These three take the row-major number of an element of the tile.
  INLINE bool holds(u32 e) {
    return e < ROWS * COLUMNS && (P::M % ROWS == 0 || top() + e / COLUMNS < P::M) &&
           (P::N % COLUMNS == 0 || left() + e % COLUMNS < P::N);
  }
  INLINE u32 position(u32 e) { return (batch() * P::M + top() + e / COLUMNS) * P::N + left() + e % COLUMNS; }
  template <int RUN> INLINE Run<float, RUN> sums(u32 e) {
    constexpr int PART = RUN < 4 ? RUN : 4;
    const u32 row = e / COLUMNS, kept = row / (8 * P::RM) * (8 * P::RM) + row % P::RM * 8 + row / P::RM % 8;
    Run<float, RUN> all;
#pragma unroll
    for (int each = 0; each < P::WK * RUN; each += PART) {
      const auto part = *(const Run<float, PART>*)&shares().at[each / RUN][kept][e % COLUMNS + each % RUN];
#pragma unroll
      for (int j = 0; j < PART; ++j) all.at[each % RUN + j] = each < RUN ? part.at[j] : all.at[each % RUN + j] + part.at[j];
    }
    return all;
  }

  // Loads what is settled, waits for the launch before, and leaves the sums in shared memory.
  INLINE void multiply(const u64* at) {
    typedef typename P::T T;
    constexpr u32 RM = P::RM, RN = P::RN, AHEAD = P::AHEAD, SLICE = 64 / sizeof(T), ROUND = SLICE * P::WK * AHEAD;
    // With few sums, each `mma` would wait for the one before.
    constexpr int SETS = RM * RN <= 4 ? 2 : 1;
    const u32 warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    const u32 layer = warp % P::WK, down = warp / P::WK / P::WN * (8 * RM), across = warp / P::WK % P::WN * (8 * RN);
    typename P::Left a[AHEAD];
    typename P::Right b[AHEAD];
    const auto load = [&](u32 round, bool of_left, bool of_right) {
#pragma unroll
      for (u32 turn = 0; turn < AHEAD; ++turn) {
        const u32 k = round * ROUND + (layer * AHEAD + turn) * SLICE + member * (SLICE / 4);
        if (of_left) a[turn].load((const T*)at[0] + batch() * P::LEFT_APART, top() + down + RM * group, k);
        if (of_right) b[turn].load((const T*)at[1] + batch() * P::RIGHT_APART, left() + across + RN * group, k);
      }
    };
    load(0, P::LEFT_SETTLED, P::RIGHT_SETTLED);
    follow();
    load(0, !P::LEFT_SETTLED, !P::RIGHT_SETTLED);
    float sums[SETS][RM][RN / 2][4] = {};
#pragma unroll 1
    for (u32 round = 1;; ++round) {
      // The compiler would put loads off to save registers, and each would then pay its latency.
      __syncwarp();
#pragma unroll
      for (int each = 0; each < AHEAD * RM * RN; ++each) {
        const int turn = each / (RM * RN), j = each / (RM * RN / 2) % 2 * 2, row = each / (RN / 2) % RM, pair = each % (RN / 2);
        const u32 wide[] = {b[turn].word(2 * pair, j), b[turn].word(2 * pair + 1, j), b[turn].word(2 * pair, j + 1),
                            b[turn].word(2 * pair + 1, j + 1)};
        P::mma(sums[j / 2 % SETS][row][pair], wide, a[turn].word(row, j), a[turn].word(row, j + 1));
      }
      if (round * ROUND >= P::K) break;
      load(round, true, true);
    }
    // A thread's rows are kept 8 apart, which puts the stores of a warp on different banks.
#pragma unroll
    for (int each = 0; each < 2 * RM; ++each) {
      const int row = each / 2, half = each % 2;
      Run<float, RN> own;
#pragma unroll
      for (int column = 0; column < RN; ++column) {
        own.at[column] = sums[0][row][column / 2][column % 2 * 2 + half];
        if (SETS > 1) own.at[column] += sums[SETS - 1][row][column / 2][column % 2 * 2 + half];
      }
      *(Run<float, RN>*)&shares().at[layer][down + 8 * row + 2 * member + half][across + RN * group] = own;
    }
    __syncthreads();
  }
};
}  // namespace product
