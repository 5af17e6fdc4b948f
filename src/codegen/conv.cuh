// Direct convolutions, for filters with few weights and for whatever cuDNN cannot do. `P` holds the sizes.
namespace conv {
constexpr u32 THREADS = 256;

// The position along one axis that a tap reads. It wraps around to a huge one before the image.
template <class P> INLINE typename P::Index row(typename P::Index y, u32 tap) { return y * P::SY + tap * P::DY - P::PY; }
template <class P> INLINE typename P::Index column(typename P::Index x, u32 tap) { return x * P::SX + tap * P::DX - P::PX; }

// A thread gives one place of the output for BLOCK filters of a group.
template <class P> INLINE void output(const u64* at) {
  typedef typename P::Index I;
  constexpr I PLACES = P::OH * P::OW, DEPTH = P::C * P::KH * P::KW, BLOCKS = P::F / P::BLOCK;
  const I id = (I)blockIdx.x * THREADS + threadIdx.x;
  if (id >= P::N * P::G * BLOCKS * PLACES) return;
  const I place = id % PLACES, block = id / PLACES, image = block / BLOCKS;
  const auto* pixels = (const typename P::T*)at[0] + image * (P::C * P::H * P::W);
  const auto* weights = (const typename P::T*)at[1] + block % (P::G * BLOCKS) * (P::BLOCK * DEPTH);
  typename P::Wide sums[P::BLOCK] = {};
#pragma unroll P::UNROLL
  for (I tap = 0; tap < DEPTH; ++tap) {
    const I y = row<P>(place / P::OW, tap / P::KW % P::KH), x = column<P>(place % P::OW, tap % P::KW);
    const auto pixel = y < P::H && x < P::W ? P::load(pixels[(tap / (P::KH * P::KW) * P::H + y) * P::W + x]) : 0;
#pragma unroll
    for (u32 f = 0; f < P::BLOCK; ++f) sums[f] = fma(pixel, P::load(weights[f * DEPTH + tap]), sums[f]);
  }
#pragma unroll
  for (u32 f = 0; f < P::BLOCK; ++f) ((typename P::T*)at[2])[(block * P::BLOCK + f) * PLACES + place] = P::store(sums[f]);
}

// A thread gives one element of the input's gradient.
template <class P> INLINE void input(const u64* at) {
  typedef typename P::Index I;
  constexpr I TAPS = P::KH * P::KW;
  const I id = (I)blockIdx.x * THREADS + threadIdx.x;
  if (id >= P::N * P::G * P::C * P::H * P::W) return;
  const I channel = id / (P::H * P::W) % P::C, image = id / (P::C * P::H * P::W);
  const auto* weights = (const typename P::T*)at[0] + (image % P::G * P::F * P::C + channel) * TAPS;
  const auto* gradient = (const typename P::T*)at[1] + image * (P::F * P::OH * P::OW);
  typename P::Wide sum = 0;
#pragma unroll P::UNROLL
  for (I tap = 0; tap < TAPS; ++tap) {
    const I down = id / P::W % P::H + P::PY, across = id % P::W + P::PX;
    const I above = tap / P::KW * P::DY, left = tap % P::KW * P::DX;
    const I y = (down - above) / P::SY, x = (across - left) / P::SX;
    if (down < above || across < left || y >= P::OH || x >= P::OW) continue;
    if (y * P::SY + above != down || x * P::SX + left != across) continue;
#pragma unroll 4
    for (I f = 0; f < P::F; ++f) {
      sum = fma(P::load(gradient[(f * P::OH + y) * P::OW + x]), P::load(weights[f * P::C * TAPS + tap]), sum);
    }
  }
  ((typename P::T*)at[2])[id] = P::store(sum);
}

// A block gives the gradient of BLOCK neighbouring taps of one filter and channel, over one of PARTS shares of the batch.
template <class P> INLINE void weight(const u64* at) {
  typedef typename P::Index I;
  constexpr I PLACES = P::OH * P::OW, TAPS = P::KH * P::KW, BLOCKS = TAPS / P::BLOCK, PAIRS = P::G * P::F * P::C;
  const I first = blockIdx.x % BLOCKS * P::BLOCK, pair = blockIdx.x / BLOCKS % PAIRS, part = blockIdx.x / BLOCKS / PAIRS;
  const I filter = pair / P::C, channel = filter / P::F * P::C + pair % P::C;
  const I begin = (u64)P::N * part / P::PARTS * PLACES, end = (u64)P::N * (part + 1) / P::PARTS * PLACES;
  typename P::Wide sums[P::BLOCK] = {};
#pragma unroll 2
  for (I each = begin + threadIdx.x; each < end; each += THREADS) {
    const I sample = each / PLACES, place = each % PLACES;
    const auto* pixels = (const typename P::T*)at[0] + (sample * P::G * P::C + channel) * (P::H * P::W);
    const auto gradient = P::load(((const typename P::T*)at[1])[(sample * P::G * P::F + filter) * PLACES + place]);
#pragma unroll
    for (u32 tap = 0; tap < P::BLOCK; ++tap) {
      const I y = row<P>(place / P::OW, (first + tap) / P::KW), x = column<P>(place % P::OW, (first + tap) % P::KW);
      sums[tap] = fma(gradient, y < P::H && x < P::W ? P::load(pixels[y * P::W + x]) : 0, sums[tap]);
    }
  }
  __shared__ typename P::Wide shares[THREADS / 32][P::BLOCK];
#pragma unroll
  for (u32 tap = 0; tap < P::BLOCK; ++tap) {
    for (u32 lane = 1; lane < 32; lane *= 2) sums[tap] += __shfl_xor_sync(~0u, sums[tap], lane);
    if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32][tap] = sums[tap];
  }
  __syncthreads();
  if (threadIdx.x >= P::BLOCK) return;
  typename P::Wide total = 0;
  for (u32 warp = 0; warp < THREADS / 32; ++warp) total += shares[warp][threadIdx.x];
  const u64 position = ((u64)part * PAIRS + pair) * TAPS + first + threadIdx.x;
  if constexpr (P::PARTS > 1) ((typename P::Wide*)at[2])[position] = total;
  else ((typename P::T*)at[2])[position] = P::store(total);
}
}  // namespace conv
