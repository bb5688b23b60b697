// The table is [outer, size, inner], and its slices are [outer, count, inner]. The host has checked
// the indices.

// `inner` is in bytes, so this serves every dtype.
kernel void gather(global const uchar* table, global const void* indices, global uchar* slices,
                   long items, int index_kind, long size, long count, long inner) {
  const long item = get_global_id(0);
  if (item >= items) return;
  table += (item / count * size + load_integer(indices, index_kind, item % count)) * inner;
  slices += item * inner;
  long at = 0;
  for (; at + 16 <= inner; at += 16) vstore16(vload16(0, table + at), 0, slices + at);
  for (; at < inner; ++at) slices[at] = table[at];
}

// An item owns LANES columns and walks the indices in order, so there are no atomics and every run
// gives the same bits. A table of floats is float32, even for slices of halves.
kernel void scatter_add(global void* table, global const void* indices, global const void* slices,
                        long items, int kind, int index_kind, long size, long count, long inner) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long tiles = (inner + LANES - 1) / LANES, outer = item / tiles, column = item % tiles * LANES;
  const long width = min((long)LANES, inner - column);
  for (long k = 0; k < count; ++k) {
    const long to = (outer * size + load_integer(indices, index_kind, k)) * inner + column;
    const long from = (outer * count + k) * inner + column;
    if (is_float(kind)) {
      const float16 sum = load(table, KIND_FLOAT32, to, 1, width, 0) + load(slices, kind, from, 1, width, 0);
      store(table, KIND_FLOAT32, to, width, sum);
    } else {
      for (long at = 0; at < width; ++at) {
        const long term = load_integer(slices, kind, from + at);
        store_integer(table, kind, to + at, WRAPPING(load_integer(table, kind, to + at), +, term));
      }
    }
  }
}
