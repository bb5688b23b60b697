// out = x F(x), where F(-x) = 1 - F(x). With a = |x|, out = max(x, 0) - a F(-a): only the small
// tail is computed, so nothing cancels.

using Real = acc_type<X>;

[[maybe_unused]] constexpr double LOG2_E = 1.4426950408889634;

// F(-a) and F'(a), each over a common factor.
struct Tail {
  Real factor, lower, density;
};

struct Normal {
  template <class Real>
  INLINE Tail operator()(Real a) const {
    constexpr Real ROOT_HALF = 0.7071067811865476, PEAK_DENSITY = 0.3989422804014327;
    if constexpr (sizeof(Real) == 8) {
      return {1, erfc(a * ROOT_HALF) / 2, exp(a * a / -2) * PEAK_DENSITY};
    } else {
      // Φ(-a) exp(a² / 2) (3 + a) as a polynomial in (3 - a) / (3 + a), within 5e-8 for a <= 14.
      constexpr float MILLS[] = {0.7290836691873361f,    0.5093322851078582f,   0.23001934944294403f,
                                 0.047256100238368494f,  -0.010479935952345422f, -0.006923919430301922f,
                                 0.0010760370897152669f, 0.0009032486248594883f, -0.00026676448689660735f};
      const float t = fast_reciprocal(3 + a), ratio = fma(6.0f, t, -1.0f);
      float sum = MILLS[8];
      UNROLL for (int k = 7; k >= 0; --k) sum = fma(sum, ratio, MILLS[k]);
      return {fast_exp2(a * a * float(-LOG2_E / 2)), sum * t, PEAK_DENSITY};
    }
  }
};

// sigmoid(-w) and its slope, for w = a `rate`. The hardware's exponential loses about w ulps of
// float32, which only a 16-bit result cannot see.
INLINE Tail logistic_tail(Real a, Real rate, Real rate_in_bits, Real slope) {
  constexpr bool IS_16_BIT = sizeof(X) == 2;
  const Real power = IS_16_BIT ? fast_exp2(-a * rate_in_bits) : exp(-a * rate);
  const Real upper = IS_16_BIT ? fast_reciprocal(1 + power) : 1 / (1 + power);
  return {power * upper, 1, upper * slope};
}

struct Logistic {
  INLINE Tail operator()(Real a) const { return logistic_tail(a, 1, Real(LOG2_E), 1); }
};

struct CubicLogistic {  // F(x) = sigmoid(linear x + cubic x³)
  double linear, cubic;  // constants, which the compiler folds
  INLINE Tail operator()(Real a) const {
    const auto quadratic = [&](double low, double high) { return Real(low) + Real(high) * (a * a); };
    return logistic_tail(a, quadratic(linear, cubic), quadratic(linear * LOG2_E, cubic * LOG2_E),
                         quadratic(linear, 3 * cubic));
  }
};

// The comparison keeps a NaN.
INLINE Real clamped_magnitude(Real x, Real saturated) {
  return fabs(x) > saturated ? saturated : fabs(x);
}

template <class Distribution>
INLINE Real gate(Real x, Real saturated, Distribution distribution) {
  const Real a = clamped_magnitude(x, saturated);
  const Tail tail = distribution(a);
  return fmax(x, Real(0)) - a * tail.lower * tail.factor;
}

template <class Distribution>
INLINE Real gate_slope(Real x, Real saturated, Distribution distribution) {
  const Real a = clamped_magnitude(x, saturated);
  const Tail tail = distribution(a);
  const Real slope = tail.factor * (tail.lower - a * tail.density);
  return x < 0 ? slope : 1 - slope;
}

#include "elementwise.cuh"
