// The geometry of a reduction along the last axis of [rows, length]. A group of threads takes one
// part of one row, and a position is an element's index in its row.
#include "divisor.cuh"
#include "tile.cuh"

struct Rows {
  Divisor rows;
  i64 length;
  i64 chunk;  // elements in a part
  Divisor parts;
  int partials_per_row;
  int group_size;
  int is_interleaved;  // do neighbouring blocks take the same part of different rows?

  static constexpr int LANES = 1;  // a vector's lanes all belong to one reduction

  INLINE ThreadGroup group() const { return {group_size}; }
  INLINE i64 group_index(unsigned block) const { return i64(block) * group().per_block() + group().index_in_block(); }

  // A group past the last row gets an empty slice of that row, since it must join the shuffles.
  INLINE ThreadSlice slice(i64 row, i64 part, i64 begin, i64 end) const {
    const bool inside = row < rows.value;
    const i64 line = min(row, rows.value - 1), first = begin + group().rank() * V;
    return {line, 0, part, line * length, 1, first, inside ? end : first, group_size * V, inside && first == 0};
  }

  INLINE ThreadSlice slice(i64 row, i64 part) const {
    return slice(row, part, part * chunk, min((part + 1) * chunk, length));
  }

  INLINE ThreadSlice whole_slice() const {
    ThreadSlice whole = slice(group_index(blockIdx.x), 0, 0, length);
    whole.is_short = true;
    return whole;
  }

  INLINE ThreadSlice part_slice(unsigned block) const {
    const Divisor& inner = is_interleaved ? rows : parts;
    const i64 major = inner.quotient(block), minor = inner.remainder(block);
    return slice(is_interleaved ? minor : major, is_interleaved ? major : minor);
  }

  // Partials are [rows, parts]. Here a group is a whole block.
  template <class State, class Combine>
  INLINE void store_partial(void* partials, unsigned, const ThreadSlice& slice, State state, Combine combine) const {
    state = block_reduce(state, combine);
    if (threadIdx.x == 0) static_cast<State*>(partials)[slice.line * partials_per_row + slice.part] = state;
  }

  template <class State, class Combine>
  INLINE State combine_partials(const void* partials, unsigned, const ThreadSlice& slice, Combine combine) const {
    return combine_row<State>(partials, slice.line, combine);
  }

  template <class State, class Combine>
  INLINE State combine_row(const void* partials, i64 row, Combine combine) const {
    const State* of_row = static_cast<const State*>(partials) + row * partials_per_row;
    State state = {};
#pragma unroll 1
    for (int part = threadIdx.x; part < partials_per_row; part += blockDim.x) state = combine(state, of_row[part]);
    return block_reduce(state, combine);
  }

  // Where a lane's mean and variance are, and whether this thread writes them.
  INLINE i64 statistic(const ThreadSlice& slice, int) const { return slice.line; }
  INLINE bool owns_statistic(const ThreadSlice& slice, int) const { return slice.is_leader; }

  // A scale or bias with one value for each position.
  template <class Element>
  INLINE Vector weights(const Element* values, AccT absent, const ThreadSlice&, i64 position) const {
    return load_or<V>(values, position, absent);
  }
};
