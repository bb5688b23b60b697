// layer_norm and group_norm. They differ only in their Geometry.
#include "passes.cuh"
#include "scaling.cuh"
#include "welford.cuh"

struct Norm {
  const T* x;
  const Scale* scale;
  const Bias* bias;
  T* y;
  AccT* mean;
  AccT* variance;
  void* partials;
  Geometry geometry;
  AccT inverse_count, root_epsilon;

  static constexpr int LANES = Geometry::LANES;
  using Lanes = Array<AccT, LANES>;
  using State = Array<Welford, LANES>;
  using Combine = Lanewise<WelfordCombine>;

  // The normalised x is (x - mean) * rstd + offset, where offset makes up for the mean's rounding.
  struct Result {
    Lanes mean, rstd, offset;
  };

  INLINE Inputs<1> open(const Slice& slice) const { return {{x + slice.origin}}; }

  template <class Tile>
  INLINE State reduce(const Inputs<1>& row, const Tile& tile, const Slice&, ThreadGroup group) const {
    return moments(tile, load<1>(row.origins[0]), inverse_count, 1, group);
  }

  template <class Tile>
  INLINE State reduce(const Inputs<1>&, const Tile& tile, const Slice&, SingleThread thread) const {
    const Vector first = unpack(tile.packed[0][0]);
    int count = 0;
    tile.for_each([&](const auto&) { count += V / LANES; });
    return moments(tile, generate<LANES>([&](int k) { return first[k]; }), inverse_count, count * inverse_count, thread);
  }

  INLINE Result finish(const Inputs<1>&, const State& state, const Slice& slice) const {
    Result result;
    UNROLL for (int k = 0; k < LANES; ++k) {
      const Welford& all = state[k];
      const AccT rounded = all.mean + all.residual, m2 = all.m2 < 0 ? 0 : all.m2;
      result.mean[k] = rounded;
      result.rstd[k] = inverse_std(m2, root_epsilon) + (m2 - m2);  // NaN, not 0, past the range
      result.offset[k] = ((rounded - all.mean) - all.residual) * result.rstd[k];
      if (geometry.owns_statistic(slice, k)) {
        if (mean) mean[geometry.statistic(slice, k)] = rounded;
        if (variance) variance[geometry.statistic(slice, k)] = m2;
      }
    }
    return result;
  }

  INLINE bool needs_apply() const { return y; }

  INLINE void apply(const Result& row, const Item<1>& item, const Slice& slice) const {
    const Vector normalised = (item.values[0] - row.mean) * row.rstd + row.offset;
    const auto gain = geometry.weights(scale, 1, slice, item.position);
    store(y + slice.offset(item.position), normalised * gain + geometry.weights(bias, 0, slice, item.position));
  }
};
