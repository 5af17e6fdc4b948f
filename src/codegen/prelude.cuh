// What every generated kernel may use. It includes no header, so NVRTC alone compiles it.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
#define INLINE static __device__ __forceinline__

// `key` is the complement of the least key of a failed check, or 0 if none has failed.
struct Latch { u64 key; i64 witness; u32 lock; };
template <int N> struct Args { Latch* latch; u64 at[N]; };

static __device__ __noinline__ void fail(Latch* latch, i64 key, i64 witness) {
  const u64 own = ~(u64)key;
  if (atomicMax(&latch->key, own) >= own) return;
  // The witness has to end up beside its own key, and no atomic is wide enough for both.
  while (atomicCAS(&latch->lock, 0u, 1u) != 0u) {
    if (*(volatile u64*)&latch->key != own) return;
  }
  __threadfence();
  if (*(volatile u64*)&latch->key == own) *(volatile i64*)&latch->witness = witness;
  __threadfence();
  atomicExch(&latch->lock, 0u);
}

INLINE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }
INLINE u16 to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
INLINE float from_f16(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u16 to_f16(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
template <class T> INLINE i64 to_i64(T x) { return x != x ? 0 : (i64)x; }

template <class T> INLINE T add(T a, T b) { return a + b; }
INLINE i64 add(i64 a, i64 b) { return (u64)a + (u64)b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T sign(T x) { return (T)((x > 0) - (x < 0)); }
template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> INLINE T rem(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE i64 rem(i64 a, i64 b) {
  if (b == 0 || b == -1) return 0;
  const i64 rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE i64 floor_div(i64 a, i64 b) {
  if (b == 0 || b == -1) return (u64)a * (u64)b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Philox 4x32-10, as in base/random.rs.
template <class T, int PRECISION> INLINE T uniform(i64 seed, i64 draw, i64 place) {
  u32 k0 = seed, k1 = (u64)seed >> 32, c0 = place, c1 = (u64)place >> 32, c2 = draw, c3 = (u64)draw >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 low = (u64)c0 * 0xD2511F53u, high = (u64)c2 * 0xCD9E8D57u;
    c0 = (u32)(high >> 32) ^ c1 ^ k0, c1 = high, c2 = (u32)(low >> 32) ^ c3 ^ k1, c3 = low;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return (T)(((u64)c0 << 32 | c1) >> (64 - PRECISION)) * ((T)1 / (T)(1ull << PRECISION));
}
