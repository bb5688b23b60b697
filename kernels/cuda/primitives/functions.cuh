// What the primitives' expressions can call, beside CUDA's own mathematics.

// Unlike fmax and fmin these keep a NaN, and they take integers too.
template <class Value> INLINE Value maximum(Value a, Value b) { return a > b || a != a ? a : b; }
template <class Value> INLINE Value minimum(Value a, Value b) { return a < b || a != a ? a : b; }

template <class Real>
INLINE Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class Real> INLINE Complex<Real> conjugate(Complex<Real> a) { return {a.re, -a.im}; }

// Truncates, and sets the last bit if anything was lost. Rounding that to 16 bits gives what
// rounding `value` would, whereas the nearest float can land on a tie that `value` is not on.
INLINE float round_to_odd(double value) {
  const float nearest = float(value);
  const unsigned truncated = __float_as_uint(nearest) - (fabs(double(nearest)) > fabs(value));
  return __uint_as_float(truncated | (double(nearest) != value));
}

template <class Element> constexpr bool IS_COMPLEX = false;
template <class Real> constexpr bool IS_COMPLEX<Complex<Real>> = true;

// The value that a store as To must be given, so that it is rounded only once.
template <class To, class From>
INLINE acc_type<To> convert(From value) {
  if constexpr (IS_COMPLEX<To>) {
    using Real = decltype(To::re);
    if constexpr (IS_COMPLEX<From>) return {Real(value.re), Real(value.im)};
    else return {Real(value), 0};
  } else if constexpr (!is_same<To, acc_type<To>> && !is_same<From, float>) {
    return round_to_odd(double(value));
  } else {
    return acc_type<To>(value);
  }
}
