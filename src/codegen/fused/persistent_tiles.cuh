// A block's place in its list of tiles of a persistent GEMM. The blocks take tiles in turn.
//
// `row()` and `column()` are a tile's first in the result, and `end_row()` bounds the rows that it stores. It multiplies the lines of the
// left operand from `left_line()` on with those of `right_matrix()`, in `terms()` terms from `first_term()` on.

constexpr u32 ROWS = 128, DEPTH = 64;

// The order of the tiles of one matrix, which has `down` rows of them. They go down a band of BAND tiles first, so that the L2 cache
// holds their operands. The blocks of a cluster take tiles that lie below one another, and those count as one.
template <class P> struct TileOrder {
  static constexpr u32 HEIGHT = P::CLUSTER * ROWS, DOWN = (P::M + HEIGHT - 1) / HEIGHT, ACROSS = (P::N + P::COLUMNS - 1) / P::COLUMNS;
  u32 number = blockIdx.x / P::CLUSTER, parity = 0;

  INLINE u32 rank() { return blockIdx.x % P::CLUSTER; }
  METHOD void step() { number += gridDim.x / P::CLUSTER, parity ^= 1; }
  METHOD u32 top() const { return number / (P::BAND * ACROSS) * P::BAND; }
  METHOD u32 within() const { return number % (P::BAND * ACROSS); }
  METHOD u32 height(u32 down) const { return P::BAND == 1 || down % P::BAND == 0 ? P::BAND : min(P::BAND, down - top()); }
  METHOD u32 row_among(u32 down) const { return (top() + within() % height(down)) * HEIGHT + rank() * ROWS; }
  METHOD u32 column_among(u32 down) const { return within() / height(down) * P::COLUMNS; }
};

template <class P> struct PlainTile : TileOrder<P> {
  static constexpr bool HAS_STACK = false, HAS_TAIL = false;
  METHOD PlainTile(const i64*) {}
  METHOD bool exists() const { return this->number < this->DOWN * this->ACROSS; }
  METHOD void advance() { this->step(); }
  METHOD u32 row() const { return this->row_among(this->DOWN); }
  METHOD u32 column() const { return this->column_among(this->DOWN); }
  METHOD u32 end_row() const { return P::M; }
  METHOD u32 left_line() const { return row(); }
  METHOD u32 right_matrix() const { return 0; }
  METHOD u32 first_term() const { return 0; }
  METHOD u32 terms() const { return P::K; }
};

// Goes through groups that share out LEN rows. One more group has the rest of them.
template <class P, u32 LEN> struct GroupCursor {
  const i64* ends;
  u32 number = ~0u, start = 0, end = 0;
  METHOD void advance() { start = end, end = ++number < P::GROUPS ? min(max(ends[number], (i64)start), (i64)LEN) : LEN; }
};

// Each group has tiles of its own. Those of the rest load one stage from outside both operands, which gives zeros.
template <class P> struct TileOfRows : TileOrder<P> {
  static constexpr bool HAS_STACK = true, HAS_TAIL = false;
  GroupCursor<P, P::M> group;
  METHOD TileOfRows(const i64* ends) : group{ends} { group.advance(), find_group(); }
  METHOD u32 down() const { return (group.end - group.start + ROWS - 1) / ROWS; }
  METHOD void find_group() { for (; exists() && this->number >= down() * this->ACROSS; group.advance()) this->number -= down() * this->ACROSS; }
  METHOD bool exists() const { return group.number <= P::GROUPS; }
  METHOD void advance() { this->step(), find_group(); }
  METHOD u32 row() const { return group.start + this->row_among(down()); }
  METHOD u32 column() const { return this->column_among(down()); }
  METHOD u32 end_row() const { return group.end; }
  METHOD u32 left_line() const { return group.number < P::GROUPS ? row() : P::M; }
  METHOD u32 right_matrix() const { return group.number; }
  METHOD u32 first_term() const { return 0; }
  METHOD u32 terms() const { return group.number < P::GROUPS ? P::K : 1; }
};

// Each group has a matrix of results. Its last stage has a tail of terms that are not its own.
template <class P> struct TileOfTerms : TileOrder<P> {
  static constexpr bool HAS_STACK = false, HAS_TAIL = true;
  static constexpr u32 TILES = TileOrder<P>::DOWN * TileOrder<P>::ACROSS;
  GroupCursor<P, P::K> group;
  METHOD TileOfTerms(const i64* ends) : group{ends} { group.advance(), find_group(); }
  METHOD void find_group() { for (; exists() && this->number >= TILES; group.advance()) this->number -= TILES; }
  METHOD bool exists() const { return group.number < P::GROUPS; }
  METHOD void advance() { this->step(), find_group(); }
  METHOD u32 row() const { return group.number * P::M + left_line(); }
  METHOD u32 column() const { return this->column_among(this->DOWN); }
  METHOD u32 end_row() const { return (group.number + 1) * P::M; }
  METHOD u32 left_line() const { return this->row_among(this->DOWN); }
  METHOD u32 right_matrix() const { return 0; }
  METHOD u32 first_term() const { return group.start; }
  METHOD u32 terms() const { return group.end - group.start; }
};
