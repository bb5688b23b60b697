// layer_norm, group_norm and their fused forms. They differ in their Geometry, and in the NormIO
// that names their full-size inputs and outputs.
#include "passes.cuh"
#include "scaling.cuh"
#include "welford.cuh"

struct Norm : NormIO {
  const Scale* scale;
  const Bias* bias;
  AccT* mean;
  AccT* variance;
  void* partials;
  Geometry geometry;
  AccT inverse_count, root_epsilon;

  static constexpr int LANES = Geometry::LANES;
  using Lanes = Array<AccT, LANES>;
  using State = Array<Welford, LANES>;
  using Combine = Lanewise<WelfordCombine>;

  // The normalized x is (x / 2 - half_mean) * gain + offset. Halves cannot overflow, and offset
  // makes up for the mean's rounding.
  struct Result {
    Lanes half_mean, gain, offset;
  };

  // Whether epsilon is too small to hide an underflow of the variance.
  INLINE bool may_underflow() const { return root_epsilon * root_epsilon * inverse_count < 2 * LEAST_NORMAL; }

  template <class Tile>
  INLINE State reduce(const Inputs<INPUTS>& row, const Tile& tile, const ThreadSlice& slice, ThreadGroup group) const {
    Array<AccT, 1> firsts[INPUTS];
    UNROLL for (int n = 0; n < INPUTS; ++n) firsts[n] = load<1>(row.origins[n]);
    return moments(row, tile, slice, sum_inputs(firsts), inverse_count, 1, may_underflow(), group);
  }

  template <class Tile>
  INLINE State reduce(const Inputs<INPUTS>& row, const Tile& tile, const ThreadSlice& slice, SingleThread thread) const {
    Vector firsts[INPUTS];
    UNROLL for (int n = 0; n < INPUTS; ++n) firsts[n] = unpack(tile.packed[0][n]);
    const Vector first = sum_inputs(firsts);
    int count = 0;
    tile.for_each([&](const auto&) { count += V / LANES; });
    const Lanes pivot = generate<LANES>([&](int k) { return first[k]; });
    return moments(row, tile, slice, pivot, inverse_count, count * inverse_count, may_underflow(), thread);
  }

  INLINE Result finish(const Inputs<INPUTS>&, const State& state, const ThreadSlice& slice) const {
    Result result;
    UNROLL for (int k = 0; k < LANES; ++k) {
      const Welford& all = state[k];
      const AccT zero = all.mean * 0;  // NaN for a lone element that is not finite
      const AccT rounded = all.mean + all.residual + zero, m2 = (all.m2 < 0 ? 0 : all.m2) + zero;
      const AccT unit = all.is_shrunk() ? SHRINK : 1, inverse_unit = all.is_shrunk() ? 1 / SHRINK : 1;
      AccT rstd = inverse_std(m2, root_epsilon * unit);
      rstd += nan_if(m2 > 0 && variance_underflows(rstd, inverse_count));
      result.half_mean[k] = rounded * (inverse_unit / 2);
      result.gain[k] = rstd * (2 * unit);
      result.offset[k] = ((rounded - all.mean) - all.residual) * rstd;
      if (geometry.owns_statistic(slice, k)) {
        if (mean) mean[geometry.statistic(slice, k)] = rounded * inverse_unit;
        if (variance) variance[geometry.statistic(slice, k)] = m2 * inverse_unit * inverse_unit;
      }
    }
    return result;
  }

  INLINE void apply(const Result& row, const Item<INPUTS>& item, const ThreadSlice& slice) const {
    const Vector value = sum_inputs(item.values), normalized = (value * AccT(0.5) - row.half_mean) * row.gain + row.offset;
    const auto weights = geometry.weights(scale, 1, slice, item.position);
    write(slice.offset(item.position), value, normalized * weights + geometry.weights(bias, 0, slice, item.position));
  }
};
