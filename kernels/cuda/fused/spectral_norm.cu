// spectral_norm and its gradient, with no transposed copy and no wait on the host.
//
// The weight is [outer, height, inner]. Its matrix M has `height` rows and outer * inner columns,
// with a `left` and a `right` vector; the launch code decides which of them is u. Each product is
// one launch, and the block that finishes last normalizes the result.
#include "divisor.cuh"
#include "scaled_sum.cuh"

constexpr int THREADS = 512;
constexpr int MIN_BLOCKS = 2;
constexpr int MAX_TILE = 32;
constexpr int LOADS_IN_FLIGHT = 4;
constexpr int SUMS_IN_FLIGHT = 96 / sizeof(Scalar);  // in the last block, for which the whole GPU waits

struct Matrix {
  Divisor height, inner;
  i64 width;

  INLINE i64 size() const { return height.value * width; }

  INLINE i64 offset(i64 row, i64 column) const {
    return (inner.quotient(column) * (height.value - 1) + row) * inner.value + column;
  }

  INLINE void locate(i64 offset, i64& row, i64& column) const {
    const i64 line = inner.quotient(offset), slab = height.quotient(line);
    row = line - slab * height.value;
    column = offset - (line - slab) * inner.value;
  }
};

// A vector is the caller's until a product has replaced it, and then its `given` pointer is null.
// `iterated` holds the right vector and then the left one.
template <int N, class Arguments>
INLINE Array<AccT, N> load_right(const Arguments& args, i64 column) {
  return args.given_right ? load<N>(args.given_right + column) : load<N>(args.iterated + column);
}

template <class Arguments>
INLINE Array<AccT, 1> load_left(const Arguments& args, i64 row) {
  return args.given_left ? load<1>(args.given_left + row) : load<1>(args.iterated + args.matrix.width + row);
}

// use(i, fetch(i)) for i from `first` up to `stop`, with several fetches issued before any use.
template <int COUNT = LOADS_IN_FLIGHT, class Fetch, class Use>
INLINE void pipelined(i64 first, i64 stop, i64 stride, Fetch fetch, Use use) {
#pragma unroll 1
  for (i64 i = first; i < stop; i += COUNT * stride) {
    decltype(fetch(i)) fetched[COUNT] = {};
    UNROLL for (int k = 0; k < COUNT; ++k) {
      if (i + k * stride < stop) fetched[k] = fetch(i + k * stride);
    }
    UNROLL for (int k = 0; k < COUNT; ++k) {
      if (i + k * stride < stop) use(i + k * stride, fetched[k]);
    }
  }
}

template <int N, int COUNT = LOADS_IN_FLIGHT, class Fetch, class Use>
INLINE void grid_stride(i64 stop, Fetch fetch, Use use) {
  pipelined<COUNT>((i64(blockIdx.x) * THREADS + threadIdx.x) * N, stop, i64(gridDim.x) * THREADS * N, fetch, use);
}

// Over the weight's vectors, starting with what the last launch left in the L2 cache.
template <int COUNT = LOADS_IN_FLIGHT, class Fetch, class Use>
INLINE void from_the_end(i64 stop, Fetch fetch, Use use) {
  grid_stride<V, COUNT>(
      stop, [&](i64 at) { return fetch(stop - V - at); },
      [&](i64 at, const Packed<T, V>& fetched) { use(stop - V - at, fetched); });
}

// Past the L1 cache, since another block of this launch may have written it.
INLINE Scalar load_sum(const void* sums, i64 index) {
  const Scalar* sum = static_cast<const Scalar*>(sums) + index;
  return {{__ldcg(sum->mantissas.lanes)}, __ldcg(&sum->exponent)};
}

INLINE void store_sum(void* sums, i64 index, Scalar sum) { static_cast<Scalar*>(sums)[index] = sum; }

// The total of `count` partial sums that lie `stride` apart.
INLINE Scalar total_of(const void* sums, i64 first, i64 count, i64 stride, ThreadGroup group) {
  ScaledSum<1> total;
  pipelined(
      group.rank(), count, group.size, [&](i64 k) { return load_sum(sums, first + k * stride); },
      [&](i64, Scalar term) { total.add(term); });
  return total.total_over(group);
}

struct ProductArguments {
  const T* weight;
  const T* given_left;
  const T* given_right;
  AccT* iterated;
  void* sums;  // [splits, the product's length]. Afterwards the first is sigma.
  unsigned* finished;
  Matrix matrix;
  Divisor splits;  // blocks that share a sum, where there are too few sums to fill the GPU
  int group;  // threads per row, or vectors across a tile of columns
  int split_group;  // threads that add up the parts of one sum
  AccT root_eps;  // eps itself may be out of range
};

// True in the one block that arrives last, which then sees what all the others wrote.
INLINE bool is_last_block_done(unsigned* finished) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // after the barrier, it covers the whole block's writes
    is_last = atomicAdd(finished, 1u) == gridDim.x - 1;
    if (is_last) *finished = 0;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// Sets `target` to p / (‖p‖ + eps) for the product p, and sigma to target · p.
