// group_norm's gradient, channels first. Beside x_grad, each channel of each sample gets the sums
// of its terms for scale_grad and bias_grad, as [2, N, parts, C], which column_sums.cu adds up.
#include "channels_first.cuh"
using Geometry = ChannelsFirst;
#include "norm_grad.cuh"

using Pair = Array<AccT, 2>;

INLINE Pair sum_lanes(const NormGrad::Terms& terms) {
  return {{fold<1>(terms[0], Sum())[0], fold<1>(terms[1], Sum())[0]}};
}

INLINE void store_sums(const NormGrad& op, i64 index, const Pair& sums) {
  const ChannelsFirst& geometry = op.geometry;
  op.sums[index] = sums[0];
  op.sums[geometry.rows.value * geometry.channels_per_group.value * geometry.parts.value + index] = sums[1];
}

// A thread's vectors lie in many channels, so their sums meet in shared memory.
template <int ITEMS, int THREADS>
INLINE void one_pass_with_sums(const NormGrad& op) {
  __shared__ Pair of_vector[ITEMS * THREADS];
  const ChannelsFirst& geometry = op.geometry;
  const ThreadGroup group = geometry.group();
  const ThreadSlice slice = geometry.whole_slice();
  const auto row = op.open(slice);
  const auto tile = load_tile<ITEMS>(row, slice);
  const auto result = op.finish(row, op.reduce(row, tile, slice, group), slice);
  Pair* own = of_vector + group.index_in_block() * (unsigned(geometry.length) / V) + group.rank();
  tile.for_each([&](const Item<2>& item) { own[item.index * group.size] = sum_lanes(op.apply(result, item, slice)); });
  if (!op.sums) return;
  __syncthreads();

  const i64 first_row = i64(blockIdx.x) * group.per_block();
  const int channels = int(min(i64(group.per_block()), geometry.rows.value - first_row) * geometry.channels_per_group.value);
  const int vectors = unsigned(geometry.positions.value) / V;
  const ThreadGroup threads = {int(geometry.threads_per_channel)};
#pragma unroll 1
  for (int base = 0; base < channels; base += threads.per_block()) {
    const int channel = base + threads.index_in_block(), stop = channel < channels ? vectors : 0;
    Pair sums = {};
#pragma unroll 1
    for (int j = threads.rank(); j < stop; j += threads.size) sums = sums + of_vector[channel * vectors + j];
    sums = threads.reduce(sums, Sum());
    if (stop && threads.rank() == 0) store_sums(op, first_row * geometry.channels_per_group.value + channel, sums);
  }
}

KERNEL(group_norm_grad_small, NormGrad, 256, 3) { one_pass_with_sums<SMALL, 256>(args); }
KERNEL(group_norm_grad_large, NormGrad, 512, 1) { one_pass_with_sums<LARGE, 512>(args); }
KERNEL(group_norm_grad_reduce, NormGrad, 256, 3) { reduce_pass<SMALL>(args); }

// Here the geometry's parts are those of one channel, so that all of a thread's terms add up.
KERNEL(group_norm_grad_apply, NormGrad, 256, 2) {
  const ChannelsFirst& geometry = args.geometry;
  const i64 index = geometry.group_index(block_from_end()), size = geometry.channels_per_group.value;
  const i64 plane = geometry.parts.quotient(index), part = index - plane * geometry.parts.value;
  const i64 line = geometry.channels_per_group.quotient(plane), begin = (plane - line * size) * geometry.positions.value;
  const i64 end = begin + min((part + 1) * geometry.chunk, geometry.positions.value);
  const ThreadSlice slice = geometry.slice(line, part, begin + part * geometry.chunk, end);
  const auto row = args.open(slice);

  // A channel may have only one thread, so the whole block combines a row's partials for it.
  const int per_block = geometry.group().per_block();
  const auto line_of = [&](i64 group) {
    return min(geometry.channels_per_group.quotient(geometry.parts.quotient(group)), geometry.rows.value - 1);
  };
  const i64 first_group = i64(block_from_end()) * per_block, last_line = line_of(first_group + per_block - 1);
  NormGrad::State state = {};
#pragma unroll 1
  for (i64 each = line_of(first_group); each <= last_line; ++each) {
    const auto of_line = geometry.combine_row<NormGrad::State>(args.partials, each, NormGrad::Combine());
    if (each == slice.line) state = of_line;
  }
  const auto result = args.finish(row, state, slice);
  Pair sums = {};
  for_each_tile<SMALL>(row, slice, [&](const auto& tile) {
    Pair of_tile = {};
    tile.for_each([&](const Item<2>& item) { of_tile = of_tile + sum_lanes(args.apply(result, item, slice)); });
    sums = sums + of_tile;
  });
  if (!args.sums) return;
  sums = geometry.group().reduce(sums, Sum());
  const i64 sample = geometry.groups.quotient(line), channels = geometry.groups.value * size;
  if (line < geometry.rows.value && geometry.group().rank() == 0) {
    store_sums(args, (sample * geometry.parts.value + part) * channels + plane - sample * channels, sums);
  }
}
