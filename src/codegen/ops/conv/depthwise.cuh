// Depthwise convolutions with their channels last, and with weights of KH x KW x G. The sizes are named as in `direct.cuh`.
//
// A thread takes VECTOR channels of a strip of STRIP neighbouring pixels. For each row of the filter it loads the pixels that
// the strip reads once, and uses each for several taps. LANES neighbouring threads take neighbouring channels, and the next ones
// the row below, so the L1 cache serves the other rows of the filter.
constexpr u32 CHANNELS = G, VECTORS = CHANNELS / VECTOR, BUNDLES = (VECTORS + LANES - 1) / LANES;
// The image that the filter slides over, and the one that has the strips.
constexpr u32 SOURCE_H = PASS == INPUT ? OH : H, SOURCE_W = PASS == INPUT ? OW : W;
constexpr u32 TARGET_H = PASS == INPUT ? H : OH, TARGET_W = PASS == INPUT ? W : OW, STRIPS = (TARGET_W + STRIP - 1) / STRIP;
typedef Vec<T, VECTOR> Pixel;
typedef Vec<float, VECTOR> Floats;

// The data gradient's strips are a multiple of its stride long, so that all use the same taps. They read up to BEFORE pixels
// to the left of the one that their first pixel has under the first tap.
constexpr u32 BEFORE = PASS == INPUT ? (KW - 1) * DX / SX : 0;
constexpr u32 SPAN = PASS == INPUT ? BEFORE + (STRIP - 1 + PX % SX) / SX + 1 : (STRIP - 1) * SX + (KW - 1) * DX + 1;

// Which of the SPAN pixels the strip's pixel `i` reads under the tap `kx`, or SPAN if it reads none.
INLINE constexpr u32 reads(u32 i, u32 kx) {
  if (PASS != INPUT) return i * SX + kx * DX;
  const u32 shifted = (BEFORE + 1) * SX + i + PX % SX - kx * DX;
  return shifted % SX == 0 ? shifted / SX - 1 : SPAN;
}

INLINE Floats load(const T* from, bool inside) {
  Pixel pixel = {};
  if (inside) pixel = *(const Pixel*)from;
  Floats floats;
  EACH(v, VECTOR) floats.at[v] = widen(pixel.at[v]);
  return floats;
}

INLINE void store(T* to, Floats floats) {
  Pixel pixel;
  EACH(v, VECTOR) pixel.at[v] = narrow(floats.at[v]);
  *(Pixel*)to = pixel;
}

INLINE void add_product(Floats& sum, Floats a, Floats b) { EACH(v, VECTOR) sum.at[v] = fma(a.at[v], b.at[v], sum.at[v]); }

// What a strip reads of row `y`, with zeros outside. A position before the image wraps around to a huge unsigned value.
INLINE void load_span(Floats (&span)[SPAN], const T* channel, u32 image, u32 y, u32 strip) {
  const u32 left = PASS == INPUT ? strip * (STRIP / SX) + PX / SX - BEFORE : strip * (STRIP * SX) - PX;
  const T* row = channel + (image * SOURCE_H + y) * (SOURCE_W * CHANNELS) + (i64)(int)left * CHANNELS;
  EACH(i, SPAN) span[i] = load(row + i * CHANNELS, y < SOURCE_H && left + i < SOURCE_W);
}

