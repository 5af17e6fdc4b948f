// Attention of one query and SHARED_HEADS heads for each CLUSTER x CLUSTERS blocks, which take the visible keys in turn.
//
// LANES threads share a key, with VECTOR elements each, and keep a running softmax of their own. These are joined within each warp, then
// within the block and the cluster, and last by `join_splits`. The order is fixed throughout.

constexpr u32 VECTOR = 8, THREADS = 32 * WARPS, KEYS_AT_ONCE = THREADS / LANES, AHEAD = sizeof(T) == 2 ? 4 : 2;
constexpr Index APART = CLUSTER * CLUSTERS * KEYS_AT_ONCE;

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
  template <class Store> METHOD void store(Partial& to, u32 element, Store store) const {
    store(to.sums[element], sum);
    if (element == 0) store(to.largest, largest), store(to.total, total);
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

// Brings the first keys and values of a block into the L2 cache. That is only a hint, so it need not wait for anything.
INLINE void prefetch(const CachedAttentionArgs& args, u64 row, u32 split) {
  const u32 kv_head = row % HEADS / (HEADS / KV_HEADS), batch = row / HEADS / QUERIES, first = threadIdx.x % LANES * VECTOR;
  EACH(i, AHEAD) {
    const Index key = split * KEYS_AT_ONCE + threadIdx.x / LANES + (Index)i * APART;
    if (key < KEYS && first < KEY_SIZE) prefetch_line(k_at(args, batch, key, kv_head) + first);
    if (key < KEYS && first < VALUE_SIZE) prefetch_line(v_at(args, batch, key, kv_head) + first);
  }
}

// Takes the results of a cluster's blocks to the shared memory of the first. An `mbarrier` counts their bytes, which spares
// the fence of a barrier between blocks.
template <u32 BLOCKS> struct Mailbox {
  u64 barrier;
  INLINE u32 local(const void* address) { return __cvta_generic_to_shared(address); }
  INLINE u32 in_first_block(const void* address) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, 0;" : "=r"(mapped) : "r"(local(address)));
    return mapped;
  }
  METHOD void open(u32 bytes) {
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nmbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                   "fence.mbarrier_init.release.cluster;" :: "r"(local(&barrier)), "r"(bytes) : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  }
  METHOD void send(W& to, W value) {
    const u32 address = in_first_block(&to), counter = in_first_block(&barrier);
    if (sizeof(W) == 4) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" :: "r"(address), "f"((float)value), "r"(counter) : "memory");
    } else {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];" :: "r"(address), "d"((double)value), "r"(counter) : "memory");
    }
  }
  METHOD void wait() {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra again; }"
                 :: "r"(local(&barrier)) : "memory");
  }
};
template <> struct Mailbox<1> {
  METHOD void open(u32) {}
  METHOD void send(W& to, W value) { to = value; }
  METHOD void wait() { __syncthreads(); }
};

INLINE void cached_attention(const CachedAttentionArgs& args) {
  __shared__ Partial of_warps[SHARED_HEADS][WARPS], of_blocks[SHARED_HEADS][CLUSTER];
  __shared__ Mailbox<CLUSTER> mailbox;
  const u32 split = blockIdx.x % (CLUSTER * CLUSTERS), rank = split % CLUSTER;
  const u64 row = (u64)(blockIdx.x / (CLUSTER * CLUSTERS)) * SHARED_HEADS;
  // A long cache may be nearly empty, and is not bound by latency if it is full.
  if (CLUSTERS == 1) prefetch(args, row, split);
  mailbox.open(sizeof(of_blocks));
  pdl_wait();
  Running heads[SHARED_HEADS];
  attend(args, row, split, heads);
  EACH(h, SHARED_HEADS) heads[h].store_for_warp(of_warps[h][threadIdx.x / 32]);
  __syncthreads();
  for (u32 at = threadIdx.x; at < SHARED_HEADS * VALUE_SIZE; at += THREADS) {
    const u32 h = at / VALUE_SIZE, element = at % VALUE_SIZE;
    Joined(of_warps[h], element).store(of_blocks[h][rank], element, [&](W& to, W value) { mailbox.send(to, value); });
  }
  if (rank > 0) return;
  mailbox.wait();
  for (u32 at = threadIdx.x; at < SHARED_HEADS * VALUE_SIZE; at += THREADS) {
    const u32 h = at / VALUE_SIZE, element = at % VALUE_SIZE;
    const Joined joined(of_blocks[h], element);
    if (CLUSTERS == 1) joined.finish(args, row + h, element);
    else joined.store(args.partial.as<Partial>()[(row + h) * CLUSTERS + split / CLUSTER], element, [](W& to, W value) { to = value; });
  }
}

INLINE void join_splits(const CachedAttentionArgs& args) {
  pdl_wait();
  const auto& parts = args.partial.as<const Partial[CLUSTERS]>()[blockIdx.x];
  if (threadIdx.x < VALUE_SIZE) Joined(parts, threadIdx.x).finish(args, blockIdx.x, threadIdx.x);
}
