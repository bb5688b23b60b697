// cos_sim and its gradient, with a team of threads per row. Device memory is read once: a row
// that is read again, for the gradient or to rescale it, comes from the cache.
#include "common.cuh"

struct Row {
  const T *x, *y;
  i64 first, stop, step;
};

#define FOR_VECTORS(at, row) _Pragma("unroll 2") for (i64 at = row.first; at < row.stop; at += row.step)

// x * x_unit * x_inverse has norm 1, or is 0; the unit is a power of two that keeps squares in range.
struct Angle {
  Real x_unit, x_inverse, y_unit, y_inverse, cosine;
};

INLINE Several<Real, 3> products(const Row& row, Team team, Real x_unit, Real y_unit) {
  Several<Real, 3> sums = {};
  FOR_VECTORS(at, row) {
    const Vector<> xs = load(row.x + at), ys = load(row.y + at);
    FOR_LANES(k) {
      const Real a = xs[k] * x_unit, b = ys[k] * y_unit;
      sums[0] += a * a;
      sums[1] += b * b;
      sums[2] += a * b;
    }
  }
  return team.merge(sums, EachOf<Sum>());
}

INLINE bool in_range(Real square) {
  constexpr Real LARGEST = IS_DOUBLE ? 0x1p900 : 0x1p64;
  return square > 1 / LARGEST && square < LARGEST;
}

INLINE Angle measure(const Row& row, Team team) {
  Real x_unit = 1, y_unit = 1;
  Several<Real, 3> sums = products(row, team, 1, 1);
  const bool rescale = row.stop > 0 && !(in_range(sums[0]) && in_range(sums[1]));
  if (__any_sync(ALL_LANES, rescale)) {  // all teams of a warp must take part in its shuffles
    Several<Real, 2> peaks = {};
    FOR_VECTORS(at, row) {
      const Vector<> xs = load(row.x + at), ys = load(row.y + at);
      FOR_LANES(k) peaks = EachOf<Max>()(peaks, {{fabs(xs[k]), fabs(ys[k])}});
    }
    peaks = team.merge(peaks, EachOf<Max>());
    if (rescale) x_unit = unit_for(peaks[0]), y_unit = unit_for(peaks[1]);
    sums = products(row, team, x_unit, y_unit);
  }
  const Real x_inverse = sums[0] == 0 ? 0 : 1 / sqrt(sums[0]);
  const Real y_inverse = sums[1] == 0 ? 0 : 1 / sqrt(sums[1]);
  return {x_unit, x_inverse, y_unit, y_inverse, sums[2] * x_inverse * y_inverse};
}

// A team whose number is past the last row gets an empty one, and still joins the shuffles.
INLINE Row row_at(const T* x, const T* y, i64 number, i64 rows, i64 length, int broadcast, Team team) {
  const i64 base = smaller(number, rows - 1) * length;
  return {x + base, y + (broadcast ? 0 : base), team.rank() * V, number < rows ? length : 0, team.size * V};
}

#define FOR_ROWS(number, team)                                                               \
  for (i64 start = i64(blockIdx.x) * team.per_block(), number = start + team.number(),       \
           stride = i64(gridDim.x) * team.per_block();                                       \
       start < rows; start += stride, number += stride)

KERNEL(256) forward(const T* __restrict__ x, const T* __restrict__ y, T* __restrict__ out, i64 rows,
                    i64 length, int broadcast, int team_size) {
  const Team team = {team_size};
  FOR_ROWS(number, team) {
    const Real cosine = measure(row_at(x, y, number, rows, length, broadcast, team), team).cosine;
    if (number < rows && team.rank() == 0) out[number] = T(cosine > 1 ? 1 : cosine < -1 ? -1 : cosine);
  }
}

// For a broadcast y, each team adds its rows' terms into a row of its own in y_sums, which is
// zeroed [teams, length], and sum_teams adds those up.
KERNEL(256) backward(const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ out_grad,
                     T* __restrict__ x_grad, T* __restrict__ y_grad, Real* __restrict__ y_sums,
                     i64 rows, i64 length, int broadcast, int team_size) {
  const Team team = {team_size};
  const i64 own = (i64(blockIdx.x) * team.per_block() + team.number()) * length;
  FOR_ROWS(number, team) {
    const Row row = row_at(x, y, number, rows, length, broadcast, team);
    const Angle angle = measure(row, team);
    const Real g = Real(out_grad[smaller(number, rows - 1)]);
    FOR_VECTORS(at, row) {
      Vector<> xs = load(row.x + at), ys = load(row.y + at);
      FOR_LANES(k) {
        const Real a = xs[k] * angle.x_unit * angle.x_inverse, b = ys[k] * angle.y_unit * angle.y_inverse;
        xs[k] = (b - angle.cosine * a) * g * angle.x_inverse * angle.x_unit;
        ys[k] = (a - angle.cosine * b) * g * angle.y_inverse * angle.y_unit;
      }
      if (x_grad) xs.store(x_grad + number * length + at);
      if (y_grad) ys.store(y_grad + number * length + at);
      if (y_sums) {
        Vector<Real> sums = load(y_sums + own + at);
        FOR_LANES(k) sums[k] += ys[k];
        sums.store(y_sums + own + at);
      }
    }
  }
}

KERNEL(256) sum_teams(const Real* __restrict__ y_sums, T* __restrict__ y_grad, i64 teams, i64 length,
                      int columns) {
  for (i64 start = i64(blockIdx.x) * columns; start < length; start += i64(gridDim.x) * columns) {
    const i64 column = start + threadIdx.x % columns;
    double total = 0;
    if (column < length) {
      for (i64 team = threadIdx.x / columns; team < teams; team += blockDim.x / columns) {
        total += y_sums[team * length + column];
      }
    }
    total = merge_columns(total, columns, Sum());
    if (column < length && int(threadIdx.x) < columns) y_grad[column] = T(Real(total));
  }
}
