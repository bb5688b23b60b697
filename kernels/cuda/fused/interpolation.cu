// nearest_interp and, with BILINEAR, bilinear_interp, and their gradients.
// A first launch lists each row's and column's taps, as opdefs/images does. That takes float64,
// which is slow on many GPUs. In the second, a thread makes one vector of its result.
#include "images.cuh"

using Vector = Array<AccT, V>;

// Output pixel k has weights[0] of input pixel `low`, and weights[1] of the next.
struct Taps {
  i64 low;
  AccT weights[2];
};

struct Axis {
  i64 size, out_size;
  i64 first_tap, first_start;  // where its entries are in the tables
  double ratio, shift;

  INLINE Taps taps_of(i64 k) const {
    if constexpr (!BILINEAR) {
      return {min(i64(double(__fmul_rn(float(k), float(ratio))) + shift), size - 1), {1, 0}};
    } else {
      double source = fmin(fmax(__dmul_rn(double(k) + shift, ratio) - shift, 0.0), double(size - 1));
      if (fabs(source - rint(source)) < 0x1p-50 * (source + 1)) source = rint(source);
      const double fraction = source - floor(source);
      return {i64(source), {AccT(1 - fraction), AccT(fraction)}};
    }
  }
};

// In the gradient, `source` is out's gradient and `result` is x's.
struct Interpolation {
  const T* source;
  T* result;
  void* taps;
  i64* starts;  // for each input pixel and one more, the first output whose `low` is not below it
  Images x, out;
  Axis axes[2];

  INLINE Taps& tap(int axis, i64 k) const { return static_cast<Taps*>(taps)[axes[axis].first_tap + k]; }
  INLINE i64& start(int axis, i64 pixel) const { return starts[axes[axis].first_start + pixel]; }
};

KERNEL(interpolation_taps, Interpolation, THREADS, 4) {
  const i64 at = thread_in_grid();
  UNROLL for (int n = 0; n < 2; ++n) {
    const Axis& axis = args.axes[n];
    if (at < axis.out_size) args.tap(n, at) = axis.taps_of(at);
    if (!args.starts || at > axis.size) continue;
    i64 low = 0, high = axis.out_size;
    while (low < high) {
      const i64 middle = (low + high) >> 1;
      if (axis.taps_of(middle).low < at) low = middle + 1;
      else high = middle;
    }
    args.start(n, at) = low;
  }
}

// A tap with no weight is not read, since 0 * inf is NaN.
template <class Read>
INLINE void add_weighted(Vector& sums, AccT weight, Read read) {
  if (weight == 0) return;
  const Vector values = read();
  UNROLL for (int k = 0; k < V; ++k) sums[k] = fma(weight, values[k], sums[k]);
}

KERNEL(interpolate, Interpolation, THREADS, 3) {
  const i64 at = thread_in_grid();
  if (at >= args.out.vectors) return;
  const Pixel pixel = args.out.pixel(at);
  const Taps down = args.tap(0, pixel.row), across = args.tap(1, pixel.column);
  const auto read = [&](int s, int t) {
    return load_packed<V>(args.source + args.x.vector(pixel, down.low + s, across.low + t) * V);
  };
  if constexpr (!BILINEAR) {
    store_packed(args.result + at * V, read(0, 0));
  } else {
    Vector total = {};
    UNROLL for (int s = 0; s < 2; ++s) {
      add_weighted(total, down.weights[s], [&] {
        Vector of_row = {};
        UNROLL for (int t = 0; t < 2; ++t) add_weighted(of_row, across.weights[t], [&] { return unpack(read(s, t)); });
        return of_row;
      });
    }
    store(args.result + at * V, total);
  }
}

// Σ weight * term(k), over the outputs k that read an input pixel.
template <class Term>
INLINE Vector collect(const Interpolation& args, int axis, i64 pixel, Term term) {
  Vector total = {};
  const i64 stop = args.start(axis, pixel + 1);
#pragma unroll 1
  for (i64 k = args.start(axis, max(pixel - BILINEAR, i64(0))); k < stop; ++k) {
    const Taps& taps = args.tap(axis, k);
    add_weighted(total, BILINEAR ? taps.weights[pixel - taps.low] : 1, [&] { return term(k); });
  }
  return total;
}

KERNEL(interpolate_grad, Interpolation, THREADS, 3) {
  const i64 at = thread_in_grid();
  if (at >= args.x.vectors) return;
  const Pixel pixel = args.x.pixel(at);
  store(args.result + at * V, collect(args, 0, pixel.row, [&](i64 row) {
    return collect(args, 1, pixel.column, [&](i64 column) { return load<V>(args.source + args.out.vector(pixel, row, column) * V); });
  }));
}
