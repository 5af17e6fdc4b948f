// What every generated kernel may use. It includes no header, so NVRTC alone compiles it.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
#define INLINE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define EACH(index, count) _Pragma("unroll") for (u32 index = 0; index < (count); ++index)

// `key` is the complement of the least key of a failed check, or 0 if none has failed.
struct Latch { u64 key; i64 witness; u32 lock; };
// The one parameter of a kernel. `Args` is a struct of named arguments, or an array.
template <class Args> struct Params { Latch* latch; Args args; };
// A named argument that is the address of memory: one that the kernel only reads, and one that it may write.
struct In { u64 address; template <class T> METHOD const T* as() const { return (const T*)address; } };
struct Out { u64 address; template <class T> METHOD T* as() const { return (T*)address; } };
// Neighbouring elements, which are loaded or stored at once.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec { T at[N]; };
// What TMA knows of a matrix. A kernel that uses it has these as a second parameter.
struct alignas(64) TensorMap { u64 words[16]; };

// Programmatic dependent launch (PDL): waits for the kernel before, if that may still be running, and only then lets the
// next one start.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}
// Lets the next kernel start at once.
INLINE void pdl_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }
#if __CUDA_ARCH__ >= 800
// Copies 4, 8 or 16 bytes from global to shared memory. The thread can read them after `finish_copies`.
template <int BYTES> INLINE void start_copy(void* to, const void* from) {
  const u32 address = __cvta_generic_to_shared(to);
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(address), "l"(from), "n"(BYTES) : "memory");
}
// The same for 16 bytes at a shared address, which become zeros unless `inside`.
template <bool THROUGH_L1 = false> INLINE void start_copy_if(u32 to, const void* from, bool inside) {
  const u32 bytes = inside ? 16 : 0;
  if (THROUGH_L1) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(bytes) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

// Records a failed check, unless one with a lower key has failed.
static __device__ __noinline__ void fail(Latch* latch, i64 key, i64 witness) {
  const u64 own = ~(u64)key;
  if (atomicMax(&latch->key, own) >= own) return;
  // The witness (the offending value) must match the key. No atomic is wide enough for both, so this takes a lock.
  while (atomicCAS(&latch->lock, 0u, 1u) != 0u) {
    if (*(volatile u64*)&latch->key != own) return;
  }
  __threadfence();
  if (*(volatile u64*)&latch->key == own) *(volatile i64*)&latch->witness = witness;
  __threadfence();
  atomicExch(&latch->lock, 0u);
}

INLINE void report(const Latch* latch, u64* status) { status[0] = latch->key, status[1] = latch->witness; }

INLINE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }
INLINE float round_bf16(float x) {
  u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
#else
  bits = x != x ? 0x7fff0000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
#endif
  return __uint_as_float(bits);
}
INLINE u16 to_bf16(float x) { return __float_as_uint(round_bf16(x)) >> 16; }
INLINE float from_f16(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
INLINE u16 to_f16(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
template <bool BF16> INLINE u32 to_16_bit_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ < 800
  pair = BF16 ? to_bf16(low) | (u32)to_bf16(high) << 16 : to_f16(low) | (u32)to_f16(high) << 16;
#else
  if (BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}
template <int N> INLINE Vec<u32, N / 2> to_bf16_pairs(const Vec<float, N>& x) {
  Vec<u32, N / 2> rounded;
  EACH(pair, N / 2) rounded.at[pair] = to_16_bit_pair<true>(x.at[2 * pair], x.at[2 * pair + 1]);
  return rounded;
}
// Tensor cores would drop the low bits of an f32 rather than round them.
INLINE u32 to_tf32(float x) {
  u32 bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return bits;
}
template <class T> INLINE i64 to_i64(T x) { return x != x ? 0 : (i64)x; }

template <class T> INLINE T add(T a, T b) { return a + b; }
INLINE i64 add(i64 a, i64 b) { return (u64)a + (u64)b; }
template <class T> INLINE T maximum(T a, T b) { return a > b || a != a ? a : b; }
// For a reduction, whose order decides between 0 and -0 anyway.
template <class T> INLINE T larger(T a, T b) { return maximum(a, b); }
#if __CUDA_ARCH__ >= 800
INLINE float larger(float a, float b) { asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b)); return a; }
#endif
template <class T> INLINE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> INLINE T sign(T x) { return (T)((x > 0) - (x < 0)); }
INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }
// The divisor is at least 1, so the hardware's reciprocal is within one unit in the last place.
INLINE float sigmoid(float x) { asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + exp(-x))); return x; }
// `Unary::approximation_error` bounds these three. The polynomial is a minimax fit of log2(erfc), and falls for ever.
INLINE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); return x; }
INLINE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
INLINE float fast_sigmoid(float x) { asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + fast_exp(-x))); return x; }
INLINE float fast_erf_plus_one(float x) {
  const float a = fabs(x), high = fma(fma(-0.0026093584f, a, 0.0284325965f), a, -0.14736706f);
  const float tail = fast_exp2(fma(fma(high, a, -0.919046104f), a, -1.62782514f) * a);
  return x < 0 ? tail : 2 - tail;
}
// CUDA does not promise that its `log2` and `log10` are exact at the powers of their base. These are.
template <class T> INLINE T binary_log(T x) {
  const T y = log2(x), whole = rint(y);
  return x == ldexp((T)1, (int)whole) ? whole : y;
}
INLINE double decimal_log(double x) {
  const double y = log10(x), whole = rint(y), power = rint(exp10(fabs(whole)));
  return fabs(whole) <= 308 ? whole + log10(whole < 0 ? x * power : x / power) : y;
}
INLINE float decimal_log(float x) { return log10((double)x); }
// In f32, CUDA's `lgamma` loses most of its digits near its negative zeros.
template <class T> INLINE T log_gamma(T x) { return x > 0 ? lgamma(x) : (T)lgamma((double)x); }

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
INLINE u64 random_bits(i64 seed, i64 counter, i64 position) {
  u32 k0 = seed, k1 = (u64)seed >> 32, c0 = position, c1 = (u64)position >> 32, c2 = counter, c3 = (u64)counter >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u32 low = __umulhi(c0, 0xD2511F53u), high = __umulhi(c2, 0xCD9E8D57u), first = c0;
    c0 = high ^ c1 ^ k0, c1 = c2 * 0xCD9E8D57u, c2 = low ^ c3 ^ k1, c3 = first * 0xD2511F53u;
    k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
  }
  return (u64)c0 << 32 | c1;
}
template <class T, int PRECISION> INLINE T uniform(i64 seed, i64 counter, i64 position) {
  return (T)(random_bits(seed, counter, position) >> (64 - PRECISION)) * ((T)1 / (T)(1ull << PRECISION));
}
// The bits become the end of the significand of a power of two, which spares a conversion.
template <int PRECISION> INLINE float packed_uniform(i64 seed, i64 counter, i64 position, u32 shift) {
  u32 bits = (u32)(random_bits(seed, counter, position) >> shift) & ((1 << PRECISION) - 1);
  return __uint_as_float((150 - PRECISION) << 23 | bits) - (float)(1 << (23 - PRECISION));
}
