// Arithmetic that reads the same for Real and Complex<Real>. T is one of the two.
#include "exponent.cuh"

using Pair = Complex<Real>;

INLINE Pair operator+(Pair a, Pair b) { return {a.re + b.re, a.im + b.im}; }
INLINE Pair operator-(Pair a, Pair b) { return {a.re - b.re, a.im - b.im}; }
INLINE Pair operator*(Pair a, Pair b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
INLINE Pair operator*(Pair a, Real b) { return {a.re * b, a.im * b}; }

INLINE Real re(Real a) { return a; }
INLINE Real re(Pair a) { return a.re; }
INLINE Real im(Real) { return 0; }
INLINE Real im(Pair a) { return a.im; }
INLINE Real conjugate(Real a) { return a; }
INLINE Pair conjugate(Pair a) { return {a.re, -a.im}; }
INLINE Real square(T a) { return re(a * conjugate(a)); }
INLINE T element(Real a) { return T{a}; }

INLINE Real not_a_number() { return Real(__uint_as_float(0x7fc00000u)); }

// The larger part's size. NaN counts as infinite, so that a maximum keeps it.
INLINE Real magnitude(T a) {
  const bool is_nan = re(a) != re(a) || im(a) != im(a);
  return is_nan ? Real(__uint_as_float(0x7f800000u)) : fmax(fabs(re(a)), fabs(im(a)));
}

// A power of two that brings a matrix's largest magnitude near 1, or NaN if that is infinite.
INLINE Real scale_for(Real peak) {
  const int exponent = min(exponent_of(peak) + 1, MAX_EXPONENT<Real>);
  return peak - peak == 0 ? power_of_two<Real>(-exponent) : not_a_number();
}
