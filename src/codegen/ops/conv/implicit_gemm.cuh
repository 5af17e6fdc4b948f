// Small TF32 convolutions as implicit GEMMs on tensor cores, in NCHW. There is no im2col matrix: a block keeps in shared
// memory the input pixels that its tile of output rows needs, with their padding, so the inner loop needs no bounds
// checks.
// `P` holds the sizes, as in `direct.cuh`. A tile has ROWS rows of the output, and takes CHANNELS of the input at a time.
namespace implicit_gemm {
constexpr u32 THREADS = 256, WARPS = THREADS / 32, FILTERS = 32;
extern __shared__ u32 shared_memory[];

constexpr u32 OUTSIDE = ~0u;

// Copies LINES lines of LEN elements, rounded to TF32. Element i of a line comes from `source(i)`, and goes to
// `target(i)`. It is zero if that source is OUTSIDE, or if its line is not among the first `lines`. A warp takes 32
// elements of 8 lines at a time.
template <u32 LINES, u32 LEN, u32 TO_PITCH, u32 FROM_PITCH, class Source, class Target>
INLINE void fill(u32* to, const float* from, u32 lines, Source source, Target target) {
  constexpr u32 ACROSS = (LEN + 31) / 32, PIECES = LINES / 8 * ACROSS, ITERATIONS = (PIECES + WARPS - 1) / WARPS;
  constexpr u32 ROUNDS = (ITERATIONS + 4) / 5, BATCH = (ITERATIONS + ROUNDS - 1) / ROUNDS;
#pragma unroll 1
  for (u32 first = threadIdx.x / 32; first < PIECES; first += BATCH * WARPS) {
    float values[BATCH][8];
#pragma unroll
    for (u32 step = 0; step < 2 * BATCH; ++step) {
      const u32 piece = first + step % BATCH * WARPS, line = piece / ACROSS * 8, i = piece % ACROSS * 32 + threadIdx.x % 32;
      const bool is_inside = piece < PIECES && i < LEN;
      const u32 offset = step < BATCH ? source(i) : target(i), valid_lines = is_inside && offset != OUTSIDE ? lines : 0;
#pragma unroll
      for (u32 j = 0; j < 8; ++j) {
        if (step < BATCH) values[step][j] = line + j < valid_lines ? (from + (line * FROM_PITCH + offset))[j * FROM_PITCH] : 0;
        else if (is_inside) (to + (line * TO_PITCH + offset))[j * TO_PITCH] = to_tf32(values[step - BATCH][j]);
      }
    }
  }
}

template <class P> struct InputTile {
  static constexpr u32 WINDOW = P::KH * P::KW, ROW_TILES = (P::OH + P::ROWS - 1) / P::ROWS, FILTER_TILES = (P::F + FILTERS - 1) / FILTERS;
  static constexpr u32 HEIGHT = (P::ROWS - 1) * P::SY + (P::KH - 1) * P::DY + 1, WIDTH = (P::OW - 1) * P::SX + (P::KW - 1) * P::DX + 1;
  // Neighbouring channels start 8 banks apart.
  static constexpr u32 PLANE = (HEIGHT * WIDTH + 23) / 32 * 32 + 8, WORDS = P::CHANNELS * PLANE;

  INLINE u32 tile_pixels(u32 row_tile) { return min(P::ROWS, P::OH - row_tile * P::ROWS) * P::OW; }
  INLINE u32 offset_of_pixel(u32 pixel) { return pixel / P::OW * (P::SY * WIDTH) + pixel % P::OW * P::SX; }
  INLINE u32 offset_of_element(u32 element) { return element / P::KW * (P::DY * WIDTH) + element % P::KW * P::DX; }

  // Loads CHANNELS channels from `first` on. A position before the image wraps around to a huge unsigned value.
  INLINE void load(const float* image, u32 row_tile, u32 first) {
    const auto source = [&](u32 i) {
      const u32 y = row_tile * (P::ROWS * P::SY) + i / WIDTH - P::PY, x = i % WIDTH - P::PX;
      return y < P::H && x < P::W ? y * P::W + x : OUTSIDE;
    };
    fill<P::CHANNELS, HEIGHT * WIDTH, PLANE, P::H * P::W>(shared_memory, image + first * (P::H * P::W), P::C - first, source, [](u32 i) { return i; });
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

// Calls `put(row, column, sum)` for a lane's sums. Tiles of 8 columns go to the warps round-robin.
template <int TILES, class Put> INLINE void store(const float (&sums)[TILES][2][4], Put put) {
#pragma unroll
  for (int each = 0; each < 8 * TILES; ++each) {
    const u32 row = each / 2 % 4 * 8 + threadIdx.x % 32 / 4, column = (each / 8 * WARPS + threadIdx.x / 32) * 8 + threadIdx.x % 4 * 2;
    put(row, column + each % 2, sums[each / 8][each / 4 % 2][each % 4]);
  }
}

// A block computes FILTERS channels of a tile of rows. The data gradient uses this too, with FLIPPED filters.
template <class P> INLINE void output(const ConvArgs& args) {
  typedef InputTile<P> X;
  constexpr u32 WINDOW = X::WINDOW, DEPTH = P::CHANNELS * WINDOW, PITCH = (DEPTH + 27) / 32 * 32 + 4;
  constexpr int TILES = (P::ROWS * P::OW + 8 * WARPS - 1) / (8 * WARPS);
  const u32 top = blockIdx.x % X::FILTER_TILES * FILTERS, row_tile = blockIdx.x / X::FILTER_TILES % X::ROW_TILES, image = blockIdx.x / X::FILTER_TILES / X::ROW_TILES;
  const u32 warp = threadIdx.x / 32, member = threadIdx.x % 4, tile_pixels = X::tile_pixels(row_tile);
  const float *pixels = (P::FLIPPED ? args.second : args.first).template as<float>() + image * (P::C * P::H * P::W);
  const float* weights = (P::FLIPPED ? args.first : args.second).template as<float>();
  u32* filters = shared_memory + X::WORDS;
  u32 offsets[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    offsets[tile] = member * X::PLANE + X::offset_of_pixel(min((tile * WARPS + warp) * 8 + threadIdx.x % 32 / 4, tile_pixels - 1));
  }
  float sums[TILES][2][4] = {};
#pragma unroll 1
  for (u32 first = 0; first < P::C; first += P::CHANNELS) {
    if (first > 0) __syncthreads();
    if constexpr (P::FLIPPED) {
      fill<P::CHANNELS, FILTERS * WINDOW, WINDOW, P::F * WINDOW>(filters, weights + (first * P::F + top) * WINDOW, P::C - first,
                                                        [&](u32 i) { return i < (P::F - top) * WINDOW ? i : OUTSIDE; },
                                                        [](u32 i) { return i / WINDOW * PITCH + WINDOW - 1 - i % WINDOW; });
    } else {
      fill<FILTERS, DEPTH, PITCH, P::C * WINDOW>(filters, weights + (top * P::C + first) * WINDOW, P::F - top,
                                               [&](u32 i) { return i < (P::C - first) * WINDOW ? i : OUTSIDE; }, [](u32 i) { return i; });
    }
    X::load(pixels, row_tile, first);
    __syncthreads();
#pragma unroll 1
    for (u32 c = 0; c < P::CHANNELS; c += 8) {
#pragma unroll
      for (u32 element = 0; element < WINDOW; ++element) {
        multiply<P>(sums, [&](u32 row, int half) { return filters[row * PITCH + (c + member + 4 * half) * WINDOW + element]; },
                    [&](int tile, int half) { return shared_memory[offsets[tile] + (c + 4 * half) * X::PLANE + X::offset_of_element(element)]; });
      }
    }
  }
  float* result = args.result.as<float>() + (image * P::F + top) * (P::OH * P::OW) + row_tile * (P::ROWS * P::OW);
  store(sums, [&](u32 row, u32 pixel, float sum) {
    if (top + row < P::F && pixel < tile_pixels) result[row * (P::OH * P::OW) + pixel] = sum;
  });
}

// A block computes the gradient of FILTERS filters for CHANNELS channels, over one of SPLITS parts of the batch's tiles
// (split-K).
template <class P> INLINE void weight(const ConvArgs& args) {
  typedef InputTile<P> X;
  constexpr u32 WINDOW = X::WINDOW, DEPTH = P::CHANNELS * WINDOW, CHANNEL_TILES = (P::C + P::CHANNELS - 1) / P::CHANNELS;
  constexpr u32 PIXELS = (P::ROWS * P::OW + 7) / 8 * 8, PITCH = (PIXELS + 27) / 32 * 32 + 4;
  constexpr int TILES = (DEPTH + 8 * WARPS - 1) / (8 * WARPS);
  const u32 top = blockIdx.x % X::FILTER_TILES * FILTERS, first = blockIdx.x / X::FILTER_TILES % CHANNEL_TILES * P::CHANNELS, split = blockIdx.x / X::FILTER_TILES / CHANNEL_TILES;
  const u32 warp = threadIdx.x / 32, member = threadIdx.x % 4;
  u32* gradients = shared_memory + X::WORDS;
  u32 offsets[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    const u32 column = min((tile * WARPS + warp) * 8 + threadIdx.x % 32 / 4, DEPTH - 1);
    offsets[tile] = column / WINDOW * X::PLANE + X::offset_of_element(column % WINDOW);
  }
  float sums[TILES][2][4] = {};
#pragma unroll 1
  for (u32 item = P::N * X::ROW_TILES * split / P::SPLITS; item < P::N * X::ROW_TILES * (split + 1) / P::SPLITS; ++item) {
    const u32 image = item / X::ROW_TILES, row_tile = item % X::ROW_TILES, tile_pixels = X::tile_pixels(row_tile);
    const float* gradient = args.second.as<float>() + (image * P::F + top) * (P::OH * P::OW) + row_tile * (P::ROWS * P::OW);
    __syncthreads();
    fill<FILTERS, PIXELS, PITCH, P::OH * P::OW>(gradients, gradient, P::F - top, [&](u32 i) { return i < tile_pixels ? i : OUTSIDE; },
                                                [](u32 i) { return i; });
    X::load(args.first.as<float>() + image * (P::C * P::H * P::W), row_tile, first);
    __syncthreads();
#pragma unroll 2
    for (u32 next = 0; next < tile_pixels; next += 8) {
      // Past the last pixel the gradient is zero. The input must be zero too, since 0 times a NaN or an infinity is
      // NaN.
      const u32 pixel[] = {next + member, next + member + 4};
      multiply<P>(sums, [&](u32 row, int half) { return gradients[row * PITCH + pixel[half]]; },
                  [&](int tile, int half) { return pixel[half] < tile_pixels ? shared_memory[offsets[tile] + X::offset_of_pixel(pixel[half])] : 0; });
    }
  }
  float* result = args.result.as<float>() + ((split * P::F + top) * P::C + first) * WINDOW;
  store(sums, [&](u32 row, u32 column, float sum) {
    if (top + row < P::F && column < DEPTH && first + column / WINDOW < P::C) result[row * (P::C * WINDOW) + column] = sum;
  });
}
}  // namespace implicit_gemm
