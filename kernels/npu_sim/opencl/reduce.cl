// One level of a reduction tree: [outer, size, inner] to [outer, parts, inner], where a part is at
// most `chunk` terms. Short chunks keep the rounding error of a long sum low.

#define COMBINE(a, b) (is_max ? LARGER(a, b) : (a) + (b))

kernel void reduce(global const void* x, global void* out, long items, int is_max, int x_kind,
                   int out_kind, long size, long inner, long parts, long chunk, float divisor) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long tiles = (inner + LANES - 1) / LANES, column = item % tiles * LANES;
  const long outer = item / tiles / parts, start = item / tiles % parts * chunk;
  const long stop = min(start + chunk, size);
  const float identity = is_max ? -INFINITY : 0;
  float16 lanes = identity;
  if (inner > 1) {
    for (long k = start; k < stop; ++k) {
      const float16 terms = load(x, x_kind, (outer * size + k) * inner + column, 1, inner - column, 0);
      lanes = COMBINE(lanes, terms);
    }
    store(out, out_kind, item / tiles * inner + column, inner - column, lanes / divisor);
    return;
  }
  for (long k = start; k < stop; k += LANES) {
    const float16 terms = load(x, x_kind, outer * size + k, 1, stop - k, identity);
    lanes = COMBINE(lanes, terms);
  }
  const float8 eight = COMBINE(lanes.lo, lanes.hi);
  const float4 four = COMBINE(eight.lo, eight.hi);
  const float2 two = COMBINE(four.lo, four.hi);
  store1(out, out_kind, item, COMBINE(two.x, two.y) / divisor);
}
