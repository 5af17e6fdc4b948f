// Convolutions with their channels last, as an implicit GEMM for each group. This file gathers its operands (im2col).
//
//   Pass     Rows           Columns            Depth
//   OUTPUT   output pixels  filters            taps x channels
//   INPUT    input pixels   channels           taps x filters
//   WEIGHT   filters        taps x channels    output pixels
//
// A tap is one position of the filter. A block computes ROWS x COLUMNS, over one of SPLITS shares of the depth. Its
// threads copy each STEP of the depth into shared memory, in chunks of 16 bytes, several steps ahead of the tensor cores.
// The sizes are named as in `direct.cuh`.
constexpr u32 THREADS = 128 * WARPGROUPS, ROWS = 64 * WARPGROUPS, DOWN = THREADS / 8;
// A panel has lines of 128 bytes. An operand with a contiguous depth is one panel, with a line for each row or column. Any
// other has a line for each term of the depth, and a panel for each STEP rows or columns.
constexpr u32 LINE_BYTES = 128, STEP = LINE_BYTES / sizeof(T), CHUNK = STEP / 8, PANEL_BYTES = STEP * LINE_BYTES;
constexpr u32 PANELS = (COLUMNS + STEP - 1) / STEP, LEFT_BYTES = ROWS * LINE_BYTES, STAGE_BYTES = LEFT_BYTES + PANELS * PANEL_BYTES;

// A stride divides the data gradient's pixels into phases. Each is a GEMM of its own, over the taps that reach it.
constexpr u32 PHASES_Y = PASS == INPUT ? SY : 1, PHASES_X = PASS == INPUT ? SX : 1;
constexpr u32 GRID_H = PASS == INPUT ? (H + SY - 1) / SY : OH, GRID_W = PASS == INPUT ? (W + SX - 1) / SX : OW;
constexpr u32 PIXELS = N * GRID_H * GRID_W, FILTER = KH * KW * C;
constexpr u32 ALL_ROWS = PASS == WEIGHT ? F : PIXELS, ALL_COLUMNS = PASS == OUTPUT ? F : PASS == INPUT ? C : FILTER;

typedef Strip<COLUMNS> Sums;

extern __shared__ __align__(1024) u8 memory[];

INLINE u32 shared_address() { return (u32)__cvta_generic_to_shared(memory); }
// A thread copies the same chunk of every DOWN-th line.
INLINE u32 first_line() { return threadIdx.x / 8; }
INLINE u32 own_chunk() { return threadIdx.x % 8 * CHUNK; }

// The chunks of a line are swizzled, so that those which the tensor cores read together lie in different banks.
INLINE u32 chunk_offset(u32 line, u32 chunk, bool has_contiguous_depth) {
  return line * LINE_BYTES + (chunk ^ (sizeof(T) == 2 || has_contiguous_depth ? line % 8 : line % 4 * 2)) * 16;
}

// Starts to copy a thread's chunk of its `i`-th line of a panel, or zeros unless it is `inside`.
template <bool THROUGH_L1, bool HAS_CONTIGUOUS_DEPTH> INLINE void copy(u32 panel, u32 i, const T* from, bool inside) {
  const u32 to = panel + i * DOWN * LINE_BYTES + chunk_offset(first_line(), threadIdx.x % 8, HAS_CONTIGUOUS_DEPTH);
  start_copy_if<THROUGH_L1>(to, from, inside);
}

// The taps along one axis: `count` of them, from `first` on. At grid position `i`, the `j`-th reads the source at
// `i * PACE + origin + j * SPACING`. A position before the image wraps around to a huge unsigned value.
template <u32 KERNEL, u32 STRIDE, u32 PADDING, u32 DILATION> struct Taps {
  static constexpr u32 PACE = PASS == INPUT ? 1 : STRIDE, SPACING = PASS == INPUT ? 0 - DILATION : DILATION;
  u32 first = 0, count = KERNEL, origin = 0 - PADDING;
  METHOD Taps(u32 phase) {
    if (PASS != INPUT) return;
    first = (phase + PADDING) % STRIDE, count = (KERNEL + STRIDE - 1 - first) / STRIDE, origin = (phase + PADDING) / STRIDE;
  }
};

struct Tile { u32 row, column, group, phase_y, phase_x, split; };

// The operands of the forward pass and of the data gradient.
struct PixelOperands {
  static constexpr u32 SOURCE_H = PASS == INPUT ? OH : H, SOURCE_W = PASS == INPUT ? OW : W, SOURCE_C = PASS == INPUT ? F : C;
  const T *source, *weights;
  Taps<KH, SY, PY, DY> down;
  Taps<KW, SX, PX, DX> across;
  u32 column, y[4], x[4], start[4];

