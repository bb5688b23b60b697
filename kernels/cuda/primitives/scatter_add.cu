// out[i, j, :] = x[i, j, :] + the sum of updates[i, k, :] over the k where indices[k] = j.
// One thread sums each vector of out, in a fixed order, so results repeat bit for bit.
// The sorted indices are cut into chunks. One that holds a single index is summed beforehand, or
// an index that fills most of a batch, as padding does, would leave all the work to a few threads.
#include "divisor.cuh"
#include "indices.cuh"
#include "vector.cuh"

constexpr int THREADS = 256;
constexpr int V = 16 / sizeof(T);

// The sum as high + low, where low keeps each addition's rounding error (Knuth's TwoSum). `shrunk`
// is a plain sum of the terms times 2^-64, which gives the result when the other is not finite.
template <class Real>
struct Sum {
  Real high, low, shrunk;

  INLINE void add(Real term) {
    if constexpr (is_same<Real, int> || is_same<Real, i64>) {
      high = Real(u64(high) + u64(term));  // which wraps around
    } else {
      const Real sum = high + term, taken = sum - high;
      low += (high - (sum - taken)) + (term - taken);
      high = sum + low, low -= high - sum;
      shrunk = fma(term, Real(0x1p-64), shrunk);
    }
  }

  INLINE Real result() const {
    if constexpr (is_same<Real, int> || is_same<Real, i64>) return high;
    else return high - high == 0 ? high : shrunk * Real(0x1p64);
  }
};
using Reducer = Sum<AccT>;

struct ScatterAdd {
  const T* x;
  const void* indices;
  const T* updates;
  const i64* order;  // null if the indices are few enough for every thread to read them all
  const i64* starts;
  AccT* chunk_sums;  // [outer][chunks][slice]
  T* out;
  i64* extremes;
  i64 vectors, count, axis_size, chunks;  // vectors: those that this launch writes
  Divisor slice_vectors, slices;  // slices: axis_size, or chunks
  bool is_int64;
};

struct Coordinates {
  i64 outer, slice, column;
};

INLINE Coordinates coordinates_of(const ScatterAdd& args, i64 vector) {
  const i64 flat = args.slice_vectors.quotient(vector), outer = args.slices.quotient(flat);
  return {outer, flat - outer * args.slices.value, vector - flat * args.slice_vectors.value};
}

// The vector in the same column as `at`, from an array with `slices` slices along the axis.
template <int N, class Element>
INLINE Array<AccT, N> load_slice(const ScatterAdd& args, const Element* array, i64 slices, i64 slice,
                                 Coordinates at) {
  return load<N>(array + ((at.outer * slices + slice) * args.slice_vectors.value + at.column) * N);
}

template <int N>
INLINE void add(Array<Reducer, N>& totals, const Array<AccT, N>& terms) {
  UNROLL for (int k = 0; k < N; ++k) totals[k].add(terms[k]);
}

template <int N>
INLINE Array<AccT, N> results_of(const Array<Reducer, N>& totals) {
  Array<AccT, N> results;
  UNROLL for (int k = 0; k < N; ++k) results[k] = totals[k].result();
  return results;
}

template <int N>
INLINE void sum_chunks(const ScatterAdd& args) {
  const i64 vector = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (vector >= args.vectors) return;
  const Coordinates at = coordinates_of(args, vector);
  const i64* const order = args.order + at.slice * CHUNK;
  if (load_safe_index(args, order[0]) != load_safe_index(args, order[CHUNK - 1])) return;
  auto totals = filled<N>(Reducer{});
#pragma unroll 4
  for (int k = 0; k < CHUNK; ++k) add(totals, load_slice<N>(args, args.updates, args.count, order[k], at));
  store(args.chunk_sums + vector * N, results_of(totals));
}

template <int N>
INLINE void scatter_add(const ScatterAdd& args) {
  const i64 vector = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (vector < args.count) check_index(load_index(args, vector), args.axis_size, args.extremes);
  if (vector >= args.vectors) return;
  const Coordinates at = coordinates_of(args, vector);
  const Packed<T, N> x = load_packed<N>(args.x + vector * N);
  auto totals = filled<N>(Reducer{});
  add(totals, unpack(x));
  bool is_updated = false;
  const i64 end = args.order ? args.starts[at.slice + 1] : args.count;
#pragma unroll 1
  for (i64 k = args.order ? args.starts[at.slice] : 0; k < end; ++k) {
    if (!args.order && load_index(args, k) != at.slice) continue;
    is_updated = true;
    if (u64(k) % CHUNK == 0 && k + CHUNK <= end) {
      add(totals, load_slice<N>(args, args.chunk_sums, args.chunks, u64(k) / CHUNK, at));
      k += CHUNK - 1;
    } else {
      add(totals, load_slice<N>(args, args.updates, args.count, args.order ? args.order[k] : k, at));
    }
  }
  // A sum would turn -0 into 0.
  store_packed(args.out + vector * N, is_updated ? pack<T>(results_of(totals)) : x);
}

KERNEL(scatter_add_chunks, ScatterAdd, THREADS, 3) { sum_chunks<V>(args); }
KERNEL(scatter_add_chunks_scalar, ScatterAdd, THREADS, 4) { sum_chunks<1>(args); }
KERNEL(scatter_add_rows, ScatterAdd, THREADS, 3) { scatter_add<V>(args); }
KERNEL(scatter_add_rows_scalar, ScatterAdd, THREADS, 4) { scatter_add<1>(args); }
