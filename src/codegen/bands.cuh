// Small TF32 convolutions on tensor cores, with the channels first. A block keeps the rows of an image that a band of the
// output needs in shared memory, with their padding, so no tap tests a bound. `P` holds the sizes, as in `conv.cuh`.
namespace bands {
constexpr u32 THREADS = 256, WARPS = THREADS / 32, FILTERS = 32;
extern __shared__ u32 room[];

constexpr u32 OUTSIDE = ~0u;

// Copies LINES lines of LEN elements, rounded. Element i of a line comes from `source(i)`, and goes to `place(i)`. It is
// zero if that source is OUTSIDE, or if only fewer `lines` exist. A warp takes 32 elements of 8 lines at a time.
template <u32 LINES, u32 LEN, u32 TO_PITCH, u32 FROM_PITCH, class Source, class Place>
INLINE void fill(u32* to, const float* from, u32 lines, Source source, Place place) {
  constexpr u32 ACROSS = (LEN + 31) / 32, PIECES = LINES / 8 * ACROSS, TURNS = (PIECES + WARPS - 1) / WARPS;
  constexpr u32 ROUNDS = (TURNS + 4) / 5, BATCH = (TURNS + ROUNDS - 1) / ROUNDS;
#pragma unroll 1
  for (u32 first = threadIdx.x / 32; first < PIECES; first += BATCH * WARPS) {
    float held[BATCH][8];
#pragma unroll
    for (u32 turn = 0; turn < 2 * BATCH; ++turn) {
      const u32 piece = first + turn % BATCH * WARPS, line = piece / ACROSS * 8, i = piece % ACROSS * 32 + threadIdx.x % 32;
      const bool is_own = piece < PIECES && i < LEN;
      const u32 offset = turn < BATCH ? source(i) : place(i), known = is_own && offset != OUTSIDE ? lines : 0;
#pragma unroll
      for (u32 j = 0; j < 8; ++j) {
        if (turn < BATCH) held[turn][j] = line + j < known ? (from + (line * FROM_PITCH + offset))[j * FROM_PITCH] : 0;
        else if (is_own) (to + (line * TO_PITCH + offset))[j * TO_PITCH] = to_tf32(held[turn - BATCH][j]);
      }
    }
  }
}

template <class P> struct Patch {
  static constexpr u32 TAPS = P::KH * P::KW, BANDS = (P::OH + P::ROWS - 1) / P::ROWS, GROUPS = (P::F + FILTERS - 1) / FILTERS;
  static constexpr u32 HEIGHT = (P::ROWS - 1) * P::SY + (P::KH - 1) * P::DY + 1, WIDTH = (P::OW - 1) * P::SX + (P::KW - 1) * P::DX + 1;
  // Neighbouring channels start 8 banks apart.
  static constexpr u32 PLANE = (HEIGHT * WIDTH + 23) / 32 * 32 + 8, WORDS = P::CHUNK * PLANE;

  INLINE u32 places(u32 band) { return min(P::ROWS, P::OH - band * P::ROWS) * P::OW; }
  INLINE u32 of_place(u32 place) { return place / P::OW * (P::SY * WIDTH) + place % P::OW * P::SX; }
  INLINE u32 of_tap(u32 tap) { return tap / P::KW * (P::DY * WIDTH) + tap % P::KW * P::DX; }

  // Loads CHUNK channels from `first` on. A position before the image wraps around to a huge one.
  INLINE void load(const float* image, u32 band, u32 first) {
    const auto source = [&](u32 i) {
      const u32 y = band * (P::ROWS * P::SY) + i / WIDTH - P::PY, x = i % WIDTH - P::PX;
      return y < P::H && x < P::W ? y * P::W + x : OUTSIDE;
    };
    fill<P::CHUNK, HEIGHT * WIDTH, PLANE, P::H * P::W>(room, image + first * (P::H * P::W), P::C - first, source, [](u32 i) { return i; });
  }
};

// Multiplies FILTERS rows by the columns of each tile, over 8 terms. A lane gives `left(row, half)` for a row, and
// `right(tile, half)` for its column, at term `member + 4 * half`.
template <class P, int TILES, class Left, class Right> INLINE void multiply(float (&sums)[TILES][2][4], Left left, Right right) {
  u32 a[2][4];
#pragma unroll
  for (int each = 0; each < 8; ++each) a[each / 4][each % 4] = left(each / 4 * 16 + each % 2 * 8 + threadIdx.x % 32 / 4, each / 2 % 2);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u32 low = right(tile, 0), high = right(tile, 1);
    P::mma(sums[tile][0], a[0], low, high);
    P::mma(sums[tile][1], a[1], low, high);
  }
}

// Calls `put(row, column, sum)` for a lane's sums. The warps take turns at tiles of 8 columns.
template <int TILES, class Put> INLINE void store(const float (&sums)[TILES][2][4], Put put) {
#pragma unroll
  for (int each = 0; each < 8 * TILES; ++each) {
    const u32 row = each / 2 % 4 * 8 + threadIdx.x % 32 / 4, column = (each / 8 * WARPS + threadIdx.x / 32) * 8 + threadIdx.x % 4 * 2;
    put(row, column + each % 2, sums[each / 8][each / 4 % 2][each % 4]);
  }
}

