// out = EXPRESSION of x, y and z, element by element. primitives/elementwise.py picks the kernel.
// The first OPERANDS of X, Y and Z are in use, and V elements of the widest type make 16 bytes.
#include "offsets.cuh"

constexpr int THREADS = 256;

struct Contiguous {
  const X* x;
  const Y* y;
  const Z* z;
  Out* out;
  i64 size, x_start;
};

struct Strided {
  const X* x;
  const Y* y;
  const Z* z;
  Out* out;
  i64 size, x_start;
  int is_dense[OPERANDS];  // aligned, and laid out as out is
  OffsetCalculator offsets;
};

INLINE acc_type<Out> evaluate(acc_type<X> x, [[maybe_unused]] acc_type<Y> y,
                              [[maybe_unused]] acc_type<Z> z) {
  return EXPRESSION;
}

template <int N>
struct Operands {
  Packed<X, N> x;
  Packed<Y, N> y;
  Packed<Z, N> z;
};

// `read(pointer, n)` gives N elements of operand n.
template <int N, class Args, class Read>
INLINE Operands<N> load_operands(const Args& args, Read read) {
  Operands<N> operands{};
  operands.x = read(args.x + args.x_start, 0);
  if constexpr (OPERANDS > 1) operands.y = read(args.y, 1);
  if constexpr (OPERANDS > 2) operands.z = read(args.z, 2);
  return operands;
}

template <int N>
INLINE void store_result(Out* address, const Operands<N>& operands) {
  const auto x = unpack(operands.x);
  const auto y = unpack(operands.y);
  const auto z = unpack(operands.z);
  Array<acc_type<Out>, N> result;
  UNROLL for (int k = 0; k < N; ++k) result[k] = evaluate(x[k], y[k], z[k]);
  store(address, result);
}

// N elements from anywhere, as if they were neighbours.
template <int N, class Element, class Offset>
INLINE Packed<Element, N> load_lanes(const Element* start, Offset offset_of_lane) {
  Packed<Element, 1> lanes[N];
  UNROLL for (int k = 0; k < N; ++k) lanes[k] = load_packed<1>(start + offset_of_lane(k));
  Packed<Element, N> packed;
  memcpy(&packed, lanes, sizeof packed);
  return packed;
}

template <int N>
INLINE Operands<N> load_at(const Contiguous& args, i64 index) {
  return load_operands<N>(args, [&](auto* start, int) { return load_packed<N>(start + index); });
}

// For N > 1 the vector lies within a row, along which each operand is contiguous or constant.
template <int N>
INLINE Operands<N> load_at(const Strided& args, i64 index) {
  const Offsets offsets = args.offsets(index);
  return load_operands<N>(args, [&](auto* start, int n) {
    if (N == 1 || args.offsets.strides[0][n]) return load_packed<N>(start + offsets[n]);
    return load_lanes<N>(start + offsets[n], [](int) { return 0; });
  });
}

// Rows have at least V elements, so a vector lies in at most two and needs only their offsets.
INLINE Operands<V> load_across_rows(const Strided& args, i64 index) {
  const Divisor& length = args.offsets.sizes[0];
  const i64 row = length.quotient(index), column = index - row * length.value;
  const int in_row = int(min(length.value - column, i64(V)));
  Offsets here = args.offsets.from_axis(1, row, {}), next = args.offsets.from_axis(1, row + 1, {});
  args.offsets.step(here, 0, column);
  args.offsets.step(next, 0, -in_row);
  return load_operands<V>(args, [&](auto* start, int n) {
    if (args.is_dense[n]) return load_packed<V>(start + index);
    const i64 stride = args.offsets.strides[0][n];
    return load_lanes<V>(start, [&](int k) { return (k < in_row ? here[n] : next[n]) + k * stride; });
  });
}

// A thread loads all of its ITEMS vectors before it uses one, to keep more bytes in flight.
template <int N, int ITEMS, class Args, class Load>
INLINE void elementwise(const Args& args, Load load_vector) {
  const i64 first = (i64(blockIdx.x) * (ITEMS * THREADS) + threadIdx.x) * N;
  const i64 left = args.size - first;
  Operands<N> operands[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (item * THREADS * N + N <= left) operands[item] = load_vector(args, first + item * THREADS * N);
  }
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    if (item * THREADS * N + N <= left) store_result(args.out + first + item * THREADS * N, operands[item]);
  }
  if constexpr (N > 1) {
    if (blockIdx.x == 0 && threadIdx.x < (args.size & (N - 1))) {  // beyond the last whole vector
      const i64 index = args.size - 1 - threadIdx.x;
      store_result(args.out + index, load_at<1>(args, index));
    }
  }
}

KERNEL(elementwise_contiguous, Contiguous, THREADS, 4) {
  elementwise<V, VECTORS_PER_THREAD>(args, [](auto& args, i64 at) { return load_at<V>(args, at); });
}

KERNEL(elementwise_broadcast, Strided, THREADS, 4) {
  elementwise<V, VECTORS_PER_THREAD>(args, [](auto& args, i64 at) { return load_at<V>(args, at); });
}

KERNEL(elementwise_unaligned, Strided, THREADS, 4) {
  elementwise<V, 1>(args, [](auto& args, i64 at) { return load_across_rows(args, at); });
}

KERNEL(elementwise_scalar, Strided, THREADS, 4) {
  elementwise<1, VECTORS_PER_THREAD>(args, [](auto& args, i64 at) { return load_at<1>(args, at); });
}
