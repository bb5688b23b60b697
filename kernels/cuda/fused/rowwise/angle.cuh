// The angle between two rows, for cos_sim and its gradient.
#include "scaling.cuh"

// Σx², Σy², and Σx·y = dot * 2^(x.exponent + y.exponent).
struct Products {
  SumOfSquares x, y;
  AccT dot;

  INLINE Products operator+(const Products& other) const {
    const SumOfSquares xx = x + other.x, yy = y + other.y;
    const auto rescaled = [&](const Products& each) {
      return each.dot * each.x.factor_to(xx.exponent) * each.y.factor_to(yy.exponent);
    };
    return {xx, yy, rescaled(*this) + rescaled(other)};
  }
};

template <class Tile, class Group>
INLINE Products products(const Tile& tile, Group group) {
  const auto at = [&](int x_exponent, int y_exponent) -> Products {
    const AccT x_unit = power_of_two<AccT>(-x_exponent), y_unit = power_of_two<AccT>(-y_exponent);
    Array<Array<AccT, 1>, 3> sums = {};
    tile.for_each([&](const Item<2>& item) {
      const Vector x = item.values[0] * x_unit, y = item.values[1] * y_unit;
      accumulate(sums[0], x * x);
      accumulate(sums[1], y * y);
      accumulate(sums[2], x * y);
    });
    sums = group.reduce(sums, Lanewise<Sum>());
    return {{sums[0][0], x_exponent}, {sums[1][0], y_exponent}, sums[2][0]};
  };
  const Products plain = at(0, 0);
  const bool is_safe = SumOfSquares::is_safe(plain.x.sum) && SumOfSquares::is_safe(plain.y.sum);
  if (!group.any(!is_safe)) return plain;
  const int x_peak = peak_exponent(tile, 0, group), y_peak = peak_exponent(tile, 1, group);
  return at(is_safe ? 0 : x_peak, is_safe ? 0 : y_peak);
}

// 1 / ‖row‖ as two factors, since it may be out of range. It is 0 for a zero row.
struct InverseNorm {
  AccT unit, inverse;

  INLINE explicit InverseNorm(const SumOfSquares& squares)
      : unit(power_of_two<AccT>(-squares.exponent)), inverse(squares.sum == 0 ? 0 : inverse_sqrt(squares.sum)) {}
};

struct Angle {
  InverseNorm x, y;
  AccT cosine;

  INLINE explicit Angle(const Products& sums) : x(sums.x), y(sums.y), cosine(sums.dot * x.inverse * y.inverse) {}
};
