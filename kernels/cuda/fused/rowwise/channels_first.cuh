// The geometry of group_norm on [N, C, positions]. A row is one group of one sample, and no vector
// spans two channels.
#include "rows.cuh"

struct ChannelsFirst : Rows {
  Divisor positions, groups;
  Divisor channels_per_group;
  i64 threads_per_channel;  // that add up a channel's terms from shared memory

  template <class Element>
  INLINE Array<AccT, 1> weights(const Element* values, AccT absent, const ThreadSlice& slice, i64 position) const {
    const i64 in_group = slice.is_short ? positions.quotient32(int(position)) : positions.quotient(position);
    return load_or<1>(values, groups.remainder(slice.line) * channels_per_group.value + in_group, absent);
  }
};
