// Sums of squares that neither overflow nor underflow: the terms are first scaled by a power of two.
#include "tile.cuh"

[[maybe_unused]] constexpr int EXPONENT_BIAS = sizeof(AccT) == 4 ? 127 : 1023;

// floor(log2 |value|), kept to where the power of two and its inverse are both normal.
INLINE int exponent_of(float value) { return max(-126, min(126, int(__float_as_uint(value) >> 23 & 0xff) - 127)); }
INLINE int exponent_of(double value) { return max(-1022, min(1022, int(__double_as_longlong(value) >> 52 & 0x7ff) - 1023)); }

// 2^exponent, or 0 below the normal range.
INLINE AccT power_of_two(int exponent) {
  const int biased = max(0, min(exponent + EXPONENT_BIAS, 2 * EXPONENT_BIAS));
  if constexpr (sizeof(AccT) == 4) return __uint_as_float(unsigned(biased) << 23);
  else return AccT(__longlong_as_double(i64(biased) << 52));
}

INLINE float inverse_sqrt(float value) { return __frsqrt_rn(value); }
INLINE double inverse_sqrt(double value) { return rsqrt(value); }

// Σx² = sum * 4^exponent.
struct SumOfSquares {
  AccT sum;
  int exponent;

  // Of a sum with exponent 0: did no square that matters leave the range?
  static INLINE bool is_safe(AccT sum) {
    constexpr AccT LIMIT = by_precision<AccT>(0x1p64, 0x1p900);
    return sum > 1 / LIMIT && sum < LIMIT;
  }

  // What x is multiplied by to go from this exponent to one that is no smaller.
  INLINE AccT factor_to(int target) const { return power_of_two(exponent - target); }
  INLINE AccT sum_at(int target) const { return sum * factor_to(target) * factor_to(target); }

  INLINE SumOfSquares operator+(const SumOfSquares& other) const {
    const int target = sum == 0 ? other.exponent : other.sum == 0 ? exponent : max(exponent, other.exponent);
    return {sum_at(target) + other.sum_at(target), target};
  }
};

// The exponent of the largest element of one input, over the group.
template <class Tile, class Group>
INLINE int peak_exponent(const Tile& tile, int input, Group group) {
  AccT peak = 0;
  tile.for_each([&](const auto& item) {
    UNROLL for (int k = 0; k < V; ++k) peak = fmax(peak, fabs(item.values[input][k]));
  });
  return exponent_of(group.reduce(peak, Max()));
}

// 1 / sqrt(squares + epsilon). Epsilon comes as its root, since it may itself be out of range.
INLINE AccT inverse_root(const SumOfSquares& squares, AccT root_epsilon) {
  const int exponent = max(squares.sum == 0 ? 1 - EXPONENT_BIAS : squares.exponent, exponent_of(root_epsilon));
  const AccT unit = power_of_two(-exponent), root = root_epsilon * unit;
  return inverse_sqrt(squares.sum_at(exponent) + root * root) * unit;
}

INLINE AccT inverse_std(AccT variance, AccT root_epsilon) {
  const int exponent = exponent_of(variance) >> 1;
  return inverse_root({variance * power_of_two(-2 * exponent), exponent}, root_epsilon);
}
