// Gradients that also sum down the columns, such as that of a scale, from the same read. The grid
// is fixed: a group of threads takes one band of rows, and keeps its columns' sums in registers.
// The op's `apply` returns its Terms. Their sums go to `op.sums`, as [terms, bands, length], for
// column_sums.cu to add up.
#include "passes.cuh"
#include "rows.cuh"

struct RowBands : Rows {
  i64 bands;  // band b has the rows b, b + bands, ...
  i64 rows_per_band;
};

// With SPLIT a part is one tile, and `reduce_pass` has already run.
template <int ITEMS, bool SPLIT, class Op>
INLINE void band_pass(const Op& op) {
  const RowBands& geometry = op.geometry;
  const ThreadGroup group = geometry.group();
  const i64 band = SPLIT ? geometry.parts.quotient(block_from_end()) : geometry.group_index(blockIdx.x);
  const i64 part = SPLIT ? geometry.parts.remainder(block_from_end()) : 0;
  const auto slice_of = [&](i64 row) { return SPLIT ? geometry.slice(row, part) : geometry.slice(row, 0, 0, geometry.length); };

  typename Op::Terms sums[ITEMS] = {};
#pragma unroll 1
  for (int round = 0; round < geometry.rows_per_band; ++round) {
    const Slice slice = slice_of(band + round * geometry.bands);
    const auto row = op.open(slice);
    const auto tile = load_tile<ITEMS>(row, slice);
    const auto result = SPLIT ? finish_parts(op, row, slice) : op.finish(row, op.reduce(row, tile, slice, group), slice);
    tile.for_each([&](const auto& item) {
      sums[item.index] = Lanewise<Sum>()(sums[item.index], op.apply(result, item, slice));
    });
  }
  if (!op.sums) return;

  // The groups of a warp add their bands into one.
  const int shift = group.is_block() ? 0 : __ffs(WARP) - __ffs(group.size);
  const Slice slice = slice_of(0);
  constexpr int TERMS = sizeof(typename Op::Terms) / sizeof(Vector);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const i64 position = slice.first + i * slice.step;
    UNROLL for (int term = 0; term < TERMS; ++term) {
      const Vector total = warp_reduce(sums[i][term], Sum(), group.size);
      AccT* target = op.sums + ((term * geometry.bands + band) >> shift) * geometry.length + position;
      if (position < slice.stop && threadIdx.x % WARP < group.size) store(target, total);
    }
  }
}
