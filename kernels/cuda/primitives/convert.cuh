// The conversions of cast.
#include "functions.cuh"

// Truncates, and sets the last bit if anything was lost. Rounding that to fewer bits gives what
// rounding `value` would, whereas the nearest float can land on a tie that `value` is not on.
INLINE float round_to_odd(double value) {
  const float nearest = float(value);
  const unsigned truncated = __float_as_uint(nearest) - (fabs(double(nearest)) > fabs(value));
  return __uint_as_float(truncated | (double(nearest) != value));
}

// Rounds an int64 to odd directly, since a float64 could not hold every value.
INLINE float round_to_odd(i64 value) {
  const u64 size = u64(absolute(value));
  const float nearest = float(size);
  const unsigned truncated = __float_as_uint(nearest) - (u64(nearest) > size);
  return __uint_as_float(truncated | (u64(nearest) != size) | unsigned(value < 0) << 31);
}

// Toward 0. C++ leaves NaN, and what is out of range, undefined.
template <class Integer, class Real>
INLINE Integer saturate(Real value) {
  const Integer low = lowest<Integer>(), high = Integer(~low);
  if (value != value) return 0;
  return value <= Real(low) ? low : value >= Real(high) ? high : Integer(value);
}

template <class Element> constexpr bool IS_COMPLEX = false;
template <class Real> constexpr bool IS_COMPLEX<Complex<Real>> = true;

// The value that a store as To must be given, so that it is rounded only once.
template <class To, class From>
INLINE acc_type<To> convert(From value) {
  [[maybe_unused]] constexpr bool is_narrow_float = !is_same<acc_type<To>, To>;
  if constexpr (IS_COMPLEX<To>) {
    using Real = decltype(To::re);
    if constexpr (IS_COMPLEX<From>) return {Real(value.re), Real(value.im)};
    else return {Real(value), 0};
  } else if constexpr (IS_INTEGER<To> && (is_same<From, float> || is_same<From, double>)) {
    return saturate<To>(value);
  } else if constexpr (is_narrow_float && is_same<From, double>) {
    return round_to_odd(value);
  } else if constexpr (is_narrow_float && IS_INTEGER<From> && sizeof(From) >= 4) {
    return round_to_odd(i64(value));
  } else {
    return acc_type<To>(value);
  }
}
