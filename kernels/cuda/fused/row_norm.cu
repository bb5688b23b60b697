// layer_norm, rms_norm and their gradients. A team sums a row, and then reads it again from cache.
#include "normalise.cuh"

INLINE void apply(const T* x, T* y, const Row& walk, i64 length, const Normaliser& row, Affine scale,
                  Affine bias) {
  FOR_VECTORS(at, walk) {
    Vector<> values = load(x + at);
    const i64 column = at - walk.run * length;
    const Vector<> gains = scale.from(column), intercepts = bias.from(column);
    FOR_LANES(k) values[k] = ((values[k] - row.mean) * row.rstd + row.offset) * gains[k] + intercepts[k];
    values.store(y + at);
  }
}

KERNEL(256) layer_norm(const T* __restrict__ x, const void* scale, const void* bias,
                       T* __restrict__ y, Real* mean, Real* variance, int scale_is_wide,
                       int bias_is_wide, i64 rows, i64 length, int team_size, double epsilon) {
  const Team team = {team_size};
  FOR_ROUNDS(round, rows, team) {
    const Row walk(round, rows, length, team);
    const Normaliser row = settle(summarise(x, walk, length, team), epsilon,
                                  walk.inside && team.rank() == 0, walk.run, mean, variance);
    if (y) apply(x, y, walk, length, row, {scale, scale_is_wide, 1}, {bias, bias_is_wide, 0});
  }
}

// Σ(x * unit)², and the largest |x|.
struct Squares {
  Real sum, peak;
};

INLINE Squares sum_squares(const T* x, const Row& walk, Team team, Real unit) {
  Squares own = {};
  FOR_LEGS(leg, walk) {
    Real recent = 0;
    FOR_VECTORS(at, leg) {
      const Vector<> values = load(x + at);
      FOR_LANES(k) {
        recent += (values[k] * unit) * (values[k] * unit);
        own.peak = fmax(own.peak, fabs(values[k]));
      }
    }
    own.sum += recent;
  }
  return team.merge(own, [](Squares a, Squares b) { return Squares{a.sum + b.sum, fmax(a.peak, b.peak)}; });
}

KERNEL(256) rms_norm(const T* __restrict__ x, const void* scale, T* __restrict__ y, Real* inv_rms,
                     int scale_is_wide, i64 rows, i64 length, int team_size, double root_epsilon) {
  constexpr int SAFE_EXPONENT = IS_DOUBLE ? 400 : 36;  // neither a square nor their sum leaves the range
  const Team team = {team_size};
  FOR_ROUNDS(round, rows, team) {
    const Row walk(round, rows, length, team);
    Squares squares = sum_squares(x, walk, team, 1);
    const Real peak = fmax(squares.peak, Real(root_epsilon));
    const int exponent = exponent_of(peak);
    const Real unit = max(exponent, -exponent) > SAFE_EXPONENT ? unit_for(peak) : 1;
    // All the teams of a warp take part in a merge, so they repeat together.
    if (__any_sync(ALL_LANES, unit != 1)) squares = sum_squares(x, walk, team, unit);
    const Real floor = Real(root_epsilon * unit), spoiled = squares.peak - squares.peak;
    const Real inverse = unit / sqrt(squares.sum / Real(length > 0 ? length : 1) + floor * floor) + spoiled;
    if (inv_rms && walk.inside && team.rank() == 0) inv_rms[walk.run] = inverse;
    if (y) apply(x, y, walk, length, {0, inverse, 0}, {scale, scale_is_wide, 1}, {nullptr, 0, 0});
  }
}

// With no mean this is rms_norm's gradient, and `spread` is inv_rms in place of the variance.
KERNEL(256) gradient_rows(const T* __restrict__ x, const T* __restrict__ y_grad, const void* scale,
                          const Real* mean, const Real* spread, T* __restrict__ x_grad,
                          Real* normalisers, int scale_is_wide, i64 rows, i64 length, int team_size,
                          double epsilon) {
  const Team team = {team_size};
  const Affine gains = {scale, scale_is_wide, 1};
  FOR_ROUNDS(round, rows, team) {
    const Row walk(round, rows, length, team);
    const i64 row = walk.inside ? walk.run : 0, base = row * length;
    const Real centre = mean ? mean[row] : 0;
    const Real rstd = mean ? inverse_std(spread[row], epsilon) : spread[row];
    Terms terms = {};
    FOR_VECTORS(at, walk) {
      const Vector<> values = load(x + at), dy = load(y_grad + at), gain = gains.from(at - base);
      FOR_LANES(k) add(terms, (values[k] - centre) * rstd, dy[k] * gain[k]);
    }
    if (!mean) terms[E] = terms[DY] = 0;
    const Line line = fit_line(team.merge(terms, EachOf<Sum>()), length, centre, rstd);
    if (normalisers && walk.inside && team.rank() == 0) {
      reinterpret_cast<Normaliser*>(normalisers)[row] = {centre, rstd, line.offset};
    }
    if (!x_grad) continue;
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + at);
      const Vector<> dy = load(y_grad + at), gain = gains.from(at - base);
      FOR_LANES(k) values[k] = line.x_grad(values[k], dy[k] * gain[k]);
      values.store(x_grad + at);
    }
  }
}

using Pair = Several<Real, 2>;  // Σdy·xn and Σdy, in memory as [parts, length]

KERNEL(256) sum_columns(const T* __restrict__ x, const T* __restrict__ y_grad,
                        const Real* normalisers, Real* sums, i64 parts, i64 rows, i64 length,
                        int columns) {
  FOR_PIECES(piece, parts * Band::count(length, columns)) {
    const Band walk(piece, parts, rows, length, columns);
    const Normaliser* row = reinterpret_cast<const Normaliser*>(normalisers);
    i64 number = walk.first / length;
    Pair own[V] = {};
    FOR_VECTORS(at, walk) {
      const Vector<> values = load(x + at), dy = load(y_grad + at);
      const Normaliser by = row[number];
      FOR_LANES(k) {
        own[k][0] += dy[k] * ((values[k] - by.mean) * by.rstd + by.offset);
        own[k][1] += dy[k];
      }
      number += blockDim.x / columns;
    }
    FOR_LANES(k) {
      const Pair all = merge_columns(own[k], columns, EachOf<Sum>());
      if (walk.leads(columns)) reinterpret_cast<Pair*>(sums)[walk.part * length + walk.channel + k] = all;
    }
  }
}

// A block takes WARP neighbouring columns, and its warps share out the parts.
KERNEL(256) add_parts(const Real* sums, void* scale_grad, void* bias_grad, int scale_is_wide,
                      int bias_is_wide, i64 parts, i64 length) {
  FOR_PIECES(piece, (length + WARP - 1) / WARP) {
    const i64 column = piece * WARP + threadIdx.x % WARP;
    Several<double, 2> total = {};
    for (i64 part = threadIdx.x / WARP; part < parts && column < length; part += blockDim.x / WARP) {
      const Pair pair = reinterpret_cast<const Pair*>(sums)[part * length + column];
      total[0] += pair[0];
      total[1] += pair[1];
    }
    total = merge_columns(total, WARP, EachOf<Sum>());
    if (threadIdx.x < WARP && column < length) {
      write(scale_grad, scale_is_wide, column, total[0]);
      write(bias_grad, bias_is_wide, column, total[1]);
    }
  }
}
