// Sums of products that neither overflow nor underflow, in AccT alone. A number carries a binary
// exponent of its own, and a sum follows the largest one so far, as an online softmax does.
#include "exponent.cuh"
#include "reduce.cuh"

constexpr int EXPONENT_OF_ZERO = -(1 << 20);

// mantissas * 2^exponent
template <int N>
struct alignas(2 * sizeof(AccT)) Scaled {
  Array<AccT, N> mantissas;
  int exponent;
};

using Scalar = Scaled<1>;

// Scales the values so that the largest mantissa is near 1.
template <int N>
INLINE Scaled<N> scaled(Array<AccT, N> values) {
  AccT peak = fabs(values[0]);
  UNROLL for (int k = 1; k < N; ++k) peak = fmax(peak, fabs(values[k]));
  const int exponent = exponent_of(peak);
  UNROLL for (int k = 0; k < N; ++k) values[k] *= power_of_two<AccT>(-exponent);
  return {values, peak == 0 ? EXPONENT_OF_ZERO : exponent};
}

// value * 2^exponent, with its mantissa near 1.
INLINE Scalar scalar(AccT value, int exponent = 0) {
  Scalar result = scaled<1>({value});
  result.exponent = value == 0 ? EXPONENT_OF_ZERO : result.exponent + exponent;
  return result;
}

INLINE Scalar operator*(Scalar a, Scalar b) {
  return {{a.mantissas[0] * b.mantissas[0]}, a.exponent + b.exponent};
}

INLINE AccT mantissa_at(Scalar a, int larger) { return a.mantissas[0] * power_of_two<AccT>(a.exponent - larger); }

// If the plain sum is out of range, or nearly so, it is taken again beside its largest term.
template <int N>
INLINE Scalar dot(Array<AccT, N> a, Array<AccT, N> b) {
  AccT sum = 0;
  UNROLL for (int k = 0; k < N; ++k) sum += a[k] * b[k];
  if (exponent_of(sum) > 24 - MAX_EXPONENT<AccT> && exponent_of(sum) < MAX_EXPONENT<AccT>) return scalar(sum);
  Scalar total = scalar(0);
#pragma unroll 1
  for (int left = N; left > 0; --left) {  // the lanes move down, since registers cannot be indexed
    const Scalar term = scalar(a[0]) * scalar(b[0]);
    UNROLL for (int k = 1; k < N; ++k) a[k - 1] = a[k], b[k - 1] = b[k];
    const int top = max(total.exponent, term.exponent);
    total = {{mantissa_at(total, top) + mantissa_at(term, top)}, top};
  }
  return total;
}

// Multiplies by a Scalar in three equal steps, so that only the result has to be in range.
struct Multiplier {
  AccT step, last;

  INLINE explicit Multiplier(Scalar factor) {
    constexpr int LIMIT = 3 * (MAX_EXPONENT<AccT> - 6);
    const int exponent = max(-LIMIT, min(LIMIT, factor.exponent)), third = exponent / 3;
    step = power_of_two<AccT>(third);
    last = power_of_two<AccT>(exponent - 2 * third) * factor.mantissas[0];
  }

  INLINE AccT operator()(AccT value) const { return value * step * step * last; }
};

struct MaxExponent {
  INLINE int operator()(int a, int b) const { return max(a, b); }
};

// N Kahan sums that share an exponent.
template <int N>
struct ScaledSum {
  Array<AccT, N> sums = {}, errors = {};
  int exponent = EXPONENT_OF_ZERO;

  INLINE void rescale(int larger) {
    const AccT factor = power_of_two<AccT>(exponent - larger);
    UNROLL for (int k = 0; k < N; ++k) sums[k] *= factor, errors[k] *= factor;
    exponent = larger;
  }

  INLINE void add(const Scaled<N>& terms, Scalar weight = {{1}, 0}) {
    const int own = terms.exponent + weight.exponent;
    if (own > exponent) rescale(own);
    const AccT factor = weight.mantissas[0] * power_of_two<AccT>(own - exponent);
    UNROLL for (int k = 0; k < N; ++k) {
      const AccT term = terms.mantissas[k] * factor - errors[k], sum = sums[k] + term;
      errors[k] = (sum - sums[k]) - term;
      sums[k] = sum;
    }
  }

  // Ends the sums, over the threads that `reduce(value, combine)` spans.
  template <class Reduce>
  INLINE Scaled<N> total(Reduce reduce) {
    rescale(reduce(exponent, MaxExponent()));
    UNROLL for (int k = 0; k < N; ++k) sums[k] -= errors[k];
    return {reduce(sums, Lanewise<Sum>()), exponent};
  }

  INLINE Scalar total_over(ThreadGroup group) {
    static_assert(N == 1);
    const Scalar sum = total([=](auto value, auto combine) { return group.reduce(value, combine); });
    return scalar(sum.mantissas[0], sum.exponent);
  }
};
