// The table is [outer, size, inner], and its slices are [outer, count, inner]. An item owns LANES
// columns and walks the indices in order, so there are no atomics, and every run gives the same bits.
// Integers come as unsigned ones, which wrap around. The host has checked the indices.
INLINE void scatter_add(GLOBAL REAL* table, GLOBAL const INDEX* indices, GLOBAL const REAL* slices,
                        INDEX item, INDEX size, INDEX count, INDEX inner) {
  const INDEX tiles = (inner + LANES - 1) / LANES, outer = item / tiles, column = item % tiles * LANES;
  const INDEX width = inner - column < LANES ? inner - column : LANES;
  for (INDEX k = 0; k < count; ++k) {
    GLOBAL REAL* to = table + (outer * size + indices[k]) * inner + column;
    GLOBAL const REAL* from = slices + (outer * count + k) * inner + column;
    for (INDEX at = 0; at < width; ++at) to[at] += from[at];
  }
}
