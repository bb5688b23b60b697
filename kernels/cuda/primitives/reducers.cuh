// Accumulators. Each takes terms with their positions, merges with another, and gives a result.
// Only CompensatedSum applies the factor `scale`, which is given as high + low.
#include "functions.cuh"

// The sum as high + low, where low collects each addition's exact rounding error (Knuth's TwoSum).
// That doubles the precision of Real with no wider arithmetic. `shrunk` is a plain sum of the terms
// times 2^-64, which cannot overflow. It gives the result when the other is not finite.
template <class Real>
struct CompensatedSum {
  Real high, low, shrunk;

  static INLINE CompensatedSum identity() { return {0, 0, 0}; }

  INLINE void two_sum(Real term) {
    const Real sum = high + term, taken = sum - high;
    low += (high - (sum - taken)) + (term - taken);
    high = sum;
  }

  INLINE void add(Real term, i64) {
    two_sum(term);
    shrunk = fma(term, Real(0x1p-64), shrunk);
  }

  // Keeps low small, or its own rounding errors would add up over a long run.
  INLINE void renormalize() {
    const Real sum = high + low;
    low -= sum - high;
    high = sum;
  }

  INLINE void merge(const CompensatedSum& other) {
    two_sum(other.high);
    low += other.low;
    shrunk += other.shrunk;
  }

  INLINE Real result(const Real (&scale)[2]) const {
    const Real value = fma(high, scale[0], fma(high, scale[1], low * scale[0]));
    return value - value == 0 ? value : shrunk * scale[0] * Real(0x1p64);
  }
};

template <class Integer>
struct WrappingSum {
  Integer value;

  static INLINE WrappingSum identity() { return {0}; }
  INLINE void add(Integer term, i64) { value = Integer(wrapping(value) + wrapping(term)); }
  INLINE void renormalize() {}
  INLINE void merge(const WrappingSum& other) { add(other.value, 0); }
  template <class Real> INLINE Integer result(const Real (&)[2]) const { return value; }
};

template <class Value>
struct Maximum {
  decltype(+Value()) value;  // an int for a bool, since a shuffle moves whole words

  static INLINE Maximum identity() { return {lowest<Value>()}; }
  INLINE void add(Value term, i64) { merge({term}); }
  INLINE void renormalize() {}
  INLINE void merge(const Maximum& other) { value = maximum(value, other.value); }
  template <class Real> INLINE Value result(const Real (&)[2]) const { return Value(value); }
};

// NaN is above every number, and of equals the first wins, in whatever order they come.
template <class Value>
struct ArgMax {
  Value value;
  i64 position;

  static INLINE ArgMax identity() { return {lowest<Value>(), ~lowest<i64>()}; }
  static INLINE bool is_above(Value a, Value b) { return !(a <= b) && b == b; }

  INLINE void add(Value term, i64 at) {
    if (is_above(term, value) || (at < position && !is_above(value, term))) value = term, position = at;
  }

  INLINE void renormalize() {}
  INLINE void merge(const ArgMax& other) { add(other.value, other.position); }
  template <class Real> INLINE i64 result(const Real (&)[2]) const { return position; }
};
