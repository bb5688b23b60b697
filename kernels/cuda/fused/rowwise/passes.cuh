// The kernels of an op that reduces a row and then rewrites it. The op is the kernel's arguments:
//
//   geometry, partials                    which thread takes what; scratch for the States of parts
//   State, Combine                        what a reduction gives. State{} is that of no elements
//   open(slice) -> row                    the Inputs, and anything else that is loaded once a row
//   reduce(row, tile, slice, group)       the State of all the group's tiles
//   finish(row, state, slice) -> result   writes the outputs that are per row
//   needs_apply(), apply(result, item, slice)   writes the outputs that are per element
#include "tile.cuh"

// A row that fits its group's registers is read once.
template <int ITEMS, class Op>
INLINE void one_pass(const Op& op) {
  const ThreadSlice slice = op.geometry.whole_slice();
  const auto row = op.open(slice);
  const auto tile = load_tile<ITEMS>(row, slice);
  const auto result = op.finish(row, op.reduce(row, tile, slice, op.geometry.group()), slice);
  if (op.needs_apply()) tile.for_each([&](const auto& item) { op.apply(result, item, slice); });
}

// A longer row is cut into parts. One launch reduces each part, and in a second each block
// combines the parts' States for itself. So no block ever waits for another.
template <int ITEMS, class Op>
INLINE void reduce_pass(const Op& op, unsigned block = blockIdx.x) {
  static_assert(sizeof(typename Op::State) == STATE_BYTES * Op::LANES);
  const ThreadSlice slice = op.geometry.part_slice(block);
  const auto row = op.open(slice);
  const typename Op::Combine combine;
  typename Op::State state = {};
  for_each_tile<ITEMS>(row, slice, [&](const auto& tile) {
    state = combine(state, op.reduce(row, tile, slice, SingleThread()));
  });
  op.geometry.store_partial(op.partials, block, slice, state, combine);
}

// The second launch starts with what the first left in the L2 cache.
INLINE unsigned block_from_end() { return gridDim.x - 1 - blockIdx.x; }

template <class Op, class Row>
INLINE auto finish_parts(const Op& op, const Row& row, const ThreadSlice& slice) {
  const auto state = op.geometry.template combine_partials<typename Op::State>(
      op.partials, block_from_end(), slice, typename Op::Combine());
  return op.finish(row, state, slice);
}

template <int ITEMS, class Op>
INLINE void apply_pass(const Op& op) {
  const ThreadSlice slice = op.geometry.part_slice(block_from_end());
  const auto row = op.open(slice);
  const auto result = finish_parts(op, row, slice);
  if (!op.needs_apply()) return;
  for_each_tile<ITEMS>(row, slice, [&](const auto& tile) {
    tile.for_each([&](const auto& item) { op.apply(result, item, slice); });
  });
}
