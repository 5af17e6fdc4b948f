// Shared by the templates that work on lanes. They see a tensor as OUTER x LEN x INNER, and work along its middle axis.
constexpr u32 THREADS = 256, WARPS = THREADS / 32;

template <u64 LEN, u64 INNER> INLINE u64 lane_start(u64 lane) { return lane / INNER * LEN * INNER + lane % INNER; }
INLINE constexpr u64 smaller(u64 a, u64 b) { return a < b ? a : b; }
