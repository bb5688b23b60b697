#include "angle.cuh"
#include "passes.cuh"
#include "rows.cuh"

struct CosSim {
  const T* x;
  const T* y;
  T* out;
  void* partials;
  Rows geometry;
  bool broadcast;

  static constexpr int LANES = 1;
  using State = Products;
  using Combine = Sum;

  INLINE Inputs<2> open(const ThreadSlice& slice) const {
    return {{x + slice.origin, broadcast ? y : y + slice.origin}};
  }

  template <class Tile, class Group>
  INLINE State reduce(const Inputs<2>&, const Tile& tile, const ThreadSlice&, Group group) const {
    return products(tile, group);
  }

  INLINE AccT finish(const Inputs<2>&, const State& sums, const ThreadSlice& slice) const {
    const AccT cosine = Angle(sums).cosine;
    if (slice.is_leader) out[slice.line] = T(cosine > 1 ? 1 : cosine < -1 ? -1 : cosine);
    return cosine;
  }

  INLINE bool needs_apply() const { return false; }
  INLINE void apply(AccT, const Item<2>&, const ThreadSlice&) const {}
};

KERNEL(cos_sim_small, CosSim, 256, 3) { one_pass<SMALL>(args); }
KERNEL(cos_sim_large, CosSim, 512, 1) { one_pass<LARGE>(args); }
KERNEL(cos_sim_reduce, CosSim, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(cos_sim_apply, CosSim, 256, 3) { apply_pass<SMALL>(args); }
