// One level of a reduction tree: [outer, size, inner] to [outer, parts, inner], where a part is at
// most `chunk` terms. Short chunks keep the rounding error of a long sum low.

#define COMBINE(a, b) (is_max ? LARGER(a, b) : (a) + (b))

// The terms from `start` to `stop`, each times `scale`: for 16 columns, or for one in every lane.
INLINE float16 combined(global const void* x, int kind, int is_max, long start, long stop,
                        long inner, long column, float scale) {
  const float identity = is_max ? -INFINITY : 0;
  float16 lanes = identity;
  if (inner > 1) {
    for (long k = start; k < stop; ++k) {
      const float16 terms = scale * load(x, kind, k * inner + column, 1, inner - column, 0);
      lanes = COMBINE(lanes, terms);
    }
    return lanes;
  }
  for (long k = start; k < stop; k += LANES) {
    const float16 terms = scale * load(x, kind, k, 1, stop - k, identity);
    lanes = COMBINE(lanes, terms);
  }
  const float8 eight = COMBINE(lanes.lo, lanes.hi);
  const float4 four = COMBINE(eight.lo, eight.hi);
  const float2 two = COMBINE(four.lo, four.hi);
  return COMBINE(two.x, two.y);
}

kernel void reduce(global const void* x, global void* out, long items, int is_max, int x_kind,
                   int out_kind, long size, long inner, long parts, long chunk, float divisor) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long tiles = (inner + LANES - 1) / LANES, column = item % tiles * LANES;
  const long first = item / tiles / parts * size, start = first + item / tiles % parts * chunk;
  const long stop = min(start + chunk, first + size);
  float16 result = combined(x, x_kind, is_max, start, stop, inner, column, 1) / divisor;
  if (divisor > 1 && !all(isfinite(result))) {  // a sum may overflow where the mean does not
    const float scale = 1.0f / chunk;
    const float16 scaled = combined(x, x_kind, is_max, start, stop, inner, column, scale);
    result = select(scaled / (divisor * scale), result, isfinite(result));
  }
  if (inner > 1) store(out, out_kind, item / tiles * inner + column, inner - column, result);
  else store1(out, out_kind, item, result.s0);
}

// The same level for integers and bools, with an item for each result.
kernel void reduce_integers(global const void* x, global void* out, long items, int is_max, int x_kind,
                            int out_kind, long size, long inner, long parts, long chunk, long identity) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long first = item / inner / parts * size, start = first + item / inner % parts * chunk;
  long result = identity;
  for (long k = start; k < min(start + chunk, first + size); ++k) {
    const long term = load_integer(x, x_kind, k * inner + item % inner);
    result = is_max ? max(result, term) : WRAPPING(result, +, term);
  }
  store_integer(out, out_kind, item, result);
}

// An integer that sorts as the element does, with every NaN on top and -0 equal to 0.
INLINE long sort_key(global const void* x, int kind, long at) {
  if (!is_float(kind)) return load_integer(x, kind, at);
  const float value = load1(x, kind, at);
  const long magnitude = as_int(fabs(value));
  return value != value ? LONG_MAX : value < 0 ? -magnitude : magnitude;
}

// [outer, size, inner] to [outer, inner].
kernel void argmax(global const void* x, global void* out, long items, int x_kind, int out_kind,
                   long size, long inner) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long first = item / inner * size * inner + item % inner;
  long largest = LONG_MIN, position = 0;
  for (long k = 0; k < size; ++k) {
    const long key = sort_key(x, x_kind, first + k * inner);
    if (key > largest) largest = key, position = k;
  }
  store_integer(out, out_kind, item, position);
}
