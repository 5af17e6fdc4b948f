// Random initial values. Each operation is that of base/draw.rs, in the same order, so the bits are the same.
namespace initial {
constexpr int TERMS = 11;

INLINE double log_series(double x) {
  const i64 power = (__double_as_longlong(x) - __double_as_longlong(0.70710678118654752440)) >> 52;
  const double m = __longlong_as_double((u64)__double_as_longlong(x) - ((u64)power << 52));
  const double s = (m - 1) / (m + 1);
  double sum = 0;
#pragma unroll
  for (int n = TERMS - 1; n >= 0; --n) sum = sum * (s * s) + 1.0 / (2 * n + 1);
  return (double)power * 0.69314718055994530942 + 2 * s * sum;
}

INLINE double cos_of_turns(double turns) {
  const double angle = 6.28318530717958647693 * (fabs(turns - 0.5) - 0.25);
  double sum = 1;
#pragma unroll
  for (int n = TERMS - 1; n >= 1; --n) sum = 1 - sum * (angle * angle * (1.0 / (2 * n * (2 * n + 1))));
  return angle * sum;
}

INLINE void fill(const DrawArgs& args) {
  const double offset = __longlong_as_double(args.offset), scale = __longlong_as_double(args.scale);
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += (u64)gridDim.x * blockDim.x) {
    double value;
    if (args.is_normal) {
      const double radius = sqrt(-2 * log_series(1 - uniform<double, 53>(args.seed, args.counter, 2 * i)));
      value = offset + scale * radius * cos_of_turns(uniform<double, 53>(args.seed, args.counter, 2 * i + 1));
    } else {
      value = offset + scale * uniform<double, 53>(args.seed, args.counter, i);
    }
    if (args.precision == 53) args.to.as<double>()[i] = value;
    else if (args.precision == 24) args.to.as<float>()[i] = (float)value;
    else args.to.as<u16>()[i] = args.precision == 11 ? to_f16((float)value) : to_bf16((float)value);
  }
}
}  // namespace initial
