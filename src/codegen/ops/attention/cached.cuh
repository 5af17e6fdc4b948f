// Attention of one query and SHARED_HEADS heads for each CLUSTER x CLUSTERS blocks, which take the visible keys in turn.
//
// LANES threads share a key, with VECTOR elements each, and keep a running softmax of their own. These are joined within each warp, then
// within the block and the cluster, and last by `join_splits`. The order is fixed throughout.

constexpr u32 VECTOR = 8, THREADS = 32 * WARPS, KEYS_AT_ONCE = THREADS / LANES, AHEAD = sizeof(T) == 2 ? 4 : 2;

// A softmax over some keys: the weighted sums of their values, the score that has the weight 1, and the sum of the weights.
struct Partial { W sums[VALUE_SIZE], largest, total; };

INLINE W minus_infinity() { return __uint_as_float(0xff800000u); }
INLINE W weight(W score, W largest) {
  return score == minus_infinity() ? 0 : sizeof(T) == 2 ? fast_exp(score - largest) : exp(score - largest);
}

// A thread's elements of a row, or zeros.
template <u32 SIZE> INLINE Vec<T, VECTOR> load(const T* row, bool exists) {
  const u32 first = threadIdx.x % LANES * VECTOR;
  Vec<T, VECTOR> own = {};
  if (!ALIGNED) { EACH(i, VECTOR) if (exists && first + i < SIZE) own.at[i] = row[first + i]; }
  else if (exists && first < SIZE) own = *(const Vec<T, VECTOR>*)(row + first);
  return own;
}

// One element of the softmax over the keys of COUNT partial ones.
struct Joined {
  W sum = 0, largest = minus_infinity(), total = 0;
  template <u32 COUNT> METHOD Joined(const Partial (&parts)[COUNT], u32 element) {
    EACH(i, COUNT) largest = fmax(largest, parts[i].largest);
    EACH(i, COUNT) {
      const W factor = weight(parts[i].largest, largest);
      sum = fma(factor, parts[i].sums[element], sum), total = fma(factor, parts[i].total, total);
    }
  }
  METHOD void store(Partial& to, u32 element) const {
    to.sums[element] = sum;
    if (element == 0) to.largest = largest, to.total = total;
  }
  METHOD void finish(const CachedAttentionArgs& args, u64 row, u32 element) const {
    args.result.as<T>()[row * VALUE_SIZE + element] = narrow(total == 0 ? 0 : sum / total);
  }
};

// What LANES threads have of one head.
struct Running {
  W sums[VECTOR] = {}, largest = minus_infinity(), total = 0;
  METHOD void raise(W score) {
    const W factor = weight(largest, fmax(largest, score));
    EACH(i, VECTOR) sums[i] *= factor;
    total *= factor, largest = fmax(largest, score);
  }
  METHOD void add(W score, const Vec<T, VECTOR>& value) {
    const W own = weight(score, largest);
    EACH(i, VECTOR) sums[i] = fma(own, widen(value.at[i]), sums[i]);
    total += own;
  }
  METHOD void store_for_warp(Partial& to) {
    W highest = largest;
    for (u32 apart = LANES; apart < 32; apart *= 2) highest = fmax(highest, __shfl_xor_sync(~0u, highest, apart));
    raise(highest);
    for (u32 apart = LANES; apart < 32; apart *= 2) {
      EACH(i, VECTOR) sums[i] += __shfl_xor_sync(~0u, sums[i], apart);
      total += __shfl_xor_sync(~0u, total, apart);
    }
    const u32 lane = threadIdx.x % 32;
    EACH(i, VECTOR) if (lane * VECTOR + i < VALUE_SIZE) to.sums[lane * VECTOR + i] = sums[i];
    if (lane == 0) to.largest = largest, to.total = total;
  }
};