// If p is zero the vector stays as it was. If eps shrinks it below the normal range, it is NaN.
INLINE void normalize(const ProductArguments& args, const T* given, AccT* target, i64 length) {
  if (args.splits.value > 1) {
    const ThreadGroup group = {args.split_group};
    for (i64 first = 0; first < length; first += group.per_block()) {
      const i64 i = first + group.index_in_block();
      const Scalar total = total_of(args.sums, i, i < length ? args.splits.value : 0, length, group);
      if (i < length && group.rank() == 0) store_sum(args.sums, i, total);
    }
    __syncthreads();
  }
  const auto product = [&](i64 i) { return load_sum(args.sums, i); };
  ScaledSum<1> squares;
  pipelined<SUMS_IN_FLIGHT>(threadIdx.x, length, THREADS, product, [&](i64, Scalar p) { squares.add(p, p); });
  const Scalar square = squares.total_over({THREADS}), eps = scalar(args.root_eps) * scalar(args.root_eps);
  const bool is_zero = square.mantissas[0] == 0;

  const AccT norm = sqrt(square.mantissas[0] * (1 + (square.exponent & 1)));
  const int own = square.exponent >> 1, top = max(own, eps.exponent);
  const AccT shrunk = mantissa_at({{norm}, own}, top), denominator = shrunk + mantissa_at(eps, top);
  const Scalar inverse = scalar(is_zero ? 0 : shrunk / shrunk / denominator, -top);  // 0 / 0 on underflow
  pipelined<SUMS_IN_FLIGHT>(threadIdx.x, length, THREADS, product, [&](i64 i, Scalar p) {
    const Scalar quotient = p * inverse;
    if (!is_zero) target[i] = Multiplier(quotient)(1);
    else if (given) target[i] = load_scalar(given + i);
  });
  if (threadIdx.x == 0) store_sum(args.sums, 0, square * inverse);
}

// Fetched together, so that a thread waits for the memory once.
template <int N>
struct Factors {
  Packed<T, V> weights;
  Array<AccT, N> vector;
};

// left = M right, with a group of threads per row.
KERNEL(multiply_rows, ProductArguments, THREADS, MIN_BLOCKS) {
  const Matrix& matrix = args.matrix;
  const ThreadGroup group = {args.group};
  const i64 height = matrix.height.value, tile = args.splits.quotient(blockIdx.x);
  const i64 split = blockIdx.x - tile * args.splits.value, row = tile * group.per_block() + group.index_in_block();
  ScaledSum<1> sum;
  pipelined<(V == 8 ? 2 : sizeof(AccT) == 8 ? 3 : LOADS_IN_FLIGHT)>(  // as many as the registers hold
      (split * group.size + group.rank()) * V, row < height ? matrix.width : 0, args.splits.value * group.size * V,
      [&](i64 column) { return Factors<V>{load_packed<V>(args.weight + matrix.offset(row, column)), load_right<V>(args, column)}; },
      [&](i64, const Factors<V>& factors) { sum.add(dot(unpack(factors.weights), factors.vector)); });
  const Scalar total = sum.total_over(group);
  if (row < height && group.rank() == 0) store_sum(args.sums, split * height + row, total);
  if (is_last_block_done(args.finished)) normalize(args, args.given_left, args.iterated + matrix.width, height);
}

// right = Mᵀ left, with a block per tile of columns.
KERNEL(multiply_columns, ProductArguments, THREADS, MIN_BLOCKS) {
  const Matrix& matrix = args.matrix;
  const ThreadGroup across = {args.group};
  const i64 tile = args.splits.quotient(blockIdx.x), split = blockIdx.x - tile * args.splits.value;
  const i64 column = (tile * across.size + across.rank()) * V, top = matrix.offset(0, column);
  ScaledSum<V> sums;
  pipelined<(V < 8 ? LOADS_IN_FLIGHT : 2)>(  // eight sums and their errors leave few registers
      split * across.per_block() + across.index_in_block(), column < matrix.width ? matrix.height.value : 0,
      args.splits.value * across.per_block(),
      [&](i64 row) { return Factors<1>{load_packed<V>(args.weight + top + row * matrix.inner.value), load_left(args, row)}; },
      [&](i64, const Factors<1>& factors) { sums.add(scaled(unpack(factors.weights)), scaled(factors.vector)); });
  const Scaled<V> totals = sums.total([=](auto value, auto combine) {
    return block_reduce<THREADS / WARP, MAX_TILE>(value, combine, across.size);
  });
  if (column < matrix.width && across.index_in_block() == 0) {
    UNROLL for (int k = 0; k < V; ++k) {
      store_sum(args.sums, split * matrix.width + column + k, scalar(totals.mantissas[k], totals.exponent));
    }
  }
  if (is_last_block_done(args.finished)) normalize(args, args.given_right, args.iterated, matrix.width);
}

struct SigmaArguments {
  const T* weight;
  const T* out_grad;
  const T* given_left;
  const T* given_right;
  const AccT* iterated;
  void* sums;  // [2, blocks]
  Matrix matrix;
};

