// Division by a number that is known when a launch is planned, as a multiplication and a shift
// (Granlund and Montgomery, 1994). A GPU has no instruction that divides integers.
// The host passes a plain integer for a field of this type; see sources.py.

struct Divisor {
  i64 value;
  u64 multiplier;
  int shift;

  INLINE i64 quotient(i64 n) const { return i64((__umul64hi(u64(n), multiplier) + u64(n)) >> shift); }
  INLINE i64 remainder(i64 n) const { return n - quotient(n) * value; }

  // For n and value below 2^31, in three instructions: the multiplier's upper half, rounded up, serves.
  INLINE int quotient32(int n) const {
    const unsigned upper = unsigned((multiplier - 1) >> 32) + 1;
    return int((__umulhi(unsigned(n), upper) + unsigned(n)) >> shift);
  }
};

// Takes the last digit off a mixed-radix number. An int must be below 2^31, as must its radix.
template <class Integer>
INLINE Integer pop_digit(Integer& number, const Divisor& radix) {
  const Integer rest = sizeof(Integer) == 4 ? radix.quotient32(int(number)) : Integer(radix.quotient(number));
  const Integer digit = number - rest * Integer(radix.value);
  number = rest;
  return digit;
}
