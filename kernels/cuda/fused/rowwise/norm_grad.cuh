// The gradients of layer_norm, group_norm and, without CENTERED, rms_norm.
//
// With e = (x - mean) * rstd for the saved, rounded mean, the normalized x is xn = e + offset, where
// offset = -mean(e). With g = y_grad * scale,
//   x_grad = (g - mean(g) - xn * mean(g * xn)) * rstd,
// so one reduction gives all that is needed: Σe, Σg and Σg·e.
#include "passes.cuh"
#include "scaling.cuh"

struct NormGrad {
  const T* x;
  const T* y_grad;
  const Scale* scale;
  const AccT* mean;
  const AccT* variance_or_inv_rms;  // the variance if CENTERED
  T* x_grad;
  AccT* sums;
  void* partials;
  Geometry geometry;
  AccT inverse_count, root_epsilon;

  static constexpr int LANES = Geometry::LANES;
  using Lanes = Array<AccT, LANES>;
  using State = Array<Array<AccT, 3>, LANES>;
  using Combine = Lanewise<Sum>;
  using Terms = Array<Vector, 1 + CENTERED>;  // of scale_grad and bias_grad

  struct Row : Inputs<2> {
    Lanes mean, rstd;
    INLINE Vector standardized(const Vector& x) const { return (CENTERED ? x - mean : x) * rstd; }
  };

  // x_grad = (g - (constant + slope * e)) * rstd
  struct Result : Row {
    Lanes offset, constant, slope;
  };

  INLINE Row open(const ThreadSlice& slice) const {
    Row row = {{{x + slice.origin, y_grad + slice.origin}}};
    UNROLL for (int k = 0; k < LANES; ++k) {
      const i64 index = geometry.statistic(slice, k);
      row.mean[k] = CENTERED ? load_scalar(mean + index) : 0;
      const AccT saved = load_scalar(variance_or_inv_rms + index);
      row.rstd[k] = CENTERED ? inverse_std(saved, root_epsilon) : saved + saved * 0;  // NaN if it overflowed
    }
    return row;
  }

  // Up to this rstd, an error of half the least subnormal stays below the least normal number.
  static constexpr AccT HARMLESS_RSTD = 0x1p20;

  // Past it, NaN for each element at which the variance or g may have lost what matters, and else 0.
  INLINE Vector underflows(const Row& row, const Item<2>& item, const Vector& weights) const {
    return generate<V>([&](int k) {
      const AccT x = item.values[0][k], dy = item.values[1][k], rstd = row.rstd[k % LANES];
      const bool in_variance = CENTERED && x != row.mean[k % LANES] && variance_underflows(rstd, inverse_count);
      const bool in_g = dy != 0 && weights[k] != 0 && fabs(dy * weights[k]) * inverse_count < LEAST_NORMAL;
      return nan_if(in_variance || (in_g && rstd > HARMLESS_RSTD));
    });
  }

  template <class Tile, class Group>
  INLINE State reduce(const Row& row, const Tile& tile, const ThreadSlice& slice, Group group) const {
    Lanes e_sum = {}, g_sum = {}, product_sum = {};
    tile.for_each([&](const Item<2>& item) {
      const Vector e = row.standardized(item.values[0]);
      const Vector g = item.values[1] * geometry.weights(scale, 1, slice, item.position);
      if (CENTERED) accumulate(e_sum, e), accumulate(g_sum, g);
      accumulate(product_sum, g * e);
    });
    if (fold<1>(row.rstd, Max())[0] > HARMLESS_RSTD) {
      tile.for_each([&](const Item<2>& item) {
        const Vector weights = filled<V>(AccT(1)) * geometry.weights(scale, 1, slice, item.position);
        accumulate(CENTERED ? e_sum : product_sum, underflows(row, item, weights));
      });
    }
    if (!CENTERED) return {{{{0, 0, group.reduce(product_sum[0], Sum())}}}};
    return group.reduce(generate<LANES>([&](int k) { return Array<AccT, 3>{{e_sum[k], g_sum[k], product_sum[k]}}; }),
                        Combine());
  }

  INLINE Result finish(const Row& row, const State& state, const ThreadSlice&) const {
    const auto average = [&](int term) { return generate<LANES>([&](int k) { return state[k][term] * inverse_count; }); };
    // A sum that has overflowed gives NaN, since x_grad may be finite.
    if (!CENTERED) return {row, {}, {}, average(2) + average(2) * AccT(0)};
    const Lanes offset = average(0) * AccT(-1), slope = average(2) + offset * average(1);
    return {row, offset, average(1) + offset * slope + slope * AccT(0), slope};
  }

  INLINE Terms apply(const Result& row, const Item<2>& item, const ThreadSlice& slice) const {
    const Vector e = row.standardized(item.values[0]), dy = item.values[1];
    const Vector g = dy * geometry.weights(scale, 1, slice, item.position);
    if (x_grad) store(x_grad + slice.offset(item.position), (g - (row.constant + row.slope * e)) * row.rstd);
    return generate<1 + CENTERED>([&](int term) { return term == 1 ? dy : dy * (CENTERED ? e + row.offset : e); });
  }
};
