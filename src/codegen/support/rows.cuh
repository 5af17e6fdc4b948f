// Moves whole rows of bytes. A warp takes neighbouring words, so that a row crosses PCIe in few requests.
namespace rows {
INLINE u64 first() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u64 stride() { return (u64)gridDim.x * blockDim.x; }

// Row `i` of `packed` becomes row `indices[i]` of a table with `size` rows, or the reverse. Other indices are skipped.
template <class Word, bool TO_TABLE> INLINE void move_words(Word* table, const i64* indices, Word* packed, u64 count, u64 width, u64 size) {
  for (u64 i = first(); i < count * width; i += stride()) {
    const u64 row = indices[i / width];
    if (row >= size) continue;
    if (TO_TABLE) table[row * width + i % width] = packed[i];
    else packed[i] = table[row * width + i % width];
  }
}

// Both addresses are a whole number of rows past a 16-byte boundary.
template <bool TO_TABLE> INLINE void move(u64 table, In indices, u64 packed, u64 count, u64 bytes, u64 size) {
#define IN(Word) move_words<Word, TO_TABLE>((Word*)table, indices.as<i64>(), (Word*)packed, count, bytes / sizeof(Word), size)
  if (bytes % 16 == 0) IN(uint4);
  else if (bytes % 4 == 0) IN(u32);
  else IN(u8);
#undef IN
}

// `from` is 16-byte aligned. `taken` may be null. It may be in host memory, so only one thread per block reads it.
template <class Args> INLINE void copy_output(const Latch* latch, const Args& args) {
  const u8 *from = args.from.template as<u8>(), *taken = args.taken.template as<u8>();
  u8* to = args.to.template as<u8>();
  const bool skips = __syncthreads_or(threadIdx.x == 0 && (latch->key != 0 || (taken && *taken == 0)));
  if (skips && !args.marks_failure) return;
  const u64 vectors = !skips && args.to.address % 16 == 0 ? args.bytes / 16 : 0;
  for (u64 i = first(); i < vectors; i += stride()) ((uint4*)to)[i] = ((const uint4*)from)[i];
  for (u64 i = 16 * vectors + first(); i < args.bytes; i += stride()) to[i] = skips ? 0xff : from[i];
}
}  // namespace rows
