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

// Copies the whole words among `bytes`, and returns their bytes.
template <class Word> INLINE u64 copy_words(u64 from, u64 to, u64 bytes) {
#pragma unroll 4
  for (u64 i = first(); i < bytes / sizeof(Word); i += stride()) ((Word*)to)[i] = ((const Word*)from)[i];
  return bytes / sizeof(Word) * sizeof(Word);
}

// With `marks`, it sets all bits instead.
INLINE void copy(u64 from, u64 to, u64 bytes, bool marks) {
  const u64 done = marks                 ? 0
                   : (from | to) % 16 == 0 ? copy_words<uint4>(from, to, bytes)
                   : (from | to) % 4 == 0  ? copy_words<u32>(from, to, bytes)
                                           : 0;
  for (u64 i = done + first(); i < bytes; i += stride()) ((u8*)to)[i] = marks ? 0xff : ((const u8*)from)[i];
}

// `taken` may be null. It may be in host memory, so only one thread per block reads it.
template <class Args> INLINE void copy_output(const Latch* latch, const Args& args) {
  const u8* taken = args.taken.template as<u8>();
  const bool skips = __syncthreads_or(threadIdx.x == 0 && (latch->key != 0 || (taken && *taken == 0)));
  if (!skips || args.marks_failure) copy(args.from.address, args.to.address, args.bytes, skips);
}

// A block fetches many entries at once, since each trip over PCIe takes a microsecond.
template <class Args> INLINE void copy_list(const Latch* latch, const Args& args) {
  struct Entry { u64 from, to, bytes, taken, marks_failure; };
  constexpr u32 WORDS = sizeof(Entry) / sizeof(u64), AT_ONCE = 48;
  __shared__ Entry entries[AT_ONCE];
  const bool skips = args.obeys_latch && latch->key != 0;
  for (u64 start = 0; start < args.count; start += AT_ONCE) {
    const u32 count = args.count - start < AT_ONCE ? args.count - start : AT_ONCE;
    if (threadIdx.x < count * WORDS) ((u64*)entries)[threadIdx.x] = args.entries.template as<u64>()[start * WORDS + threadIdx.x];
    __syncthreads();
    for (const Entry* entry = entries; entry < entries + count; ++entry) {
      if (!skips || entry->marks_failure) copy(entry->from, entry->to, entry->bytes, skips);
    }
    __syncthreads();
  }
}
}  // namespace rows
