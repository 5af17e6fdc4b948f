// The operands that tensor cores take from registers.

// 16 rows by 32 bytes, which is the depth of one instruction.
struct Fragment { u32 at[4]; };
constexpr u32 DEPTH = 2 * CHUNK;

// Loads four blocks of 8 rows by 16 bytes. Lanes `8 * i` and on give the offsets of the rows of block `i`.
template <bool TRANSPOSED> INLINE Fragment load_blocks(u32 offset) {
  const u32 address = (u32)__cvta_generic_to_shared(memory) + offset;
  Fragment f;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
    // Tensor cores would drop the low bits of an f32 rather than round them.
    if (sizeof(T) == 4) EACH(i, 4) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(f.at[i]) : "f"(__uint_as_float(f.at[i])));
  }
  return f;
}

// Columns `16 * k` and on of a strip, as a left operand of 16-bit elements.
INLINE Fragment narrow_fragment(const Strip<STEP>& strip, u32 k) {
  Fragment f;
  EACH(i, 4) f.at[i] = narrow_pair(strip.at[8 * k + 2 * i], strip.at[8 * k + 2 * i + 1]);
  return f;
}

// The block's own rows, as a left operand. With HELD, each warp keeps its share of them in registers.
template <class Source> struct Own {
  Tile<Source, ROWS> tile;
  Fragment held[Source::WIDTH / DEPTH];

  METHOD Fragment load(u32 warp, u32 k) const {
    return load_blocks<false>(tile.offset(warp * 16 + lane_index() % 16, k * DEPTH + lane_index() / 16 * CHUNK));
  }
  METHOD void hold(u32 warp) { EACH(k, Source::WIDTH / DEPTH) held[k] = load(warp, k); }
};
