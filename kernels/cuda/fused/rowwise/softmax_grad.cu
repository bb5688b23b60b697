// x_grad = out * (out_grad - Σ out * out_grad), on either of softmax's geometries.
#include "columns.cuh"
#include "passes.cuh"
#include "rows.cuh"

struct SoftmaxGrad {
  const T* out;
  const T* out_grad;
  T* x_grad;
  void* partials;
  Geometry geometry;

  static constexpr int LANES = Geometry::LANES;
  using State = Array<AccT, LANES>;
  using Combine = Lanewise<Sum>;

  INLINE Inputs<2> open(const ThreadSlice& slice) const { return {{out + slice.origin, out_grad + slice.origin}}; }

  template <class Tile, class Group>
  INLINE State reduce(const Inputs<2>&, const Tile& tile, const ThreadSlice&, Group group) const {
    State sum = {};
    tile.for_each([&](const Item<2>& item) { accumulate(sum, item.values[0] * item.values[1]); });
    return group.reduce(sum, Combine());
  }

  INLINE State finish(const Inputs<2>&, const State& sum, const ThreadSlice&) const { return sum; }
  INLINE bool needs_apply() const { return true; }

  INLINE void apply(const State& sum, const Item<2>& item, const ThreadSlice& slice) const {
    store(x_grad + slice.offset(item.position), item.values[0] * (item.values[1] - sum));
  }
};

KERNEL(softmax_grad_small, SoftmaxGrad, 256, 3) { one_pass<SMALL>(args); }
KERNEL(softmax_grad_large, SoftmaxGrad, 512, 1) { one_pass<LARGE>(args); }
KERNEL(softmax_grad_reduce, SoftmaxGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(softmax_grad_apply, SoftmaxGrad, 256, 3) { apply_pass<SMALL>(args); }
