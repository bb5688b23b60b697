// With a and b the unit rows, x_grad = out_grad * (b - cosine * a) / ‖x‖, and y_grad likewise.
// The cosine is taken again, since the saved one may have only 16 bits.
#include "angle.cuh"
#include "passes.cuh"

struct CosSimGrad {
  const T* x;
  const T* y;
  const T* out_grad;
  T* x_grad;
  T* y_grad;
  AccT* sums;
  void* partials;
  Geometry geometry;
  bool broadcast;

  static constexpr int LANES = 1;
  using State = Products;
  using Combine = Sum;
  using Terms = Array<Vector, 1>;  // of a broadcast y's gradient

  struct Result {
    Angle angle;
    AccT out_grad, unit;  // their product is the cotangent
  };

  INLINE Inputs<2> open(const ThreadSlice& slice) const {
    return {{x + slice.origin, broadcast ? y : y + slice.origin}};
  }

  template <class Tile, class Group>
  INLINE State reduce(const Inputs<2>&, const Tile& tile, const ThreadSlice&, Group group) const {
    return products(tile, group);
  }

  INLINE Result finish(const Inputs<2>&, const State& state, const ThreadSlice& slice) const {
    // A small cotangent is scaled up, so that nothing underflows before a row's unit magnifies it.
    const AccT cotangent = load_scalar(out_grad + slice.line);
    const int exponent = min(exponent_of(cotangent) + (sizeof(AccT) == 4 ? 24 : 53), 0);
    return {Angle(state), cotangent * power_of_two<AccT>(-exponent), power_of_two<AccT>(exponent)};
  }

  INLINE bool needs_apply() const { return true; }

  INLINE Terms apply(const Result& row, const Item<2>& item, const ThreadSlice& slice) const {
    const Angle& angle = row.angle;
    const Vector a = item.values[0] * angle.x.unit * angle.x.inverse, b = item.values[1] * angle.y.unit * angle.y.inverse;
    const Vector of_y = (a - b * angle.cosine) * row.out_grad * angle.y.inverse * angle.y.unit * row.unit;
    const i64 offset = slice.offset(item.position);
    if (x_grad) store(x_grad + offset, (b - a * angle.cosine) * row.out_grad * angle.x.inverse * angle.x.unit * row.unit);
    if (y_grad) store(y_grad + offset, of_y);
    return {{of_y}};
  }
};
