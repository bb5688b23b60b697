// Gradients that also sum down the columns, such as that of a scale, from the same read. A group of
// threads takes rows in a grid-stride loop, and keeps its columns' sums in registers. The op's
// `apply` returns its Terms. Their partial sums go to `op.sums`, as [terms, partial rows, length],
// for column_sums.cu to add up.
#include "passes.cuh"
#include "rows.cuh"

struct GridStrideRows : Rows {
  i64 row_stride;  // group g has the rows g, g + row_stride, ...
  i64 rows_per_group;
};

// If SPLIT, each row is cut into parts of one tile, and `reduce_pass` has already run.
template <int ITEMS, bool SPLIT, class Op>
INLINE void grid_stride_pass(const Op& op) {
  const GridStrideRows& geometry = op.geometry;
  const ThreadGroup group = geometry.group();
  const i64 first_row = SPLIT ? geometry.parts.quotient(block_from_end()) : geometry.group_index(blockIdx.x);
  const i64 part = SPLIT ? geometry.parts.remainder(block_from_end()) : 0;
  const auto slice_of = [&](i64 row) { return SPLIT ? geometry.slice(row, part) : geometry.slice(row, 0, 0, geometry.length); };

  typename Op::Terms sums[ITEMS] = {};
#pragma unroll 1
  for (int round = 0; round < geometry.rows_per_group; ++round) {
    const ThreadSlice slice = slice_of(first_row + round * geometry.row_stride);
    const auto row = op.open(slice);
    const auto tile = load_tile<ITEMS>(row, slice);
    // 16-bit data takes twice the arithmetic for each byte, during which the memory would be idle.
    if (sizeof(T) == 2 && round + 1 < geometry.rows_per_group) {
      const ThreadSlice next = slice_of(first_row + (round + 1) * geometry.row_stride);
      prefetch_tile<ITEMS>(op.open(next), next);
    }
    const auto result = SPLIT ? finish_parts(op, row, slice) : op.finish(row, op.reduce(row, tile, slice, group), slice);
    tile.for_each([&](const auto& item) {
      sums[item.index] = Lanewise<Sum>()(sums[item.index], op.apply(result, item, slice));
    });
  }
  if (!op.sums) return;

  // The groups of a warp add their sums into one.
  const int shift = group.is_block() ? 0 : __ffs(WARP) - __ffs(group.size);
  const ThreadSlice slice = slice_of(0);
  constexpr int TERMS = sizeof(typename Op::Terms) / sizeof(Vector);
  UNROLL for (int i = 0; i < ITEMS; ++i) {
    const i64 position = slice.first + i * slice.step;
    UNROLL for (int term = 0; term < TERMS; ++term) {
      const Vector total = warp_reduce(sums[i][term], Sum(), group.size);
      AccT* target = op.sums + ((term * geometry.row_stride + first_row) >> shift) * geometry.length + position;
      if (position < slice.stop && threadIdx.x % WARP < group.size) store(target, total);
    }
  }
}
