// Sums [terms, length, inner] over its length: the last step of a scale's and a bias's gradient.
#include "columns.cuh"

struct ColumnSums {
  const T* terms;
  T* partial_sums;  // [terms, parts, inner], in place of the results, if there are several parts
  First* first;
  Second* second;
  Columns geometry;
};

KERNEL(column_sums, ColumnSums, STRIP_THREADS, 4) {
  const Columns& geometry = args.geometry;
  const ThreadSlice slice = geometry.part_slice(blockIdx.x);
  Vector sums = {};
  for_each_tile<ITEMS>(Inputs<1>{{args.terms + slice.origin}}, slice, [&](const auto& tile) {
    Vector of_tile = {};
    tile.for_each([&](const Item<1>& item) { accumulate(of_tile, item.values[0]); });
    accumulate(sums, of_tile);
  });
  sums = geometry.group().reduce(sums, Lanewise<Sum>());
  if (geometry.group().rank() != 0 || slice.first == slice.stop) return;
  if (args.partial_sums) {
    store(args.partial_sums + (slice.line * geometry.parts.value + slice.part) * geometry.inner + slice.column, sums);
  } else if (slice.line == 0) {
    if (args.first) store(args.first + slice.column, sums);
  } else if (args.second) {
    store(args.second + slice.column, sums);
  }
}