// A block gives FILTERS channels of a band. The input's gradient is this too, with the weights TURNED around.
template <class P> INLINE void output(const u64* at) {
  typedef Patch<P> X;
  constexpr u32 TAPS = X::TAPS, DEPTH = P::CHUNK * TAPS, PITCH = (DEPTH + 27) / 32 * 32 + 4;
  constexpr int TILES = (P::ROWS * P::OW + 8 * WARPS - 1) / (8 * WARPS);
  const u32 top = blockIdx.x % X::GROUPS * FILTERS, band = blockIdx.x / X::GROUPS % X::BANDS, image = blockIdx.x / X::GROUPS / X::BANDS;
  const u32 warp = threadIdx.x / 32, member = threadIdx.x % 4, places = X::places(band);
  const float *pixels = (const float*)at[P::TURNED] + image * (P::C * P::H * P::W), *weights = (const float*)at[!P::TURNED];
  u32* filters = room + X::WORDS;
  u32 own[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    own[tile] = member * X::PLANE + X::of_place(min((tile * WARPS + warp) * 8 + threadIdx.x % 32 / 4, places - 1));
  }
  float sums[TILES][2][4] = {};
#pragma unroll 1
  for (u32 first = 0; first < P::C; first += P::CHUNK) {
    if (first > 0) __syncthreads();
    if constexpr (P::TURNED) {
      fill<P::CHUNK, FILTERS * TAPS, TAPS, P::F * TAPS>(filters, weights + (first * P::F + top) * TAPS, P::C - first,
                                                        [&](u32 i) { return i < (P::F - top) * TAPS ? i : OUTSIDE; },
                                                        [](u32 i) { return i / TAPS * PITCH + TAPS - 1 - i % TAPS; });
    } else {
      fill<FILTERS, DEPTH, PITCH, P::C * TAPS>(filters, weights + (top * P::C + first) * TAPS, P::F - top,
                                               [&](u32 i) { return i < (P::C - first) * TAPS ? i : OUTSIDE; }, [](u32 i) { return i; });
    }
    X::load(pixels, band, first);
    __syncthreads();
#pragma unroll 1
    for (u32 c = 0; c < P::CHUNK; c += 8) {
#pragma unroll
      for (u32 tap = 0; tap < TAPS; ++tap) {
        multiply<P>(sums, [&](u32 row, int half) { return filters[row * PITCH + (c + member + 4 * half) * TAPS + tap]; },
                    [&](int tile, int half) { return room[own[tile] + (c + 4 * half) * X::PLANE + X::of_tap(tap)]; });
      }
    }
  }
  float* result = (float*)at[2] + (image * P::F + top) * (P::OH * P::OW) + band * (P::ROWS * P::OW);
  store(sums, [&](u32 row, u32 place, float sum) {
    if (top + row < P::F && place < places) result[row * (P::OH * P::OW) + place] = sum;
  });
}

// A block gives the gradient of FILTERS filters for CHUNK channels, over one of PARTS shares of the batch.
template <class P> INLINE void weight(const u64* at) {
  typedef Patch<P> X;
  constexpr u32 TAPS = X::TAPS, DEPTH = P::CHUNK * TAPS, CHUNKS = (P::C + P::CHUNK - 1) / P::CHUNK;
  constexpr u32 PLACES = (P::ROWS * P::OW + 7) / 8 * 8, PITCH = (PLACES + 27) / 32 * 32 + 4;
  constexpr int TILES = (DEPTH + 8 * WARPS - 1) / (8 * WARPS);
  const u32 top = blockIdx.x % X::GROUPS * FILTERS, first = blockIdx.x / X::GROUPS % CHUNKS * P::CHUNK, part = blockIdx.x / X::GROUPS / CHUNKS;
  const u32 warp = threadIdx.x / 32, member = threadIdx.x % 4;
  u32* gradients = room + X::WORDS;
  u32 own[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u32 column = min((tile * WARPS + warp) * 8 + threadIdx.x % 32 / 4, DEPTH - 1);
    own[tile] = column / TAPS * X::PLANE + X::of_tap(column % TAPS);
  }
  float sums[TILES][2][4] = {};
#pragma unroll 1
  for (u32 item = P::N * part / P::PARTS * X::BANDS; item < P::N * (part + 1) / P::PARTS * X::BANDS; ++item) {
    const u32 image = item / X::BANDS, band = item % X::BANDS, places = X::places(band);
    const float* given = (const float*)at[1] + (image * P::F + top) * (P::OH * P::OW) + band * (P::ROWS * P::OW);
    __syncthreads();
    fill<FILTERS, PLACES, PITCH, P::OH * P::OW>(gradients, given, P::F - top, [&](u32 i) { return i < places ? i : OUTSIDE; },
                                                [](u32 i) { return i; });
    X::load((const float*)at[0] + image * (P::C * P::H * P::W), band, first);
    __syncthreads();
#pragma unroll 2
    for (u32 next = 0; next < places; next += 8) {
      // Past the last place, a pixel that is not finite must not meet the zero that stands for the gradient.
      const u32 place[] = {next + member, next + member + 4};
      multiply<P>(sums, [&](u32 row, int half) { return gradients[row * PITCH + place[half]]; },
                  [&](int tile, int half) { return place[half] < places ? room[own[tile] + X::of_place(place[half])] : 0; });
    }
  }
  float* result = (float*)at[2] + ((part * P::F + top) * P::C + first) * TAPS;
  store(sums, [&](u32 row, u32 column, float sum) {
    if (top + row < P::F && column < DEPTH && first + column / TAPS < P::C) result[row * (P::C * TAPS) + column] = sum;
  });
}
}  // namespace bands