// Each block's part of sigma = leftᵀ M right and, given out_grad, of Σ out_grad * weight.
KERNEL(partial_sigma, SigmaArguments, THREADS, MIN_BLOCKS) {
  using Pair = Array<Packed<T, V>, 2>;
  ScaledSum<1> sigma, overlap;
  grid_stride<V, LOADS_IN_FLIGHT / 2>(
      args.matrix.size(),
      [&](i64 at) {
        Pair pair = {{load_packed<V>(args.weight + at), {}}};
        if (args.out_grad) pair[1] = load_packed<V>(args.out_grad + at);
        return pair;
      },
      [&](i64 at, const Pair& pair) {
        i64 row, column;
        args.matrix.locate(at, row, column);
        const Array<AccT, V> weights = unpack(pair[0]);
        sigma.add(dot(weights, load_right<V>(args, column)), scaled(load_left(args, row)));
        if (args.out_grad) overlap.add(dot(weights, unpack(pair[1])));
      });
  const Scalar first = sigma.total_over({THREADS}), second = overlap.total_over({THREADS});
  if (threadIdx.x == 0) store_sum(args.sums, blockIdx.x, first), store_sum(args.sums, gridDim.x + blockIdx.x, second);
}

// 1 / sigma, and 0 if sigma is.
INLINE Scalar inverse_sigma(const void* sums, int parts) {
  const Scalar sigma = total_of(sums, 0, parts, 1, {THREADS});
  return scalar(sigma.mantissas[0] == 0 ? 0 : 1 / sigma.mantissas[0], -sigma.exponent);
}

struct OutputArguments {
  const T* weight;
  const T* given_left;
  const T* given_right;
  const AccT* iterated;
  const void* sums;
  T* out;
  T* left;
  T* right;
  Matrix matrix;
  int parts;
};

KERNEL(write_outputs, OutputArguments, THREADS, MIN_BLOCKS) {
  const Multiplier over_sigma(inverse_sigma(args.sums, args.parts));
  from_the_end(
      args.out ? args.matrix.size() : 0, [&](i64 at) { return load_packed<V>(args.weight + at); },
      [&](i64 at, const Packed<T, V>& weights) {
        Array<AccT, V> values = unpack(weights);
        UNROLL for (int k = 0; k < V; ++k) values[k] = over_sigma(values[k]);
        store(args.out + at, values);
      });
  grid_stride<1, 1>(
      args.left ? args.matrix.height.value : 0, [&](i64 row) { return load_left(args, row); },
      [&](i64 row, Array<AccT, 1> value) { store(args.left + row, value); });
  grid_stride<1, 1>(
      args.right ? args.matrix.width : 0, [&](i64 column) { return load_right<1>(args, column); },
      [&](i64 column, Array<AccT, 1> value) { store(args.right + column, value); });
}

struct GradientArguments {
  const T* out_grad;
  const T* given_left;
  const T* given_right;
  const AccT* iterated;
  const void* sums;
  T* weight_grad;
  Matrix matrix;
  int parts;
};

INLINE bool has_a_zero_vector(const GradientArguments& args) {
  AccT left = 0, right = 0;
  for (i64 i = threadIdx.x; i < args.matrix.height.value; i += THREADS) left += fabs(load_left(args, i)[0]);
  for (i64 i = threadIdx.x; i < args.matrix.width; i += THREADS) right += fabs(load_right<1>(args, i)[0]);
  return block_reduce(left, Sum()) == 0 || block_reduce(right, Sum()) == 0;
}

// weight_grad = out_grad / sigma - projection * left rightᵀ, where projection = Σ out_grad * out / sigma.
KERNEL(write_gradient, GradientArguments, THREADS, MIN_BLOCKS) {
  Scalar inverse = inverse_sigma(args.sums, args.parts);
  // A float16 u_out or v_out may have been rounded to 0. Then this is 0 / 0.
  if (is_same<T, Half> && inverse.mantissas[0] == 0 && has_a_zero_vector(args)) inverse.mantissas[0] /= inverse.mantissas[0];
  const Scalar projection = total_of(args.sums, args.parts, args.parts, 1, {THREADS}) * inverse * inverse;
  const Multiplier over_sigma(inverse);
  from_the_end<LOADS_IN_FLIGHT / 2>(
      args.matrix.size(), [&](i64 at) { return load_packed<V>(args.out_grad + at); },
      [&](i64 at, const Packed<T, V>& cotangents) {
        i64 row, column;
        args.matrix.locate(at, row, column);
        const Scaled<V> right = scaled(load_right<V>(args, column));
        const AccT factor = Multiplier(projection * scaled(load_left(args, row)) * Scalar{{1}, right.exponent})(1);
        Array<AccT, V> values = unpack(cotangents);
        UNROLL for (int k = 0; k < V; ++k) values[k] = over_sigma(values[k]) - factor * right.mantissas[k];
        store(args.weight_grad + at, values);
      });
}
