// Shared by the templates that work on lanes. They see a tensor as OUTER x LEN x INNER, and work along its middle axis.
constexpr u32 THREADS = 256, WARPS = THREADS / 32;

template <u64 LEN, u64 INNER> INLINE u64 lane_start(u64 lane) { return lane / INNER * LEN * INNER + lane % INNER; }
INLINE constexpr u64 smaller(u64 a, u64 b) { return a < b ? a : b; }

// As `Fold` in graph/coarse/fold.rs.
constexpr u32 SUM = 0, PROD = 1, MAX = 2;

template <class T> INLINE T product(T a, T b) { return a * b; }
INLINE i64 product(i64 a, i64 b) { return (u64)a * (u64)b; }
template <u32 FOLD, class T> INLINE T fold(T a, T b) { return FOLD == SUM ? add(a, b) : FOLD == PROD ? product(a, b) : maximum(a, b); }

template <class T> INLINE T lowest(T) { return __int_as_float(0xff800000); }
INLINE i64 lowest(i64) { return 1ull << 63; }
template <class T, u32 FOLD> INLINE T identity() { return FOLD == MAX ? lowest(T()) : T(FOLD == PROD); }

// A running fold. With LONG, the error of a float's sum does not grow with the number of terms.
template <class T, u32 FOLD, bool LONG = true> struct Running {
  T value = identity<T, FOLD>();
  METHOD void include(T term) { value = fold<FOLD>(value, term); }
  METHOD T total() const { return value; }
};

template <> struct Running<float, SUM, true> {
  double sum = 0;
  METHOD void include(float term) { sum += term; }
  METHOD float total() const { return sum; }
};
// It keeps what each addition rounds away, by Knuth's two-sum.
template <> struct Running<double, SUM, true> {
  double sum = 0, lost = 0;
  METHOD void include(double term) {
    const double next = sum + term, added = next - sum;
    lost += (sum - (next - added)) + (term - added), sum = next;
  }
  METHOD double total() const { return isfinite(lost) ? sum + lost : sum; }
};