  METHOD PixelOperands(const ConvArgs& args, Tile tile) : down(tile.phase_y), across(tile.phase_x), column(tile.column) {
    source = (PASS == INPUT ? args.second : args.first).as<T>() + tile.group * SOURCE_C;
    weights = (PASS == INPUT ? args.first : args.second).as<T>() + tile.group * (F * FILTER);
    EACH(i, 4) {
      const u32 pixel = min(tile.row + first_line() + i * DOWN, PIXELS - 1);
      y[i] = pixel / GRID_W % GRID_H * down.PACE + down.origin, x[i] = pixel % GRID_W * across.PACE + across.origin;
      start[i] = ((pixel / (GRID_W * GRID_H) * SOURCE_H + y[i]) * SOURCE_W + x[i]) * (G * SOURCE_C);
    }
  }

  METHOD u32 depth() const { return down.count * across.count * SOURCE_C; }
  METHOD bool has(u32 term) const { return SOURCE_C % STEP == 0 || term < depth(); }
  // A phase has one of two numbers of taps, so this divides only by constants.
  METHOD u32 tap_row(u32 tap) const {
    constexpr u32 MOST = (KW + PHASES_X - 1) / PHASES_X;
    return across.count == MOST ? tap / MOST : tap / (MOST > 1 ? MOST - 1 : 1);
  }

  METHOD void fetch(u32 stage, u32 step) const {
    const u32 term = step * STEP + own_chunk(), tap = term / SOURCE_C, row = tap_row(tap);
    const u32 dy = row * down.SPACING, dx = (tap - row * across.count) * across.SPACING;
    const u32 offset = (dy * SOURCE_W + dx) * (G * SOURCE_C) + term % SOURCE_C;
    EACH(i, 4) copy<CACHED, true>(stage, i, source + (start[i] + offset), has(term) && y[i] + dy < SOURCE_H && x[i] + dx < SOURCE_W);
    if (PASS == OUTPUT) {
      EACH(i, (COLUMNS + DOWN - 1) / DOWN) {
        const u32 line = first_line() + i * DOWN, filter = column + line;
        if (COLUMNS % DOWN != 0 && line >= COLUMNS) continue;
        copy<false, true>(stage + LEFT_BYTES, i, weights + (filter * FILTER + term), has(term) && (F % COLUMNS == 0 || filter < F));
      }
      return;
    }
    EACH(i, STEP / DOWN) {
      const u32 term = step * STEP + first_line() + i * DOWN, tap = term / F, row = tap_row(tap);
      const u32 element = (down.first + row * SY) * KW + across.first + (tap - row * across.count) * SX;
      EACH(panel, PANELS) {
        const u32 within = panel * STEP + own_chunk(), channel = column + within;
        if (COLUMNS % STEP != 0 && within >= COLUMNS) continue;
        const T* from = weights + (term % F * FILTER + element * C + channel);
        copy<false, false>(stage + LEFT_BYTES + panel * PANEL_BYTES, i, from, has(term) && (C % COLUMNS == 0 || channel < C));
      }
    }
  }
};

// The operands of the weight gradient.
struct FilterOperands {
  const T *image, *gradient;
  u32 filter, dy[PANELS], dx[PANELS], offset[PANELS];

  METHOD FilterOperands(const ConvArgs& args, Tile tile) {
    image = args.first.as<T>() + tile.group * C, gradient = args.second.as<T>() + tile.group * F;
    filter = tile.row + own_chunk();
    EACH(panel, PANELS) {
      const u32 column = min(tile.column + panel * STEP + own_chunk(), FILTER - CHUNK), tap = column / C;
      dy[panel] = tap / KW * DY - PY, dx[panel] = tap % KW * DX - PX;
      offset[panel] = (dy[panel] * W + dx[panel]) * (G * C) + column % C;
    }
  }

  METHOD u32 depth() const { return PIXELS; }

  METHOD void fetch(u32 stage, u32 step) const {
    EACH(i, STEP / DOWN) {
      const u32 pixel = step * STEP + first_line() + i * DOWN, y = pixel / OW % OH * SY, x = pixel % OW * SX;
      const u32 start = ((pixel / (OW * OH) * H + y) * W + x) * (G * C);
      const bool exists = PIXELS % STEP == 0 || pixel < PIXELS;
      EACH(panel, ROWS / STEP) {
        const u32 own = filter + panel * STEP;
        copy<false, false>(stage + panel * PANEL_BYTES, i, gradient + (pixel * (G * F) + own), exists && (F % ROWS == 0 || own < F));
      }
      EACH(panel, PANELS) {
        if (COLUMNS % STEP != 0 && panel * STEP + own_chunk() >= COLUMNS) continue;
        const bool inside = exists && y + dy[panel] < H && x + dx[panel] < W;
        copy<CACHED, false>(stage + LEFT_BYTES + panel * PANEL_BYTES, i, image + (start + offset[panel]), inside);
      }
    }
  }
};
