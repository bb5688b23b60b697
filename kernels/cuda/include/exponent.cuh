// Exact scaling by powers of two, from a number's bits.

// The largest e for which 2^e and 2^-e are both normal.
template <class Real> constexpr int MAX_EXPONENT = sizeof(Real) == 4 ? 126 : 1022;

// floor(log2 |value|), kept within MAX_EXPONENT. Zero gets the least; infinity and NaN the most.
template <class Real>
INLINE int exponent_of(Real value) {
  constexpr int LIMIT = MAX_EXPONENT<Real>;
  int biased;
  if constexpr (sizeof(Real) == 4) biased = __float_as_uint(value) >> 23 & 0xff;
  else biased = int(__double_as_longlong(value) >> 52) & 0x7ff;
  return max(-LIMIT, min(LIMIT, biased - LIMIT - 1));
}

// 2^exponent for an exponent up to MAX_EXPONENT, and 0 where that is not normal.
template <class Real>
INLINE Real power_of_two(int exponent) {
  const int biased = max(exponent + MAX_EXPONENT<Real> + 1, 0);
  if constexpr (sizeof(Real) == 4) return __uint_as_float(unsigned(biased) << 23);
  else return __longlong_as_double(i64(biased) << 52);
}
