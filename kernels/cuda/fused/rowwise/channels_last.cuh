// The geometry of group_norm on [N, positions, C]. A strip is a run of one sample's channels, and
// may hold several groups or a piece of one. Partials are [N, groups, pieces, parts].
#include "columns.cuh"

struct ChannelsLast : Columns {
  Divisor channels_per_group;
  i64 groups;
  i64 pieces;  // the most strips that a group lies in
  i64 threads_per_group;

  struct Strip {
    i64 begin, end;  // channels
    i64 first_group;
    int groups;
  };

  INLINE Strip strip(unsigned block) const {
    const i64 begin = width.remainder(parts.quotient(block) * columns) * V, end = min(begin + columns * V, inner);
    const i64 first_group = channels_per_group.quotient(begin);
    return {begin, end, first_group, int(channels_per_group.quotient(end - 1) - first_group + 1)};
  }

  INLINE i64 strip_of(i64 channel) const { return channel >> (__ffs(int(columns) * V) - 1); }
  INLINE i64 first_partial(const ThreadSlice& slice, i64 group) const {
    return (slice.line * groups + group) * pieces * parts.value;
  }

  // For each of a strip's groups, a few threads combine read(group, j) for j below count(group).
  template <class Value, class Combine, class Count, class Read, class Write>
  INLINE void reduce_groups(const Strip& strip, Count count, Read read, Write write) const {
    const ThreadGroup threads = {int(threads_per_group)};
#pragma unroll 1
    for (int base = 0; base < strip.groups; base += threads.per_block()) {
      const bool inside = base + threads.index_in_block() < strip.groups;
      const i64 group = strip.first_group + base + threads.index_in_block();
      const auto of_group = [&](int j) { return read(group, j); };
      Value value = combine_range<Value>(threads.rank(), inside ? int(count(group)) : 0, threads.size, of_group, Combine());
      value = warp_reduce(value, Combine(), 1, threads.size);
      if (inside && threads.rank() == 0) write(group, value);
    }
  }

  template <class Value, class Combine>
  INLINE void store_partial(void* partials, unsigned block, const ThreadSlice& slice, const Array<Value, V>& state,
                            Lanewise<Combine> combine) const {
    group().reduce(state, combine);
    const Strip own = strip(block);
    const i64 size = channels_per_group.value;
    const auto begin = [&](i64 group) { return max(group * size, own.begin); };
    reduce_groups<Value, Combine>(
        own, [&](i64 group) { return min((group + 1) * size, own.end) - begin(group); },
        [&](i64 index, i64 j) {
          const unsigned channel = unsigned(begin(index) + j - own.begin);
          return group().template total<Value>(channel / V, channel % V);
        },
        [&](i64 group, const Value& value) {
          const i64 piece = strip_of(own.begin) - strip_of(group * size);
          static_cast<Value*>(partials)[first_partial(slice, group) + piece * parts.value + slice.part] = value;
        });
  }

  template <class State, class Combine>
  INLINE State combine_partials(const void* partials, unsigned block, const ThreadSlice& slice,
                                Lanewise<Combine>) const {
    using Value = decltype(Combine()(State()[0], State()[0]));
    Value* of_group = ColumnGroup::shared_storage<Value>();
    const Strip own = strip(block);
    const i64 size = channels_per_group.value;
    reduce_groups<Value, Combine>(
        own, [&](i64 group) { return (strip_of((group + 1) * size - 1) - strip_of(group * size) + 1) * parts.value; },
        [&](i64 group, i64 j) { return static_cast<const Value*>(partials)[first_partial(slice, group) + j]; },
        [&](i64 group, const Value& value) { of_group[group - own.first_group] = value; });
    __syncthreads();
    const i64 channel = max(slice.column, own.begin);
    return generate<V>([&](int k) { return of_group[channels_per_group.quotient(channel + k) - own.first_group]; });
  }

  INLINE i64 statistic(const ThreadSlice& slice, int lane) const {
    return slice.line * groups + channels_per_group.quotient(slice.column + lane);
  }

  INLINE bool owns_statistic(const ThreadSlice& slice, int lane) const {
    return slice.is_leader && channels_per_group.remainder(slice.column + lane) == 0;
  }

  template <class Element>
  INLINE Vector weights(const Element* values, AccT absent, const ThreadSlice& slice, i64) const {
    return load_or<V>(values, slice.column, absent);
  }
};
