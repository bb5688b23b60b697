// Maximum and average pooling, and their gradients. A thread makes one vector of its result.
#include "images.cuh"

using Vector = Array<AccT, V>;

struct Range {
  i64 start, stop;
};

struct Bounds {
  i64 start, stop, divisor;
};

// This mirrors PoolAxis in opdefs/images/pool2d.py.
struct PoolAxis {
  Divisor size, out_size, stride;
  i64 kernel, before;
  bool adaptive, exclusive;

  INLINE Bounds pixels_of(i64 window) const {
    i64 start = window * stride.value - before, stop = min(start + kernel, size.value + before);
    if (adaptive) {
      start = out_size.quotient(window * size.value);
      stop = out_size.quotient((window + 1) * size.value + out_size.value - 1);
    }
    const i64 first = max(start, i64(0)), last = min(stop, size.value);
    return {first, last, max(exclusive ? last - first : stop - start, i64(1))};
  }

  INLINE Range windows_of(i64 pixel) const {
    if (adaptive) return {size.quotient(pixel * out_size.value), size.quotient((pixel + 1) * out_size.value + size.value - 1)};
    const i64 start = stride.quotient(max(pixel + before - kernel + stride.value, i64(0)));
    return {start, min(stride.quotient(pixel + before) + 1, out_size.value)};
  }
};

// In the gradient, `source` is out's gradient and `result` is x's.
struct Pool {
  const T* source;
  T* result;
  Position* winners;  // for each element of out, where in its plane of x the maximum is
  Images x, out;
  PoolAxis rows, columns;
};

// Combines term(row, column) over a rectangle. Rows come first, which keeps a long sum accurate.
template <class Rows, class Term, class Combine>
INLINE Vector over(const Rows& rows, const Rows& columns, AccT identity, Term term, Combine combine) {
  Vector total = filled<V>(identity);
#pragma unroll 1
  for (i64 row = rows.start; row < rows.stop; ++row) {
    Vector of_row = filled<V>(identity);
#pragma unroll 2
    for (i64 column = columns.start; column < columns.stop; ++column) {
      const Vector values = term(row, column);
      UNROLL for (int k = 0; k < V; ++k) of_row[k] = combine(of_row[k], values[k]);
    }
    UNROLL for (int k = 0; k < V; ++k) total[k] = combine(total[k], of_row[k]);
  }
  return total;
}

INLINE AccT add(AccT a, AccT b) { return a + b; }
INLINE AccT minus_infinity() { return AccT(__uint_as_float(0xff800000u)); }

// The first NaN wins, or else the first maximum. fmax would drop a NaN.
INLINE bool beats(AccT value, AccT best) { return best == best && !(value <= best); }

template <bool IS_MAX>
INLINE void pool(const Pool& args) {
  const i64 at = thread_in_grid();
  if (at >= args.out.vectors) return;
  const Pixel pixel = args.out.pixel(at);
  const Bounds rows = args.rows.pixels_of(pixel.row), columns = args.columns.pixels_of(pixel.column);
  const auto read = [&](i64 row, i64 column) { return load<V>(args.source + args.x.vector(pixel, row, column) * V); };
  const auto combine = [](AccT a, AccT b) { return !IS_MAX ? a + b : beats(b, a) ? b : a; };
  Vector total = over(rows, columns, IS_MAX ? minus_infinity() : 0, read, combine);
  UNROLL for (int k = 0; k < V; ++k) if (!IS_MAX) total[k] /= AccT(rows.divisor) * AccT(columns.divisor);
  store(args.result + at * V, total);
}

KERNEL(pool_max, Pool, THREADS, 4) { pool<true>(args); }
KERNEL(pool_avg, Pool, THREADS, 4) { pool<false>(args); }

KERNEL(pool_winners, Pool, THREADS, 3) {
  const i64 at = thread_in_grid(), width = args.x.columns.value;
  if (at >= args.out.vectors) return;
  const Pixel pixel = args.out.pixel(at);
  const Bounds rows = args.rows.pixels_of(pixel.row), columns = args.columns.pixels_of(pixel.column);
  Vector best = filled<V>(minus_infinity());
  auto winners = filled<V>(Position(rows.start * width + columns.start));
#pragma unroll 1
  for (i64 row = rows.start; row < rows.stop; ++row) {
#pragma unroll 2
    for (i64 column = columns.start; column < columns.stop; ++column) {
      const Vector values = load<V>(args.source + args.x.vector(pixel, row, column) * V);
      UNROLL for (int k = 0; k < V; ++k) {
        if (beats(values[k], best[k])) best[k] = values[k], winners[k] = Position(row * width + column);
      }
    }
  }
  store(args.winners + at * V, winners);
}

// Each pixel collects from the windows that hold it, so no two threads write one element.
template <bool IS_MAX>
INLINE void pool_grad(const Pool& args) {
  const i64 at = thread_in_grid();
  if (at >= args.x.vectors) return;
  const Pixel pixel = args.x.pixel(at);
  const auto share = [&](i64 row, i64 column) {
    const i64 window = args.out.vector(pixel, row, column) * V;
    Vector grads = load<V>(args.source + window);
    if constexpr (IS_MAX) {
      const auto winners = load<V>(args.winners + window);
      const Position own = Position(pixel.row * args.x.columns.value + pixel.column);
      UNROLL for (int k = 0; k < V; ++k) grads[k] = winners[k] == own ? grads[k] : 0;
    } else {
      const AccT inverse = 1 / (AccT(args.rows.pixels_of(row).divisor) * AccT(args.columns.pixels_of(column).divisor));
      UNROLL for (int k = 0; k < V; ++k) grads[k] *= inverse;
    }
    return grads;
  };
  store(args.result + at * V, over(args.rows.windows_of(pixel.row), args.columns.windows_of(pixel.column), 0, share, add));
}

KERNEL(pool_max_grad, Pool, THREADS, 3) { pool_grad<true>(args); }
KERNEL(pool_avg_grad, Pool, THREADS, 3) { pool_grad<false>(args); }
