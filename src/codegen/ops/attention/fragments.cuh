// The left operand that tensor cores take from registers.

// 16 rows by 32 bytes, which is the k extent of one instruction.
struct Fragment { u32 at[4]; };

// The 16 columns of a strip from `16 * k` on, as a left operand of 16-bit elements.
INLINE Fragment narrow_fragment(const Strip<STEP>& strip, u32 k) {
  Fragment f;
  EACH(i, 4) f.at[i] = narrow_pair(strip.at[8 * k + 2 * i], strip.at[8 * k + 2 * i + 1]);
  return f;
}
