// The mathematics that group_norm, layer_norm and rms_norm share. Each thread sums about a shift
// of its own, and the summaries are merged pairwise, so an offset in the data costs no accuracy.
#include "walks.cuh"

// scale or bias: absent, in the element type, or in float32 beside 16-bit elements.
struct Affine {
  const void* data;
  int is_wide;
  Real absent;
  INLINE Real operator[](i64 c) const {
    if (!data) return absent;
    return is_wide ? static_cast<const Real*>(data)[c] : Real(static_cast<const T*>(data)[c]);
  }
  INLINE Vector<> from(i64 c) const {  // the address must suit a vector
    Vector<> values;
    if (data && !is_wide) return load(static_cast<const T*>(data) + c);
    Vector<Real> wide;
    if (data) wide = load(static_cast<const Real*>(data) + c);
    FOR_LANES(k) values[k] = data ? wide[k] : absent;
    return values;
  }
};

INLINE void write(void* target, int is_wide, i64 channel, double value) {
  if (!target) return;
  if (is_wide) static_cast<Real*>(target)[channel] = Real(value);
  else static_cast<T*>(target)[channel] = T(Real(value));
}

INLINE Real inverse_std(Real variance, double epsilon) { return Real(1 / sqrt(variance + epsilon)); }

// Some of a group's n elements: their number over n, their mean as shift + offset, and their
// squared deviations from that mean, summed and divided by n.
struct Summary {
  Real weight, shift, offset, spread;
};

struct MergeSummaries {  // Chan, Golub and LeVeque's update
  INLINE Summary operator()(const Summary& a, const Summary& b) const {
    if (a.weight == 0) return b;
    if (b.weight == 0) return a;
    const Real weight = a.weight + b.weight, share = b.weight / weight;
    const Real gap = (b.shift - a.shift) + (b.offset - a.offset);
    return {weight, a.shift, a.offset + gap * share, a.spread + b.spread + gap * a.weight * share * gap};
  }
};

struct Moments {
  Real shift, linear, square;
  INLINE void add(Real value, Real weight) {
    const Real d = value - shift, weighted = d * weight;
    linear += weighted;
    square += weighted * d;
  }
  INLINE Summary summary(Real weight) const {
    const Real offset = linear / weight;
    return {weight, shift, offset, square - linear * offset};
  }
  // If the shift is so far from the mean that the spread cancels, or the square overflows,
  // moves it there and empties the sums, which must then be taken again.
  INLINE bool recentre(Real weight) {
    const Summary found = summary(weight);
    if (square / 3 <= found.spread && square - square == 0) return false;
    *this = {shift + found.offset};
    return true;
  }
};

// Three of a thread's own vectors. Their median is a shift that one outlier cannot drag away.
template <class Walk>
INLINE Vector<> typical(const T* x, const Walk& walk) {
  const i64 second = walk.first + walk.step, third = second + walk.step;
  Vector<> a = load(x + walk.first);
  if (third >= walk.stop) return a;
  const Vector<> b = load(x + second), c = load(x + third);
  FOR_LANES(k) a[k] = fmax(fmin(a[k], b[k]), fmin(fmax(a[k], b[k]), c[k]));
  return a;
}

// xn = (x - mean) * rstd + offset, where offset makes up for the rounding of the mean.
struct Normaliser {
  Real mean, rstd, offset;
};

INLINE Normaliser settle(const Summary& all, double epsilon, bool leads, i64 unit, Real* mean,
                         Real* variance) {
  const Real rounded = all.shift + all.offset, spread = all.spread < 0 ? 0 : all.spread;
  const Real rstd = inverse_std(spread, epsilon);
  if (leads) {
    if (mean) mean[unit] = rounded;
    if (variance) variance[unit] = spread;
  }
  return {rounded, rstd, ((rounded - all.shift) - all.offset) * rstd};
}

INLINE Summary summarise(const T* run, const Stretch& walk, i64 length, Team team) {
  Summary own = {};
  if (walk.first < walk.stop) {
    const Real weight = 1 / Real(length);
    const Vector<> shifts = typical(run, walk);
    Moments moments = {shifts[0]};
    FOR_LANES(k) moments.shift += (shifts[k] - shifts[0]) / V;
    Real share;
    bool again = false;
    do {
      int vectors = 0;
      FOR_VECTORS(at, walk) {
        const Vector<> values = load(run + at);
        FOR_LANES(k) moments.add(values[k], weight);
        ++vectors;
      }
      share = Real(vectors) * V * weight;
      again = !again && moments.recentre(share);
    } while (again);
    own = moments.summary(share);
  }
  return team.merge(own, MergeSummaries());
}

// The gradient. With e = (x - mean) * rstd for the saved, rounded mean, xn = e + offset, where
// offset = -mean(e). So all that is needed is Σe, Σdy and Σdy·e.
using Terms = Several<Real, 3>;
enum { E, DY, DY_E };

INLINE void add(Terms& terms, Real e, Real dy) {
  terms[E] += e;
  terms[DY] += dy;
  terms[DY_E] += dy * e;
}

// x_grad = (dy * scale - (constant + slope * e)) * rstd
struct Line {
  Real mean, rstd, offset, constant, slope;
  INLINE Real x_grad(Real x, Real g) const { return (g - (constant + slope * ((x - mean) * rstd))) * rstd; }
};

// From a group's sums, with DY and DY_E already weighted by scale.
template <class Totals>
INLINE Line fit_line(const Totals& total, i64 count, Real mean, Real rstd) {
  using Number = decltype(total[E] + total[E]);
  const Number offset = -total[E] / Number(count), g_mean = total[DY] / Number(count);
  const Number slope = total[DY_E] / Number(count) + offset * g_mean;  // mean(g * xn)
  return {mean, rstd, Real(offset), Real(g_mean + offset * slope), Real(slope)};
}
