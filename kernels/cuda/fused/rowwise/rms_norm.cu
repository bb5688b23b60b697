#include "passes.cuh"
#include "rows.cuh"
#include "scaling.cuh"

struct RmsNorm {
  const T* x;
  const Scale* scale;
  T* y;
  AccT* inv_rms;
  void* partials;
  Rows geometry;
  AccT inverse_count, root_epsilon;

  static constexpr int LANES = 1;
  using State = SumOfSquares;
  using Combine = Sum;

  // inv_rms as two factors, which are in range even where it overflows.
  struct Factors {
    AccT unit, inverse;
  };

  INLINE Inputs<1> open(const ThreadSlice& slice) const { return {{x + slice.origin}}; }

  template <class Tile, class Group>
  INLINE State reduce(const Inputs<1>&, const Tile& tile, const ThreadSlice&, Group group) const {
    const auto sum_of_squares = [&](AccT unit) {
      Array<AccT, 1> sum = {};
      tile.for_each([&](const Item<1>& item) { accumulate(sum, (item.values[0] * unit) * (item.values[0] * unit)); });
      return group.reduce(sum[0], Sum());
    };
    const AccT plain = sum_of_squares(1);
    const bool is_safe = SumOfSquares::is_safe(plain);
    if (!group.any(!is_safe)) return {plain, 0};
    const int peak = peak_exponent(tile, 0, group), exponent = is_safe ? 0 : peak;
    return {sum_of_squares(power_of_two<AccT>(-exponent)), exponent};
  }

  INLINE Factors finish(const Inputs<1>&, const State& squares, const ThreadSlice& slice) const {
    const int exponent = min(0, max(squares.exponent, exponent_of(root_epsilon)));
    const AccT unit = power_of_two<AccT>(-exponent);
    const AccT inverse = inverse_root({squares.sum * inverse_count, squares.exponent - exponent}, root_epsilon * unit);
    if (inv_rms && slice.is_leader) inv_rms[slice.line] = unit * inverse;
    return {unit, inverse};
  }

  INLINE bool needs_apply() const { return y; }

  INLINE void apply(const Factors& row, const Item<1>& item, const ThreadSlice& slice) const {
    const auto normalized = item.values[0] * row.unit * row.inverse;
    store(y + slice.offset(item.position), normalized * geometry.weights(scale, 1, slice, item.position));
  }
};

KERNEL(rms_norm_small, RmsNorm, 256, 3) { one_pass<SMALL>(args); }
KERNEL(rms_norm_large, RmsNorm, 512, 1) { one_pass<LARGE>(args); }
KERNEL(rms_norm_reduce, RmsNorm, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(rms_norm_apply, RmsNorm, 256, 3) { apply_pass<SMALL>(args); }
