// Reduces any set of axes with the accumulator REDUCER. Vectors run along the innermost axis of x,
// which reduce_inner reduces and reduce_outer keeps. reduce.py lays out the threads.
#include "offsets.cuh"
#include "reduce.cuh"
#include "reducers.cuh"

constexpr int THREADS = 256;
constexpr int V = 16 / sizeof(T);

using Reducer = REDUCER<AccT>;
static_assert(sizeof(Reducer) == REDUCER_BYTES);

struct Merge {
  INLINE Reducer operator()(Reducer a, const Reducer& b) const {
    a.merge(b);
    return a;
  }
};

struct Reduction {
  const T* x;
  Out* out;
  void* partials;  // [outputs][splits] Reducers, or null with one split
  i64 outputs, terms;
  int group;  // the threads of a block that share an output
  Divisor splits;  // the blocks that do
  Scale scale[2];  // a factor for a sum, as high + low
  OffsetCalculator kept, reduced;  // the one with the innermost axis counts vectors
};

struct Partials {
  const void* partials;
  Out* out;
  i64 outputs;
  int splits;
  Scale scale[2];
};

// Adds the vectors first, first + step, ... below `count`, with several loads in flight. Lanes that
// share a total are neighbouring terms, and the first term of all is at the position `head`.
template <int N, int LANES, class Offset>
INLINE void accumulate(Array<Reducer, LANES>& totals, const T* x, i64 first, i64 step, i64 count,
                       int head, Offset offset_of) {
  constexpr int ITEMS = 4;
  const auto add = [&](const Packed<T, N>& packed, i64 at) {
    const auto terms = unpack(packed);
    UNROLL for (int k = 0; k < N; ++k) totals[k % LANES].add(terms[k], head + at * (N / LANES) + k / LANES);
  };
  i64 at = first;
#pragma unroll 1
  for (; at + (ITEMS - 1) * step < count; at += ITEMS * step) {
    Packed<T, N> packed[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) {
      packed[item] = load_packed<N>(x + offset_of(at + item * step));
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) add(packed[item], at + item * step);
    UNROLL for (int k = 0; k < LANES; ++k) totals[k].renormalize();
  }
#pragma unroll 1
  for (; at < count; at += step) add(load_packed<N>(x + offset_of(at)), at);
}

// One thread's share of `count` vectors along the reduced axes.
template <int N, int LANES>
INLINE Array<Reducer, LANES> thread_reduce(const Reduction& args, const T* x, i64 first, i64 count,
                                           int head = 0) {
  auto totals = filled<LANES>(Reducer::identity());
  const i64 step = args.splits.value * args.group;
  if (args.reduced.rank == 1) {
    const i64 stride = args.reduced.strides[0][0];
    accumulate<N>(totals, x, first, step, count, head, [&](i64 at) { return at * stride; });
  } else {
    accumulate<N>(totals, x, first, step, count, head, [&](i64 at) { return args.reduced(at)[0]; });
  }
  return totals;
}

template <int N>
INLINE void write(const Reduction& args, i64 output, int split, const Array<Reducer, N>& totals) {
  if (args.partials) {
    Reducer* const partials = static_cast<Reducer*>(args.partials) + split;
    UNROLL for (int k = 0; k < N; ++k) partials[(output + k) * args.splits.value] = totals[k];
  } else {
    Array<acc_type<Out>, N> results;
    UNROLL for (int k = 0; k < N; ++k) results[k] = totals[k].result(args.scale);
    store(args.out + output, results);
  }
}

// Neighbouring threads share an output. With one reduced axis a row may start and end anywhere:
// the elements before its first aligned vector and after its last are taken one by one.
template <int N>
INLINE void inner(const Reduction& args) {
  const ThreadGroup group{args.group};
  const int tile = args.splits.quotient32(blockIdx.x);
  const int split = blockIdx.x - tile * int(args.splits.value);
  const i64 output = i64(tile) * group.per_block() + group.index_in_block();
  Reducer total = Reducer::identity();
  if (output < args.outputs) {
    const T* const row = args.x + args.kept(output)[0];
    const int head = int(min(i64((0 - u64(row)) / sizeof(T) % N), args.terms));
    const i64 vectors = u64(args.terms - head) / N;
    total = thread_reduce<N, 1>(args, row + head, split * group.size + group.rank(), vectors, head)[0];
    if (N > 1 && split == 0) {
      const int loose = int(args.terms - vectors * N);
#pragma unroll 1
      for (int k = group.rank(); k < loose; k += group.size) {
        const i64 position = k < head ? k : k + vectors * N;
        total.add(load_scalar(row + position), position);
      }
    }
  }
  total = group.reduce(total, Merge());
  if (output < args.outputs && group.rank() == 0) write<1>(args, output, split, {total});
}

// Neighbouring threads have neighbouring vectors of outputs. A block is `group` rows of them.
template <int N>
INLINE void outer(const Reduction& args) {
  const int tile = args.splits.quotient32(blockIdx.x);
  const int split = blockIdx.x - tile * int(args.splits.value);
  const int columns = blockDim.x >> (__ffs(args.group) - 1), row = threadIdx.x >> (__ffs(columns) - 1);
  const i64 vector = i64(tile) * columns + (threadIdx.x & (columns - 1));
  const bool has_output = vector * N < args.outputs;
  auto totals = filled<N>(Reducer::identity());
  if (has_output) {
    const T* const column = args.x + args.kept(vector)[0];
    totals = thread_reduce<N, N>(args, column, split * args.group + row, args.terms);
  }
  if (args.group > 1) totals = block_reduce<THREADS / WARP, WARP>(totals, Lanewise<Merge>(), columns);
  if (has_output && row == 0) write(args, vector * N, split, totals);
}

// Eight of ArgMax need more registers than three blocks would leave a thread.
[[maybe_unused]] constexpr int OUTER_BLOCKS = V * sizeof(Reducer) < 128 ? 3 : 2;

KERNEL(reduce_inner, Reduction, THREADS, 4) { inner<V>(args); }
KERNEL(reduce_inner_scalar, Reduction, THREADS, 4) { inner<1>(args); }
KERNEL(reduce_outer, Reduction, THREADS, OUTER_BLOCKS) { outer<V>(args); }
KERNEL(reduce_outer_scalar, Reduction, THREADS, 4) { outer<1>(args); }

// A warp for each output.
KERNEL(reduce_partials, Partials, THREADS, 1) {
  const ThreadGroup warp{WARP};
  const i64 output = warp.index_in_grid();
  Reducer total = Reducer::identity();
  if (output < args.outputs) {
    const Reducer* const partials = static_cast<const Reducer*>(args.partials) + output * args.splits;
    for (int split = warp.rank(); split < args.splits; split += WARP) total.merge(partials[split]);
  }
  total = warp_reduce(total, Merge());
  if (output < args.outputs && warp.rank() == 0) args.out[output] = Out(total.result(args.scale));
}
