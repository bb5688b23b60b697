// The geometry of a reduction along the middle axis of [outer, length, inner]. A block takes one
// part of a strip of neighbouring columns, each a vector wide, and a position is an index along
// the middle axis. Every lane of a vector has a reduction of its own.
#include "divisor.cuh"
#include "tile.cuh"

[[maybe_unused]] constexpr int STRIP_THREADS = 256;

// The threads of a block that have the same threadIdx.x % columns.
struct ColumnGroup {
  int columns;  // a power of two

  INLINE int column() const { return threadIdx.x & (columns - 1); }
  INLINE int rank() const { return threadIdx.x >> (__ffs(columns) - 1); }
  INLINE int size() const { return blockDim.x >> (__ffs(columns) - 1); }

  template <class Value>
  static INLINE Value* shared_storage() {
    __shared__ Value storage[V * STRIP_THREADS];
    return storage;
  }

  // What `reduce` last gave for a lane of any column.
  template <class Value>
  INLINE Value& total(int column, int lane) const { return shared_storage<Value>()[lane * STRIP_THREADS + column]; }

  // Shared memory transposes the work: a warp combines one lane of all threads, so that each
  // value is combined once and not once per shuffle.
  template <class Value, class Combine>
  INLINE Array<Value, V> reduce(const Array<Value, V>& own, Lanewise<Combine>) const {
    __syncthreads();  // the last call may still be reading
    UNROLL for (int k = 0; k < V; ++k) total<Value>(threadIdx.x, k) = own[k];
    __syncthreads();
    const int width = max(columns, WARP);
#pragma unroll 1
    for (int task = threadIdx.x; task < V * width; task += blockDim.x) {
      const int lane = task >> (__ffs(width) - 1), first = task & (width - 1);
      Value value = total<Value>(first, lane);
#pragma unroll 1
      for (int next = first + width; next < blockDim.x; next += width) value = Combine()(value, total<Value>(next, lane));
      total<Value>(first, lane) = warp_reduce(value, Combine(), columns);
    }
    __syncthreads();
    return generate<V>([&](int k) { return total<Value>(column(), k); });
  }
};

struct Columns {
  i64 outer, length, inner;
  i64 chunk;  // positions in a part
  Divisor parts;
  Divisor width;  // columns for each outer index, padded if no strip may span two
  i64 columns;    // in a strip

  static constexpr int LANES = V;

  INLINE ColumnGroup group() const { return {int(columns)}; }

  // A thread past the last column gets an empty slice of the first.
  INLINE ThreadSlice slice(i64 strip, i64 part) const {
    const i64 index = strip * columns + group().column();
    const i64 line = width.quotient(index), column = (index - line * width.value) * V;
    const bool inside = line < outer && column < inner;
    const i64 first = part * chunk + group().rank(), stop = inside ? min((part + 1) * chunk, length) : first;
    return {line, inside ? column : 0, part, line * length * inner + column, inner, first, stop, group().size(),
            inside && first == 0};
  }

  INLINE ThreadSlice whole_slice() const { return slice(blockIdx.x, 0); }
  INLINE ThreadSlice part_slice(unsigned block) const { return slice(parts.quotient(block), parts.remainder(block)); }

  // Partials are [strips, parts, columns].
  template <class State, class Combine>
  INLINE void store_partial(void* partials, unsigned block, const ThreadSlice&, State state, Combine combine) const {
    state = group().reduce(state, combine);
    if (threadIdx.x < columns) static_cast<State*>(partials)[block * columns + threadIdx.x] = state;
  }

  template <class State, class Combine>
  INLINE State combine_partials(const void* partials, unsigned block, const ThreadSlice& slice, Combine combine) const {
    const State* of_strip = static_cast<const State*>(partials) + (block - slice.part) * columns;
    State state = {};
#pragma unroll 1
    for (i64 at = threadIdx.x; at < parts.value * columns; at += blockDim.x) state = combine(state, of_strip[at]);
    return group().reduce(state, combine);
  }
};