INLINE void attend(const CachedAttentionArgs& args, u64 row, u32 split, Running (&heads)[SHARED_HEADS]) {
  const u32 head = row % HEADS, kv_head = head / (HEADS / KV_HEADS), batch = row / HEADS / QUERIES;
  const Index query = row / HEADS % QUERIES;
  const int* span = args.spans.as<int>() + batch * SPANS_PER_BATCH + query * SPANS_PER_ROW;
  const Index first = SPANNED ? max(span[0], 0) : 0;
  const Index end = min(SPANNED ? min((Index)span[SPANS_PER_NUMBER], KEYS) : KEYS, CAUSAL ? query + 1 : KEYS);
  const bool is_masked = MASKED && (!SPANNED || span[2 * SPANS_PER_NUMBER] != 0);
  const Index start = min(max(args.starts.as<i64>()[batch * STARTS_PER_BATCH], 0ll), (i64)(KEYS - NEW_ROWS));
  Vec<T, VECTOR> q[SHARED_HEADS];
  EACH(h, SHARED_HEADS) q[h] = load<KEY_SIZE>(q_at(args, batch, query, head + h), true);

  constexpr Index APART = CLUSTER * CLUSTERS * KEYS_AT_ONCE;
  for (Index next = min(first, KEYS) + split * KEYS_AT_ONCE; next < end; next += AHEAD * APART) {
    const Index own = next + threadIdx.x / LANES;
    Vec<T, VECTOR> k[AHEAD], v[AHEAD];
    EACH(i, AHEAD) {
      const Index key = own + (Index)i * APART, among_new = key - start;
      const bool is_new = among_new >= 0 && among_new < (Index)NEW_ROWS;
      k[i] = load<KEY_SIZE>(is_new ? new_k_at(args, batch, among_new, kv_head) : k_at(args, batch, key, kv_head), key < end);
      v[i] = load<VALUE_SIZE>(is_new ? new_v_at(args, batch, among_new, kv_head) : v_at(args, batch, key, kv_head), key < end);
    }
    EACH(h, SHARED_HEADS) {
      W scores[AHEAD], highest = minus_infinity();
      EACH(i, AHEAD) {
        const Index key = own + (Index)i * APART;
        W dot = 0;
        EACH(e, VECTOR) dot = fma(widen(q[h].at[e]), widen(k[i].at[e]), dot);
        for (u32 apart = 1; apart < LANES; apart *= 2) dot += __shfl_xor_sync(~0u, dot, apart);
        scores[i] = key < end ? dot * SCALE : minus_infinity();
        if (is_masked && key < end) {
          constexpr u64 PER_BATCH = MASK_STRIDES[0], PER_HEAD = MASK_STRIDES[1], PER_QUERY = MASK_STRIDES[2], PER_KEY = MASK_STRIDES[3];
          const Mask entry = args.mask.as<Mask>()[batch * PER_BATCH + (head + h) * PER_HEAD + query * PER_QUERY + key * PER_KEY];
          scores[i] = ADDITIVE ? scores[i] + entry : entry == 0 ? minus_infinity() : scores[i];
        }
        highest = fmax(highest, scores[i]);
      }
      heads[h].raise(highest);
      EACH(i, AHEAD) heads[h].add(scores[i], v[i]);
    }
  }
}

// A block may write to the shared memory of another once that has arrived for the first time.
template <u32 BLOCKS> struct Cluster {
  INLINE void arrive() { if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.arrive;" ::: "memory"); }
  INLINE void wait() { if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.wait;" ::: "memory"); else __syncthreads(); }
  INLINE Partial& in_first_block(Partial& own) {
#if __CUDA_ARCH__ >= 900
    if (BLOCKS > 1) return *(Partial*)__cluster_map_shared_rank(&own, 0);
#endif
    return own;
  }
};

INLINE void cached_attention(const CachedAttentionArgs& args) {
  typedef Cluster<CLUSTER> Blocks;
  __shared__ Partial of_warps[SHARED_HEADS][WARPS], of_blocks[SHARED_HEADS][CLUSTER];
  const u32 split = blockIdx.x % (CLUSTER * CLUSTERS), rank = split % CLUSTER;
  const u64 row = (u64)(blockIdx.x / (CLUSTER * CLUSTERS)) * SHARED_HEADS;
  Blocks::arrive();
  Running heads[SHARED_HEADS];
  attend(args, row, split, heads);
  EACH(h, SHARED_HEADS) heads[h].store_for_warp(of_warps[h][threadIdx.x / 32]);
  if (CLUSTER > 1) __syncthreads();
  Blocks::wait();
  for (u32 at = threadIdx.x; at < SHARED_HEADS * VALUE_SIZE; at += THREADS) {
    const u32 h = at / VALUE_SIZE, element = at % VALUE_SIZE;
    Joined(of_warps[h], element).store(Blocks::in_first_block(of_blocks[h][rank]), element);
  }
  Blocks::arrive();
  Blocks::wait();
  for (u32 at = threadIdx.x; at < SHARED_HEADS * VALUE_SIZE && rank == 0; at += THREADS) {
    const u32 h = at / VALUE_SIZE, element = at % VALUE_SIZE;
    const Joined joined(of_blocks[h], element);
    if (CLUSTERS > 1) joined.store(args.partial.as<Partial>()[(row + h) * CLUSTERS + split / CLUSTER], element);
    else joined.finish(args, row + h, element);
  }
}

INLINE void join_splits(const CachedAttentionArgs& args) {
  const auto& parts = args.partial.as<const Partial[CLUSTERS]>()[blockIdx.x];
  if (threadIdx.x < VALUE_SIZE) Joined(parts, threadIdx.x).finish(args, blockIdx.x, threadIdx.x);
}
