// Random initial values. Each operation is that of base/draw.rs, in the same order, so the bits are the same.
namespace initial {
constexpr int TERMS = 11;
constexpr u64 ATTEMPT_STRIDE = 2ull << 40;
enum Distribution { UNIFORM, NORMAL, TRUNCATED_WIDE, TRUNCATED_NARROW, TRUNCATED_TAIL };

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

INLINE double unit(const DrawArgs& args, u64 position) { return uniform<double, 53>(args.seed, args.counter, position); }

INLINE double draw(const DrawArgs& args, u64 i) {
  const double offset = __longlong_as_double(args.offset), scale = __longlong_as_double(args.scale);
  if (args.distribution == UNIFORM) return offset + scale * unit(args, i);
  const double low = __longlong_as_double(args.low), high = __longlong_as_double(args.high);
  const double start = __longlong_as_double(args.start), width = __longlong_as_double(args.width);
  for (u64 position = 2 * i;; position += ATTEMPT_STRIDE) {
    const double first = unit(args, position), second = unit(args, position + 1);
    const double logarithm = log_series(1 - first);
    if (args.distribution <= TRUNCATED_WIDE) {
      const double value = offset + scale * sqrt(-2 * logarithm) * cos_of_turns(second);
      if (args.distribution == NORMAL || (low <= value && value <= high)) return value;
      continue;
    }
    double x, cost;
    if (args.distribution == TRUNCATED_NARROW) {
      x = width * first;
      const double from_peak = x + fmin(start, 0.0);
      cost = from_peak * (fmax(start, 0.0) + 0.5 * from_peak);
    } else {
      const double mean = 1 / (0.5 * start + sqrt(0.25 * start * start + 1));
      x = -mean * logarithm;
      cost = 0.5 * (x - mean) * (x - mean);
    }
    const double value = offset + scale * x;
    if (x <= width && cost <= -log_series(1 - second)) return value < low ? low : value > high ? high : value;
  }
}

INLINE void fill(const DrawArgs& args) {
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += (u64)gridDim.x * blockDim.x) {
    const double value = draw(args, i);
    if (args.precision == 53) args.to.as<double>()[i] = value;
    else if (args.precision == 24) args.to.as<float>()[i] = (float)value;
    else args.to.as<u16>()[i] = args.precision == 11 ? to_f16((float)value) : to_bf16((float)value);
  }
}
}  // namespace initial
