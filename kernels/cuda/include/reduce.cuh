// Reductions over a warp or a block. The order is fixed, so results repeat bit for bit, and every
// thread gets the same bits. A value is any plain struct of whole words.
#include "vector.cuh"

[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffffu;

struct Sum {
  template <class Value> INLINE Value operator()(Value a, Value b) const { return a + b; }
};

struct Max {  // ignores NaN
  template <class Value> INLINE Value operator()(Value a, Value b) const { return fmax(a, b); }
};

// Combines two Arrays lane by lane.
template <class Combine>
struct Lanewise {
  template <class Value, int N>
  INLINE Array<Value, N> operator()(Array<Value, N> a, const Array<Value, N>& b) const {
    UNROLL for (int k = 0; k < N; ++k) a[k] = Combine()(a[k], b[k]);
    return a;
  }
};

// a + b and fmax(a, b) have the bits of b + a and fmax(b, a). Other ways to combine may not.
template <class Combine> constexpr bool COMMUTES = is_same<Combine, Sum> || is_same<Combine, Max>;
template <class Combine> constexpr bool COMMUTES<Lanewise<Combine>> = COMMUTES<Combine>;

template <class Value>
INLINE Value shuffle_xor(const Value& value, int mask) {
  static_assert(sizeof(Value) % 4 == 0);
  int words[sizeof(Value) / 4];
  memcpy(words, &value, sizeof(Value));
  UNROLL for (int& word : words) word = __shfl_xor_sync(ALL_LANES, word, mask);
  Value result;
  memcpy(&result, words, sizeof(Value));
  return result;
}

// Combines the lanes whose numbers differ only in the bits from `low` up to, not including, `high`.
// The whole warp must call it.
template <class Value, class Combine>
INLINE Value warp_reduce(Value value, Combine combine, int low = 1, int high = WARP) {
  for (int mask = low; mask < high; mask *= 2) {
    Value lower = value, upper = shuffle_xor(value, mask);
    if (!COMMUTES<Combine> && threadIdx.x & mask) lower = upper, upper = value;
    value = combine(lower, upper);
  }
  return value;
}

// Combines the threads that have the same threadIdx.x % columns, for a power of two up to
// MAX_COLUMNS. The whole block, of at most MAX_WARPS, must call it.
template <int MAX_WARPS = 32, int MAX_COLUMNS = 1, class Value, class Combine>
INLINE Value block_reduce(Value value, Combine combine, int columns = 1) {
  __shared__ Value of_warp[MAX_WARPS][MAX_COLUMNS];
  const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP, column = lane & (columns - 1);
  value = warp_reduce(value, combine, columns);
  if (warps == 1) return value;
  __syncthreads();  // the last call may still be reading
  if (lane < columns) of_warp[threadIdx.x / WARP][column] = value;
  __syncthreads();
  value = of_warp[0][column];
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[warp][column]);
  return value;
}

// `size` neighbouring threads that share a row: a power of two up to WARP, or else the whole block.
struct ThreadGroup {
  int size;
  INLINE bool is_block() const { return size > WARP; }
  INLINE int rank() const { return is_block() ? threadIdx.x : threadIdx.x & (size - 1); }
  INLINE int index_in_block() const { return is_block() ? 0 : threadIdx.x >> (__ffs(size) - 1); }
  INLINE int per_block() const { return is_block() ? 1 : blockDim.x >> (__ffs(size) - 1); }
  INLINE i64 index_in_grid() const { return i64(blockIdx.x) * per_block() + index_in_block(); }

  // Every thread of the block must call these, with or without a row.
  template <class Value, class Combine>
  INLINE Value reduce(Value value, Combine combine) const {
    return is_block() ? block_reduce(value, combine) : warp_reduce(value, combine, 1, size);
  }

  // True if any group of this warp has the condition, which must be the same throughout a group.
  // All of the warp must then join the reduction that depends on it.
  INLINE bool any(bool condition) const { return __any_sync(ALL_LANES, condition); }
};

// A group of one, for code that is written for groups.
struct SingleThread {
  template <class Value, class Combine>
  INLINE Value reduce(Value value, Combine) const { return value; }
  INLINE bool any(bool condition) const { return condition; }
};
