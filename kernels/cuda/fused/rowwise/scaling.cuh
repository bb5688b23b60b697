// Sums of squares that neither overflow nor underflow: the terms are first scaled by a power of two.
#include "exponent.cuh"
#include "tile.cuh"

INLINE float inverse_sqrt(float value) { return __frsqrt_rn(value); }
INLINE double inverse_sqrt(double value) { return rsqrt(value); }

// Σx² = sum * 4^exponent.
struct SumOfSquares {
  AccT sum;
  int exponent;

  // True if an unscaled sum shows that no square that matters overflowed or underflowed.
  static INLINE bool is_safe(AccT sum) {
    constexpr AccT LIMIT = by_precision<AccT>(0x1p64, 0x1p900);
    return sum > 1 / LIMIT && sum < LIMIT;
  }

  // What x is multiplied by to go from this exponent to `target`. Only a sum of 0 goes to a smaller
  // exponent, and its factor need only be finite.
  INLINE AccT factor_to(int target) const { return power_of_two<AccT>(min(exponent - target, MAX_EXPONENT<AccT>)); }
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
  const int exponent = max(squares.sum == 0 ? -MAX_EXPONENT<AccT> : squares.exponent, exponent_of(root_epsilon));
  const AccT unit = power_of_two<AccT>(-exponent), root = root_epsilon * unit;
  return inverse_sqrt(squares.sum_at(exponent) + root * root) * unit;
}

// NaN, not 0, for a variance that has overflowed.
INLINE AccT inverse_std(AccT variance, AccT root_epsilon) {
  const int exponent = exponent_of(variance) >> 1;
  return inverse_root({variance * power_of_two<AccT>(-2 * exponent), exponent}, root_epsilon) + variance * 0;
}

constexpr AccT LEAST_NORMAL = by_precision<AccT>(0x1p-126, 0x1p-1022);

// True if variance + epsilon is so small that the variance's terms may have underflowed. Then only
// a constant row is known to be right.
INLINE bool variance_underflows(AccT rstd, AccT inverse_count) { return rstd * LEAST_NORMAL * rstd > inverse_count; }

INLINE AccT nan_if(bool condition) { return condition ? __uint_as_float(0x7fc00000u) : 0.0f; }
