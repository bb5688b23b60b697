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
  return {values, exponent};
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

template <int N>
INLINE Scalar dot(const Scaled<N>& a, const Scaled<N>& b) {
  AccT sum = 0;
  UNROLL for (int k = 0; k < N; ++k) sum += a.mantissas[k] * b.mantissas[k];
  return {{sum}, a.exponent + b.exponent};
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
