// Maximum and average pooling. A thread makes one element of out. x is [planes, rows, columns, inner]:
// the channels belong to the planes in NCHW, and are the inner axis in NHWC.
#include "images.cuh"

// This mirrors PoolAxis in opdefs/images/pool2d.py.
struct PoolAxis {
  Divisor out_size;
  i64 size, kernel, stride, before;
  bool adaptive, exclusive;
};

struct Bounds {
  i64 start, stop, divisor;
};

INLINE Bounds bounds(const PoolAxis& axis, i64 out_index) {
  i64 start = out_index * axis.stride - axis.before;
  i64 stop = min(start + axis.kernel, axis.size + axis.before);
  if (axis.adaptive) {
    start = axis.out_size.quotient(out_index * axis.size);
    stop = axis.out_size.quotient((out_index + 1) * axis.size + axis.out_size.value - 1);
  }
  const i64 first = max(start, i64(0)), last = min(stop, axis.size);
  return {first, last, max(axis.exclusive ? last - first : stop - start, i64(1))};
}

struct Pool {
  const T* x;
  T* out;
  i64 elements;
  Divisor inner;
  PoolAxis rows, columns;
};

template <bool IS_MAX>
INLINE void pool(const Pool& args) {
  const i64 at = thread_in_grid();
  if (at >= args.elements) return;
  i64 plane = at;
  const i64 inner = pop_digit(plane, args.inner);
  const Bounds columns = bounds(args.columns, pop_digit(plane, args.columns.out_size));
  const Bounds rows = bounds(args.rows, pop_digit(plane, args.rows.out_size));
  const AccT identity = IS_MAX ? __uint_as_float(0xff800000u) : 0.0f;  // -inf
  // fmax would drop a NaN.
  const auto combine = [](AccT a, AccT b) { return !IS_MAX ? a + b : a > b || a != a ? a : b; };
  AccT total = identity;
#pragma unroll 1
  for (i64 row = rows.start; row < rows.stop; ++row) {
    const i64 first = (plane * args.rows.size + row) * args.columns.size;
    AccT of_row = identity;
    for (i64 column = columns.start; column < columns.stop; ++column) {
      of_row = combine(of_row, AccT(args.x[(first + column) * args.inner.value + inner]));
    }
    total = combine(total, of_row);
  }
  args.out[at] = T(IS_MAX ? total : total / (AccT(rows.divisor) * AccT(columns.divisor)));
}

KERNEL(pool_max, Pool, THREADS, 4) { pool<true>(args); }
KERNEL(pool_avg, Pool, THREADS, 4) { pool<false>(args); }
