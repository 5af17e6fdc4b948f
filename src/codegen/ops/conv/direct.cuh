// Direct convolutions, for filters with few weights and for whatever cuDNN cannot do.
//
// `P` holds the sizes: N samples and G groups; C channels and F filters in a group; an input of H x W, a filter of KH x KW
// and an output of OH x OW; and the stride S, padding P and dilation D, each along Y and X.
namespace direct {
constexpr u32 THREADS = 256;

// The position along one axis that a filter element reads. One before the image wraps around to a huge unsigned value.
template <class P> INLINE typename P::Index row(typename P::Index y, u32 element) { return y * P::SY + element * P::DY - P::PY; }
template <class P> INLINE typename P::Index column(typename P::Index x, u32 element) { return x * P::SX + element * P::DX - P::PX; }

// How far apart the channels and the pixels of an image or a filter lie, with CHANNELS_LAST or without.
template <class P, u64 CHANNELS, u64 PIXELS> struct Strides {
  static constexpr typename P::Index ALL = CHANNELS * PIXELS, CHANNEL = P::CHANNELS_LAST ? 1 : PIXELS, PIXEL = P::CHANNELS_LAST ? CHANNELS : 1;
  // Where a channel starts. The channels of all images or filters are numbered in a row.
  INLINE typename P::Index start(typename P::Index channel) {
    return P::CHANNELS_LAST ? channel / CHANNELS * ALL + channel % CHANNELS : channel * CHANNEL;
  }
};
template <class P> using Input = Strides<P, P::G * P::C, P::H * P::W>;
template <class P> using Filter = Strides<P, P::C, P::KH * P::KW>;
template <class P> using Output = Strides<P, P::G * P::F, P::OH * P::OW>;

// A thread computes one pixel of the output for BLOCK filters of a group.
template <class P> INLINE void output(const ConvArgs& args) {
  typedef typename P::Index I;
  constexpr I PIXELS = P::OH * P::OW, DEPTH = P::C * P::KH * P::KW, BLOCKS = P::F / P::BLOCK;
  const I id = (I)blockIdx.x * THREADS + threadIdx.x;
  if (id >= P::N * P::G * BLOCKS * PIXELS) return;
  const I pixel_number = id % PIXELS, block = id / PIXELS, image = block / BLOCKS;
  const auto* pixels = args.first.as<typename P::T>() + Input<P>::start(image * P::C);
  const auto* weights = args.second.as<typename P::T>() + block % (P::G * BLOCKS) * (P::BLOCK * DEPTH);
  typename P::Wide sums[P::BLOCK] = {};
#pragma unroll P::UNROLL
  for (I element = 0; element < DEPTH; ++element) {
    const I y = row<P>(pixel_number / P::OW, element / P::KW % P::KH), x = column<P>(pixel_number % P::OW, element % P::KW);
    const I channel = element / (P::KH * P::KW), within = channel * Filter<P>::CHANNEL + element % (P::KH * P::KW) * Filter<P>::PIXEL;
    const auto pixel = y < P::H && x < P::W ? P::load(pixels[channel * Input<P>::CHANNEL + (y * P::W + x) * Input<P>::PIXEL]) : 0;
#pragma unroll
    for (u32 f = 0; f < P::BLOCK; ++f) sums[f] = fma(pixel, P::load(weights[f * DEPTH + within]), sums[f]);
  }
#pragma unroll
  for (u32 f = 0; f < P::BLOCK; ++f) {
    args.result.as<typename P::T>()[Output<P>::start(block * P::BLOCK + f) + pixel_number * Output<P>::PIXEL] = P::store(sums[f]);
  }
}

// A thread computes one element of the input's gradient.
template <class P> INLINE void input(const ConvArgs& args) {
  typedef typename P::Index I;
  constexpr I WINDOW = P::KH * P::KW;
  const I id = (I)blockIdx.x * THREADS + threadIdx.x;
  if (id >= P::N * P::G * P::C * P::H * P::W) return;
  const I channel = id / (P::H * P::W) % P::C, image = id / (P::C * P::H * P::W);
  const auto* weights = args.first.as<typename P::T>() + Filter<P>::start(image % P::G * P::F * P::C + channel);
  const auto* gradient = args.second.as<typename P::T>() + Output<P>::start(image * P::F);
  typename P::Wide sum = 0;
#pragma unroll P::UNROLL
  for (I element = 0; element < WINDOW; ++element) {
    const I down = id / P::W % P::H + P::PY, across = id % P::W + P::PX;
    const I above = element / P::KW * P::DY, left = element % P::KW * P::DX;
    const I y = (down - above) / P::SY, x = (across - left) / P::SX;
    if (down < above || across < left || y >= P::OH || x >= P::OW) continue;
    if (y * P::SY + above != down || x * P::SX + left != across) continue;
#pragma unroll 4
    for (I f = 0; f < P::F; ++f) {
      const auto term = P::load(gradient[f * Output<P>::CHANNEL + (y * P::OW + x) * Output<P>::PIXEL]);
      sum = fma(term, P::load(weights[f * Filter<P>::ALL + element * Filter<P>::PIXEL]), sum);
    }
  }
  args.result.as<typename P::T>()[Input<P>::start(id / (P::H * P::W)) + id % (P::H * P::W) * Input<P>::PIXEL] = P::store(sum);
}

// A block computes the gradient of BLOCK neighbouring elements of one filter and channel, over one of SPLITS parts of
// the batch (split-K).
template <class P> INLINE void weight(const ConvArgs& args) {
  typedef typename P::Index I;
  constexpr I PIXELS = P::OH * P::OW, WINDOW = P::KH * P::KW, BLOCKS = WINDOW / P::BLOCK, PAIRS = P::G * P::F * P::C;
  const I first = blockIdx.x % BLOCKS * P::BLOCK, pair = blockIdx.x / BLOCKS % PAIRS, split = blockIdx.x / BLOCKS / PAIRS;
  const I filter = pair / P::C, channel = filter / P::F * P::C + pair % P::C;
  const I begin = (u64)P::N * split / P::SPLITS * PIXELS, end = (u64)P::N * (split + 1) / P::SPLITS * PIXELS;
  typename P::Wide sums[P::BLOCK] = {};
#pragma unroll 2
  for (I i = begin + threadIdx.x; i < end; i += THREADS) {
    const I sample = i / PIXELS, pixel_number = i % PIXELS;
    const auto* pixels = args.first.as<typename P::T>() + Input<P>::start(sample * P::G * P::C + channel);
    const auto gradient = P::load(args.second.as<typename P::T>()[Output<P>::start(sample * P::G * P::F + filter) + pixel_number * Output<P>::PIXEL]);
#pragma unroll
    for (u32 element = 0; element < P::BLOCK; ++element) {
      const I y = row<P>(pixel_number / P::OW, (first + element) / P::KW), x = column<P>(pixel_number % P::OW, (first + element) % P::KW);
      sums[element] = fma(gradient, y < P::H && x < P::W ? P::load(pixels[(y * P::W + x) * Input<P>::PIXEL]) : 0, sums[element]);
    }
  }
  __shared__ typename P::Wide partial[THREADS / 32][P::BLOCK];
#pragma unroll
  for (u32 element = 0; element < P::BLOCK; ++element) {
    for (u32 lane = 1; lane < 32; lane *= 2) sums[element] += __shfl_xor_sync(~0u, sums[element], lane);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][element] = sums[element];
  }
  __syncthreads();
  if (threadIdx.x >= P::BLOCK) return;
  typename P::Wide total = 0;
  for (u32 warp = 0; warp < THREADS / 32; ++warp) total += partial[warp][threadIdx.x];
  const u64 position = (u64)split * PAIRS * WINDOW + Filter<P>::start(pair) + (first + threadIdx.x) * Filter<P>::PIXEL;
  if constexpr (P::SPLITS > 1) args.result.as<typename P::Wide>()[position] = total;
  else args.result.as<typename P::T>()[position] = P::store(total);
}
}  // namespace direct