// The forward pass, or the data gradient.
INLINE void convolve(const ConvArgs& args) {
  const u32 id = blockIdx.x * THREADS + threadIdx.x, y = id / LANES % TARGET_H, rest = id / LANES / TARGET_H;
  const u32 channel = (rest % BUNDLES * LANES + id % LANES) * VECTOR, strip = rest / BUNDLES % STRIPS, image = rest / BUNDLES / STRIPS;
  if (image >= N || (VECTORS % LANES != 0 && channel >= CHANNELS)) return;
  const T* source = (PASS == INPUT ? args.second : args.first).as<T>() + channel;
  const T* weights = (PASS == INPUT ? args.first : args.second).as<T>() + channel;
  // Without a dilation, the data gradient's taps that reach a row lie a stride apart.
  constexpr u32 PACE = PASS == INPUT && DY == 1 ? SY : 1;
  Floats sums[STRIP] = {};
#pragma unroll UNROLL
  for (u32 tap = 0; tap < (KH + PACE - 1) / PACE; ++tap) {
    const u32 ky = tap * PACE + (y + PY) % PACE, above = y + PY - ky * DY;
    const bool reaches = PASS != INPUT || (ky < KH && y + PY >= ky * DY && above % SY == 0);
    Floats span[SPAN];
    load_span(span, source, image, PASS != INPUT ? y * SY + ky * DY - PY : reaches ? above / SY : SOURCE_H, strip);
    EACH(kx, KW) {
      const Floats weight = load(weights + (ky * KW + kx) * CHANNELS, reaches);
      EACH(i, STRIP) if (reads(i, kx) < SPAN) add_product(sums[i], weight, span[reads(i, kx)]);
    }
  }
  T* result = args.result.as<T>() + (((image * TARGET_H + y) * TARGET_W + strip * STRIP) * CHANNELS + channel);
  EACH(i, STRIP) if (TARGET_W % STRIP == 0 || strip * STRIP + i < TARGET_W) store(result + i * CHANNELS, sums[i]);
}

// A thread sums the gradient of one row of the filter. A block has several such threads for each, which take the strips of
// one of SPLITS shares in turn.
INLINE void weight_gradient(const ConvArgs& args) {
  constexpr u32 WORKERS = PASS == WEIGHT ? THREADS / (LANES * KH) : 1, ITEMS = N * STRIPS * OH;
  const u32 ky = threadIdx.x / LANES % KH, worker = threadIdx.x / (LANES * KH), split = blockIdx.x / BUNDLES;
  const u32 own = (blockIdx.x % BUNDLES * LANES + threadIdx.x % LANES) * VECTOR, channel = min(own, CHANNELS - VECTOR);
  Floats sums[KW] = {};
#pragma unroll 1
  for (u32 item = (u64)ITEMS * split / SPLITS + worker; item < (u64)ITEMS * (split + 1) / SPLITS; item += WORKERS) {
    const u32 y = item % OH, strip = item / OH % STRIPS, image = item / OH / STRIPS;
    const T* gradients = args.second.as<T>() + (((image * OH + y) * OW + strip * STRIP) * CHANNELS + channel);
    const auto exists = [&](u32 i) { return OW % STRIP == 0 || strip * STRIP + i < OW; };
    Floats span[SPAN], gradient[STRIP];
    load_span(span, args.first.as<T>() + channel, image, y * SY + ky * DY - PY, strip);
    EACH(i, STRIP) gradient[i] = load(gradients + i * CHANNELS, exists(i));
    // A zero past the last pixel would still pass on a NaN or an infinity.
    EACH(i, STRIP) if (exists(i)) EACH(kx, KW) add_product(sums[kx], gradient[i], span[i * SX + kx * DX]);
  }
  __shared__ Floats partial[2][THREADS];
  EACH(kx, KW) {
    partial[kx % 2][threadIdx.x] = sums[kx];
    __syncthreads();
    if (worker != kx % WORKERS || own >= CHANNELS) continue;
    Floats total = {};
#pragma unroll 4
    for (u32 other = 0; other < WORKERS; ++other) EACH(v, VECTOR) total.at[v] += partial[kx % 2][other * LANES * KH + threadIdx.x % (LANES * KH)].at[v];
    const u64 position = ((u64)split * (KH * KW) + ky * KW + kx) * CHANNELS + channel;
    if (SPLITS > 1) args.result.as<Floats>()[position / VECTOR] = total;
    else store(args.result.as<T>() + position, total);
  }
}
