// Arithmetic that reads the same for Real and Complex<Real>.
#include "common.cuh"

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

// The value that lane `source` of this thread's group of V lanes holds.
INLINE Real from_lane(Real a, int source) { return __shfl_sync(ALL_LANES, a, source, V); }
INLINE Pair from_lane(Pair a, int source) { return {from_lane(a.re, source), from_lane(a.im, source)}; }
