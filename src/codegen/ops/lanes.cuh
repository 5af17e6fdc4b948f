// Shared by the templates that work on lanes. They see a tensor as OUTER x LEN x INNER, and work along its middle axis.
constexpr u32 THREADS = 256, WARPS = THREADS / 32;

template <u64 LEN, u64 INNER> INLINE u64 lane_start(u64 lane) { return lane / INNER * LEN * INNER + lane % INNER; }
INLINE constexpr u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

// A running sum. With LONG, the error of a float's does not grow with the number of terms.
template <class T, bool LONG = true> struct RunningSum {
  T sum = 0;
  METHOD void include(T term) { sum = add(sum, term); }
  METHOD T total() const { return sum; }
};
template <> struct RunningSum<float, true> {
  double sum = 0;
  METHOD void include(float term) { sum += term; }
  METHOD float total() const { return sum; }
};
// It keeps what each addition rounds away, by Knuth's two-sum.
template <> struct RunningSum<double, true> {
  double sum = 0, lost = 0;
  METHOD void include(double term) {
    const double next = sum + term, added = next - sum;
    lost += (sum - (next - added)) + (term - added), sum = next;
  }
  METHOD double total() const { return isfinite(lost) ? sum + lost : sum; }
};
