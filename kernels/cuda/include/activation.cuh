// out = x F(x), where F(-x) = 1 - F(x). With a = |x|, out = max(x, 0) - a F(-a): only the small
// tail is computed, so nothing cancels. X is the type of x in memory.

using Real = acc_type<X>;

constexpr bool IS_16_BIT = sizeof(X) == 2;
constexpr Real LOG2_E = 1.4426950408889634;

// F(-a) and F'(a), each over a common factor.
struct Tail {
  Real factor, lower, density;
};

// The coefficients start with the constant term.
template <class... Higher>
INLINE float horner(float t, double constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return float(constant);
  else return fma(horner(t, higher...), t, float(constant));
}

// Φ(-a) exp(a² / 2), by minimax polynomials for a <= 14. Beyond that the exponential is 0.
INLINE float scaled_normal_tail(float a) {
  if constexpr (IS_16_BIT) {  // within 1e-5 of itself, and Φ within 1e-7
    const float t = fast_reciprocal(4 + a);
    return t * horner(t, 0.3965389, 1.7373481, 2.6033792, 63.033424, -231.23512, 1297.3601, -1401.5493);
  } else {  // within 5e-8 of itself
    const float t = fast_reciprocal(3 + a);
    return t * horner(fma(6.0f, t, -1.0f), 0.7290836691873361, 0.5093322851078582, 0.23001934944294403,
                      0.047256100238368494, -0.010479935952345422, -0.006923919430301922,
                      0.0010760370897152669, 0.0009032486248594883, -0.00026676448689660735);
  }
}

struct Normal {
  INLINE Tail operator()(Real a) const {
    constexpr Real ROOT_HALF = 0.7071067811865476, PEAK_DENSITY = 0.3989422804014327;
    if (sizeof(Real) == 8) return {1, erfc(a * ROOT_HALF) / 2, exp(a * a / -2) * PEAK_DENSITY};
    return {fast_exp2(a * a * (-LOG2_E / 2)), scaled_normal_tail(a), PEAK_DENSITY};
  }
};

// The tail of sigmoid(w), for w = a * rate and dw/da = slope. Rounding w to base 2 for the
// hardware's exponential costs about w ulps of float32, so only 16-bit data takes that way.
INLINE Tail logistic_tail(Real a, Real rate, Real log2_rate, Real slope) {
  const Real power = IS_16_BIT ? fast_exp2(-a * log2_rate) : exp(-a * rate);
  const Real upper = IS_16_BIT ? fast_reciprocal(1 + power) : 1 / (1 + power);
  return {power * upper, 1, upper * slope};
}

struct Logistic {
  INLINE Tail operator()(Real a) const { return logistic_tail(a, 1, LOG2_E, 1); }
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
INLINE Real activation(Real x, Real saturated, Distribution distribution) {
  const Real a = clamped_magnitude(x, saturated);
  const Tail tail = distribution(a);
  return fmax(x, Real(0)) - a * tail.lower * tail.factor;
}

template <class Distribution>
INLINE Real activation_slope(Real x, Real saturated, Distribution distribution) {
  const Real a = clamped_magnitude(x, saturated);
  const Tail tail = distribution(a);
  const Real slope = tail.factor * (tail.lower - a * tail.density);
  return x < 0 ? slope : 1 - slope;
}
