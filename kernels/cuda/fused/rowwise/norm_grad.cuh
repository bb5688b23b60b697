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

  // Past it, NaN for each lane in which the variance or g may have lost what matters, and else 0.
  // It loads the tile again, a vector at a time, so that it takes no registers from the usual path.
  template <int ITEMS>
  INLINE Lanes nan_if_underflowed(const Row& row, const Tile<ITEMS, 2>& tile, const ThreadSlice& slice) const {
    unsigned varies = 0, has_tiny_g = 0;  // a bit for each lane
#pragma unroll 1
    for (int i = 0; i < ITEMS && tile.has(i); ++i) {
      const i64 position = tile.first + i * tile.step, at = position * slice.pitch;
      const Vector x = load<V>(row.origins[0] + at), dy = load<V>(row.origins[1] + at);
      const Vector weights = filled<V>(AccT(1)) * geometry.weights(scale, 1, slice, position);
      UNROLL for (int k = 0; k < V; ++k) {
        varies |= (CENTERED && x[k] != row.mean[k % LANES]) << k % LANES;
        has_tiny_g |= (dy[k] != 0 && weights[k] != 0 && fabs(dy[k] * weights[k]) * inverse_count < LEAST_NORMAL) << k % LANES;
      }
    }
    return generate<LANES>([&](int k) {
      return nan_if((varies >> k & 1 && variance_underflows(row.rstd[k], inverse_count)) ||
                    (has_tiny_g >> k & 1 && row.rstd[k] > HARMLESS_RSTD));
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
      Lanes& sum = CENTERED ? e_sum : product_sum;
      sum = sum + nan_if_underflowed(row, tile, slice);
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
