// softmax and its gradient, on x as [outer, length, inner]. One pass reduces and a second writes.
// With inner = 1 a team takes a row; otherwise a block takes a band of columns.
#include "walks.cuh"

// Σexp(x - peak), with the largest x so far as the peak. That starts finite, so that a masked
// element adds exp(-inf) = 0 and not NaN.
struct Powers {
  Real peak, sum;
  static INLINE Powers none() { return {Real(IS_DOUBLE ? -1.7976931348623157e308 : -3.4028234663852886e38), 0}; }
  INLINE void raise(Real candidate) {
    if (!(candidate > peak)) return;
    sum *= exp(peak - candidate);
    peak = candidate;
  }
  INLINE Real of(Real x) const { return exp(x - peak); }
};

struct MergePowers {
  INLINE Powers operator()(Powers a, Powers b) const {
    a.raise(b.peak);
    b.raise(a.peak);
    return {a.peak, a.sum + b.sum};
  }
};

KERNEL(256) forward_rows(const T* __restrict__ x, T* __restrict__ out, i64 rows, i64 length, int team_size) {
  const Team team = {team_size};
  FOR_ROUNDS(round, rows, team) {
    const Row walk(round, rows, length, team);
    Powers powers = Powers::none();
    FOR_LEGS(leg, walk) {
      Powers recent = {powers.peak, 0};
      FOR_VECTORS(at, leg) {
        const Vector<> values = load(x + at);
        Real peak = values[0];
        FOR_LANES(k) peak = fmax(peak, values[k]);
        recent.raise(peak);
        FOR_LANES(k) recent.sum += recent.of(values[k]);
      }
      powers = MergePowers()(powers, recent);
    }
    powers = team.merge(powers, MergePowers());
    const Real inverse = 1 / powers.sum;
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + at);
      FOR_LANES(k) values[k] = powers.of(values[k]) * inverse;
      values.store(out + at);
    }
  }
}

KERNEL(256) forward_bands(const T* __restrict__ x, T* __restrict__ out, i64 outer, i64 length,
                          i64 inner, int columns) {
  FOR_PIECES(piece, outer * Band::count(inner, columns)) {
    const Band walk(piece, 1, length, inner, columns);
    Powers powers[V];
    Vector<> inverses;
    FOR_LANES(k) powers[k] = Powers::none();
    FOR_LEGS(leg, walk) {
      Powers recent[V];
      FOR_LANES(k) recent[k] = {powers[k].peak, 0};
      FOR_VECTORS(at, leg) {
        const Vector<> values = load(x + at);
        FOR_LANES(k) {
          recent[k].raise(values[k]);
          recent[k].sum += recent[k].of(values[k]);
        }
      }
      FOR_LANES(k) powers[k] = MergePowers()(powers[k], recent[k]);
    }
    FOR_LANES(k) {
      powers[k] = merge_columns(powers[k], columns, MergePowers());
      inverses[k] = 1 / powers[k].sum;
    }
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + at);
      FOR_LANES(k) values[k] = powers[k].of(values[k]) * inverses[k];
      values.store(out + at);
    }
  }
}

// Each lane's Σ out * out_grad.
template <class Walk>
INLINE Vector<> sum_products(const T* out, const T* out_grad, const Walk& walk) {
  Vector<> sums = {};
  FOR_LEGS(leg, walk) {
    Vector<> recent = {};
    FOR_VECTORS(at, leg) {
      const Vector<> shares = load(out + at), dy = load(out_grad + at);
      FOR_LANES(k) recent[k] += shares[k] * dy[k];
    }
    FOR_LANES(k) sums[k] += recent[k];
  }
  return sums;
}

template <class Walk>
INLINE void write_gradient(const T* out, const T* out_grad, T* x_grad, const Walk& walk, const Vector<>& means) {
  FOR_VECTORS(at, walk) {
    Vector<> values = load(out + at);
    const Vector<> dy = load(out_grad + at);
    FOR_LANES(k) values[k] *= dy[k] - means[k];
    values.store(x_grad + at);
  }
}

KERNEL(256) backward_rows(const T* __restrict__ out, const T* __restrict__ out_grad,
                          T* __restrict__ x_grad, i64 rows, i64 length, int team_size) {
  const Team team = {team_size};
  FOR_ROUNDS(round, rows, team) {
    const Row walk(round, rows, length, team);
    Vector<> means = sum_products(out, out_grad, walk);
    Real mean = 0;
    FOR_LANES(k) mean += means[k];
    mean = team.merge(mean, Sum());
    FOR_LANES(k) means[k] = mean;
    write_gradient(out, out_grad, x_grad, walk, means);
  }
}

KERNEL(256) backward_bands(const T* __restrict__ out, const T* __restrict__ out_grad,
                           T* __restrict__ x_grad, i64 outer, i64 length, i64 inner, int columns) {
  FOR_PIECES(piece, outer * Band::count(inner, columns)) {
    const Band walk(piece, 1, length, inner, columns);
    Vector<> means = sum_products(out, out_grad, walk);
    FOR_LANES(k) means[k] = merge_columns(means[k], columns, Sum());
    write_gradient(out, out_grad, x_grad, walk, means);
  }
}
