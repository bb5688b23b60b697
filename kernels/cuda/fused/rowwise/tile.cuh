// What one thread holds of a row: a tile of vectors in registers, and arithmetic on vectors.
#include "reduce.cuh"

using Vector = Array<AccT, V>;

// Lane by lane. A scalar, or an array of one, is broadcast.
#define LANEWISE(op)                                                              \
  template <int N, int M>                                                         \
  INLINE auto operator op(const Array<AccT, N>& a, const Array<AccT, M>& b) {     \
    Array<AccT, (N > M ? N : M)> result;                                          \
    UNROLL for (int k = 0; k < N || k < M; ++k) result[k] = a[k % N] op b[k % M]; \
    return result;                                                                \
  }                                                                               \
  template <int N>                                                                \
  INLINE Array<AccT, N> operator op(const Array<AccT, N>& a, AccT b) { return a op filled<1>(b); }
LANEWISE(+)
LANEWISE(-)
LANEWISE(*)

template <int N, class Function>
INLINE auto generate(Function of_lane) {
  Array<decltype(of_lane(0)), N> result;
  UNROLL for (int k = 0; k < N; ++k) result[k] = of_lane(k);
  return result;
}

// Combines a vector's lanes pairwise, down to N of them.
template <int N, int M, class Combine>
INLINE Array<AccT, N> fold(const Array<AccT, M>& lanes, Combine combine) {
  if constexpr (M == N) return lanes;
  else return fold<N>(generate<M / 2>([&](int k) { return combine(lanes[k], lanes[k + M / 2]); }), combine);
}

template <int N>
INLINE void accumulate(Array<AccT, N>& sums, const Vector& terms) {
  sums = sums + fold<N>(terms, Sum());
}

// Beside the rounding of a 16-bit Result, the hardware's own exponential is exact enough.
template <class Result>
INLINE AccT exponential(AccT value) {
  if constexpr (sizeof(Result) == 2) return fast_exp2(value * 1.4426950408889634f);
  else return exp(value);
}

// A softmax's maximum starts finite, so that a masked element adds exp(-inf) = 0 and not NaN.
INLINE AccT lowest() { return by_precision<AccT>(-0x1.fffffep127, -0x1.fffffffffffffp1023); }

// From an array that may be null. Choosing before unpacking takes half the instructions.
template <int N, class Element>
INLINE Array<AccT, N> load_or(const Element* values, i64 index, AccT absent) {
  return unpack(values ? load_packed<N>(values + index) : pack<Element>(filled<N>(absent)));
}

// Combines read(j) for j = first, first + step, ... below stop. Several reads are in flight at once,
// since a block does nothing else while it waits for them.
template <class Value, class Read, class Combine>
INLINE Value combine_range(int first, int stop, int step, Read read, Combine combine) {
  constexpr int BATCH = sizeof(Value) <= 16 ? 4 : 1;
  Value total = {};
#pragma unroll 1
  for (; first < stop; first += BATCH * step) {
    Value values[BATCH];
    UNROLL for (int k = 0; k < BATCH; ++k) if (first + k * step < stop) values[k] = read(first + k * step);
    UNROLL for (int k = 0; k < BATCH; ++k) if (first + k * step < stop) total = combine(total, values[k]);
  }
  return total;
}

// One thread's share of a reduction: the vectors at positions first, first + step, ... below stop.
struct ThreadSlice {
  i64 line;    // the row, or the index along the outer axes
  i64 column;  // the index along the inner axes
  i64 part;    // of a reduction that is cut over several blocks
  i64 origin, pitch;
  i64 first, stop;
  int step;
  bool is_leader;  // does this thread write the results that are not per element?
  bool is_short = false;  // is it known at compile time that positions fit 31 bits?

  INLINE i64 offset(i64 position) const { return origin + position * pitch; }
};

// Each input at a slice's origin.
template <int INPUTS>
struct Inputs {
  const T* origins[INPUTS];
};

template <int INPUTS>
struct Item {
  int index;
  i64 position;
  Vector values[INPUTS];
};

// The next ITEMS vectors of a slice, from each input. All loads are issued before any is used.
template <int ITEMS, int INPUTS>
struct Tile {
  Packed<T, V> packed[ITEMS][INPUTS];
  i64 first;
  int step, remaining;

  INLINE Tile(const Inputs<INPUTS>& inputs, const ThreadSlice& slice)
      : first(slice.first), step(slice.step), remaining(int(min(slice.stop - slice.first, i64(1) << 30))) {
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      if (!has(i)) break;
      UNROLL for (int n = 0; n < INPUTS; ++n) {
        packed[i][n] = load_packed<V>(inputs.origins[n] + first * slice.pitch + i * step * slice.pitch);
      }
    }
  }

  INLINE bool has(int i) const { return i * step < remaining; }

  template <class Visit>
  INLINE void for_each(Visit visit) const {
    UNROLL for (int i = 0; i < ITEMS; ++i) {
      if (!has(i)) break;
      Item<INPUTS> item = {i, first + i * step};
      UNROLL for (int n = 0; n < INPUTS; ++n) item.values[n] = unpack(packed[i][n]);
      visit(item);
    }
  }
};

template <int ITEMS, int INPUTS>
INLINE Tile<ITEMS, INPUTS> load_tile(const Inputs<INPUTS>& inputs, const ThreadSlice& slice) {
  return {inputs, slice};
}

template <int ITEMS, int INPUTS>
INLINE void prefetch_tile(const Inputs<INPUTS>& inputs, const ThreadSlice& slice) {
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const i64 position = slice.first + i * slice.step;
    UNROLL for (int n = 0; n < INPUTS; ++n) if (position < slice.stop) prefetch(inputs.origins[n] + position * slice.pitch);
  }
}

template <int ITEMS, class Row, class Visit>
INLINE void for_each_tile(const Row& inputs, ThreadSlice slice, Visit visit) {
#pragma unroll 1
  for (; slice.first < slice.stop; slice.first += ITEMS * slice.step) visit(load_tile<ITEMS>(inputs, slice));
}
